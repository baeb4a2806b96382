"""The profile likelihood interval for F = P(λ > cutoff), over all distributions of expression.

Multiply the likelihood of every λ above the cutoff by κ. The NPMLE of that tilted problem is a point on the
profile, and its upper bound b gives ℓ(F) ≤ b + n ln(1 - F + F/κ) for every F. So each κ gives a conservative
endpoint, and the search for κ only tightens it.
"""

import math

import numpy as np

from ..._core.jit import inline, kernel, nonallocating
from ..._core.types import Floats, Ints
from ..._expression.single_gene.nonparametric.starts import initialize_mixture
from ..._expression.single_gene.nonparametric.table import BUNDLE_SIZE, LikelihoodTable, build_table
from ..._expression.single_gene.nonparametric.window import MixtureSolver, allocate_solver, optimize_mixture
from ..._measurement.summary.reduce import LOG_SIZE
from ..._measurement.summary.summary import Summary

LOGLIK_TOLERANCE = 0.01
# The search stops when an endpoint is known to this fraction of its distance from the maximum likelihood F.
ENDPOINT_TOLERANCE = 0.01
MAX_ITERATIONS = 30
MAX_LOG_TILT = 30.0
MAX_TILT_GROWTH = 4.0  # the factor by which ln κ may change in one iteration


def compute_profile_intervals(summary: Summary, theta: float, cutoffs: Floats, loglik_drop: float) -> Floats:
    """Return units x (lower, upper), with one of `cutoffs` per unit."""
    rows = summary.rows.copy()
    rows[LOG_SIZE] += np.log(cutoffs)[summary.unit_of_row]  # λ is then in multiples of the cutoff
    intervals = np.empty((summary.n_units, 2))
    _fill_intervals(summary.indptr, rows, theta, 1.0, loglik_drop, intervals)
    return np.clip(intervals, 0, 1)


@kernel
def _fill_intervals(indptr: Ints, rows: Floats, theta: float, cutoff: float, loglik_drop: float, out: Floats) -> None:
    """Write each unit's range of F in which the profile is within `loglik_drop` of its maximum."""
    for unit in range(len(out)):
        table = build_table(indptr, rows, unit, theta, cutoff, 1.0)
        solver = allocate_solver(table)
        for side in range(2):
            out[unit, side] = _find_endpoint(table, solver, loglik_drop, 2.0 * side - 1.0)


@nonallocating
def _tilt_likelihood(table: LikelihoodTable, factor: float) -> None:
    """Multiply the likelihood of every λ above the cutoff by `factor`."""
    for piece in range(len(table.edges) - 1):
        if table.edges[piece] >= table.cutoff:
            for k in range(BUNDLE_SIZE * table.bundle_ptr[piece], BUNDLE_SIZE * table.bundle_ptr[piece + 1]):
                table.coefficients[k] *= factor


@inline
def _find_endpoint(table: LikelihoodTable, solver: MixtureSolver, loglik_drop: float, sign: float) -> float:
    """Return the lower (`sign` = -1) or the upper (+1) endpoint.

    For the lower one, the local fractions are 1 - F, so that both searches move upwards.
    """
    n = table.n_cells
    n_components = initialize_mixture(table, solver.mixture)
    zero = np.float64(0.0)
    locations, masses = solver.mixture
    # The bracket: the points of the profile nearest to the endpoint, inside and outside the interval.
    inner_fraction = 0.0
    inner_loglik = 0.0
    inner_log_tilt = 0.0
    outer_fraction = 1.0
    outer_loglik = -math.inf
    outer_log_tilt = math.inf
    endpoint = 1.0
    mle_fraction = 0.0
    target_loglik = 0.0
    log_tilt = 0.0
    applied_log_tilt = 0.0
    for iteration in range(MAX_ITERATIONS):
        _tilt_likelihood(table, math.exp(sign * (log_tilt - applied_log_tilt)))
        applied_log_tilt = log_tilt
        n_components, loglik, upper_bound = optimize_mixture(
            table, solver, n_components, zero, table.edges[-1], -math.inf, LOGLIK_TOLERANCE, math.inf
        )
        tilted_mass = 0.0
        for j in range(n_components):
            tilted_mass += masses[j] if (locations[j] > table.cutoff) == (sign > 0.0) else 0.0
        # Dividing the likelihood above the cutoff by κ equals multiplying that below it, up to a constant factor.
        loglik_offset = n * log_tilt if sign < 0.0 else 0.0
        normalizer = 1.0 + tilted_mass * math.expm1(log_tilt)
        fraction = tilted_mass * math.exp(log_tilt) / normalizer
        loglik = loglik + loglik_offset - n * math.log(normalizer)
        if iteration == 0:
            mle_fraction = fraction
            target_loglik = loglik - loglik_drop
        else:
            gap_per_cell = (target_loglik - upper_bound - loglik_offset) / n
            endpoint = min(endpoint, math.expm1(gap_per_cell) / math.expm1(-log_tilt))
        if loglik >= target_loglik:
            inner_fraction = fraction
            inner_loglik = loglik
            inner_log_tilt = log_tilt
        else:
            outer_fraction = fraction
            outer_loglik = loglik
            outer_log_tilt = log_tilt
        # The profile is concave, so its chord gives a lower bound of the endpoint.
        bracket_width = outer_fraction - inner_fraction
        min_endpoint = inner_fraction + bracket_width * (inner_loglik - target_loglik) / (inner_loglik - outer_loglik)
        tolerance = ENDPOINT_TOLERANCE * (endpoint - mle_fraction) + 1e-9
        if endpoint - min_endpoint <= tolerance or inner_log_tilt >= MAX_LOG_TILT:
            break
        # Where the profile is a parabola, its drop is proportional to the square of ln κ.
        current_drop = max(target_loglik + loglik_drop - loglik, 1e-9)
        growth = min(max(math.sqrt(loglik_drop / current_drop), 1.0 / MAX_TILT_GROWTH), MAX_TILT_GROWTH)
        proposal = log_tilt * growth if iteration else 1.0 / math.sqrt(n)
        is_bracketed = inner_log_tilt > 0.0 and outer_log_tilt < math.inf
        if is_bracketed and not 1.05 * inner_log_tilt < proposal < outer_log_tilt / 1.05:
            proposal = math.sqrt(inner_log_tilt * outer_log_tilt)
        log_tilt = min(proposal, MAX_LOG_TILT)
    _tilt_likelihood(table, math.exp(-sign * applied_log_tilt))
    return max(endpoint, mle_fraction) if sign > 0.0 else 1.0 - max(endpoint, mle_fraction)
