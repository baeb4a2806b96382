"""Integrals of a count's likelihood over λ, at a cost that is independent of the count.

The integrand p(x | sλ) λ^shape exp(-rate λ) is log-concave in ln λ, for any θ. So Gauss-Legendre panels are added on
both sides of its mode, with widths that adapt to its slope and curvature, until the integrand is negligible.
"""

import math

import numpy as np

from ..._core.jit import noinline, nonallocating, scalar
from ..._core.numerics.elementary import exp, log
from ..._measurement.noise import unnormalized_log_pmf

# The Gauss-Legendre rule on [0, 1].
NODES, WEIGHTS = (np.array(np.polynomial.legendre.leggauss(8)) + np.array([[1.0], [0.0]])) / 2.0
# Limits on one panel: its width in ln λ, its width in standard deviations, and the change of the log integrand.
MAX_PANEL_WIDTH = 2.0
MAX_PANEL_SDS = 3.0
MAX_PANEL_LOG_CHANGE = 10.0
MAX_LOG_DROP = 21.0  # an integrand is negligible where its logarithm is this far below the maximum
MAX_PANELS = 400
# Below this curvature, the integrand is treated as a power of λ down to λ = 0.
MIN_CURVATURE = 1e-9
TINY = 1e-150


@scalar
def _find_mode(x: float, s: float, theta: float, shape: float, rate: float) -> float:
    """Return the λ at which the slope in ln λ is zero: the positive root of a quadratic."""
    quadratic = rate * theta * s
    linear = s * (1.0 - theta * shape) + rate
    root = math.sqrt(linear * linear + 4.0 * quadratic * (x + shape))
    return 2.0 * (x + shape) / max(linear + root, TINY) if linear >= 0.0 else (root - linear) / (2.0 * quadratic)


@scalar
def _compute_log_ratio(bound: float, mode: float) -> float:
    """Return ln(`bound` / `mode`), accurately even if the ratio is close to 1."""
    return math.log1p((bound - mode) / mode) if bound > mode / 2.0 else log(bound / mode)


@nonallocating
def integrate_likelihood(
    x: float, s: float, theta: float, shape: float, rate: float, lower: float, upper: float
) -> tuple[float, float, float]:
    """Integrate exp(`unnormalized_log_pmf` - rate λ) λ^shape over ln λ, for λ from `lower` to `upper`.

    Returns the logarithm of the integral, and the mean and the variance of λ under the normalized integrand.
    """
    noinline()
    mode = min(max(_find_mode(x, s, theta, shape, rate), lower), upper)
    # The variable of integration is u = ln(λ / mode), and the moments are those of λ / mode - 1.
    mean = s * mode
    scaled_rate = rate * mode
    mode_loglik = unnormalized_log_pmf(x, 0.0, s * mode, theta)
    total = 0.0
    moment1 = 0.0
    moment2 = 0.0
    for sign, bound in ((-1.0, _compute_log_ratio(lower, mode)), (1.0, _compute_log_ratio(upper, mode))):
        edge = 0.0
        for _ in range(MAX_PANELS):
            ratio = exp(edge)
            log_density = (
                unnormalized_log_pmf(x, edge, mean * ratio, theta)
                - mode_loglik
                + shape * edge
                - scaled_rate * (ratio - 1.0)
            )
            # The integrand of the second moment decays most slowly.
            if sign * edge >= sign * bound or log_density + 2.0 * max(edge, 0.0) < -MAX_LOG_DROP:
                break
            damping = 1.0 / (1.0 + theta * mean * ratio)
            slope = (x - mean * ratio) * damping + shape - scaled_rate * ratio
            curvature = ratio * (mean * (1.0 + theta * x) * damping * damping + scaled_rate)
            if sign < 0.0 and lower == 0.0 and max(curvature, ratio) < MIN_CURVATURE:
                tail = exp(log_density) / slope
                total = total + tail
                moment1 = moment1 - tail
                moment2 = moment2 + tail
                break
            width = 1.0 / math.sqrt(
                MAX_PANEL_WIDTH**-2 + curvature / MAX_PANEL_SDS**2 + (slope / MAX_PANEL_LOG_CHANGE) ** 2
            )
            width = min(width, sign * (bound - edge))
            for k in range(len(NODES)):
                u = edge + sign * width * NODES[k]
                deviation = exp(u) - 1.0
                log_density = (
                    unnormalized_log_pmf(x, u, mean * exp(u), theta) - mode_loglik + shape * u - scaled_rate * deviation
                )
                mass = width * WEIGHTS[k] * exp(log_density)
                total = total + mass
                moment1 = moment1 + mass * deviation
                moment2 = moment2 + mass * deviation * deviation
            edge += sign * width
    moment1 = moment1 / total
    moment2 = moment2 / total
    log_maximum = mode_loglik + x * log(mean) + shape * log(mode) - scaled_rate
    return log_maximum + log(total), mode * (1.0 + moment1), mode * mode * max(moment2 - moment1 * moment1, 0.0)
