"""The gradient function of a mixture, whose maxima are the locations of new components.

With f the marginal likelihood of each row, adding mass at λ increases the log likelihood at the *rate* D(λ) - n, where
D(λ) = Σ w p(x | sλ) / f. The rate of a uniform is the average of D - n over its support. So one piecewise polynomial,
the *excess* D - n, determines the rate of every component.

Given a window [m1, m2] for the mode, one location identifies each feasible component: λ < m1 is U(λ, m1), λ > m2 is
U(m2, λ), and any other λ is an atom.
"""

import math

import numpy as np

from ...._core.jit import noinline, nonallocating, scalar
from ...._core.jit.simd import LANES, Vector, broadcast, compare_lanes, load, store, sum_each_vector
from ...._core.numerics.elementary import count_trailing_zeros
from ...._core.types import Floats
from .table import MIN_UNIFORM_WIDTH, N_COEFFICIENTS, LikelihoodTable, load_bundle, locate_in_panel

INTEGRAL = N_COEFFICIENTS  # the column of `excess` that has its integral from 0 to each panel's midpoint
# Per panel. Near the optimum the rate is almost constant, and has closely spaced maxima.
N_SAMPLES = 32
SAMPLE_Z = np.append(np.linspace(-1.0, 1.0, N_SAMPLES), np.ones(LANES))
MAX_REFINEMENTS = 8
RATE_TOLERANCE = 1e-4
MAX_INVERSE_LENGTH = 1e4  # in z; the derivatives of a shorter uniform's rate would be lost to rounding
CUTOFF_OFFSET = 1e-9  # in z; keeps a peak above the cutoff, since an edge belongs to the panel below it

# One panel's coefficients of the excess, followed by the INTEGRAL column.
type Polynomial = tuple[float, ...]
# m1, m2, and the integral of the excess from 0 to each of them.
type WindowIntegrals = tuple[float, float, float, float]


@nonallocating
def tabulate_excess(table: LikelihoodTable, gradient_weight: Floats, excess: Floats) -> None:
    """Fill `excess` with each panel's polynomial of D - n, where `gradient_weight` is w / f."""
    integral = 0.0
    for panel in range(len(excess)):
        d0 = d1 = d2 = d3 = d4 = d5 = d6 = d7 = broadcast(0.0)
        for bundle in range(table.bundle_ptr[panel], table.bundle_ptr[panel + 1]):
            weights = load(gradient_weight, table.first_rows[bundle])
            c0, c1, c2, c3, c4, c5, c6, c7 = load_bundle(table, bundle)
            d0 = d0 + weights * c0
            d1 = d1 + weights * c1
            d2 = d2 + weights * c2
            d3 = d3 + weights * c3
            d4 = d4 + weights * c4
            d5 = d5 + weights * c5
            d6 = d6 + weights * c6
            d7 = d7 + weights * c7
        d = excess[panel]
        half_width = (table.edges[panel + 1] - table.edges[panel]) / 2.0
        store(d, 0, sum_each_vector(d0, d1, d2, d3))
        store(d, LANES, sum_each_vector(d4, d5, d6, d7))
        d[0] -= table.n_cells
        even_terms = d[0] + d[2] * (1 / 3) + d[4] * (1 / 5) + d[6] * (1 / 7)
        odd_terms = d[1] / 2 + d[3] / 4 + d[5] / 6 + d[7] / 8
        d[INTEGRAL] = integral + half_width * (even_terms - odd_terms)
        integral += 2.0 * half_width * even_terms


@scalar
def _get_polynomial(excess: Floats, panel: int) -> Polynomial:
    d = excess[panel]
    return d[0], d[1], d[2], d[3], d[4], d[5], d[6], d[7], d[INTEGRAL]


@scalar
def _evaluate_excess(d: Polynomial, z: Vector) -> Vector:
    y = z * z
    return d[0] + y * (d[2] + y * (d[4] + y * d[6])) + z * (d[1] + y * (d[3] + y * (d[5] + y * d[7])))


@scalar
def _integrate_excess(d: Polynomial, z: Vector, half_width: float) -> Vector:
    """Return the integral of the excess from λ = 0 to the point `z` of a panel."""
    y = z * z
    even_terms = d[1] * (1 / 2) + y * (d[3] * (1 / 4) + y * (d[5] * (1 / 6) + y * (d[7] * (1 / 8))))
    odd_terms = d[0] + y * (d[2] * (1 / 3) + y * (d[4] * (1 / 5) + y * (d[6] * (1 / 7))))
    return d[INTEGRAL] + half_width * z * (odd_terms + z * even_terms)


@scalar
def _evaluate_rate(
    d: Polynomial, z: float, panel_start: float, half_width: float, window: WindowIntegrals
) -> tuple[float, float, float]:
    """Return the rate of the component at `z`, the excess there, and 1 / its signed length in z (0 for an atom)."""
    m1, m2, integral1, integral2 = window
    location = panel_start + half_width * (z + 1.0)
    excess = _evaluate_excess(d, z)
    length = min(location - m1, 0.0) + max(location - m2, 0.0)
    is_uniform = abs(length) > MIN_UNIFORM_WIDTH * half_width
    inverse_length = 1.0 / length if is_uniform else 0.0
    average = (_integrate_excess(d, z, half_width) - (integral1 if location < m1 else integral2)) * inverse_length
    return average if is_uniform else excess, excess, inverse_length * half_width


@scalar
def _sample_rates(d: Polynomial, panel_start: float, half_width: float, window: WindowIntegrals, rates: Floats) -> None:
    """Fill `rates` at a panel's `SAMPLE_Z`: for the uniforms below `window`, the atoms in it, and those above it."""
    m1, m2, integral1, integral2 = window
    sample_density = (N_SAMPLES - 1) / (2.0 * half_width)
    margin = MIN_UNIFORM_WIDTH * N_SAMPLES
    atoms_start = int(min(max((m1 - panel_start) * sample_density + 1.0 - margin, 0.0), N_SAMPLES))
    atoms_stop = int(min(max((m2 - panel_start) * sample_density + 1.0 + margin, 0.0), N_SAMPLES))
    # Each loop stores complete vectors, and the next loop overwrites the lanes beyond its range.
    for k in range(0, atoms_start, LANES):
        z = load(SAMPLE_Z, k)
        integral = _integrate_excess(d, z, half_width) - integral1
        store(rates, k, integral / (half_width * (z + 1.0) + (panel_start - m1)))
    for k in range(atoms_start, atoms_stop, LANES):
        store(rates, k, _evaluate_excess(d, load(SAMPLE_Z, k)))
    for k in range(atoms_stop, N_SAMPLES, LANES):
        z = load(SAMPLE_Z, k)
        integral = _integrate_excess(d, z, half_width) - integral2
        store(rates, k, integral / (half_width * (z + 1.0) + (panel_start - m2)))


@nonallocating
def find_peaks(
    edges: Floats, excess: Floats, m1: float, m2: float, cutoff: float, min_rate: float, rates: Floats, out: Floats
) -> tuple[int, float]:
    """Write to `out` the locations of the rate's local maxima above `min_rate`. Return their number and the max rate.

    The rate may be discontinuous at the edge `cutoff`. `rates` is a buffer of `N_SAMPLES` + `LANES` values.
    """
    noinline()
    panel1, z1, half_width1 = locate_in_panel(edges, m1)
    panel2, z2, half_width2 = locate_in_panel(edges, m2)
    integral1 = _integrate_excess(_get_polynomial(excess, panel1), z1, half_width1)
    integral2 = _integrate_excess(_get_polynomial(excess, panel2), z2, half_width2)
    window = (m1, m2, integral1, integral2)
    n_peaks = 0
    max_rate = 0.0
    n_panels = len(edges) - 1
    last_sample = N_SAMPLES - 1
    spacing = 2.0 / (N_SAMPLES - 1)
    # A maximum at a panel's lower edge counts only if the rate increases up to that edge, or is discontinuous there.
    next_allows_edge_peak = True
    for panel in range(n_panels):
        d = _get_polynomial(excess, panel)
        panel_start = edges[panel]
        half_width = (edges[panel + 1] - edges[panel]) / 2.0
        ends_at_boundary = bool(panel == n_panels - 1 or edges[panel + 1] == cutoff)
        allows_edge_peak = next_allows_edge_peak
        next_allows_edge_peak = ends_at_boundary
        # At a local maximum the rate is at most the excess, so a panel whose excess is negative can be skipped.
        odd_terms_bound = abs(d[1]) + abs(d[3]) + abs(d[5]) + abs(d[7])
        if d[0] + odd_terms_bound + max(d[2], 0.0) + max(d[4], 0.0) + max(d[6], 0.0) < 0.0:
            continue
        _sample_rates(d, panel_start, half_width, window, rates)
        rates[N_SAMPLES] = -math.inf
        increase_bits = 1  # bit k is set if sample k exceeds sample k - 1
        for k in range(0, N_SAMPLES, LANES):
            increase_bits |= compare_lanes(load(rates, k + 1), load(rates, k)) << k + 1
        peak_bits = increase_bits & ~(increase_bits >> 1)
        while peak_bits:
            k = count_trailing_zeros(peak_bits)
            peak_bits &= peak_bits - 1
            left_sample = max(k - 1, 0)
            right_sample = min(k + 1, last_sample)
            z = SAMPLE_Z[k]
            left_drop = rates[k] - rates[left_sample]
            right_drop = rates[k] - rates[right_sample]
            if 0 < k < last_sample:
                if rates[k] + left_drop + right_drop < 0.0:
                    continue
                z += spacing / 2.0 * (left_drop - right_drop) / (left_drop + right_drop)  # parabolic interpolation
            z, rate = _refine_peak(d, z, SAMPLE_Z[left_sample], SAMPLE_Z[right_sample], panel_start, half_width, window)
            max_rate = max(max_rate, rate)
            if z == 1.0 and not ends_at_boundary:
                next_allows_edge_peak = True
            elif (z > -1.0 or allows_edge_peak) and rate > min_rate and n_peaks < len(out):
                z_offset = max(z + 1.0, CUTOFF_OFFSET if panel_start == cutoff and panel > 0 else 0.0)
                out[n_peaks] = min(panel_start + half_width * z_offset, edges[panel + 1])
                n_peaks += 1
    return n_peaks, max_rate


@scalar
def _refine_peak(
    d: Polynomial, z: float, low: float, high: float, panel_start: float, half_width: float, window: WindowIntegrals
) -> tuple[float, float]:
    """Maximize the rate over z in [`low`, `high`] by Newton's method with bisection. Return the best z and rate."""
    best_z = z
    best_rate = -math.inf
    for _ in range(MAX_REFINEMENTS):
        rate, excess, inverse_length = _evaluate_rate(d, z, panel_start, half_width, window)
        best_z, best_rate = (z, rate) if rate > best_rate else (best_z, best_rate)
        y = z * z
        slope = (
            d[1] + y * (3 * d[3] + y * (5 * d[5] + y * (7 * d[7]))) + z * (2 * d[2] + y * (4 * d[4] + y * (6 * d[6])))
        )
        second_derivative = (
            2 * d[2] + y * (12 * d[4] + y * (30 * d[6])) + z * (6 * d[3] + y * (20 * d[5] + y * (42 * d[7])))
        )
        if 0.0 < abs(inverse_length) < MAX_INVERSE_LENGTH:
            # Convert the derivatives of the excess to those of its average over the uniform.
            second_derivative = (slope - 2.0 * (excess - rate) * inverse_length) * inverse_length
            slope = (excess - rate) * inverse_length
        low, high = (z, high) if slope > 0.0 else (low, z)
        step = -slope / second_derivative if second_derivative < 0.0 else math.copysign(2.0, slope)
        if low == high or slope * step < RATE_TOLERANCE or rate + slope * step < 0.0:
            break
        z = z + step if low < z + step < high else (low + high) / 2.0
    return best_z, best_rate
