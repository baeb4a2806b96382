"""The test of the mean: a negative binomial regression of each sample's total count.

A total with mean m has the variance m + d m². Its dispersion d is the sum of two parts: the variation between its
cells, which decreases with their number, and the sample variance (see `variance`). Replicate effects add to ln m.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..._core.types import Floats, Ints
from .blocks import map_gene_blocks
from .design import SampleDesign
from .moderation import (
    EffectFit,
    EffectTest,
    NormalModel,
    compute_blocked_loglik,
    compute_pearson_scale,
    compute_penalty,
    run_cell_level_test,
    run_moderated_test,
    run_posterior_test,
)
from .regression import MIN_WEIGHT, SampleRegression, compute_reml_terms
from .variance import VariancePrior, build_abundance_splines, get_log_grids

# Added to each gene in proportion to the size factors, so that a gene without counts in one arm has a finite effect.
PRIOR_COUNT = 0.5
LIKELIHOOD_PRIOR_COUNT = 0.01  # `PRIOR_COUNT` would inflate the variances of rare genes
# The likelihood of the variances is expanded around the fit at this sample variance and replicate variance.
INITIAL_VARIANCES = (0.1, 0.3)
MIN_DISPERSION = 1e-6
MAX_NEWTON_STEPS = 30
MAX_STEP_LENGTH = 3.0
STEP_LENGTH_DECAY = 0.9  # prevents cycles
DEVIANCE_TOLERANCE = 1e-2  # of the last step, which leaves an error of about its square
# A gene's CV² between cells is shrunk to the typical one by this many pairs of molecules, and offset in its logarithm.
PRIOR_PAIR_COUNT = 2.0
CV_SQUARED_OFFSET = 0.2
# An outlier's rate is this many times that of every other replicate.
MIN_OUTLIER_FOLD = 10.0
# Above this sample variance, a few samples can dominate the mean of an arm.
MAX_GAMMA_VARIANCE = 0.5


class CountFit(NamedTuple):
    """Negative binomial regressions of a block of genes."""

    effect: Floats  # per gene
    means: Floats  # samples x genes
    replicate_effects: Floats  # replicates x genes; has no rows without repeated samples
    deviance: Floats  # per gene; includes the penalty of `replicate_effects`


@dataclass(frozen=True)
class CountModel:
    """Negative binomial samples x genes of `totals`."""

    design: SampleDesign
    totals: Floats
    size_factors: Floats  # per sample
    cell_dispersion: Floats  # the part of each total's dispersion that comes from the variation between its cells

    def compute_loglik(self, gene_indices: Ints) -> Floats:
        """Return the Cox-Reid adjusted log likelihood on the grids of `get_log_grids`."""
        y, cell_dispersion = self._take_genes(gene_indices, 0)
        variances = np.broadcast_to(np.array(INITIAL_VARIANCES)[:, None], (2, len(gene_indices)))
        fit = self.fit_counts(gene_indices, variances, prior_count=LIKELIHOOD_PRIOR_COUNT)
        residuals = y / fit.means - 1
        working_response = residuals + self.expand_replicate_effects(fit)
        sample_variances, replicate_variances = map(np.exp, get_log_grids(self.design))
        rows = []
        for variance in sample_variances:
            shape = 1 / (cell_dispersion + variance)
            weights = fit.means * shape / (fit.means + shape)
            sum_of_squares, log_determinant = compute_reml_terms(
                self.design, weights, working_response, replicate_variances
            )
            # The quadratic cost of shrinking the replicate effects. A gain is ignored, as an outlier exaggerates it.
            cost = np.maximum(sum_of_squares - np.einsum("sg,sg,sg->g", weights, residuals, residuals), 0)
            rows.append(compute_shape_loglik(y, fit.means, shape) - (cost + log_determinant) / 2)
        return np.array(rows)

    def fit_effects(self, gene_indices: Ints, variances: Floats) -> EffectFit:
        """Fit `gene_indices` at components x genes of `variances`, and test by the change in deviance."""
        y, cell_dispersion = self._take_genes(gene_indices, PRIOR_COUNT)
        fit = self.fit_counts(gene_indices, variances)
        null_fit = self.fit_counts(gene_indices, variances, is_null=True)
        weights = 1 / (1 / fit.means + cell_dispersion + variances[0])
        return EffectFit(
            effect=fit.effect,
            variance=SampleRegression(self.design, weights, variances[1]).effect_variance,
            statistic=np.sign(fit.effect) * np.sqrt(np.maximum(null_fit.deviance - fit.deviance, 0)),
            null_variances=1 / null_fit.means + cell_dispersion,
            pearson_scale=compute_pearson_scale(
                self.design,
                weights * (y / fit.means - 1) ** 2,
                compute_penalty(fit.replicate_effects, variances[1]),
                expected_counts=fit.means,
            ),
        )

    def fit_counts(
        self, gene_indices: Ints, variances: Floats, *, is_null: bool = False, prior_count: float = PRIOR_COUNT
    ) -> CountFit:
        """Fit `gene_indices` at components x genes of `variances`. With `is_null`, the effect is fixed at 0."""
        y, cell_dispersion = self._take_genes(gene_indices, prior_count)
        dispersion = cell_dispersion + variances[0] + MIN_DISPERSION
        return fit_negative_binomial(
            self.design, y, self.size_factors[:, None], dispersion, variances[1], is_null=is_null
        )

    def compute_null_residuals(self, gene_indices: Ints, variances: Floats) -> tuple[Floats, Floats]:
        """Return samples x genes of residuals on the log scale at the null fit, and their weights.

        The residuals include the replicate effects. With the weights and `variances[1]`, they suit `SampleRegression`.
        """
        y, cell_dispersion = self._take_genes(gene_indices, PRIOR_COUNT)
        fit = self.fit_counts(gene_indices, variances, is_null=True)
        residuals = y / fit.means - 1 + self.expand_replicate_effects(fit)
        return residuals, 1 / (1 / fit.means + cell_dispersion + variances[0])

    def expand_replicate_effects(self, fit: CountFit) -> Floats | float:
        """Return the effect of each sample's replicate."""
        return fit.replicate_effects[self.design.replicate_indices] if self.design.has_repeated_samples else 0.0

    def to_normal_model(self, gene_indices: Ints) -> NormalModel:
        """Return the normal model of the log rates of `gene_indices`."""
        y, cell_dispersion = self._take_genes(gene_indices, PRIOR_COUNT * self.design.n_samples)
        log_rates = np.log(y / self.size_factors[:, None])
        return NormalModel(self.design, log_rates, 1 / y + cell_dispersion, log_rates)

    def _take_genes(self, gene_indices: Ints, prior_count: float) -> tuple[Floats, Floats]:
        """Return the totals with `prior_count`, and the cell dispersions."""
        prior_counts = prior_count * self.size_factors[:, None] / self.size_factors.sum()
        return self.totals.take(gene_indices, axis=1) + prior_counts, self.cell_dispersion.take(gene_indices, axis=1)


class MeanTest(NamedTuple):
    """The result of `run_mean_test`."""

    test: EffectTest
    outlier_samples: Floats  # per gene: the index of a sample, or NaN
    prior_variances: Floats  # components x genes; independent of the effect


def run_mean_test(model: CountModel, n_cells: Ints) -> MeanTest:
    """Test every gene of `model`, each of which must have counts. `n_cells` is per sample."""
    gene_totals = model.totals.sum(axis=0)
    n_genes = len(gene_totals)
    if not model.design.has_replicates:
        return MeanTest(run_cell_level_test(model, n_cells, n_genes), np.full(n_genes, np.nan), np.zeros((2, n_genes)))
    test, prior = run_moderated_test(model, _build_prior_covariates(model, n_cells), gene_totals)
    (outlier_samples,) = map_gene_blocks(
        lambda block: [_find_outlier_samples(model, block)], np.arange(n_genes), model.design.n_samples
    )
    skewed_genes = np.flatnonzero(np.isfinite(outlier_samples) | (test.sample_variance > MAX_GAMMA_VARIANCE))
    if len(skewed_genes):
        _apply_log_scale_test(test, model, prior, skewed_genes)
    return MeanTest(test, outlier_samples, prior.medians)


def _build_prior_covariates(model: CountModel, n_cells: Ints) -> Floats:
    """Return genes x terms. A gene that varies more between cells also varies more between samples."""
    mean_counts = model.totals.sum(axis=0) / n_cells.sum()
    cv_squared = n_cells @ model.cell_dispersion / len(n_cells)
    typical = np.median(cv_squared[mean_counts >= np.quantile(mean_counts, 0.75)])
    pair_counts = n_cells.sum() * mean_counts**2 / 2
    shrunk = (pair_counts * cv_squared + PRIOR_PAIR_COUNT * typical) / (pair_counts + PRIOR_PAIR_COUNT)
    return np.column_stack([build_abundance_splines(np.log(mean_counts)), np.log(CV_SQUARED_OFFSET + shrunk)])


def _find_outlier_samples(model: CountModel, gene_indices: Ints) -> Floats:
    """Return the sample whose rate is far above those of all other replicates, or NaN."""
    totals = model.totals.take(gene_indices, axis=1)
    lower_rates = (totals - 2 * np.sqrt(totals)) / model.size_factors[:, None]
    max_samples = lower_rates.argmax(axis=0)
    is_other = model.design.replicate_indices[:, None] != model.design.replicate_indices[max_samples]
    pooled_rate = ((totals * is_other).sum(axis=0) + 1) / (model.size_factors @ is_other)
    other_rate = np.maximum((lower_rates * is_other).max(axis=0), pooled_rate)
    return np.where(lower_rates.max(axis=0) > MIN_OUTLIER_FOLD * other_rate, max_samples, np.nan)


def _apply_log_scale_test(test: EffectTest, model: CountModel, prior: VariancePrior, gene_indices: Ints) -> None:
    """Weaken `test` in place to the evidence of the log rates, which a few high samples cannot dominate."""
    log_model = model.to_normal_model(gene_indices)
    loglik = compute_blocked_loglik(log_model, np.arange(len(gene_indices)))
    log_test = run_posterior_test(log_model, prior._replace(locations=prior.locations[:, gene_indices]), loglik)
    z = test.z[gene_indices]
    test.z[gene_indices] = np.clip(log_test.z, np.minimum(z, 0), np.maximum(z, 0))
    test.lower[gene_indices] = np.minimum(test.lower[gene_indices], log_test.lower)
    test.upper[gene_indices] = np.maximum(test.upper[gene_indices], log_test.upper)


def compute_shape_loglik(y: Floats, means: Floats, shape: Floats) -> Floats:
    """Return each gene's negative binomial log likelihood, without the terms that are constant in `shape`.

    Gosper's approximation of the gamma function is several times faster than `gammaln`, and errs by under 0.025.
    """
    total_shape = y + shape
    log_ratio = np.log(total_shape / (means + shape))
    correction = np.log((shape / total_shape) ** 2 * (1 + y / (shape + 1 / 6)))
    return np.einsum("sg,sg->g", total_shape, log_ratio) + correction.sum(axis=0) / 2


def fit_negative_binomial(
    design: SampleDesign,
    y: Floats,
    size_factors: Floats,
    dispersion: Floats,
    replicate_variance: Floats,
    *,
    is_null: bool = False,
) -> CountFit:
    """Fit samples x genes of positive `y` by Newton's method at fixed variances. `size_factors` is a column."""
    # The initial fit is to log rates, which are shrunk towards the gene's rate by one count.
    pooled_means = size_factors * (y.sum(axis=0) / size_factors.sum())
    initial_means = (y + 1) / (1 + 1 / pooled_means)
    regression = SampleRegression(design, 1 / (1 / initial_means + dispersion), replicate_variance, is_null=is_null)
    effect, log_rates, replicate_effects = regression.fit(np.log(initial_means / size_factors))
    active = np.arange(y.shape[1])  # the genes that have not converged
    for iteration in range(MAX_NEWTON_STEPS):
        active_y, active_dispersion, active_log_rates = (
            array.take(active, axis=1) for array in (y, dispersion, log_rates)
        )
        means = size_factors * np.exp(active_log_rates)
        damping = 1 / (1 + active_dispersion * means)
        curvature = np.maximum(means * (1 + active_dispersion * active_y) * damping**2, MIN_WEIGHT)
        regression = SampleRegression(design, curvature, replicate_variance[active], is_null=is_null)
        target = regression.fit(active_log_rates + (active_y - means) * damping / curvature)
        step = target.fitted - active_log_rates
        max_length = MAX_STEP_LENGTH * STEP_LENGTH_DECAY**iteration
        step_scale = max_length / np.maximum(np.abs(step).max(axis=0), max_length)
        log_rates[:, active] = active_log_rates + step_scale * step
        effect[active] += step_scale * (target.effect - effect[active])
        replicate_effects[:, active] += step_scale * (target.replicate_effects - replicate_effects[:, active])
        active = active[np.einsum("sg,sg,sg->g", curvature, step, step) > DEVIANCE_TOLERANCE]
        if len(active) == 0:
            break
    means = size_factors * np.exp(log_rates)
    log_ratio = np.log((1 + dispersion * y) / (1 + dispersion * means))
    deviance = 2 * (y * np.log(y / means) - (y + 1 / dispersion) * log_ratio).sum(axis=0)
    return CountFit(effect, means, replicate_effects, deviance + compute_penalty(replicate_effects, replicate_variance))
