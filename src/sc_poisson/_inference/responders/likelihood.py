"""The quasi-likelihood of a cell's strength t, given its score T and size factor s.

At strength t, a gene's rate is μ exp(b t), where b is its log fold change relative to the typical one. Per unit of s,
the score then has the mean θ(t) = Σ w μ exp(b t) and the Poisson variance P(t) = Σ w² μ exp(b t), so that

    log L(t) = ∫ (T - s θ) / P dθ.

Depth enters only through s, so a shallow cell has a wide likelihood, and not a low strength.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.integrate import cumulative_trapezoid

from ..._core.types import Floats, Ints
from .folds import FoldDesign
from .signature import Signature

type Floats32 = NDArray[np.float32]

INTEGRATION_GRID = np.linspace(-3, 6, 361)
GRID_SIZE = 128
MAX_RELATIVE_SLOPE = 2.5
MIN_LOG_LIKELIHOOD = -25.0  # relative to a cell's maximum; products with priors stay normal in float32


@dataclass(frozen=True)
class StrengthLikelihood:
    """The likelihoods of the cells of `design`, on the strengths in `grid`."""

    design: FoldDesign
    scores: Floats
    point_estimates: Floats  # each cell's maximum likelihood strength
    grid: Floats
    natural_parameters: Floats  # folds x grid: ∫ dθ / P
    cumulants: Floats  # folds x grid: ∫ θ dθ / P

    @classmethod
    def from_scores(cls, design: FoldDesign, scores: Floats, signatures: Sequence[Signature]) -> Self:
        """Tabulate the likelihood between the lowest and the highest strength of any cell."""
        means, natural_parameters, cumulants = zip(*map(_integrate_signature, signatures), strict=True)
        point_estimates = np.empty(len(scores))
        for fold, fold_means in enumerate(means):
            cells = design.cell_folds == fold
            point_estimates[cells] = np.interp(scores[cells] / design.size_factors[cells], fold_means, INTEGRATION_GRID)
        grid = np.linspace(point_estimates.min(), point_estimates.max(), GRID_SIZE)
        tables = (
            np.array([np.interp(grid, INTEGRATION_GRID, values) for values in table])
            for table in (natural_parameters, cumulants)
        )
        return cls(design, scores, point_estimates, grid, *tables)

    def evaluate_cells(self, cells: Ints) -> Floats32:
        """Return `cells` x grid of likelihoods, relative to each cell's maximum."""
        folds = self.design.cell_folds[cells]
        log_likelihoods = (
            self.scores[cells, None] * self.natural_parameters[folds]
            - self.design.size_factors[cells, None] * self.cumulants[folds]
        )
        log_likelihoods -= log_likelihoods.max(axis=1, keepdims=True)
        return np.asarray(np.exp(np.maximum(log_likelihoods, MIN_LOG_LIKELIHOOD)), np.float32)


def _integrate_signature(signature: Signature) -> tuple[Floats, Floats, Floats]:
    """Return θ, the natural parameter and the cumulant function on `INTEGRATION_GRID`."""
    _, rates, log_fold_changes, weights = signature
    information = weights * log_fold_changes * rates * (1 + np.exp(log_fold_changes))
    typical_change = np.sqrt(np.average(log_fold_changes**2, weights=information))
    slopes = np.clip(log_fold_changes / typical_change, -MAX_RELATIVE_SLOPE, MAX_RELATIVE_SLOPE)
    expression = rates * np.exp(np.outer(INTEGRATION_GRID, slopes))
    means = expression @ weights
    precisions = 1 / (expression @ weights**2)
    natural_parameters = cumulative_trapezoid(precisions, means, initial=0)
    return means, natural_parameters, cumulative_trapezoid(means, natural_parameters, initial=0)
