"""The shape of a response: how a change in the mean is distributed among the cells.

Scaling all cells by one factor leaves the spread unchanged. So a response is uniform if the entire interval of
`log2_spread` is near 0, and heterogeneous if it is entirely far from 0. A non-significant test implies neither. The
spread does not count cells, so a claim of more or fewer cells also needs a change in the expressing fraction.
"""

from collections.abc import Mapping

import numpy as np

from ..._core.types import Floats, Ints
from ..thresholds import FALSE_DISCOVERY_RATE
from .expressing import compute_leave_one_out_range, estimate_expressing_fractions
from .moderation import NORMAL_CRITICAL_VALUE
from .sums import ContrastSums

# The shapes, with their descriptions for the report. The stored code is an index, so the order is fixed.
SHAPES = {
    "uniform": "The cells rise or fall by about the same factor.",
    "some_cells": "Some cells rise or fall, and the others much less.",
    "more_cells": "More of the cells express it. Their level may rise too.",
    "fewer_cells": "Fewer of the cells express it. Their level may fall too.",
}
# A change in spread is near 0 if |log2_spread| is below both this fraction of |log2fc| and `MAX_UNIFORM_LOG2_SPREAD`.
MAX_UNIFORM_FRACTION = 0.5
MAX_UNIFORM_LOG2_SPREAD = 0.5
# The fraction of expressing cells changes if the lower one is at most this multiple of the higher one, and differs
# from it by at least `MIN_FRACTION_DIFFERENCE`.
MAX_FRACTION_RATIO = 0.8
MIN_FRACTION_DIFFERENCE = 0.05


def classify_shapes(
    table: Mapping[str, Floats], sums: ContrastSums, gene_indices: Ints, scaled_size_factors: Floats
) -> Floats:
    """Return the code of each row's shape, or NaN. `gene_indices` maps the rows of `table` to the genes of `sums`."""
    terms = sums.contrast.terms
    if terms.modifier_codes is not None or len(np.unique(terms.values)) > 2:  # the arms do not describe the effect
        return np.full(len(gene_indices), np.nan)
    log2fc = table["log2fc"]
    log2_spread = table["log2_spread"]
    relative_bound = MAX_UNIFORM_FRACTION * np.abs(log2fc)
    equivalence_bound = np.minimum(relative_bound, MAX_UNIFORM_LOG2_SPREAD)
    spread_margin = NORMAL_CRITICAL_VALUE * table["log2_spread_se"]
    min_spread_change = np.abs(log2_spread) - spread_margin
    has_mean_change = table["qval_mean"] < FALSE_DISCOVERY_RATE
    has_spread_change = table["qval_variability"] < FALSE_DISCOVERY_RATE
    is_heterogeneous = has_mean_change & has_spread_change & (min_spread_change > equivalence_bound)
    # If the arm with the lower mean has the higher spread, the cells with low expression make the difference.
    is_lower_tail_change = is_heterogeneous & (log2fc * log2_spread < 0)
    low_min, low_max, high_min = np.full((3, len(log2fc)), np.nan)
    rows = np.flatnonzero(is_lower_tail_change)
    low_min[rows], low_max[rows], high_min[rows] = _compute_fraction_bounds(
        sums, gene_indices[rows], scaled_size_factors, log2fc[rows]
    )
    has_fraction_change = low_max <= np.minimum(MAX_FRACTION_RATIO * high_min, high_min - MIN_FRACTION_DIFFERENCE)
    has_partial_change = (low_min > MAX_FRACTION_RATIO) & (min_spread_change > relative_bound)
    conditions = {
        "uniform": has_mean_change & (np.abs(log2_spread) + spread_margin < equivalence_bound),
        "some_cells": (is_heterogeneous & ~is_lower_tail_change) | has_partial_change,
        "more_cells": has_fraction_change & (log2fc > 0),
        "fewer_cells": has_fraction_change & (log2fc < 0),
    }
    return np.select([conditions[shape] for shape in SHAPES], np.arange(len(SHAPES), dtype=np.float64), np.nan)


def _compute_fraction_bounds(
    sums: ContrastSums, gene_indices: Ints, scaled_size_factors: Floats, log2fc: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the minimum and maximum expressing fraction of the arm with the lower mean, and the other's minimum."""
    contrast = sums.contrast
    fractions = estimate_expressing_fractions(sums, gene_indices, scaled_size_factors)
    is_lower_arm = contrast.arm_codes[:, None] == (log2fc < 0)
    # A Gamma puts too much mass near 0 if a few cells are far above the others, so no detected cell counts as off.
    detection_rates = sums.sample_sums["n_detected"][:, gene_indices] / contrast.n_cells[:, None]
    fractions = np.where(is_lower_arm, np.maximum(fractions, detection_rates), fractions)
    replicate_codes = contrast.arm_codes if contrast.terms.replicate_codes is None else contrast.terms.replicate_codes
    reference_range, group_range = (
        compute_leave_one_out_range(fractions[in_arm], contrast.n_cells[in_arm], replicate_codes[in_arm])
        for in_arm in (contrast.arm_codes == 0, contrast.arm_codes == 1)
    )
    low_min, low_max = np.where(log2fc > 0, reference_range, group_range)
    return low_min, low_max, np.where(log2fc > 0, group_range[0], reference_range[0])
