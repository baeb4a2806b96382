"""The solver of the point mass, Gamma and point-Gamma families."""

from collections.abc import Collection, Mapping

import numpy as np

from ...._measurement.summary.summary import Summary
from ..contract import FamilyFit
from ..point_mass import is_point_mass_optimal
from ..priors import Priors
from .fit import fit_units

FAMILY_NAMES = ("point", "gamma", "point_gamma")


def fit_parametric(
    summary: Summary, theta: float, previous_fits: Mapping[str, FamilyFit], requested: Collection[str]
) -> dict[str, FamilyFit]:
    """Fit the point mass and Gamma, which initialize the other families, and point-Gamma if it is `requested`."""
    names = FAMILY_NAMES if "point_gamma" in requested else FAMILY_NAMES[:2]
    is_point_mass = is_point_mass_optimal(summary, theta)
    estimates = fit_units(summary, theta, len(names), is_point_mass=is_point_mass)
    fits = {}
    for family, name in enumerate(names):
        loglik, mean, phi, pi = (values[:, family] for values in estimates)
        n_parameters = family + 1
        gamma_mean = mean / (1 - pi)
        zeros = np.zeros_like(mean)
        means = np.column_stack([zeros, gamma_mean])
        priors = Priors.from_padded(np.column_stack([pi, 1 - pi]), means, means, np.column_stack([zeros, phi]))
        columns = dict([("mean", gamma_mean), ("dispersion", phi), ("pi", pi)][:n_parameters])
        fits[name] = FamilyFit(loglik, priors, zeros + n_parameters, is_npmle=is_point_mass, columns=columns)
    return fits
