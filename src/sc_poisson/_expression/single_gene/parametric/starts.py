"""The kernel that fits the three nested families in order, each from several starting points."""

import math
from typing import Any

from ...._core.jit import kernel, nonallocating, scalar
from ...._core.numerics.newton import NewtonState, allocate_search, maximize
from ...._core.types import Bools, Floats, Ints
from ...._measurement.noise import sum_log_factorials
from .likelihood import RegressionInput, evaluate_likelihood

POINT, GAMMA, POINT_GAMMA = range(3)

MAX_STEPS = 200
MAX_PARAMETER_CHANGE = 3.0
# In log likelihood, for each family. Point-Gamma's ridge is too flat for a tighter tolerance to be meaningful.
TOLERANCES = (1e-9, 1e-9, 1e-4)
# A batch in which a gene has no counts has β = -∞. This total count replaces its zero.
PSEUDOCOUNT = 1e-10
# A fit replaces the best one so far only if its gain in log likelihood exceeds rounding error.
MIN_GAIN = 1e-8
# The starting points of point-Gamma, along the ridge from Gamma (0) to two atoms, one of them at zero (1).
RIDGE_STARTS = (0.15, 1.0)


@kernel
def fit_genes(
    data: RegressionInput,
    min_phi: Floats,
    is_point_mass: Bools,
    terms: Floats,
    loglik: Floats,
    estimates: Floats,
    curvatures: Floats,
) -> None:
    """Fill `loglik`, `estimates` and `curvatures`, whose first axes are genes x the families to fit.

    `terms` is a buffer with a column for each row of the longest stratum.
    """
    state = allocate_search(estimates.shape[2])
    _fit_families(data, min_phi, is_point_mass, terms, state, loglik, estimates, curvatures)


@nonallocating
def _fit_families(
    data: RegressionInput,
    min_phi: Floats,
    is_point_mass: Bools,
    terms: Floats,
    state: NewtonState,
    loglik: Floats,
    estimates: Floats,
    curvatures: Floats,
) -> None:
    n_parameters = estimates.shape[2]
    for gene in range(len(loglik)):
        log_factorial_sum = _initialize_point_mass(data, gene, state, min_phi[gene])
        best_value = -math.inf
        for family in range(loglik.shape[1]):
            best_estimate = estimates[gene, family]
            nested_estimate = estimates[gene, max(family - 1, POINT)]
            for i in range(n_parameters):
                best_estimate[i] = nested_estimate[i]
            n_starts = 1 if family == POINT else 0 if is_point_mass[gene] else 2
            for start_index in range(n_starts):
                if family == POINT or _initialize_from_nested(
                    data.groups[gene], state, nested_estimate, family, start_index, min_phi[gene]
                ):
                    problem = (data, gene, terms)
                    tolerance = TOLERANCES[family]
                    value = maximize(evaluate_likelihood, problem, state, MAX_STEPS, MAX_PARAMETER_CHANGE, tolerance)
                    if value > best_value + MIN_GAIN:
                        best_value = value
                        for i in range(n_parameters):
                            best_estimate[i] = state.parameters[i]
                            for j in range(n_parameters):
                                curvatures[gene, family, i, j] = state.model.curvature[i, j]
            loglik[gene, family] = best_value - log_factorial_sum


@nonallocating
def _initialize_point_mass(data: RegressionInput, gene: int, state: NewtonState, min_phi: float) -> float:
    """Fill the sums of each group and batch, initialize `state` from their mean rates, and return Σ ln x!."""
    parameters, lower_bounds, is_fixed, _, _ = state
    groups = data.groups[gene]
    batches = data.batches[gene]
    stratum_ptr = data.indptr[gene * len(data.stratum_groups) :]
    log_factorial_sum = 0.0
    for stratum in range(len(data.stratum_groups)):
        start = stratum_ptr[stratum]
        stop = stratum_ptr[stratum + 1]
        group = groups[data.stratum_groups[stratum]]
        log_factorial_sum += sum_log_factorials(data.x[start:stop], data.weight[start:stop])
        for r in range(start, stop):
            x = data.x[r]
            s = math.exp(data.log_size[r])
            w = data.weight[r]
            group.n_cells += w
            group.n_detected += w * min(x, 1.0)
            group.count_sum += w * x
            group.size_sum += w * s
            group.squared_size_sum += w * s * s
            group.pair_sum += w * x * (x - 1.0)
    if len(batches) > 1:
        _sum_batches(data, stratum_ptr, groups, batches)
    for j in range(len(parameters)):
        parameters[j] = 0.0
        lower_bounds[j] = -math.inf
        is_fixed[j] = False
    # One β is redundant with the η, so that of the batch with the most counts is fixed.
    reference_batch = 0
    for b in range(len(batches)):
        if batches[b].expected_count_sum > 0.0:
            parameters[b] = math.log(max(batches[b].count_sum, PSEUDOCOUNT) / batches[b].expected_count_sum)
        is_fixed[b] = batches[b].count_sum == 0.0
        reference_batch = b if batches[b].count_sum > batches[reference_batch].count_sum else reference_batch
    is_fixed[reference_batch] = True
    for group in groups:
        has_counts = group.count_sum > 0.0
        group.count_scale = max(1.0, group.count_sum / group.n_detected - 1.0) if has_counts else 1.0
        parameters[group.eta_index] = math.log(group.count_sum / group.size_sum) if has_counts else -math.inf
        min_tau = math.log1p(group.count_scale * min_phi)
        parameters[group.tau_index] = min_tau
        lower_bounds[group.tau_index] = min_tau
        lower_bounds[group.rho_index] = 0.0
        is_fixed[group.eta_index] = not has_counts
        is_fixed[group.tau_index] = True
        is_fixed[group.rho_index] = True
    return log_factorial_sum


@scalar
def _sum_batches(data: RegressionInput, stratum_ptr: Ints, groups: Any, batches: Any) -> None:
    for stratum in range(len(data.stratum_groups)):
        group = groups[data.stratum_groups[stratum]]
        batch = batches[data.stratum_batches[stratum]]
        for r in range(stratum_ptr[stratum], stratum_ptr[stratum + 1]):
            batch.count_sum += data.weight[r] * data.x[r]
            batch.expected_count_sum += data.weight[r] * math.exp(data.log_size[r]) * group.count_sum / group.size_sum


@scalar
def _initialize_from_nested(
    groups: Any, state: NewtonState, nested_estimate: Floats, family: int, start_index: int, min_phi: float
) -> bool:
    """Set `state` to starting point `start_index` of `family`, and return whether a search from there is needed."""
    parameters, lower_bounds, is_fixed, _, _ = state
    needs_search = family == GAMMA and start_index == 0
    for group in groups:
        # The likelihood can have a local maximum on the bound of φ, so a search that ends there is restarted once.
        tau_index = group.tau_index
        needs_search |= (
            family == GAMMA and not is_fixed[tau_index] and bool(parameters[tau_index] == lower_bounds[tau_index])
        )
    for j in range(len(parameters)):
        parameters[j] = nested_estimate[j]
    for group in groups:
        if group.count_sum > 0.0 and family == GAMMA:
            rate = group.count_sum / group.size_sum
            moment_phi = group.pair_sum / (rate * rate * group.squared_size_sum) - 1.0
            phi = max(moment_phi if start_index == 0 else 2.0 * group.n_cells / group.n_detected, min_phi)
            parameters[group.tau_index] = math.log1p(group.count_scale * phi)
            is_fixed[group.tau_index] = False
        elif group.count_sum > 0.0 and group.n_detected < group.n_cells - 0.5:
            # Along the ridge, ρ + ln(1 + φ) is constant. At `max_rho`, the atom at zero explains all zero counts.
            ridge_length = math.log1p(math.expm1(nested_estimate[group.tau_index]) / group.count_scale)
            max_rho = math.log(group.n_cells / group.n_detected)
            rho = RIDGE_STARTS[start_index] * min(max_rho, max(ridge_length, 0.5 * start_index))
            parameters[group.rho_index] = rho
            is_fixed[group.rho_index] = False
            needs_search = True
            parameters[group.tau_index] = math.log1p(group.count_scale * max(math.expm1(ridge_length - rho), 0.0))
    return needs_search
