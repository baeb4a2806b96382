"""The likelihood of a chunk as a function of its cells' predictors, with the genes' parameters fixed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..._core.jit.simd import pad_rows
from ..._core.types import Floats, Ints
from ..._counts.chunks import Chunk, Chunks
from .entry_likelihood import N_NOISE_SUMS, POISSON, compute_entry_terms
from .noise import Noise
from .sparse_likelihood import compute_nonzero_terms
from .totals import CountTotals


@dataclass(frozen=True)
class LikelihoodTerms:
    """Each cell's log likelihood, up to terms that do not depend on the means, and its derivatives in η."""

    loglik: Floats
    score: Any  # cells x genes, as an array or a `ChunkMatrix`
    weight: Any  # the negative second derivative, or a non-negative approximation of it
    noise_sums: Floats

    def update_rows(self, rows: Ints, old: LikelihoodTerms, new: LikelihoodTerms) -> None:
        """Replace the `old` terms of the cells `rows` with `new`, in place."""
        self.loglik[rows] = new.loglik
        self.score[rows] = new.score
        self.weight[rows] = new.weight
        self.noise_sums[:] += new.noise_sums - old.noise_sums


class Likelihood:
    """x ~ Poisson(m u), where η = predictors · `coefficients`′, and m is exp(η + offset) if `is_log`, or else η."""

    def __init__(self, coefficients: Floats, noise: Noise, *, is_log: bool) -> None:
        self._is_log = is_log
        self._is_sparse = not is_log and noise.kind == POISSON
        self._coefficients = (
            pad_rows(coefficients, np.float64) if self._is_sparse else np.ascontiguousarray(coefficients.T)
        )
        self._coefficient_sums = coefficients.sum(axis=0)
        self._noise = noise
        self._constants = noise.compute_constants()

    def evaluate(
        self, chunk: Chunk, predictors: Floats, offsets: Floats, *, sum_noise: bool = False
    ) -> LikelihoodTerms:
        """Return the terms of `chunk`, including the derivatives in the noise parameters if `sum_noise`."""
        kind = self._noise.kind
        noise_sums = np.zeros((N_NOISE_SUMS if sum_noise and kind != POISSON else 0, chunk.n_genes))
        if self._is_sparse:
            loglik, ratios, weights = compute_nonzero_terms(chunk, pad_rows(predictors, np.float64), self._coefficients)
            total_means = predictors @ self._coefficient_sums
            return LikelihoodTerms(loglik - total_means, replace(ratios, constant=-1.0), weights, noise_sums)
        eta = predictors @ self._coefficients
        loglik = np.empty(len(predictors))
        score, weight = np.empty((2, *eta.shape), np.float32)
        csr = chunk.indptr, chunk.indices, chunk.counts
        compute_entry_terms(csr, eta, offsets, self._is_log, kind, self._constants, loglik, score, weight, noise_sums)
        return LikelihoodTerms(loglik, score, weight, noise_sums)

    def compute_total(
        self, chunks: Chunks, totals: CountTotals, get_predictors: Callable[[Ints], Floats], offsets: Floats
    ) -> float:
        """Return the log likelihood with all constants. `get_predictors` maps row indices to their predictors."""

        def sum_chunk(chunk: Chunk) -> float:
            return self.evaluate(chunk, get_predictors(chunk.rows), offsets[chunk.rows]).loglik.sum()

        return float(sum(chunks.map(sum_chunk)) + self._noise.compute_mean_free_loglik(totals) - totals.log_factorials)
