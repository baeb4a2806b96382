"""The measurement model: x | μ is Poisson, or negative binomial with dispersion θ > 0.

Negative binomial measurement is Poisson measurement of μ·b, where the measurement noise b is Gamma with mean 1 and
variance θ. No other module depends on the form of p(x | μ).
"""

import math

import numpy as np

from .._core.jit import nonallocating, scalar
from .._core.numerics.elementary import exp, log, log1p
from .._core.types import Floats

SERIES_THRESHOLD = 1e-3  # below it, `compute_log1p_ratios` uses Taylor series
N_DIRECT_TERMS = 16  # from this term on, the Euler-Maclaurin formula is accurate to 1e-9
STIRLING_THRESHOLD = 30.0  # above this Gamma shape, ln Γ uses Stirling's series
HALF_LOG_TWO_PI = 0.9189385332046728


@scalar
def unnormalized_log_pmf(x: float, log_mean: float, mean: float, theta: float) -> float:
    """Return the terms of ln p(x | μ) that depend on μ."""
    if theta == 0.0:
        return x * log_mean - mean
    return x * log_mean - (x + 1.0 / theta) * log1p(theta * mean)


@scalar
def compute_count_sd(mean: float, theta: float) -> float:
    """Return the standard deviation of a count."""
    return math.sqrt(mean * (1.0 + theta * mean))


def to_stabilized_scale(mean: Floats, theta: float) -> Floats:
    """Apply the variance-stabilizing transformation, under which a count has a standard deviation of 1."""
    return 2 * np.arcsinh(np.sqrt(theta * mean)) / np.sqrt(theta) if theta else 2 * np.sqrt(mean)


@nonallocating
def find_mean_bound(x: float, theta: float, loglik_drop: float, direction: float) -> float:
    """Return a μ beyond which ln p(x | μ) is at least `loglik_drop` below its maximum, which is at μ = x.

    `direction` is -1 for the lower bound and +1 for the upper bound.
    """
    if x == 0.0:
        return 0.0 if direction < 0.0 else loglik_drop if theta == 0.0 else math.expm1(theta * loglik_drop) / theta
    log_x = log(x)
    target = unnormalized_log_pmf(x, log_x, x, theta) - loglik_drop
    log_mean = log_x + direction * log1p(math.sqrt(2.0 * loglik_drop) * compute_count_sd(x, theta) / x)
    # The log likelihood is concave in ln μ, so Newton's iterates stay outside the exact bound.
    for _ in range(2):
        mean = exp(log_mean)
        log_mean -= (unnormalized_log_pmf(x, log_mean, mean, theta) - target) * (1.0 + theta * mean) / (x - mean)
    return exp(log_mean)


@scalar
def compute_log1p_ratios(y: float) -> tuple[float, float, float, float, float]:
    """Return L = ln(1 + y), q = 1/(1 + y), A = L/y, B = -A' and C = B', all accurate down to y = 0."""
    q = 1.0 / (1.0 + y)
    logarithm = log1p(y)
    inverse = 1.0 / max(y, SERIES_THRESHOLD)
    is_small = y < SERIES_THRESHOLD
    a = 1.0 - y * (1 / 2 - y * (1 / 3 - y * (1 / 4 - y * 0.2))) if is_small else logarithm * inverse
    b = 1 / 2 - y * (2 / 3 - y * (3 / 4 - y * (4 / 5))) if is_small else (a - q) * inverse
    c = -2 / 3 + y * (3 / 2 - y * (12 / 5 - y * (10 / 3))) if is_small else (q * q - 2.0 * b) * inverse
    return logarithm, q, a, b, c


@nonallocating
def log_rising_factorial(start: float, stop: float, phi: float) -> tuple[float, float, float]:
    """Return Σ ln(1 + jφ) over `start` ≤ j < `stop`, and its first two derivatives in φ."""
    product = 1.0
    derivative = 0.0
    second_derivative = 0.0
    j = start
    while j < stop and (j < N_DIRECT_TERMS or stop - start <= 4):
        product *= 1.0 + j * phi
        ratio = j / (1.0 + j * phi)
        derivative += ratio
        second_derivative -= ratio * ratio
        j += 1.0
    value = log(product)
    if j < stop:
        # The remaining terms, by the Euler-Maclaurin formula.
        for t, sign in ((stop - 0.5, 1.0), (j - 0.5, -1.0)):
            logarithm, q, a, b, c = compute_log1p_ratios(t * phi)
            slope = phi * q
            value += sign * (t * (logarithm + a - 1.0) - slope / 24.0 + 7 / 2880 * slope * slope * slope)
            derivative += sign * (t * t * (q - b) - q * q / 24.0)
            second_derivative += sign * (t * q * q * q / 12.0 - t * t * t * (q * q + c))
    return value, derivative, second_derivative


@nonallocating
def sum_log_rising_factorials(x: Floats, weight: Floats, phi: float) -> tuple[float, float, float]:
    """Return the weighted sum of `log_rising_factorial` from 0 to each of the ascending counts `x`."""
    value = 0.0
    derivative = 0.0
    second_derivative = 0.0
    tail_weight = 0.0
    for r in range(len(x) - 1, -1, -1):
        tail_weight += weight[r]
        previous_count = max(x[r - 1], 1.0) if r > 0 else 1.0
        if x[r] > previous_count:
            term, term_derivative, term_second_derivative = log_rising_factorial(previous_count, x[r], phi)
            value = value + tail_weight * term
            derivative = derivative + tail_weight * term_derivative
            second_derivative = second_derivative + tail_weight * term_second_derivative
    return value, derivative, second_derivative


@nonallocating
def sum_log_factorials(x: Floats, weight: Floats) -> float:
    """Return the weighted sum of ln x! over the ascending counts `x`."""
    total = 0.0
    log_factorial = 0.0
    for r in range(len(x)):
        if r == 0 or x[r] != x[r - 1]:
            log_factorial = math.lgamma(x[r] + 1.0)
        total += weight[r] * log_factorial
    return total


@scalar
def max_noise_logpdf(theta: float) -> float:
    """Return the log density of ln b, for measurement noise b, at its mode ln b = 0."""
    if theta * STIRLING_THRESHOLD < 1.0:
        return -0.5 * math.log(theta) - HALF_LOG_TWO_PI - theta / 12.0 + theta * theta * theta / 360.0
    return -(math.log(theta) + 1.0) / theta - math.lgamma(1.0 / theta)


@scalar
def relative_noise_logpdf(log_b: float, b: float, theta: float) -> float:
    """Return the log density of ln b minus its maximum."""
    return (log_b + (1.0 - b)) / theta
