"""Gauss quadrature rules for the distribution of log size factors among cells with the same count.

The log likelihood of a count x is analytic in ln s within a strip of half-width about 1/sqrt(x + 1). The error of a
rule for such a function decreases like the total weight over |p(z)|², where p is the next orthonormal polynomial and
z is on the boundary of the strip. So the Lanczos recurrence provides its own stopping criterion.

A count far below its mean m has a term -m that is smooth but large. For that term, the error of k nodes is about m
times the squared norm of the next monic polynomial, over (2k)!. For Poisson counts it is made exact for any m, by
shifting the nodes so that their weighted size factors have the same sum as those of the cells.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ..._core.jit import allocator, noinline, nonallocating, scalar
from ..._core.numerics.elementary import exp, log
from ..._core.types import Floats

MAX_NODES = 256
STRIP_SCALE = 1.1  # the half-width of the strip at x = 0
# |p(z)| has a local minimum next to each node, so it is evaluated at probes along the entire strip: this many
# half-widths apart, and also at the mean and one standard deviation to each side.
PROBE_SPACING = 2.0
N_CENTRAL_PROBES = 3
MIN_PROBES = 6
MAX_PROBES = 64
# The real part of a probe z, and the real and imaginary parts of the last two polynomials p(z).
PROBE_DTYPE = np.dtype((np.record, [(name, float) for name in ("position", "re", "im", "previous_re", "previous_im")]))
MAX_MEAN_RATIO = 30.0  # m / (x + 1), among plausible fits
# With negative weights, the recurrence aborts if cancellation shrinks a sum by more than this factor.
MAX_CANCELLATION = 1e6
DEFLATION_FRACTION = 0.05  # of the tolerance, allotted to the off-diagonal elements that remain after the QR steps
MIN_DEFLATION_THRESHOLD = 1e-10  # in ln s
MAX_SWEEPS = 60  # per node


class WeightedPoints(NamedTuple):
    """Weighted values of ln s, and buffers for the Lanczos recurrence."""

    position: Floats
    weight: Floats
    polynomial: Floats  # its value at each point
    previous_polynomial: Floats
    off_diagonal: Floats  # of the Jacobi matrix
    probes: Any  # of PROBE_DTYPE


@allocator
def allocate_points(capacity: int) -> WeightedPoints:
    """Allocate the buffers for `capacity` points."""
    position = np.empty(capacity)
    weight = np.empty(capacity)
    polynomial = np.empty(capacity)
    previous_polynomial = np.empty(capacity)
    off_diagonal = np.empty(MAX_NODES)
    probes = np.empty(MAX_PROBES, PROBE_DTYPE)
    return WeightedPoints(position, weight, polynomial, previous_polynomial, off_diagonal, probes)


@scalar
def compute_strip_half_width(x: float) -> float:
    """Return the distance in ln s over which the log likelihood of the count `x` is guaranteed to be smooth."""
    return STRIP_SCALE / math.sqrt(x + 1.0)


@nonallocating
def compute_gauss_rule(
    points: WeightedPoints, n: int, x: float, tolerance: float, max_nodes: int, nodes: Floats, weights: Floats
) -> int:
    """Write the rule of the first `n` points to `nodes` and `weights`.

    Returns the number of nodes, or 0 if the rule needs more than `max_nodes` or the recurrence loses precision.
    """
    noinline()
    position, weight, polynomial, previous_polynomial, off_diagonal, probes = points
    total_weight = 0.0
    position_sum = 0.0
    size_sum = 0.0
    low = position[0]
    high = position[0]
    for i in range(n):
        total_weight += weight[i]
        position_sum += weight[i] * position[i]
        size_sum += weight[i] * exp(position[i])
        polynomial[i] = 1.0
        previous_polynomial[i] = 0.0
    for i in range(n):
        low = min(low, position[i])
        high = max(high, position[i])
    alpha = position_sum / total_weight
    beta = 0.0
    scale = 1.0
    half_width = compute_strip_half_width(x)
    n_intervals = int((high - low) / (PROBE_SPACING * half_width))
    n_probes = min(max(N_CENTRAL_PROBES + 2 + n_intervals, MIN_PROBES), MAX_PROBES)
    # The errors of all counts have the same sign, so each gets a fraction of the tolerance that bounds their sum.
    mean_term_error = MAX_MEAN_RATIO * (x + 1.0)
    for k in range(min(max_nodes, MAX_NODES)):
        nodes[k] = alpha
        squared_norm = 0.0
        moment = 0.0
        absolute_sum = 0.0
        for i in range(n):
            value = polynomial[i] * scale
            next_value = (position[i] - alpha) * value - beta * previous_polynomial[i]
            previous_polynomial[i] = value
            polynomial[i] = next_value
            term = weight[i] * next_value * next_value
            squared_norm += term
            moment += term * position[i]
            absolute_sum += abs(term)
        if absolute_sum > MAX_CANCELLATION * squared_norm:
            return 0
        next_beta = math.sqrt(squared_norm / total_weight)
        if k == 0:
            spacing = (high - low) / (n_probes - N_CENTRAL_PROBES - 1)
            for j in range(n_probes):
                probe = probes[j]
                is_central = j < N_CENTRAL_PROBES
                probe.position = alpha + (j - 1) * next_beta if is_central else low + (j - N_CENTRAL_PROBES) * spacing
                probe.re = 1.0
                probe.im = 0.0
                probe.previous_re = 0.0
                probe.previous_im = 0.0
        min_squared_modulus = math.inf
        for probe in probes[:n_probes]:
            distance = probe.position - alpha
            real = probe.re * scale
            imag = probe.im * scale
            probe.re = distance * real - half_width * imag - beta * probe.previous_re
            probe.im = distance * imag + half_width * real - beta * probe.previous_im
            probe.previous_re = real
            probe.previous_im = imag
            min_squared_modulus = min(min_squared_modulus, probe.re * probe.re + probe.im * probe.im)
        mean_term_error /= (2 * k + 1) * (2 * k + 2)
        if squared_norm <= tolerance * min_squared_modulus and squared_norm * mean_term_error <= tolerance:
            deflation_threshold = DEFLATION_FRACTION * tolerance / (total_weight * (x + 1.0))
            _diagonalise_jacobi(nodes, off_diagonal, weights, k + 1, total_weight, deflation_threshold)
            node_size_sum = 0.0
            for j in range(k + 1):
                node_size_sum += weights[j] * exp(nodes[j])
            shift = log(size_sum / node_size_sum)
            for j in range(k + 1):
                nodes[j] += shift
            return k + 1
        alpha = moment / squared_norm
        beta = next_beta
        scale = 1.0 / next_beta
        off_diagonal[k] = beta
        mean_term_error *= beta * beta
    return 0


@scalar
def _diagonalise_jacobi(
    diagonal: Floats, off_diagonal: Floats, weights: Floats, n: int, total_weight: float, deflation_threshold: float
) -> None:
    """Golub-Welsch: overwrite `diagonal` with the nodes and fill `weights`, by QR steps with the Wilkinson shift."""
    for i in range(n):
        weights[i] = 1.0 if i == 0 else 0.0
    last = n - 1
    for _ in range(MAX_SWEEPS * n):
        while last > 0 and abs(off_diagonal[last - 1]) <= max(deflation_threshold, MIN_DEFLATION_THRESHOLD):
            last -= 1
        if last == 0:
            break
        squared_off_diagonal = off_diagonal[last - 1] * off_diagonal[last - 1]
        half_gap = (diagonal[last - 1] - diagonal[last]) / 2.0
        root = math.copysign(math.sqrt(half_gap * half_gap + squared_off_diagonal), half_gap)
        shift = diagonal[last] - squared_off_diagonal / (half_gap + root)
        bulge = off_diagonal[0]
        pivot = diagonal[0] - shift
        for i in range(last):
            # This dependency chain dominates the run time, so the root and the division are independent of each other.
            squared_radius = pivot * pivot + bulge * bulge
            radius = math.sqrt(squared_radius)
            inverse = 1.0 / squared_radius
            cos, sin = (pivot * inverse * radius, bulge * inverse * radius) if squared_radius > 1e-280 else (1.0, 0.0)
            if i > 0:
                off_diagonal[i - 1] = radius
            update = sin * (diagonal[i + 1] - diagonal[i]) + 2.0 * cos * off_diagonal[i]
            diagonal[i] += sin * update
            diagonal[i + 1] -= sin * update
            pivot = cos * update - off_diagonal[i]
            off_diagonal[i] = pivot
            if i + 1 < last:
                bulge = sin * off_diagonal[i + 1]
                off_diagonal[i + 1] *= cos
            rotated = cos * weights[i] + sin * weights[i + 1]
            weights[i + 1] = cos * weights[i + 1] - sin * weights[i]
            weights[i] = rotated
    for i in range(n):
        weights[i] = total_weight * weights[i] * weights[i]
