"""Bounded Newton steps for many small problems at once: one per cell, or one per gene."""

import numpy as np
from numpy.typing import NDArray

from ...._core.jit import kernel, nonallocating
from ...._core.jit.simd import allocate_aligned
from ...._core.types import Floats
from ..sparse_likelihood import Float32s

N_LANES = 64  # problems that are solved together, one per lane, so that every loop vectorizes
MAX_ACTIVE_SET_UPDATES = 12
# Curvatures are float32 sums, and may be singular. Adding this fraction of the diagonal makes them positive definite.
JITTER = 1e-5
MIN_PIVOT = 1e-12
BOUND_PENALTY_RATIO = 1e14  # the quadratic penalty that fixes a variable at its bound, relative to its curvature


def pack_outer_products(matrix: NDArray[np.floating]) -> Float32s:
    """Return the packed lower triangle of each row's outer product. Weighted sums of these are curvatures."""
    size = matrix.shape[1]
    products = allocate_aligned(len(matrix), size * (size + 1) // 2, np.float32)
    _write_outer_products(np.ascontiguousarray(matrix, dtype=np.float64), products)
    return products


@kernel
def _write_outer_products(matrix: Floats, products: Float32s) -> None:
    for row in range(len(matrix)):
        for a in range(matrix.shape[1]):
            for b in range(a + 1):
                products[row, a * (a + 1) // 2 + b] = matrix[row, a] * matrix[row, b]


def compute_newton_steps(gradients: Floats, curvatures: Float32s, diagonals: Floats, min_steps: Floats) -> Floats:
    """Maximize g′d − d′(H + D)d / 2 over d ≥ `min_steps` in each row.

    `curvatures` has each H as a packed lower triangle, and `diagonals` has the diagonal of each D.
    """
    steps = np.empty(gradients.shape)
    gradients, diagonals, min_steps = np.array(np.broadcast_arrays(gradients, diagonals, min_steps))
    _write_newton_steps(gradients, curvatures, diagonals, min_steps, steps)
    return steps


@kernel
def _write_newton_steps(
    gradients: Floats, curvatures: Float32s, diagonals: Floats, min_steps: Floats, steps: Floats
) -> None:
    n_rows, size = steps.shape
    hessian = np.empty((size, size, N_LANES))
    cholesky = np.empty((size, size, N_LANES))
    shape = (size, N_LANES)
    gradient = np.empty(shape)
    min_step = np.empty(shape)
    bound_penalty = np.empty(shape)  # 0 for a free variable
    step = np.empty(shape)
    residual = np.empty(shape)
    for first_row in range(0, n_rows, N_LANES):
        for lane in range(N_LANES):
            row = min(first_row + lane, n_rows - 1)
            for a in range(size):
                for b in range(a + 1):
                    hessian[a, b, lane] = curvatures[row, a * (a + 1) // 2 + b]
                hessian[a, a, lane] = hessian[a, a, lane] * (1 + JITTER) + diagonals[row, a] + MIN_PIVOT
                gradient[a, lane] = gradients[row, a]
                min_step[a, lane] = min_steps[row, a]
                is_fixed = gradient[a, lane] < hessian[a, a, lane] * min_step[a, lane]
                bound_penalty[a, lane] = BOUND_PENALTY_RATIO * hessian[a, a, lane] if is_fixed else 0.0
        for _ in range(MAX_ACTIVE_SET_UPDATES):
            _factorize_cholesky(hessian, bound_penalty, cholesky)
            _solve_cholesky(cholesky, gradient, bound_penalty, min_step, step)
            if _update_active_set(hessian, gradient, min_step, step, bound_penalty, residual) == 0:
                break
        for lane in range(min(N_LANES, n_rows - first_row)):
            for a in range(size):
                steps[first_row + lane, a] = max(step[a, lane], min_step[a, lane])


@nonallocating
def _subtract_product(target: Floats, left: Floats, right: Floats) -> None:
    for lane in range(len(target)):
        target[lane] -= left[lane] * right[lane]


@nonallocating
def _factorize_cholesky(hessian: Floats, bound_penalty: Floats, cholesky: Floats) -> None:
    """Factorize `hessian` + diag(`bound_penalty`). The diagonal of `cholesky` holds reciprocals."""
    size, n_lanes = bound_penalty.shape
    for a in range(size):
        for b in range(a + 1):
            entry = cholesky[a, b]
            for lane in range(n_lanes):
                entry[lane] = hessian[a, b, lane]
            for c in range(b):
                _subtract_product(entry, cholesky[a, c], cholesky[b, c])
            if b < a:
                for lane in range(n_lanes):
                    entry[lane] *= cholesky[b, b, lane]
            else:
                for lane in range(n_lanes):
                    pivot = max(entry[lane], JITTER / 2 * hessian[a, a, lane])
                    entry[lane] = 1.0 / np.sqrt(pivot + bound_penalty[a, lane])


@nonallocating
def _solve_cholesky(cholesky: Floats, gradient: Floats, bound_penalty: Floats, min_step: Floats, step: Floats) -> None:
    """Write `step` by forward and back substitution."""
    size, n_lanes = step.shape
    for a in range(size):
        for lane in range(n_lanes):
            penalty = bound_penalty[a, lane]
            step[a, lane] = gradient[a, lane] + (penalty * min_step[a, lane] if penalty else 0.0)
        for b in range(a):
            _subtract_product(step[a], cholesky[a, b], step[b])
        for lane in range(n_lanes):
            step[a, lane] *= cholesky[a, a, lane]
    for a in range(size - 1, -1, -1):
        for b in range(a + 1, size):
            _subtract_product(step[a], cholesky[b, a], step[b])
        for lane in range(n_lanes):
            step[a, lane] *= cholesky[a, a, lane]


@nonallocating
def _update_active_set(
    hessian: Floats, gradient: Floats, min_step: Floats, step: Floats, bound_penalty: Floats, residual: Floats
) -> int:
    """Fix the variables that violate their bounds, free those whose gradient points inward, and count the changes."""
    size, n_lanes = step.shape
    n_changes = 0
    for a in range(size):
        for lane in range(n_lanes):
            residual[a, lane] = gradient[a, lane]
        for b in range(size):
            _subtract_product(residual[a], hessian[max(a, b), min(a, b)], step[b])
        for lane in range(n_lanes):
            was_fixed = bound_penalty[a, lane] > 0
            is_fixed = residual[a, lane] < 0 if was_fixed else step[a, lane] < min_step[a, lane]
            n_changes += is_fixed != was_fixed
            bound_penalty[a, lane] = BOUND_PENALTY_RATIO * hessian[a, a, lane] if is_fixed else 0.0
    return n_changes
