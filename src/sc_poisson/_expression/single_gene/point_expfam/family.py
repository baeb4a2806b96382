"""The solver of the point-exponential family: an atom at zero plus an exponential family on a spline basis.

The bins extend beyond the largest count and widen with the standard deviation of a count, so no tail is truncated.
"""

from collections.abc import Collection, Mapping
from functools import cache

import numpy as np

from ...._core.arrays import divide_or_zero
from ...._core.types import Floats
from ...._measurement.summary.summary import Summary
from ..contract import FamilyFit
from ..priors import Priors, compute_binned_gini
from .spline import N_BINS, fit_splines

SPLINE_DF = 5


@cache
def _build_basis() -> Floats:
    """Return B, whose columns are the atom's indicator and centered natural cubic splines of the bin index."""
    from scipy.interpolate import CubicSpline  # slow to import

    knots = np.linspace(0, 1, SPLINE_DF + 1)
    splines = CubicSpline(knots, np.eye(len(knots)), bc_type="natural")(np.linspace(0, 1, N_BINS))
    orthonormal = np.linalg.svd(splines - splines.mean(axis=0), full_matrices=False)[0][:, :SPLINE_DF]
    basis = np.zeros((N_BINS + 1, SPLINE_DF + 1))
    basis[0, 0] = 1
    basis[1:, 1:] = orthonormal * np.sqrt(N_BINS)
    return basis


def fit_point_expfam(
    summary: Summary, theta: float, previous_fits: Mapping[str, FamilyFit], requested: Collection[str]
) -> dict[str, FamilyFit]:
    """Fit by penalized maximum likelihood. A unit with no counts has only the atom."""
    n_units = summary.n_units
    loglik = np.zeros(n_units)
    upper, weight = np.zeros((2, n_units, N_BINS + 1))
    weight[:, 0] = 1
    detected_units = np.flatnonzero(previous_fits["point"].columns["mean"] > 0)
    fit_splines(summary.indptr, summary.rows, theta, detected_units, _build_basis(), loglik, upper, weight)
    lower = np.column_stack([upper[:, 0], upper[:, :-1]])
    priors = Priors.from_padded(weight, lower, upper, 0)
    mean, variance = priors.compute_moments()
    nonzero_fraction = weight[:, 1:].sum(axis=1)
    columns = {
        "nonzero_fraction": nonzero_fraction,
        "nonzero_mean": divide_or_zero(mean, nonzero_fraction),
        "cv": divide_or_zero(np.sqrt(variance), mean),
        "gini": compute_binned_gini(weight, lower, upper),
    }
    return {"point_expfam": FamilyFit(loglik, priors, np.full(n_units, SPLINE_DF + 1.0), columns=columns)}
