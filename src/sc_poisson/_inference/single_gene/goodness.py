"""The test of randomized quantile residuals and the test of dependence on depth, in one pass over the counts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
from scipy import special

from ..._core.arrays import divide_or_zero
from ..._core.threads import Pool, partition_by_cost
from ..._core.types import Floats, Ints
from ..._counts.store import Block
from ..._counts.tiles import Counts, Tile
from ..._measurement.bias import CellTerms
from ..._observation.quantities import LOG_PMF, PROB_COUNT_BELOW
from ..._observation.single_gene.tiles import GeneColumns, TileModel
from .residuals import N_DEPTH_SUMS, compute_depth_sums, randomize_quantiles

# Residuals are binned, so that blocks of cells can be merged. That lowers the statistic by about 3%.
N_BINS = 512
TILES_PER_BATCH = 12  # limits memory, as dask returns the histograms of a batch together


@dataclass(frozen=True)
class QuantileResiduals:
    """Computes the residuals of a tile, and their statistics."""

    model: TileModel
    tile: Tile
    seed: int

    def draw_residuals(self, columns: GeneColumns) -> tuple[Floats, Ints]:
        """Return genes x cells of residuals, which are uniform under the model, and each gene's histogram."""
        quantiles = columns.evaluate_quantity(PROB_COUNT_BELOW)
        histograms = np.zeros((len(quantiles), N_BINS), np.int32)
        gene_indices = self.tile.genes[columns.genes]
        cell_indices = self.model.cells.order + self.tile.cells.start
        randomize_quantiles(
            quantiles, columns.evaluate_quantity(LOG_PMF), gene_indices, cell_indices, self.seed, histograms
        )
        return quantiles, histograms

    def compute_statistics(self, mean_log_depth: float, block: Block, pool: Pool) -> tuple[Ints, Floats]:
        """Return each gene's histogram, and genes x groups x the sums of the depth test."""
        mean, variance = self.model.priors.compute_moments()
        phi = divide_or_zero(variance, mean**2) * (1 + self.model.theta) + self.model.theta
        log_depths = np.log(self.model.terms.size_factors) - mean_log_depth

        def process_columns(columns: GeneColumns) -> tuple[Ints, Floats]:
            units = columns.units
            sums = np.empty((units.stop - units.start, N_DEPTH_SUMS))
            compute_depth_sums(
                columns.nonzeros, columns.group_ptr, columns.log_sizes, log_depths, mean[units], phi[units], sums
            )
            return self.draw_residuals(columns)[1], sums

        histograms, sums = zip(*self.model.map_genes(process_columns, block, pool), strict=True)
        return np.vstack(histograms), np.vstack(sums).reshape(block.shape[1], -1, N_DEPTH_SUMS)


def run_goodness_tests(
    get_tile_model: Callable[[Tile], TileModel],
    cell_terms: CellTerms,
    gene_indices: Ints,
    counts: Counts,
    seed: int,
    pool: Pool,
) -> dict[str, Floats]:
    """Return the statistics and p-values of ascending `gene_indices`. `cell_terms` describes the fitted cells."""
    mean_log_depth = float(np.log(cell_terms.size_factors).mean())
    n_groups = cell_terms.group.max() + 1
    histograms = np.zeros((len(gene_indices), N_BINS), np.int32)
    sums = np.zeros((len(gene_indices), n_groups, N_DEPTH_SUMS))
    tiles = counts.make_tiles(gene_indices)

    def make_task(tile: Tile) -> Callable[[Block, Pool], tuple[Ints, Floats]]:
        return partial(QuantileResiduals(get_tile_model(tile), tile, seed).compute_statistics, mean_log_depth)

    batches = partition_by_cost(np.ones(len(tiles)), TILES_PER_BATCH if counts.store.is_dask else len(tiles))
    results = chain.from_iterable(counts.map(make_task, tiles[batch], pool, "testing") for batch in batches)
    for tile, (tile_histograms, tile_sums) in zip(tiles, results, strict=True):
        first, last = np.searchsorted(gene_indices, tile.genes[[0, -1]])
        histograms[first : last + 1] += tile_histograms
        sums[first : last + 1] += tile_sums[:, :n_groups]
    return _run_kolmogorov_smirnov_test(histograms) | _run_depth_test(sums)


def _run_kolmogorov_smirnov_test(histograms: Ints) -> dict[str, Floats]:
    n = int(histograms[0].sum())
    deviation = np.cumsum(histograms - np.float32(n / N_BINS), axis=1, dtype=np.float32)
    distance = np.abs(deviation).max(axis=1).astype(np.float64) / n
    # Stephens' correction makes the limiting distribution accurate for small n.
    pvalues = special.kolmogorov(distance * (np.sqrt(n) + 0.12 + 0.11 / np.sqrt(n)))
    return {"gof_statistic": distance, "gof_pval": pvalues}


def _run_depth_test(sums: Floats) -> dict[str, Floats]:
    """Run the score test of α = 0 in E[λ | s] ∝ s^α, with an intercept for each group. `residuals` defines `sums`."""
    v, vt, vtt, r, rt, rr, rrt, rrtt = np.moveaxis(sums, 2, 0)
    mean_t = divide_or_zero(vt, v)
    score = (rt - mean_t * r).sum(axis=1)
    information = (vtt - mean_t * vt).sum(axis=1)
    empirical_variance = (rrtt - 2 * mean_t * rrt + mean_t**2 * rr).sum(axis=1)
    # With equal depths, the information is only rounding error.
    is_testable = information > 1e-9 * np.maximum(vtt, v).sum(axis=1)
    statistic = divide_or_zero(score**2, np.maximum(information, empirical_variance) * is_testable)
    return {
        "depth_slope": divide_or_zero(score, information * is_testable),
        "depth_pval": special.chdtrc(1, statistic),
    }
