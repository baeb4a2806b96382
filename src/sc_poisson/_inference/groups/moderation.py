"""Moderated tests: p-values and intervals are averaged over the posterior of each gene's variances (see `variance`)."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from scipy import special

from ..._core.types import Floats, Ints
from .blocks import map_gene_blocks
from .design import SampleDesign
from .regression import SampleRegression, compute_reml_terms
from .variance import VariancePrior, get_log_grids

INTERVAL_TAIL = 0.025
NORMAL_CRITICAL_VALUE = -special.ndtri(INTERVAL_TAIL)
MIN_PVALUE = 1e-300
# Below this statistic, the ratio of the effect to it is dominated by the error of the solver.
MIN_RELIABLE_STATISTIC = 0.5
# Residuals that the variances cannot explain inflate the effect's variance, beyond this tolerance.
PEARSON_TOLERANCE = 1.15
PEARSON_PRIOR_DF = 10.0


class EffectFit(NamedTuple):
    """The regression of a block of genes at fixed variances."""

    effect: Floats  # on the natural log scale
    variance: Floats  # of the effect
    statistic: Floats  # standard normal if the effect is 0
    null_variances: Floats  # samples x genes, from the variation between cells at the null fit
    pearson_scale: Floats  # see `compute_pearson_scale`


class SampleModel(Protocol):
    """The distribution of samples x genes of observations."""

    @property
    def design(self) -> SampleDesign:
        """The design of the samples."""

    def compute_loglik(self, gene_indices: Ints) -> Floats:
        """Return the restricted log likelihood on the grids of `get_log_grids`."""

    def fit_effects(self, gene_indices: Ints, variances: Floats) -> EffectFit:
        """Fit `gene_indices` at components x genes of `variances`."""


class EffectTest(NamedTuple):
    """The test of each gene's effect."""

    effect: Floats
    standard_error: Floats  # includes the uncertainty of the variances, so that ±1.96 times it is a 95% interval
    z: Floats  # the signed normal quantile of the p-value
    lower: Floats  # the 95% interval, which excludes 0 if and only if the p-value is below 0.05
    upper: Floats
    expected_error: Floats  # the standard error at the null fit and the prior's variances; independent of `z`
    sample_variance: Floats
    replicate_variance: Floats

    @property
    def pvalue(self) -> Floats:
        """The two-sided p-value."""
        return 2 * special.ndtr(-np.abs(self.z))


@dataclass(frozen=True)
class NormalModel:
    """Normal `values` with known `cell_variances`, both as samples x genes."""

    design: SampleDesign
    values: Floats
    cell_variances: Floats
    effect_values: Floats  # replace `values` in the estimate of the effect

    def compute_loglik(self, gene_indices: Ints) -> Floats:
        """Return the restricted log likelihood on the grids of `get_log_grids`."""
        values = self.values.take(gene_indices, axis=1)
        cell_variances = self.cell_variances.take(gene_indices, axis=1)
        sample_variances, replicate_variances = map(np.exp, get_log_grids(self.design))
        rows = []
        for variance in sample_variances:
            weights = 1 / (cell_variances + variance)
            sum_of_squares, log_determinant = compute_reml_terms(self.design, weights, values, replicate_variances)
            rows.append((np.log(weights).sum(axis=0) - sum_of_squares - log_determinant) / 2)
        return np.array(rows)

    def fit_effects(self, gene_indices: Ints, variances: Floats) -> EffectFit:
        """Fit `gene_indices` at components x genes of `variances`."""
        values = self.values.take(gene_indices, axis=1)
        cell_variances = self.cell_variances.take(gene_indices, axis=1)
        weights = 1 / (cell_variances + variances[0])
        regression = SampleRegression(self.design, weights, variances[1])
        fit = regression.fit(values)
        return EffectFit(
            effect=regression.fit(self.effect_values.take(gene_indices, axis=1)).effect,
            variance=regression.effect_variance,
            statistic=fit.effect / np.sqrt(regression.effect_variance),
            null_variances=cell_variances,
            pearson_scale=compute_pearson_scale(
                self.design,
                weights * (values - fit.fitted) ** 2,
                compute_penalty(fit.replicate_effects, variances[1]),
                expected_counts=weights,
            ),
        )


def compute_penalty(replicate_effects: Floats, replicate_variance: Floats | float) -> Floats:
    """Return each gene's sum of squared standardized `replicate_effects`, of which there may be none."""
    return (replicate_effects**2 / replicate_variance).sum(axis=0)


def compute_pearson_scale(design: SampleDesign, squares: Floats, penalty: Floats, expected_counts: Floats) -> Floats:
    """Return the moderated ratio of the sum of `squares` and `penalty` to its expectation, and at least 1."""
    if not design.has_replicates:
        return np.ones(len(penalty))
    # The squared residual of a small count is less informative about the variance than that of a normal variable.
    reliability = expected_counts / (expected_counts + 0.5)
    mean_reliability = reliability.mean(axis=0)
    observed = PEARSON_PRIOR_DF + (reliability * squares).sum(axis=0) + mean_reliability * penalty
    return np.maximum(observed / (PEARSON_PRIOR_DF + mean_reliability * design.residual_df) / PEARSON_TOLERANCE, 1)


def run_cell_level_test(model: SampleModel, n_cells: Ints, n_genes: int) -> EffectTest:
    """Test without replicates, where all variance is between cells. `n_cells` is per sample."""
    df = max(n_cells.sum() - n_cells.max() - 1.0, 1.0)

    def test_block(gene_indices: Ints) -> EffectTest:
        variances = np.zeros((2, len(gene_indices)))
        fit = model.fit_effects(gene_indices, variances)
        # Wallace's (1959) normal approximation of Student's t, and its inverse. Unlike the tail, it never underflows.
        z = np.sqrt((df - 0.5) * np.log1p(fit.statistic**2 / df))
        critical_value = np.sqrt(df * np.expm1(NORMAL_CRITICAL_VALUE**2 / (df - 0.5)))
        return _build_test(model.design, fit, special.ndtr(-z), critical_value, variances, variances)

    return EffectTest(*map_gene_blocks(test_block, np.arange(n_genes), model.design.n_samples))


def run_moderated_test(model: SampleModel, covariates: Floats, abundance: Floats) -> tuple[EffectTest, VariancePrior]:
    """Fit the prior of the variances to genes x terms of `covariates`, and test all genes."""
    genes = np.arange(len(abundance))
    loglik = compute_blocked_loglik(model, genes)
    prior = VariancePrior.fit(model.design, loglik, covariates, abundance)
    return run_posterior_test(model, prior, loglik), prior


def compute_blocked_loglik(model: SampleModel, gene_indices: Ints) -> Floats:
    """Call `model.compute_loglik` on blocks of `gene_indices`."""
    return map_gene_blocks(lambda block: [model.compute_loglik(block)], gene_indices, model.design.n_samples)[0]


def run_posterior_test(model: SampleModel, prior: VariancePrior, loglik: Floats) -> EffectTest:
    """Test all genes of `model`, which are also those of `prior` and `loglik`."""
    medians = prior.medians

    def test_block(gene_indices: Ints) -> EffectTest:
        posterior = prior.compute_posterior(gene_indices, loglik.take(gene_indices, axis=-1))
        variances = posterior.estimate_variances()
        fit = model.fit_effects(gene_indices, variances)
        regression = SampleRegression(model.design, 1 / (fit.null_variances + variances[0]), variances[1])
        # With its weights fixed, the variance of the estimate is linear in both components.
        slopes = regression.compute_variance_slopes() / regression.effect_variance
        inflation = (
            1
            + slopes[0] * (posterior.sample_variances[:, None, None] - variances[0])
            + slopes[1] * (posterior.replicate_variances[:, None] - variances[1])
        )
        scales = (1 / np.sqrt(inflation * fit.pearson_scale)).reshape(-1, len(gene_indices))
        probabilities = posterior.probabilities.reshape(scales.shape)
        tail = _compute_tail(np.abs(fit.statistic), probabilities, scales)
        critical_value = _estimate_critical_value(probabilities, scales)
        return _build_test(model.design, fit, tail, critical_value, variances, medians[:, gene_indices])

    block_cost = model.design.n_samples + loglik[..., 0].size // 8  # the grid is less work per entry than the fits
    return EffectTest(*map_gene_blocks(test_block, np.arange(loglik.shape[-1]), block_cost))


def _compute_tail(statistic: Floats, probabilities: Floats, scales: Floats) -> Floats:
    """Return the upper tail of a mixture of normal distributions whose standard deviations are 1 / `scales`."""
    return np.einsum("kg,kg->g", probabilities, special.ndtr(-statistic * scales))


def _estimate_critical_value(probabilities: Floats, scales: Floats) -> Floats:
    """Return the statistic at which `_compute_tail` is `INTERVAL_TAIL`, by one Newton step on log scales."""
    initial = NORMAL_CRITICAL_VALUE * np.einsum("kg,kg->g", probabilities, 1 / scales)
    tail = _compute_tail(initial, probabilities, scales)
    standardized = initial * scales
    slope = np.einsum("kg,kg,kg->g", probabilities, standardized, np.exp(-(standardized**2) / 2)) / np.sqrt(2 * np.pi)
    return initial * np.exp(np.clip(np.log(tail / INTERVAL_TAIL) * tail / slope, -0.5, 0.5))


def _build_test(
    design: SampleDesign, fit: EffectFit, tail: Floats, critical_value: Floats, variances: Floats, medians: Floats
) -> EffectTest:
    """Assemble the results. `tail` is half the p-value, and `medians` are the variances of the prior."""
    statistic = np.abs(fit.statistic)
    # The error of `critical_value` must not put it on the other side of the statistic.
    critical_value = np.where(
        tail < INTERVAL_TAIL, np.minimum(critical_value, statistic * (1 - 1e-6)), np.maximum(critical_value, statistic)
    )
    wald_margin = critical_value * np.sqrt(fit.variance)
    # The bound nearer to 0 interpolates the test statistic, which is 0 at the estimate.
    near_margin = np.where(
        statistic > MIN_RELIABLE_STATISTIC,
        critical_value * np.abs(fit.effect) / np.maximum(statistic, MIN_RELIABLE_STATISTIC),
        wald_margin,
    )
    is_positive = fit.effect > 0
    expected = SampleRegression(design, 1 / (fit.null_variances + medians[0]), medians[1])
    return EffectTest(
        effect=fit.effect,
        standard_error=wald_margin / NORMAL_CRITICAL_VALUE,
        z=-np.sign(fit.statistic) * special.ndtri(np.clip(tail, MIN_PVALUE, 0.5)),
        lower=fit.effect - np.where(is_positive, near_margin, wald_margin),
        upper=fit.effect + np.where(is_positive, wald_margin, near_margin),
        expected_error=np.sqrt(expected.effect_variance),
        sample_variance=variances[0],
        replicate_variance=variances[1],
    )
