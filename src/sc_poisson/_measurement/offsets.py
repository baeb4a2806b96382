"""Gene-specific size factors: ln s_ij = ln s_i + offset_ij.

An offset has two sources. A multi-gene fit predicts a gene's expression in each cell, so that only the residual
variation is modelled. Or a gene is dominant: it is so large a fraction of the total that it would normalize itself.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from .._core.arrays import divide_or_zero
from .._core.types import Bools, Floats, Ints
from .fit_input import FitInput

# A gene with this fraction of a group's molecules is dominant: its size factor is the total of the other genes.
MIN_DOMINANT_FRACTION = 0.05
MAX_DOMINANT_FRACTION = 0.999


@dataclass(frozen=True)
class Offsets:
    """The offset is `factors` times `loadings`, plus ln((1 - x / s) / (1 - p)) for a gene with dominant fraction p.

    Dividing by 1 - p preserves the sum of the size factors, and therefore the scale of λ.
    """

    size_factors: Floats
    group: Ints  # of each cell, or -1
    factors: Floats  # cells x terms
    loadings: Floats  # genes x terms
    dominant_fractions: sparse.csr_array  # genes x groups; 0 except for dominant genes

    def take(self, cells: slice | Ints | Bools, genes: slice | Ints) -> Self:
        """Return a subset of the cells and genes."""
        cell_arrays = self.size_factors[cells], self.group[cells], self.factors[cells]
        return type(self)(*cell_arrays, self.loadings[genes], self.dominant_fractions[genes])

    @cached_property
    def has_offset(self) -> Bools:
        """Whether each gene has an offset."""
        return np.asarray(self.loadings.any(axis=1) | (np.diff(self.dominant_fractions.indptr) > 0))

    def add_to_log_sizes(self, log_sizes: Floats, counts: sparse.csc_array, genes: slice) -> Floats:
        """Return `log_sizes` plus the offsets of `genes` as genes x cells, or unchanged if none has an offset."""
        if not self.has_offset[genes].any():
            return log_sizes
        subset = self.take(slice(None), genes)
        offsets = subset.loadings @ subset.factors.T
        dominant_genes = np.flatnonzero(np.diff(subset.dominant_fractions.indptr))
        # The padding gives group -1 a fraction of 0.
        fractions = np.pad(subset.dominant_fractions[dominant_genes].toarray(), ((0, 0), (0, 1)))[:, subset.group]
        totals = np.maximum(subset.size_factors, 1)
        other_totals = np.maximum(totals - counts[:, genes][:, dominant_genes].T.toarray(), 1)
        offsets[dominant_genes] += np.where(fractions > 0, np.log(other_totals / totals / (1 - fractions)), 0)
        return log_sizes + offsets


def compute_dominant_fractions(data: FitInput, is_in_totals: Bools) -> sparse.csr_array:
    """Return genes x groups of each dominant gene's fraction of the group's molecules, and 0 for other genes.

    `is_in_totals` marks the genes that contribute to the size factors. Only those can be dominant.
    """
    counts = data.counts
    cell_indices = np.flatnonzero(data.cell_mask)
    n_groups = len(data.groups.labels)
    membership = sparse.csc_array(
        (np.ones(len(cell_indices)), (data.groups.codes[cell_indices], cell_indices)), shape=(n_groups, counts.n_cells)
    )
    group_totals = membership @ data.size_factors
    is_candidate = is_in_totals & (counts.gene_totals >= MIN_DOMINANT_FRACTION * group_totals.min())
    candidates = data.gene_indices[is_candidate[data.gene_indices]]
    gene_sums = np.zeros((len(candidates), n_groups))
    if n_groups == 1 and np.array_equal(data.cell_mask, data.size_factors > 0):
        gene_sums[:, 0] = counts.gene_totals[candidates]
    elif len(candidates):
        tiles = counts.make_tiles(candidates)
        for tile, block in zip(tiles, data.pool.stream(counts.read, tiles), strict=True):
            gene_sums[np.searchsorted(candidates, tile.genes)] += (
                (membership[:, tile.cells].tocsr() @ block).toarray().T
            )
    fractions = divide_or_zero(gene_sums, group_totals)
    rows, groups = np.nonzero(fractions >= MIN_DOMINANT_FRACTION)
    values = np.minimum(fractions[rows, groups], MAX_DOMINANT_FRACTION)
    return sparse.csr_array((values, (candidates[rows], groups)), shape=(len(is_in_totals), n_groups))
