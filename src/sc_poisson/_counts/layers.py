"""Dense result layers: computed in memory, or lazily if the counts are in dask."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.hints import Hint
from .._core.memory import check_memory
from .._core.threads import Pool, partition_by_cost
from .store import Block, Store
from .tiles import Counts, Tile

# Given a tile's counts, writes its values into a float32 array of the tile's shape.
type TileWriter = Callable[[Block, Pool, NDArray[np.float32]], None]

PAGE_ENTRIES = 1024  # float32 values in a memory page
LAZY_CHUNK_ENTRIES = 2**25


def build_dense_layer(counts: Counts, make_writer: Callable[[Tile], TileWriter], pool: Pool, description: str) -> Any:
    """Build a float32 cells x genes layer from one picklable writer per tile. Dask counts give a dask array."""
    n_cells = counts.n_cells
    n_genes = len(counts.columns)
    if counts.store.is_dask:
        return _build_lazy_layer(counts, make_writer, n_cells, n_genes)
    check_memory(4 * n_cells * n_genes, t"A dense layer of {n_cells:,} cells x {n_genes:,} genes", Hint.USE_LAZY_LAYER)
    layer = np.empty((n_cells, n_genes), dtype=np.float32)
    # Threads that write columns would all wait on the same page faults, so each first touches a range of rows.
    pool.map(
        lambda rows: layer[rows].ravel()[::PAGE_ENTRIES].fill(0),
        partition_by_cost(np.ones(n_cells), n_cells / pool.n_threads),
    )
    tiles = counts.make_tiles(np.arange(n_genes))
    for block, tile in zip(pool.stream(counts.read, tiles, description), tiles, strict=True):
        if len(tile.genes) == n_genes:
            make_writer(tile)(block, pool, layer[tile.cells])
        else:
            layer[:, tile.genes[0] : tile.genes[-1] + 1] = _compute_tile_values(make_writer(tile), block, pool)
    return layer


def _compute_tile_values(writer: TileWriter, block: Block, pool: Pool) -> NDArray[np.float32]:
    values = np.empty(block.shape, dtype=np.float32)
    writer(block, pool, values)
    return values


def _build_lazy_layer(counts: Counts, make_writer: Callable[[Tile], TileWriter], n_cells: int, n_genes: int) -> Any:
    is_row_major = counts.store.is_row_major
    n_major, n_minor = (n_cells, n_genes) if is_row_major else (n_genes, n_cells)
    # Zarr requires chunks of equal size.
    step = max(1, LAZY_CHUNK_ENTRIES // n_minor)
    parts = [slice(start, min(start + step, n_major)) for start in range(0, n_major, step)]
    genes = np.arange(n_genes)
    tiles = [Tile(part, genes) if is_row_major else Tile(slice(0, n_cells), genes[part]) for part in parts]
    tasks = [
        counts.store.call(_compute_tile_values, make_writer(tile), counts.submit_read(tile), Pool()) for tile in tiles
    ]
    shapes = [tile.shape for tile in tiles]
    return Store.concatenate_tasks(tasks, shapes, np.empty((0, 0), np.float32), axis=0 if is_row_major else 1)
