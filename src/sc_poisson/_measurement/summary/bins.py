"""A faster sketch for very many cells: frequent counts are accumulated in bins of depth, in the matrix's row order.

The cells with the same narrow bin of ln s, gene and count are replaced by two rows with the mean and the variance of
their s. That needs no transposition, no sorting and no rule per tile. The zeros are the remainder of each bin.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from ..._core.arrays import build_indptr
from ..._core.jit import kernel
from ..._core.jit.simd import LANES, load, store
from ..._core.threads import Pool, partition_by_cost
from ..._core.types import Floats, Ints
from ..._counts.values import get_kernel_arrays
from .summary import RaggedTable, Sketch, select_extremes, summarise_ranges

# The error is proportional to the number of cells times the fourth power of the bin width. This width is for one cell.
BASE_BIN_WIDTH = 0.7
MAX_BINNED_COUNT = 16  # the likelihood of a higher count is too narrow for the bins
SLOTS_PER_TASK = 2**18  # summed over bins
MIN_CELLS_PER_BIN = 100
MAX_BYTES = 2**29
# The lanes of an accumulator: the number of cells, the sums of their s minus the bin's mean and of its square, and the
# sum of their indices. The last identifies a cell that is alone in its slot, as extreme cells are.
N_CELLS, DEVIATION, SQUARED_DEVIATION, CELL_INDEX = range(LANES)


class DepthBins(NamedTuple):
    """Accumulators by bin, gene and count.

    Slot x of a gene accumulates the count x, up to the gene's largest binned count. Slot 0 accumulates higher counts.
    """

    bin_of_cell: Ints  # -1 if the cell is not fitted
    cell_terms: Floats  # cells x lanes: what each cell adds to an accumulator
    slot_ptr: Ints  # the first slot of each gene
    sums: Floats  # bins x slots x lanes
    stratum_of_bin: Ints
    mean_size: Floats  # of each bin
    n_strata: int

    @classmethod
    def from_margins(
        cls, strata: Ints, n_strata: int, size_factors: Floats, gene_nonzeros: Ints, gene_totals: Floats
    ) -> Self | None:
        """Allocate empty bins, or return None if they would exceed MAX_BYTES or have too few cells to save time."""
        cells = np.flatnonzero(strata >= 0)
        log_size = np.log(size_factors[cells])
        width = BASE_BIN_WIDTH / len(cells) ** 0.25
        intervals = ((log_size - log_size.min()) / width).astype(np.int64)
        n_intervals = intervals.max() + 1
        bin_keys, bin_indices = np.unique(strata[cells] * n_intervals + intervals, return_inverse=True)
        n_bins = len(bin_keys)
        # A count is binned if, under a geometric distribution, it would occur in more cells than there are bins.
        geometric_p = np.clip(gene_nonzeros / np.maximum(gene_totals, 1), 1e-9, 1 - 1e-9)
        max_count = 1 + np.log(np.maximum(gene_nonzeros, 1) * geometric_p / n_bins) / -np.log1p(-geometric_p)
        max_count = np.clip(max_count, gene_nonzeros > n_bins, MAX_BINNED_COUNT).astype(np.int64)
        slot_ptr = build_indptr(1 + max_count)
        if len(cells) < MIN_CELLS_PER_BIN * n_bins or n_bins * slot_ptr[-1] * LANES * 8 > MAX_BYTES:
            return None
        mean_size = np.bincount(bin_indices, size_factors[cells]) / np.bincount(bin_indices)
        bin_of_cell = np.full(len(strata), -1)
        bin_of_cell[cells] = bin_indices
        deviation = size_factors[cells] - mean_size[bin_indices]
        cell_terms = np.zeros((len(strata), LANES))
        cell_terms[cells] = np.column_stack([np.ones(len(cells)), deviation, deviation**2, cells])
        sums = np.zeros((n_bins, slot_ptr[-1], LANES))
        return cls(bin_of_cell, cell_terms, slot_ptr, sums, bin_keys // n_intervals, mean_size, n_strata)

    def add_block(self, cells: slice, block: sparse.sparray) -> sparse.csr_array:
        """Accumulate the `block` of counts of `cells`, and return the counts that are too high to be binned."""
        counts = block.tocsr()
        bin_of_cell = self.bin_of_cell[cells]
        order = np.argsort(bin_of_cell, kind="stable")[np.count_nonzero(bin_of_cell < 0) :]
        unbinned = np.empty((counts.nnz, 3), np.int32)
        n_unbinned = _accumulate_counts(
            get_kernel_arrays(counts), order, bin_of_cell, self.cell_terms[cells], self.slot_ptr, self.sums, unbinned
        )
        x, cell, gene = unbinned[:n_unbinned].T
        return sparse.csr_array((x, (cell, gene)), shape=counts.shape)

    def build_sketch(self, tolerance: float, pool: Pool) -> Sketch:
        """Return the sketch of the zeros and the binned counts."""
        is_fitted = self.bin_of_cell >= 0
        bin_of_cell = self.bin_of_cell[is_fitted]
        bin_totals: Any = np.transpose([np.bincount(bin_of_cell, lane) for lane in self.cell_terms[is_fitted].T])
        tasks = partition_by_cost(np.diff(self.slot_ptr) * len(bin_totals), SLOTS_PER_TASK)
        return Sketch.concatenate(pool.map(lambda genes: self._build_gene_sketch(genes, bin_totals, tolerance), tasks))

    def _build_gene_sketch(self, genes: slice, bin_totals: Floats, tolerance: float) -> Sketch:
        slot_ptr = self.slot_ptr[genes.start : genes.stop + 1]
        sums = self.sums[:, slot_ptr[0] : slot_ptr[-1]].swapaxes(0, 1).copy()
        zero_slots = slot_ptr[:-1] - slot_ptr[0]
        n_genes = len(zero_slots)
        # Slot 0 of each gene now becomes the count 0: all cells of the bin minus those with a count.
        sums[zero_slots] = bin_totals - np.add.reduceat(sums, zero_slots)
        slots, bins = np.nonzero(sums[..., N_CELLS] > 0.5)
        gene = np.repeat(np.arange(n_genes), np.diff(slot_ptr))[slots]
        unit = gene * self.n_strata + self.stratum_of_bin[bins]
        order = np.argsort(unit, kind="stable")
        x = (slots - zero_slots[gene])[order]
        n, deviation_sum, square_sum, index_sum = sums[slots[order], bins[order]].T
        mean = self.mean_size[bins[order]] + deviation_sum / n
        sd = np.sqrt(np.maximum(square_sum / n - (deviation_sum / n) ** 2, 0))
        indptr = build_indptr(np.bincount(unit, minlength=n_genes * self.n_strata))
        rows = np.array([np.repeat(x, 2), np.log(np.column_stack([mean - sd, mean + sd]).ravel()), np.repeat(n / 2, 2)])
        summary = summarise_ranges(2 * indptr[:-1, None], 2 * indptr[1:, None], rows, self.n_strata, tolerance)
        is_singleton = n == 1
        singletons = np.array([x, np.log(mean), index_sum]).compress(is_singleton, axis=1)
        return Sketch(
            summary, select_extremes(RaggedTable(build_indptr(is_singleton)[indptr], singletons, self.n_strata))
        )


@kernel
def _accumulate_counts(
    csr: tuple[Ints, ...],
    order: Ints,
    bin_of_cell: Ints,
    cell_terms: Floats,
    slot_ptr: Ints,
    sums: Floats,
    unbinned: Ints,
) -> int:
    """Add the entries to `sums`. Write (x, cell, gene) of the higher counts to `unbinned`, and return their number."""
    indptr, genes, counts = csr
    n_unbinned = 0
    for cell in order:
        bin_sums = sums[bin_of_cell[cell]]
        term = load(cell_terms, cell * LANES)
        for k in range(indptr[cell], indptr[cell + 1]):
            x = counts[k]
            first_slot = slot_ptr[genes[k]]
            is_unbinned = first_slot + x >= slot_ptr[genes[k] + 1]
            offset = (first_slot if is_unbinned else first_slot + x) * LANES
            store(bin_sums, offset, load(bin_sums, offset) + term)
            if is_unbinned:
                unbinned[n_unbinned, 0] = x
                unbinned[n_unbinned, 1] = cell
                unbinned[n_unbinned, 2] = genes[k]
                n_unbinned += 1
    return n_unbinned
