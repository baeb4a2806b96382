"""A random sample of cells in bounded memory, for the steps that make many passes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from ..._core.arrays import divide_or_zero
from ..._core.limits import MAX_COUNT
from ..._core.threads import Pool
from ..._core.types import Bools, Floats, Ints
from ..._counts.tiles import Counts

MAX_SAMPLE_CELLS = 20_000
MAX_SAMPLE_NONZEROS = 2**25
SEED = 0
N_WINSORIZED = 3  # of each gene's highest counts, so that a few outliers cannot make it appear variable


@dataclass(frozen=True)
class CellSample:
    """The counts of the cells `rows`, which depend neither on the storage format nor on the genes that are read."""

    rows: Ints
    counts: sparse.csc_array

    @classmethod
    def draw(cls, counts: Counts, cells: Bools, genes: Ints, pool: Pool) -> Self:
        """Sample from `cells`, and read their counts of `genes` in one pass."""
        candidates = np.random.default_rng(SEED).permutation(np.flatnonzero(cells))[:MAX_SAMPLE_CELLS]
        rows = np.sort(candidates[np.cumsum(counts.margins.cells.nonzeros[candidates]) <= MAX_SAMPLE_NONZEROS])
        tiles = counts.make_tiles(genes)
        blocks = []
        for block, tile in zip(pool.stream(counts.read, tiles), tiles, strict=True):
            start, stop = np.searchsorted(rows, [tile.cells.start, tile.cells.stop])
            blocks.append(block if stop - start == tile.shape[0] else block[rows[start:stop] - tile.cells.start])
        stack = sparse.vstack if counts.store.is_row_major else sparse.hstack
        return cls(rows, sparse.csc_array(stack(blocks)))


def score_overdispersion(counts: sparse.csc_array, size_factors: Floats) -> Floats:
    """Return each gene's score statistic against Poisson, Σ (x(x − 1) − m²) / √(2 Σ m²), on winsorized counts."""
    n_genes = counts.shape[1]
    entries = np.flatnonzero(counts.data > 1)
    genes = np.searchsorted(counts.indptr, entries, side="right") - 1
    x = np.sort(genes * (MAX_COUNT + 1) + counts.data[entries]) % (MAX_COUNT + 1)  # sorted within each gene
    n_entries = np.bincount(genes, minlength=n_genes)
    has_cap_above_one = n_entries > N_WINSORIZED
    caps = np.ones(n_genes)
    caps[has_cap_above_one] = x[np.cumsum(n_entries)[has_cap_above_one] - 1 - N_WINSORIZED]
    x = np.minimum(x, caps[genes])
    totals = np.diff(counts.indptr) + np.bincount(genes, x - 1, n_genes)
    squared_mean_sums = (totals / size_factors.sum()) ** 2 * (size_factors @ size_factors)
    return divide_or_zero(np.bincount(genes, x * (x - 1), n_genes) - squared_mean_sums, np.sqrt(2 * squared_mean_sums))
