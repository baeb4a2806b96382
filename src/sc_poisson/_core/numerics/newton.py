"""Newton's method under lower bounds: an active-set solver for the step, and a backtracking line search."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ..jit import allocator, inline, noinline, nonallocating, scalar, to_nonliteral
from ..types import Bools, Floats, Ints

# The range of the ridge that makes the curvature positive definite, relative to its diagonal.
MIN_RIDGE = 1e-11
MAX_RIDGE = 1e12
# A variable is released from its bound only for a gain in log likelihood above this.
MIN_RELEASE_GAIN = 1e-16
ARMIJO_CONSTANT = 1e-4
MAX_HALVINGS = 30


class QuadraticModel(NamedTuple):
    """The model g'd - d'Hd/2 of an objective, its maximizer d ≥ -slack, and the buffers of the active-set solver."""

    curvature: Floats  # H, the negative Hessian, in both triangles; a zero on the diagonal fixes that variable
    gradient: Floats  # g
    slack: Floats  # the distance of each variable from its lower bound
    step: Floats  # d
    cholesky: Floats  # the Cholesky factor of H for the free variables, with reciprocals on its diagonal
    free_indices: Ints  # unsigned, so that Numba omits the check for negative indices
    residual: Floats  # g - Hd
    direction: Floats  # the unconstrained update of d, for each of `free_indices`


class NewtonState(NamedTuple):
    """The state of `maximize`."""

    parameters: Floats
    lower_bounds: Floats
    is_fixed: Bools
    accepted_parameters: Floats  # the last point that the line search accepted
    model: QuadraticModel


@allocator
def allocate_quadratic(size: int) -> QuadraticModel:
    """Allocate a model for up to `size` variables."""
    matrices = np.empty((2, size, size))
    vectors = np.empty((5, size))
    free_indices = np.empty(size, np.uint32)
    return QuadraticModel(
        matrices[0], vectors[0], vectors[1], vectors[2], matrices[1], free_indices, vectors[3], vectors[4]
    )


@allocator
def allocate_search(size: int) -> NewtonState:
    """Allocate the state of a search over exactly `size` parameters."""
    return NewtonState(
        np.empty(size), np.empty(size), np.empty(size, np.bool_), np.empty(size), allocate_quadratic(size)
    )


@inline
def maximize(
    evaluate: Callable[..., float],
    problem: Any,
    state: NewtonState,
    max_steps: int,
    max_change: float,
    tolerance: float,
) -> float:
    """Find a local maximum from `state.parameters`, and return its value. It is the last point evaluated.

    `evaluate(problem, state)` returns the objective, and fills the gradient and the curvature of `state.model`.
    A step changes no parameter by more than `max_change`. The search converges when g'd is below `tolerance`.
    """
    parameters, lower_bounds, is_fixed, accepted_parameters, model = state
    value = -math.inf
    slope = 0.0
    step_length = 1.0
    n_halvings = 0
    is_exhausted = False
    for n_steps in range(1, max_steps + 2):
        trial_value = evaluate(problem, state)
        if is_exhausted or trial_value >= value + ARMIJO_CONSTANT * step_length * slope:
            for j in range(len(parameters)):
                accepted_parameters[j] = parameters[j]
                model.slack[j] = 0.0 if is_fixed[j] else parameters[j] - lower_bounds[j]
                if is_fixed[j]:
                    model.curvature[j, j] = 0.0
            value = trial_value
            slope = solve_newton_step(model, len(parameters))
            step_length = 1.0
            n_halvings = 0
            # A gain that is tiny relative to `value` is lost to rounding.
            if is_exhausted or slope < tolerance + 1e-15 * abs(value):
                break
            for j in range(len(parameters)):
                step_length = min(step_length, max_change / abs(model.step[j]) if model.step[j] != 0.0 else 1.0)
        else:
            step_length = step_length / 2.0
            n_halvings = n_halvings + 1
        # At either limit, return to the accepted point and evaluate it once more.
        is_exhausted = n_halvings > MAX_HALVINGS or n_steps == max_steps
        for j in range(len(parameters)):
            change = 0.0 if is_exhausted else step_length * model.step[j]
            parameters[j] = lower_bounds[j] if change <= -model.slack[j] < 0.0 else accepted_parameters[j] + change
    return value


@nonallocating
def solve_newton_step(model: QuadraticModel, size: int) -> float:
    """Fill `model.step` for the first `size` variables, and return the slope g'd. An indefinite H gets a ridge."""
    noinline()
    ridge = MIN_RIDGE
    while ridge < MAX_RIDGE:
        if _solve_active_set(model, size, ridge):
            slope = 0.0
            for j in range(size):
                slope += model.gradient[j] * model.step[j]
            return slope
        ridge *= 100.0 if ridge < 1e-4 else 4.0
    return 0.0


@inline
def _solve_active_set(model: QuadraticModel, size: int, ridge: float) -> bool:
    """Fill `model.step` by the active-set method. Return False if H with this `ridge` is not positive definite."""
    curvature, gradient, slack, step, cholesky, free_indices, residual, direction = model
    n_free = to_nonliteral(0)
    for j in range(size):
        step[j] = 0.0
        residual[j] = gradient[j]
        if curvature[j, j] != 0.0 and (slack[j] > 0.0 or gradient[j] > 0.0):
            free_indices[n_free] = j
            if not _extend_cholesky(curvature, cholesky, free_indices, n_free, ridge):
                return False
            n_free += 1
    for _ in range(4 * size + 8):
        _solve_cholesky(cholesky, free_indices, n_free, residual, direction)
        step_length = 1.0
        blocking_index = -1
        for i in range(n_free):
            remaining_slack = step[free_indices[i]] + slack[free_indices[i]]
            if remaining_slack + step_length * direction[i] < 0.0:
                step_length = max(0.0, -remaining_slack / direction[i])
                blocking_index = i
        for i in range(n_free):
            step[free_indices[i]] += step_length * direction[i]
            residual[free_indices[i]] *= 1.0 - step_length
        if blocking_index >= 0:
            step[free_indices[blocking_index]] = -slack[free_indices[blocking_index]]
            _remove_cholesky_row(cholesky, free_indices, n_free, blocking_index)
            n_free -= 1
            continue
        # Release the bound variable with the largest gain.
        best_gain = MIN_RELEASE_GAIN
        best_index = -1
        for j in range(size):
            if step[j] == -slack[j] and curvature[j, j] != 0.0:
                scale = abs(curvature[j, j])
                slope = gradient[j] - ridge * scale * step[j]
                for k in range(size):
                    slope -= curvature[j, k] * step[k]
                if slope > 0.0 and slope * slope > best_gain * scale and not _is_free(free_indices, n_free, j):
                    best_gain = slope * slope / scale
                    best_index = j
                    residual[j] = slope
        if best_index < 0:
            break
        free_indices[n_free] = best_index
        if not _extend_cholesky(curvature, cholesky, free_indices, n_free, ridge):
            return False
        n_free += 1
    return True


@scalar
def _is_free(free_indices: Ints, n_free: int, j: int) -> bool:
    is_free = False
    for i in range(n_free):
        is_free |= bool(free_indices[i] == j)
    return is_free


@nonallocating
def _extend_cholesky(curvature: Floats, cholesky: Floats, free_indices: Ints, row: int, ridge: float) -> bool:
    """Append the variable `free_indices[row]` to the factor. Return False if H is not positive definite."""
    j = free_indices[row]
    pivot = curvature[j, j] + ridge * abs(curvature[j, j])
    for i in range(row):
        value = curvature[j, free_indices[i]]
        for k in range(i):
            value -= cholesky[i, k] * cholesky[row, k]
        value *= cholesky[i, i]
        cholesky[row, i] = value
        pivot -= value * value
    if not pivot > 0.0:
        return False
    cholesky[row, row] = 1.0 / math.sqrt(pivot)
    return True


@scalar
def _solve_cholesky(cholesky: Floats, free_indices: Ints, n_free: int, residual: Floats, direction: Floats) -> None:
    """Solve H · `direction` = `residual` for the free variables, by forward and back substitution."""
    for i in range(n_free):
        value = residual[free_indices[i]]
        for k in range(i):
            value -= cholesky[i, k] * direction[k]
        direction[i] = value * cholesky[i, i]
    for i in range(n_free - 1, -1, -1):
        value = direction[i] * cholesky[i, i]
        direction[i] = value
        for k in range(i):
            direction[k] -= cholesky[i, k] * value


@scalar
def _remove_cholesky_row(cholesky: Floats, free_indices: Ints, n_free: int, row: int) -> None:
    """Remove the variable `free_indices[row]`, and restore the triangular form with Givens rotations."""
    for i in range(row, n_free - 1):
        a = cholesky[i + 1, i]
        b = 1.0 / cholesky[i + 1, i + 1]
        inverse_norm = 1.0 / math.sqrt(a * a + b * b)
        cosine = a * inverse_norm
        sine = b * inverse_norm
        for k in range(i + 2, n_free):
            left = cholesky[k, i]
            right = cholesky[k, i + 1]
            cholesky[k, i] = cosine * left + sine * right
            cholesky[k, i + 1] = cosine * right - sine * left
        for k in range(i):
            cholesky[i, k] = cholesky[i + 1, k]
        cholesky[i, i] = inverse_norm
        free_indices[i] = free_indices[i + 1]
