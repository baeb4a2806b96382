"""Each row's likelihood p(x | sλ), as a piecewise polynomial in λ.

The range of λ is divided into *panels*, each with one polynomial per row. A row's *support* is the range of λ in which
its likelihood is not negligible. The narrowest likelihood supported in a panel sets its width, and a range in no
support is one panel. So a component's location is not restricted to a grid, and its likelihood costs a few
multiplications per row.

Rows are scaled to a maximum of 1, sorted by support, and grouped into *bundles* of one SIMD vector. A panel stores only
the bundles that are supported in it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ...._core.jit import allocator, noinline, nonallocating, scalar
from ...._core.jit.simd import LANES, Vector, broadcast, load, store, sum_lanes
from ...._core.numerics.elementary import exp, log
from ...._core.numerics.sorting import Sorter, allocate_sorter, sort_into_runs
from ...._core.types import Floats, Ints
from ...._measurement.noise import (
    compute_count_sd,
    find_mean_bound,
    sum_log_factorials,
    sum_log_rising_factorials,
    unnormalized_log_pmf,
)
from ...._measurement.summary.reduce import COUNT, LOG_SIZE, WEIGHT

N_COEFFICIENTS = 8  # per polynomial, in a coordinate z from -1 to 1 across the panel
BUNDLE_SIZE = N_COEFFICIENTS * LANES  # coefficients per bundle
CHEBYSHEV_NODES = -np.cos(np.pi * np.arange(N_COEFFICIENTS) / (N_COEFFICIENTS - 1))
MIDPOINT_NODE = np.zeros(1)
INVERSE_VANDERMONDE = np.ascontiguousarray(np.linalg.inv(np.vander(CHEBYSHEV_NODES, increasing=True)))

# In standard deviations of a count, for 1,000 cells. The interpolation error is proportional to its eighth power.
PANEL_WIDTH = 3.1
# The rows' errors cancel if the counts vary as the measurement model predicts. Otherwise the panels are narrowed.
MAX_TABLE_ERROR = 0.004  # in log likelihood
MIN_PANEL_SCALE = 0.1  # relative to the default width
# A row's support ends where its likelihood is e^-7 / n of its maximum. No fit gives a row less than about 1 / n of it.
SUPPORT_LOG_DROP = 7.0
MIN_EXPONENT = -100.0  # avoids subnormal numbers in products
# A uniform that is narrower than this fraction of its panel's half-width is treated as an atom.
MIN_UNIFORM_WIDTH = 1e-6

# A row's size factor s, its support in λ, the λ = x / s of its maximum, and `unnormalized_log_pmf` at that maximum.
_SUPPORT_FIELDS = ("size_factor", "support_start", "support_end", "peak", "log_peak")
SUPPORT_DTYPE = np.dtype((np.record, [(name, float) for name in _SUPPORT_FIELDS]))

# A linear combination of a polynomial's coefficients.
type CoefficientWeights = tuple[float, float, float, float, float, float, float, float]


class TableRows(NamedTuple):
    """The inputs of the exact likelihood, in the table's row order."""

    x: Floats
    log_size: Floats
    size_factor: Floats
    log_peak: Floats


class LikelihoodTable(NamedTuple):
    """The tabulated likelihoods of one unit's rows."""

    edges: Floats  # of the panels
    bundle_ptr: Ints  # the index of each panel's first bundle
    first_rows: Ints  # the index of each bundle's first row
    coefficients: Floats  # bundles x N_COEFFICIENTS x LANES
    integrals: Floats  # edges x rows, from 0 to each edge
    weight: Floats  # 0 for the copies of the last row that pad its bundle
    peak: Floats  # x / s
    rows: TableRows
    node_buffer: Floats  # for λ and ln λ at the nodes of one panel
    n_cells: float
    loglik_offset: float  # the log likelihood minus Σ w ln f
    theta: float
    cutoff: float  # if positive, an edge at which a caller may make the likelihood discontinuous


@allocator
def build_table(
    indptr: Ints, summary_rows: Floats, unit: int, theta: float, cutoff: float, panel_scale: float
) -> LikelihoodTable:
    """Tabulate one `unit` of a summary, in panels of `panel_scale` times the default width."""
    unit_rows = slice(indptr[unit], indptr[unit + 1])
    n_rows = indptr[unit + 1] - indptr[unit]
    x = summary_rows[COUNT][unit_rows]
    log_size = summary_rows[LOG_SIZE][unit_rows]
    weight = summary_rows[WEIGHT][unit_rows]
    supports = np.empty(n_rows, SUPPORT_DTYPE)
    n_cells, max_location, loglik_offset = _compute_supports(x, log_size, weight, theta, supports)
    max_location = max(max_location, 1.01 * cutoff)

    panel_width = panel_scale * PANEL_WIDTH * min(1.0, (1000.0 / n_cells) ** (1 / 24))
    edges = np.empty(64)
    n_panels = _fill_edges(supports, max_location, cutoff, theta, panel_width, edges)
    if n_panels >= len(edges):
        edges = np.empty(n_panels + 1)
        _fill_edges(supports, max_location, cutoff, theta, panel_width, edges)
    edges = edges[: n_panels + 1]

    n_padded = n_rows + -n_rows % LANES
    sorter = allocate_sorter(n_rows)
    bundle_ptr = np.empty(n_panels + 1, np.int64)
    panel_ranges = np.empty((n_padded // LANES, 2), np.int64)
    n_bundles = _sort_into_bundles(supports, edges, sorter, panel_ranges)
    first_rows = np.empty(n_bundles, np.uint32)
    _list_bundles(panel_ranges, bundle_ptr, first_rows)

    coefficients = np.empty(n_bundles * BUNDLE_SIZE)
    integrals = np.empty((n_panels + 1, n_padded))
    row_arrays = np.empty((6, n_padded))
    rows = TableRows(row_arrays[0], row_arrays[1], row_arrays[2], row_arrays[3])
    sorted_weight = row_arrays[4]
    peak = row_arrays[5]
    for r in range(n_padded):
        source_row = sorter.order[min(r, n_rows - 1)]
        rows.x[r] = x[source_row]
        rows.log_size[r] = log_size[source_row]
        sorted_weight[r] = weight[source_row] if r < n_rows else 0.0
        rows.size_factor[r] = supports[source_row].size_factor
        rows.log_peak[r] = supports[source_row].log_peak
        peak[r] = supports[source_row].peak
    table = LikelihoodTable(
        edges,
        bundle_ptr,
        first_rows,
        coefficients,
        integrals,
        sorted_weight,
        peak,
        rows,
        np.empty((2, N_COEFFICIENTS)),
        n_cells,
        loglik_offset,
        theta,
        cutoff,
    )
    _fill_polynomials(table)
    return table


@nonallocating
def _compute_supports(
    x: Floats, log_size: Floats, weight: Floats, theta: float, supports: Any
) -> tuple[float, float, float]:
    """Fill `supports`. Return the number of cells, the largest λ to tabulate, and the table's `loglik_offset`."""
    n_cells = max_location = 0.0
    for r in range(len(x)):
        n_cells += weight[r]
        supports[r].size_factor = exp(log_size[r])
    log_drop = SUPPORT_LOG_DROP + math.log(n_cells)
    loglik_offset = -sum_log_factorials(x, weight) + (
        sum_log_rising_factorials(x, weight, theta)[0] if theta > 0.0 else 0.0
    )
    # These are on the scale of the mean count sλ, so they depend only on x.
    start_mean = end_mean = max_useful_mean = log_peak = 0.0
    for r in range(len(x)):
        if r == 0 or x[r] != x[r - 1]:
            start_mean = find_mean_bound(x[r], theta, log_drop, -1.0)
            end_mean = find_mean_bound(x[r], theta, log_drop, 1.0)
            # Extending a uniform gains nothing once each row's likelihood is below its average over that uniform.
            max_useful_mean = find_mean_bound(x[r], theta, 1.0 + 0.5 * log(x[r]), 1.0) if x[r] > 0.0 else 0.0
            log_peak = unnormalized_log_pmf(x[r], log(x[r]), x[r], theta)
        row = supports[r]
        inverse_size = 1.0 / row.size_factor
        row.support_start = start_mean * inverse_size
        row.support_end = end_mean * inverse_size
        row.peak = x[r] * inverse_size
        row.log_peak = log_peak
        max_location = max(max_location, max_useful_mean * inverse_size)
        loglik_offset += weight[r] * log_peak
    return n_cells, max_location, loglik_offset


@scalar
def _compute_edge_step(size_factor: float, location: float, theta: float, panel_width: float) -> float:
    """Return the step in λ from `location` that spans `panel_width` standard deviations of a cell's count."""
    return (
        panel_width * compute_count_sd(size_factor * location, theta) + panel_width * panel_width / 4.0
    ) / size_factor


@nonallocating
def _fill_edges(
    supports: Any, max_location: float, cutoff: float, theta: float, panel_width: float, edges: Floats
) -> int:
    """Write as many edges as fit in `edges`, and return the total number of panels."""
    noinline()
    edge = 0.0
    edges[0] = edge
    n_panels = 0
    while edge < max_location:
        # The largest size factor gives the narrowest likelihood.
        max_size = 0.0
        for row in supports:
            is_supported = (row.support_start <= edge) & (edge < row.support_end)
            max_size = max(max_size, row.size_factor if is_supported else 0.0)
        step = _compute_edge_step(max_size, edge, theta, panel_width) if max_size > 0.0 else max_location - edge
        for row in supports:
            if row.size_factor > max_size and edge < row.support_start < edge + step:
                row_step = _compute_edge_step(row.size_factor, edge, theta, panel_width)
                step = min(step, max(row.support_start - edge, row_step))
        edge = cutoff if edge < cutoff < edge + step * 1.001 else edge + step
        n_panels += 1
        if n_panels < len(edges):
            edges[n_panels] = edge
    return n_panels


@nonallocating
def _sort_into_bundles(supports: Any, edges: Floats, sorter: Sorter, panel_ranges: Ints) -> int:
    """Sort the rows by support, and write each bundle's first and last panel to `panel_ranges`.

    Returns the number of bundles, summed over the panels.
    """
    n_rows = len(supports)
    n_edges = len(edges)
    n_bundles = 0
    for r in range(n_rows):
        row = supports[r]
        sorter.keys[r] = _find_panel(edges, row.support_start) * n_edges + _find_panel(edges, row.support_end)
    sort_into_runs(sorter, n_rows)
    for k in range(len(panel_ranges)):
        first_panel = sorter.keys[sorter.order[k * LANES]] // n_edges
        last_panel = 0
        for r in range(k * LANES, min(n_rows, (k + 1) * LANES)):
            last_panel = max(last_panel, sorter.keys[sorter.order[r]] % n_edges)
        panel_ranges[k, 0] = first_panel
        panel_ranges[k, 1] = last_panel
        n_bundles = n_bundles + last_panel - first_panel + 1
    return n_bundles


@nonallocating
def _list_bundles(panel_ranges: Ints, bundle_ptr: Ints, first_rows: Ints) -> None:
    """Fill `bundle_ptr` and `first_rows` with the bundles of each panel."""
    n_bundles = 0
    for panel in range(len(bundle_ptr)):
        bundle_ptr[panel] = n_bundles
        for k in range(len(panel_ranges)):
            if panel_ranges[k, 0] <= panel <= panel_ranges[k, 1]:
                first_rows[n_bundles] = k * LANES
                n_bundles = n_bundles + 1


@nonallocating
def _evaluate_log_likelihoods(table: LikelihoodTable, panel: int, nodes: Floats, out: Floats) -> None:
    """Write the exact log likelihoods at the z coordinates `nodes` of a `panel`, as bundles x nodes x lanes."""
    noinline()
    x, log_size, size_factor, log_peak = table.rows
    location = table.node_buffer[0]
    log_location = table.node_buffer[1]
    n_nodes = len(nodes)
    panel_start = table.edges[panel]
    half_width = (table.edges[panel + 1] - table.edges[panel]) / 2.0
    for j in range(n_nodes):
        location[j] = panel_start + half_width * (1.0 + nodes[j])
        log_location[j] = log(location[j])
    for k, first_row in enumerate(table.first_rows[table.bundle_ptr[panel] : table.bundle_ptr[panel + 1]]):
        if table.theta == 0.0:
            counts = load(x, first_row)
            sizes = load(size_factor, first_row)
            constant = counts * load(log_size, first_row) - load(log_peak, first_row)
            for j in range(n_nodes):
                store(out, (k * n_nodes + j) * LANES, constant + counts * log_location[j] - sizes * location[j])
            continue
        for j in range(n_nodes):
            for r in range(first_row, first_row + LANES):
                value = unnormalized_log_pmf(
                    x[r], log_size[r] + log_location[j], size_factor[r] * location[j], table.theta
                )
                out[(k * n_nodes + j) * LANES + r - first_row] = value - log_peak[r]


@nonallocating
def _exponentiate_in_place(values: Floats) -> None:
    noinline()
    for k in range(len(values)):
        values[k] = exp(max(values[k], MIN_EXPONENT))


@nonallocating
def refine_panel_scale(
    table: LikelihoodTable,
    panel_scale: float,
    location: Floats,
    mass: Floats,
    gradient_weight: Floats,
    row_buffer: Floats,
) -> float:
    """Return `panel_scale` if `table` is accurate for this `mass` near `location`, and otherwise a smaller scale.

    The interpolation error is largest at a panel's midpoint. `gradient_weight` is each row's w / f.
    """
    noinline()
    squared_error = 0.0
    for panel in range(len(table.edges) - 1):
        low = table.edges[panel]
        high = table.edges[panel + 1]
        panel_mass = 0.0
        for j in range(len(mass)):
            panel_mass += mass[j] if low <= location[j] <= high else 0.0
        if panel_mass > 0.0:
            start = table.bundle_ptr[panel]
            stop = table.bundle_ptr[panel + 1]
            error = broadcast(0.0)
            _evaluate_log_likelihoods(table, panel, MIDPOINT_NODE, row_buffer)
            _exponentiate_in_place(row_buffer[: (stop - start) * LANES])
            for bundle in range(start, stop):
                residual = load(table.coefficients, bundle * BUNDLE_SIZE) - load(row_buffer, (bundle - start) * LANES)
                error = error + load(gradient_weight, table.first_rows[bundle]) * residual
            squared_error += (panel_mass * sum_lanes(error)) ** 2
    error_ratio = math.sqrt(squared_error) / MAX_TABLE_ERROR
    if error_ratio > 1.0:
        return max(panel_scale * (2.0 * error_ratio) ** (-1 / N_COEFFICIENTS), MIN_PANEL_SCALE)
    return panel_scale


@nonallocating
def _fill_polynomials(table: LikelihoodTable) -> None:
    """Fill `table.coefficients` by interpolation at the Chebyshev nodes, and `table.integrals`."""
    noinline()
    edges = table.edges
    bundle_ptr = table.bundle_ptr
    integrals = table.integrals
    for r in range(0, integrals.shape[1], LANES):
        store(integrals, r, broadcast(0.0))
    for panel in range(len(edges) - 1):
        half_width = (edges[panel + 1] - edges[panel]) / 2.0
        # The values at the nodes are converted to coefficients in place.
        panel_values = table.coefficients[bundle_ptr[panel] * BUNDLE_SIZE : bundle_ptr[panel + 1] * BUNDLE_SIZE]
        _evaluate_log_likelihoods(table, panel, CHEBYSHEV_NODES, panel_values)
        _exponentiate_in_place(panel_values)
        for bundle in range(bundle_ptr[panel], bundle_ptr[panel + 1]):
            node_values = load_bundle(table, bundle)
            for j in range(N_COEFFICIENTS):
                v = INVERSE_VANDERMONDE[j]
                weights = v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]
                store(table.coefficients, bundle * BUNDLE_SIZE + j * LANES, _combine_vectors(weights, node_values))
        for r in range(0, integrals.shape[1], LANES):
            store(integrals[panel + 1], r, load(integrals[panel], r))
        _accumulate_panel(table, panel, _compute_integral_weights(1.0, half_width), integrals[panel + 1])


@scalar
def _find_panel(edges: Floats, location: float) -> int:
    """Return the index of the panel that contains `location`. An edge belongs to the panel below it."""
    low = 0
    high = len(edges) - 2
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if location > edges[middle + 1] else (low, middle)
    return low


@scalar
def locate_in_panel(edges: Floats, location: float) -> tuple[int, float, float]:
    """Return the panel of `location`, its coordinate z in that panel, and the panel's half-width."""
    panel = _find_panel(edges, location)
    half_width = (edges[panel + 1] - edges[panel]) / 2.0
    return panel, (location - edges[panel]) / half_width - 1.0, half_width


@scalar
def to_panel_position(edges: Floats, location: float) -> float:
    """Convert λ to a fractional panel index, a scale on which the counts have about constant resolution."""
    panel, z, _ = locate_in_panel(edges, location)
    return panel + (z + 1.0) / 2.0


@scalar
def from_panel_position(edges: Floats, position: float) -> float:
    """Invert `to_panel_position`."""
    panel = min(int(position), len(edges) - 2)
    return edges[panel] + (position - panel) * (edges[panel + 1] - edges[panel])


@scalar
def _compute_value_weights(z: float) -> CoefficientWeights:
    """Return the weights of a polynomial's coefficients that give its value at `z`."""
    z2 = z * z
    z4 = z2 * z2
    return 1.0, z, z2, z2 * z, z4, z4 * z, z4 * z2, z4 * z2 * z


@scalar
def _compute_integral_weights(z: float, scale: float) -> CoefficientWeights:
    """Return the weights of a polynomial's coefficients that give `scale` times its integral from -1 to `z`."""
    _, _, z2, z3, z4, z5, z6, z7 = _compute_value_weights(z)
    return (
        (z + 1.0) * scale,
        (z2 - 1.0) * scale * (1 / 2),
        (z3 + 1.0) * scale * (1 / 3),
        (z4 - 1.0) * scale * (1 / 4),
        (z5 + 1.0) * scale * (1 / 5),
        (z6 - 1.0) * scale * (1 / 6),
        (z7 + 1.0) * scale * (1 / 7),
        (z4 * z4 - 1.0) * scale * (1 / 8),
    )


@scalar
def load_bundle(table: LikelihoodTable, bundle: int) -> tuple[Vector, ...]:
    """Return one vector for each coefficient of a `bundle`."""
    coefficients = table.coefficients
    start = bundle * BUNDLE_SIZE
    return (
        load(coefficients, start),
        load(coefficients, start + LANES),
        load(coefficients, start + 2 * LANES),
        load(coefficients, start + 3 * LANES),
        load(coefficients, start + 4 * LANES),
        load(coefficients, start + 5 * LANES),
        load(coefficients, start + 6 * LANES),
        load(coefficients, start + 7 * LANES),
    )


@scalar
def _combine_vectors(w: CoefficientWeights, c: tuple[Vector, ...]) -> Vector:
    """Return Σ w[j] · c[j]."""
    low_terms = w[0] * c[0] + w[1] * c[1] + w[2] * c[2] + w[3] * c[3]
    high_terms = w[4] * c[4] + w[5] * c[5] + w[6] * c[6] + w[7] * c[7]
    return low_terms + high_terms


@scalar
def _accumulate_panel(table: LikelihoodTable, panel: int, weights: CoefficientWeights, out: Floats) -> None:
    """For each row that is supported in `panel`, add the combination `weights` of its coefficients to `out`."""
    for bundle in range(table.bundle_ptr[panel], table.bundle_ptr[panel + 1]):
        first_row = table.first_rows[bundle]
        store(out, first_row, load(out, first_row) + _combine_vectors(weights, load_bundle(table, bundle)))


@nonallocating
def integrate_rows(table: LikelihoodTable, location: float, baseline: Floats, factor: float, out: Floats) -> None:
    """Write `factor` · (each row's integral from 0 to `location` - `baseline`) to `out`.

    With a `factor` of 0, write each row's likelihood at `location` instead.
    """
    noinline()
    panel, z, half_width = locate_in_panel(table.edges, location)
    for r in range(0, len(out), LANES):
        store(out, r, (load(table.integrals[panel], r) - load(baseline, r)) * factor)
    weights = _compute_integral_weights(z, half_width * factor) if factor != 0.0 else _compute_value_weights(z)
    _accumulate_panel(table, panel, weights, out)
