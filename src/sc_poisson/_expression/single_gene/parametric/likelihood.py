"""The log likelihood of one gene's point-Gamma regression, with its derivatives.

A cell of group g and batch b has x ~ Poisson(s · exp(β_b + z'γ) · λ), with λ point-Gamma. The parameters are
all β, then all γ, then three per group:

- η = ln E[λ],
- τ = ln(1 + cφ) ≥ 0, where the count scale c is about the mean count, and at least 1,
- ρ = -ln(1 - π) ≥ 0.

With low counts, φ and π are barely identifiable along a ridge of equal variance. In these parameters that ridge is
straight, and both boundaries can be reached exactly. The simpler families fix some of the parameters at zero.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ...._core.jit import noinline, nonallocating, scalar
from ...._core.numerics.newton import NewtonState
from ...._core.types import Floats, Ints
from ...._measurement.noise import sum_log_rising_factorials
from . import terms as t

ETA, TAU, RHO = range(3)
PARAMETERS_PER_GROUP = 3

# One gene in one group: the indices of its parameters, and sums over its cells.
_GROUP_FIELDS = [
    ("eta_index", np.int64),
    ("tau_index", np.int64),
    ("rho_index", np.int64),
    ("count_scale", float),  # c
    ("n_cells", float),
    ("n_detected", float),
    ("count_sum", float),  # Σ x
    ("size_sum", float),  # Σ s
    ("squared_size_sum", float),  # Σ s²
    ("pair_sum", float),  # Σ x(x - 1)
]
GROUP_DTYPE = np.dtype((np.record, _GROUP_FIELDS))
# One gene in one batch: its total count, and the total that the mean rates of its groups predict.
BATCH_DTYPE = np.dtype((np.record, [("count_sum", float), ("expected_count_sum", float)]))


class RegressionInput(NamedTuple):
    """The summary rows of some genes, in strata that each have one group and one batch."""

    indptr: Ints  # over genes x strata
    x: Floats
    log_size: Floats
    weight: Floats
    covariates: Floats  # terms x rows
    stratum_groups: Ints
    stratum_batches: Ints
    groups: Any  # genes x groups of GROUP_DTYPE
    batches: Any  # genes x batches of BATCH_DTYPE
    theta: float


@scalar
def _add_curvature(curvature: Floats, i: int, j: int, second_derivative: float) -> None:
    curvature[i, j] -= second_derivative
    if i != j:
        curvature[j, i] -= second_derivative


@nonallocating
def evaluate_likelihood(problem: tuple[RegressionInput, int, Floats], state: NewtonState) -> float:
    """Return one gene's log likelihood without -Σ ln x!, and fill the gradient and the curvature of `state.model`.

    `problem` is the input, the gene's index, and a buffer for the per-row terms. Derivatives are named as in `terms`.
    """
    noinline()
    data, gene, terms = problem
    parameters = state.parameters
    gradient = state.model.gradient
    curvature = state.model.curvature
    n_parameters = len(parameters)
    n_strata = len(data.stratum_groups)
    n_batches = data.batches.shape[1]
    for i in range(n_parameters):
        gradient[i] = 0.0
        for j in range(n_parameters):
            curvature[i, j] = 0.0
    loglik = 0.0
    for stratum in range(n_strata):
        start = data.indptr[gene * n_strata + stratum]
        stop = data.indptr[gene * n_strata + stratum + 1]
        x = data.x[start:stop]
        weight = data.weight[start:stop]
        n_rows = stop - start
        group = data.groups[gene, data.stratum_groups[stratum]]
        if state.is_fixed[group.eta_index]:  # a group with no counts has λ = 0 and a likelihood of 1
            continue
        beta_index = data.stratum_batches[stratum]
        eta_index = group.eta_index
        tau_index = group.tau_index
        rho_index = group.rho_index
        phi = math.expm1(parameters[tau_index]) / group.count_scale
        offset = parameters[eta_index] + parameters[rho_index] + parameters[beta_index]
        log_size = data.log_size[start:stop]
        for r in range(n_rows):
            terms[t.LOG_MEAN, r] = log_size[r] + offset
        for k in range(len(data.covariates)):
            z = data.covariates[k][start:stop]
            slope = parameters[n_batches + k]
            for r in range(n_rows):
                terms[t.LOG_MEAN, r] += slope * z[r]
        if data.theta == 0.0:
            t.fill_gamma_terms(x, phi, terms)
        else:
            t.fill_noisy_gamma_terms(x, phi, data.theta, terms)
        n_zeros = 0
        d_rho = 0.0
        d_e_rho = 0.0
        d_phi_rho = 0.0
        d_rho_rho = 0.0
        if not state.is_fixed[rho_index]:
            while n_zeros < n_rows and x[n_zeros] == 0.0:
                n_zeros += 1
            t.add_zero_mass(n_zeros, parameters[rho_index], terms)
            for r in range(n_zeros):
                d_rho += weight[r] * terms[t.D_RHO, r]
                d_e_rho += weight[r] * terms[t.D_E_RHO, r]
                d_phi_rho += weight[r] * terms[t.D_PHI_RHO, r]
                d_rho_rho += weight[r] * terms[t.D_RHO_RHO, r]
            for r in range(n_zeros, n_rows):
                d_rho -= weight[r]
                loglik -= weight[r] * parameters[rho_index]
        value, d_phi, d_phi_phi = sum_log_rising_factorials(x, weight, phi)
        d_e = d_e_e = d_e_phi = 0.0
        for r in range(n_rows):
            value += weight[r] * terms[t.VALUE, r]
            d_e += weight[r] * terms[t.D_E, r]
            d_phi += weight[r] * terms[t.D_PHI, r]
            d_e_e += weight[r] * terms[t.D_E_E, r]
            d_e_phi += weight[r] * terms[t.D_E_PHI, r]
            d_phi_phi += weight[r] * terms[t.D_PHI_PHI, r]
        loglik += value

        # The chain rule: e = η + ρ + β + z'γ + ln s, and both dφ/dτ and d²φ/dτ² are φ + 1/c.
        jacobian = phi + 1.0 / group.count_scale
        gradient[tau_index] += d_phi * jacobian
        gradient[rho_index] += d_e + d_rho
        _add_curvature(curvature, tau_index, tau_index, (d_phi_phi * jacobian + d_phi) * jacobian)
        _add_curvature(curvature, tau_index, rho_index, (d_e_phi + d_phi_rho) * jacobian)
        _add_curvature(curvature, rho_index, rho_index, d_e_e + 2.0 * d_e_rho + d_rho_rho)
        _add_curvature(curvature, eta_index, beta_index, d_e_e)
        for intercept_index in (eta_index, beta_index):
            gradient[intercept_index] += d_e
            _add_curvature(curvature, intercept_index, intercept_index, d_e_e)
            _add_curvature(curvature, intercept_index, tau_index, d_e_phi * jacobian)
            _add_curvature(curvature, intercept_index, rho_index, d_e_e + d_e_rho)
        for k in range(len(data.covariates)):
            z = data.covariates[k][start:stop]
            slope_index = n_batches + k
            d_slope = d_slope_e = d_slope_phi = d_slope_rho = 0.0
            for r in range(n_rows):
                d_slope += weight[r] * z[r] * terms[t.D_E, r]
                d_slope_e += weight[r] * z[r] * terms[t.D_E_E, r]
                d_slope_phi += weight[r] * z[r] * terms[t.D_E_PHI, r]
            for r in range(n_zeros):
                d_slope_rho += weight[r] * z[r] * terms[t.D_E_RHO, r]
            gradient[slope_index] += d_slope
            _add_curvature(curvature, slope_index, eta_index, d_slope_e)
            _add_curvature(curvature, slope_index, beta_index, d_slope_e)
            _add_curvature(curvature, slope_index, tau_index, d_slope_phi * jacobian)
            _add_curvature(curvature, slope_index, rho_index, d_slope_e + d_slope_rho)
            for other_k in range(k + 1):
                other_z = data.covariates[other_k][start:stop]
                d_slope_slope = 0.0
                for r in range(n_rows):
                    d_slope_slope += weight[r] * z[r] * other_z[r] * terms[t.D_E_E, r]
                _add_curvature(curvature, slope_index, n_batches + other_k, d_slope_slope)
    return loglik
