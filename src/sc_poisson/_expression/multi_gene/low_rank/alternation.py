"""Penalized maximum likelihood by Newton steps, alternating between cells and genes.

With the genes fixed, each cell is a small regression, and vice versa. One pass does both: the cells of a chunk take
their step, and then contribute to the gradients and curvatures from which the genes take theirs.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ...._core.jit.simd import pad_rows
from ...._core.types import Floats, Ints
from ...._counts.chunks import Chunk, Chunks
from ..likelihood import Likelihood, LikelihoodTerms
from ..noise import Noise
from ..totals import CountTotals
from .ascent import FactorState, SweepResult, iterate_to_convergence
from .curvature import compute_sampling_weights, sum_gene_curvatures
from .newton import compute_newton_steps, pack_outer_products
from .penalties import Penalty

# Outside monotone sweeps a cell's objective may decrease by this much: other cells compensate, and
# `maximize_objective` checks the total.
MAX_CELL_DECREASE = 1.0
ROUNDING_TOLERANCE = 1e-9
BACKTRACK_FACTOR = 0.4
MAX_BACKTRACKS = 30
MAX_CELL_STEPS = 100
CELL_TOLERANCE = 1e-5


@dataclass(frozen=True)
class CellSpecification:
    """The fixed parts of each cell's regression: its offset, its `terms`, and the penalty on its factors."""

    offsets: Floats
    terms: Floats
    penalty: Penalty

    def build_predictors(self, rows: Ints, factors: Floats) -> Floats:
        """Return the predictors of the cells `rows`, which the genes' coefficients multiply."""
        return np.hstack([factors, self.terms[rows]])


class Link(Protocol):
    """The link-specific part of `AlternatingNewton`."""

    is_log: bool
    cells: CellSpecification
    gene_penalty: Penalty

    def damp_gene_steps(self, steps: Floats, factors: Floats) -> Floats:
        """Shorten the genes' `steps` that leave the region where the quadratic approximation holds."""

    def balance_states(self, states: list[FactorState]) -> list[FactorState]:
        """Apply to all `states` one transformation that preserves the means and lowers the penalty of the first."""


def _compute_penalized_steps(penalty: Penalty, values: Floats, gradient: Any, curvature: Any) -> Floats:
    penalty_gradient, penalty_curvature = penalty.compute_derivatives(values)
    gradient = gradient[:, : values.shape[1]] - penalty_gradient  # the slice drops the padding
    return compute_newton_steps(gradient, curvature, penalty_curvature, penalty.compute_lower_bounds(values) - values)


class CellRegressions:
    """Each cell's regression for its factors, with the genes' `coefficients` and `noise` fixed."""

    def __init__(self, cells: CellSpecification, coefficients: Floats, noise: Noise, *, is_log: bool) -> None:
        loadings = coefficients[:, : coefficients.shape[1] - cells.terms.shape[1]]
        self._cells = cells
        self._likelihood = Likelihood(coefficients, noise, is_log=is_log)
        self._loadings = pad_rows(loadings, np.float32)
        self._outer_products = pack_outer_products(loadings)

    def evaluate(self, chunk: Chunk, factors: Floats, *, sum_noise: bool = False) -> tuple[Floats, LikelihoodTerms]:
        """Return each cell's objective, and the terms of its likelihood."""
        predictors = self._cells.build_predictors(chunk.rows, factors)
        terms = self._likelihood.evaluate(chunk, predictors, self._cells.offsets[chunk.rows], sum_noise=sum_noise)
        return terms.loglik - self._cells.penalty.take(chunk.rows).evaluate(factors), terms

    def update_factors(
        self, chunk: Chunk, factors: Floats, max_decrease: float
    ) -> tuple[Floats, Floats, LikelihoodTerms]:
        """Take a Newton step, backtracking for the cells whose objective falls by more than `max_decrease`.

        Returns the new factors, with their objectives and likelihood terms.
        """
        objectives, terms = self.evaluate(chunk, factors)
        penalty = self._cells.penalty.take(chunk.rows)
        steps = _compute_penalized_steps(
            penalty, factors, terms.score @ self._loadings, terms.weight @ self._outer_products
        )
        del terms  # frees two cells x genes arrays before the next evaluation
        min_objectives = objectives - max_decrease - ROUNDING_TOLERANCE * np.abs(objectives)
        objectives, terms = self.evaluate(chunk, factors + steps, sum_noise=True)
        rejected = np.flatnonzero(~(objectives >= min_objectives))  # includes NaN
        if len(rejected):
            rejected_chunk = chunk.take(rejected)
            old_terms = self.evaluate(rejected_chunk, (factors + steps)[rejected], sum_noise=True)[1]
            pending = rejected
            for _ in range(MAX_BACKTRACKS):
                steps[pending] *= BACKTRACK_FACTOR
                trial_objectives = self.evaluate(chunk.take(pending), (factors + steps)[pending])[0]
                pending = pending[~(trial_objectives >= min_objectives[pending])]
                if not len(pending):
                    break
            steps[pending] = 0.0
            objectives[rejected], new_terms = self.evaluate(rejected_chunk, (factors + steps)[rejected], sum_noise=True)
            terms.update_rows(rejected, old_terms, new_terms)
        return factors + steps, objectives, terms

    def fit_factors(self, chunk: Chunk, start: Floats | None = None, tol: float = CELL_TOLERANCE) -> Floats:
        """Return the optimal factors of the cells of `chunk`. `start` has a row for each cell of all chunks."""
        return iterate_to_convergence(
            lambda active_chunk, factors: self.update_factors(active_chunk, factors, 0.0)[0],
            chunk,
            self._cells.penalty.take(chunk.rows).compute_mode(len(chunk.rows)) if start is None else start[chunk.rows],
            max_iter=MAX_CELL_STEPS,
            tol=tol,
        )


@dataclass(frozen=True)
class AlternatingNewton:
    """A `SweepSolver` whose objective is the log likelihood minus the penalties."""

    chunks: Chunks
    totals: CountTotals
    link: Link

    def run_sweep(self, state: FactorState, *, monotone: bool) -> SweepResult:
        """Update the cells, and propose a step for the genes and their noise."""
        link = self.link
        noise = state.noise
        regressions = CellRegressions(link.cells, state.genes, noise, is_log=link.is_log)
        factors = state.cells.copy()
        max_decrease = 0.0 if monotone else MAX_CELL_DECREASE
        sampling_weights = np.ones(len(factors))
        if link.is_log and factors.any() and not monotone:
            all_rows = np.arange(len(factors))
            sampling_weights = compute_sampling_weights(
                link.cells.build_predictors(all_rows, factors), link.cells.offsets
            )

        def update_chunk(chunk: Chunk) -> tuple[Any, ...]:
            rows = chunk.rows
            factors[rows], objectives, terms = regressions.update_factors(chunk, factors[rows], max_decrease)
            predictors = link.cells.build_predictors(rows, factors[rows])
            gradient = terms.score.T @ pad_rows(predictors, np.float32)
            curvature = sum_gene_curvatures(terms.weight, predictors, sampling_weights[rows])
            return objectives.sum(), gradient.astype(np.float64), curvature, terms.noise_sums

        objective, gradient, curvature, noise_sums = self.chunks.sum(update_chunk)
        objective += noise.compute_mean_free_loglik(self.totals) - self.totals.log_factorials
        objective -= link.gene_penalty.evaluate(state.genes).sum()
        steps = _compute_penalized_steps(link.gene_penalty, state.genes, gradient, curvature)
        proposed_genes = state.genes + link.damp_gene_steps(steps, factors)
        proposed_noise = Noise(noise.parameters + noise.compute_step(noise_sums, self.totals))
        return SweepResult(
            float(objective),
            state=FactorState(factors, state.genes, noise),
            proposal=FactorState(factors, proposed_genes, proposed_noise),
        )

    def extrapolate(self, previous: FactorState, state: FactorState, momentum: float) -> FactorState:
        """Extrapolate the factors and coefficients. The noise is nearly independent of them, and needs no momentum."""
        state, previous = self.link.balance_states([state, previous])
        extrapolated = state.interpolate(previous, -momentum)
        return FactorState(
            np.maximum(extrapolated.cells, self.link.cells.penalty.compute_lower_bounds(state.cells)),
            np.maximum(extrapolated.genes, self.link.gene_penalty.compute_lower_bounds(state.genes)),
            state.noise,
        )
