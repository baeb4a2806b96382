"""The fraction of ambient RNA, estimated from the cells in which marker genes are off.

An off cell has no endogenous molecules of the gene, so its λ is the contamination times the gene's ambient profile.
"""

from dataclasses import replace

import numpy as np

from ..._core.errors import InputError, Parameter
from ..._core.types import Floats, Ints
from ..._expression.single_gene.fitting import SummarizedGenes, map_summaries
from ..._expression.single_gene.registry import resolve_models
from ..._measurement.fit_input import FitInput
from ..._measurement.summary.reduce import LOG_SIZE
from .comparison import compare_families

# A gene counts as completely off in its lower population only if the upper one is this many times higher.
MIN_MARKER_FOLD = 10.0
# Its off cells must have this many expected ambient molecules at `REFERENCE_CONTAMINATION`.
MIN_AMBIENT_MOLECULES = 10.0
REFERENCE_CONTAMINATION = 0.01
MIN_MARKERS = 3
N_CANDIDATES = 1000


def estimate_contamination(data: FitInput, profile: Floats) -> tuple[float, Ints]:
    """Return the median contamination over markers, and their indices.

    `profile` is the background at a contamination of 1.
    """
    candidates = np.sort(data.gene_indices[np.argsort(-profile[data.gene_indices], kind="stable")[:N_CANDIDATES]])
    blocks = map_summaries(replace(data, gene_indices=candidates), _fit_off_populations, "finding markers")
    off_mean, exposure = np.vstack(blocks).T
    is_marker = REFERENCE_CONTAMINATION * profile[candidates] * exposure >= MIN_AMBIENT_MOLECULES
    markers = candidates[is_marker]
    if len(markers) < MIN_MARKERS:
        raise InputError(
            t"The fraction of ambient RNA cannot be estimated: {len(markers)} abundant genes are off in some cells and "
            t"on in others, and {MIN_MARKERS} are needed. Pass {Parameter('contamination')}, as from SoupX or DecontX."
        )
    return float(min(np.median(off_mean[is_marker] / profile[markers]), 1)), markers


def _fit_off_populations(genes: SummarizedGenes) -> Floats:
    """Return genes x (λ of the off cells, the sum of their size factors), with NaN for genes that are not markers."""
    table = compare_families(resolve_models(None), 0.0, genes).table
    is_marker = table["on_mean"] > MIN_MARKER_FOLD * table["off_mean"]
    exposure = (1 - table["on_fraction"]) * genes.summary.sum_over_cells(np.exp(genes.summary.rows[LOG_SIZE]))
    return np.where(is_marker[:, None], np.column_stack([table["off_mean"], exposure]), np.nan)
