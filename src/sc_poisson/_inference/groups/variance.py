"""Empirical Bayes inference of the two variance components of each gene.

Beyond the variation between its cells, a sample varies by the *sample variance*, and the samples of one replicate share
the *replicate variance*. Without repeated samples, the first includes the second. The log of each has a logistic prior,
whose location is linear in covariates of the genes. Likelihoods are sample variances x replicate variances x genes.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import special

from ..._core.types import Floats, Ints
from .design import SampleDesign

LOG_SAMPLE_VARIANCES = np.arange(-7.5, 2.6, 1.0)
LOG_REPLICATE_VARIANCES = np.arange(-7.0, 2.1, 1.5)
# Many samples concentrate the posterior between the nodes, so the grids are then refined by interpolation.
DF_PER_REFINEMENT = 6
MAX_REFINEMENT = 3
KNOT_QUANTILES = (0.1, 0.5, 0.8, 0.95, 0.995)  # of the genes' log abundance
MAX_TRAINING_GENES = 1500
# The center and the penalty of the ridge on the intercept, on each slope, and on the log scale.
INTERCEPT_RIDGE = (-3.5, 0.1)
SLOPE_RIDGE = (0.0, 2.0)
LOG_SCALE_RIDGE = (-0.5, 10.0)
LOG_SCALE_BOUNDS = (np.log(0.25), np.log(2.0))
MIN_PROBABILITY = 1e-100
# Variances far below this are indistinguishable, and must not dominate a geometric mean.
VARIANCE_OFFSET = 0.01


def get_log_grids(design: SampleDesign) -> tuple[Floats, Floats]:
    """Return the log sample variances and the log replicate variances at which likelihoods are evaluated."""
    return LOG_SAMPLE_VARIANCES, LOG_REPLICATE_VARIANCES if design.has_repeated_samples else np.array([-np.inf])


def build_abundance_splines(log_abundance: Floats) -> Floats:
    """Return genes x terms of a linear spline basis."""
    knots = np.quantile(log_abundance, KNOT_QUANTILES)
    return np.clip(log_abundance[:, None], knots[:-1], knots[1:])


class VariancePosterior(NamedTuple):
    """The joint distribution of both variances on a grid."""

    probabilities: Floats  # sample variances x replicate variances x genes
    sample_variances: Floats
    replicate_variances: Floats

    def estimate_variances(self) -> Floats:
        """Return components x genes of offset geometric means."""
        log_means = (
            np.log1p(self.sample_variances / VARIANCE_OFFSET) @ self.probabilities.sum(axis=1),
            np.log1p(self.replicate_variances / VARIANCE_OFFSET) @ self.probabilities.sum(axis=0),
        )
        return VARIANCE_OFFSET * np.expm1(log_means)


class VariancePrior(NamedTuple):
    """Independent logistic distributions of the log of both variances."""

    design: SampleDesign
    locations: Floats  # components x genes
    scales: Floats  # per component

    @classmethod
    def fit(cls, design: SampleDesign, loglik: Floats, covariates: Floats, abundance: Floats) -> Self:
        """Maximize the penalized marginal likelihood, with genes x terms of `covariates`."""
        from scipy.optimize import minimize

        matrix = np.column_stack([np.ones(len(covariates)), covariates - covariates.mean(axis=0)])
        # The second key makes the selection independent of the order of the genes.
        order = np.lexsort((loglik[0, 0] - loglik[-1, -1], -abundance))
        # Quadratic spacing retains most of the abundant genes, which are few and informative.
        genes = order[np.unique((np.linspace(0, 1, MAX_TRAINING_GENES) ** 2 * (len(order) - 1)).astype(np.int64))]
        likelihood = special.softmax(loglik.take(genes, axis=-1), axis=(0, 1))
        center, penalty = np.transpose([INTERCEPT_RIDGE, *[SLOPE_RIDGE] * covariates.shape[1], LOG_SCALE_RIDGE])
        # Scaling the parameters by their approximate standard errors saves most of the iterations.
        units = 1 / np.sqrt(penalty + np.append((matrix[genes] ** 2).sum(axis=0), len(genes)) / 20)
        training_matrix = matrix[genes]
        log_grids = get_log_grids(design)

        def compute_objective(scaled_offsets: Floats) -> tuple[float, Floats]:
            offsets = scaled_offsets.reshape(2, -1) * units
            value, gradient = _compute_marginal_loglik(center + offsets, training_matrix, likelihood, log_grids)
            return (penalty * offsets**2).sum() - value, ((2 * penalty * offsets - gradient) * units).ravel()

        bounds = [(-np.inf, np.inf)] * matrix.shape[1] + [tuple((LOG_SCALE_BOUNDS - center[-1]) / units[-1])]
        solution = minimize(
            compute_objective, np.zeros(2 * len(center)), jac=True, bounds=bounds * 2, options={"ftol": 1e-6}
        )
        parameters = center + solution.x.reshape(2, -1) * units
        return cls(design, parameters[:, :-1] @ matrix.T, np.exp(parameters[:, -1]))

    @property
    def medians(self) -> Floats:
        """The median variances, as components x genes."""
        return np.exp(self.locations) * [[1], [self.design.has_repeated_samples]]

    def compute_posterior(self, gene_indices: Ints, loglik: Floats) -> VariancePosterior:
        """Return the posterior of `gene_indices`, whose log likelihoods are `loglik`."""
        from scipy.interpolate import make_interp_spline

        refinement = min(int(np.ceil(np.sqrt(self.design.residual_df / DF_PER_REFINEMENT))), MAX_REFINEMENT)
        log_grids = list(get_log_grids(self.design))
        for axis, nodes in enumerate(log_grids):
            if refinement > 1 and len(nodes) > 1:
                log_grids[axis] = np.linspace(nodes[0], nodes[-1], refinement * (len(nodes) - 1) + 1)
                interpolation = make_interp_spline(nodes, np.eye(len(nodes)))(log_grids[axis])
                loglik = np.moveaxis(np.tensordot(interpolation, loglik, (1, axis)), 0, axis)
        sample_masses, replicate_masses = (
            _compute_masses(special.expit(_standardize_edges(grid, location[gene_indices], scale)))
            for grid, location, scale in zip(log_grids, self.locations, self.scales, strict=True)
        )
        joint = np.exp(loglik - loglik.max(axis=(0, 1))) * sample_masses[:, None] * replicate_masses
        return VariancePosterior(joint / joint.sum(axis=(0, 1)), np.exp(log_grids[0]), np.exp(log_grids[1]))


def _standardize_edges(log_grid: Floats, locations: Floats, scale: float) -> Floats:
    """Return edges x genes: the midpoints of `log_grid`, in units of each gene's prior."""
    return ((log_grid[1:] + log_grid[:-1])[:, None] / 2 - locations) / scale


def _compute_masses(cdf: Floats) -> Floats:
    masses = np.ones((len(cdf) + 1, cdf.shape[1]))
    masses[:-1] = cdf
    masses[1:] -= cdf
    return np.maximum(masses, MIN_PROBABILITY)


def _compute_marginal_loglik(
    parameters: Floats, matrix: Floats, likelihood: Floats, log_grids: tuple[Floats, Floats]
) -> tuple[float, Floats]:
    """Return the value and the gradient. Each component's row of `parameters` has coefficients, then the log scale."""
    scales = np.exp(parameters[:, -1])
    edges = list(map(_standardize_edges, log_grids, parameters[:, :-1] @ matrix.T, scales, strict=True))
    cdfs = [special.expit(values) for values in edges]
    sample_masses, replicate_masses = map(_compute_masses, cdfs)
    conditionals = (
        np.einsum("srg,rg->sg", likelihood, replicate_masses),
        np.einsum("srg,sg->rg", likelihood, sample_masses),
    )
    marginal = np.einsum("sg,sg->g", conditionals[0], sample_masses)
    gradient = np.empty_like(parameters)
    for component, cdf in enumerate(cdfs):
        slopes = np.diff(conditionals[component], axis=0) * cdf * (1 - cdf) / marginal
        gradient[component, :-1] = slopes.sum(axis=0) @ matrix / scales[component]
        gradient[component, -1] = (slopes * edges[component]).sum()
    return np.log(marginal).sum(), gradient
