"""A linear design on samples, with a random effect for each replicate."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg, sparse

from ..._core.types import Floats, Ints
from ..._measurement.bias import COLLINEARITY_TOLERANCE

MIN_REPLICATES = 2  # per arm; applies to cells where they are the replicates


@dataclass(frozen=True)
class SampleDesign:
    """The linear predictor `matrix @ β` of the samples. The effect to test is `contrast_vector @ β`.

    `matrix` may be rank deficient, and has no terms for the replicates. Samples with equal `replicate_codes` share a
    random effect, whose variance the tests estimate.
    """

    matrix: Floats  # samples x terms
    contrast_vector: Floats  # per term
    replicate_codes: Ints | None  # per sample; None if cells are the replicates

    @classmethod
    def from_two_groups(cls, arm_codes: Ints, covariates: Floats, replicate_codes: Ints | None) -> Self:
        """Build the design whose effect is arm 1 minus arm 0, adjusted for samples x terms of `covariates`."""
        matrix = np.column_stack([np.ones(len(arm_codes)), covariates, arm_codes.astype(np.float64)])
        contrast_vector = np.zeros(matrix.shape[1])
        contrast_vector[-1] = 1
        return cls(matrix, contrast_vector, replicate_codes)

    @property
    def n_samples(self) -> int:
        """The number of rows of `matrix`."""
        return len(self.matrix)

    @property
    def has_replicates(self) -> bool:
        """Whether the samples come from replicates, whose variance must be estimated."""
        return self.replicate_codes is not None

    @property
    def has_repeated_samples(self) -> bool:
        """Whether any replicate has several samples."""
        return self.membership.shape[0] < self.n_samples

    @cached_property
    def replicate_indices(self) -> Ints:
        """Each sample's row in `membership`. Without replicates, each sample has its own row."""
        if self.replicate_codes is None:
            return np.arange(self.n_samples)
        return np.unique(self.replicate_codes, return_inverse=True)[1]

    @cached_property
    def membership(self) -> sparse.csr_array:
        """The indicator matrix of replicates x samples."""
        return sparse.csr_array((np.ones(self.n_samples), (self.replicate_indices, np.arange(self.n_samples))))

    @cached_property
    def terms(self) -> Floats:
        """Orthogonal samples x terms with the span of `matrix`. The coefficient of the last term is the effect."""
        nuisance, effect_term = self._split_terms
        basis = _compute_basis(_standardize_terms(nuisance))
        return np.column_stack([basis, effect_term - basis @ (effect_term @ basis)])

    @property
    def residual_df(self) -> int:
        """The number of samples minus the rank of `matrix`."""
        return self.n_samples - self.terms.shape[1]

    @cached_property
    def within_df(self) -> int:
        """The part of `residual_df` that is within replicates."""
        within_terms = self._subtract_replicate_means(self.terms / np.linalg.norm(self.terms, axis=0))
        return self.n_samples - self.membership.shape[0] - _compute_basis(within_terms).shape[1]

    @property
    def is_confounded(self) -> bool:
        """Whether the effect is not estimable."""
        if self.n_samples == 0:
            return True
        _, effect_term = self._split_terms
        return bool(np.sum(self.terms[:, -1] ** 2) <= COLLINEARITY_TOLERANCE * np.sum(effect_term**2))

    @cached_property
    def is_testable(self) -> bool:
        """Whether the effect is estimable, with enough replicates to estimate its variance."""
        if self.is_confounded or not self.has_replicates:
            return not self.is_confounded
        levels, level_codes = np.unique(self._split_terms[1], return_inverse=True)
        # With two groups, these are the numbers of replicates in each.
        n_outside_level = np.count_nonzero(self.membership @ (level_codes[:, None] != np.arange(len(levels))), axis=0)
        if self.residual_df <= 0 or (len(levels) > 1 and n_outside_level.min() < MIN_REPLICATES):
            return False
        within_terms = self._subtract_replicate_means(self.terms / np.linalg.norm(self.terms, axis=0))
        within_rank = _compute_basis(within_terms).shape[1]
        is_within_replicates = within_rank > _compute_basis(within_terms[:, :-1]).shape[1]
        between_df = self.membership.shape[0] + within_rank - self.terms.shape[1]
        return is_within_replicates or between_df > 0

    @cached_property
    def n_pairs(self) -> int:
        """The number of replicates whose samples differ in a term of the contrast. It is 0 unless `is_testable`."""
        if not self.is_testable:
            return 0
        terms = self.matrix[:, self.contrast_vector != 0]
        is_varying = np.abs(self._subtract_replicate_means(terms)) > COLLINEARITY_TOLERANCE * np.ptp(terms, axis=0)
        return int(np.count_nonzero(self.membership @ is_varying.any(axis=1)))

    @cached_property
    def _split_terms(self) -> tuple[Floats, Floats]:
        """The terms of the null model, and the term whose coefficient is the effect.

        The effect replaces the coefficient that has the largest weight in `contrast_vector`.
        """
        pivot = np.abs(self.contrast_vector).argmax()
        effect_term = self.matrix[:, pivot] / self.contrast_vector[pivot]
        nuisance = self.matrix - np.outer(effect_term, self.contrast_vector)
        # Rounding errors must not become a term.
        nuisance[np.abs(nuisance) <= COLLINEARITY_TOLERANCE * np.abs(self.matrix)] = 0
        return np.delete(nuisance, pivot, axis=1), effect_term

    def _subtract_replicate_means(self, terms: Floats) -> Floats:
        return terms - self.membership.T @ (self.membership @ terms / self.membership.sum(axis=1)[:, None])


def _compute_basis(terms: Floats) -> Floats:
    """Return an orthonormal basis of `terms` of order 1. The threshold is absolute, as all may be rounding errors."""
    vectors, singular_values, _ = linalg.svd(terms, full_matrices=False)
    return vectors[:, singular_values > COLLINEARITY_TOLERANCE * np.sqrt(len(terms))]


def _standardize_terms(terms: Floats) -> Floats:
    """Return terms of order 1 with the same span. Constant terms become one intercept, which allows centering."""
    max_abs = np.abs(terms).max(axis=0)
    is_varying = terms.std(axis=0) > COLLINEARITY_TOLERANCE * max_abs
    varying = terms.compress(is_varying, axis=1)
    if not max_abs[~is_varying].any():
        return varying / max_abs[is_varying]
    return np.column_stack([np.ones(len(terms)), (varying - varying.mean(axis=0)) / varying.std(axis=0)])
