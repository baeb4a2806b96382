"""Loadings for the genes outside a fit, by regression on its cells' factors."""

from dataclasses import replace

import numpy as np

from ..._core.arrays import divide_or_zero
from ..._core.threads import Pool, limit_blas_threads
from ..._core.types import Bools, Floats, Ints
from ..._counts.tiles import Counts
from .groups import compute_group_sums
from .low_rank.log_link import BIAS_RIDGE
from .low_rank.settings import DEFAULT_PENALTY
from .model import FactorModelFit, GeneParameters, build_predictors, compute_bias_centres
from .regression import GeneRegression
from .sample import CellSample

MAX_AXES = 32  # a regression's cost is quadratic in this, and a network has many more hidden units
LOADING_PRECISION = 2.0  # the prior precision of a typical gene's loadings, relative to that of the fitted genes
BIAS_PRECISION = BIAS_RIDGE * DEFAULT_PENALTY


def extend_loadings(fit: FactorModelFit, counts: Counts, cells: Bools, genes: Ints, pool: Pool) -> FactorModelFit:
    """Estimate loadings and Gamma noise for those `genes` that have no loadings, but have counts in `cells`.

    `fit` has a row for each cell and gene of `counts`, and `genes` is sorted.
    """
    new_genes = genes[~fit.genes.has_loadings[genes] & (counts.gene_totals[genes] > 0)]
    if not (len(new_genes) and cells.any()):
        return fit
    with limit_blas_threads():
        sample = CellSample.draw(counts, cells, new_genes, pool)
        return regress_genes(fit, fit.genes.loadings[fit.genes.has_loadings], sample, counts, cells, new_genes, pool)


def regress_genes(
    fit: FactorModelFit,
    reference_loadings: Floats,
    sample: CellSample,
    counts: Counts,
    cells: Bools,
    genes: Ints,
    pool: Pool,
) -> FactorModelFit:
    """Regress `genes`, the columns of `sample`, under a prior with the second moments of `reference_loadings`."""
    totals = sample.counts.sum(axis=0)
    detected = np.flatnonzero(totals)
    totals = totals[detected]
    genes = genes[detected]
    sample_cells = fit.cells.take(sample.rows)
    predictors = build_predictors(fit, sample_cells)
    size_factors = sample_cells.size_factors
    if fit.is_log:
        factors, terms = np.hsplit(predictors, [reference_loadings.shape[1]])
        centre = factors.mean(axis=0)
        axes = _find_regression_axes(factors, reference_loadings)
        n_axes = axes.shape[1]
        precision = np.repeat([LOADING_PRECISION, 0.0, BIAS_PRECISION], [n_axes, 1, terms.shape[1] - 1])
        predictors = np.hstack([(factors - centre) @ axes, terms])
        regression = GeneRegression(predictors, np.log(size_factors), precision, n_shrunk=n_axes)
        start = np.zeros((len(genes), len(precision)))
        start[:, n_axes] = np.log(totals / size_factors.sum())
        coefficients, phi = regression.fit(sample.counts[:, detected], start, pool)
        loadings = coefficients[:, :n_axes] @ axes.T
        intercept: Floats | None = coefficients[:, n_axes] - loadings @ centre
        bias: Floats | None = coefficients[:, n_axes + 1 :]
    else:
        predictors = predictors * size_factors[:, None]
        regression = GeneRegression(predictors, np.zeros(len(size_factors)), np.empty(0), is_log=False)
        start = np.outer(totals / predictors.sum(), np.ones(predictors.shape[1]))
        loadings, phi = regression.fit(sample.counts[:, detected], start, pool)
        intercept = None
        bias = None
    parameters = fit.genes.with_rows(
        genes, regressed=True, loadings=loadings, dispersion=phi, intercept=intercept, bias=bias
    )
    fit = replace(fit, genes=parameters)
    if len(sample.rows) < cells.sum():
        fit = replace(fit, genes=_rescale_genes(fit, counts, cells, genes, pool))
    bias_centres = compute_bias_centres(replace(fit, cells=fit.cells.take(cells), genes=fit.genes.take(genes)), pool)
    return replace(fit, genes=fit.genes.with_rows(genes, bias_centre=bias_centres))


def _find_regression_axes(factors: Floats, reference_loadings: Floats) -> Floats:
    """Return the leading principal axes of `factors`, scaled so that `reference_loadings` have variance 1 on each."""
    second_moments = reference_loadings.T @ reference_loadings / max(len(reference_loadings), 1)
    eigenvalues, eigenvectors = np.linalg.eigh(second_moments)
    root = eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))
    scores = (factors - factors.mean(axis=0)) @ root
    principal_axes = np.linalg.eigh(scores.T @ scores).eigenvectors[:, ::-1]
    return root @ principal_axes[:, :MAX_AXES]


def _rescale_genes(fit: FactorModelFit, counts: Counts, cells: Bools, genes: Ints, pool: Pool) -> GeneParameters:
    """Rescale `genes` to their counts in all `cells`, because a sample estimates a rare gene's mean poorly."""
    observed, expected, _ = compute_group_sums(fit, counts, np.where(cells, 0, -1), 1, genes, pool)
    scales = divide_or_zero(observed[0], expected[0])
    if fit.is_log:
        return fit.genes.with_rows(genes, intercept=fit.genes.intercept[genes] + np.log(scales))
    return fit.genes.with_rows(genes, loadings=fit.genes.loadings[genes] * scales[:, None])
