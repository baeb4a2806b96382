"""Summaries and sketches, and the operations that merge them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..._core.arrays import build_indptr, take_ragged
from ..._core.threads import Pool, partition_by_cost
from ..._core.types import Floats, Ints
from .extremes import EXTREME_DTYPE, MAX_EXTREMES, write_extremes
from .reduce import COUNT, LOG_SIZE, WEIGHT, GeneEntries, reduce_rows

# The maximum error of one rule, in log likelihood. The errors of successive merges accumulate, so a summary that will
# be merged again has the smaller tolerance.
FINAL_TOLERANCE = 3e-3
PARTIAL_TOLERANCE = 2e-4
MIN_ROW_WEIGHT = 1e-6  # in cells
TASK_ENTRIES = 2**18


@dataclass(frozen=True)
class RaggedTable:
    """A table with a contiguous range of rows for each unit. Each gene has one unit per stratum of cells."""

    indptr: Ints
    rows: Floats  # 3 x rows
    n_strata: int

    @property
    def n_units(self) -> int:
        """The number of genes times the number of strata."""
        return len(self.indptr) - 1

    @property
    def rows_per_gene(self) -> Ints:
        """The number of rows of each gene."""
        return np.diff(self.indptr[:: self.n_strata])

    @cached_property
    def unit_of_row(self) -> Ints:
        """The unit to which each row belongs."""
        return np.repeat(np.arange(self.n_units), np.diff(self.indptr))

    def select_genes(self, genes: slice) -> Self:
        """Copy a range of genes."""
        indptr = self.indptr[genes.start * self.n_strata : genes.stop * self.n_strata + 1]
        return type(self)(indptr - indptr[0], self.rows[:, indptr[0] : indptr[-1]].copy(), self.n_strata)

    def take(self, units: Ints) -> Self:
        """Copy `units` into a table with one stratum, in which each is a separate gene."""
        sizes, row_indices = take_ragged(self.indptr, units)
        return type(self)(build_indptr(sizes), self.rows.take(row_indices, axis=1), 1)

    def compute_merged_indptr(self, first_strata: Ints) -> Ints:
        """Return the `indptr` after merging adjacent strata into ranges that start at `first_strata`."""
        first_units = np.arange(0, self.n_units, self.n_strata)[:, None] + first_strata
        return self.indptr[np.append(first_units.ravel(), self.n_units)]

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate tables of different genes."""
        if len(parts) == 1:
            return parts[0]
        indptr = build_indptr(np.concatenate([np.diff(part.indptr) for part in parts]))
        return cls(indptr, np.hstack([part.rows for part in parts]), parts[0].n_strata)


class Summary(RaggedTable):
    """Rows (x, ln s, w) that represent cells: Σ w f(x, s) is the sum of a smooth f over the cells.

    Each unit has at least one row, and its rows are sorted by x.
    """

    def sum_over_cells(self, values: Floats | float) -> Floats:
        """Sum a function over the cells of each unit, given its `values` at the rows."""
        return np.add.reduceat(self.rows[WEIGHT] * values, self.indptr[:-1])

    def merge_strata(self, first_strata: Ints, tolerance: float = FINAL_TOLERANCE) -> Summary:
        """Merge adjacent strata into ranges that start at `first_strata`."""
        indptr = self.compute_merged_indptr(first_strata)
        return summarise_ranges(indptr[:-1, None], indptr[1:, None], self.rows, len(first_strata), tolerance)

    def clip_top_counts(self, n_cells: int) -> Summary:
        """Clip the `n_cells` highest counts of each unit to the next highest."""
        x, _, weight = self.rows
        unit = self.unit_of_row
        cumulative_weight = np.cumsum(weight)
        weight_above = cumulative_weight[self.indptr[1:] - 1][unit] - cumulative_weight
        max_count = np.maximum.reduceat(np.where(weight_above + weight > n_cells + 0.5, x, 0), self.indptr[:-1])
        return replace(self, rows=np.vstack([np.minimum(x, max_count[unit]), self.rows[1:]]))

    def remove_cell(self, x: Floats, log_size: Floats) -> Summary:
        """Remove one cell from each unit: subtract a weight of 1 from the rows of count `x` nearest to `log_size`."""
        unit = self.unit_of_row
        weight = self.rows[WEIGHT].copy()
        matches = np.flatnonzero(self.rows[COUNT] == x[unit])
        distance = np.abs(self.rows[LOG_SIZE, matches] - log_size[unit[matches]])
        matches = matches[np.lexsort((distance, unit[matches]))]
        nearer_weight = np.cumsum(weight[matches]) - weight[matches]
        nearer_weight -= nearer_weight[np.searchsorted(unit[matches], unit[matches])]
        weight[matches] -= np.clip(1 - nearer_weight, 0, weight[matches])
        has_weight = weight > MIN_ROW_WEIGHT
        indptr = build_indptr(np.bincount(unit[has_weight], minlength=self.n_units))
        return Summary(indptr, np.vstack([self.rows[:2], weight]).compress(has_weight, axis=1), self.n_strata)


@dataclass(frozen=True)
class Sketch:
    """The mergeable result of a pass over counts: a summary, and the most extreme cells as rows (x, ln s, index)."""

    summary: Summary
    extremes: RaggedTable

    def select_genes(self, genes: slice) -> Sketch:
        """Copy a range of genes."""
        return Sketch(self.summary.select_genes(genes), self.extremes.select_genes(genes))

    def merge_strata(self, first_strata: Ints) -> Sketch:
        """Merge adjacent strata into ranges that start at `first_strata`."""
        extremes = RaggedTable(self.extremes.compute_merged_indptr(first_strata), self.extremes.rows, len(first_strata))
        return Sketch(self.summary.merge_strata(first_strata), extremes)

    def replace_genes(self, gene_indices: Ints, replacement: Sketch) -> Sketch:
        """Return a copy in which the genes at `gene_indices` are those of `replacement`."""
        combined = Sketch.concatenate([self, replacement])
        n_strata = self.summary.n_strata
        units = np.arange(self.summary.n_units).reshape(-1, n_strata)
        units[gene_indices] = self.summary.n_units + np.arange(replacement.summary.n_units).reshape(-1, n_strata)
        summary = combined.summary.take(units.ravel())
        extremes = combined.extremes.take(units.ravel())
        return Sketch(replace(summary, n_strata=n_strata), replace(extremes, n_strata=n_strata))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate sketches of different genes."""
        return cls(
            Summary.concatenate([part.summary for part in parts]),
            RaggedTable.concatenate([part.extremes for part in parts]),
        )


def find_extreme_cells(entries: GeneEntries, zero_candidates: Ints, cell_indices: Any) -> RaggedTable:
    """Return the cells that `write_extremes` selects as rows (x, ln s, index), with indices from `cell_indices`."""
    n_strata = len(entries.stratum_ptr) - 1
    log_sizes = entries.log_sizes
    n_units = (len(entries.gene_ptr) - 1) * n_strata
    capacity = min(n_units, entries.gene_ptr[-1] - entries.gene_ptr[0]) * MAX_EXTREMES
    indptr = np.empty(n_units + 1, np.int64)
    out = np.empty(capacity, EXTREME_DTYPE)
    write_extremes(entries, zero_candidates, indptr, out)
    x = out["count"][: indptr[-1]]
    cell = out["cell"][: indptr[-1]]
    gene = np.repeat(np.arange(len(log_sizes)), np.diff(indptr[::n_strata])) if len(log_sizes) > 1 else 0
    return RaggedTable(indptr, np.vstack([x, log_sizes[gene, cell], cell_indices[cell]]), n_strata)


def select_extremes(candidates: RaggedTable) -> RaggedTable:
    """Keep the most extreme rows (x, ln s, index) of each unit of `candidates`."""
    x, log_size, cell_indices = candidates.rows
    n = candidates.indptr[-1]
    # Each unit is treated as a gene in a single stratum, and each row as a cell.
    cells = np.arange(n, dtype=np.int32)
    entries = GeneEntries(candidates.indptr, cells, x.astype(np.int32), np.array([0, n]), log_size[None])
    return replace(find_extreme_cells(entries, np.empty(0, np.int64), cell_indices), n_strata=candidates.n_strata)


def summarise_ranges(starts: Ints, stops: Ints, rows: Floats, n_strata: int, tolerance: float) -> Summary:
    """Summarise ranges of `rows` (x, ln s, w), which need not be sorted. `starts` and `stops` are units x ranges."""
    indptr = np.empty(len(starts) + 1, np.int64)
    out = np.empty_like(rows)
    reduce_rows(np.ascontiguousarray(starts), np.ascontiguousarray(stops), rows, tolerance, indptr, out)
    return Summary(indptr, out[:, : indptr[-1]].copy(), n_strata)


def merge_sketches(sketches: Sequence[Sketch], tolerance: float, pool: Pool) -> Sketch:
    """Merge `sketches` of the same genes in different cells into the sketch of all those cells."""

    def merge_genes(genes: slice) -> Sketch:
        combined = Sketch.concatenate([sketch.select_genes(genes) for sketch in sketches])
        summary = combined.summary
        source_units = np.arange(summary.n_units).reshape(len(sketches), -1).T  # units x sketches
        starts = summary.indptr[source_units]
        stops = summary.indptr[source_units + 1]
        candidates = combined.extremes.take(source_units.ravel())
        return Sketch(
            summarise_ranges(starts, stops, summary.rows, summary.n_strata, tolerance),
            select_extremes(RaggedTable(candidates.indptr[:: len(sketches)].copy(), candidates.rows, summary.n_strata)),
        )

    costs = np.sum([sketch.summary.rows_per_gene for sketch in sketches], axis=0)
    return Sketch.concatenate(pool.map(merge_genes, partition_by_cost(costs, TASK_ENTRIES)))
