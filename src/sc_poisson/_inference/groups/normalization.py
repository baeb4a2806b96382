"""Median-ratio size factors of samples, which are robust to changes in a few abundant genes."""

import numpy as np

from ..._core.types import Floats
from .contrast import Contrast

# A gene is informative about a sample's size factor if its expected total there is at least this.
MIN_INFORMATIVE_TOTAL = 3.0
MIN_INFORMATIVE_GENES = 10
TYPICAL_DISPERSION = 0.05  # between replicates
# The median of a count is about this much below its mean.
MEDIAN_OFFSET = 1 / 6


def normalize_size_factors(contrast: Contrast, totals: Floats, size_factors: Floats, min_genes: float) -> Floats:
    """Rescale `size_factors` per sample and then per arm, unless fewer than `min_genes` are informative."""
    totals = totals[:, totals.mean(axis=0) >= MIN_INFORMATIVE_TOTAL]
    if totals.shape[1] < max(min_genes, MIN_INFORMATIVE_GENES):
        return size_factors
    gene_totals = totals.sum(axis=0)
    normalized = size_factors * _compute_median_ratios(totals, size_factors, gene_totals / size_factors.sum())
    arm_totals = contrast.sum_by_arm(totals)
    arm_size_factors = contrast.sum_by_arm(normalized)
    geometric_mean_rates = np.sqrt(np.prod((arm_totals + MEDIAN_OFFSET) / arm_size_factors[:, None], axis=0))
    expected_in_smaller_arm = gene_totals / normalized.sum() * arm_size_factors.min()
    arm_ratios = _compute_median_ratios(arm_totals, arm_size_factors, geometric_mean_rates, expected_in_smaller_arm)
    normalized *= arm_ratios[contrast.arm_codes]
    return normalized * size_factors.sum() / normalized.sum()


def _compute_median_ratios(
    totals: Floats, size_factors: Floats, rates: Floats, precision: Floats | None = None
) -> Floats:
    """Return each row's weighted median of observed over expected totals, or 1 if too few genes are informative.

    The weights saturate as `precision` grows. It defaults to the expected totals.
    """
    expected = np.outer(size_factors, rates)
    precision = expected if precision is None else np.broadcast_to(precision, expected.shape)
    is_informative = precision >= MIN_INFORMATIVE_TOTAL
    is_estimable = is_informative.sum(axis=1) >= MIN_INFORMATIVE_GENES
    medians = np.ones(len(size_factors))
    if is_estimable.any():
        weights = is_informative / np.sqrt(1 / precision + TYPICAL_DISPERSION)
        ratios = (totals + MEDIAN_OFFSET) / expected
        medians[is_estimable] = np.quantile(
            ratios[is_estimable], 0.5, axis=1, weights=weights[is_estimable], method="inverted_cdf"
        )
    return medians
