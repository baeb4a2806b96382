"""The gradient and the curvature of Σ w ln f in the masses of a mixture.

For each row, w is its weight, k its likelihood under one component, and f its marginal likelihood.
"""

from typing import NamedTuple

from ...._core.jit import noinline, nonallocating
from ...._core.jit.simd import LANES, broadcast, load, store, sum_each_vector, sum_lanes
from ...._core.numerics.newton import QuadraticModel
from ...._core.types import Floats, Ints

# Rows are processed in chunks that fit in the CPU cache, and in which most components are negligible.
CHUNK_ROWS = 256
# A component is active in a chunk, and enters the curvature, if the chunk adds more than this to its gradient.
MIN_ACTIVE_GRADIENT = 1e-6


class ChunkBuffers(NamedTuple):
    """Buffers for the components that are active in one chunk of rows."""

    active_indices: Ints
    scaled_likelihoods: Floats  # k √w / f, active components x rows
    gram: Floats  # the Gram matrix of `scaled_likelihoods`


@nonallocating
def add_derivatives(
    likelihoods: Floats,
    n_components: int,
    sqrt_weight: Floats,
    row_scale: Floats,
    buffers: ChunkBuffers,
    model: QuadraticModel,
) -> None:
    """Add Σ k w/f to `model.gradient` and set `model.curvature` to Σ k k' w/f², where `row_scale` is √w / f."""
    noinline()
    curvature = model.curvature
    active_indices, scaled_likelihoods, gram = buffers
    zero = broadcast(0.0)
    for j in range(n_components):
        for k in range(0, j + 1, LANES):
            store(curvature[j], k, zero)
    for start in range(0, len(sqrt_weight), CHUNK_ROWS):
        n_rows = min(CHUNK_ROWS, len(sqrt_weight) - start)
        n_active = 0
        for j in range(n_components):
            likelihood = likelihoods[j]
            out = scaled_likelihoods[n_active]
            gradient_lanes = zero
            for r in range(0, n_rows, LANES):
                value = load(row_scale, start + r) * load(likelihood, start + r)
                gradient_lanes = gradient_lanes + load(sqrt_weight, start + r) * value
                store(out, r, value)
            chunk_gradient = sum_lanes(gradient_lanes)
            model.gradient[j] = model.gradient[j] + chunk_gradient
            active_indices[n_active] = j
            n_active += int(abs(chunk_gradient) > MIN_ACTIVE_GRADIENT)
        # The Gram matrix is computed in register blocks of two components (u, v) by four (a, b, c, d).
        for j in range(0, n_active, 2):
            u_values = scaled_likelihoods[j]
            v_values = scaled_likelihoods[min(j + 1, n_active - 1)]
            for k in range(0, j + 2, LANES):
                a_values = scaled_likelihoods[k]
                b_values = scaled_likelihoods[min(k + 1, n_active - 1)]
                c_values = scaled_likelihoods[min(k + 2, n_active - 1)]
                d_values = scaled_likelihoods[min(k + 3, n_active - 1)]
                ua = ub = uc = ud = va = vb = vc = vd = zero
                for r in range(0, n_rows, LANES):
                    u = load(u_values, r)
                    v = load(v_values, r)
                    a = load(a_values, r)
                    b = load(b_values, r)
                    c = load(c_values, r)
                    d = load(d_values, r)
                    ua = ua + u * a
                    ub = ub + u * b
                    uc = uc + u * c
                    ud = ud + u * d
                    va = va + v * a
                    vb = vb + v * b
                    vc = vc + v * c
                    vd = vd + v * d
                store(gram[j], k, sum_each_vector(ua, ub, uc, ud))
                store(gram[j + 1], k, sum_each_vector(va, vb, vc, vd))
        for j in range(n_active):
            for k in range(j + 1):
                curvature[active_indices[j], active_indices[k]] += gram[j, k]
    for j in range(n_components):
        for k in range(j):
            curvature[k, j] = curvature[j, k]
