"""Validated counts, split into tiles that fit in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.threads import Pool, partition_by_cost
from .._core.types import Floats, Ints
from .margins import Margins
from .store import Block, Store
from .values import as_counts

TILE_NONZEROS = 2**24


@dataclass(frozen=True)
class Tile:
    """A range of cells, and the indices of genes in the AnnData."""

    cells: slice
    genes: Ints

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of cells and genes."""
        return self.cells.stop - self.cells.start, len(self.genes)


# Given a tile, returns a function of its counts and a pool. Only that function is sent to a dask worker.
type TaskFactory[Result] = Callable[[Tile], Callable[[Block, Pool], Result]]


@dataclass(frozen=True)
class Counts:
    """A validated count matrix. Its blocks are int32 sparse arrays that must not be modified."""

    store: Store
    source: str  # "X", "raw" or "layers/<name>"
    columns: Ints  # the matrix column of each gene of the AnnData
    margins: Margins
    round_counts: bool

    @property
    def n_cells(self) -> int:
        """The number of rows."""
        return self.store.matrix.shape[0]

    @property
    def gene_nonzeros(self) -> Ints:
        """The number of cells in which each gene of the AnnData is detected."""
        return self.margins.genes.nonzeros[self.columns]

    @property
    def gene_totals(self) -> Floats:
        """The total count of each gene of the AnnData."""
        return self.margins.genes.total[self.columns].astype(np.float64)

    def make_cell_tiles(self, genes: Ints, max_entries: float = np.inf) -> list[Tile]:
        """Split the matrix into ranges of cells, each with at most about `max_entries` cells x genes."""
        costs = np.maximum(self.margins.cells.nonzeros / TILE_NONZEROS, len(genes) / max_entries)
        return [Tile(cells, genes) for cells in partition_by_cost(costs, 1)]

    def make_gene_tiles(self, genes: Ints, max_entries: float = np.inf) -> list[Tile]:
        """Split the matrix into ranges of `genes`. In a row-major matrix, reading each one costs a full pass."""
        costs = np.maximum(self.gene_nonzeros[genes] / TILE_NONZEROS, self.n_cells / max_entries)
        return [Tile(slice(0, self.n_cells), genes[part]) for part in partition_by_cost(costs, 1)]

    def make_tiles(self, genes: Ints, max_entries: float = np.inf) -> list[Tile]:
        """Split the matrix along its major axis, so that reading all tiles is one pass."""
        return (self.make_cell_tiles if self.store.is_row_major else self.make_gene_tiles)(genes, max_entries)

    def read(self, tile: Tile) -> Block:
        """Read `tile` into memory, as CSR or CSC."""
        return self.store.compute([self.submit_read(tile)])[0]

    def submit_read(self, tile: Tile) -> Any:
        """Return the counts of `tile`, or the dask task that reads them."""
        columns = self.columns[tile.genes]
        if (np.diff(columns) > 0).all():
            return self.store.read(tile.cells, columns, as_counts)
        unique_columns, inverse = np.unique(columns, return_inverse=True)
        return self.store.call(_take_columns, self.store.read(tile.cells, unique_columns, as_counts), inverse)

    def map[Result](
        self, make_task: TaskFactory[Result], tiles: list[Tile], pool: Pool, description: str | None = None
    ) -> Iterator[Result]:
        """Run a task on the counts of each tile, locally or in dask, and yield the results in order."""
        if not self.store.is_dask:
            blocks = pool.stream(self.read, tiles, description)
            return (make_task(tile)(block, pool) for block, tile in zip(blocks, tiles, strict=True))
        are_cell_tiles = len({tile.cells.start for tile in tiles}) > 1
        if self.store.is_row_major == are_cell_tiles and len(tiles) > 1:
            return iter(self.store.compute([self.submit_task(make_task, tile) for tile in tiles], description))
        # Tiles along the minor axis each depend on all dask chunks, so one graph would keep the matrix in memory.
        return Pool().stream(
            lambda tile: self.store.compute([self.submit_task(make_task, tile, pool)])[0], tiles, description
        )

    def submit_task[Result](self, make_task: TaskFactory[Result], tile: Tile, pool: Pool | None = None) -> Any:
        """Return the result for `tile`, or the dask task that computes it."""
        return self.store.call(make_task(tile), self.submit_read(tile), pool or Pool())


def _take_columns(block: Block, columns: Ints) -> Block:
    return block.tocsc()[:, columns]
