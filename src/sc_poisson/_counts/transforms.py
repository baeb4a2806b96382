"""Inversion of normalisation and log transforms, verified by the integrality of the result.

A saved value is exact only to its last digit, so each represents an interval. A cell's *scale* is the normalised value
of one molecule. The cell is solved if each of its intervals contains exactly one integer multiple of its scale.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from .._core.jit import kernel, nonallocating
from .._core.limits import MAX_COUNT
from .._core.types import Floats, Ints

LOG_BASES = (np.e, 2.0, 10.0)
MAX_LOG_VALUE = 40.0
MAX_DECIMALS = 6
FLOAT32_ERROR = 5e-7  # relative, after a few operations
FLOAT16_ERROR = 2.0**-10

# The counts from 1 to this are tried for a cell's minimum value.
MAX_BASE_COUNT = 64
# With fewer values, a multiple of a cell's counts is equally plausible. More are needed if no count is 1.
MIN_VALUES = 5
MIN_VALUES_WITHOUT_SINGLETONS = 15
# Any values are near integers at a fine enough scale, so a base count above 1 must have a lower chance probability.
MAX_CHANCE_PROBABILITY = 1e-6
# Of the upper to the lower bound of a cell's minimum value. Above it, single molecules may have been rounded to zero.
MAX_BOUND_RATIO = 1.5
# A cell's status. Failures are in descending order of severity.
SOLVED, NOT_INTEGER, LOW_PRECISION, TOO_FEW_VALUES = range(4)


@dataclass(frozen=True)
class Precision:
    """How values were rounded when they were saved."""

    step: float = 0.0  # if rounded to a number of decimals
    mantissa_step: float = 0.0  # if rounded to a number of significant digits
    relative_error: float = FLOAT32_ERROR

    def compute_error_bounds(self, values: Floats) -> Floats:
        """Return the maximum absolute error of each of `values`."""
        step: Floats | float = self.step
        if self.mantissa_step:
            step = np.maximum(step, self.mantissa_step * _round_down_to_power_of_ten(values))
        return step / 2 + self.relative_error * values


@dataclass(frozen=True)
class Transform:
    """The transform that was applied to the counts."""

    log_base: float | None = None
    precision: Precision = Precision()
    scale_bounds: Floats | None = None  # cells x (lower, upper), if stored totals determine them

    @classmethod
    def infer(cls, values: sparse.csr_array) -> tuple[Self, float]:
        """Return the transform that solves the most rows of positive `values`, and the fraction that it solves."""
        log_bases = [None, *LOG_BASES] if values.data.max(initial=0) < MAX_LOG_VALUE else [None]
        precision = _infer_precision(values.data)
        transforms = [cls(log_base, precision) for log_base in log_bases]
        solved_fractions = [
            np.mean(np.isin(transform.invert(values)[2], (SOLVED, TOO_FEW_VALUES))) for transform in transforms
        ]
        return transforms[np.argmax(solved_fractions)], float(max(solved_fractions))

    def with_totals(self, sample: sparse.csr_array, sample_rows: Ints, candidate_totals: list[Floats]) -> Self:
        """Set every cell's scale, if the cells of `sample` were divided by one of `candidate_totals`."""
        _, scale_bounds, statuses = self.invert(sample)
        solved_rows = sample_rows[statuses == SOLVED]
        if len(solved_rows) == 0:
            return self
        for totals in candidate_totals:
            # Scale x total is the target sum of the normalisation, which is the same in all cells.
            lower, upper = (scale_bounds[statuses == SOLVED] * totals[solved_rows, None]).T
            if 0 < lower.max() <= upper.min():
                return replace(self, scale_bounds=np.outer(1 / np.fmax(totals, 1), [lower.max(), upper.min()]))
        return self

    def select_cells(self, rows: slice) -> Self:
        """Return the transform of `rows`."""
        return self if self.scale_bounds is None else replace(self, scale_bounds=self.scale_bounds[rows])

    def invert(self, values: sparse.csr_array) -> tuple[Ints, Floats, Ints]:
        """Return the counts of the stored entries of `values`, and each cell's scale bounds and status."""
        error_bounds = self.precision.compute_error_bounds(values.data)
        lower = values.data - error_bounds
        upper = values.data + error_bounds
        if self.log_base is not None:
            lower, upper = (
                np.expm1(np.minimum(bound, MAX_LOG_VALUE) * np.log(self.log_base)) for bound in (lower, upper)
            )
        n_cells = values.shape[0]
        scale_bounds = np.zeros((n_cells, 2)) if self.scale_bounds is None else self.scale_bounds.copy()
        counts = np.empty(values.nnz, np.int32)
        statuses = np.empty(n_cells, np.int64)
        _solve_cells(values.indptr.astype(np.int64), lower, upper, scale_bounds, counts, statuses)
        return counts, scale_bounds, statuses


def _infer_precision(values: Floats) -> Precision:
    def are_integers(scaled: Floats) -> bool:
        return bool((np.abs(scaled - np.rint(scaled)) <= np.minimum(FLOAT32_ERROR / 2 * scaled, 0.1)).all())

    if (values == 1).any() and are_integers(values):  # already counts
        return Precision()
    steps = 10.0 ** -np.arange(MAX_DECIMALS + 1)
    mantissas = values / _round_down_to_power_of_ten(values)
    step = next((step for step in steps if are_integers(values / step)), 0.0)
    mantissa_step = next((step for step in steps[2:-1] if are_integers(mantissas / step)), 0.0)
    is_float16 = values.max() < np.finfo(np.float16).max and (values.astype(np.float16) == values).all()
    return Precision(step, mantissa_step, FLOAT16_ERROR if is_float16 and not step else FLOAT32_ERROR)


def _round_down_to_power_of_ten(values: Floats) -> Floats:
    return 10 ** np.floor(np.log10(values))


@kernel
def _solve_cells(
    indptr: Ints, lower: Floats, upper: Floats, scale_bounds: Floats, counts: Ints, statuses: Ints
) -> None:
    """Try each cell's known scale, and then increasing counts for its minimum value."""
    for cell in range(len(statuses)):
        entries = slice(indptr[cell], indptr[cell + 1])
        scale = scale_bounds[cell]
        n_values = entries.stop - entries.start
        statuses[cell] = SOLVED
        if n_values == 0:
            continue
        if scale[0] > 0.0 and _assign_counts(lower[entries], upper[entries], scale, counts[entries])[0] == SOLVED:
            continue
        min_lower = math.inf
        min_upper = math.inf
        for k in range(entries.start, entries.stop):
            min_lower = min(min_lower, lower[k])
            min_upper = min(min_upper, upper[k])
        status = NOT_INTEGER
        for base_count in range(1, MAX_BASE_COUNT + 1):
            scale[0] = min_lower / base_count
            scale[1] = min_upper / base_count
            status, chance_probability = _assign_counts(lower[entries], upper[entries], scale, counts[entries])
            if status == SOLVED and n_values < (MIN_VALUES if base_count == 1 else MIN_VALUES_WITHOUT_SINGLETONS):
                status = TOO_FEW_VALUES
            elif status == SOLVED and (
                min_upper > MAX_BOUND_RATIO * min_lower
                or (base_count > 1 and chance_probability > MAX_CHANCE_PROBABILITY)
            ):
                status = LOW_PRECISION
            if status != NOT_INTEGER:
                break
        statuses[cell] = status


@nonallocating
def _assign_counts(lower: Floats, upper: Floats, scale: Floats, counts: Ints) -> tuple[int, float]:
    """Assign the counts that the interval `scale` determines. Each narrows the interval for the remaining values.

    Returns the status, and the probability that arbitrary values would fit as well by chance.
    """
    for k in range(len(counts)):
        counts[k] = 0
    n_unassigned = len(counts)
    chance_probability = 1.0
    max_assigned = 1.0
    while n_unassigned:
        previous_n_unassigned = n_unassigned
        for k in range(len(counts)):
            if counts[k] == 0:
                min_count = lower[k] / scale[1]
                max_count = min(upper[k] / scale[0], MAX_COUNT)
                x = max(np.ceil(min_count), 1.0)
                if x > max_count:
                    return NOT_INTEGER, 1.0
                if x + 1.0 > max_count:
                    # A repeated value is not independent evidence, and a new maximum cannot be a repeat.
                    chance_probability *= min(max_count - min_count, 1.0) if x > max_assigned else 1.0
                    counts[k] = x
                    n_unassigned = n_unassigned - 1
                    max_assigned = max(max_assigned, x)
                    scale[0] = max(scale[0], lower[k] / x)
                    scale[1] = min(scale[1], upper[k] / x)
        if n_unassigned == previous_n_unassigned:
            return LOW_PRECISION, 1.0
    return SOLVED, chance_probability
