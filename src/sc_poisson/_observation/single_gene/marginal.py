"""Sums over a mixture's components: the marginal probability of a count, and the posterior of expression."""

import math

import numpy as np

from ..._core.jit import noinline, nonallocating
from ..._core.jit.interrupts import check_interrupt
from ..._core.numerics.elementary import exp, log
from ..._core.types import Floats
from ..._expression.single_gene.priors import DISPERSION, LOWER, UPPER, WEIGHT
from ..._measurement.noise import log_rising_factorial
from ..quantities import IS_POSTERIOR_QUANTITY, LOG_PMF, PROB_ABOVE, PROB_COUNT_BELOW, QUANTILE, SD
from .components import compute_lower_tail_terms, compute_posterior_terms
from .workspace import LOG_ZERO, Lanes

BRACKET_WIDTH = 70.0  # in ln λ; a quantile that is further below its upper bound is reported as 0
N_BISECTIONS = 36
INTERRUPT_CHECK_COST = 100_000  # a sum with more components times count first checks for an interrupt


@nonallocating
def _sum_components(lanes: Lanes, n: int, mixture: Floats, theta: float, quantity: int) -> None:
    """Sum over `mixture`, truncated at `cutoff`. `log_normalizer` becomes ln p(x) without the terms in x alone."""
    noinline()
    if len(mixture) * lanes.x[n - 1] > INTERRUPT_CHECK_COST:
        check_interrupt()
    for i in range(n):
        lanes.log_normalizer[i] = 2.0 * LOG_ZERO
        lanes.total_weight[i] = 0.0
        lanes.mixture_mean[i] = 0.0
        lanes.sum_squares[i] = 0.0
    for j in range(len(mixture)):
        lower = mixture[j, LOWER]
        upper = mixture[j, UPPER]
        phi = mixture[j, DISPERSION]
        if quantity == PROB_COUNT_BELOW:
            compute_lower_tail_terms(lanes, n, lower, upper, phi, theta)
        else:
            compute_posterior_terms(lanes, n, lower, upper, phi, theta)
        log_weight = log(mixture[j, WEIGHT])
        for i in range(n):
            # A streaming log-sum-exp, combined with Welford's update of the mean and the sum of squares.
            log_mass = log_weight + lanes.log_mass[i]
            ratio = exp(-abs(log_mass - lanes.log_normalizer[i]))
            old_scale, weight = (ratio, 1.0) if log_mass > lanes.log_normalizer[i] else (1.0, ratio)
            old_weight = lanes.total_weight[i] * old_scale
            deviation = lanes.component_mean[i] - lanes.mixture_mean[i]
            inverse_total = 1.0 / (old_weight + weight)
            lanes.sum_squares[i] = lanes.sum_squares[i] * old_scale + weight * (
                lanes.component_variance[i] + deviation * deviation * old_weight * inverse_total
            )
            weighted_sum = lanes.mixture_mean[i] * old_weight + lanes.component_mean[i] * weight
            lanes.mixture_mean[i] = weighted_sum * inverse_total
            lanes.log_normalizer[i] = max(lanes.log_normalizer[i], log_mass)
            lanes.total_weight[i] = old_weight + weight
    for i in range(n):
        lanes.log_normalizer[i] += log(lanes.total_weight[i])


@nonallocating
def evaluate_lanes(lanes: Lanes, n: int, mixture: Floats, theta: float, quantity: int, argument: float) -> None:
    """Compute `result` from `x` and `s`. `argument` is the probability of a QUANTILE, or the threshold of PROB_ABOVE.

    For a quantity in units of expression, `result` is the logarithm, which interpolates more accurately.
    """
    noinline()
    for i in range(n):
        is_new_count = i == 0 or lanes.x[i] != lanes.x[i - 1]
        lanes.log_factorial[i] = math.lgamma(lanes.x[i] + 1.0) if is_new_count else lanes.log_factorial[i - 1]
        lanes.cutoff[i] = math.inf
    _sum_components(lanes, n, mixture, theta, quantity)
    if not IS_POSTERIOR_QUANTITY[quantity]:
        for i in range(n):
            has_mass = lanes.log_normalizer[i] > LOG_ZERO / 2
            log_pmf = lanes.log_normalizer[i] - lanes.log_factorial[i] if has_mass else -math.inf
            lanes.result[i] = lanes.mixture_mean[i] if quantity == PROB_COUNT_BELOW else log_pmf
        for i in range(n if quantity == LOG_PMF and theta > 0.0 else 0):
            lanes.result[i] += log_rising_factorial(np.float64(1.0), lanes.x[i], theta)[0]
        return
    for i in range(n):
        sd = math.sqrt(lanes.sum_squares[i] / lanes.total_weight[i])
        lanes.result[i] = log(sd if quantity == SD else lanes.mixture_mean[i])
        lanes.untruncated_log_normalizer[i] = lanes.log_normalizer[i]
        lanes.cutoff[i] = argument
        lanes.bracket_high[i] = sd
    if quantity == PROB_ABOVE:
        _sum_components(lanes, n, mixture, theta, quantity)
        for i in range(n):
            lanes.result[i] = max(0.0, 1.0 - exp(lanes.log_normalizer[i] - lanes.untruncated_log_normalizer[i]))
    if quantity != QUANTILE:
        return
    for i in range(n):
        # Cantelli's inequality bounds the quantile from the mean and the SD, which was saved in `bracket_high`.
        log_bound = log(lanes.mixture_mean[i] + lanes.bracket_high[i] * math.sqrt(argument / (1.0 - argument)))
        lanes.result[i] = log_bound
        lanes.bracket_high[i] = log_bound
        lanes.bracket_low[i] = log_bound - BRACKET_WIDTH
    check_interrupt()
    for _ in range(N_BISECTIONS):
        for i in range(n):
            lanes.cutoff[i] = exp((lanes.bracket_low[i] + lanes.bracket_high[i]) / 2.0)
        _sum_components(lanes, n, mixture, theta, quantity)
        for i in range(n):
            midpoint = (lanes.bracket_low[i] + lanes.bracket_high[i]) / 2.0
            is_upper_bound = lanes.log_normalizer[i] - lanes.untruncated_log_normalizer[i] >= log(argument)
            lanes.bracket_low[i] = lanes.bracket_low[i] if is_upper_bound else midpoint
            lanes.bracket_high[i] = midpoint if is_upper_bound else lanes.bracket_high[i]
    for i in range(n):
        is_positive = lanes.bracket_low[i] > lanes.result[i] - BRACKET_WIDTH
        lanes.result[i] = lanes.bracket_high[i] if is_positive else log(0.0)
