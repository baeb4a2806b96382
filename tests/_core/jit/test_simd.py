"""SIMD vectors in compiled code."""

import numba
import numpy as np

from sc_poisson._core.jit import simd


def test_vector_operations_match_array_operations():
    @numba.njit
    def compute(values, out):
        a = simd.load(values, 1)
        b = simd.load(values, 5)
        simd.store(out, 1, simd.sum_each_vector(a + b, 2.0 - a, a * b, simd.broadcast(3.0) / b))
        return simd.sum_lanes(a), simd.compare_lanes(a, b)

    values = np.array([9.0, 1, 7, 3, 8, 2, 4, 5, 6])
    out = np.zeros(6)
    assert compute(values, out) == (19, 0b1010)
    np.testing.assert_allclose(out, [0, 36, -11, 93, 3.35, 0])
