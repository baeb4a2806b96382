"""Moment estimates of the variances and covariances of expression, relative to its means.

For residuals d, mean counts m and weights w, these are φⱼ = Σ wⱼ²(dⱼ² − mⱼ) / Σ wⱼ²mⱼ² and
Cⱼₖ = Σ wⱼwₖdⱼdₖ / Σ wⱼwₖmⱼmₖ. Weights are constant within a stratum, so only C's numerator is a product over cells.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ..._core.arrays import divide_or_zero
from ..._core.types import Bools, Floats, Ints
from ..._counts.store import Block
from .pairs import Floats32, extract_pairs, sum_pair_products
from .reader import Task
from .residuals import ResidualChunk, ResidualModel

INITIAL_DISPERSION = 0.3
N_REWEIGHTINGS = 4
# Weights use a dispersion in this range, so that an inaccurate estimate cannot make them extreme.
WEIGHT_DISPERSION_RANGE = (0.02, 20.0)
# The variance of the squared residuals of a smaller stratum is taken about 0, not about their mean.
MIN_CENTRED_STRATUM_SIZE = 6
N_EXTREME_CELLS = 200
TINY = np.float32(1e-30)  # makes the ratios of a gene without counts 0


@dataclass(frozen=True)
class GeneMoments:
    """Each gene's moments. Its standardized residuals are weighted, and have a sum of squares of 1."""

    dispersions: Floats
    dispersion_errors: Floats
    total_variances: Floats  # the dispersions plus the Poisson noise
    weights: Floats  # strata x genes, from residuals to standardized residuals
    square_sums: Floats  # strata x genes, of the standardized residuals
    cube_sums: Floats

    @property
    def has_counts(self) -> Bools:
        """Whether any residual of the gene is nonzero."""
        return self.total_variances > 0


@dataclass(frozen=True)
class PairMoments:
    """Each pair's covariance, and the standard error and skewness that it has if the genes are independent."""

    covariances: Floats32
    errors: Floats32
    skewness: Floats32


class PowerSums:
    """Accumulates the sums of the second, third and fourth powers of the residuals of each stratum."""

    def __init__(self, model: ResidualModel) -> None:
        self.model = model
        self.sums = np.zeros((3, *model.rates.shape))

    def make_task(self, cells: slice) -> Task:
        """Return the function that sums the powers of `cells`."""
        return partial(_sum_powers, *self.model.get_chunk(cells))

    def add_result(self, cells: slice, result: tuple[Ints, Floats]) -> None:
        """Add the sums of `cells`."""
        strata, sums = result
        self.sums[:, strata] += sums

    def estimate_moments(self) -> GeneMoments:
        """Estimate the dispersions by iteratively reweighted least squares."""
        model = self.model
        square_sums, cube_sums, quartic_sums = self.sums
        typical_means = model.rates * (model.squared_depth_sums / model.depth_sums)
        squared_means = model.rates**2 * model.squared_depth_sums
        # For a Poisson total T, T(T − 1) is unbiased for the square of its mean.
        unbiased_squared_means = squared_means * (1 - 1 / np.maximum(model.totals, 1))
        excess_squares = square_sums - model.rates * model.depth_sums * (1 - model.multinomial_factor * model.rates)
        dispersions = np.full(square_sums.shape[1], INITIAL_DISPERSION)
        for _ in range(N_REWEIGHTINGS):
            weights = 1 / (1 + np.clip(dispersions, *WEIGHT_DISPERSION_RANGE) * typical_means)
            information = np.sum(weights**2 * unbiased_squared_means, axis=0)
            dispersions = divide_or_zero(np.sum(weights**2 * excess_squares, axis=0), information)

        sizes = model.stratum_sizes[:, None]
        centring = square_sums**2 / sizes * (sizes >= MIN_CENTRED_STRATUM_SIZE)
        observed_variances = np.maximum(quartic_sums - 2 * cube_sums + square_sums - centring, 0)  # of d² − d
        variances = np.maximum(
            *(np.sum(weights**4 * terms, axis=0) for terms in (observed_variances, 2 * squared_means))
        )
        squared_norms = np.sum(weights**2 * square_sums, axis=0)
        standardizing_weights = divide_or_zero(weights, np.sqrt(squared_norms))
        return GeneMoments(
            dispersions,
            np.where(information > 0, divide_or_zero(np.sqrt(variances), information), np.inf),
            divide_or_zero(squared_norms, np.sum(weights**2 * squared_means, axis=0)),
            standardizing_weights,
            square_sums * standardizing_weights**2,
            cube_sums * standardizing_weights**3,
        )


def _sum_powers(strata: Ints, chunk: ResidualChunk, block: Block) -> tuple[Ints, Floats]:
    residuals, segments = chunk.compute_residuals(block)
    sums = np.zeros((3, *chunk.rates.shape))
    for stratum, rows in segments:
        squares = np.square(residuals[rows])
        sums[0, stratum] += squares.sum(axis=0)
        sums[1, stratum] += np.einsum("ij,ij->j", squares, residuals[rows])
        sums[2, stratum] += np.einsum("ij,ij->j", squares, squares)
    return strata, sums


class CrossProducts:
    """Accumulates the products of standardized residuals, and retains the cells in which those are largest."""

    def __init__(self, model: ResidualModel, genes: GeneMoments) -> None:
        n_genes = len(genes.dispersions)
        self.model = model
        self.genes = genes
        self.products = np.zeros((n_genes, n_genes), np.float32)
        self.cell_squared_norms = np.zeros(len(model.strata))  # in arbitrary order
        self.extreme_residuals = np.zeros((0, n_genes), np.float32)

    def make_task(self, cells: slice) -> Task:
        """Return the function that multiplies the residuals of `cells`."""
        strata, chunk = self.model.get_chunk(cells)
        return partial(_multiply_residuals, chunk, self.genes.weights[strata].astype(np.float32))

    def add_result(self, cells: slice, result: tuple[Floats32, Floats32, Floats32]) -> None:
        """Add the products of `cells`."""
        products, squared_norms, extreme_residuals = result
        self.products += products
        self.cell_squared_norms[cells] = squared_norms
        self.extreme_residuals = _select_extreme_cells(np.vstack([self.extreme_residuals, extreme_residuals]))[0]

    def estimate_moments(self) -> PairMoments:
        """Estimate the covariances. Their null moments are those under permutation of the cells of each stratum."""
        model = self.model
        weighted_rates = self.genes.weights * model.rates
        products = extract_pairs(self.products)
        if model.multinomial_factor:
            products += sum_pair_products(weighted_rates * np.sqrt(model.multinomial_factor * model.depth_sums))
        denominators = sum_pair_products(weighted_rates * np.sqrt(model.squared_depth_sums)) + TINY
        # The mean of each batch takes one degree of freedom.
        effective_sizes = (model.stratum_sizes * (1 - 1 / model.stratum_batch_sizes))[:, None]
        variances = sum_pair_products(self.genes.square_sums / np.sqrt(effective_sizes))
        third_moments = sum_pair_products(self.genes.cube_sums / np.sqrt(effective_sizes))
        deviations = np.sqrt(variances)
        skewness = np.maximum(third_moments, 0) / (variances * deviations + TINY)
        return PairMoments(products / denominators, deviations / denominators + TINY, skewness)


def _multiply_residuals(chunk: ResidualChunk, weights: Floats32, block: Block) -> tuple[Floats32, Floats32, Floats32]:
    residuals, segments = chunk.compute_residuals(block)
    for stratum, rows in segments:
        residuals[rows] *= weights[stratum]
    extreme_residuals, squared_norms = _select_extreme_cells(residuals)
    return residuals.T @ residuals, squared_norms, extreme_residuals


def _select_extreme_cells(residuals: Floats32) -> tuple[Floats32, Floats32]:
    """Return the `N_EXTREME_CELLS` rows with the largest norms, and the squared norms of all rows."""
    squared_norms = np.vecdot(residuals, residuals)
    return residuals[np.argsort(squared_norms)[-N_EXTREME_CELLS:]], squared_norms
