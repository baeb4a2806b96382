"""Inference across genes: q-values that are weighted by power, and shrunken effects."""

import numpy as np
from scipy import special

from ..._core.types import Floats

# Genes are ranked by the Bayes factor of this mixture of normal effects, on the natural log scale. The wide component
# lets a very large effect count in a gene with few molecules.
EFFECT_SDS = np.array([0.45, 3.0])[:, None, None]
EFFECT_PROPORTIONS = np.array([0.98, 0.02])[:, None, None]
MIN_EXPECTED_ERROR = 0.18  # a smaller one would rank the most precise genes down, as their effects can be small
# The null distribution of the Bayes factors is tabulated in bins of the expected errors, the narrowest for the
# smallest errors, which dominate it.
QUANTILE_EDGES = np.linspace(0, 1, 41) ** 2
SQUARED_Z_GRID = np.r_[0:8:0.2, 8:40:2] ** 2
LOG_BAYES_FACTOR_GRID = np.r_[-3:2:0.2, 2:12:0.5, 12 * 1.1 ** np.arange(45)]
# The prior of the effects is a mixture of zero-mean normal distributions with these SDs, in units of the precise
# genes' standard error.
MIXTURE_SDS = 0.1 * 2.0 ** np.arange(12)[:, None]
EM_STEPS = 40


def compute_weighted_qvalues(z: Floats, expected_errors: Floats) -> Floats:
    """Return q-values that favor the genes with power, each at least the p-value of its normal statistic `z`.

    The Benjamini-Hochberg procedure is applied to the null probability that a random gene has a higher Bayes factor.
    `expected_errors` are standard errors on the natural log scale, and must be independent of `z` under the null.
    """
    from scipy.stats import false_discovery_control

    bin_errors = np.quantile(expected_errors, (QUANTILE_EDGES[1:] + QUANTILE_EDGES[:-1]) / 2)
    table = _compute_log_bayes_factors(SQUARED_Z_GRID, bin_errors[:, None])
    thresholds = np.sqrt([np.interp(LOG_BAYES_FACTOR_GRID, row, SQUARED_Z_GRID) for row in table])
    log_tails = np.logaddexp.reduce(special.log_ndtr(-thresholds) + np.log(2 * np.diff(QUANTILE_EDGES))[:, None])
    log_bayes_factors = _compute_log_bayes_factors(z**2, expected_errors)[0]
    tails = np.exp(np.minimum(np.interp(log_bayes_factors, LOG_BAYES_FACTOR_GRID, log_tails), 0))
    return np.maximum(false_discovery_control(tails), 2 * special.ndtr(-np.abs(z)))


def _compute_log_bayes_factors(squared_z: Floats, errors: Floats) -> Floats:
    ratios = (EFFECT_SDS / np.maximum(errors, MIN_EXPECTED_ERROR)) ** 2
    terms = np.log(EFFECT_PROPORTIONS) + (squared_z * ratios / (1 + ratios) - np.log1p(ratios)) / 2
    return np.logaddexp.reduce(terms)


def shrink_effects(effects: Floats, standard_errors: Floats) -> Floats:
    """Return the posterior means of `effects` under a prior that is fitted to them by EM (Stephens 2017)."""
    prior_variances = (np.quantile(standard_errors, 0.05) * MIXTURE_SDS) ** 2
    variances = prior_variances + standard_errors**2
    likelihood = special.softmax(-(effects**2 / variances + np.log(variances)) / 2, axis=0)
    proportions = np.full(len(MIXTURE_SDS), 1 / len(MIXTURE_SDS))
    for _ in range(EM_STEPS):
        proportions *= likelihood @ (1 / (proportions @ likelihood)) / len(effects)
    return effects * (proportions @ (likelihood * prior_variances / variances)) / (proportions @ likelihood)
