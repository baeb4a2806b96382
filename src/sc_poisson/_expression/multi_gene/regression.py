"""Each gene's negative binomial regression on fixed predictors of the cells.

A few genes depend strongly on the factors and most hardly do, so a single ridge penalty would either overshrink the
marker genes or overfit the others. Shrunk coefficients therefore have a Student t prior, which amounts to a separate
ridge penalty for each gene.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from ..._core.threads import Pool, partition_by_cost
from ..._core.types import Floats, Ints
from ..._counts.chunks import Chunk, MatrixChunks
from .entry_likelihood import PHI_CURVATURE, PHI_GRADIENT
from .likelihood import Likelihood
from .low_rank.curvature import compute_sampling_weights, sum_gene_curvatures
from .low_rank.log_link import damp_steps, select_extreme_predictors
from .low_rank.newton import compute_newton_steps
from .low_rank.penalties import Penalty, PseudoCountPenalty, RidgePenalty
from .noise import Noise
from .totals import CountTotals

GENES_PER_BLOCK = 512
MAX_STEPS = 25
# The last step is still applied, so the remaining error is about the square of these tolerances.
DECREMENT_TOLERANCE = 2.0  # on the squared Newton decrement: twice a step's predicted gain in log likelihood
DISPERSION_TOLERANCE = 0.4  # in ln φ
COMPACTION_FRACTION = 0.8  # converged genes are dropped from the chunks once at most this fraction is still active
OVERSHOOT_RATIO = 0.5  # a step overshot if its directional derivative fell below minus this times its initial value
STUDENT_DF = 2.0
N_RIDGE_UPDATES = 3
PSEUDO_COUNTS = 1.0  # in total over a gene's loadings, under the identity link
# A weak normal prior on ln φ. Without it, a rare gene's φ is often 0, and its posterior ignores its counts.
TYPICAL_DISPERSION = 0.3
LOG_DISPERSION_PRECISION = 0.5


@dataclass(frozen=True)
class GeneRegression:
    """x ~ NB(m, φ), where η = `predictors` · coefficients, and m is exp(η + `offsets`) if `is_log`, or else η.

    The first `n_fixed` coefficients keep their initial values. The others have the prior `precision`, which for the
    first `n_shrunk` of them is that of a typical gene. Under the identity link they are shrunk towards their initial
    values instead.
    """

    predictors: Floats
    offsets: Floats
    precision: Floats
    n_fixed: int = 0
    n_shrunk: int = 0
    is_log: bool = True

    def fit(
        self, counts: sparse.csc_array, start: Floats, pool: Pool, start_phi: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Return every gene's coefficients and dispersion, optimized from `start` and `start_phi`."""
        coefficients = start.copy()
        log_phi = np.log(np.full(len(start), TYPICAL_DISPERSION) if start_phi is None else start_phi)[:, None]
        # Genes with similar numbers of nonzeros need similar numbers of steps.
        order = np.argsort(-np.diff(counts.indptr), kind="stable")
        blocks = [order[partition] for partition in partition_by_cost(np.ones(len(order)), GENES_PER_BLOCK)]
        solutions = pool.map(lambda genes: self._fit_block(counts[:, genes], start[genes], log_phi[genes]), blocks)
        for genes, solution in zip(blocks, solutions, strict=True):
            coefficients[genes], log_phi[genes] = solution
        return coefficients, np.exp(log_phi[:, 0])

    def _fit_block(self, counts: sparse.csc_array, start: Floats, log_phi: Floats) -> tuple[Floats, Floats]:
        """Take Newton steps for each gene until it has converged."""
        coefficients = start.copy()
        free = slice(self.n_fixed, None)
        is_active = np.ones(len(start), bool)
        step_sizes = np.ones(len(start))
        last_steps = np.zeros_like(start[:, free])
        last_slopes = np.zeros(len(start))  # directional derivatives along `last_steps`, before they were applied
        genes: Ints = np.empty(0, np.int64)
        for iteration in range(MAX_STEPS):
            if iteration == 0 or is_active.sum() <= COMPACTION_FRACTION * len(genes):
                genes = np.flatnonzero(is_active)
                chunks = MatrixChunks(counts[:, genes], Pool())
                totals = CountTotals.from_chunks(chunks)
            free_values = coefficients[genes, free]
            noise = Noise(log_phi[genes])
            gradient, curvature, noise_sums = self._compute_derivatives(chunks, coefficients[genes], noise)

            penalty = self._build_penalty(free_values, start[genes], curvature if iteration else None)
            penalty_gradient, penalty_curvature = penalty.compute_derivatives(free_values)
            gradient -= penalty_gradient
            min_steps = penalty.compute_lower_bounds(free_values) - free_values
            steps = compute_newton_steps(gradient, curvature, penalty_curvature, min_steps)

            noise_sums[PHI_GRADIENT] -= LOG_DISPERSION_PRECISION * np.log(noise.phi / TYPICAL_DISPERSION)
            noise_sums[PHI_CURVATURE] += LOG_DISPERSION_PRECISION
            noise_steps = noise.compute_step(noise_sums, totals)

            decrements = _dot(gradient, steps)
            has_converged = (decrements < DECREMENT_TOLERANCE) & (np.abs(noise_steps[:, 0]) < DISPERSION_TOLERANCE)
            has_overshot = _dot(gradient, last_steps[genes]) < -OVERSHOOT_RATIO * last_slopes[genes]
            step_sizes[genes] *= np.where(has_overshot, 0.5, 1.0)
            if self.is_log:
                steps = damp_steps(steps, self._extreme_predictors)
            steps = steps * (step_sizes * is_active)[genes, None]
            last_steps[genes] = steps
            last_slopes[genes] = _dot(gradient, steps)

            coefficients[genes, free] += steps
            log_phi[genes] += noise_steps * is_active[genes, None]
            is_active[genes] &= ~has_converged
            if not is_active.any():
                break
        return coefficients, log_phi

    def _compute_derivatives(self, chunks: MatrixChunks, coefficients: Floats, noise: Noise) -> list[Any]:
        """Return the gradient and the packed curvature in the free coefficients, and the noise sums."""
        likelihood = Likelihood(coefficients, noise, is_log=self.is_log)
        sampling_weights = self._sampling_weights

        def sum_chunk(chunk: Chunk) -> tuple[Any, ...]:
            predictors = self.predictors[chunk.rows]
            terms = likelihood.evaluate(chunk, predictors, self.offsets[chunk.rows], sum_noise=True)
            free_predictors = predictors[:, self.n_fixed :]
            gradient = (terms.score.T @ free_predictors.astype(np.float32)).astype(np.float64)
            curvature = sum_gene_curvatures(terms.weight, free_predictors, sampling_weights[chunk.rows])
            return gradient, curvature, terms.noise_sums

        return chunks.sum(sum_chunk)

    def _build_penalty(self, free_values: Floats, start: Floats, curvature: Any) -> Penalty:
        """Return the penalty on the free coefficients, adapted to each gene unless `curvature` is None."""
        if not self.is_log:
            return PseudoCountPenalty(PSEUDO_COUNTS / start.shape[1], start[:, 0], np.ones(start.shape[1]))
        precision = np.tile(self.precision, (len(free_values), 1))
        shrunk = np.arange(self.n_shrunk)
        if curvature is not None:
            # MacKay's update: the effective number of coefficients, divided by their squared norm.
            information = curvature[:, shrunk * (shrunk + 3) // 2]  # the diagonal of the packed lower triangle
            typical_precision = self.precision[shrunk]
            squared_norms = free_values[:, shrunk] ** 2 @ typical_precision
            ridge_scales = np.ones(len(free_values))
            for _ in range(N_RIDGE_UPDATES):
                effective_df = (information / (information + np.outer(ridge_scales, typical_precision))).sum(axis=1)
                ridge_scales = (STUDENT_DF + effective_df) / (STUDENT_DF + squared_norms)
            precision[:, shrunk] *= ridge_scales[:, None]
        return RidgePenalty(precision)

    @cached_property
    def _sampling_weights(self) -> Floats:
        if not self.is_log:
            return np.ones(len(self.offsets))
        return compute_sampling_weights(self.predictors[:, self.n_fixed :], self.offsets)

    @cached_property
    def _extreme_predictors(self) -> Floats:
        return select_extreme_predictors(*np.hsplit(self.predictors[:, self.n_fixed :], [self.n_shrunk]))


def _dot(left: Floats, right: Floats) -> Floats:
    """Return the dot product of each pair of rows."""
    return np.einsum("gk,gk->g", left, right)
