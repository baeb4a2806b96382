"""Newton's method on the likelihood of a mixture of two Gammas.

Each population has the parameters ln μ and logit(φ / its maximum). The last parameter is logit w.
"""

from typing import NamedTuple

import numpy as np

from ...._core.jit import kernel, noinline, nonallocating, scalar
from ...._core.jit.simd import LANES, broadcast, load, sum_lanes
from ...._core.numerics.elementary import exp, log, log1p
from ...._core.numerics.newton import NewtonState, allocate_search, maximize
from ...._core.types import Floats, Ints
from ...._measurement.noise import log_rising_factorial, sum_log_factorials
from ...._measurement.summary.reduce import COUNT, LOG_SIZE, WEIGHT
from ..parametric import terms as t

OFF_MEAN, OFF_DISPERSION, ON_MEAN, ON_DISPERSION, WEIGHT_LOGIT = range(5)
N_PARAMETERS = 5
# The off population must be narrow. Otherwise it overlaps the on population, and the two only describe a skewed shape.
MAX_DISPERSIONS = np.array([0.5, 1e4])
# These keep each dispersion above about 1e-4. Below that, the likelihood is so flat that the large Newton step in the
# dispersion would limit the step length of all other parameters.
LOWER_BOUNDS = np.array([-np.inf, -8.0, -np.inf, -18.0, -np.inf])
TOLERANCE = 0.01  # in log likelihood
MAX_PARAMETER_CHANGE = 2.0
MAX_STEPS = 100


class TwoGammaProblem(NamedTuple):
    """One unit's rows, padded to a multiple of `LANES`, and the per-row buffers of `_evaluate_likelihood`."""

    x: Floats
    log_size: Floats
    weight: Floats
    theta: float
    off_terms: Floats  # indexed as in `parametric.terms`
    on_terms: Floats
    responsibility: Floats  # the posterior probability of the on population
    off_weight: Floats  # weight · (1 - responsibility)
    on_weight: Floats  # weight · responsibility
    membership_variance: Floats  # weight · responsibility · (1 - responsibility)
    ones: Floats


@kernel
def maximize_likelihoods(indptr: Ints, rows: Floats, theta: float, parameters: Floats, loglik: Floats) -> None:
    """Update each unit's `parameters` in place to a local maximum, and write its `loglik`."""
    state = allocate_search(N_PARAMETERS)
    for unit in range(len(loglik)):
        n_rows = indptr[unit + 1] - indptr[unit]
        n_padded = n_rows + -n_rows % LANES
        buffers = np.empty((5, n_padded))
        problem = TwoGammaProblem(
            x=np.empty(n_padded),
            log_size=np.empty(n_padded),
            weight=np.empty(n_padded),
            theta=theta,
            off_terms=np.empty((t.N_TERMS, n_padded)),
            on_terms=np.empty((t.N_TERMS, n_padded)),
            responsibility=buffers[0],
            off_weight=buffers[1],
            on_weight=buffers[2],
            membership_variance=buffers[3],
            ones=buffers[4],
        )
        for r in range(n_padded):  # the padding repeats the last row, with a weight of 0
            source_row = indptr[unit] + min(r, n_rows - 1)
            problem.x[r] = rows[COUNT, source_row]
            problem.log_size[r] = rows[LOG_SIZE, source_row]
            problem.weight[r] = rows[WEIGHT, source_row] * (r < n_rows)
            problem.ones[r] = 1.0
        for j in range(N_PARAMETERS):
            state.parameters[j] = parameters[unit, j]
            state.lower_bounds[j] = LOWER_BOUNDS[j]
            state.is_fixed[j] = False
        value = maximize(_evaluate_likelihood, problem, state, MAX_STEPS, MAX_PARAMETER_CHANGE, TOLERANCE)
        loglik[unit] = value - sum_log_factorials(problem.x, problem.weight)
        for j in range(N_PARAMETERS):
            parameters[unit, j] = state.parameters[j]


@nonallocating
def _fill_population_terms(
    x: Floats, log_size: Floats, theta: float, log_mean: float, phi_logit: float, max_phi: float, terms: Floats
) -> None:
    """Fill each row's log likelihood in one population, with its derivatives in `log_mean` and `phi_logit`."""
    phi_fraction = 1.0 / (1.0 + exp(-phi_logit))
    phi = max_phi * phi_fraction
    for r in range(len(x)):
        terms[t.LOG_MEAN, r] = log_size[r] + log_mean
    if theta == 0.0:
        t.fill_gamma_terms(x, phi, terms)
    else:
        t.fill_noisy_gamma_terms(x, phi, theta, terms)
    # The first derivative of φ in `phi_logit`, and the ratio of the second derivative to it.
    jacobian = phi * (1.0 - phi_fraction)
    second_derivative_ratio = 1.0 - 2.0 * phi_fraction
    # The part that depends only on x and φ is accumulated over the ascending counts.
    previous_count = 1.0
    count_value = 0.0
    count_d_phi = 0.0
    count_d_phi_phi = 0.0
    for r in range(len(x)):
        if x[r] > previous_count:
            increments = log_rising_factorial(previous_count, x[r], phi)
            previous_count = x[r]
            count_value = count_value + increments[0]
            count_d_phi = count_d_phi + increments[1]
            count_d_phi_phi = count_d_phi_phi + increments[2]
        d_phi = terms[t.D_PHI, r] + count_d_phi
        terms[t.VALUE, r] += count_value
        d_e_phi = terms[t.D_E_PHI, r]
        terms[t.D_PHI, r] = d_phi * jacobian
        terms[t.D_E_PHI, r] = d_e_phi * jacobian
        d_phi_phi = terms[t.D_PHI_PHI, r] + count_d_phi_phi
        terms[t.D_PHI_PHI, r] = (d_phi_phi * jacobian + d_phi * second_derivative_ratio) * jacobian


@nonallocating
def _evaluate_likelihood(problem: TwoGammaProblem, state: NewtonState) -> float:
    """Return the log likelihood without -Σ ln x!, and fill the gradient and the curvature of `state.model`."""
    noinline()
    x, log_size, weight, theta, off_terms, on_terms, responsibility, off_weight, on_weight, _, ones = problem
    membership_variance = problem.membership_variance
    parameters = state.parameters
    _fill_population_terms(
        x, log_size, theta, parameters[OFF_MEAN], parameters[OFF_DISPERSION], MAX_DISPERSIONS[0], off_terms
    )
    _fill_population_terms(
        x, log_size, theta, parameters[ON_MEAN], parameters[ON_DISPERSION], MAX_DISPERSIONS[1], on_terms
    )
    weight_logit = parameters[WEIGHT_LOGIT]
    on_fraction = 1.0 / (1.0 + exp(-weight_logit))
    log_off_fraction = -log1p(exp(weight_logit))
    loglik = 0.0
    off_loglik = off_terms[t.VALUE]
    on_loglik = on_terms[t.VALUE]
    for r in range(len(x)):
        log_odds = weight_logit + on_loglik[r] - off_loglik[r]
        minor_odds = exp(-abs(log_odds))  # of the less probable population, so it cannot overflow
        responsibility[r] = (1.0 if log_odds > 0.0 else minor_odds) / (1.0 + minor_odds)
        loglik += weight[r] * (log_off_fraction + off_loglik[r] + max(log_odds, 0.0) + log(1.0 + minor_odds))
    gradient = state.model.gradient
    curvature = state.model.curvature
    n_cells = 0.0
    n_on_cells = 0.0
    for r in range(len(x)):
        on_weight[r] = weight[r] * responsibility[r]
        off_weight[r] = weight[r] - on_weight[r]
        membership_variance[r] = on_weight[r] * (1.0 - responsibility[r])
        n_cells = n_cells + weight[r]
        n_on_cells = n_on_cells + on_weight[r]
    # A row's score depends on its population, so the uncertainty of that membership reduces the curvature.
    scores = (off_terms[t.D_E], off_terms[t.D_PHI], on_terms[t.D_E], on_terms[t.D_PHI], ones)
    for i in range(N_PARAMETERS):
        for j in range(i + 1):
            sign = 1.0 if (i < ON_MEAN) == (j < ON_MEAN) else -1.0
            curvature[i, j] = -sign * _sum_products(membership_variance, scores[i], scores[j])
    for mean_index, terms, population_weight in ((OFF_MEAN, off_terms, off_weight), (ON_MEAN, on_terms, on_weight)):
        phi_index = mean_index + 1
        gradient[mean_index] = _sum_products(population_weight, ones, terms[t.D_E])
        gradient[phi_index] = _sum_products(population_weight, ones, terms[t.D_PHI])
        curvature[mean_index, mean_index] -= _sum_products(population_weight, ones, terms[t.D_E_E])
        curvature[phi_index, mean_index] -= _sum_products(population_weight, ones, terms[t.D_E_PHI])
        curvature[phi_index, phi_index] -= _sum_products(population_weight, ones, terms[t.D_PHI_PHI])
    gradient[WEIGHT_LOGIT] = n_on_cells - n_cells * on_fraction
    curvature[WEIGHT_LOGIT, WEIGHT_LOGIT] += n_cells * on_fraction * (1.0 - on_fraction)
    for i in range(N_PARAMETERS):
        for j in range(i):
            curvature[j, i] = curvature[i, j]
    return loglik


@scalar
def _sum_products(a: Floats, b: Floats, c: Floats) -> float:
    """Return Σ a · b · c, for arrays whose length is a multiple of `LANES`."""
    sums = broadcast(0.0)
    for r in range(0, len(a), LANES):
        sums = sums + load(a, r) * load(b, r) * load(c, r)
    return sum_lanes(sums)
