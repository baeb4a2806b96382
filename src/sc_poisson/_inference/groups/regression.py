"""Generalized least squares on samples, for all genes at once. Genes are the last axis of every array.

A gene's covariance matrix is diag(1 / weights), plus the replicate variance for each two samples of one replicate. The
Woodbury identity reduces its inverse to sums over each replicate, so the cost is linear in the number of samples.
"""

from typing import NamedTuple

import numpy as np

from ..._core.types import Floats
from .design import SampleDesign

# Bounds the condition number of the normal equations, so that they need no ridge.
MIN_WEIGHT = 1e-6
# With fewer terms, loops that are vectorized over genes are faster than one LAPACK call per gene.
MIN_LAPACK_TERMS = 10


class LinearFit(NamedTuple):
    """The solution of a `SampleRegression`."""

    effect: Floats  # per gene
    fitted: Floats  # samples x genes; includes `replicate_effects`
    replicate_effects: Floats  # replicates x genes


class SampleRegression:
    """The regression with samples x genes of `weights`. With `is_null`, the effect is fixed at 0.

    `replicate_variance` is ignored unless the design has repeated samples.
    """

    def __init__(
        self, design: SampleDesign, weights: Floats, replicate_variance: Floats | float, *, is_null: bool = False
    ) -> None:
        self._design = design
        self._is_null = is_null
        self._terms = design.terms[:, :-1] if is_null else design.terms
        self._weights = np.maximum(weights, MIN_WEIGHT)
        gram = _compute_gram(self._terms, self._weights)
        if design.has_repeated_samples:
            self._shrinkage = replicate_variance / (1 + replicate_variance * (design.membership @ self._weights))
            gram -= _sum_outer_products(_sum_terms(design, self._terms, self._weights), self._shrinkage)
        self._factor = _factorize(gram)

    @property
    def effect_variance(self) -> Floats:
        """The variance of each gene's effect. It is undefined with `is_null`."""
        return self._factor[-1, -1] ** -2

    def fit(self, values: Floats) -> LinearFit:
        """Regress samples x genes of `values` on the design."""
        coefficients = _solve_factorized(self._factor, self._terms.T @ self._apply_precision(values))
        effect = np.zeros(values.shape[1]) if self._is_null else coefficients[-1]
        fitted = self._terms @ coefficients
        if not self._design.has_repeated_samples:
            return LinearFit(effect, fitted, np.zeros((0, len(effect))))
        replicate_effects = self._predict_replicate_effects(values - fitted)
        return LinearFit(effect, fitted + replicate_effects[self._design.replicate_indices], replicate_effects)

    def compute_influence(self) -> Floats:
        """Return samples x genes of the derivatives of the effect in the values."""
        unit_vector = np.zeros(self._factor.shape[1:])
        unit_vector[-1] = 1
        return self._apply_precision(self._terms @ _solve_factorized(self._factor, unit_vector))

    def compute_variance_slopes(self) -> Floats:
        """Return the derivatives of `effect_variance` in the sample variance and in the replicate variance."""
        influence = self.compute_influence()
        return np.array([(values**2).sum(axis=0) for values in (influence, self._design.membership @ influence)])

    def _predict_replicate_effects(self, residuals: Floats) -> Floats:
        return self._shrinkage * (self._design.membership @ (self._weights * residuals))

    def _apply_precision(self, values: Floats) -> Floats:
        """Multiply `values` by the inverse of each gene's covariance matrix."""
        if self._design.has_repeated_samples:
            values = values - self._predict_replicate_effects(values)[self._design.replicate_indices]
        return self._weights * values


def compute_reml_terms(
    design: SampleDesign, weights: Floats, values: Floats, replicate_variances: Floats
) -> tuple[Floats, Floats]:
    """Return `replicate_variances` x genes of the residual sum of squares and of the log determinants.

    The restricted log likelihood is (Σ ln `weights` - their sum) / 2, up to a constant.
    """
    terms = design.terms
    weights = np.maximum(weights, MIN_WEIGHT)
    weighted_values = weights * values
    # With `values` as a last term, the last pivot is the residual sum of squares. Adding 1 keeps that pivot positive.
    gram = np.empty((terms.shape[1] + 1, terms.shape[1] + 1, weights.shape[1]))
    gram[:-1, :-1] = _compute_gram(terms, weights)
    gram[-1, :-1] = terms.T @ weighted_values
    gram[:-1, -1] = gram[-1, :-1]
    gram[-1, -1] = 1 + np.einsum("sg,sg->g", weighted_values, values)
    if not design.has_repeated_samples:
        pivots = np.diagonal(_factorize(gram)).T[None] ** 2
        return pivots[:, -1] - 1, np.log(pivots[:, :-1]).sum(axis=1)
    sums = np.concatenate([_sum_terms(design, terms, weights), (design.membership @ weighted_values)[None]])
    replicate_weights = design.membership @ weights
    sum_of_squares, log_determinant = np.empty((2, len(replicate_variances), weights.shape[1]))
    for index, variance in enumerate(replicate_variances):
        inflation = 1 + variance * replicate_weights
        pivots = np.diagonal(_factorize(gram - _sum_outer_products(sums, variance / inflation))).T ** 2
        sum_of_squares[index] = pivots[-1] - 1
        log_determinant[index] = np.log(pivots[:-1]).sum(axis=0) + np.log(inflation).sum(axis=0)
    return sum_of_squares, log_determinant


def _compute_gram(terms: Floats, weights: Floats) -> Floats:
    n_samples, n_terms = terms.shape
    outer_products = (terms.T[:, None] * terms.T).reshape(n_terms**2, n_samples)
    return (outer_products @ weights).reshape(n_terms, n_terms, weights.shape[1])


def _sum_terms(design: SampleDesign, terms: Floats, weights: Floats) -> Floats:
    """Return terms x replicates x genes of weighted sums."""
    sums = np.empty((terms.shape[1], design.membership.shape[0], weights.shape[1]))
    for index, term in enumerate(terms.T):
        sums[index] = design.membership @ (term[:, None] * weights)
    return sums


def _sum_outer_products(sums: Floats, weights: Floats) -> Floats:
    """Reduce terms x replicates x genes to terms x terms x genes."""
    if len(sums) < MIN_LAPACK_TERMS:
        return np.einsum("irg,jrg->ijg", sums * weights, sums)
    scaled = np.ascontiguousarray((sums * np.sqrt(weights)).T)
    return (scaled.mT @ scaled).T


def _factorize(gram: Floats) -> Floats:
    """Return the lower Cholesky factors of terms x terms x genes."""
    if len(gram) >= MIN_LAPACK_TERMS:
        return np.linalg.cholesky(gram.T).transpose(1, 2, 0)
    factor = np.zeros_like(gram)
    for k in range(len(gram)):
        column = gram[k:, k] - np.einsum("ijg,jg->ig", factor[k:, :k], factor[k, :k])
        factor[k:, k] = column / np.sqrt(column[0])
    return factor


def _solve_factorized(factor: Floats, right_side: Floats) -> Floats:
    """Solve for terms x genes by forward and back substitution."""
    solution = right_side.copy()
    for k in range(len(factor)):
        solution[k] = (solution[k] - np.einsum("jg,jg->g", factor[k, :k], solution[:k])) / factor[k, k]
    for k in reversed(range(len(factor))):
        solution[k] = (solution[k] - np.einsum("jg,jg->g", factor[k + 1 :, k], solution[k + 1 :])) / factor[k, k]
    return solution
