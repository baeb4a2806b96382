"""The kernels that reduce cells, or the rows of other summaries, to the rows of a summary."""

import math
from typing import NamedTuple

import numpy as np

from ..._core.jit import inline, kernel, nonallocating, to_nonliteral
from ..._core.numerics.sorting import allocate_sorter, sort_into_runs
from ..._core.types import Floats, Ints
from .gauss import MAX_NODES, WeightedPoints, allocate_points, compute_gauss_rule, compute_strip_half_width

# The rows of a summary are one 3 x n array of x, ln s and w.
COUNT, LOG_SIZE, WEIGHT = range(3)

# In finite precision, the Lanczos recurrence can produce nodes with no weight.
MIN_NODE_WEIGHT = 1e-12
# The cells of a higher count are partitioned into spans of ln s, since one rule cannot cover a longer range.
MAX_SINGLE_SPAN_COUNT = 50
MAX_SPAN_LENGTH = 32.0  # in half-widths of the strip
# Under any good fit, the zeros together lower the log likelihood by about the number of molecules. So with more than
# this many zeros per molecule, each contributes less, and their rule can have a larger tolerance.
ZEROS_PER_MOLECULE = 1.5


class GeneEntries(NamedTuple):
    """The nonzero counts of a range of genes, as CSC arrays, in cells that are sorted by stratum."""

    gene_ptr: Ints
    cells: Ints
    counts: Ints
    stratum_ptr: Ints
    log_sizes: Floats  # genes x cells, or one row for all genes


class DepthRules(NamedTuple):
    """The rule of all cells of each stratum, from which the rule of a gene's zeros is derived. It may have no rows."""

    indptr: Ints
    rows: Floats
    row_of_cell: Ints  # -1 unless the rule has one row per distinct depth of the stratum


@inline
def _append_rule(
    points: WeightedPoints, n: int, x: float, tolerance: float, max_nodes: int, out: Floats, end: int
) -> int:
    """Append the rule of the first `n` points to `out` at `end`. Return the new end, unchanged if there is no rule."""
    n_nodes = (
        compute_gauss_rule(points, n, x, tolerance, max_nodes, out[LOG_SIZE, end:], out[WEIGHT, end:])
        if max_nodes > 0
        else 0
    )
    for i in range(end, end + n_nodes):
        if out[WEIGHT, i] > MIN_NODE_WEIGHT:
            out[COUNT, end] = x
            out[LOG_SIZE, end] = out[LOG_SIZE, i]
            out[WEIGHT, end] = out[WEIGHT, i]
            end += 1
    return end


@inline
def _partition_first_span(points: WeightedPoints, n: int, length: float) -> int:
    """Move the points within `length` of the minimum position to the front, and return their number."""
    position = points.position
    weight = points.weight
    min_position = math.inf
    n_in_span = 0
    for i in range(n):
        min_position = min(min_position, position[i])
    for i in range(n):
        if position[i] <= min_position + length:
            position[i], position[n_in_span] = position[n_in_span], position[i]
            weight[i], weight[n_in_span] = weight[n_in_span], weight[i]
            n_in_span += 1
    return n_in_span


@nonallocating
def _append_count_rows(points: WeightedPoints, n: int, x: float, tolerance: float, out: Floats, end: int) -> int:
    """Append the rows of the count `x`: for each span, its rule, or its points if no rule has fewer nodes."""
    while n > 0:
        n_in_span = (
            _partition_first_span(points, n, MAX_SPAN_LENGTH * compute_strip_half_width(x))
            if x > MAX_SINGLE_SPAN_COUNT
            else n
        )
        start = end
        end = _append_rule(points, n_in_span, x, tolerance, n_in_span - 1, out, end)
        if end == start:
            for i in range(n_in_span):
                out[COUNT, end] = x
                out[LOG_SIZE, end] = points.position[i]
                out[WEIGHT, end] = points.weight[i]
                end += 1
        n -= n_in_span
        for i in range(n):
            points.position[i] = points.position[n_in_span + i]
            points.weight[i] = points.weight[n_in_span + i]
    return end


@kernel
def reduce_rows(starts: Ints, stops: Ints, rows: Floats, tolerance: float, indptr: Ints, out: Floats) -> None:
    """For each unit, reduce the union of the ranges `starts[unit]` to `stops[unit]` of `rows` (x, ln s, w)."""
    capacity = 1
    for unit in range(len(starts)):
        n = 0
        for part in range(starts.shape[1]):
            n += stops[unit, part] - starts[unit, part]
        capacity = max(capacity, n)
    points = allocate_points(capacity)
    sorter = allocate_sorter(capacity)
    row_indices = np.empty(capacity, np.int64)
    end = to_nonliteral(0)
    indptr[0] = end
    for unit in range(len(starts)):
        n = to_nonliteral(0)
        for part in range(starts.shape[1]):
            for r in range(starts[unit, part], stops[unit, part]):
                sorter.keys[n] = int(rows[COUNT, r])
                row_indices[n] = r
                n += 1
        for k in range(sort_into_runs(sorter, n)):
            run = sorter.order[sorter.run_ptr[k] : sorter.run_ptr[k + 1]]
            for i in range(len(run)):
                points.position[i] = rows[LOG_SIZE, row_indices[run[i]]]
                points.weight[i] = rows[WEIGHT, row_indices[run[i]]]
            end = _append_count_rows(points, len(run), float(sorter.keys[run[0]]), tolerance, out, end)
        indptr[unit + 1] = end


@kernel
def reduce_cells(
    entries: GeneEntries, depth_rules: DepthRules, tolerance: float, is_final: bool, indptr: Ints, out: Floats
) -> None:
    """Write the summary of `entries` to `indptr` and `out`. If `is_final`, it is fitted directly and never merged."""
    gene_ptr, cells, counts, stratum_ptr, log_sizes = entries
    n_strata = len(stratum_ptr) - 1
    n_cells = log_sizes.shape[1]
    points = allocate_points(n_cells + 2 * MAX_NODES)
    sorter = allocate_sorter(n_cells)
    # The first unit without counts in each stratum. Later ones copy its rows.
    empty_unit = np.empty(n_strata, np.int64)
    for stratum in range(n_strata):
        empty_unit[stratum] = -1
    end = to_nonliteral(0)
    indptr[0] = end
    for gene in range(len(gene_ptr) - 1):
        stop = to_nonliteral(gene_ptr[gene])
        log_size = log_sizes[min(gene, len(log_sizes) - 1)]
        for stratum in range(n_strata):
            start = stop
            cell_range = slice(stratum_ptr[stratum], stratum_ptr[stratum + 1])
            unit = gene * n_strata + stratum
            while stop < gene_ptr[gene + 1] and cells[stop] < cell_range.stop:
                stop += 1
            nonzero_cells = cells[start:stop]
            n = stop - start
            if n == 0 and empty_unit[stratum] >= 0:
                for r in range(indptr[empty_unit[stratum]], indptr[empty_unit[stratum] + 1]):
                    out[COUNT, end] = 0.0
                    out[LOG_SIZE, end] = out[LOG_SIZE, r]
                    out[WEIGHT, end] = out[WEIGHT, r]
                    end += 1
                indptr[unit + 1] = end
                continue
            empty_unit[stratum] = unit if n == 0 and len(log_sizes) == 1 else empty_unit[stratum]
            n_molecules = 1.0
            for i in range(n):
                sorter.keys[i] = counts[start + i]
                n_molecules = n_molecules + counts[start + i]
            stratum_size = cell_range.stop - cell_range.start
            tolerance_factor = max(stratum_size / (ZEROS_PER_MOLECULE * n_molecules), 1.0) if is_final else 1.0
            end = _append_zero_rows(
                points,
                nonzero_cells,
                cell_range,
                log_size,
                depth_rules,
                stratum,
                tolerance_factor * tolerance,
                out,
                end,
            )
            for k in range(sort_into_runs(sorter, n)):
                run = sorter.order[sorter.run_ptr[k] : sorter.run_ptr[k + 1]]
                for i in range(len(run)):
                    points.position[i] = log_size[nonzero_cells[run[i]]]
                    points.weight[i] = 1.0
                end = _append_count_rows(points, len(run), float(sorter.keys[run[0]]), tolerance, out, end)
            indptr[unit + 1] = end


@inline
def _append_zero_rows(
    points: WeightedPoints,
    nonzero_cells: Ints,
    cell_range: slice,
    log_size: Floats,
    depth_rules: DepthRules,
    stratum: int,
    tolerance: float,
    out: Floats,
    start: int,
) -> int:
    """Append the rows of the cells of `cell_range` that are not in `nonzero_cells`, and return the new end."""
    position = points.position
    weight = points.weight
    first_row = depth_rules.indptr[stratum]
    zero = np.float64(0.0)
    n_nonzeros = len(nonzero_cells)
    n_depths = depth_rules.indptr[stratum + 1] - first_row
    n = to_nonliteral(0)
    for i in range(n_depths):
        position[i] = depth_rules.rows[LOG_SIZE, first_row + i]
        weight[i] = depth_rules.rows[WEIGHT, first_row + i]
    if n_depths and (cell_range.start == cell_range.stop or depth_rules.row_of_cell[cell_range.start] >= 0):
        # There is one row per distinct depth, so each nonzero is subtracted from its row.
        for cell in nonzero_cells:
            weight[depth_rules.row_of_cell[cell] - first_row] -= 1.0
        for i in range(n_depths):
            position[n] = position[i]
            weight[n] = weight[i]
            n += int(weight[n] > 0.5)
    else:
        if n_depths and 2 * n_nonzeros + n_depths < cell_range.stop - cell_range.start:
            # The nonzeros are few, so they are subtracted from the rule of all cells, as points of weight -1.
            for i in range(n_nonzeros):
                position[n_depths + i] = log_size[nonzero_cells[i]]
                weight[n_depths + i] = -1.0
            end = _append_rule(points, n_depths + n_nonzeros, zero, tolerance, n_depths - 1, out, start)
            if end > start:
                return end
        # Otherwise each zero is a point.
        i = 0
        for cell in range(cell_range.start, cell_range.stop):
            is_nonzero = i < n_nonzeros and nonzero_cells[i] == cell
            position[n] = log_size[cell]
            weight[n] = 1.0
            i += int(is_nonzero)
            n += 1 - int(is_nonzero)
    return _append_count_rows(points, n, zero, tolerance, out, start)
