"""The test of gene sets, with replicates as the experimental units.

A sample's score for a set is a weighted mean of its genes' residuals at the null fit. The scores are regressed on the
design, and their variance is estimated from their own residuals, so it includes any correlation between the genes.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from ..._core.arrays import expand_rows
from ..._core.types import Floats, Ints
from .blocks import map_gene_blocks
from .contrast import Contrast
from .design import SampleDesign
from .moderation import MIN_PVALUE, compute_penalty
from .regression import SampleRegression, compute_reml_terms
from .testing import MeanFit

SET_COLUMNS = ("n_genes", "log2fc", "stat", "pval", "qval", "reason")
# The stored code is an index into this tuple, so the order is fixed.
SET_REASONS = ("too_few_genes", "too_few_replicates", "confounded")
MIN_SET_GENES = 3
GENE_SCALE_PRIOR_DF = 4.0
# Genes whose effect is more standard errors than this from the modal effect are excluded from its baseline.
BIWEIGHT_CUTOFF = 2.5
# That baseline relies on this fraction of the genes, the most precise, because the cutoff misses changes in the others.
PRECISE_GENE_FRACTION = 0.2
CENTERING_ITERATIONS = 20
NEGLIGIBLE_VARIANCE = 1e-12
# The grid of a score's replicate variance over its sample variance, with a step of 1.
LOG_VARIANCE_RATIOS = np.arange(-5.0, 10.0)


class GeneResiduals(NamedTuple):
    """The null fit of each gene. Genes are the last axis."""

    residuals: Floats  # observed over expected totals, minus 1; includes the replicate effects
    weights: Floats
    effect: Floats  # of `residuals`
    effect_variance: Floats  # at the prior's variances


def build_untested_set_rows(contrast: Contrast, n_sets: int) -> dict[str, Floats]:
    """Return `SET_COLUMNS` for sets without any tested gene."""
    reason = "too_few_genes" if contrast.is_testable else contrast.untestable_reason
    values = {"n_genes": 0, "reason": SET_REASONS.index(reason)}
    return {name: np.full(n_sets, values.get(name, np.nan), np.float64) for name in SET_COLUMNS}


def build_tested_set_rows(
    contrast: Contrast, fit: MeanFit, membership: sparse.csr_array, *, is_normalized: bool
) -> dict[str, Floats]:
    """Return `SET_COLUMNS` for `membership`, the signed weights of sets x genes of `fit`.

    If `is_normalized`, changes are tested relative to those of the other genes.
    """
    from scipy.stats import false_discovery_control

    n_genes = np.diff(membership.indptr)
    rows = build_untested_set_rows(contrast, len(n_genes)) | {"n_genes": n_genes.astype(np.float64)}
    tested_sets = np.flatnonzero(n_genes >= MIN_SET_GENES)
    if len(tested_sets) == 0:
        return rows
    membership = membership[tested_sets]
    genes = GeneResiduals(
        *map_gene_blocks(lambda block: _fit_null(fit, block), np.arange(membership.shape[1]), contrast.n_samples)
    )
    absolute_membership = abs(membership)
    total_weights = genes.weights @ absolute_membership.T
    scores = (genes.weights * genes.residuals) @ membership.T / total_weights
    mean_signs = genes.weights @ membership.T / total_weights
    sampling_variances = genes.weights @ membership.power(2).T / total_weights**2
    baselines = _estimate_baselines(genes) if is_normalized else [np.zeros((contrast.n_samples, 1))]

    def test_block(block: Ints) -> list[Floats]:
        relative_scores = (scores[:, block] - baseline * mean_signs[:, block] for baseline in baselines)
        z = np.array(
            [run_score_test(contrast.design, values, sampling_variances[:, block]) for values in relative_scores]
        )
        return [np.clip(0, z.min(axis=0), z.max(axis=0))]  # a change must hold against every baseline

    (z,) = map_gene_blocks(test_block, np.arange(len(tested_sets)), contrast.n_samples)
    # The residuals saturate at large changes, so the set's effect is the mean of the genes' fitted effects.
    precisions = 1 / genes.effect_variance
    effects = membership @ (precisions * fit.effects) / (absolute_membership @ precisions)
    pvalues = 2 * special.ndtr(-np.abs(z))
    columns = {
        "log2fc": effects / np.log(2) / contrast.terms.arm_distance,
        "stat": z,
        "pval": pvalues,
        "qval": false_discovery_control(pvalues),
    }
    rows["reason"][tested_sets] = np.nan
    return rows | {name: expand_rows(values, tested_sets, len(n_genes)) for name, values in columns.items()}


def _fit_null(fit: MeanFit, gene_indices: Ints) -> GeneResiduals:
    design = fit.model.design
    sample_variance, replicate_variance = np.maximum(fit.prior_variances[:, gene_indices], NEGLIGIBLE_VARIANCE)
    # Fitted replicate effects would correlate the weights with the residuals, which biases scores by depth.
    variances = np.array([sample_variance, np.full(len(gene_indices), NEGLIGIBLE_VARIANCE)])
    residuals, weights = fit.model.compute_null_residuals(gene_indices, variances)
    # At the null fit, the scale is independent of the direction of the residuals, so the scores' t test stays valid.
    null_squares = _sum_squares(design, residuals, weights, replicate_variance, is_null=True)
    scale = np.maximum((GENE_SCALE_PRIOR_DF + null_squares) / (GENE_SCALE_PRIOR_DF + design.residual_df + 1), 1)
    regression = SampleRegression(design, weights, replicate_variance)
    # This is below 1 to the extent that replicate effects do not cancel in the contrast.
    efficiency = SampleRegression(design, weights, 0.0).effect_variance / regression.effect_variance
    return GeneResiduals(
        residuals, weights * efficiency / scale, regression.fit(residuals).effect, regression.effect_variance
    )


def _sum_squares(
    design: SampleDesign, values: Floats, weights: Floats, replicate_variance: Floats | float, *, is_null: bool = False
) -> Floats:
    """Return the generalized residual sum of squares of each column of `values`."""
    fit = SampleRegression(design, weights, replicate_variance, is_null=is_null).fit(values)
    return (weights * (values - fit.fitted) ** 2).sum(axis=0) + compute_penalty(
        fit.replicate_effects, replicate_variance
    )


def _estimate_baselines(genes: GeneResiduals) -> list[Floats]:
    """Return two columns of each sample's mean residual: over all genes, and over those near the modal effect.

    A large set detects a small bias of its baseline. Changes in one direction bias the first, and the second is
    arbitrary if most genes change.
    """
    reliability = 1 / (1 + (genes.effect_variance / np.quantile(genes.effect_variance, PRECISE_GENE_FRACTION)) ** 2)
    center = 0.0
    for _ in range(CENTERING_ITERATIONS):
        squared_distances = (genes.effect - center) ** 2 / genes.effect_variance / BIWEIGHT_CUTOFF**2
        biweights = reliability * np.maximum(1 - squared_distances, NEGLIGIBLE_VARIANCE) ** 2
        center = float(np.average(genes.effect, weights=biweights / genes.effect_variance))
    return [
        np.average(genes.residuals, axis=1, weights=weights, keepdims=True)
        for weights in (genes.weights, genes.weights * biweights)
    ]


def run_score_test(design: SampleDesign, scores: Floats, sampling_variances: Floats) -> Floats:
    """Return the signed normal quantile of the p-value of each set's effect. Both arrays are samples x sets.

    This is a random-effects meta-regression with the t test of Knapp and Hartung (2003). `sampling_variances`, which
    assume independent genes, only weight the samples.
    """
    weights, scores = _standardize_scores(design, scores, sampling_variances)
    ratios = _estimate_variance_ratios(design, scores, weights) if design.has_repeated_samples else 1.0
    regression = SampleRegression(design, weights, ratios)
    fit = regression.fit(scores)
    variance = regression.effect_variance * _sum_squares(design, scores, weights, ratios) / design.residual_df
    df: Floats | int = design.residual_df
    if design.has_repeated_samples:
        df, inflation = _combine_strata(design, regression, weights, ratios)
        variance *= inflation
    if design.n_pairs and design.membership.sum(axis=1).max() > 2:
        # Replicates can differ in their effect, which more samples of each do not average out.
        n_replicates = design.membership.shape[0]
        contributions = design.membership @ (regression.compute_influence() * (scores - fit.fitted))
        variance = np.maximum(variance, (contributions**2).sum(axis=0) * n_replicates / (n_replicates - 1))
        df = np.minimum(df, n_replicates - 1)
    statistic = fit.effect / np.sqrt(np.maximum(variance, NEGLIGIBLE_VARIANCE))
    return -np.sign(statistic) * special.ndtri(np.maximum(special.stdtr(df, -np.abs(statistic)), MIN_PVALUE))


def _standardize_scores(design: SampleDesign, scores: Floats, sampling_variances: Floats) -> tuple[Floats, Floats]:
    """Return weights of mean 1 that include a moment estimate of the sample variance, and `scores` on their scale."""
    mean_precision = (1 / sampling_variances).mean(axis=0)
    df = design.within_df if design.has_repeated_samples else design.residual_df
    squares = _sum_squares(design, scores, 1 / sampling_variances, np.exp(LOG_VARIANCE_RATIOS[-1]) / mean_precision)
    weights = 1 / (sampling_variances + np.maximum(squares / max(df, 1) - 1, 0) / mean_precision)
    return weights / weights.mean(axis=0), scores * np.sqrt(weights.mean(axis=0))


def _estimate_variance_ratios(design: SampleDesign, scores: Floats, weights: Floats) -> Floats:
    """Return each set's replicate variance over its sample variance, by REML with parabolic interpolation."""
    squares, log_determinants = compute_reml_terms(design, weights, scores, np.exp(LOG_VARIANCE_RATIOS))
    deviances = design.residual_df * np.log(np.maximum(squares, NEGLIGIBLE_VARIANCE)) + log_determinants
    nodes = np.clip(deviances.argmin(axis=0), 1, len(deviances) - 2)
    lower, middle, upper = np.take_along_axis(deviances, nodes + np.array([[-1], [0], [1]]), axis=0)
    offsets = (lower - upper) / 2 / np.maximum(lower - 2 * middle + upper, NEGLIGIBLE_VARIANCE)
    return np.exp(LOG_VARIANCE_RATIOS[nodes] + np.clip(offsets, -1, 1))


def _combine_strata(
    design: SampleDesign, regression: SampleRegression, weights: Floats, ratios: Floats | float
) -> tuple[Floats, Floats]:
    """Return Satterthwaite's degrees of freedom, and Meier's (1953) factor on the variance for estimated weights.

    Both follow from the fractions of the effect's variance that arise between and within replicates.
    """
    variance_of_replicate_means = ratios + 1 / (design.membership @ weights).mean(axis=0)
    between_variance = regression.compute_variance_slopes()[1] * variance_of_replicate_means
    between_fraction = np.minimum(between_variance / regression.effect_variance, 1)
    between_df = max(design.residual_df - design.within_df, 1)
    within_df = max(design.within_df, 1)
    df = 1 / (between_fraction**2 / between_df + (1 - between_fraction) ** 2 / within_df)
    return df, 1 + 4 * between_fraction * (1 - between_fraction) * (1 / between_df + 1 / within_df)
