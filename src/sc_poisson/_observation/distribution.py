"""The public class for one gene's fitted distribution."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse, special

from .._core.arrays import divide_or_zero
from .._core.errors import InputError, Parameter
from .._core.limits import MAX_COUNT
from .._core.types import Floats, Seed
from .._expression.single_gene.priors import DISPERSION, LOWER, UPPER, WEIGHT, Priors, compute_binned_gini
from .quantities import LOG_PMF, PROB_COUNT_BELOW
from .single_gene.tiles import GeneColumns

ATOM_DISPERSION = 1e-9  # `gini` approximates an atom by a Gamma with this dispersion


@dataclass(frozen=True, eq=False, repr=False)
class ExpressionModel:
    """The fitted distribution g of one gene's relative expression, λ = expected count / size factor.

    Every family is a mixture. Component k has the weight ``weights[k]`` and is uniform from ``lower[k]`` to
    ``upper[k]``. Equal bounds define an atom or, if ``dispersions[k]`` is positive, the Gamma with that mean.
    :func:`sc_poisson.get.expression_model` returns one.
    """

    name: str
    """The family, such as ``"gamma"``."""
    _prior: Priors
    measurement_dispersion: float = 0.0
    """The θ under which it was fitted, which :meth:`logpmf` and :meth:`count_cdf` use."""

    def __repr__(self) -> str:
        return f"ExpressionModel({self.name!r}, mean={self.mean():.4g}, cv={self.cv():.3g})"

    @property
    def weights(self) -> Floats:
        """The components' weights, which sum to 1."""
        return self._prior.components[:, WEIGHT].copy()

    @property
    def lower(self) -> Floats:
        """The components' lower bounds."""
        return self._prior.components[:, LOWER].copy()

    @property
    def upper(self) -> Floats:
        """The components' upper bounds."""
        return self._prior.components[:, UPPER].copy()

    @property
    def dispersions(self) -> Floats:
        """The components' Gamma dispersions φ, which are 0 for atoms and uniforms."""
        return self._prior.components[:, DISPERSION].copy()

    def mean(self) -> float:
        """Return E[λ]."""
        return float(self._prior.compute_moments()[0][0])

    def var(self) -> float:
        """Return Var[λ]."""
        return float(self._prior.compute_moments()[1][0])

    def cv(self) -> float:
        """Return the coefficient of variation of λ."""
        return float(divide_or_zero(np.sqrt(self.var()), self.mean()))

    def gini(self) -> float:
        """Return the Gini coefficient of λ."""
        if self.dispersions.max() > 0:  # Gammas, and possibly an atom at 0
            is_positive = self.lower > 0
            weight = self.weights[is_positive]
            mean = self.lower[is_positive]
            shape = 1 / np.maximum(self.dispersions[is_positive], ATOM_DISPERSION)
            # E[min(λ, λ′)] is twice E[λ; λ < λ′], and the ratio of two Gammas has a Beta distribution.
            scale = mean / shape
            prob_smaller = special.betainc(shape[:, None] + 1, shape, scale / (scale[:, None] + scale))
            return float(1 - 2 * (weight * mean) @ prob_smaller @ weight / self.mean())
        # Each knot starts two bins: one of zero width for an atom, and the interval up to the next knot.
        edges = np.repeat(np.union1d(self.lower, self.upper), 2)
        cumulative = self.cdf(edges)
        atom_weights = self.weights * (self.lower == self.upper)
        cumulative[::2] -= (edges[::2, None] == self.lower) @ atom_weights
        return float(compute_binned_gini(np.diff(cumulative), edges[:-1], edges[1:]))

    def nonzero_fraction(self) -> float:
        """Return P(λ > 0). At low counts it is poorly determined: see :func:`~sc_poisson.tl.fraction_expressing`."""
        return float(self.weights[self.upper > 0].sum())

    def nonzero_mean(self) -> float:
        """Return E[λ | λ > 0]."""
        return float(divide_or_zero(self.mean(), self.nonzero_fraction()))

    def cdf(self, lam: ArrayLike) -> Floats:
        """Return P(λ ≤ lam)."""
        points = np.asarray(lam, dtype=np.float64)
        total = np.zeros(points.shape)
        for weight, lower, upper, phi in self._prior.components:
            if phi > 0:
                total += weight * special.gammainc(1 / phi, np.maximum(points, 0) / (phi * lower))
            elif upper > lower:
                total += weight * np.clip((points - lower) / (upper - lower), 0, 1)
            else:
                total += weight * np.heaviside(points - lower, 1)
        return np.minimum(total, 1)

    def logpmf(self, x: ArrayLike, s: ArrayLike) -> Floats:
        """Return ln P(X = x) for cells with size factors `s`."""
        return self._evaluate_quantity(LOG_PMF, x, s)

    def count_cdf(self, x: ArrayLike, s: ArrayLike) -> Floats:
        """Return P(X ≤ x) for cells with size factors `s`."""
        return np.clip(self._evaluate_quantity(PROB_COUNT_BELOW, x, s, count_offset=1), 0, 1)

    def rvs(self, size: int | tuple[int, ...] = 1, rng: Seed = None) -> Floats:
        """Draw values of λ. They differ between calls unless `rng` is passed."""
        generator = np.random.default_rng(rng)
        k = generator.choice(len(self.weights), size, p=self.weights / self.weights.sum())
        values = generator.uniform(self.lower[k], self.upper[k])
        phi = self.dispersions[k]
        values[phi > 0] *= generator.gamma(1 / phi[phi > 0], phi[phi > 0])
        return values

    def _evaluate_quantity(self, quantity: int, x: ArrayLike, s: ArrayLike, count_offset: int = 0) -> Floats:
        """Validate `x` and `s`, and evaluate `quantity` at the counts `x + count_offset`, without interpolation."""
        counts, sizes = np.broadcast_arrays(np.asarray(x, dtype=np.float64), np.asarray(s, dtype=np.float64))
        is_valid_count = (counts >= 0) & (counts <= MAX_COUNT) & (counts == np.rint(counts))
        if not is_valid_count.all():
            raise InputError(
                t"{Parameter('x')} must contain integers from 0 to {MAX_COUNT:,}, not {counts[~is_valid_count][0]}."
            )
        is_valid_size = np.isfinite(sizes) & (sizes >= 0)
        if not is_valid_size.all():
            raise InputError(
                t"{Parameter('s')} must contain finite, non-negative size factors, not {sizes[~is_valid_size][0]}."
            )
        n = counts.size
        column = sparse.csc_array((counts.ravel() + count_offset, np.arange(n), [0, n]), shape=(n, 1))
        with np.errstate(divide="ignore"):
            log_sizes = np.log(sizes).reshape(1, n)
        columns = GeneColumns(
            column, slice(0, 1), np.array([0, n]), log_sizes, self._prior, self.measurement_dispersion
        )
        return columns.evaluate_quantity(quantity, tolerance=0.0).reshape(counts.shape)[()]
