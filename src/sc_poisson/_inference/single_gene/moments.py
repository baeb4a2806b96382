"""Sampling variances of the estimated mean and variance of expression, and the interval of its CV.

They come from moment equations with the weights of the Gamma fit, so they are valid for any family.
"""

import numpy as np
from scipy import special

from ..._core.arrays import divide_or_zero
from ..._core.types import Floats
from ..._measurement.summary.reduce import COUNT, LOG_SIZE
from ..._measurement.summary.summary import Summary

MARGIN_STANDARD_ERRORS = 2.0
INTERVAL_Z = special.ndtri(0.975)
MAX_LOG_WIDTH = 50.0  # prevents overflow


def compute_moment_variances(
    summary: Summary, theta: float, mean: Floats, phi: Floats, variance: Floats
) -> tuple[Floats, Floats]:
    """Return the empirical (sandwich) and the model-based (Gamma) sampling variances.

    Each is 2 x units, for the mean and for `variance`. `mean` and `phi` are those of the Gamma fit.
    """
    x = summary.rows[COUNT]
    s = np.exp(summary.rows[LOG_SIZE])
    row_units = summary.unit_of_row
    m = s * mean[row_units]
    overdispersion = m * (phi + theta + phi * theta)[row_units]
    count_variance = m * (1 + overdispersion)

    mean_weight = 1 / (1 + overdispersion)
    mean_slope = summary.sum_over_cells(s * mean_weight)
    mean_empirical = summary.sum_over_cells(((x - m) * mean_weight) ** 2)
    mean_model_based = summary.sum_over_cells(m * mean_weight)

    # (x - m)² - x - θm² has the expectation s² (1 + θ) Var[λ].
    excess = (x - m) ** 2 - x - theta * m**2
    scale = s**2 * (1 + theta)
    variance_weight = mean_weight**2
    variance_slope = summary.sum_over_cells(scale * variance_weight)
    moment_estimate = divide_or_zero(summary.sum_over_cells(excess * variance_weight), variance_slope)
    squares = ((excess - scale * moment_estimate[row_units]) * variance_weight) ** 2
    # A few cells dominate this sum, and it is low exactly when the estimate is, so its own standard error is added.
    variance_empirical = summary.sum_over_cells(squares) + MARGIN_STANDARD_ERRORS * np.sqrt(
        summary.sum_over_cells(squares**2)
    )
    # A slightly misspecified family biases `variance`, and the difference from the moment estimate measures that.
    squared_bias = ((variance - np.maximum(moment_estimate, 0)) * variance_slope) ** 2
    excess_variance = 2 * count_variance * (overdispersion * (1 + 3 * overdispersion) + count_variance)
    variance_model_based = summary.sum_over_cells(excess_variance * variance_weight**2)

    # One more molecule, and one more pair in a cell, keep the variances positive where none was observed.
    floor = (
        np.stack([divide_or_zero(1, summary.sum_over_cells(s)), divide_or_zero(2, summary.sum_over_cells(scale))]) ** 2
    )
    squared_slopes = np.stack([mean_slope, variance_slope]) ** 2
    return (
        divide_or_zero([mean_empirical, variance_empirical + squared_bias], squared_slopes) + floor,
        divide_or_zero([mean_model_based, variance_model_based + squared_bias], squared_slopes) + floor,
    )


def compute_cv_interval(summary: Summary, moments: Floats, squared_errors: Floats) -> tuple[Floats, Floats]:
    """Return the 95% interval of the CV. `moments` and `squared_errors` are (mean, variance) x units.

    The sampling variance of c = CV² grows as (1 + c)(1 + mc)², where m is the mean count. A symmetric interval would
    ignore that, and be far too short above an estimate of 0. So the first factor is evaluated at the upper endpoint, as
    in a score interval, and the second is removed by working on the scale ln(1 + mc). Units without counts get NaN.
    """
    n_cells = summary.sum_over_cells(1.0)
    mean = np.where(moments[0] > 0, moments[0], np.nan)
    estimate = moments[1] / mean**2
    # The errors of the mean and of the variance are positively correlated, so they partly cancel in their ratio.
    squared_width = INTERVAL_Z**2 * np.maximum(
        squared_errors[1] / mean**4, 4 * estimate**2 * squared_errors[0] / mean**2
    )
    shift = squared_width / (2 * (1 + estimate))
    scale = estimate + n_cells / np.maximum(summary.sum_over_cells(summary.rows[COUNT]), 1)
    lower, upper = (
        estimate + scale * np.expm1(np.minimum(width / scale, MAX_LOG_WIDTH))
        for width in (-np.sqrt(squared_width), shift + np.sqrt(shift**2 + squared_width))
    )
    # The CV among n cells is below √n, which it approaches if one cell holds all the expression.
    return np.sqrt(np.clip(lower, 0, n_cells)), np.sqrt(np.maximum(np.minimum(upper, n_cells), estimate))
