"""The mean that a low-rank fit predicts for each count, conditional on the cell's other genes only.

A cell's stored factors were fitted to its counts, so they would absorb part of each gene's noise. The genes are split
into folds instead. For each fold, the cells are projected without it, and its genes are regressed on those factors.
"""

from dataclasses import replace

import numpy as np

from ..._core.errors import InputError, Parameter
from ..._core.threads import limit_blas_threads
from ..._core.types import Floats
from ..._counts.chunks import Chunks
from ..._counts.tiles import Counts
from ..._expression.multi_gene.cross_fit import PROJECTION_TOLERANCE
from ..._expression.multi_gene.loading_extension import regress_genes
from ..._expression.multi_gene.low_rank.fit import project_low_rank
from ..._expression.multi_gene.model import CellParameters, FactorModelFit, GeneParameters
from ..._expression.multi_gene.sample import CellSample
from ..._measurement.fit_input import FitInput

N_FOLDS = 5


def estimate_conditional_means(fit: FactorModelFit, fitted_counts: Counts, data: FitInput) -> tuple[Floats, Floats]:
    """Return cells x terms and genes x terms matrices whose product is log(conditional mean / the gene's mean)."""
    _check_fit(fit)
    n_vars, rank = fit.genes.loadings.shape
    fitted_genes = np.flatnonzero(fit.genes.fitted)
    reference_loadings = fit.genes.loadings[fitted_genes]
    design = fit.cells.design
    n_obs = len(design)
    is_projected = fit.cells.size_factors > 0
    projected_cells = fit.cells.take(is_projected)
    gene_folds = np.arange(n_vars) % N_FOLDS
    gene_folds[fitted_genes] = np.arange(len(fitted_genes)) % N_FOLDS
    factors = np.zeros((n_obs, N_FOLDS, rank))
    loadings = np.zeros((n_vars, N_FOLDS, rank))  # zero outside each gene's fold
    parameters = GeneParameters.from_gamma_priors(np.zeros(n_vars), np.zeros(n_vars), rank, design.shape[1])
    with limit_blas_threads():
        sample = CellSample.draw(data.counts, data.cell_mask, data.gene_indices, data.pool)
        is_detected = sample.counts.sum(axis=0) > 0
        for fold in np.unique(gene_folds[data.gene_indices[is_detected]]):
            other_genes = fitted_genes[gene_folds[fitted_genes] != fold]
            factors[is_projected, fold] = project_low_rank(
                fit,
                fit.genes.take(other_genes),
                Chunks(fitted_counts, is_projected, other_genes, data.pool, single_pass=True),
                projected_cells.size_factors,
                projected_cells.design,
                start=projected_cells.embedding,
                tol=PROJECTION_TOLERANCE,
            )
            in_fold = gene_folds[data.gene_indices] == fold
            fold_genes = data.gene_indices[in_fold]
            fold_sample = replace(sample, counts=sample.counts[:, in_fold])
            fold_fit = replace(fit, cells=CellParameters(factors[:, fold], design, data.size_factors), genes=parameters)
            parameters = regress_genes(
                fold_fit, reference_loadings, fold_sample, data.counts, data.cell_mask, fold_genes, data.pool
            ).genes
            loadings[fold_genes, fold] = parameters.loadings[fold_genes]
    gene_means = data.counts.gene_totals / data.size_factors.sum()
    intercepts = parameters.intercept - np.log(gene_means, out=np.zeros(n_vars), where=parameters.regressed)
    return (
        np.column_stack([factors.reshape(n_obs, -1), np.ones(n_obs), design]),
        np.column_stack([loadings.reshape(n_vars, -1), intercepts, parameters.bias]),
    )


def _check_fit(fit: FactorModelFit) -> None:
    """Raise InputError unless `fit` has the log link, and enough fitted genes to split into folds."""
    if not fit.is_log:
        raise InputError(
            t"{Parameter('given')} requires a fit with {Parameter('link', 'log')}, not {fit.params['link']!r}. "
            t"Run scp.tl.low_rank with that link."
        )
    n_fitted = int(fit.genes.fitted.sum())
    min_genes = max(N_FOLDS, 2 * fit.genes.loadings.shape[1])
    if n_fitted < min_genes:
        raise InputError(
            t"{Parameter('given')} requires at least {min_genes} of the fitted genes, but the AnnData has {n_fitted}. "
            t"Select genes with {Parameter('mask_var')} instead of subsetting it."
        )
