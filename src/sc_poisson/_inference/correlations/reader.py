"""Passes over the counts, each of which updates one accumulator for every group of cells."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched
from typing import Any, Protocol

import numpy as np
from scipy import sparse

from ..._core.threads import Pool, partition_by_cost
from ..._core.types import Floats, Ints
from ..._counts.store import Block
from ..._counts.tiles import Counts, Tile

MAX_CHUNK_CELLS = 4096
MAX_TILE_CELLS = 8 * MAX_CHUNK_CELLS
# Dask holds the results of all tiles of a graph at once.
MAX_TILES_PER_GRAPH = 4

type Task = Callable[[Block], Any]


@dataclass(frozen=True)
class CellGroup:
    """The cells of one group."""

    rows: Ints  # in the matrix, ascending
    size_factors: Floats
    batches: Ints  # consecutive codes from 0

    @cached_property
    def batch_sizes(self) -> Ints:
        """The number of cells in each batch."""
        return np.bincount(self.batches)

    @cached_property
    def batch_depths(self) -> Floats:
        """The sum of the size factors of each batch."""
        return np.bincount(self.batches, self.size_factors).astype(np.float64)


class Accumulator(Protocol):
    """A reduction over the cells of a group. `cells` is a range of indices within that group."""

    def make_task(self, cells: slice) -> Task:
        """Return a picklable function of the counts of `cells`, which are a float32 CSR array."""

    def add_result(self, cells: slice, result: Any) -> None:
        """Merge the result of the task for `cells`."""


@dataclass(frozen=True)
class GroupReader:
    """Reads `genes` in chunks that each have cells of one group."""

    counts: Counts
    genes: Ints
    group_rows: Sequence[Ints]
    pool: Pool

    def accumulate(self, accumulators: Sequence[Accumulator], description: str) -> None:
        """Read the matrix once, and update the accumulator of each group in the order of the rows."""

        def make_tile_task(tile: Tile) -> Callable[[Block, Pool], list[Any]]:
            tasks = [
                (self.group_rows[group][cells] - tile.cells.start, accumulators[group].make_task(cells))
                for group, cells in self._list_chunks(tile)
            ]
            return partial(_run_tasks, tasks)

        all_tiles = self.counts.make_cell_tiles(self.genes, MAX_TILE_CELLS * len(self.genes))
        tiles = [tile for tile in all_tiles if self._list_chunks(tile)]
        for graph_tiles in batched(
            tiles, MAX_TILES_PER_GRAPH if self.counts.store.is_dask else len(tiles), strict=False
        ):
            tile_results = self.counts.map(make_tile_task, list(graph_tiles), self.pool, description)
            for tile, results in zip(graph_tiles, tile_results, strict=True):
                for (group, cells), result in zip(self._list_chunks(tile), results, strict=True):
                    accumulators[group].add_result(cells, result)
                results.clear()  # frees them before the next tile is computed

    def _list_chunks(self, tile: Tile) -> list[tuple[int, slice]]:
        """List the group index and the range of cells of each chunk of `tile`."""
        chunks = []
        for group, rows in enumerate(self.group_rows):
            start, stop = np.searchsorted(rows, [tile.cells.start, tile.cells.stop])
            for part in partition_by_cost(np.ones(stop - start), MAX_CHUNK_CELLS):
                chunks.append((group, slice(start + part.start, start + part.stop)))
        return chunks


def _run_tasks(tasks: list[tuple[Ints, Task]], block: Block, pool: Pool) -> list[Any]:
    csr_block = block.tocsr()

    def run_task(item: tuple[Ints, Task]) -> Any:
        rows, task = item
        return task(_take_rows(csr_block, rows))

    return pool.map(run_task, tasks)


def _take_rows(block: sparse.csr_array, rows: Ints) -> sparse.csr_array:
    """Return the ascending `rows` as float32. Consecutive rows share the indices of `block`."""
    if rows[-1] - rows[0] < len(rows):
        indptr = block.indptr[rows[0] : rows[-1] + 2]
    else:
        block = block[rows]
        indptr = block.indptr
    entries = slice(indptr[0], indptr[-1])
    arrays = block.data[entries].astype(np.float32), block.indices[entries], indptr - indptr[0]
    return sparse.csr_array(arrays, shape=(len(rows), block.shape[1]))
