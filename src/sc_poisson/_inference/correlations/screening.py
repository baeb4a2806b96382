"""Approximate dispersions of all genes, which select the informative ones and weight the size factors."""

from functools import partial

import numpy as np
from scipy import sparse

from ..._core.arrays import divide_or_zero
from ..._core.types import Bools, Floats, Ints
from ..._counts.store import Block
from .reader import CellGroup, Task


class GeneSums:
    """Accumulates each gene's total in each batch, its Σ x(x − 1)/s, and its number of nonzero counts."""

    def __init__(self, group: CellGroup, n_genes: int) -> None:
        self.group = group
        self.batch_totals = np.zeros((len(group.batch_sizes), n_genes))
        self.factorial_moments = np.zeros(n_genes)
        self.nonzeros = np.zeros(n_genes)

    def make_task(self, cells: slice) -> Task:
        """Return the function that sums the counts of `cells`."""
        return partial(_sum_counts, self.group.size_factors[cells], self.group.batches[cells], len(self.batch_totals))

    def add_result(self, cells: slice, result: tuple[sparse.coo_array, Floats, Ints]) -> None:
        """Add the sums of `cells`."""
        batch_totals, factorial_moments, nonzeros = result
        self.batch_totals[batch_totals.coords] += batch_totals.data
        self.factorial_moments += factorial_moments
        self.nonzeros += nonzeros

    @property
    def mean_counts(self) -> Floats:
        """Each gene's mean count per cell."""
        return self.batch_totals.sum(axis=0) / len(self.group.rows)

    def estimate_dispersions(self) -> Floats:
        """Return the squared coefficient of variation φ of expression within batches, or 0 if it is negative."""
        poisson_moments = (1 / self.group.batch_depths) @ (self.batch_totals * (self.batch_totals - 1))
        return np.maximum(divide_or_zero(self.factorial_moments, poisson_moments) - 1, 0)

    def compute_information(self) -> Floats:
        """Return the number of noise-free cells that each gene's counts are equivalent to."""
        signal_to_noise = self.estimate_dispersions() * self.mean_counts
        # The second bound applies to a gene whose variance comes from a few cells.
        return np.minimum(len(self.group.rows) * signal_to_noise / (1 + signal_to_noise), self.nonzeros)


def _sum_counts(
    size_factors: Floats, batches: Ints, n_batches: int, block: Block
) -> tuple[sparse.coo_array, Floats, Ints]:
    n_cells, n_genes = block.shape
    indicator = sparse.csr_array((np.ones(n_cells), (batches, np.arange(n_cells))), shape=(n_batches, n_cells))
    indicator.indices, indicator.indptr = sparse.safely_cast_index_arrays(indicator, block.indices.dtype)
    factorials = sparse.csr_array((block.data * (block.data - 1), block.indices, block.indptr), block.shape)
    return (indicator @ block).tocoo(), (1 / size_factors) @ factorials, np.bincount(block.indices, minlength=n_genes)


class WeightedTotals:
    """Accumulates size factors in which abundant, variable genes have low weights.

    In a plain total, such a gene makes all others correlate positively with each other, and negatively with it. With
    inverse Fano factors as weights, all pairs have the same small bias, which `CrossProducts` removes.
    """

    def __init__(self, totals: Floats, sums: GeneSums, is_in_totals: Bools) -> None:
        weights = 1 / (1 + sums.estimate_dispersions() * sums.mean_counts)
        self.columns = np.column_stack([np.ones(len(weights)), weights]) * is_in_totals[:, None]
        self.size_factors = totals.copy()

    def make_task(self, cells: slice) -> Task:
        """Return the function that computes the plain and the weighted row sums."""
        return partial(_multiply_block, self.columns)

    def add_result(self, cells: slice, result: Floats) -> None:
        """Reweight the size factors of `cells`. The molecules of genes that were not read keep a weight of 1."""
        row_sums, weighted_sums = result.T
        self.size_factors[cells] = np.maximum(self.size_factors[cells] - row_sums, 0) + weighted_sums


def _multiply_block(columns: Floats, block: Block) -> Floats:
    return block @ columns
