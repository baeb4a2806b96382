"""Distribution functions under one component, for one cell. The lower tail of a count x is P(X < x)."""

import math

import numpy as np

from ..._core.jit import noinline, nonallocating
from ..._core.numerics.elementary import exp, log
from ..._measurement.noise import log_rising_factorial, max_noise_logpdf, relative_noise_logpdf, unnormalized_log_pmf
from .quadrature import MAX_LOG_DROP, integrate_likelihood
from .workspace import LOG_ZERO

SERIES_TOLERANCE = 1e-12
# The lower tail rounds to 0 for a count below its mean with a smaller ln p(x) than the first, and to 1 for a count
# above its mean with a smaller ln p(x) than the second.
MIN_LOG_PMF_BELOW_MEAN = -600.0
MIN_LOG_PMF_ABOVE_MEAN = -50.0
# The number of terms of a sum grows with the count. Above this count, quadrature is faster.
MAX_SUMMED_COUNT = 500.0
# The trapezoid rule over a Gamma factor has nodes this many standard deviations apart, or closer if it is skewed.
TRAPEZOID_SPACING = 0.7


@nonallocating
def log_gamma_cdf(a: float, t: float) -> float:
    """Return the logarithm of the regularised lower incomplete gamma function, P(a, t)."""
    if t <= 0.0:
        return LOG_ZERO
    if a > MAX_SUMMED_COUNT:
        zero = np.float64(0.0)
        return integrate_likelihood(zero, zero, zero, a, np.float64(1.0), zero, t)[0] - math.lgamma(a)
    log_scale = a * log(t) - t - math.lgamma(a)
    k = 1.0
    if t < a + 1.0:
        term = 1.0 / a
        total = term
        while term > SERIES_TOLERANCE * total:
            term *= t / (a + k)
            total = total + term
            k = k + 1.0
        return log_scale + log(total)
    # Legendre's continued fraction for the upper tail, as a sum of the differences of its convergents.
    denominator = t + 1.0 - a
    ratio = 1.0 / denominator
    term = ratio
    total = ratio
    while abs(term) > SERIES_TOLERANCE * total:
        denominator += 2.0
        ratio = 1.0 / (denominator + k * (a - k) * ratio)
        term *= denominator * ratio - 1.0
        total = total + term
        k = k + 1.0
    return math.log1p(-exp(log_scale) * total)


@nonallocating
def _compute_log_constant(x: float, log_factorial: float, phi: float) -> float:
    """Return the terms of a negative binomial ln p(x) that `unnormalized_log_pmf` omits."""
    return (log_rising_factorial(np.float64(1.0), x, phi)[0] if phi > 0.0 else 0.0) - log_factorial


@nonallocating
def _integrate_tail_decrease(x: float, log_constant: float, phi: float, low: float, high: float) -> tuple[float, float]:
    """Return the decrease of P(X < x) as the mean m goes from `low` to `high`, and the average of m weighted by it.

    The derivative of P(X < x) in ln m is -x p(x | m).
    """
    zero = np.float64(0.0)
    log_integral, mean, _ = integrate_likelihood(x, np.float64(1.0), phi, zero, zero, low, high)
    return x * exp(log_constant + log_integral), mean


@nonallocating
def _compute_lower_tail(x: float, log_constant: float, m: float, phi: float) -> tuple[float, float]:
    """Return P(X < x) and P(X = x), for x > 0 and a negative binomial count of mean `m` and dispersion `phi`."""
    noinline()
    log_pmf = unnormalized_log_pmf(x, log(m), m, phi) + log_constant
    if log_pmf < (MIN_LOG_PMF_ABOVE_MEAN if x > m else MIN_LOG_PMF_BELOW_MEAN):
        return 1.0 if x > m else 0.0, 0.0
    pmf = exp(log_pmf)
    if x > MAX_SUMMED_COUNT:
        if m > x and phi <= 1.0:  # integrate the smaller tail, unless it decays too slowly
            return _integrate_tail_decrease(x, log_constant, phi, m, m * math.exp(MAX_LOG_DROP))[0], pmf
        return 1.0 - _integrate_tail_decrease(x, log_constant, phi, np.float64(0.0), m)[0], pmf
    term = pmf
    lower_tail = 0.0
    k = x
    odds = (1.0 + m * phi) / m
    while k > 0.0 and (term > SERIES_TOLERANCE * lower_tail or k > m * (1.0 - phi)):
        term *= k * odds / (1.0 + (k - 1.0) * phi)
        lower_tail += term
        k -= 1.0
    return lower_tail, pmf


@nonallocating
def compute_gamma_lower_tail(x: float, log_factorial: float, m: float, phi: float, theta: float) -> float:
    """Return P(X < x) for a Poisson count whose mean is `m` times Gamma factors with variances `phi` and `theta`.

    The factor with the larger variance is integrated in closed form. The result is smooth on the scale of the other.
    """
    noinline()
    min_variance = min(phi, theta)
    max_variance = max(phi, theta)
    log_constant = _compute_log_constant(x, log_factorial, max_variance)
    if min_variance == 0.0:
        return _compute_lower_tail(x, log_constant, m, max_variance)[0]
    spacing = TRAPEZOID_SPACING / math.sqrt(4.0 + 1.0 / min_variance + 1.0 / (max_variance + 1.0 / x))
    total = 0.0
    for step in (spacing, -spacing):
        log_factor = min(step, 0.0)
        log_weight = 0.0
        while log_weight > -MAX_LOG_DROP:
            factor = exp(log_factor)
            log_weight = relative_noise_logpdf(log_factor, factor, min_variance)
            total += exp(log_weight) * _compute_lower_tail(x, log_constant, m * factor, max_variance)[0]
            log_factor += step
    return total * spacing * exp(max_noise_logpdf(min_variance))


@nonallocating
def compute_uniform_lower_tail(x: float, log_factorial: float, low: float, high: float, theta: float) -> float:
    """Return P(X < x) for a count whose mean is U(`low`, `high`)."""
    log_constant = _compute_log_constant(x, log_factorial, theta)
    tail_at_high, pmf_at_high = _compute_lower_tail(x, log_constant, high, theta)
    if theta > 0.0 or x > MAX_SUMMED_COUNT:
        decrease, mean = _integrate_tail_decrease(x, log_constant, theta, low, high)
        return tail_at_high + decrease * (mean - low) / (high - low)
    tail_at_low, pmf_at_low = _compute_lower_tail(x, log_constant, low, theta)
    return ((high - x) * tail_at_high - (low - x) * tail_at_low - x * (pmf_at_high - pmf_at_low)) / (high - low)
