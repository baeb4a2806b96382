"""The tests of one contrast, as columns of its table."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ..._core.arrays import expand_rows
from ..._core.types import Floats, Ints
from .blocks import map_gene_blocks
from .contrast import Contrast
from .discoveries import compute_weighted_qvalues, shrink_effects
from .mean import CountModel, MeanTest, run_mean_test
from .moderation import NORMAL_CRITICAL_VALUE, EffectTest
from .spread import SampleSpreads, ThinnedSums, run_variability_test
from .sums import ContrastSums

# The reasons for a missing test. The stored code is an index into this tuple, so the order is fixed.
REASONS = ("no_counts", "too_few_counts", "too_few_counts_for_variability", "too_few_replicates", "confounded")
# The column of each test's effect.
EFFECT_COLUMNS = {"mean": "log2fc", "variability": "log2_spread"}
TEST_COLUMNS = (
    *(
        name
        for test, effect in EFFECT_COLUMNS.items()
        for name in (effect, f"{effect}_se", f"stat_{test}", f"pval_{test}", f"qval_{test}")
    ),
    "log2fc_lower",
    "log2fc_upper",
    "log2fc_shrunk",
    "outlier_replicate",
    *(f"expected_se_{test}" for test in EFFECT_COLUMNS),
)
# Variability is tested if each arm is expected to have this much information, in pairs of molecules from one cell.
MIN_ARM_INFORMATION = 1.5


class MeanFit(NamedTuple):
    """The model of the tested genes' means, from which gene sets are tested."""

    gene_indices: Ints  # among the summed genes
    model: CountModel
    effects: Floats  # on the natural log scale
    prior_variances: Floats  # components x genes


def add_qvalues(table: dict[str, Floats]) -> None:
    """Fill the q-values of `table`, which has the reported genes."""
    for test in EFFECT_COLUMNS:
        z = table[f"stat_{test}"]
        is_tested = np.isfinite(z)
        if is_tested.any():
            expected_errors = table[f"expected_se_{test}"][is_tested] * np.log(2)
            table[f"qval_{test}"][is_tested] = compute_weighted_qvalues(z[is_tested], expected_errors)


def run_tests(
    sums: ContrastSums, gene_indices: Ints, size_factors: Floats, arm_means: Floats
) -> tuple[dict[str, Floats], MeanFit]:
    """Return the columns of all tests for `gene_indices`, without q-values, and the fit of their means."""
    contrast = sums.contrast
    totals = sums.sample_sums["total"].take(gene_indices, axis=1)
    arm_dispersion, is_informative, arm_log_spreads, *sample_spreads = map_gene_blocks(
        partial(_estimate_cell_variation, sums), gene_indices, contrast.n_samples
    )
    inverse_effective_cells = (
        np.bincount(contrast.sample_codes, sums.compute_relative_depths() ** 2) / contrast.n_cells**2
    )
    cell_dispersion = arm_dispersion[contrast.arm_codes] * inverse_effective_cells[:, None]
    model = CountModel(contrast.design, totals, size_factors, cell_dispersion)
    mean_test = run_mean_test(model, contrast.n_cells)
    mean_fit = MeanFit(gene_indices, model, mean_test.test.effect, mean_test.prior_variances)
    columns = _compute_mean_columns(contrast, model, mean_test, arm_means)
    columns["reason"] = np.where(is_informative, np.nan, REASONS.index("too_few_counts_for_variability"))
    informative = np.flatnonzero(is_informative)
    if len(informative) == 0:
        return columns, mean_fit
    variability_test = run_variability_test(
        contrast.design, contrast.n_cells, totals[:, informative], SampleSpreads(*sample_spreads)
    )
    spread_columns = {
        **_to_test_columns("variability", variability_test),
        **to_arm_columns("cv", np.sqrt(np.expm1(arm_log_spreads))),
    }
    return columns | {
        name: expand_rows(values, informative, len(gene_indices)) for name, values in spread_columns.items()
    }, mean_fit


def _estimate_cell_variation(sums: ContrastSums, gene_indices: Ints) -> list[np.ndarray]:
    """Return the statistics of the variation between cells, with genes on the last axis.

    For all genes: each arm's dispersion, and whether variability can be tested. Then, only for the genes where it
    can: each arm's log spread, and the fields of `SampleSpreads`.
    """
    thinned = ThinnedSums.from_sums(sums, gene_indices)
    pooled = np.maximum(thinned.estimate_log_spreads(pooled=True), 0)
    arm_information = sums.contrast.sum_by_arm(thinned.compute_information(pooled, sums.target_means[gene_indices]))
    is_informative = arm_information.min(axis=0) >= MIN_ARM_INFORMATION
    informative = np.flatnonzero(is_informative)
    sample_spreads, arm_log_spreads = thinned.take(informative).estimate_sample_spreads(pooled[:, informative])
    return [thinned.estimate_dispersion(), is_informative, arm_log_spreads, *sample_spreads]


def _compute_mean_columns(
    contrast: Contrast, model: CountModel, mean_test: MeanTest, arm_means: Floats
) -> dict[str, Floats]:
    test, outlier_samples, _ = mean_test
    # Without counts in one arm, the standard error is far larger than the distance to the nearer bound implies.
    near_margin = np.where(test.effect > 0, test.effect - test.lower, test.upper - test.effect)
    columns = _to_test_columns("mean", test) | {
        "log2fc_lower": test.lower / np.log(2),
        "log2fc_upper": test.upper / np.log(2),
        "log2fc_shrunk": shrink_effects(test.effect, near_margin / NORMAL_CRITICAL_VALUE) / np.log(2),
        "outlier_replicate": outlier_samples,
    }
    is_in_both_arms = np.all(model.design.membership @ np.eye(2)[contrast.arm_codes], axis=1)
    if is_in_both_arms.any() and not is_in_both_arms.all():
        columns |= to_arm_columns("mean", arm_means / _compute_replicate_imbalance(contrast, model, test))
    return columns


def _compute_replicate_imbalance(contrast: Contrast, model: CountModel, test: EffectTest) -> Floats:
    """Return arms x genes of the mean replicate effect, relative to that of all samples.

    In a partly paired design, dividing by it makes both arms' means describe the same replicates, as the effect does.
    """
    variances = np.array([test.sample_variance, test.replicate_variance])
    arm_size_factors = contrast.sum_by_arm(model.size_factors)[:, None]

    def compute_block(gene_indices: Ints) -> list[Floats]:
        fit = model.fit_counts(gene_indices, variances[:, gene_indices])
        sums = contrast.sum_by_arm(model.size_factors[:, None] * np.exp(model.expand_replicate_effects(fit)))
        return [sums / sums.sum(axis=0) * arm_size_factors.sum() / arm_size_factors]

    return map_gene_blocks(compute_block, np.arange(len(test.effect)), contrast.n_samples)[0]


def _to_test_columns(name: str, test: EffectTest) -> dict[str, Floats]:
    return {
        EFFECT_COLUMNS[name]: test.effect / np.log(2),
        f"{EFFECT_COLUMNS[name]}_se": test.standard_error / np.log(2),
        f"stat_{name}": test.z,
        f"pval_{name}": test.pvalue,
        f"expected_se_{name}": test.expected_error / np.log(2),
    }


def to_arm_columns(name: str, values: Floats | Ints) -> dict[str, Floats]:
    return {f"{name}_reference": values[0], f"{name}_group": values[1]}
