"""The identity link: m = LF′ with L, F ≥ 0. During fitting, L includes the size factors."""

from functools import partial
from typing import Any

import numpy as np

from ...._core.jit.simd import pad_rows
from ...._core.types import Floats
from ...._counts.chunks import Chunk, Chunks
from ..noise import Noise
from ..sparse_likelihood import compute_nonzero_terms
from ..totals import CountTotals
from .alternation import CellSpecification
from .ascent import FactorState
from .penalties import MIN_MODE_RATIO, Penalty, PseudoCountPenalty

# Newton steps from random factors converge to worse local maxima than they do after some EM sweeps.
N_EM_SWEEPS = 20


class IdentityLink:
    """The `Link` of NMF and NBMF. `penalty` is a number of pseudo-counts for each cell and each gene."""

    is_log = False

    def __init__(self, size_factors: Floats, totals: CountTotals, n_comps: int, penalty: float) -> None:
        self._size_factors = size_factors
        self._gene_means = totals.gene_totals / size_factors.sum()
        strength = penalty / n_comps
        self.cells = build_cell_specification(size_factors, strength, np.ones(n_comps) / n_comps)
        self.gene_penalty: Penalty = PseudoCountPenalty(strength, self._gene_means, np.ones(n_comps))

    def initialize_state(self, chunks: Chunks, noise: Noise, rng: np.random.Generator) -> FactorState:
        """Run `N_EM_SWEEPS` sweeps of the Poisson model's EM algorithm from random factors."""
        factor_mode = self.cells.penalty.compute_mode(chunks.n_cells)
        loading_mode = self.gene_penalty.compute_mode(chunks.n_genes)
        factors = factor_mode * rng.uniform(0.01, 2, factor_mode.shape)
        loadings = loading_mode * rng.uniform(0.01, 2, loading_mode.shape)

        def update_chunk(padded_loadings: Floats, exposures: Floats, chunk: Chunk) -> tuple[Any, ...]:
            _, cell_counts = allocate_counts(chunk, factors[chunk.rows], padded_loadings, by_gene=False)
            factors[chunk.rows] = np.maximum(cell_counts / exposures, MIN_MODE_RATIO * factor_mode[chunk.rows])
            _, gene_counts = allocate_counts(chunk, factors[chunk.rows], padded_loadings, by_gene=True)
            return (gene_counts,)

        for _ in range(N_EM_SWEEPS):
            (gene_counts,) = chunks.sum(partial(update_chunk, pad_rows(loadings, np.float64), loadings.sum(axis=0)))
            loadings = np.maximum(gene_counts / factors.sum(axis=0), MIN_MODE_RATIO * loading_mode)
        return FactorState(factors, loadings, noise)

    def damp_gene_steps(self, steps: Floats, factors: Floats) -> Floats:
        """Return `steps` unchanged, because the penalty's lower bounds already limit the decrease of a mean."""
        return steps

    def balance_states(self, states: list[FactorState]) -> list[FactorState]:
        """Scale each column of L, and inversely that of F, to minimize the penalty."""
        factors = states[0].cells
        loadings = states[0].genes
        # Each column's sum of ratios to the penalty's mode.
        factor_sums = factors.shape[1] * (1 / self._size_factors) @ factors
        loading_sums = (1 / self._gene_means) @ loadings
        half_difference = (len(factors) - len(loadings)) / 2
        scales = (half_difference + np.sqrt(half_difference**2 + factor_sums * loading_sums)) / factor_sums
        return [FactorState(state.cells * scales, state.genes / scales, state.noise) for state in states]


def build_cell_specification(size_factors: Floats, strength: float, mode: Floats) -> CellSpecification:
    """Return cells without offsets or terms, whose factors are shrunk towards `mode` times their size factor."""
    n_cells = len(size_factors)
    penalty = PseudoCountPenalty(strength, size_factors, mode)
    return CellSpecification(np.zeros(n_cells), np.empty((n_cells, 0)), penalty)


def allocate_counts(chunk: Chunk, factors: Floats, padded_loadings: Floats, *, by_gene: bool) -> tuple[float, Floats]:
    """Split each count among the factors in proportion to their contributions to its mean m, as in an E step.

    Returns Σ x log m, and the allocated counts summed for each gene if `by_gene`, or else for each cell.
    """
    n_comps = factors.shape[1]
    logliks, ratios, _ = compute_nonzero_terms(chunk, pad_rows(factors, np.float64), padded_loadings)
    if by_gene:
        return logliks.sum(), padded_loadings[:, :n_comps] * (ratios.T @ pad_rows(factors, np.float32))[:, :n_comps]
    return logliks.sum(), factors * (ratios @ pad_rows(padded_loadings, np.float32))[:, :n_comps]
