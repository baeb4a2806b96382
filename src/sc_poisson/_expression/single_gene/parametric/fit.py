"""The Python interface of the kernel, for independent units or for the regression of a gene's units."""

from dataclasses import dataclass

import numpy as np

from ...._core.types import Bools, Floats, Ints
from ...._measurement.summary.summary import Summary
from .likelihood import BATCH_DTYPE, ETA, GROUP_DTYPE, PARAMETERS_PER_GROUP, RHO, TAU, RegressionInput
from .starts import fit_genes
from .terms import N_TERMS


@dataclass(frozen=True)
class Strata:
    """The group and the batch of each stratum of a summary, sorted by group."""

    group: Ints
    batch: Ints
    n_groups: int
    n_batches: int

    @property
    def first_of_group(self) -> Ints:
        """The index of the first stratum of each group."""
        return np.searchsorted(self.group, np.arange(self.n_groups))


@dataclass(frozen=True)
class RegressionEstimates:
    """Arrays whose first axes are genes x families. The families are the point mass, Gamma and point-Gamma."""

    loglik: Floats
    parameters: Floats  # in the order of `likelihood`, with φ instead of τ
    curvature: Floats  # zeros for a family that does not improve on the preceding one


def fit_regressions(
    summary: Summary,
    strata: Strata,
    covariates: Floats,
    theta: float,
    n_families: int,
    min_dispersion: Floats | float = 0.0,
    is_point_mass: Bools | bool = False,
) -> RegressionEstimates:
    """Fit the first `n_families` families to each gene, with `covariates` of shape terms x rows.

    The point mass has φ = `min_dispersion`. Where `is_point_mass` is true, its fit is copied to the other families.
    """
    n_genes = summary.n_units // len(strata.group)
    n_bias_terms = strata.n_batches + len(covariates)
    n_parameters = n_bias_terms + PARAMETERS_PER_GROUP * strata.n_groups
    shape = (n_genes, n_families)
    fits = RegressionEstimates(
        np.empty(shape), np.empty((*shape, n_parameters)), np.zeros((*shape, n_parameters, n_parameters))
    )
    group_starts = np.arange(n_bias_terms, n_parameters, PARAMETERS_PER_GROUP)
    tau_indices = group_starts + TAU
    groups = np.zeros((n_genes, strata.n_groups), GROUP_DTYPE)
    groups["eta_index"] = group_starts + ETA
    groups["tau_index"] = tau_indices
    groups["rho_index"] = group_starts + RHO
    batches = np.zeros((n_genes, strata.n_batches), BATCH_DTYPE)
    x, log_size, weight = summary.rows
    data = RegressionInput(
        summary.indptr, x, log_size, weight, covariates, strata.group, strata.batch, groups, batches, theta
    )
    terms = np.empty((N_TERMS, np.diff(summary.indptr).max(initial=0) + 8))
    min_phi = np.full(n_genes, min_dispersion)
    fit_genes(data, min_phi, np.full(n_genes, is_point_mass), terms, fits.loglik, fits.parameters, fits.curvature)
    fits.parameters[..., tau_indices] = np.expm1(fits.parameters[..., tau_indices]) / groups["count_scale"][:, None]
    return fits


def fit_units(
    summary: Summary,
    theta: float,
    n_families: int,
    least_dispersion: Floats | float = 0.0,
    is_point_mass: Bools | bool = False,
) -> tuple[Floats, Floats, Floats, Floats]:
    """Fit each unit independently, and return ℓ, E[λ], φ and π, each of shape units x families.

    `least_dispersion` is the lower bound of φ, and the φ of the point mass. See `fit_regressions` for the others.
    """
    single_stratum = Strata(np.zeros(1, np.int64), np.zeros(1, np.int64), 1, 1)
    no_covariates = np.empty((0, 0))
    fits = fit_regressions(summary, single_stratum, no_covariates, theta, n_families, least_dispersion, is_point_mass)
    _, eta, phi, rho = np.moveaxis(fits.parameters, 2, 0)
    return fits.loglik, np.exp(eta), phi, -np.expm1(-rho)
