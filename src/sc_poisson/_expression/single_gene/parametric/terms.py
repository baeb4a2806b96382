"""Each row's log likelihood under Gamma expression, with derivatives in e = ln(mean count), φ and ρ = -ln(1 - π).

`d_e` is the first derivative in e, `d_e_phi` the second derivative in e and φ, and so on.
"""

import math

from ...._core.jit import nonallocating, scalar
from ...._core.numerics.elementary import exp, log
from ...._core.types import Floats
from ...._measurement.noise import compute_log1p_ratios, max_noise_logpdf, relative_noise_logpdf

# The first axis of the array `terms`, whose second axis is the rows of a summary.
VALUE, D_E, D_PHI, D_E_E, D_E_PHI, D_PHI_PHI = range(6)
D_RHO, D_E_RHO, D_PHI_RHO, D_RHO_RHO = range(6, 10)
LOG_MEAN = 10  # e, the input
# The mode, the width and the log maximum of the integrand over ln b, where b is the measurement noise.
NOISE_MODE, NOISE_WIDTH, NOISE_LOG_PEAK = range(11, 14)
N_TERMS = 14

# The trapezoid rule over ln b ends where the log of the integrand is this far below its maximum.
NOISE_LOG_DROP = 18.0
# In ln b. For a count far below its mean, the integrand has a plateau with steeper sides than its width implies.
MAX_NODE_SPACING = 0.5
MIN_LOG_ZERO_PMF = -300.0


@scalar
def _evaluate_negative_binomial(x: float, e: float, phi: float) -> tuple[float, float, float, float, float, float]:
    """Return the terms from VALUE to D_PHI_PHI, omitting the part that depends only on `x` and `phi`."""
    m = exp(e)
    logarithm, q, a, b, c = compute_log1p_ratios(m * phi)
    mq = m * q
    score = (x - m) * q
    return (
        x * (e - logarithm) - m * a,
        score,
        m * m * b - x * mq,
        -mq * q * (1.0 + x * phi),
        -score * mq,
        x * mq * mq + m * m * m * c,
    )


@nonallocating
def fill_gamma_terms(x: Floats, phi: float, terms: Floats) -> None:
    """Fill `terms` from VALUE to D_PHI_PHI, given LOG_MEAN, under Poisson measurement."""
    for r in range(len(x)):
        value, d_e, d_phi, d_e_e, d_e_phi, d_phi_phi = _evaluate_negative_binomial(x[r], terms[LOG_MEAN, r], phi)
        terms[VALUE, r] = value
        terms[D_E, r] = d_e
        terms[D_PHI, r] = d_phi
        terms[D_E_E, r] = d_e_e
        terms[D_E_PHI, r] = d_e_phi
        terms[D_PHI_PHI, r] = d_phi_phi


@nonallocating
def fill_noisy_gamma_terms(x: Floats, phi: float, theta: float, terms: Floats) -> None:
    """Fill the same terms as `fill_gamma_terms`, integrating over the noise b on a grid around each row's mode."""
    n_rows = len(x)
    shape = 1.0 / theta
    for r in range(n_rows):
        m = exp(terms[LOG_MEAN, r])
        y = m * phi
        # The mode is the positive root of a quadratic in b.
        linear = shape + m - shape * y
        root = math.sqrt(linear * linear + 4.0 * shape * y * (shape + x[r]))
        b = 2.0 * (shape + x[r]) / (linear + root) if linear > 0.0 else (root - linear) / (2.0 * shape * y)
        mode = log(b)
        q = 1.0 / (1.0 + y * b)
        terms[NOISE_MODE, r] = mode
        terms[NOISE_WIDTH, r] = 1.0 / math.sqrt(shape * b + m * b * (1.0 + x[r] * phi) * q * q)
        terms[NOISE_LOG_PEAK, r] = _evaluate_negative_binomial(x[r], terms[LOG_MEAN, r] + mode, phi)[0]
        terms[NOISE_LOG_PEAK, r] += relative_noise_logpdf(mode, b, theta)
    for k in range(D_PHI_PHI + 1):
        for r in range(n_rows):
            terms[k, r] = 0.0
    # In multiples of NOISE_WIDTH. A large θ skews the integrand: its left tail is longer and its right is steeper.
    spacing = 1.0 / math.sqrt(1.0 + 5.0 * theta)
    for r in range(n_rows):
        spacing = min(spacing, MAX_NODE_SPACING / terms[NOISE_WIDTH, r])
    right_tail = math.sqrt(2.0 * NOISE_LOG_DROP)
    left_tail = right_tail + NOISE_LOG_DROP * math.sqrt(theta) * 0.75
    for node in range(-int(left_tail / spacing), int(right_tail / spacing) + 1):
        for r in range(n_rows):
            log_b = terms[NOISE_MODE, r] + node * spacing * terms[NOISE_WIDTH, r]
            e = terms[LOG_MEAN, r] + log_b
            value, d_e, d_phi, d_e_e, d_e_phi, d_phi_phi = _evaluate_negative_binomial(x[r], e, phi)
            mass = exp(value + relative_noise_logpdf(log_b, exp(log_b), theta) - terms[NOISE_LOG_PEAK, r])
            terms[VALUE, r] += mass
            terms[D_E, r] += mass * d_e
            terms[D_PHI, r] += mass * d_phi
            terms[D_E_E, r] += mass * (d_e_e + d_e * d_e)
            terms[D_E_PHI, r] += mass * (d_e_phi + d_e * d_phi)
            terms[D_PHI_PHI, r] += mass * (d_phi_phi + d_phi * d_phi)
    constant = max_noise_logpdf(theta)
    for r in range(n_rows):
        inverse_mass = 1.0 / terms[VALUE, r]
        d_e = terms[D_E, r] * inverse_mass
        d_phi = terms[D_PHI, r] * inverse_mass
        terms[VALUE, r] = log(terms[VALUE, r] * spacing * terms[NOISE_WIDTH, r]) + terms[NOISE_LOG_PEAK, r] + constant
        terms[D_E, r] = d_e
        terms[D_PHI, r] = d_phi
        terms[D_E_E, r] = terms[D_E_E, r] * inverse_mass - d_e * d_e
        terms[D_E_PHI, r] = terms[D_E_PHI, r] * inverse_mass - d_e * d_phi
        terms[D_PHI_PHI, r] = terms[D_PHI_PHI, r] * inverse_mass - d_phi * d_phi


@nonallocating
def add_zero_mass(n_zeros: int, rho: float, terms: Floats) -> None:
    """Convert the terms of the first `n_zeros` rows to those of π + (1 - π) p(0), and fill their derivatives in ρ."""
    pi = -math.expm1(-rho)
    gamma_weight = math.exp(-rho)
    for r in range(n_zeros):
        zero_pmf = exp(max(terms[VALUE, r], MIN_LOG_ZERO_PMF))
        mixture_pmf = pi + gamma_weight * zero_pmf
        responsibility = gamma_weight * zero_pmf / mixture_pmf
        d_rho = gamma_weight * (1.0 - zero_pmf) / mixture_pmf
        d_e = terms[D_E, r]
        d_phi = terms[D_PHI, r]
        membership_variance = responsibility * (1.0 - responsibility)
        terms[VALUE, r] = log(mixture_pmf)
        terms[D_E, r] = responsibility * d_e
        terms[D_PHI, r] = responsibility * d_phi
        terms[D_E_E, r] = responsibility * terms[D_E_E, r] + membership_variance * d_e * d_e
        terms[D_E_PHI, r] = responsibility * terms[D_E_PHI, r] + membership_variance * d_e * d_phi
        terms[D_PHI_PHI, r] = responsibility * terms[D_PHI_PHI, r] + membership_variance * d_phi * d_phi
        terms[D_RHO, r] = d_rho
        terms[D_RHO_RHO, r] = -d_rho * (1.0 + d_rho)
        terms[D_E_RHO, r] = -responsibility * d_e * (1.0 + d_rho)
        terms[D_PHI_RHO, r] = -responsibility * d_phi * (1.0 + d_rho)
