"""The mixture (1 - π) G₀ + π G₁ of the strengths of a group's cells.

G₀ is the nonparametric estimate from the reference cells. G₁ is G₀ after a shift, an optional contraction and a limited
blur. Both limits identify π: a free G₁ could absorb G₀, and a shifted G₀ could absorb a uniform response.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import fft

from ..._core.types import Floats
from .likelihood import Floats32

# The shapes of G₁. The first column is 1 if the response adds to expression, which contracts G₀ on the log scale, and
# 0 if it multiplies it. The second is the coefficient of variation of the shift between responding cells.
RESPONSE_SHAPES = np.array([(0, 0), (0, 0.2), (0, 0.4), (1, 0.1), (1, 0.2), (1, 0.4)])
N_COARSE_SHIFTS = 20
N_FINE_SHIFTS = 40
# The fine shifts span the coarse ones within this log likelihood of the best, extended by this factor.
PLAUSIBLE_LOG_RATIO = 10.0
SHIFT_MARGIN = 1.4
N_EM_ITERATIONS = 300
N_NEWTON_ITERATIONS = 10
MIN_MASS = 1e-12
MIN_FRACTION = 1e-4
PROFILE_FRACTIONS = np.linspace(0, 1, 101)
PROFILE_LOG_RATIO = 1.92  # half the 95% quantile of χ² with one degree of freedom


@dataclass(frozen=True)
class MixtureFit:
    """The maximum likelihood fraction under each candidate for G₁."""

    shifts: Floats
    null_prior: Floats32
    response_priors: Floats32  # candidates x grid
    null_densities: Floats32  # of the group's cells
    response_densities: Floats32  # candidates x the group's cells
    fractions: Floats32  # per candidate
    log_likelihoods: Floats  # per candidate
    n_effective_reference_cells: float

    @cached_property
    def best_index(self) -> int:
        """The index of the candidate with the highest likelihood."""
        return int(self.log_likelihoods.argmax())

    @property
    def fraction(self) -> float:
        """The estimate of π."""
        return float(self.fractions[self.best_index])

    def compute_probabilities(self, likelihoods: Floats32) -> Floats:
        """Return the posterior probability of G₁ for each row of `likelihoods`."""
        # An estimate on the boundary would override the evidence of every cell.
        margin = 0.5 / len(self.null_densities)
        fraction = min(max(self.fraction, margin), 1 - margin)
        response = fraction * (likelihoods @ self.response_priors[self.best_index])
        return np.asarray(response / (response + (1 - fraction) * (likelihoods @ self.null_prior)), np.float64)

    def compute_profile_interval(self) -> tuple[float, float]:
        """Return the 95% profile likelihood interval of π, widened for the error of G₀ where it overlaps G₁."""
        null = self.null_densities
        response = self.response_densities[self.best_index]
        overlap = np.mean(2 * np.sqrt(null * response) / (null + response))
        inflation = 1 + overlap * len(null) / self.n_effective_reference_cells
        cutoff = self.log_likelihoods.max() - PROFILE_LOG_RATIO * inflation
        candidates = self.response_densities[self.log_likelihoods >= cutoff]
        profile = [_sum_log_densities(null, candidates, np.float32(value)).max() for value in PROFILE_FRACTIONS]
        accepted = np.append(PROFILE_FRACTIONS[profile >= cutoff], self.fraction)
        half_step = PROFILE_FRACTIONS[1] / 2
        return float(accepted.min() - half_step), float(accepted.max() + half_step)


def fit_mixture(
    reference: Floats32, reference_weights: Floats, group: Floats32, grid: Floats, shifts: Floats | None = None
) -> MixtureFit:
    """Fit to the cells x `grid` likelihoods of `reference` and `group`. By default, `shifts` are found by a search."""
    weights = reference_weights / reference_weights.sum()
    n_effective = float(1 / (weights @ weights))
    null_prior = _fit_null_prior(reference, weights.astype(np.float32), n_effective)
    null_densities = group @ null_prior

    def fit_candidates(values: Floats) -> MixtureFit:
        priors = _shift_prior(null_prior, grid, values)
        densities = priors @ group.T
        fractions = _maximize_fractions(null_densities, densities)
        log_likelihoods = _sum_log_densities(null_densities, densities, fractions[:, None])
        return MixtureFit(
            values, null_prior, priors, null_densities, densities, fractions, log_likelihoods, n_effective
        )

    if shifts is None:
        max_shift = np.ptp(grid)
        coarse = fit_candidates(np.geomspace((grid[1] - grid[0]) / 4, max_shift, N_COARSE_SHIFTS))
        profile = coarse.log_likelihoods.reshape(N_COARSE_SHIFTS, -1).max(axis=1)
        plausible = coarse.shifts[profile > profile.max() - PLAUSIBLE_LOG_RATIO]
        shifts = np.geomspace(plausible[0] / SHIFT_MARGIN, min(plausible[-1] * SHIFT_MARGIN, max_shift), N_FINE_SHIFTS)
    return fit_candidates(shifts)


def _fit_null_prior(likelihoods: Floats32, weights: Floats32, n_effective: float) -> Floats32:
    """Run EM, and add one cell's mass uniformly, for strengths that the reference lacks by chance."""
    size = likelihoods.shape[1]
    prior = np.full(size, 1 / size, np.float32)
    for _ in range(N_EM_ITERATIONS):
        prior = np.maximum(prior * (weights / (likelihoods @ prior) @ likelihoods), MIN_MASS)
    return np.asarray((n_effective * prior + 1 / size) / (n_effective + 1), np.float32)


def _shift_prior(prior: Floats32, grid: Floats, shifts: Floats) -> Floats32:
    """Return (`shifts` x `RESPONSE_SHAPES`) x `grid` of candidates for G₁. Mass beyond `grid` stays at its ends."""
    size = len(grid)
    step = grid[1] - grid[0]
    is_additive, cv = np.tile(RESPONSE_SHAPES, (len(shifts), 1)).T[:, :, None]
    shift = np.repeat(shifts, len(RESPONSE_SHAPES))[:, None]
    median = np.searchsorted(np.cumsum(prior), 0.5)
    targets = np.clip(median + shift / step + np.exp(-is_additive * shift) * (np.arange(size) - median), 0, size - 1)
    # Each atom is split between the two nearest grid points.
    left = np.minimum(targets.astype(np.int64), size - 2)
    flat_left = (left + size * np.arange(len(shift))[:, None]).ravel()
    right_mass = prior * (targets - left)
    mass = np.bincount(flat_left, (prior - right_mass).ravel(), left.size)
    mass += np.bincount(flat_left + 1, right_mass.ravel(), left.size)
    kernels = np.exp(-0.5 * (np.arange(-size, size + 1) / np.maximum(cv * shift / step, 0.1)) ** 2)
    kernels /= kernels.sum(axis=1, keepdims=True)
    blurred = fft.irfft(fft.rfft(mass.reshape(-1, size), 3 * size) * fft.rfft(kernels, 3 * size))
    folded = np.add.reduceat(blurred, [0, *range(size + 1, 2 * size)], axis=1)
    return np.asarray(np.maximum(folded, MIN_MASS), np.float32)


def _sum_log_densities(null: Floats32, response: Floats32, fraction: Floats32 | np.float32) -> Floats:
    return np.asarray(np.log((1 - fraction) * null + fraction * response).sum(axis=1, dtype=np.float64))


def _maximize_fractions(null: Floats32, response: Floats32) -> Floats32:
    """Maximize the concave log likelihood of each row of `response`, by Newton steps that fall back to bisection."""
    difference = response - null
    lower = np.full(len(response), MIN_FRACTION, np.float32)
    upper = 1 - lower
    fractions = (lower + upper) / 2
    for _ in range(N_NEWTON_ITERATIONS):
        derivatives = difference / (null + fractions[:, None] * difference)
        gradients = derivatives.sum(axis=1)
        lower = np.where(gradients > 0, fractions, lower)
        upper = np.where(gradients > 0, upper, fractions)
        proposals = fractions + gradients / (np.vecdot(derivatives, derivatives) + MIN_MASS)
        fractions = np.where((lower <= proposals) & (proposals <= upper), proposals, (lower + upper) / 2)
    is_on_boundary = np.sum(difference / response, axis=1) >= 0  # the gradient at 1, which the steps only approach
    return np.where(is_on_boundary, np.float32(1), fractions)
