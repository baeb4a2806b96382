"""exp and log as inlined polynomials.

Numba calls the C library for these, which stops a loop from vectorizing and costs about eight times more.
The polynomials are evaluated by Estrin's scheme, which shortens the chain of dependent operations.
"""

import numpy as np

from ..jit import scalar

LOG2_E = 1.4426950408889634
LN2_HIGH = 0.6931471803691238  # its low bits are zero, so multiples of it are exact
LN2_LOW = 1.9082149292705877e-10
MANTISSA_BITS = 52
EXPONENT_BIAS = 1023
ROUNDING_SHIFT = 1.5 * 2.0**MANTISSA_BITS  # adding it leaves the nearest integer in the low bits
SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
MAX_EXPONENT = 700.0


@scalar
def exp(x: float) -> float:
    """Return e^x to 2 ulp; it is 0 below -700 and saturates above 700."""
    clipped = min(max(x, -MAX_EXPONENT), MAX_EXPONENT)
    shifted = clipped * LOG2_E + ROUNDING_SHIFT
    k = shifted - ROUNDING_SHIFT
    r = clipped - k * LN2_HIGH - k * LN2_LOW
    r2 = r * r
    r4 = r2 * r2
    low_terms = (1 / 2 + r * (1 / 6)) + r2 * (1 / 24 + r * (1 / 120))
    middle_terms = (1 / 720 + r * (1 / 5040)) + r2 * (1 / 40320 + r * (1 / 362880))
    high_terms = (1 / 3628800 + r * (1 / 39916800)) + r2 * (1 / 479001600)
    exponent = (np.float64(shifted).view(np.int64) + EXPONENT_BIAS) & 0x7FF
    two_to_k = np.int64(exponent << MANTISSA_BITS).view(np.float64)
    value = (1.0 + (r + r2 * (low_terms + r4 * (middle_terms + r4 * high_terms)))) * two_to_k
    return value if x > -MAX_EXPONENT else 0.0


@scalar
def log(x: float) -> float:
    """Return ln x to 2 ulp for positive normal x; ln 0 is about -709."""
    bits = np.float64(x).view(np.int64)
    k = (bits - SQRT_HALF_BITS) >> MANTISSA_BITS
    mantissa = np.int64(bits - (k << MANTISSA_BITS)).view(np.float64)
    z = (mantissa - 1.0) / (mantissa + 1.0)
    y = z * z
    y2 = y * y
    low_terms = (1 / 3 + y * (1 / 5)) + y2 * (1 / 7 + y * (1 / 9))
    high_terms = (1 / 11 + y * (1 / 13)) + y2 * ((1 / 15 + y * (1 / 17)) + y2 * (1 / 19))
    atanh = z + z * y * (low_terms + y2 * y2 * high_terms)
    exponent = np.float64(np.int32(k))
    return exponent * LN2_HIGH + (2.0 * atanh + exponent * LN2_LOW)


@scalar
def count_trailing_zeros(bits: int) -> int:
    """Return the index of the lowest set bit of the positive integer `bits`."""
    return int(np.float64(bits & -bits).view(np.int64) >> MANTISSA_BITS) - EXPONENT_BIAS


@scalar
def log1p(x: float) -> float:
    """Return ln(1 + x), accurate for small x."""
    rounded = 1.0 + x
    return log(rounded) + (x - (rounded - 1.0)) * (1.0 / rounded)  # most callers need that reciprocal too
