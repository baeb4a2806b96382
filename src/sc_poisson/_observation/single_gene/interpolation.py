"""Evaluating a quantity for every cell of a range of genes.

Among cells with the same count it is smooth in ln s, so if they are many it is interpolated from a table. Where a
table is not accurate enough, a finer one is built, and the remaining cells are evaluated exactly.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._core.jit import inline, kernel, noinline, nonallocating, scalar, to_nonliteral
from ..._core.numerics.elementary import exp
from ..._core.numerics.sorting import allocate_sorter, sort_into_runs
from ..._core.types import Bools, Floats, Ints
from ..._expression.single_gene.priors import DISPERSION, LOWER, UPPER
from ..quantities import HAS_EXPRESSION_UNITS, IS_POSTERIOR_QUANTITY, PROB_ABOVE, SD
from .marginal import evaluate_lanes
from .workspace import LANES_DTYPE, N_LANES, Lanes

# The distance between the nodes of a table, in ln s.
MAX_SPACING = 0.25
MIN_SPACING = 2.0**-9
MAX_NODES = 1024
MAX_NODES_PER_CELL = 0.7  # with more, exact evaluation is faster
MAX_NODE_INDEX = 2**30
STENCIL_RADIUS = 3  # nodes on each side of the nearest
STENCIL_SIZE = 2 * STENCIL_RADIUS + 1
INVERSE_VANDERMONDE = np.linalg.inv(np.vander(np.arange(-STENCIL_RADIUS, STENCIL_RADIUS + 1.0), increasing=True)).copy()
# The interpolation error is about this times the difference between the leading coefficients at adjacent nodes.
ERROR_FACTOR = 1.8


class Evaluator(NamedTuple):
    """The quantity to evaluate, and the buffers for evaluating it."""

    theta: float
    quantity: int
    argument: float
    tolerance: float
    lanes: Lanes  # an array of one record
    cell_of_lane: Ints
    node_values: Floats
    coefficients: Floats  # of the polynomial around each node
    is_inaccurate: Bools  # whether the error of that polynomial exceeds `tolerance`


@nonallocating
def _evaluate_pending(
    mixture: Floats, x: Floats, log_size: Floats, evaluator: Evaluator, is_pending: Bools, out: Floats
) -> None:
    """Evaluate the pending entries of `out` exactly."""
    noinline()
    lanes = evaluator.lanes[0]
    n = to_nonliteral(0)
    n_pending = 0
    for i in range(len(out)):
        n_pending += int(is_pending[i])
    for i in range(len(out) if n_pending else 0):
        lanes.x[n] = x[i]
        lanes.s[n] = log_size[i]
        evaluator.cell_of_lane[n] = i
        n += int(is_pending[i])
        if n == min(N_LANES, n_pending):
            for k in range(n):
                lanes.s[k] = exp(lanes.s[k])
            evaluate_lanes(lanes, n, mixture, evaluator.theta, evaluator.quantity, evaluator.argument)
            for k in range(n):
                out[evaluator.cell_of_lane[k]] = lanes.result[k]
            n_pending = n_pending - n
            n = to_nonliteral(0)
            if n_pending == 0:
                break


@inline
def _build_table(
    mixture: Floats, x: float, first_node: float, spacing: float, n_nodes: int, evaluator: Evaluator
) -> None:
    """Compute the polynomial around each node that has a complete stencil, and mark the inaccurate ones."""
    lanes = evaluator.lanes[0]
    coefficients = evaluator.coefficients
    last = n_nodes - STENCIL_SIZE
    for start in range(0, n_nodes, N_LANES):
        n = min(N_LANES, n_nodes - start)
        for k in range(n):
            lanes.x[k] = x
            lanes.s[k] = exp((first_node + start + k - STENCIL_RADIUS) * spacing)
        evaluate_lanes(lanes, n, mixture, evaluator.theta, evaluator.quantity, evaluator.argument)
        for k in range(n):
            evaluator.node_values[start + k] = lanes.result[k]
    for k in range(last + 1):
        for power in range(STENCIL_SIZE):
            total = 0.0
            for j in range(STENCIL_SIZE):
                total += INVERSE_VANDERMONDE[power, j] * evaluator.node_values[k + j]
            coefficients[k, power] = total
    for k in range(last + 1):
        evaluator.is_inaccurate[k] = False
        # One error estimate can be zero by chance, so those of the neighbouring nodes are checked too.
        for neighbour in range(max(min(k - 2, last - 3), 0), min(max(k + 2, 3), last)):
            difference = coefficients[neighbour + 1, STENCIL_SIZE - 1] - coefficients[neighbour, STENCIL_SIZE - 1]
            evaluator.is_inaccurate[k] |= not abs(difference) * ERROR_FACTOR < evaluator.tolerance


@nonallocating
def _interpolate_cells(
    mixture: Floats, x: float, log_size: Floats, evaluator: Evaluator, is_pending: Bools, out: Floats
) -> None:
    """Interpolate for cells with the count `x`, refining the table while that saves time. Mark the others pending."""
    noinline()
    for i in range(len(log_size)):
        is_pending[i] = True
    spacing = MAX_SPACING
    while evaluator.tolerance > 0.0 and spacing >= MIN_SPACING:
        n_eligible = 0
        min_index = MAX_NODE_INDEX
        max_index = -MAX_NODE_INDEX
        inverse_spacing = 1.0 / spacing
        for i in range(len(log_size)):
            # The minimum and maximum are taken over integers, for which the loop vectorises.
            is_eligible = is_pending[i] & (log_size[i] > -math.inf)
            index = int(np.rint(max(log_size[i] * inverse_spacing, -MAX_NODE_INDEX)))
            min_index = min(min_index, index if is_eligible else MAX_NODE_INDEX)
            max_index = max(max_index, index if is_eligible else -MAX_NODE_INDEX)
            n_eligible += int(is_eligible)
        first_node = min_index - 1.0
        n_nodes = max_index - min_index + STENCIL_SIZE + 2
        if not STENCIL_SIZE < n_nodes < min(n_eligible * MAX_NODES_PER_CELL, MAX_NODES):
            break
        _build_table(mixture, x, first_node, spacing, n_nodes, evaluator)
        for i in range(len(log_size)):
            if is_pending[i] and log_size[i] > -math.inf:
                nearest = np.rint(log_size[i] * inverse_spacing)
                node = np.uint64(int(nearest - first_node))
                u = log_size[i] * inverse_spacing - nearest
                c = evaluator.coefficients[node]
                u2 = u * u
                is_pending[i] = evaluator.is_inaccurate[node]
                out[i] = (c[0] + u * c[1]) + u2 * ((c[2] + u * c[3]) + u2 * ((c[4] + u * c[5]) + u2 * c[6]))
        spacing /= 2.0


@scalar
def _find_constant_value(mixture: Floats, quantity: int, argument: float) -> tuple[bool, float]:
    """Return whether `quantity` is the same for all cells under `mixture`, and its value if so."""
    if len(mixture) == 0:
        return True, math.nan
    atom = mixture[0, LOWER]
    is_atom = len(mixture) == 1 and mixture[0, UPPER] == atom and mixture[0, DISPERSION] == 0.0
    value = 0.0 if quantity == SD else 1.0 * (atom > argument) if quantity == PROB_ABOVE else atom
    return is_atom and IS_POSTERIOR_QUANTITY[quantity], value


@kernel
def evaluate_columns(
    gene_ptr: Ints,
    cells: Ints,
    counts: Ints,
    group_ptr: Ints,
    log_sizes: Floats,
    prior_ptr: Ints,
    components: Floats,
    theta: float,
    quantity: int,
    argument: float,
    tolerance: float,
    out: Floats,
) -> None:
    """Write genes x cells of `quantity` to `out`, from CSC counts whose cells are sorted by group.

    `log_sizes` has a row for each gene, or one for all. A gene without a prior gets NaN.
    """
    n_groups = len(group_ptr) - 1
    n_cells = out.shape[1]
    lanes = np.zeros(1, LANES_DTYPE)
    cell_of_lane = np.empty(N_LANES, np.int64)
    node_values = np.empty(MAX_NODES)
    coefficients = np.empty((MAX_NODES, STENCIL_SIZE + 1))
    is_inaccurate = np.empty(MAX_NODES, np.bool_)
    evaluator = Evaluator(
        theta, quantity, argument, tolerance, lanes, cell_of_lane, node_values, coefficients, is_inaccurate
    )
    zeros = np.zeros(n_cells)
    # The nonzeros of one unit, sorted by count.
    x = np.empty(n_cells)
    sorted_log_size = np.empty(n_cells)
    results = np.empty(n_cells)
    sorter = allocate_sorter(n_cells)
    is_pending = np.empty(n_cells, np.bool_)
    for gene in range(len(out)):
        log_size = log_sizes[min(gene, len(log_sizes) - 1)]
        row = out[gene]
        stop = to_nonliteral(gene_ptr[gene])
        for group in range(n_groups):
            unit = gene * n_groups + group
            cell_range = slice(group_ptr[group], group_ptr[group + 1])
            mixture = components[prior_ptr[unit] : prior_ptr[unit + 1]]
            values = row[cell_range]
            start = stop
            while stop < gene_ptr[gene + 1] and cells[stop] < cell_range.stop:
                stop += 1
            is_constant, constant = _find_constant_value(mixture, quantity, argument)
            n = stop - start
            nonzero_cells = cells[start:stop]
            if is_constant:
                for i in range(len(values)):
                    values[i] = constant
                continue
            if n < len(values):
                # All cells are treated as zeros, and the nonzeros are overwritten below.
                _interpolate_cells(mixture, np.float64(0.0), log_size[cell_range], evaluator, is_pending, values)
                for cell in nonzero_cells:
                    is_pending[cell - cell_range.start] = False
                _evaluate_pending(mixture, zeros, log_size[cell_range], evaluator, is_pending, values)
            for i in range(n):
                sorter.keys[i] = counts[start + i]
            n_runs = sort_into_runs(sorter, n)
            order = sorter.order
            for i in range(n):
                x[i] = sorter.keys[order[i]]
                sorted_log_size[i] = log_size[nonzero_cells[order[i]]]
            for k in range(n_runs):
                run = slice(sorter.run_ptr[k], sorter.run_ptr[k + 1])
                _interpolate_cells(
                    mixture, x[run.start], sorted_log_size[run], evaluator, is_pending[run], results[run]
                )
            _evaluate_pending(mixture, x, sorted_log_size, evaluator, is_pending, results[:n])
            for i in range(n):
                row[nonzero_cells[order[i]]] = results[i]
            for i in range(len(values) if HAS_EXPRESSION_UNITS[quantity] else 0):
                values[i] = exp(values[i])


@kernel
def scatter_columns(values: Floats, order: Ints, scale: float, first_gene: int, out: Floats) -> None:
    """Write `scale` times `values` (genes x sorted cells) to the rows `order` of `out`, from column `first_gene`."""
    for i in range(len(order)):
        row = out[order[i]][first_gene:]
        for gene in range(len(values)):
            row[gene] = scale * values[gene, i]
