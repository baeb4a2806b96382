"""Likelihood ratio tests between families, and the verdict that they select."""

from collections.abc import Mapping

import numpy as np
from scipy import special

from ..._core.types import Bools, Floats
from ..._expression.single_gene.contract import FamilyFit
from ..._expression.single_gene.registry import VERDICTS
from ..thresholds import STRONG_PVALUE, STRONG_RATIO


def compute_pvalues(fits: Mapping[str, FamilyFit], alternative: str, null: str, min_log_ratio: float = 0.0) -> Floats:
    """Compare twice the log likelihood ratio with χ². The degrees of freedom of a mixture are counted from its fit.

    The p-value of a mixture is slow to compute, so it is left at 1 where the log ratio is at most `min_log_ratio`.
    """
    statistic = 2 * np.maximum(fits[alternative].loglik - fits[null].loglik, 0)
    if fits[alternative].loglik_upper_bound is None:  # one more parameter, tested on its boundary
        return np.where(statistic > 0, special.ndtr(-np.sqrt(statistic)), 1.0)
    df = fits[alternative].n_parameters - fits[null].n_parameters
    if fits[null].loglik_upper_bound is not None:
        # Under a shape constraint, each parameter uses less than one degree of freedom.
        df = np.maximum(df, fits[alternative].n_parameters / 2)
    df = np.maximum(df, 1) + fits[alternative].extra_df
    pvalues = np.ones_like(statistic)
    is_computed = statistic > 2 * min_log_ratio
    pvalues[is_computed] = special.chdtrc(df[is_computed], statistic[is_computed])
    return pvalues


def is_strong_evidence(
    log_ratio: Floats, pvalues: Floats, ratio: float = STRONG_RATIO, alpha: float = STRONG_PVALUE
) -> Bools:
    """Require a likelihood ratio of `ratio` and a p-value of `alpha`. With `alpha` = 1, this is the paper's rule."""
    return (log_ratio >= np.log(ratio)) & (pvalues <= alpha)


def select_verdicts(fits: Mapping[str, FamilyFit]) -> tuple[Floats, Bools]:
    """Return each unit's index in `VERDICTS`, and whether it is multimodal, from the families in `fits`.

    The index is NaN if `fits` has no alternative to the point mass.
    """
    shape = fits["point"].loglik.shape

    def is_preferred(alternative: str, null: str) -> Bools:
        if alternative not in fits or null not in fits:
            return np.full(shape, alternative in fits)
        pvalues = compute_pvalues(fits, alternative, null, min_log_ratio=np.log(STRONG_RATIO))
        return is_strong_evidence(fits[alternative].loglik - fits[null].loglik, pvalues)

    is_multimodal = is_preferred("npmle", "unimodal")
    conditions = {
        "npmle": is_multimodal & is_preferred("npmle", "point_gamma"),
        "point_gamma": is_preferred("point_gamma", "gamma") & ~is_preferred("unimodal", "point_gamma"),
        "unimodal": is_preferred("unimodal", "gamma") | is_preferred("npmle", "gamma"),
        "gamma": is_preferred("gamma", "point"),
    }
    codes = [float(VERDICTS.index(name)) for name in conditions]
    default_code = VERDICTS.index("point") if "gamma" in fits else np.nan
    return np.select(list(conditions.values()), codes, default_code), is_multimodal
