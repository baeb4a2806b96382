"""Posteriors of expression with a multi-gene fit as the prior.

The fit gives each entry a prior mean, and its multiplicative noise u is Gamma or point-Gamma, so the posterior has a
closed form. The likelihood of a count includes the bias of its batch, and the reported expression excludes it.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

from .._core.arrays import divide_or_zero
from .._core.threads import Pool, partition_by_cost
from .._core.types import Floats, Ints
from .._counts.chunks import CHUNK_ENTRIES
from .._counts.store import Block
from .._counts.tiles import Tile
from .._expression.multi_gene.model import CellParameters, FactorModelFit, predict_expression
from .quantities import MEAN, PROB_ABOVE, SD, Query

# At least this fraction of a gene's dispersion is attributed to expression, even if θ could explain all of it.
MIN_EXPRESSION_DISPERSION_FRACTION = 0.01


@dataclass(frozen=True)
class MultiGenePrior:
    """A multi-gene fit, with two terms that it does not estimate: the measurement dispersion θ, and group effects."""

    fit: FactorModelFit
    theta: float = 0.0
    group_effects: Floats | None = None  # genes x groups; they multiply the fitted means
    group_of_cell: Ints | None = None  # -1 is unknown

    def select_tile(self, tile: Tile) -> Self:
        """Return the prior of the cells and genes of `tile`."""
        cells = self.fit.cells.take(tile.cells)
        genes = replace(self.fit.genes, tables={}).take(tile.genes)
        subset = replace(self, fit=replace(self.fit, cells=cells, genes=genes))
        if self.group_effects is None or self.group_of_cell is None:
            return subset
        return replace(
            subset, group_effects=self.group_effects[tile.genes], group_of_cell=self.group_of_cell[tile.cells]
        )

    def write_quantity(self, query: Query, block: Block, pool: Pool, out: NDArray[Any]) -> None:
        """Evaluate `query` for the counts in `block`, and write the result to `out`, which is cells x genes."""
        counts = block.tocsr()

        def write_rows(rows: slice) -> None:
            cells = self.fit.cells.take(rows)
            x = counts[rows].toarray()
            effects = self._get_cell_effects(rows)
            posterior = MultiGenePosterior.from_counts(
                self.fit, cells, x, remove_bias=True, theta=self.theta, effects=effects
            )
            np.multiply(posterior.evaluate_query(query), query.scale, out=out[rows])

        pool.map(write_rows, partition_by_cost(np.full(len(out), out.shape[1]), CHUNK_ENTRIES))

    def _get_cell_effects(self, rows: slice) -> Floats | None:
        if self.group_effects is None or self.group_of_cell is None:
            return None
        groups = self.group_of_cell[rows]
        return np.where(groups[:, None] >= 0, self.group_effects.T[groups], 1.0)


@dataclass(frozen=True)
class MultiGenePosterior:
    """The posterior of each entry's λ given its count: Gamma with probability `gamma_weight`, and otherwise 0."""

    gamma_weight: Floats | float
    gamma_mean: Floats
    prior_dispersion: Floats
    shape_ratio: Floats  # the posterior shape over the prior shape

    @classmethod
    def from_counts(
        cls,
        fit: FactorModelFit,
        cells: CellParameters,
        x: Ints,
        *,
        remove_bias: bool = False,
        theta: float = 0.0,
        effects: Floats | None = None,
    ) -> Self:
        """Condition on the counts `x`. `effects` multiply the fitted means. If `remove_bias`, λ excludes the bias."""
        phi = fit.genes.dispersion
        pi = fit.genes.pi
        biased_mean = predict_expression(fit, cells)
        is_corrected = remove_bias and cells.design.size
        prior_mean = predict_expression(fit, cells, corrected=True) if is_corrected else biased_mean
        if effects is not None:
            biased_mean = biased_mean * effects
            prior_mean = prior_mean * effects
        # The Gamma component of u has the mean 1 / (1 − π).
        shape_ratio = 1 + phi * x
        rate_ratio = 1 + biased_mean * (phi / (1 - pi)) * cells.size_factors[:, None]
        gamma_weight: Floats | float = 1.0
        if pi.any():
            with np.errstate(under="ignore"):
                gamma_zero_mass = (1 - pi) * rate_ratio ** -np.divide(1, phi, out=np.zeros_like(phi), where=pi > 0)
            gamma_weight = np.where(x == 0, gamma_zero_mass / (pi + gamma_zero_mass), 1.0)
        if theta:
            # The noise of the fit is the product of expression noise and measurement noise.
            phi = np.maximum((1 + phi) / (1 + theta) - 1, MIN_EXPRESSION_DISPERSION_FRACTION * phi)
            mean_count = biased_mean / (1 - pi) * cells.size_factors[:, None]
            shape_ratio, rate_ratio = _approximate_gamma_posterior(x, mean_count, phi, theta)
        return cls(gamma_weight, prior_mean / (1 - pi) * shape_ratio / rate_ratio, phi, shape_ratio)

    def evaluate_query(self, query: Query) -> Floats:
        """Return the quantity of `query` for each entry, before multiplication by `query.scale`."""
        weight = self.gamma_weight
        mean = self.gamma_mean
        if query.quantity == MEAN:
            return weight * mean
        dispersion = self.prior_dispersion / self.shape_ratio
        if query.quantity == SD:
            return mean * np.sqrt(weight * (dispersion + 1 - weight))
        is_atom = dispersion * mean == 0
        shape = 1 / np.where(dispersion > 0, dispersion, 1)
        if query.quantity == PROB_ABOVE:
            upper_tail = special.gammaincc(shape, shape * divide_or_zero(query.argument, mean))
            return weight * np.where(is_atom, mean > query.argument, upper_tail)
        # The quantile's probability, conditional on the Gamma component.
        gamma_probability = np.maximum(1 - divide_or_zero(1 - query.argument, weight), 0) * (weight > 0)
        return mean * np.where(is_atom, 1, special.gammaincinv(shape, gamma_probability) / shape)


def _approximate_gamma_posterior(x: Ints, m: Floats, phi: Floats, theta: float) -> tuple[Floats, Floats]:
    """Return the shape and rate, over those of the prior, of the Gamma with the mode and curvature of ln u | x.

    The mode solves θm u² + (1 + φm − θm) u = 1 + φx. At θ = 0 this Gamma is the exact posterior.
    """
    linear = 1 + (phi - theta) * m
    constant = 1 + phi * x
    mode = 2 * constant / (linear + np.sqrt(linear**2 + 4 * theta * m * constant))
    rate_ratio = 1 + phi * m * (1 + theta * x) / (1 + theta * m * mode) ** 2
    return mode * rate_ratio, rate_ratio
