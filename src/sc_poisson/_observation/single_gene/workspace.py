"""The record in which cells are processed in batches, one cell per lane, so that every loop vectorises."""

from typing import Any

import numpy as np

N_LANES = 64
FIELDS = (
    # The inputs and the output of a cell.
    *("x", "s", "log_factorial", "result"),
    # The λ above which the mixture is truncated.
    "cutoff",
    # One component: ln p(x) without the terms in x and θ alone, and the mean and the variance of its posterior.
    *("log_mass", "component_mean", "component_variance"),
    # A bound t = sλ of a uniform: ln(t^x e^-t), the tail moments over t^x e^-t, and the last term of their series.
    *("t", "log_scale", "moment0", "moment1", "moment2", "term"),
    # The same for the lower bound, saved while the upper bound is computed.
    *("lower_log_scale", "lower_moment0", "lower_moment1", "lower_moment2"),
    # Running sums over components: the maximum log mass, which finally becomes the log of the total mass; the total
    # mass relative to that maximum; the mean; and the sum of squared deviations.
    *("log_normalizer", "total_weight", "mixture_mean", "sum_squares"),
    # `log_normalizer` without truncation, and the bracket of the logarithm of a quantile.
    *("untruncated_log_normalizer", "bracket_low", "bracket_high"),
)
LANES_DTYPE = np.dtype((np.record, [(name, np.float64, N_LANES) for name in FIELDS]))
type Lanes = Any

# A finite substitute for ln 0, so that its difference from itself is not NaN.
LOG_ZERO = -1e300
