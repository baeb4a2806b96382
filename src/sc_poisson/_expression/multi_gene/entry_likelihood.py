"""The log likelihood of every entry of a chunk, for any link and noise.

Each cell's row is processed in stages, each a vectorizable loop over genes: the link gives the means m, the noise
gives the log likelihood and its derivatives in log m, and the link's chain rule converts these to derivatives in η.
`Noise` adds the terms that do not depend on m.
"""

from typing import NamedTuple

import numpy as np

from ..._core.jit import kernel, nonallocating
from ..._core.numerics.elementary import exp, log
from ..._core.types import Floats, Ints
from .sparse_likelihood import MAX_TERM, Float32s

POISSON, GAMMA, POINT_GAMMA = range(3)
# Rows of `noise_sums`: each gene's first and negative second derivatives in log φ and logit π, summed over cells.
PHI_GRADIENT, PHI_CURVATURE, PI_GRADIENT, PI_CURVATURE, MIXED_CURVATURE = range(5)
N_NOISE_SUMS = 5

# Means stay in a range where float32 sums neither overflow nor slow down on subnormal numbers.
MAX_LOG_MEAN = 40.0
MIN_TERM = 1e-20


class NoiseConstants(NamedTuple):
    """Each gene's noise parameters, with the transformations that the kernels need."""

    phi: Floats
    shape: Floats  # 1 / φ
    pi: Floats
    odds: Floats  # π / (1 - π)
    shift: Floats  # -log(1 - π), added to the Gamma component's log mean so that E u = 1


@nonallocating
def _apply_log_link(x: Floats, eta: Floats, offset: float, shift: Floats, mean: Floats, loglik: Floats) -> None:
    for j in range(len(x)):
        log_mean = min(eta[j] + offset + shift[j], MAX_LOG_MEAN)
        mean[j] = exp(log_mean) + MIN_TERM
        loglik[j] = x[j] * log_mean


@nonallocating
def _apply_identity_link(x: Floats, eta: Floats, mean: Floats, loglik: Floats) -> None:
    for j in range(len(x)):
        mean[j] = eta[j]
        loglik[j] = x[j] * log(eta[j])


@nonallocating
def _compute_poisson_terms(x: Floats, mean: Floats, loglik: Floats, score: Floats, weight: Floats) -> None:
    for j in range(len(x)):
        loglik[j] -= mean[j]
        score[j] = x[j] - mean[j]
        weight[j] = mean[j]


@nonallocating
def _compute_gamma_terms(
    x: Floats,
    mean: Floats,
    phi: Floats,
    shape: Floats,
    loglik: Floats,
    score: Floats,
    weight: Floats,
    neg_log_p0: Floats,
    q: Floats,
) -> None:
    """Also write `neg_log_p0`, which is -log P(x = 0), and `q`, which is 1 / (1 + φm)."""
    for j in range(len(x)):
        neg_log_p0[j] = log(1.0 + phi[j] * mean[j])  # φ ≥ 1e-6, so the rounding error is at most 1e-10
    for j in range(len(x)):
        q[j] = 1.0 / (1.0 + phi[j] * mean[j])
        neg_log_p0[j] = shape[j] * neg_log_p0[j]
        loglik[j] -= (1.0 + phi[j] * x[j]) * neg_log_p0[j]
        score[j] = (x[j] - mean[j]) * q[j]
        weight[j] = mean[j] * (1.0 + phi[j] * x[j]) * q[j] * q[j]


@nonallocating
def _add_zero_mass(x: Floats, odds: Floats, loglik: Floats, responsibility: Floats) -> None:
    """Add the point mass to zero counts. `responsibility` is the posterior probability of the Gamma component."""
    for j in range(len(x)):
        gamma_pmf = exp(loglik[j])
        total = odds[j] + gamma_pmf
        responsibility[j] = gamma_pmf / total if x[j] == 0 else 1.0
        loglik[j] = log(total) if x[j] == 0 else loglik[j]


@nonallocating
def _accumulate_phi_derivatives(
    x: Floats,
    mean: Floats,
    phi: Floats,
    neg_log_p0: Floats,
    q: Floats,
    responsibility: Floats,
    gradient: Floats,
    curvature: Floats,
) -> None:
    """Accumulate the derivatives in log φ, and overwrite `neg_log_p0` with each entry's score in log φ."""
    for j in range(len(x)):
        phi_score = neg_log_p0[j] - (1.0 + phi[j] * x[j]) * mean[j] * q[j]
        phi_curvature = neg_log_p0[j] - mean[j] * q[j] + phi[j] * mean[j] * (x[j] - mean[j]) * q[j] * q[j]
        gradient[j] += responsibility[j] * phi_score
        curvature[j] += responsibility[j] * (phi_curvature - (1.0 - responsibility[j]) * phi_score * phi_score)
        neg_log_p0[j] = phi_score


@nonallocating
def _accumulate_pi_derivatives(
    mean: Floats,
    noise: NoiseConstants,
    score: Floats,
    weight: Floats,
    phi_score: Floats,
    responsibility: Floats,
    noise_sums: Floats,
) -> None:
    """Accumulate the derivatives in logit π, which also changes the Gamma component's mean, because E u = 1."""
    phi = noise.phi
    pi = noise.pi
    gradient = noise_sums[PI_GRADIENT]
    curvature = noise_sums[PI_CURVATURE]
    mixed_curvature = noise_sums[MIXED_CURVATURE]
    for j in range(len(mean)):
        r = responsibility[j]
        pi_score = pi[j] * score[j] - 1.0
        gradient[j] += r * pi_score
        curvature[j] += r * (pi[j] * (pi[j] * weight[j] - (1.0 - pi[j]) * score[j]) - (1.0 - r) * pi_score * pi_score)
    for j in range(len(mean)):
        r = responsibility[j]
        pi_score = pi[j] * score[j] - 1.0
        y = phi[j] * mean[j]
        mixed_curvature[j] += r * (pi[j] * score[j] * y / (1.0 + y) - (1.0 - r) * phi_score[j] * pi_score)


@nonallocating
def _write_log_link_derivatives(
    score: Floats, weight: Floats, responsibility: Floats, eta_score: Floats, eta_weight: Floats
) -> None:
    for j in range(len(score)):
        eta_score[j] = responsibility[j] * score[j] + MIN_TERM
        eta_weight[j] = responsibility[j] * weight[j] + MIN_TERM


@nonallocating
def _write_identity_link_derivatives(
    x: Floats, mean: Floats, phi: Floats, score: Floats, eta_score: Floats, eta_weight: Floats
) -> None:
    """`eta_weight` has the same expectation as the curvature, but is never negative."""
    for j in range(len(x)):
        eta_score[j] = min(score[j] / mean[j], MAX_TERM)
        eta_weight[j] = min(x[j] / (mean[j] * mean[j] * (1.0 + phi[j] * mean[j])), MAX_TERM)


@kernel
def compute_entry_terms(
    csr: tuple[Ints, ...],
    eta: Floats,
    offsets: Floats,
    is_log: bool,
    noise_kind: int,
    constants: NoiseConstants,
    cell_logliks: Floats,
    eta_scores: Float32s,
    eta_weights: Float32s,
    noise_sums: Floats,
) -> None:
    """Write `cell_logliks` and the entries' derivatives in η, and add to `noise_sums` unless it has no rows."""
    indptr, indices, counts = csr
    phi, shape, _, odds, shift = constants
    n_genes = eta.shape[1]
    x = np.empty(n_genes)
    mean = np.empty(n_genes)
    loglik = np.empty(n_genes)
    score = np.empty(n_genes)
    weight = np.empty(n_genes)
    scratch = np.empty(n_genes)  # -log P(x = 0), and then the score in log φ
    q = np.empty(n_genes)
    responsibility = np.empty(n_genes)
    for j in range(len(x)):
        x[j] = 0.0
        responsibility[j] = 1.0
    for cell in range(len(cell_logliks)):
        for entry in range(indptr[cell], indptr[cell + 1]):
            x[indices[entry]] = counts[entry]
        if is_log:
            _apply_log_link(x, eta[cell], offsets[cell], shift, mean, loglik)
        else:
            _apply_identity_link(x, eta[cell], mean, loglik)
        if noise_kind == POISSON:
            _compute_poisson_terms(x, mean, loglik, score, weight)
        else:
            _compute_gamma_terms(x, mean, phi, shape, loglik, score, weight, scratch, q)
        if noise_kind == POINT_GAMMA:
            _add_zero_mass(x, odds, loglik, responsibility)
        if noise_kind != POISSON and len(noise_sums):
            _accumulate_phi_derivatives(
                x, mean, phi, scratch, q, responsibility, noise_sums[PHI_GRADIENT], noise_sums[PHI_CURVATURE]
            )
        if noise_kind == POINT_GAMMA and len(noise_sums):
            _accumulate_pi_derivatives(mean, constants, score, weight, scratch, responsibility, noise_sums)
        if is_log:
            _write_log_link_derivatives(score, weight, responsibility, eta_scores[cell], eta_weights[cell])
        else:
            _write_identity_link_derivatives(x, mean, phi, score, eta_scores[cell], eta_weights[cell])
        total = 0.0
        for j in range(len(x)):
            total += loglik[j]
            x[j] = 0.0
        cell_logliks[cell] = total
