"""Building the sketch of a block of counts, column by column."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import sparse

from ..._core.threads import Pool, partition_by_cost
from ..._core.types import Floats, Ints
from ..._counts.values import get_kernel_arrays
from .gauss import MAX_NODES
from .reduce import DepthRules, GeneEntries, reduce_cells
from .summary import FINAL_TOLERANCE, TASK_ENTRIES, Sketch, Summary, find_extreme_cells

# The rule of all cells must be exact to a higher degree than the rule of any gene's zeros.
DEPTH_TOLERANCE = 1e-18
UNIT_COST = 50  # the overhead of a unit, in entries


@dataclass(frozen=True)
class SortedCells:
    """The fitted cells of a block, sorted by stratum."""

    order: Ints  # their row indices in the block
    stratum_ptr: Ints
    log_size: Floats
    first_row: int  # of the block, in the matrix

    @classmethod
    def from_strata(cls, strata: Ints, n_strata: int, size_factors: Floats, first_row: int = 0) -> Self:
        """Sort the cells, excluding those of stratum -1."""
        order = np.argsort(strata, kind="stable")[np.count_nonzero(strata < 0) :]
        stratum_ptr = np.searchsorted(strata[order], np.arange(n_strata + 1))
        return cls(order, stratum_ptr, np.log(size_factors[order]), first_row)

    @property
    def n_strata(self) -> int:
        """The number of strata, including empty ones."""
        return len(self.stratum_ptr) - 1

    @cached_property
    def stratum(self) -> Ints:
        """The stratum of each cell."""
        return np.repeat(np.arange(self.n_strata), np.diff(self.stratum_ptr))

    @cached_property
    def _depth_order(self) -> Ints:
        """The permutation that sorts the cells of each stratum by descending depth."""
        return np.lexsort((-self.log_size, self.stratum))

    @cached_property
    def _depth_rules(self) -> DepthRules:
        stratum = self.stratum[self._depth_order]
        log_size = self.log_size[self._depth_order]
        is_new_depth = (np.diff(stratum, prepend=-1) > 0) | (np.diff(log_size, prepend=np.inf) != 0)
        depth_index = np.cumsum(is_new_depth) - 1
        indptr = np.searchsorted(stratum[is_new_depth], np.arange(self.n_strata + 1))
        distinct_rows = np.array([0 * log_size[is_new_depth], log_size[is_new_depth], np.bincount(depth_index)])
        distinct_depths = DepthRules(indptr, distinct_rows, depth_index)
        # The rule of all cells is the rule of the zeros of a gene without counts.
        empty = np.empty(0, np.int32)
        zero_gene = GeneEntries(np.zeros(2, np.int64), empty, empty, self.stratum_ptr, self.log_size[None])
        rules = self._build_summary(zero_gene, distinct_depths, DEPTH_TOLERANCE, distinct_rows.shape[1], is_final=False)
        is_unreduced = np.diff(rules.indptr) == np.diff(indptr)
        row_of_cell = np.empty(len(depth_index), np.int64)
        row_of_cell[self._depth_order] = np.where(
            is_unreduced[stratum], depth_index + (rules.indptr - indptr)[stratum], -1
        )
        return DepthRules(rules.indptr, rules.rows, row_of_cell)

    def extract_columns(self, block: sparse.sparray) -> sparse.csc_array:
        """Return the counts of these cells in `block`, as CSC with sorted indices."""
        if not np.array_equal(self.order, np.arange(block.shape[0])):
            block = block.tocsr()[self.order]
        return block.tocsc().sorted_indices() if block.format == "csc" else block.tocsc()

    def get_entries(self, columns: sparse.csc_array, genes: slice, log_sizes: Floats | None = None) -> GeneEntries:
        """Return the entries of `genes` in `columns`. `log_sizes`, genes x cells, replaces the cells' size factors."""
        log_sizes = self.log_size[None] if log_sizes is None else np.ascontiguousarray(log_sizes)
        return GeneEntries(*get_kernel_arrays(columns, genes), self.stratum_ptr, log_sizes)

    def build_sketch(self, entries: GeneEntries, tolerance: float, *, with_zeros: bool = True) -> Sketch:
        """Sketch `entries`. The cost grows with their number, or with that of the cells if sizes are gene-specific."""
        n_genes = len(entries.gene_ptr) - 1
        log_sizes = entries.log_sizes
        stratum_sizes = np.diff(self.stratum_ptr)
        zero_candidates: Ints
        if not with_zeros:  # as if each stratum had a single depth, with a weight of 0
            depth_rules = DepthRules(np.arange(self.n_strata + 1), np.zeros((3, self.n_strata)), self.stratum)
            zero_candidates = np.empty(0, np.int64)
            max_zero_rows = 0
        elif len(log_sizes) == 1 and np.array_equal(log_sizes[0], self.log_size):
            depth_rules = self._depth_rules
            zero_candidates = self._depth_order
            # If a stratum has a rule, any subset has a smaller one. Otherwise each cell may need a row.
            has_rule = np.diff(depth_rules.indptr) <= MAX_NODES
            max_zero_rows = np.where(has_rule, np.minimum(stratum_sizes, MAX_NODES), stratum_sizes).sum()
        else:
            depth_rules = DepthRules(0 * self.stratum_ptr, np.empty((3, 0)), np.empty(0, np.int64))
            n_cells = stratum_sizes.sum()
            zero_candidates = np.lexsort((-log_sizes[0], self.stratum)) if len(log_sizes) == 1 else np.arange(n_cells)
            max_zero_rows = n_cells
        max_rows = len(entries.cells) + n_genes * max_zero_rows
        summary = self._build_summary(entries, depth_rules, tolerance, max_rows, is_final=tolerance == FINAL_TOLERANCE)
        return Sketch(summary, find_extreme_cells(entries, zero_candidates, self.first_row + self.order))

    def _build_summary(
        self, entries: GeneEntries, depth_rules: DepthRules, tolerance: float, max_rows: int, *, is_final: bool
    ) -> Summary:
        indptr = np.empty((len(entries.gene_ptr) - 1) * self.n_strata + 1, np.int64)
        out = np.empty((3, max_rows))
        reduce_cells(entries, depth_rules, tolerance, is_final, indptr, out)
        return Summary(indptr, out[:, : indptr[-1]].copy(), self.n_strata)


def summarise_block(
    cells: SortedCells, tolerance: float, block: sparse.sparray, pool: Pool, *, with_zeros: bool = True
) -> Sketch:
    """Sketch all counts of `block`, or only its nonzeros if `with_zeros` is False."""
    columns = cells.extract_columns(block)

    def summarise_genes(genes: slice) -> Sketch:
        return cells.build_sketch(cells.get_entries(columns, genes), tolerance, with_zeros=with_zeros)

    tasks = partition_by_cost(np.diff(columns.indptr) + UNIT_COST * cells.n_strata, TASK_ENTRIES)
    return Sketch.concatenate(pool.map(summarise_genes, tasks))
