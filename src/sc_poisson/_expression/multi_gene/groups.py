"""Multiplicative effects by which groups of cells differ from a fit's predictions.

Let m be the fitted mean count and w = 1 / (1 + φm). A group's Σ wx has mean and variance Σ wm, like a Poisson count.
If Σ wx = Σ wm, the group's posterior means sum to its counts.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.special import gammaln

from ..._core.arrays import divide_or_zero
from ..._core.threads import Pool, partition_by_cost
from ..._core.types import Floats, Ints
from ..._counts.chunks import CHUNK_ENTRIES
from ..._counts.store import Block
from ..._counts.tiles import Counts, Tile
from .model import FactorModelFit, predict_expression

PRIOR_SHAPES = 4.0 ** np.arange(-2, 7)  # candidates for the Gamma prior on the group effects


@dataclass(frozen=True)
class _GroupSumTask:
    """Computes one tile's part of `compute_group_sums`. `fit` and `group_codes` are restricted to that tile."""

    fit: FactorModelFit
    group_codes: Ints
    n_groups: int

    def __call__(self, block: Block, pool: Pool) -> Floats:
        counts = block.tocsr()
        labelled_rows = np.flatnonzero(self.group_codes >= 0)

        def sum_partition(partition: slice) -> tuple[Ints, Floats]:
            rows = labelled_rows[partition]
            cells = self.fit.cells.take(rows)
            groups, group_indices = np.unique(self.group_codes[rows], return_inverse=True)
            means = predict_expression(self.fit, cells) * cells.size_factors[:, None]
            weights = 1 / (1 + self.fit.genes.dispersion * means)
            observed = weights * counts[rows].toarray()
            expected = weights * means
            indicators = sparse.csr_array((np.ones(len(rows)), (group_indices, np.arange(len(rows)))))
            return groups, np.array([indicators @ term for term in (observed, expected, (observed - expected) ** 2)])

        sums = np.zeros((3, self.n_groups, block.shape[1]))
        partitions = partition_by_cost(np.full(len(labelled_rows), block.shape[1]), CHUNK_ENTRIES)
        for groups, partial_sums in pool.stream(sum_partition, partitions, buffer_size=2 * pool.n_threads):
            sums[:, groups] += partial_sums
        return sums


def compute_group_sums(
    fit: FactorModelFit, counts: Counts, group_codes: Ints, n_groups: int, genes: Ints, pool: Pool
) -> Floats:
    """Return Σ wx, Σ wm and Σ w²(x − m)², each groups x genes, in one pass. Cells with the code -1 are excluded."""
    gene_parameters = replace(fit.genes, tables={})

    def create_task(tile: Tile) -> _GroupSumTask:
        tile_fit = replace(fit, cells=fit.cells.take(tile.cells), genes=gene_parameters.take(tile.genes))
        return _GroupSumTask(tile_fit, group_codes[tile.cells], n_groups)

    sums = np.zeros((3, n_groups, len(genes)))
    tiles = counts.make_tiles(genes)
    for tile, tile_sums in zip(tiles, counts.map(create_task, tiles, pool), strict=True):
        sums[:, :, np.searchsorted(genes, tile.genes)] += tile_sums
    return sums


def estimate_group_effects(sums: Floats, min_likelihood_ratio: float) -> Floats:
    """Return the effects as genes x groups, from the `sums` of `compute_group_sums`.

    A gene's effects have a common Gamma prior with mean 1, which shrinks them. They are exactly 1 unless that prior
    reaches `min_likelihood_ratio` against no effects, because a rank test would detect any difference between priors.
    """
    observed, expected, squared_residuals = sums
    # Tails that are heavier than a Gamma's must not be mistaken for differences between groups.
    variance_inflation = np.maximum(divide_or_zero(squared_residuals.sum(axis=0), expected.sum(axis=0)), 1.0)
    x = observed / variance_inflation
    m = expected / variance_inflation
    log_ratios = np.array(
        [(gammaln(a + x) - gammaln(a) + a * np.log(a) - (a + x) * np.log(a + m) + m).sum(axis=0) for a in PRIOR_SHAPES]
    )
    shape = PRIOR_SHAPES[log_ratios.argmax(axis=0)]
    has_effects = log_ratios.max(axis=0) >= np.log(min_likelihood_ratio)
    return np.where(has_effects, (shape + x) / (shape + m), 1.0).T
