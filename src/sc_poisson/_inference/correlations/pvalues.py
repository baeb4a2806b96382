"""Tests of independence that allow for the skewness of a sum of products of counts."""

import numpy as np
from scipy import special

from ..._core.types import Floats
from .moments import PairMoments
from .pairs import Floats32

# Below this score, the correction for skewness is negligible or would lower the p-value.
MIN_CORRECTED_SCORE = 1.0
MIN_SKEWNESS = 0.01
# The Wilson-Hilferty transform fails above this skewness, where the slower incomplete Gamma function replaces it.
MAX_TRANSFORMED_SKEWNESS = 4.0


def compute_scores(pairs: PairMoments) -> Floats32:
    """Return standard normal scores. The null upper tail is a shifted Gamma's, and the lower tail is normal."""
    scores = pairs.covariances / pairs.errors
    upper_tail = np.flatnonzero(scores > MIN_CORRECTED_SCORE)
    z = scores[upper_tail]
    skewness = np.maximum(pairs.skewness[upper_tail], MIN_SKEWNESS)
    corrected = 6 / skewness * (np.cbrt(1 + skewness * z / 2) - 1) + skewness / 6
    is_skewed = skewness > MAX_TRANSFORMED_SKEWNESS
    shape = 4 / skewness[is_skewed].astype(np.float64) ** 2
    tail = special.gammaincc(shape, shape + np.sqrt(shape) * z[is_skewed])
    corrected[is_skewed] = -special.ndtri(np.maximum(tail, np.finfo(np.float64).tiny))
    scores[upper_tail] = np.minimum(corrected, z)
    return scores


def compute_pvalues(scores: np.ndarray) -> Floats:
    """Return the two-sided p-values of `scores`."""
    return 2 * special.ndtr(-np.abs(scores.astype(np.float64)))


def compute_qvalues(scores: np.ndarray) -> Floats:
    """Return the Benjamini-Hochberg q-values over the `scores` that are not NaN."""
    from scipy.stats import false_discovery_control

    values = compute_pvalues(scores)
    is_tested = ~np.isnan(values)
    values[is_tested] = false_discovery_control(values[is_tested])
    return values
