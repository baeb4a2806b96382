"""The test of variability, on the spread 1 + CV² of expression.

A sample's mean excess (see `sums`) is E exp(-c λ / E[λ]) - 1 + c, where c is its mean count after thinning. The
spread is that of the Gamma with this excess. For rare genes, it equals the moment estimate.

Thinning and the samples' log spreads depend on the arms. The regression on those log spreads takes any design.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ..._core.arrays import divide_or_zero
from ..._core.types import Floats, Ints
from .contrast import Contrast
from .design import SampleDesign
from .moderation import EffectTest, NormalModel, run_cell_level_test, run_moderated_test
from .sums import ContrastSums
from .variance import build_abundance_splines

MIN_LOG_SPREAD = np.log(0.5)  # noise can make an estimate negative
MAX_LOG_SPREAD = np.log(1e5)
TYPICAL_LOG_SPREAD = np.log(2)
NEWTON_STEPS = 6
MAX_STEP_LENGTH = 1.5
MIN_ABS_PHI = 1e-6  # approximates the Poisson limit
# Information is measured in pairs of molecules from the same cell. This much shrinks the estimates of each arm.
PRIOR_INFORMATION = 5.0
MAX_MEAN_RATIO = 1.5  # caps a sample's mean count, relative to its arm's, in its weight
MAX_LINEAR_STEP = 0.5  # a step is damped beyond this length or its standard error, whichever is larger
MIN_INFORMATION = 1e-9
MAX_VARIANCE = 1e4  # of a sample without information; a higher one makes the regression ill-conditioned
INITIAL_REPLICATE_VARIANCE = 0.005
LOG_SPREAD_OFFSET = 0.1


class SampleSpreads(NamedTuple):
    """One-step estimates of the log spread, as samples x genes."""

    null_estimates: Floats  # linearized at the pooled log spread, for the test statistic
    arm_estimates: Floats  # linearized at the log spread of the sample's arm, for the effect
    variances: Floats  # of `null_estimates`, from the variation between cells


@dataclass(frozen=True)
class ThinnedSums:
    """The sums of a block of genes after thinning. Arrays are samples x genes, and `log_spreads` are arms x genes."""

    contrast: Contrast
    total: Floats  # before thinning
    thinned: Floats
    excess: Floats
    depth_spread: Floats  # 1 + CV² of the cells' depths after thinning
    arm_sums: np.ndarray  # arms x genes of `sums.ARM_SUMS_DTYPE`

    @classmethod
    def from_sums(cls, sums: ContrastSums, gene_indices: Ints) -> Self:
        """Copy the sums of `gene_indices` into contiguous arrays."""
        sample_sums = sums.sample_sums.take(gene_indices, axis=1)
        total, thinned, excess = (sample_sums[name].copy() for name in ("total", "thinned", "excess"))
        depth_spread = sums.compute_depth_spreads(gene_indices)
        return cls(sums.contrast, total, thinned, excess, depth_spread, sums.arm_sums[:, gene_indices])

    def take(self, gene_indices: Ints) -> Self:
        """Return the sums of `gene_indices`."""
        arrays = (self.total, self.thinned, self.excess, self.depth_spread, self.arm_sums)
        return type(self)(self.contrast, *(array.take(gene_indices, axis=1) for array in arrays))

    @property
    def n_cells(self) -> Floats:
        """The number of cells in each sample, as a column."""
        return self.contrast.n_cells[:, None].astype(np.float64)

    @cached_property
    def _baseline_spread(self) -> Floats:
        """The apparent spread of each sample under constant expression, conditional on its total."""
        return (1 - 1 / np.maximum(self.total, 1)) * self.depth_spread

    @cached_property
    def _pair_counts(self) -> tuple[Floats, Floats]:
        """Each arm's pairs of molecules after thinning: observed, and expected under constant expression."""
        return self.arm_sums["pairs"], self.contrast.sum_by_arm(self.thinned**2 * self._baseline_spread / self.n_cells)

    @cached_property
    def _effective_means(self) -> Floats:
        """Each sample's mean count, from its pairs of molecules. The cap limits the weight of an outlying cell."""
        sum_by_arm = self.contrast.sum_by_arm
        sample_means = np.sqrt(self.total * np.maximum(self.total - 1, 0)) / self.n_cells
        arm_means = sum_by_arm(self.total) / sum_by_arm(self.n_cells)
        return np.minimum(sample_means, MAX_MEAN_RATIO * arm_means[self.contrast.arm_codes])

    def compute_information(self, log_spreads: Floats, mean_counts: Floats | None = None) -> Floats:
        """Return the inverse variance of each sample's log spread. `mean_counts` defaults to the sample's mean."""
        phi = np.maximum(np.expm1(log_spreads), 0)[self.contrast.arm_codes]
        m = (self._effective_means if mean_counts is None else mean_counts) * np.sqrt(self.depth_spread)
        return (self.n_cells - 1) * (1 + phi) / 2 * (m / (1 + phi * m)) ** 2 + MIN_INFORMATION

    def estimate_dispersion(self) -> Floats:
        """Return each arm's CV² from moments, which reflect a single outlying cell in full."""
        observed_pairs, expected_pairs = self._pair_counts
        pooled_dispersion = np.maximum(divide_or_zero(observed_pairs.sum(axis=0), expected_pairs.sum(axis=0)) - 1, 0)
        arm_dispersion = divide_or_zero(observed_pairs, expected_pairs) - 1
        information = self.contrast.sum_by_arm(self.compute_information(np.full((2, 1), TYPICAL_LOG_SPREAD)))
        arm_weight = information / (information + PRIOR_INFORMATION)
        return np.maximum(arm_weight * arm_dispersion + (1 - arm_weight) * pooled_dispersion, 0)

    def estimate_log_spreads(self, *, pooled: bool) -> Floats:
        """Return initial log spreads, per arm or `pooled` over both, ignoring the differences between samples."""
        sum_by_arm = self.contrast.sum_by_arm
        sums = np.array([*self._pair_counts, sum_by_arm(self.thinned), sum_by_arm(self.excess)])
        observed_pairs, expected_pairs, thinned, excess = sums + sums[:, ::-1] * pooled
        c = divide_or_zero(expected_pairs, thinned)
        observed_excess = divide_or_zero(excess * c, thinned)
        moment_estimates = divide_or_zero(observed_pairs, expected_pairs)
        log_spreads = np.log(np.clip(moment_estimates, np.exp(MIN_LOG_SPREAD), np.exp(MAX_LOG_SPREAD)))
        for _ in range(NEWTON_STEPS):
            expected_excess, slope, _ = _compute_gamma_excess(c, np.exp(log_spreads))
            step = np.clip(divide_or_zero(observed_excess - expected_excess, slope), -MAX_STEP_LENGTH, MAX_STEP_LENGTH)
            log_spreads = np.clip(log_spreads + step, MIN_LOG_SPREAD, MAX_LOG_SPREAD)
        return log_spreads

    def estimate_sample_spreads(self, pooled_log_spreads: Floats) -> tuple[SampleSpreads, Floats]:
        """Return the log spreads of the samples, and arms x genes of their weighted means."""
        sum_by_arm = self.contrast.sum_by_arm
        null_estimates, variances = self._linearize(pooled_log_spreads)
        # Far from the null, one step from the pooled value does not reach the value of an arm.
        arm_estimates, _ = self._linearize(self.estimate_log_spreads(pooled=False))
        weights = 1 / (variances + INITIAL_REPLICATE_VARIANCE)
        arm_log_spreads = sum_by_arm(weights * arm_estimates) / sum_by_arm(weights)
        arm_estimates -= np.minimum(arm_log_spreads, 0)[self.contrast.arm_codes]  # a true spread is at least 1
        return SampleSpreads(null_estimates, arm_estimates, variances), np.maximum(arm_log_spreads, 0)

    def _linearize(self, log_spreads: Floats) -> tuple[Floats, Floats]:
        """Return each sample's one-step estimate from `log_spreads`, and its variance from the variation of cells."""
        expected_excess, slope, thinned_slope = self._compute_expected_excess(log_spreads)
        information = self.compute_information(log_spreads)
        inflation = self._estimate_variance_inflation(information, slope, thinned_slope)
        step = divide_or_zero(self.excess - expected_excess, slope)
        # The excess is linear in the spread rather than in its logarithm, so a long step overshoots.
        max_linear = np.maximum(np.sqrt(1 / information), MAX_LINEAR_STEP)
        step = np.where(step > max_linear, max_linear * (1 + np.log(np.maximum(step / max_linear, 1))), step)
        return log_spreads[self.contrast.arm_codes] + step, inflation[self.contrast.arm_codes] / information

    def _compute_expected_excess(self, log_spreads: Floats) -> tuple[Floats, Floats, Floats]:
        """Return each sample's expected excess, and its derivatives in the log spread and in `thinned`."""
        spread = np.exp(log_spreads)[self.contrast.arm_codes]
        n = self.n_cells
        # The sample's mean absorbs part of the variation between its cells.
        shrinkage = 1 + np.maximum(spread - 1, 0) * self.depth_spread / n
        apparent_spread = spread * self._baseline_spread / shrinkage
        excess, slope, thinned_slope = _compute_gamma_excess(self.thinned / n, apparent_spread)
        return n * excess, slope * np.maximum(n - self.depth_spread, 0) / shrinkage, thinned_slope

    def _estimate_variance_inflation(self, information: Floats, slope: Floats, thinned_slope: Floats) -> Floats:
        """Return arms x genes of the variance of the excess within samples, relative to that under a Gamma.

        The ratio exceeds 1 if expression has a longer tail than the Gamma.
        """
        sum_by_arm = self.contrast.sum_by_arm
        sums = self.arm_sums
        # The sum of squares of `excess - coefficient * thinned` over cells, centered within each sample.
        coefficient = divide_or_zero(sum_by_arm(thinned_slope * self.thinned), sum_by_arm(self.thinned))
        observed = (
            sums["excess_squared"] - 2 * coefficient * sums["cross_product"] + coefficient**2 * sums["thinned_squared"]
        )
        observed -= sum_by_arm((self.excess - coefficient[self.contrast.arm_codes] * self.thinned) ** 2 / self.n_cells)
        expected = sum_by_arm(slope**2 / information)
        pooled_ratio = divide_or_zero(observed.sum(axis=0), expected.sum(axis=0))
        ratio = (divide_or_zero(observed, expected) + pooled_ratio) / 2
        total_information = sum_by_arm(information).sum(axis=0)
        return (total_information * ratio + PRIOR_INFORMATION) / (total_information + PRIOR_INFORMATION)


def _compute_gamma_excess(c: Floats, spread: Floats) -> tuple[Floats, Floats, Floats]:
    """Return a cell's expected excess under a Gamma, and its derivatives in the log spread and in the mean count `c`.

    A `spread` below 1 represents a binomial: the counts under constant expression, conditional on their total.
    """
    phi = np.where(np.abs(spread - 1) < MIN_ABS_PHI, MIN_ABS_PHI, spread - 1)
    c_phi = np.maximum(c * phi, MIN_ABS_PHI - 1)
    log1p_c_phi = np.log1p(c_phi)
    detection_probability = -np.expm1(-log1p_c_phi / phi)
    zero_probability = 1 - detection_probability
    phi_slope = zero_probability * (log1p_c_phi - c_phi / (1 + c_phi)) / phi**2
    return c - detection_probability, phi_slope * spread, 1 - zero_probability / (1 + c_phi)


def run_variability_test(design: SampleDesign, n_cells: Ints, totals: Floats, spreads: SampleSpreads) -> EffectTest:
    """Test the effect on the log spread. `n_cells` is per sample, and `totals` gives each gene's abundance."""
    model = NormalModel(
        design, spreads.null_estimates, np.minimum(spreads.variances, MAX_VARIANCE), spreads.arm_estimates
    )
    gene_totals = totals.sum(axis=0)
    if not design.has_replicates:
        return run_cell_level_test(model, n_cells, len(gene_totals))
    # A gene with a large spread marks a subpopulation, whose size differs between samples.
    weights = 1 / (model.cell_variances + INITIAL_REPLICATE_VARIANCE)
    pooled = np.maximum(np.average(spreads.null_estimates, axis=0, weights=weights), 0)
    covariates = np.column_stack([build_abundance_splines(np.log(gene_totals)), np.log(pooled + LOG_SPREAD_OFFSET)])
    return run_moderated_test(model, covariates, gene_totals)[0]
