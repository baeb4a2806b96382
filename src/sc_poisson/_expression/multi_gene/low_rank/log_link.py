"""The log link: log m = log s + LF′ + Zβ′, where the terms Z are an intercept column and the design."""

import numpy as np

from ...._core.jit.simd import pad_rows
from ...._core.types import Floats
from ...._counts.chunks import Chunk, Chunks
from ..noise import Noise
from ..sparse_likelihood import ChunkMatrix
from ..totals import CountTotals
from .alternation import CellSpecification
from .ascent import FactorState
from .penalties import Penalty, RidgePenalty

# The ridge on β, as a fraction of the penalty. It only keeps β finite for genes without counts in a batch.
BIAS_RIDGE = 0.01
TRUST_RADIUS = 3.0  # for the change of a log mean in one step
N_EXTREME_CELLS = 256
N_POWER_ITERATIONS = 2
N_OVERSAMPLES = 6
INITIAL_LOADING_SCALE = 0.3
EPSILON = 1e-9


class LogLink:
    """The `Link` of GLM-PCA and its overdispersed variants, with a ridge `penalty` on L and F."""

    is_log = True

    def __init__(self, size_factors: Floats, design: Floats, n_comps: int, penalty: float) -> None:
        terms = add_intercept(design)
        self._n_comps = n_comps
        self._term_gram = terms.T @ terms
        self._term_ridge = np.where(np.arange(terms.shape[1]) > 0, BIAS_RIDGE, 0.0)
        self.cells = CellSpecification(np.log(size_factors), terms, RidgePenalty(np.full(n_comps, penalty)))
        self.gene_penalty: Penalty = RidgePenalty(penalty * np.concatenate([np.ones(n_comps), self._term_ridge]))

    def initialize_state(
        self, chunks: Chunks, totals: CountTotals, noise: Noise, rng: np.random.Generator
    ) -> FactorState:
        """Initialize F by randomized PCA of the log-normalized counts, with Z regressed out."""
        terms = self.cells.terms
        size_factors = np.exp(self.cells.offsets)
        n_axes = min(self._n_comps + N_OVERSAMPLES, chunks.n_genes)
        axes = rng.normal(size=(chunks.n_genes, n_axes))

        def multiply_chunk(chunk: Chunk) -> tuple[Floats, Floats]:
            cell_scales = (size_factors.mean() / size_factors[chunk.rows]).astype(np.float32)
            normalized_counts = chunk.counts.astype(np.float32) * np.repeat(cell_scales, np.diff(chunk.indptr))
            log_counts = ChunkMatrix(chunk, np.log1p(normalized_counts))
            scores = (log_counts @ pad_rows(axes, np.float32))[:, :n_axes]
            scores_and_terms = pad_rows(np.hstack([scores, terms[chunk.rows]]), np.float32)
            return (log_counts.T @ scores_and_terms).astype(np.float64), terms[chunk.rows].T @ scores

        for _ in range(N_POWER_ITERATIONS):
            gene_products, term_products = chunks.sum(multiply_chunk)
            explained = gene_products[:, n_axes : n_axes + terms.shape[1]] @ self._regress_on_terms(term_products)
            axes = np.linalg.svd(gene_products[:, :n_axes] - explained, full_matrices=False).U
        loadings = axes[:, : self._n_comps] * INITIAL_LOADING_SCALE * np.sqrt(chunks.n_genes)
        effects = np.zeros((chunks.n_genes, terms.shape[1]))
        effects[:, 0] = np.log(totals.gene_totals / size_factors.sum())
        return FactorState(np.zeros((chunks.n_cells, self._n_comps)), np.hstack([loadings, effects]), noise)

    def damp_gene_steps(self, steps: Floats, factors: Floats) -> Floats:
        """Shorten the `steps` that change a log mean by more than `TRUST_RADIUS` in the most extreme cells."""
        return damp_steps(steps, select_extreme_predictors(factors, self.cells.terms))

    def balance_states(self, states: list[FactorState]) -> list[FactorState]:
        """Move the part of L that Z explains into β, and then give L and F the same Gram matrix.

        Sweeps converge slowly in both directions, because the likelihood constrains each side while the other is fixed.
        """
        loadings, effects = np.hsplit(states[0].genes, [self._n_comps])
        loading_gram = loadings.T @ loadings
        eigenvalues, eigenvectors = np.linalg.eigh(loading_gram)
        gradient = self.cells.terms.T @ states[0].cells - self._term_ridge[:, None] * (effects.T @ loadings)
        # In the eigenbasis of F′F, the optimal shift has one linear system per factor.
        hessians = self._term_gram + (np.abs(eigenvalues) + EPSILON)[:, None, None] * np.diag(self._term_ridge)
        rotated_shift = np.linalg.solve(hessians, (gradient @ eigenvectors).T[:, :, None])[:, :, 0].T
        shift = rotated_shift @ eigenvectors.T
        states = [self._shift_factors(state, shift) for state in states]

        factor_gram = states[0].cells.T @ states[0].cells
        # The jitter leaves a factor unchanged if the penalty has shrunk it to zero.
        jitter = (1e-6 * np.trace(factor_gram + loading_gram) + EPSILON) * np.eye(self._n_comps)
        root = _compute_matrix_power(factor_gram + jitter, 0.5)
        inverse_root = _compute_matrix_power(factor_gram + jitter, -0.5)
        inner_root = _compute_matrix_power(root @ (loading_gram + jitter) @ root, 0.5)
        squared_transform = inverse_root @ inner_root @ inverse_root
        factor_transform = _compute_matrix_power(squared_transform, 0.5)
        loading_transform = _compute_matrix_power(squared_transform, -0.5)
        return [self._transform_state(state, factor_transform, loading_transform) for state in states]

    def normalize_state(self, state: FactorState) -> tuple[FactorState, Floats]:
        """Rotate to principal axes, with F orthonormal and L orthogonal to Z. Also return the singular values."""
        state = self._shift_factors(state, self._regress_on_terms(self.cells.terms.T @ state.cells))
        q, r = np.linalg.qr(state.genes[:, : self._n_comps])
        factors = state.cells @ r.T
        eigenvalues, eigenvectors = np.linalg.eigh(factors.T @ factors)
        singular_values = np.sqrt(np.maximum(eigenvalues[::-1], EPSILON))
        rotation = eigenvectors[:, ::-1]
        loadings = q @ rotation
        signs = np.sign(loadings[np.abs(loadings).argmax(axis=0), np.arange(self._n_comps)])
        coefficients = np.hstack([loadings * signs, state.genes[:, self._n_comps :]])
        return FactorState(factors @ (rotation * signs), coefficients, state.noise), singular_values

    def _regress_on_terms(self, term_products: Floats) -> Floats:
        """Return least-squares coefficients from Z′Y. Z′Z is singular, because the batch columns of Z sum to 0."""
        return np.linalg.pinv(self._term_gram, rcond=EPSILON, hermitian=True) @ term_products

    def _shift_factors(self, state: FactorState, shift: Floats) -> FactorState:
        """Subtract Z · `shift` from L, and compensate in β."""
        loadings, effects = np.hsplit(state.genes, [self._n_comps])
        coefficients = np.hstack([loadings, effects + loadings @ shift.T])
        return FactorState(state.cells - self.cells.terms @ shift, coefficients, state.noise)

    def _transform_state(self, state: FactorState, factor_transform: Floats, loading_transform: Floats) -> FactorState:
        loadings, effects = np.hsplit(state.genes, [self._n_comps])
        coefficients = np.hstack([loadings @ loading_transform, effects])
        return FactorState(state.cells @ factor_transform, coefficients, state.noise)


def add_intercept(design: Floats) -> Floats:
    """Return the terms Z: a column of ones, followed by `design`."""
    return np.column_stack([np.ones(len(design)), design])


def select_extreme_predictors(factors: Floats, terms: Floats) -> Floats:
    """Return the predictors of the cells whose means are most sensitive to a step of the genes."""
    squared_norms = np.einsum("ik,ik->i", factors, factors)
    column_extremes = [find(matrix, axis=0) for matrix in (factors, terms) for find in (np.argmin, np.argmax)]
    rows = np.concatenate([np.argsort(squared_norms)[-N_EXTREME_CELLS:], *column_extremes])
    return np.hstack([factors[rows], terms[rows]])


def damp_steps(steps: Floats, predictors: Floats) -> Floats:
    """Shorten the genes' `steps` that change the log mean at a row of `predictors` by more than `TRUST_RADIUS`."""
    changes = predictors.astype(np.float32) @ steps.T.astype(np.float32)
    max_changes = np.maximum(changes.max(axis=0), -changes.min(axis=0))
    excess_ratios = np.maximum(max_changes / TRUST_RADIUS, 1)
    return steps * ((1 + np.log(excess_ratios)) / excess_ratios)[:, None]


def _compute_matrix_power(matrix: Floats, exponent: float) -> Floats:
    """Return a power of a symmetric positive semidefinite `matrix`."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors * np.maximum(eigenvalues, eigenvalues[-1] * np.finfo(float).eps) ** exponent @ eigenvectors.T
