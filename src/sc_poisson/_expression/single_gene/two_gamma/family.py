"""The solver of the two-Gamma family."""

from collections.abc import Collection, Mapping

import numpy as np
from scipy import special

from ...._core.types import Floats, Ints
from ...._measurement.summary.reduce import LOG_SIZE
from ...._measurement.summary.summary import Summary
from ..contract import FamilyFit
from ..priors import UPPER, Priors
from .likelihood import (
    LOWER_BOUNDS,
    MAX_DISPERSIONS,
    N_PARAMETERS,
    OFF_DISPERSION,
    OFF_MEAN,
    ON_DISPERSION,
    ON_MEAN,
    WEIGHT_LOGIT,
    maximize_likelihoods,
)

MEAN_INDICES = [OFF_MEAN, ON_MEAN]
DISPERSION_INDICES = [OFF_DISPERSION, ON_DISPERSION]

# Each starting point splits the NPMLE's atoms at one of these multiples of the gene's mean.
SPLIT_RATIOS = (0.2, 5.0, 1.0)
# If the first two starting points reach log likelihoods this close, the third is skipped.
AGREEMENT_TOLERANCE = 0.1
# The limits of a starting point: (min, max) x (off, on) of the dispersion, and of a mean relative to the gene's.
START_DISPERSION_LIMITS = np.array([[0.2, 0.05], [0.4, 1e3]])
MIN_START_MEAN_RATIO = 0.1
# The search with measurement noise starts from at least this fraction of a dispersion, even if θ explains all of it.
MIN_DISPERSION_FRACTION = 0.02
# The NPMLE bounds the gain in log likelihood over one Gamma. A unit is skipped if that bound is below this.
MIN_NPMLE_GAIN = 6.0
# It is also skipped if the NPMLE's mean count exceeds BASELINE_COUNT by too little, on average or summed over the
# cells, as a second population would then be too weakly expressed or too small.
BASELINE_COUNT = 0.5
MIN_MEAN_EXCESS = 0.012
MIN_TOTAL_EXCESS = 6.0


def fit_two_gamma(
    summary: Summary, theta: float, previous_fits: Mapping[str, FamilyFit], requested: Collection[str]
) -> dict[str, FamilyFit]:
    """Fit two Gammas from several starting points. The components of each unit are sorted by mean."""
    gamma = previous_fits["gamma"]
    npmle = previous_fits["npmle"]
    mean = gamma.columns["mean"]
    # Unless a search improves on it, the single Gamma has all the weight.
    zeros = np.zeros_like(mean)
    loglik = gamma.loglik.copy()
    weights = np.column_stack([zeros, zeros + 1])
    means = np.column_stack([zeros, mean])
    dispersions = np.column_stack([zeros, gamma.columns["dispersion"]])
    units = _select_candidates(summary, gamma, npmle)
    if len(units):
        parameters, search_loglik = _search_from_starts(
            summary.take(units), npmle.priors.take(units), mean[units], theta
        )
        is_improved = search_loglik > loglik[units]
        improved_units = units[is_improved]
        parameters = parameters[is_improved]
        logit = parameters[:, WEIGHT_LOGIT]
        loglik[improved_units] = search_loglik[is_improved]
        weights[improved_units] = special.expit(np.column_stack([-logit, logit]))
        means[improved_units] = np.exp(parameters[:, MEAN_INDICES])
        dispersions[improved_units] = _decode_dispersions(parameters)
    order = np.argsort(means, axis=1, kind="stable")
    weights, means, dispersions = (np.take_along_axis(values, order, 1) for values in (weights, means, dispersions))
    priors = Priors.from_padded(weights, means, means, dispersions)
    return {"two_gamma": FamilyFit(loglik, priors, np.full(len(mean), float(N_PARAMETERS)))}


def _select_candidates(summary: Summary, gamma: FamilyFit, npmle: FamilyFit) -> Ints:
    """Return the indices of the units in which a second population could be detected."""
    n_cells = summary.sum_over_cells(1.0)
    mean_size = summary.sum_over_cells(np.exp(summary.rows[LOG_SIZE])) / n_cells
    atom_counts = npmle.priors.components[:, UPPER] * mean_size[npmle.priors.unit_of_component]
    mean_excess = npmle.priors.compute_average(np.maximum(atom_counts - BASELINE_COUNT, 0))
    is_detectable = mean_excess > np.maximum(MIN_MEAN_EXCESS, MIN_TOTAL_EXCESS / n_cells)
    return np.flatnonzero((npmle.loglik - gamma.loglik > MIN_NPMLE_GAIN) & is_detectable)


def _search_from_starts(summary: Summary, npmle: Priors, mean: Floats, theta: float) -> tuple[Floats, Floats]:
    """Return each unit's best parameters and their log likelihood."""
    best_parameters = np.zeros((len(mean), N_PARAMETERS))
    best_loglik = np.full(len(mean), -np.inf)
    is_active = np.ones(len(mean), bool)
    starts = np.array([_compute_start(npmle, mean, split_ratio) for split_ratio in SPLIT_RATIOS])
    for k, start in enumerate(starts):
        is_new_start = (starts[:k, :, WEIGHT_LOGIT] != start[:, WEIGHT_LOGIT]).all(axis=0)
        units = np.flatnonzero(is_active & is_new_start)
        subset = summary.take(units)
        parameters = start[units]
        loglik = np.empty(len(units))
        # Integrating over measurement noise is slow, so these searches use θ = 0, and the dispersions absorb it.
        maximize_likelihoods(subset.indptr, subset.rows, 0.0, parameters, loglik)
        previous_loglik = best_loglik[units]
        is_improved = loglik > previous_loglik
        best_parameters[units[is_improved]] = parameters[is_improved]
        best_loglik[units[is_improved]] = loglik[is_improved]
        is_active[units] = np.abs(loglik - previous_loglik) > AGREEMENT_TOLERANCE
    if theta:
        total_phi = _decode_dispersions(best_parameters)
        phi = np.maximum((total_phi - theta) / (1 + theta), MIN_DISPERSION_FRACTION * total_phi)
        best_parameters[:, DISPERSION_INDICES] = np.maximum(_encode_dispersions(phi), LOWER_BOUNDS[DISPERSION_INDICES])
        maximize_likelihoods(summary.indptr, summary.rows, theta, best_parameters, best_loglik)
    return best_parameters, best_loglik


def _compute_start(npmle: Priors, mean: Floats, split_ratio: float) -> Floats:
    """Match each population to the moments of the atoms on its side of `split_ratio` · `mean`, at least one each."""
    location = npmle.components[:, UPPER]
    is_on = location > split_ratio * mean[npmle.unit_of_component]
    is_on[npmle.indptr[:-1]] = False
    is_on[npmle.indptr[1:] - 1] = True
    weight, first_moment, second_moment = (
        np.column_stack([npmle.compute_average(is_member * location**power) for is_member in (~is_on, is_on)])
        for power in range(3)
    )
    means = np.maximum(first_moment / weight, MIN_START_MEAN_RATIO * mean[:, None])
    phi = np.clip(second_moment / weight / means**2 - 1, *START_DISPERSION_LIMITS)
    start = np.empty((len(mean), N_PARAMETERS))
    start[:, MEAN_INDICES] = np.log(means)
    start[:, DISPERSION_INDICES] = _encode_dispersions(phi)
    start[:, WEIGHT_LOGIT] = np.log(weight[:, 1] / weight[:, 0])
    return start


def _encode_dispersions(phi: Floats) -> Floats:
    """Map `phi`, of shape units x (off, on), to the kernel's logit scale."""
    return special.logit(phi / MAX_DISPERSIONS)


def _decode_dispersions(parameters: Floats) -> Floats:
    """Return φ, of shape units x (off, on), from the kernel's `parameters`."""
    return MAX_DISPERSIONS * special.expit(parameters[:, DISPERSION_INDICES])
