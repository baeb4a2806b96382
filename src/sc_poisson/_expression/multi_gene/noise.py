"""The distribution of the noise u, which has mean 1: none, Gamma or point-Gamma.

Its parameters are one row per gene: empty, (log φ) or (log φ, logit π).
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from scipy.special import betaln, digamma, expit, gammaln, zeta

from ..._core.types import Floats
from .entry_likelihood import POINT_GAMMA, POISSON, NoiseConstants
from .totals import CountTotals

type NoiseName = Literal["gamma", "point_gamma"] | None
NOISES: tuple[NoiseName, ...] = (None, "gamma", "point_gamma")  # indexed by the number of parameters

INITIAL_PARAMETERS = np.array([np.log(0.2), -3.0])
LOWER_BOUNDS = np.array([np.log(1e-6), -14.0])
UPPER_BOUNDS = np.array([np.log(1e4), 7.0])
MAX_STEP = 1.0
MIN_CURVATURE = 1e-8


@dataclass(frozen=True)
class Noise:
    """u is 0 with probability π, and otherwise Gamma with squared coefficient of variation φ."""

    parameters: Floats

    @classmethod
    def initialize(cls, name: NoiseName, n_genes: int) -> Self:
        """Return the noise that a fit starts from."""
        return cls(np.tile(INITIAL_PARAMETERS[: NOISES.index(name)], (n_genes, 1)))

    @classmethod
    def from_estimates(cls, name: NoiseName, phi: Floats, pi: Floats) -> Self:
        """Return the noise with each gene's `phi` and `pi`, ignoring those that the distribution `name` lacks."""
        columns = [np.log(phi) if name else phi, np.log(pi / (1 - pi)) if name == "point_gamma" else pi]
        return cls(np.column_stack(columns)[:, : NOISES.index(name)])

    @property
    def kind(self) -> int:
        """The index of the distribution in `NOISES`, which is also its number of parameters."""
        return self.parameters.shape[1]

    @property
    def phi(self) -> Floats:
        """Each gene's dispersion."""
        return np.zeros(len(self.parameters)) if self.kind == POISSON else np.exp(self.parameters[:, 0])

    @property
    def pi(self) -> Floats:
        """Each gene's point mass at 0."""
        return expit(self.parameters[:, 1]) if self.kind == POINT_GAMMA else np.zeros(len(self.parameters))

    def compute_constants(self) -> NoiseConstants:
        """Return the input of `compute_entry_terms`."""
        phi = self.phi
        pi = self.pi
        return NoiseConstants(phi, phi if self.kind == POISSON else 1 / phi, pi, pi / (1 - pi), -np.log1p(-pi))

    def compute_mean_free_loglik(self, totals: CountTotals) -> float:
        """Return the terms of the log likelihood that do not depend on the means, except for Σ log x!."""
        if self.kind == POISSON:
            return 0.0
        x = totals.counts
        shape = 1 / self.phi[totals.genes]
        gamma_terms = gammaln(x) - betaln(x, shape) - x * np.log(shape)
        return float(totals.frequencies @ gamma_terms + len(totals.cell_totals) * np.log1p(-self.pi).sum())

    def compute_step(self, noise_sums: Floats, totals: CountTotals) -> Floats:
        """Return a bounded Newton step from the `noise_sums` of `compute_entry_terms`.

        It uses the absolute eigenvalues of the curvature, so it ascends even where the likelihood is convex.
        """
        if self.kind == POISSON:
            return self.parameters
        gradient, curvature = self._compute_derivatives(noise_sums, totals)
        min_step = LOWER_BOUNDS[: self.kind] - self.parameters
        max_step = UPPER_BOUNDS[: self.kind] - self.parameters
        is_free = np.where(gradient < 0, min_step < 0, max_step > 0)
        eigenvalues, eigenvectors = np.linalg.eigh(curvature * is_free[:, :, None] * is_free[:, None, :])
        rotated_gradient = np.einsum("gab,ga->gb", eigenvectors, gradient * is_free)
        damped_curvature = np.maximum(np.abs(eigenvalues), np.abs(rotated_gradient) / MAX_STEP) + MIN_CURVATURE
        step = np.einsum("gab,gb->ga", eigenvectors, rotated_gradient / damped_curvature)
        return np.clip(step, min_step, max_step)

    def _compute_derivatives(self, noise_sums: Floats, totals: CountTotals) -> tuple[Floats, Floats]:
        """Return each gene's gradient and negative Hessian: `noise_sums` plus those of the mean-free terms."""
        x = totals.counts
        shape = 1 / self.phi[totals.genes]
        pi = self.pi
        n_cells = len(totals.cell_totals)
        digamma_terms = shape * (digamma(x + shape) - digamma(shape))
        trigamma_terms = shape**2 * (zeta(2, shape) - zeta(2, x + shape))
        phi_gradient, phi_curvature, pi_gradient, pi_curvature, mixed_curvature = noise_sums
        phi_gradient = phi_gradient + totals.sum_by_gene(x - digamma_terms)
        phi_curvature = phi_curvature - totals.sum_by_gene(digamma_terms - trigamma_terms)
        pi_gradient = pi_gradient + n_cells * (1 - pi)
        pi_curvature = pi_curvature + n_cells * pi * (1 - pi)
        gradient = np.column_stack([phi_gradient, pi_gradient])
        curvature = np.array([[phi_curvature, mixed_curvature], [mixed_curvature, pi_curvature]]).T
        return gradient[:, : self.kind], curvature[:, : self.kind, : self.kind]
