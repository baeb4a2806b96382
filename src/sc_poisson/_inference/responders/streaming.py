"""The two passes over the counts, which all contrasts share: one for the moments, and one for the scores."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._core.hints import Hint
from ..._core.memory import check_memory
from ..._core.threads import Pool
from ..._core.types import Floats, Ints
from ..._counts.store import Block
from ..._counts.tiles import Counts, TaskFactory, Tile
from .folds import FoldDesign
from .signature import Moments, Signature

MAX_BATCH_BYTES = 2**28  # of the results of the tiles that dask computes together


class MomentTask(NamedTuple):
    """A contrast's rows in a tile, and the matrices that reduce them to each field of `Moments`."""

    rows: Ints
    reducers: list[sparse.csr_array]


class ScoreTask(NamedTuple):
    """A contrast's rows in a tile, their folds, and the weights as genes x folds."""

    rows: Ints
    folds: Ints
    weights: sparse.csr_array


def compute_moments(designs: Sequence[FoldDesign], counts: Counts, gene_indices: Ints, pool: Pool) -> list[Moments]:
    """Return the moments of ascending `gene_indices` for each of `designs`."""
    sizes = [(design.n_replicates, design.n_folds, design.n_folds) for design in designs]
    result_bytes = 2 * int(np.sum(sizes)) * len(gene_indices) * np.dtype(float).itemsize
    # One copy is the total, and the other is a tile's result.
    check_memory(2 * result_bytes, f"Summing {len(designs):,} comparisons", Hint.REDUCE_COMPARISON_COUNT)
    all_moments = [Moments(*(np.zeros((2, size, len(gene_indices))) for size in row)) for row in sizes]

    def make_task(tile: Tile) -> Callable[[Block, Pool], list[list[Floats]]]:
        return partial(_reduce_block, [_make_moment_task(design, tile) for design in designs])

    for tile, results in _map_tiles(counts, gene_indices, make_task, pool, result_bytes, "summing moments"):
        columns = _locate_genes(gene_indices, tile)
        for moments, tile_moments in zip(all_moments, results, strict=True):
            for sums, tile_sums in zip(moments, tile_moments, strict=True):
                sums[..., columns] += tile_sums.reshape(2, -1, len(tile.genes))
    return all_moments


def compute_scores(
    designs: Sequence[FoldDesign],
    signatures: Sequence[Sequence[Signature]],
    counts: Counts,
    gene_indices: Ints,
    pool: Pool,
) -> list[Floats]:
    """Return, for each of `designs`, each cell's score under the signature of its fold."""
    all_weights = [_stack_weights(fold_signatures, len(gene_indices)) for fold_signatures in signatures]
    all_scores = [np.zeros(len(design.cell_indices)) for design in designs]

    def make_task(tile: Tile) -> Callable[[Block, Pool], list[Floats]]:
        tasks = []
        for design, weights in zip(designs, all_weights, strict=True):
            cells, rows = _locate_cells(design, tile)
            tasks.append(ScoreTask(rows, design.cell_folds[cells], weights[_locate_genes(gene_indices, tile)]))
        return partial(_score_block, tasks)

    result_bytes = sum(scores.nbytes for scores in all_scores)
    for tile, results in _map_tiles(counts, gene_indices, make_task, pool, result_bytes, "scoring cells"):
        for design, scores, tile_scores in zip(designs, all_scores, results, strict=True):
            scores[_locate_cells(design, tile)[0]] += tile_scores
    return all_scores


def _map_tiles[Result](
    counts: Counts, gene_indices: Ints, make_task: TaskFactory[Result], pool: Pool, result_bytes: int, description: str
) -> Iterator[tuple[Tile, Result]]:
    """Yield each tile with its result, which has at most `result_bytes`."""
    tiles = counts.make_tiles(gene_indices)
    batch_size = max(1, MAX_BATCH_BYTES // result_bytes) if counts.store.is_dask else len(tiles)
    for batch in batched(tiles, batch_size, strict=False):
        yield from zip(batch, counts.map(make_task, list(batch), pool, description), strict=True)


def _locate_cells(design: FoldDesign, tile: Tile) -> tuple[slice, Ints]:
    """Return the indices of the shared cells in `design` and in `tile`."""
    cells = slice(*np.searchsorted(design.cell_indices, [tile.cells.start, tile.cells.stop]))
    return cells, design.cell_indices[cells] - tile.cells.start


def _locate_genes(gene_indices: Ints, tile: Tile) -> slice:
    start = int(np.searchsorted(gene_indices, tile.genes[0]))
    return slice(start, start + len(tile.genes))


def _make_moment_task(design: FoldDesign, tile: Tile) -> MomentTask:
    cells, rows = _locate_cells(design, tile)
    weights = design.cell_weights[cells]
    fold_codes = design.arm_codes[cells] * design.n_folds + design.cell_folds[cells]
    reducers = [
        sparse.csr_array((values, (codes, np.arange(len(rows)))), shape=(2 * size, len(rows)))
        for values, codes, size in (
            (weights, design.sample_codes[cells], design.n_replicates),
            (weights, fold_codes, design.n_folds),
            (weights * design.size_factors[cells], fold_codes, design.n_folds),
        )
    ]
    return MomentTask(rows, reducers)


def _stack_weights(signatures: Sequence[Signature], n_genes: int) -> sparse.csr_array:
    weights = np.zeros((n_genes, len(signatures)))
    for fold, signature in enumerate(signatures):
        weights[signature.gene_indices, fold] = signature.weights
    return sparse.csr_array(weights)


def _reduce_block(tasks: list[MomentTask], block: Block, pool: Pool) -> list[list[Floats]]:
    csr = block.tocsr()

    def reduce_rows(task: MomentTask) -> list[Floats]:
        x = csr[task.rows].astype(np.float64)
        return [(reducer @ values).toarray() for reducer, values in zip(task.reducers, (x, x.power(2), x), strict=True)]

    return pool.map(reduce_rows, tasks)


def _score_block(tasks: list[ScoreTask], block: Block, pool: Pool) -> list[Floats]:
    csr = block.tocsr()

    def score_rows(task: ScoreTask) -> Floats:
        return np.asarray(csr[task.rows] @ task.weights.toarray())[np.arange(len(task.rows)), task.folds]

    return pool.map(score_rows, tasks)
