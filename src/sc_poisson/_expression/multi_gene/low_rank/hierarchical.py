"""Hierarchical Poisson factorization (scHPF), by mean-field variational inference.

Each entry of L and F is Gamma, with a rate per cell or gene that has a Gamma hyperprior. A row of packed `posteriors`
has the logarithms of the entries' posterior shapes, followed by those of their rates. The posteriors of the per-row
rates are kept at their optimum, so they need no parameters.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import digamma, gammaln

from ...._core.jit.simd import pad_rows
from ...._core.types import Floats
from ...._counts.chunks import Chunk, Chunks
from ..totals import CountTotals
from .ascent import FactorState, SweepResult, iterate_to_convergence
from .identity_link import allocate_counts

PRIOR_SHAPE = 0.3
MAX_CELL_STEPS = 2000
CELL_TOLERANCE = 1e-6  # coordinate ascent has long plateaus before it shrinks a factor to zero
MIN_RATE_RATIO = 1e-3  # of the genes' hyperprior rate to the cells'
MAX_LOG_EXTRAPOLATION = 1.0


def pack_posteriors(shapes: Floats, rates: Floats) -> Floats:
    """Return the rows of a `FactorState` for Gamma posteriors with `shapes` and `rates`."""
    return np.log(np.hstack([shapes, rates]))


def unpack_posteriors(posteriors: Floats) -> list[Floats]:
    """Return the shapes and the rates."""
    return np.hsplit(np.exp(posteriors), 2)


def compute_posterior_means(posteriors: Floats) -> Floats:
    """Return E[θ]."""
    shapes, rates = unpack_posteriors(posteriors)
    return shapes / rates


def _compute_geometric_means(posteriors: Floats) -> Floats:
    """Return exp E[log θ]."""
    shapes, rates = unpack_posteriors(posteriors)
    return np.exp(digamma(shapes)) / rates


def estimate_hyper_rates(totals: CountTotals) -> tuple[float, float]:
    """Return the rates of the hyperpriors for cells and for genes: the mean of the totals over their variance."""
    cell_rate, gene_rate = (x.mean() / max(x.var(), x.mean()) for x in (totals.cell_totals, totals.gene_totals))
    return float(cell_rate), float(max(gene_rate, MIN_RATE_RATIO * cell_rate))


def _update_posteriors(posteriors: Floats, allocated_counts: Floats, exposures: Floats, hyper_rate: float) -> Floats:
    row_sums = compute_posterior_means(posteriors).sum(axis=1, keepdims=True)
    row_rates = (1 + PRIOR_SHAPE * allocated_counts.shape[1]) / (hyper_rate + row_sums)
    return pack_posteriors(PRIOR_SHAPE + allocated_counts, row_rates + exposures)


def _compute_negative_kl(posteriors: Floats, hyper_rate: float) -> float:
    """Return E[log prior − log posterior]."""
    shapes, rates = unpack_posteriors(posteriors)
    entry_terms = (
        (PRIOR_SHAPE - shapes) * digamma(shapes)
        - PRIOR_SHAPE * np.log(rates)
        + shapes
        + gammaln(shapes)
        - gammaln(PRIOR_SHAPE)
    )
    row_shape = 1 + PRIOR_SHAPE * shapes.shape[1]
    row_sums = (shapes / rates).sum(axis=1)
    row_terms = np.log(hyper_rate) + gammaln(row_shape) - row_shape * np.log(hyper_rate + row_sums)
    return float(entry_terms.sum() + row_terms.sum())


class CellPosteriors:
    """Inference of each cell's posterior, with `gene_posteriors` fixed."""

    def __init__(self, gene_posteriors: Floats, hyper_rate: float) -> None:
        self.geometric_loadings = pad_rows(_compute_geometric_means(gene_posteriors), np.float64)
        self.exposures = compute_posterior_means(gene_posteriors).sum(axis=0)
        self._hyper_rate = hyper_rate

    def update(self, chunk: Chunk, posteriors: Floats) -> Floats:
        """Return the `posteriors` of the cells of `chunk` after one step of coordinate ascent."""
        _, counts = allocate_counts(chunk, _compute_geometric_means(posteriors), self.geometric_loadings, by_gene=False)
        return _update_posteriors(posteriors, counts, self.exposures, self._hyper_rate)

    def infer_means(self, chunk: Chunk) -> Floats:
        """Return the posterior means of the cells of `chunk`."""
        ones = np.ones((len(chunk.rows), len(self.exposures)))
        start = pack_posteriors(ones, ones * self.exposures)
        posteriors = iterate_to_convergence(self.update, chunk, start, max_iter=MAX_CELL_STEPS, tol=CELL_TOLERANCE)
        return compute_posterior_means(posteriors)


@dataclass(frozen=True)
class HierarchicalSolver:
    """A `SweepSolver` whose objective is the evidence lower bound."""

    chunks: Chunks
    totals: CountTotals

    def initialize_state(self, nmf_state: FactorState) -> FactorState:
        """Convert a Poisson NMF to posteriors, with the relative scale of L and F that the priors favor."""
        cell_rate, gene_rate = estimate_hyper_rates(self.totals)
        scales = np.sqrt(cell_rate / gene_rate * nmf_state.genes.mean(axis=0) / nmf_state.cells.mean(axis=0))
        factors = nmf_state.cells * scales
        loadings = nmf_state.genes / scales

        def build_posteriors(estimates: Floats, exposures: Floats) -> Floats:
            return pack_posteriors(PRIOR_SHAPE + estimates * exposures, np.broadcast_to(exposures, estimates.shape))

        cell_posteriors = build_posteriors(factors, loadings.sum(axis=0))
        gene_posteriors = build_posteriors(loadings, factors.sum(axis=0))
        return FactorState(cell_posteriors, gene_posteriors, nmf_state.noise)

    def run_sweep(self, state: FactorState, *, monotone: bool) -> SweepResult:
        """Update the cells and then the genes. Neither update can lower the bound, so `monotone` has no effect."""
        cell_rate, gene_rate = estimate_hyper_rates(self.totals)
        inference = CellPosteriors(state.genes, cell_rate)
        cell_posteriors = state.cells.copy()

        def update_chunk(chunk: Chunk) -> tuple[Any, ...]:
            posteriors = inference.update(chunk, cell_posteriors[chunk.rows])
            cell_posteriors[chunk.rows] = posteriors
            geometric_factors = _compute_geometric_means(posteriors)
            loglik, counts = allocate_counts(chunk, geometric_factors, inference.geometric_loadings, by_gene=True)
            exposures = compute_posterior_means(posteriors).sum(axis=0)
            return loglik + _compute_negative_kl(posteriors, cell_rate), counts, exposures

        bound, gene_counts, gene_exposures = self.chunks.sum(update_chunk)
        bound += _compute_negative_kl(state.genes, gene_rate) - gene_exposures @ inference.exposures
        gene_posteriors = _update_posteriors(state.genes, gene_counts, gene_exposures, gene_rate)
        return SweepResult(
            float(bound - self.totals.log_factorials),
            state=FactorState(cell_posteriors, state.genes, state.noise),
            proposal=FactorState(cell_posteriors, gene_posteriors, state.noise),
        )

    def extrapolate(self, previous: FactorState, state: FactorState, momentum: float) -> FactorState:
        """Extrapolate on the log scale, keeping every shape at or above `PRIOR_SHAPE`."""

        def extrapolate_posteriors(old: Floats, new: Floats) -> Floats:
            steps = np.clip(momentum * (new - old), -MAX_LOG_EXTRAPOLATION, MAX_LOG_EXTRAPOLATION)
            shapes, rates = unpack_posteriors(new + steps)
            return pack_posteriors(np.maximum(shapes, PRIOR_SHAPE), rates)

        cell_posteriors = extrapolate_posteriors(previous.cells, state.cells)
        gene_posteriors = extrapolate_posteriors(previous.genes, state.genes)
        return FactorState(cell_posteriors, gene_posteriors, state.noise)
