"""The likelihood and the posterior under one component of a mixture. Each function writes the first `n` lanes.

The terms of a component are the fields `log_mass`, `component_mean` and `component_variance`.
"""

import math

import numpy as np

from ..._core.jit import noinline, nonallocating, scalar
from ..._core.numerics.elementary import exp, log
from ..._measurement.noise import log_rising_factorial, max_noise_logpdf, unnormalized_log_pmf
from .cdf import SERIES_TOLERANCE, compute_gamma_lower_tail, compute_uniform_lower_tail, log_gamma_cdf
from .quadrature import TINY, integrate_likelihood
from .workspace import LOG_ZERO, Lanes

# A uniform over which the log likelihood changes by less than this is treated as an atom.
ATOM_TOLERANCE = 1e-3
# The series of a uniform has about √x terms. Above this count, quadrature is faster.
MAX_SERIES_COUNT = 10_000.0


@scalar
def _is_narrow(x: float, low: float, high: float) -> bool:
    """Return whether a uniform distribution of the mean count from `low` to `high` can be treated as an atom."""
    midpoint = (low + high) / 2.0
    return (high - low) * (abs(x - midpoint) + math.sqrt(x + 1.0)) <= ATOM_TOLERANCE * midpoint


@nonallocating
def _compute_gamma_terms(lanes: Lanes, n: int, mean: float, phi: float, theta: float) -> None:
    """Compute the terms of a Gamma, which is an atom if `phi` is 0. Either `phi` or `theta` must be 0."""
    for i in range(n):
        x = lanes.x[i]
        m = lanes.s[i] * mean
        log_mass = unnormalized_log_pmf(x, log(m), m, phi + theta)
        posterior_mean = mean * (1.0 + phi * x) / (1.0 + phi * m)
        has_zero_mass = ((m == 0.0) & (x > 0.0)) | ((phi == 0.0) & (mean > lanes.cutoff[i]))
        lanes.log_mass[i] = LOG_ZERO if has_zero_mass else log_mass
        lanes.component_mean[i] = posterior_mean
        lanes.component_variance[i] = posterior_mean * posterior_mean * phi / (1.0 + phi * x)
    count_term = 0.0
    for i in range(n if phi > 0.0 else 0):
        if i == 0 or lanes.x[i] != lanes.x[i - 1]:
            count_term = log_rising_factorial(np.float64(1.0), lanes.x[i], phi)[0]
        lanes.log_mass[i] += count_term
        if lanes.cutoff[i] < math.inf:
            posterior_rate = lanes.s[i] + 1.0 / (phi * mean)
            lanes.log_mass[i] += log_gamma_cdf(lanes.x[i] + 1.0 / phi, lanes.cutoff[i] * posterior_rate)


@nonallocating
def _compute_tail_moments(lanes: Lanes, n: int) -> None:
    """Integrate u^j u^x e^-u for j = 0, 1, 2: from 0 to t if t < x + 2, and otherwise from ∞ to t."""
    noinline()
    for i in range(n):
        lanes.term[i] = 1.0
        lanes.moment0[i] = 1.0
    k = 0.0
    n_unconverged = n
    while n_unconverged:
        n_unconverged = 0
        for i in range(n):
            # Two terms per division. Their ratio is t / (x + 4 + k) in the lower tail, and (x - k) / t in the upper.
            x = lanes.x[i]
            t = lanes.t[i]
            numerator, next_numerator = (t, t) if t < x + 2.0 else (x - k, x - k - 1.0)
            denominator, next_denominator = (x + 4.0 + k, x + 5.0 + k) if t < x + 2.0 else (t, t)
            common_factor = lanes.term[i] * numerator / (denominator * next_denominator)
            term = common_factor * next_numerator
            total = lanes.moment0[i] + common_factor * (next_denominator + next_numerator)
            lanes.term[i] = term if term > TINY else 0.0
            lanes.moment0[i] = total
            n_unconverged += int(term > SERIES_TOLERANCE * total)
        k += 2.0
    for i in range(n):
        a = lanes.x[i] + 1.0
        t = lanes.t[i]
        series = lanes.moment0[i]
        lower_tail2 = t * series / (a + 2.0)
        lower_tail1 = t * (1.0 + lower_tail2) / (a + 1.0)
        upper_tail1 = t + a * series
        lanes.moment0[i] = t * (1.0 + lower_tail1) / a if t < a + 1.0 else -series
        lanes.moment1[i] = t * lower_tail1 if t < a + 1.0 else -upper_tail1
        lanes.moment2[i] = t * t * lower_tail2 if t < a + 1.0 else -t * t - (a + 1.0) * upper_tail1
        lanes.log_scale[i] = lanes.x[i] * log(t) - t


@nonallocating
def _compute_uniform_terms(lanes: Lanes, n: int, lower: float, upper: float) -> None:
    """Compute the terms of U(`lower`, `upper`) for θ = 0. Each bound uses its smaller tail, to avoid cancellation."""
    for i in range(n):
        lanes.t[i] = lanes.s[i] * lower
        lanes.log_scale[i] = LOG_ZERO
        lanes.moment0[i] = 0.0
        lanes.moment1[i] = 0.0
        lanes.moment2[i] = 0.0
    if lower > 0.0:
        _compute_tail_moments(lanes, n)
    for i in range(n):
        lanes.lower_log_scale[i] = lanes.log_scale[i]
        lanes.lower_moment0[i] = lanes.moment0[i]
        lanes.lower_moment1[i] = lanes.moment1[i]
        lanes.lower_moment2[i] = lanes.moment2[i]
        lanes.t[i] = lanes.s[i] * max(min(upper, lanes.cutoff[i]), lower)
    _compute_tail_moments(lanes, n)
    for i in range(n):
        x = lanes.x[i]
        s = lanes.s[i]
        low = lanes.s[i] * lower
        high = lanes.t[i]
        width = min(upper, lanes.cutoff[i]) - lower
        # If the bounds use opposite tails, the complete integral from 0 to ∞ is added.
        complete = 1.0 if (low < x + 2.0) & (x + 2.0 <= high) else 0.0
        log_scale = lanes.log_factorial[i] if complete > 0.0 else max(lanes.lower_log_scale[i], lanes.log_scale[i])
        upper_scale = exp(lanes.log_scale[i] - log_scale)
        lower_scale = exp(lanes.lower_log_scale[i] - log_scale)
        moment0 = complete + upper_scale * lanes.moment0[i] - lower_scale * lanes.lower_moment0[i]
        moment1 = complete * (x + 1.0) + upper_scale * lanes.moment1[i] - lower_scale * lanes.lower_moment1[i]
        moment2 = (
            complete * (x + 1.0) * (x + 2.0) + upper_scale * lanes.moment2[i] - lower_scale * lanes.lower_moment2[i]
        )
        is_narrow = _is_narrow(x, low, high)
        midpoint = (low + high) / 2.0
        inverse_moment0 = 1.0 / max(moment0, TINY)
        inverse_size = 1.0 / max(s, TINY)
        mean = moment1 * inverse_moment0 * inverse_size
        variance = moment2 * inverse_moment0 * inverse_size * inverse_size - mean * mean
        log_mass = log((width if is_narrow else moment0 * inverse_size) / (upper - lower))
        log_mass += x * log(midpoint) - midpoint if is_narrow else log_scale
        lanes.log_mass[i] = LOG_ZERO if (width <= 0.0) | ((s == 0.0) & (x > 0.0)) else log_mass
        lanes.component_mean[i] = lower + width / 2.0 if is_narrow else min(max(mean, lower), upper)
        lanes.component_variance[i] = (
            width * width / 12.0 if is_narrow else min(max(variance, 0.0), width * width / 4.0)
        )


@nonallocating
def _compute_terms_by_quadrature(lanes: Lanes, n: int, lower: float, upper: float, phi: float, theta: float) -> None:
    """Compute the terms of a Gamma or a uniform by quadrature."""
    if phi > 0.0:
        shape = 1.0 / phi
        rate = 1.0 / (phi * lower)
        log_constant = max_noise_logpdf(phi) + shape * (1.0 - log(lower))
        lower = 0.0
        upper = math.inf
    else:
        shape = 1.0
        rate = 0.0
        log_constant = -log(upper - lower)
    for i in range(n):
        x = lanes.x[i]
        s = lanes.s[i]
        truncated_upper = min(upper, lanes.cutoff[i])
        if truncated_upper <= lower or (s == 0.0 and x > 0.0):
            lanes.log_mass[i] = LOG_ZERO
            lanes.component_mean[i] = lower
            lanes.component_variance[i] = 0.0
        else:
            log_integral, mean, variance = integrate_likelihood(x, s, theta, shape, rate, lower, truncated_upper)
            lanes.log_mass[i] = log_constant + log_integral
            lanes.component_mean[i] = mean
            lanes.component_variance[i] = variance


@nonallocating
def compute_posterior_terms(lanes: Lanes, n: int, lower: float, upper: float, phi: float, theta: float) -> None:
    """Compute the terms of any component, in closed form if one exists and is faster than quadrature."""
    if lower == upper and (phi == 0.0 or theta == 0.0):
        _compute_gamma_terms(lanes, n, lower, phi, theta)
    elif theta == 0.0 and lanes.x[n - 1] <= MAX_SERIES_COUNT:  # the counts are sorted
        _compute_uniform_terms(lanes, n, lower, upper)
    else:
        _compute_terms_by_quadrature(lanes, n, lower, upper, phi, theta)


@nonallocating
def compute_lower_tail_terms(lanes: Lanes, n: int, lower: float, upper: float, phi: float, theta: float) -> None:
    """Write the component's P(X < x) to `component_mean`, so that `mixture_mean` becomes that of the mixture."""
    for i in range(n):
        x = lanes.x[i]
        low = lanes.s[i] * lower
        high = lanes.s[i] * upper
        lanes.log_mass[i] = 0.0
        lanes.component_mean[i] = 0.0
        lanes.component_variance[i] = 0.0
        if x > 0.0 and (high - low < ATOM_TOLERANCE or _is_narrow(x, low, high)):
            midpoint = (low + high) / 2.0
            lanes.component_mean[i] = compute_gamma_lower_tail(x, lanes.log_factorial[i], midpoint, phi, theta)
        elif x > 0.0:
            lanes.component_mean[i] = compute_uniform_lower_tail(x, lanes.log_factorial[i], low, high, theta)
