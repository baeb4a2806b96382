"""A sufficient condition for the point mass to be the NPMLE, so that no search is needed. Many rare genes meet it.

The point mass is the NPMLE if, for every t, moving mass to t times its location does not increase the likelihood. Let m
be a cell's mean count. If all counts are 0 or 1, that follows from two conditions.

- For t < 1: Σ (e^m - 1 - m) over all cells is at most Σ m over the cells with a count.
- For t > 1, by Jensen's inequality: take m / (Σ m² / Σ m) in the cells with a count. For each fraction p, the lowest p
  of these values contribute at least p² / 2 to their mean, as the lowest p of a uniform on [0, 1] do.
"""

import numpy as np

from ..._core.numerics.elementary import MAX_EXPONENT
from ..._core.types import Bools
from ..._measurement.summary.reduce import COUNT
from ..._measurement.summary.summary import Summary


def is_point_mass_optimal(summary: Summary, theta: float) -> Bools:
    """Return for each unit whether the point mass is provably the NPMLE. That includes all units with no counts."""
    max_count = summary.rows[COUNT, summary.indptr[1:] - 1]
    is_optimal = max_count == 0
    binary_units = np.flatnonzero((max_count == 1) & (theta == 0))
    binary = summary.take(binary_units)
    x, log_size, weight = binary.rows
    n_detected = binary.sum_over_cells(x)
    m = np.exp(log_size)
    m *= (n_detected / binary.sum_over_cells(m))[binary.unit_of_row]

    # The condition for t < 1.
    is_optimal[binary_units] = binary.sum_over_cells(
        np.expm1(np.minimum(m, MAX_EXPONENT / 2)) - m
    ) <= binary.sum_over_cells(x * m)

    # The condition for t > 1, from cumulative sums within each unit in ascending order of m.
    detected_rows = np.flatnonzero(x)
    unit = binary.unit_of_row[detected_rows]
    detected_rows = detected_rows[np.lexsort((m[detected_rows], unit))]
    increments = weight[detected_rows] * np.array(
        [1 / n_detected[unit], m[detected_rows] / binary.sum_over_cells(m * m)[unit]]
    )
    cumulative = np.cumsum(increments, axis=1)
    fraction, contribution = cumulative - (cumulative - increments)[:, np.searchsorted(unit, unit)]
    is_optimal[binary_units[unit[contribution < fraction**2 / 2]]] = False
    return is_optimal
