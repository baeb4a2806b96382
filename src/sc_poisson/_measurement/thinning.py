"""Binomial thinning: each molecule is assigned independently to the training or the test counts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from .._core.threads import Pool
from .._core.types import Bools, Floats, Ints
from .._counts.store import EMPTY_COUNT_BLOCK, Block, Store
from .._counts.tiles import Tile
from .fit_input import FitInput


@dataclass(frozen=True)
class ThinnedCounts:
    """The training part or the test part of a split."""

    counts: Any  # CSR, or a dask array of CSR blocks
    size_factors: Floats


@dataclass(frozen=True)
class _TileSplitter:
    """Splits a tile deterministically, so that repeated calls agree."""

    seed: tuple[int, int]
    fraction: float
    is_in_totals: Bools

    def __call__(self, block: Block, pool: Pool) -> tuple[Any, ...]:
        """Return the training counts, the test counts, and 2 x cells of the training totals and the input totals."""
        counts = block.tocsr()
        training_values = np.random.default_rng(self.seed).binomial(counts.data, self.fraction).astype(np.int32)
        training, test = (
            sparse.csr_matrix((values, counts.indices, counts.indptr), counts.shape, copy=True)
            for values in (training_values, counts.data - training_values)
        )
        training.eliminate_zeros()
        test.eliminate_zeros()
        weights = self.is_in_totals.astype(np.float64)
        return training, test, np.array([training @ weights, counts @ weights])


def split_counts(
    data: FitInput, genes: Ints, is_in_totals: Bools, fraction: float, rng: np.random.Generator, *, lazy: bool
) -> tuple[ThinnedCounts, ThinnedCounts]:
    """Thin the counts of `genes` into training and test counts. `is_in_totals` marks those in the size factors."""
    counts = data.counts
    seed = int(rng.integers(2**63))
    tiles = counts.make_cell_tiles(genes)

    def create_splitter(tile: Tile) -> _TileSplitter:
        return _TileSplitter((seed, tile.cells.start), fraction, is_in_totals)

    if lazy:
        tasks = [counts.submit_task(create_splitter, tile) for tile in tiles]
        tile_totals = counts.store.compute([task[2] for task in tasks], "thinning")
        shapes = [tile.shape for tile in tiles]
        training, test = (
            Store.concatenate_tasks([task[part] for task in tasks], shapes, EMPTY_COUNT_BLOCK) for part in range(2)
        )
    else:
        *part_blocks, tile_totals = zip(*counts.map(create_splitter, tiles, data.pool, "thinning"), strict=True)
        training, test = (sparse.vstack(blocks, format="csr") for blocks in part_blocks)
    training_totals, input_totals = np.hstack(tile_totals)
    sizes = data.size_factors
    if (sizes == np.rint(sizes)).all() and (sizes >= input_totals).all():
        # The size factors are totals, so the molecules of the genes outside `genes` are thinned too.
        training_sizes = training_totals + rng.binomial((sizes - input_totals).astype(np.int64), fraction)
    else:
        training_sizes = fraction * sizes
    return ThinnedCounts(training, training_sizes), ThinnedCounts(test, sizes - training_sizes)
