"""The counts of selected cells and genes, as small chunks of rows for repeated passes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import sparse

from .._core.arrays import build_indptr, take_ragged
from .._core.threads import Pool, partition_by_cost
from .._core.types import Bools, Ints
from .store import Block
from .tiles import Counts, Tile

TILE_ENTRIES = 2**24  # cells x genes in one read
CHUNK_ENTRIES = 2**19  # cells x genes in one task, whose dense buffers should fit in the CPU cache
MIN_CHUNK_CELLS = 64  # with fewer, accumulating the per-gene sums costs more than computing them
MAX_CHUNK_CELLS = 1024
MAX_CACHE_BYTES = 2**28  # the cache size for counts from a file or dask; uncached tiles are read again in each pass


@dataclass(frozen=True)
class Chunk:
    """Rows of a CSR matrix. `rows` are their indices among the selected cells."""

    rows: Ints
    indptr: Ints
    indices: Ints
    counts: Ints
    n_genes: int

    @classmethod
    def from_block(cls, rows: Ints, block: sparse.csr_array) -> Self:
        """Copy `block` into the narrowest dtypes, which take three or four bytes per nonzero."""
        indices = block.indices.astype(np.min_scalar_type(block.shape[1]))
        counts = block.data.astype(np.min_scalar_type(block.data.max(initial=0)))
        return cls(rows, block.indptr.astype(np.uint32), indices, counts, block.shape[1])

    @classmethod
    def concatenate(cls, chunks: list[Chunk]) -> Self:
        """Concatenate the rows of `chunks`."""
        row_lengths = np.concatenate([np.diff(chunk.indptr) for chunk in chunks])
        return cls(
            rows=np.concatenate([chunk.rows for chunk in chunks]),
            indptr=build_indptr(row_lengths).astype(np.uint32),
            indices=np.concatenate([chunk.indices for chunk in chunks]),
            counts=np.concatenate([chunk.counts for chunk in chunks]),
            n_genes=chunks[0].n_genes,
        )

    def to_kernel_dtypes(self) -> Chunk:
        """Return the chunk in the dtypes that the kernels are compiled for."""
        indices, counts = (array.astype(np.uint32, copy=False) for array in (self.indices, self.counts))
        return Chunk(self.rows, self.indptr, indices, counts, self.n_genes)

    def to_csr(self) -> sparse.csr_array:
        """Return the counts as a SciPy array."""
        arrays = (array.astype(np.int32) for array in (self.counts, self.indices, self.indptr))
        return sparse.csr_array(tuple(arrays), shape=(len(self.rows), self.n_genes))

    def take(self, row_indices: Ints) -> Chunk:
        """Return the rows at `row_indices` of this chunk."""
        row_lengths, entries = take_ragged(self.indptr, row_indices)
        indptr = build_indptr(row_lengths).astype(np.uint32)
        return Chunk(self.rows[row_indices], indptr, self.indices[entries], self.counts[entries], self.n_genes)


class Chunks:
    """Passes over cells. Chunk boundaries depend only on the counts, not on their storage or the thread count.

    With `single_pass`, nothing is cached.
    """

    def __init__(self, counts: Counts, cells: Bools, genes: Ints, pool: Pool, *, single_pass: bool = False) -> None:
        self.pool = pool
        self.n_cells = int(cells.sum())
        self.n_genes = len(genes)
        self._counts = counts
        self._cell_mask = cells
        self._tiles = [tile for tile in counts.make_cell_tiles(genes, TILE_ENTRIES) if cells[tile.cells].any()]
        self._cache: dict[int, list[Chunk]] = {}
        cache_capacity = np.inf if counts.store.is_in_memory else MAX_CACHE_BYTES
        self._free_cache_bytes = 0 if single_pass else cache_capacity

    @property
    def n_tiles(self) -> int:
        """The number of reads in a pass."""
        return len(self._tiles)

    def map[Result](self, function: Callable[[Chunk], Result]) -> Iterator[Result]:
        """Apply `function` to every chunk on the pool, and yield the results in order."""
        for chunks in self.iter_groups(np.arange(self.n_tiles)):
            yield from self.pool.stream(
                lambda chunk: function(chunk.to_kernel_dtypes()), chunks, buffer_size=2 * self.pool.n_threads
            )

    def sum(self, function: Callable[[Chunk], tuple[Any, ...]]) -> list[Any]:
        """Sum each of the arrays that `function` returns over the chunks, in cell order."""
        results = self.map(function)
        totals = list(next(results))
        for result in results:
            for k, term in enumerate(result):
                totals[k] += term
        return totals

    def iter_groups(self, tile_indices: Ints) -> Iterator[list[Chunk]]:
        """Yield the chunks of `tile_indices`: all cached ones in one list, then one list per uncached tile."""
        cached = [index for index in tile_indices if index in self._cache]
        uncached = [index for index in tile_indices if index not in self._cache]
        if cached:
            yield [chunk for index in cached for chunk in self._cache[index]]
        yield from map(self._read_tile, uncached)

    def _read_tile(self, tile_index: int) -> list[Chunk]:
        tile = self._tiles[tile_index]
        block = self._counts.read(tile).tocsr()
        block_rows = np.flatnonzero(self._cell_mask[tile.cells])
        rows = np.count_nonzero(self._cell_mask[: tile.cells.start]) + np.arange(len(block_rows))
        chunks = [Chunk.from_block(rows[part], block[block_rows[part]]) for part in self._partition_rows(len(rows))]
        # After one tile overflows the cache, no later one is cached, so passes preserve the cell order.
        self._free_cache_bytes -= sum(chunk.indices.nbytes + chunk.counts.nbytes for chunk in chunks)
        if self._free_cache_bytes >= 0:
            self._cache[tile_index] = chunks
        return chunks

    def _partition_rows(self, n_rows: int) -> list[slice]:
        rows_per_chunk = np.clip(CHUNK_ENTRIES // self.n_genes, MIN_CHUNK_CELLS, MAX_CHUNK_CELLS)
        return partition_by_cost(np.ones(n_rows), rows_per_chunk)


class MatrixChunks(Chunks):
    """Passes over all rows of a matrix in memory."""

    def __init__(self, matrix: Block, pool: Pool) -> None:
        self.pool = pool
        self.n_cells, self.n_genes = matrix.shape
        rows = np.arange(self.n_cells)
        csr = matrix.tocsr()
        self._tiles = [Tile(slice(0, self.n_cells), np.arange(self.n_genes))]
        self._cache = {0: [Chunk.from_block(rows[part], csr[part]) for part in self._partition_rows(self.n_cells)]}
