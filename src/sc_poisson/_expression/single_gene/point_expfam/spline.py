"""The kernel of the point-exponential family: an atom at 0 and uniform bins, with log masses Bα for a basis B."""

import math
from typing import NamedTuple

import numpy as np

from ...._core.jit import kernel, noinline, nonallocating
from ...._core.numerics.elementary import exp, log
from ...._core.numerics.newton import NewtonState, allocate_search, maximize
from ...._core.types import Floats, Ints
from ..nonparametric.table import MIN_EXPONENT, build_table, from_panel_position, integrate_rows, refine_panel_scale
from ..nonparametric.window import MIN_LIKELIHOOD

N_BINS = 50
# The upper edges of the bins, as fractions of a unit's panels. They are denser near 0, to resolve rare genes.
EDGE_EXPONENT = 1.5
EDGE_FRACTIONS = np.linspace(0, 1, N_BINS + 1) ** EDGE_EXPONENT
# The ridge only keeps the fit finite: it is a normal prior with a standard deviation of 30 on each coefficient.
RIDGE = 30.0**-2
MAX_STEPS = 200
MAX_PARAMETER_CHANGE = 3.0
TOLERANCE = 1e-6  # in log likelihood
# The atom's log mass at each starting point, relative to each bin's. The likelihood can have two local maxima.
ATOM_STARTS = (0.0, 6.0)


class SplineProblem(NamedTuple):
    """One unit's components, which are the atom and the bins, and the buffers of `_evaluate_objective`."""

    basis: Floats  # B, components x coefficients
    likelihoods: Floats  # components x rows
    weight: Floats  # w, per row
    mass: Floats  # per component
    basis_mean: Floats  # the prior mean of B
    scores: Floats  # the posterior mean of B minus `basis_mean`, coefficients x rows
    marginal: Floats  # f, the marginal likelihood of each row
    gradient_weight: Floats  # w / f


@kernel
def fit_splines(
    indptr: Ints, rows: Floats, theta: float, units: Ints, basis: Floats, loglik: Floats, edges: Floats, masses: Floats
) -> None:
    """Maximize ℓ - RIDGE Σ α² / 2 in each of `units`. Write ℓ, and each component's upper edge and mass."""
    n_components, n_coefficients = basis.shape
    state = allocate_search(n_coefficients)
    mass = np.empty(n_components)
    basis_mean = np.empty(n_coefficients)
    for unit in units:
        previous_scale = 0.0
        panel_scale = 1.0
        while panel_scale != previous_scale:
            table = build_table(indptr, rows, unit, theta, np.float64(0.0), panel_scale)
            n_rows = len(table.weight)
            best_value = -math.inf
            likelihoods = np.empty((n_components, n_rows))
            scores = np.empty((n_coefficients, n_rows))
            row_buffer = np.empty(n_rows)
            problem = SplineProblem(
                basis, likelihoods, table.weight, mass, basis_mean, scores, np.empty(n_rows), np.empty(n_rows)
            )
            for k in range(n_components):
                edges[unit, k] = from_panel_position(table.edges, EDGE_FRACTIONS[k] * (len(table.edges) - 1))
                lower = edges[unit, max(k - 1, 0)]
                upper = edges[unit, k]
                integrate_rows(table, lower, table.integrals[0], np.float64(1.0), row_buffer)
                integrate_rows(table, upper, row_buffer, 1.0 / (upper - lower) if k else 0.0, likelihoods[k])
            for atom_log_mass in ATOM_STARTS:
                for j in range(n_coefficients):
                    state.parameters[j] = atom_log_mass if j == 0 else 0.0
                    state.lower_bounds[j] = -math.inf
                    state.is_fixed[j] = False
                value = maximize(_evaluate_objective, problem, state, MAX_STEPS, MAX_PARAMETER_CHANGE, TOLERANCE)
                if value > best_value:
                    best_value = value
                    loglik[unit] = table.loglik_offset + value + _compute_penalty(state.parameters)
                    for k in range(n_components):
                        masses[unit, k] = mass[k]
            previous_scale = panel_scale
            panel_scale = refine_panel_scale(
                table, panel_scale, edges[unit], masses[unit], problem.gradient_weight, row_buffer
            )


@nonallocating
def _compute_penalty(alpha: Floats) -> float:
    squared_norm = 0.0
    for coefficient in alpha:
        squared_norm += coefficient * coefficient
    return RIDGE * squared_norm / 2.0


@nonallocating
def _evaluate_objective(problem: SplineProblem, state: NewtonState) -> float:
    """Return Σ w ln f minus the penalty. Fill `problem.mass`, and the gradient and the curvature of `state.model`."""
    noinline()
    basis, likelihoods, weight, mass, basis_mean, scores, marginal, gradient_weight = problem
    n_components, n_coefficients = basis.shape
    n_rows = len(weight)
    alpha = state.parameters
    model = state.model
    max_log_mass = -math.inf
    total_mass = 0.0
    for k in range(n_components):
        mass[k] = 0.0
        for j in range(n_coefficients):
            mass[k] += basis[k, j] * alpha[j]
        max_log_mass = max(max_log_mass, mass[k])
    for k in range(n_components):
        mass[k] = exp(max(mass[k] - max_log_mass, MIN_EXPONENT))
        total_mass += mass[k]
    for j in range(n_coefficients):
        basis_mean[j] = 0.0
        for k in range(n_components):
            basis_mean[j] += mass[k] * basis[k, j] / total_mass
    for j in range(n_coefficients):
        for r in range(n_rows):
            scores[j, r] = 0.0
    for r in range(n_rows):
        marginal[r] = MIN_LIKELIHOOD
    for k in range(n_components):
        mass[k] /= total_mass
        for j in range(n_coefficients + 1):  # the extra iteration accumulates `marginal`
            factor, out = (
                (mass[k] * (basis[k, j] - basis_mean[j]), scores[j]) if j < n_coefficients else (mass[k], marginal)
            )
            for r in range(n_rows):
                out[r] += factor * likelihoods[k, r]
    loglik = n_cells = 0.0
    for r in range(n_rows):
        marginal[r] = max(marginal[r], MIN_LIKELIHOOD)
        loglik = loglik + weight[r] * log(marginal[r])
        n_cells = n_cells + weight[r]
    for j in range(n_coefficients):
        gradient = -RIDGE * alpha[j]
        for r in range(n_rows):
            scores[j, r] /= marginal[r]
            gradient += weight[r] * scores[j, r]
        model.gradient[j] = gradient
        for i in range(j + 1):
            product = RIDGE if i == j else 0.0
            for r in range(n_rows):
                product += weight[r] * scores[i, r] * scores[j, r]
            model.curvature[i, j] = model.curvature[j, i] = product
    for r in range(n_rows):
        gradient_weight[r] = weight[r] / marginal[r]
    for k in range(n_components):
        mass_gradient = -n_cells
        for r in range(n_rows):
            mass_gradient += gradient_weight[r] * likelihoods[k, r]
        for i in range(n_coefficients):
            for j in range(n_coefficients):
                model.curvature[i, j] -= (
                    mass[k] * mass_gradient * (basis[k, i] - basis_mean[i]) * (basis[k, j] - basis_mean[j])
                )
    return loglik - _compute_penalty(alpha)
