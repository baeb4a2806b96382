"""Penalties on rows of factors or loadings. Each also gives the lower bounds that its link requires."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ...._core.types import Floats, Ints

# One step may not shrink a positive value below this fraction of itself: near 0, a Newton step can only double it.
MIN_STEP_RATIO = 0.3
MIN_MODE_RATIO = 1e-9  # of a positive value to the penalty's mode


@dataclass(frozen=True)
class RidgePenalty:
    """A normal prior with mean 0 and a `precision` for each column."""

    precision: Floats

    def take(self, rows: Ints) -> Self:
        """Return the penalty on a subset of the rows."""
        return self

    def compute_mode(self, n_rows: int) -> Floats:
        """Return the values at which the penalty is 0."""
        return np.zeros((n_rows, len(self.precision)))

    def evaluate(self, values: Floats) -> Floats:
        """Return each row's penalty."""
        return values**2 @ self.precision / 2

    def compute_derivatives(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the first and second derivatives of the penalty."""
        return values * self.precision, self.precision

    def compute_lower_bounds(self, values: Floats) -> Floats:
        """Return the minimum that one step from `values` may reach."""
        return np.full(values.shape, -np.inf)


@dataclass(frozen=True)
class PseudoCountPenalty:
    """A Gamma prior with shape 1 + `strength`, whose mode is the outer product of `row_scales` and `column_scales`."""

    strength: float
    row_scales: Floats
    column_scales: Floats

    def take(self, rows: Ints) -> Self:
        """Return the penalty on a subset of the rows."""
        return replace(self, row_scales=self.row_scales[rows])

    def compute_mode(self, n_rows: int) -> Floats:
        """Return the values at which the penalty is 0."""
        return np.outer(self.row_scales, self.column_scales)

    def evaluate(self, values: Floats) -> Floats:
        """Return each row's penalty."""
        if not self.strength:
            return np.zeros(len(values))
        ratios = values / self.compute_mode(len(values))
        return self.strength * (ratios - np.log(ratios) - 1).sum(axis=1)

    def compute_derivatives(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the first and second derivatives of the penalty."""
        return self.strength * (1 / self.compute_mode(len(values)) - 1 / values), self.strength / values**2

    def compute_lower_bounds(self, values: Floats) -> Floats:
        """Return the minimum that one step from `values` may reach."""
        return np.maximum(MIN_STEP_RATIO * values, MIN_MODE_RATIO * self.compute_mode(len(values)))


type Penalty = RidgePenalty | PseudoCountPenalty
