"""Estimation of the bias exp(z'β) of batches and covariates, and its inclusion in the size factors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..._core.types import Floats
from ..._measurement.summary.reduce import COUNT, LOG_SIZE, WEIGHT
from ..._measurement.summary.summary import RaggedTable, Sketch, Summary
from .parametric.fit import RegressionEstimates, Strata, fit_regressions
from .parametric.likelihood import PARAMETERS_PER_GROUP, RHO, TAU
from .parametric.starts import GAMMA, PSEUDOCOUNT

# A cell whose log bias is further below the average is uninformative, and would only widen the summary's range.
MIN_LOG_BIAS = -30.0
RIDGE = 1e-12
MIN_INFORMATION = 1e-100


@dataclass(frozen=True)
class BiasEstimates:
    """The regression results of some genes. The families are Gamma, then point-Gamma if it was fitted."""

    centered_beta: Floats  # genes x (batches, covariates): Gamma's β, which all families use, with Σ s exp(z'β) = Σ s
    coefficients: Floats  # genes x terms x families x (value, standard error), relative to the first batch
    loglik_gain: Floats  # the log likelihood of the last family's regression minus that of Gamma's
    log_mean_variance: Floats  # genes x groups: the variance of ln E[λ], including the uncertainty of β

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the genes of `parts`."""
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


@dataclass(frozen=True)
class BiasRegression:
    """The regression that estimates the bias. It receives covariates centered and divided by `covariate_scales`."""

    strata: Strata
    covariate_scales: Floats
    theta: float
    n_families: int

    @property
    def n_terms(self) -> int:
        """The number of batches and covariates."""
        return self.strata.n_batches + len(self.covariate_scales)

    @property
    def n_parameters(self) -> int:
        """The number of parameters of one gene."""
        return self.n_terms + PARAMETERS_PER_GROUP * self.strata.n_groups

    def correct_batches(self, sketch: Sketch) -> tuple[Sketch, BiasEstimates]:
        """Fit the batches, without covariates. Return the sketch by group, with the bias in its size factors."""
        bias, _ = self.estimate_bias(sketch.summary, np.empty((0, 0)))
        log_bias = np.maximum(bias.centered_beta[:, self.strata.batch].ravel(), MIN_LOG_BIAS)
        corrected = Sketch(_add_log_bias(sketch.summary, log_bias), _add_log_bias(sketch.extremes, log_bias))
        return corrected.merge_strata(self.strata.first_of_group), bias

    def estimate_bias(self, summary: Summary, covariates: Floats) -> tuple[BiasEstimates, Floats]:
        """Fit `summary` with `covariates` (terms x rows). Also return the norm of each gene's slopes in those."""
        n_batches = self.strata.n_batches
        n_terms = self.n_terms
        fits = fit_regressions(summary, self.strata, covariates, self.theta, self.n_families)
        covariance = _compute_covariance(fits, n_terms)
        beta = fits.parameters[:, GAMMA, :n_terms].copy()
        center, center_gradient = self._compute_center(summary, covariates, beta)

        # Centering adds the center to each group's η, so the variance of the sum follows by the delta method.
        gamma_covariance = covariance[:, 0]
        eta = np.arange(n_terms, self.n_parameters, PARAMETERS_PER_GROUP)
        center_covariance = np.einsum("gi,gij->gj", center_gradient, gamma_covariance[:, :n_terms])
        center_variance = (center_covariance[:, :n_terms] * center_gradient).sum(1, keepdims=True)
        log_mean_variance = gamma_covariance[:, eta, eta] + 2 * center_covariance[:, eta] + center_variance

        beta[:, :n_batches] -= center[:, None]
        beta[:, n_batches:] /= self.covariate_scales
        batch_counts = np.zeros((len(beta), n_batches))
        np.add.at(
            batch_counts.T, self.strata.batch, summary.sum_over_cells(summary.rows[COUNT]).reshape(len(beta), -1).T
        )
        coefficients = self._tabulate_coefficients(fits, covariance, batch_counts)
        bias = BiasEstimates(beta, coefficients, fits.loglik[:, -1] - fits.loglik[:, GAMMA], log_mean_variance)
        return bias, np.linalg.norm(fits.parameters[:, GAMMA:, n_batches:n_terms], axis=2).max(axis=1)

    def _compute_center(self, summary: Summary, covariates: Floats, beta: Floats) -> tuple[Floats, Floats]:
        """Return each gene's center ln(Σ s exp(z'β) / Σ s), and its gradient in `beta`."""
        n_batches = self.strata.n_batches
        row_counts = summary.rows_per_gene
        gene_starts = summary.indptr[: -1 : summary.n_strata]
        log_bias = np.repeat(beta[:, self.strata.batch].ravel(), np.diff(summary.indptr))
        for z, slope in zip(covariates, beta[:, n_batches:].T, strict=True):
            log_bias += z * np.repeat(slope, row_counts)
        max_log_bias = np.maximum.reduceat(log_bias, gene_starts)
        sizes = summary.rows[WEIGHT] * np.exp(summary.rows[LOG_SIZE])
        biased_sizes = sizes * np.exp(log_bias - np.repeat(max_log_bias, row_counts))
        gene_totals = np.add.reduceat(biased_sizes, gene_starts)
        center = max_log_bias + np.log(gene_totals / np.add.reduceat(sizes, gene_starts))

        stratum_totals = np.add.reduceat(biased_sizes, summary.indptr[:-1]).reshape(len(beta), -1)
        gradient = np.zeros_like(beta)
        np.add.at(gradient.T, self.strata.batch, stratum_totals.T)
        for k, z in enumerate(covariates):
            gradient[:, n_batches + k] = np.add.reduceat(biased_sizes * z, gene_starts)
        gradient /= gene_totals[:, None]
        return center, gradient

    def _tabulate_coefficients(self, fits: RegressionEstimates, covariance: Floats, batch_counts: Floats) -> Floats:
        """Return `BiasEstimates.coefficients`: contrasts with the first batch, and slopes in the original units."""
        n_batches = self.strata.n_batches
        value = fits.parameters[:, GAMMA:, : self.n_terms].copy()
        terms = np.arange(self.n_terms)
        variance = covariance[:, :, terms, terms]
        variance[..., :n_batches] += (batch_counts == 0)[:, None] / PSEUDOCOUNT
        value[..., 1:n_batches] -= value[..., :1]
        variance[..., 1:n_batches] += variance[..., :1] - 2 * covariance[:, :, 0, 1:n_batches]
        scales = np.concatenate([np.ones(n_batches), self.covariate_scales])
        table = np.stack([value / scales, np.sqrt(np.abs(variance)) / scales], axis=-1)
        return np.moveaxis(table, 1, 2)[:, 1:]


def _add_log_bias[T: RaggedTable](table: T, log_bias: Floats) -> T:
    """Return a copy of `table` with each unit's `log_bias` added to its log size factors."""
    rows = table.rows.copy()
    rows[LOG_SIZE] += log_bias[table.unit_of_row]
    return replace(table, rows=rows)


def _compute_covariance(fits: RegressionEstimates, n_terms: int) -> Floats:
    """Invert the observed information of Gamma and point-Gamma. Parameters on a boundary are treated as fixed."""
    # A diverging slope can make the curvature in φ overflow.
    curvature = np.where(np.isfinite(fits.curvature), fits.curvature, 0)
    for family in range(GAMMA, curvature.shape[1]):
        equals_previous = ~curvature[:, family].any(axis=(1, 2))
        curvature[equals_previous, family] = curvature[equals_previous, family - 1]
    curvature = curvature[:, GAMMA:]
    parameters = fits.parameters[:, GAMMA:]
    diagonal = np.einsum("...ii->...i", curvature)
    is_free = diagonal > MIN_INFORMATION
    for offset in (TAU, RHO):
        bounded_indices = slice(n_terms + offset, None, PARAMETERS_PER_GROUP)
        is_free[..., bounded_indices] &= parameters[..., bounded_indices] > 0
    scale = is_free / np.sqrt(np.where(is_free, diagonal, 1))
    outer_scale = scale[..., :, None] * scale[..., None, :]
    correlation = curvature * outer_scale
    np.einsum("...ii->...i", correlation)[...] = 1 + RIDGE
    return np.linalg.inv(correlation) * outer_scale
