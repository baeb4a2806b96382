"""Scores of the evidence that a gene's expression varies, robust to a few outlying cells."""

import numpy as np

from ..._core.types import Floats
from ..._expression.single_gene.fitting import SummarizedGenes
from ..._expression.single_gene.parametric.fit import fit_units
from ..._expression.single_gene.parametric.starts import GAMMA, POINT
from ..._measurement.summary.reduce import COUNT, LOG_SIZE
from .influence import MAX_DECISIVE_CELLS


def score_variability(genes: SummarizedGenes) -> Floats:
    """Return genes x (mean, dispersion, log likelihood ratio of Gamma over the point mass).

    For the last two, each gene's `MAX_DECISIVE_CELLS` highest counts are winsorized.
    """
    summary = genes.summary
    loglik, _, phi, _ = fit_units(summary.clip_top_counts(MAX_DECISIVE_CELLS), 0.0, GAMMA + 1)
    mean = summary.sum_over_cells(summary.rows[COUNT]) / summary.sum_over_cells(np.exp(summary.rows[LOG_SIZE]))
    return np.column_stack([mean, phi[:, GAMMA], loglik[:, GAMMA] - loglik[:, POINT]])
