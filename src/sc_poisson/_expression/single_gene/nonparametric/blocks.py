"""A block-coordinate Newton step for mixtures of many hundreds of components, which very large counts require.

The cost of the full step is cubic in the number of components. A component interacts only with its neighbors in λ,
so one sweep over overlapping blocks of neighbors gains nearly as much.
"""

from ...._core.jit import noinline, nonallocating, to_nonliteral
from ...._core.numerics.newton import QuadraticModel, solve_newton_step
from ...._core.types import Floats, Ints

BLOCK_SIZE = 256
BLOCK_OVERLAP = 32


@nonallocating
def solve_step_by_blocks(
    model: QuadraticModel, n_components: int, location: Floats, order: Ints, block_model: QuadraticModel
) -> float:
    """Approximate `solve_newton_step` for `n_components` > `BLOCK_SIZE`. `order` and `block_model` are buffers."""
    noinline()
    for j in range(n_components):  # insertion sort by location
        k = j
        while k > 0 and location[order[k - 1]] > location[j]:
            order[k] = order[k - 1]
            k = k - 1
        order[k] = j
        model.step[j] = 0.0
    for start in range(0, n_components - BLOCK_OVERLAP, BLOCK_SIZE - BLOCK_OVERLAP):
        members = order[min(start, n_components - BLOCK_SIZE) :]
        for i in range(BLOCK_SIZE):
            j = members[i]
            gradient = model.gradient[j]
            for k in range(n_components):
                gradient -= model.curvature[j, k] * model.step[k]
            block_model.gradient[i] = gradient
            block_model.slack[i] = model.slack[j] + model.step[j]
            for k in range(BLOCK_SIZE):
                block_model.curvature[i, k] = model.curvature[j, members[k]]
        if solve_newton_step(block_model, to_nonliteral(BLOCK_SIZE)) > 0.0:
            for i in range(BLOCK_SIZE):
                # The step is derived from the new mass, so that a mass on its bound is exactly 0.
                new_mass = max(block_model.slack[i] + block_model.step[i], 0.0)
                model.step[members[i]] = new_mass - model.slack[members[i]]
    slope = 0.0
    for j in range(n_components):
        slope += model.gradient[j] * model.step[j]
    return slope
