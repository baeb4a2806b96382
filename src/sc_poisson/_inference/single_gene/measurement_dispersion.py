"""Upper bounds on the measurement dispersion θ, from control genes.

A gene's counts have the dispersion φ + θ + φθ, which is at least θ. So θ has an upper bound, but no point estimate.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from scipy import special

from ..._core.types import Floats
from ..._expression.single_gene.parametric.fit import fit_units
from ..._expression.single_gene.parametric.starts import GAMMA
from ..._measurement.summary.reduce import COUNT, LOG_SIZE
from ..._measurement.summary.summary import Summary

BOUND_LIKELIHOOD_RATIO = 0.1  # the likelihood ratio at the bound of Sarkar & Stephens
MIN_SEARCH_THETA = 1e-12
MAX_SEARCH_THETA = 1e3
N_SEARCH_POINTS = 36
# The χ² approximation is used far out in its tail, so the test runs at this fraction of the nominal error rate.
ALPHA_FRACTION = 0.5
N_PROFILE_POINTS = 60
# The profile starts this many times below the paper's bound, and ends at this likelihood ratio.
PROFILE_START_FACTOR = 30.0
MIN_PROFILE_RATIO = 1e-10


def compute_likelihood_profile(summary: Summary) -> tuple[float, Floats, Floats]:
    """Return the paper's bound, a grid of θ, and the log likelihood ratios against θ = 0 on that grid."""
    max_loglik, _, dispersion, _ = (values[:, GAMMA] for values in fit_units(summary, 0.0, GAMMA + 1))

    def compute_log_ratio(theta: float) -> float:
        constrained_loglik = fit_units(summary, 0.0, 1, theta)[0][:, 0]
        return float(np.minimum(constrained_loglik - max_loglik, 0)[dispersion < theta].sum())

    bound = _find_first_root(lambda theta: compute_log_ratio(theta) - np.log(BOUND_LIKELIHOOD_RATIO))
    stop = min(_find_first_root(lambda theta: compute_log_ratio(theta) - np.log(MIN_PROFILE_RATIO)), MAX_SEARCH_THETA)
    start = min(bound, stop) / PROFILE_START_FACTOR
    thetas = np.geomspace(max(start, MIN_SEARCH_THETA), max(stop, MIN_SEARCH_THETA), N_PROFILE_POINTS)
    return bound, thetas, np.array([compute_log_ratio(theta) for theta in thetas])


def compute_calibrated_bound(summary: Summary, level: float, *, size_factors_are_totals: bool) -> float:
    """Return the θ above which some gene is significantly underdispersed, at the Bonferroni-corrected `level`.

    A gene with the fraction p of the total s has the residual x - ps = (1 - p) x - p (s - x). Under constant
    expression, its variance is m (1 - p) + θ m² (1 - 2p + Σp²), and any variation in expression only adds to that.
    """
    x = summary.rows[COUNT]
    s = np.exp(summary.rows[LOG_SIZE])
    row_units = summary.unit_of_row
    gene_totals = summary.sum_over_cells(x)
    n_cells = summary.sum_over_cells(1.0)
    p = gene_totals / gene_totals.sum()
    m = s * (gene_totals / summary.sum_over_cells(s))[row_units]
    variance_factor = 1 - 2 * p + p @ p
    if (
        not size_factors_are_totals
    ):  # other size factors may contain any part of the controls' noise, so take the minimum
        variance_factor = np.minimum(variance_factor, 1 - p)
    poisson_variance = m * (1 - p)[row_units]
    variance_per_theta = m**2 * variance_factor[row_units]
    alpha = ALPHA_FRACTION * (1 - level)

    def compute_log_pvalue_over_alpha(theta: float) -> float:
        variance = poisson_variance + theta * variance_per_theta
        # Pearson's statistic, with the mean refitted, is compared with a scaled χ² of the same kurtosis.
        refit_reduction = summary.sum_over_cells((x - m) * m / variance) ** 2 / summary.sum_over_cells(m * m / variance)
        pearson = np.maximum(summary.sum_over_cells((x - m) ** 2 / variance) - refit_reduction, 0)
        df = 2 * (n_cells - 1) * n_cells / summary.sum_over_cells(2 + 1 / variance + 6 * theta)
        min_pvalue = special.chdtr(df, df * pearson / (n_cells - 1)).min()
        return float(np.log(max(min_pvalue, 1e-300) * len(gene_totals) / alpha))

    return _find_first_root(compute_log_pvalue_over_alpha)


def _find_first_root(function: Callable[[float], float]) -> float:
    """Return the first θ at which `function` decreases to 0: 0 below the search range, and infinity above it."""
    from scipy.optimize import brentq

    if function(MIN_SEARCH_THETA) <= 0:
        return 0.0
    for low, high in pairwise(np.linspace(np.log(MIN_SEARCH_THETA), np.log(MAX_SEARCH_THETA), N_SEARCH_POINTS)):
        if function(np.exp(high)) <= 0:
            return float(np.exp(brentq(lambda log_theta: function(np.exp(log_theta)), low, high, xtol=1e-6)))
    return np.inf
