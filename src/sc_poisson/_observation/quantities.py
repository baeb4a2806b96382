"""The quantities that can be computed for each cell and gene."""

from dataclasses import dataclass

import numpy as np

MEAN, SD, QUANTILE, PROB_ABOVE, LOG_PMF, PROB_COUNT_BELOW = range(6)
# The properties of each quantity, in arrays that kernels can read.
IS_POSTERIOR_QUANTITY, HAS_EXPRESSION_UNITS = np.array(
    [
        (True, True),  # MEAN: E[λ | x]
        (True, True),  # SD
        (True, True),  # QUANTILE, at the probability `argument`
        (True, False),  # PROB_ABOVE: P(λ > argument | x)
        (False, False),  # LOG_PMF: ln P(X = x)
        (False, False),  # PROB_COUNT_BELOW: P(X < x)
    ]
).T.copy()


@dataclass(frozen=True)
class Query:
    """A quantity, its argument, and the `target_sum` by which expression is multiplied."""

    quantity: int
    argument: float = 0.0
    target_sum: float = 1.0

    @property
    def scale(self) -> float:
        """The factor by which the result is multiplied."""
        return self.target_sum if HAS_EXPRESSION_UNITS[self.quantity] else 1.0
