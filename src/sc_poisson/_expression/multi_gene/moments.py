"""Method-of-moments estimates of each gene's Gamma prior."""

from dataclasses import dataclass

import numpy as np

from ..._core.threads import Pool
from ..._core.types import Bools, Floats
from ..._counts.chunks import TILE_ENTRIES
from ..._counts.store import Block
from ..._measurement.fit_input import FitInput


@dataclass(frozen=True)
class _MomentSumTask:
    """Sums x and x(x − 1) over the `cells` of a tile."""

    cells: Bools

    def __call__(self, block: Block, pool: Pool) -> Floats:
        x = block.data.astype(np.float64)
        weights = self.cells.astype(np.float64)
        matrices = (type(block)((values, block.indices, block.indptr), block.shape) for values in (x, x * (x - 1)))
        return np.array([weights @ matrix for matrix in matrices])


def estimate_gamma_moments(data: FitInput) -> tuple[Floats, Floats]:
    """Return the mean μ and the dispersion φ of every gene's expression, from E x(x − 1) = s²μ²(1 + φ)."""
    counts = data.counts
    s = data.size_factors[data.cell_mask]
    n_genes = len(counts.columns)
    sums = np.zeros((2, n_genes))
    tiles = counts.make_tiles(np.arange(n_genes), TILE_ENTRIES)
    results = counts.map(lambda tile: _MomentSumTask(data.cell_mask[tile.cells]), tiles, data.pool)
    for tile, tile_sums in zip(tiles, results, strict=True):
        sums[:, tile.genes] += tile_sums
    means = sums[0] / s.sum()
    ratios = np.divide(sums[1], means**2 * (s @ s), out=np.ones_like(means), where=means > 0)
    return means, np.maximum(ratios - 1, 0.0)
