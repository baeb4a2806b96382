"""Applying a stored fit to new cells, whose genes are matched by name."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from ..._core.arrays import format_names
from ..._core.errors import InputError, Parameter
from ..._core.hints import Hint
from ..._core.log import logger
from ..._core.types import Bools, Ints
from ..._counts.chunks import Chunks
from ..._measurement.bias import Design
from ..._measurement.fit_input import FitInput
from .fitting import project_cells
from .groups import compute_group_sums
from .loading_extension import extend_loadings
from .model import CellParameters, FactorModelFit, compute_loglik
from .moments import estimate_gamma_moments
from .new_batches import add_new_batches
from .totals import CountTotals

MIN_MATCHED_FRACTION = 0.1  # of the reference's fitted genes
# A gene is regressed again if the reference misses this fraction of its molecules, with this Poisson deviance.
MAX_TOTAL_ERROR = 0.15
MIN_DEVIANCE = 20.0


def match_genes(names: pd.Index, reference_names: pd.Index, is_fitted: Bools) -> Ints:
    """Return the index of each of `names` in `reference_names`, or -1. `is_fitted` is a mask over the latter."""
    if names.equals(reference_names) and is_fitted.any():
        return np.arange(len(names))
    matched = names.intersection(reference_names[is_fitted])
    duplicates = names[names.duplicated()].union(reference_names[reference_names.duplicated()])
    ambiguous = matched.intersection(duplicates)
    if len(ambiguous):
        raise InputError(
            t"The gene names {format_names(ambiguous)} are ambiguous: they are duplicated in {Parameter('adata')} "
            t"or in {Parameter('reference')}.",
            hint=Hint.MAKE_NAMES_UNIQUE,
        )
    n_fitted = int(is_fitted.sum())
    if len(matched) < max(1, MIN_MATCHED_FRACTION * n_fitted):
        raise InputError(
            t"{Parameter('adata')} has only {len(matched):,} of the {n_fitted:,} fitted genes of "
            t"{Parameter('reference')}. Use the same kind of gene name in both: the reference has "
            t"{format_names(reference_names[:3])}, and adata has {format_names(names[:3])}."
        )
    if n_absent := n_fitted - len(matched):
        logger.warning("%d of the %d fitted genes are absent from the new cells", n_absent, n_fitted)
    unique_indices = np.flatnonzero(~reference_names.duplicated(keep=False))
    return np.append(unique_indices, -1)[reference_names[unique_indices].get_indexer(names)]


def _find_mispredicted_genes(fit: FactorModelFit, data: FitInput) -> Bools:
    """Return the genes whose posterior means do not sum to their counts, such as markers of a new cell type."""
    genes = np.arange(len(fit.genes.mean))
    # With zero inflation, this is the dispersion that gives the weighted sums a Poisson variance.
    dispersion = (1 + fit.genes.dispersion) / (1 - fit.genes.pi) - 1
    fit = replace(fit, genes=replace(fit.genes, dispersion=dispersion))
    sums = compute_group_sums(fit, data.counts, np.where(data.cell_mask, 0, -1), 1, genes, data.pool)
    observed, expected, _ = sums[:, 0]
    is_large = np.abs(observed - expected) > MAX_TOTAL_ERROR * data.counts.gene_totals
    return is_large & (2 * special.kl_div(observed, expected) > MIN_DEVIANCE)


def project_fit(
    fit: FactorModelFit, data: FitInput, design: Design, reference_indices: Ints, device: str | None
) -> FactorModelFit:
    """Return a fit with a row for each cell and gene of `data`. `reference_indices` come from `match_genes`."""
    coding = fit.design_coding
    cells = data.cell_mask
    size_factors = data.size_factors
    matched_indices = np.flatnonzero((reference_indices >= 0) & fit.genes.has_loadings[reference_indices])
    matched_genes = fit.genes.take(reference_indices[matched_indices])
    chunks = Chunks(data.counts, cells, matched_indices[matched_genes.fitted], data.pool)
    embedding = np.tile(fit.shared["centre"], (len(cells), 1))
    fit = replace(
        fit, cells=CellParameters(embedding, coding.build_design_matrix(design), size_factors), genes=matched_genes
    )
    if len(coding.batch_labels):
        if fit.model == "low_rank":
            fit = add_new_batches(fit, data, design, matched_indices)
        is_unmatched = fit.design_coding.get_batch_indices(design) < 0
        if n_unmatched := int(is_unmatched[cells].sum()):
            logger.warning("%d cells match no batch of the reference, and get its average bias", n_unmatched)
    fitted_genes = fit.genes.take(matched_genes.fitted)
    embedding[cells], results = project_cells(
        fit, fitted_genes, chunks, size_factors[cells], fit.cells.design[cells], device
    )
    projected_cells = replace(fit.cells, embedding=embedding)
    loglik = compute_loglik(fit, projected_cells.take(cells), fitted_genes, chunks, CountTotals.from_chunks(chunks))
    moments = estimate_gamma_moments(data)
    projected_fit = replace(
        fit,
        params={**fit.params, **data.provenance, "projected": True},
        results={"loglik": loglik, **results},
        cells=projected_cells,
        genes=fit.genes.expand_rows(matched_indices, *moments),
    )
    is_kept = ~_find_mispredicted_genes(projected_fit, data)[matched_indices]
    kept_genes = fit.genes.take(is_kept).expand_rows(matched_indices[is_kept], *moments)
    projected_fit = replace(projected_fit, genes=kept_genes)
    return extend_loadings(projected_fit, data.counts, cells, np.arange(len(reference_indices)), data.pool)
