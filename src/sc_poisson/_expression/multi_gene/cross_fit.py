"""Cross-fitting: predicting a gene from the cell's other genes.

A cell's factors are fitted to its counts, so a highly expressed gene partly explains itself, and its dispersion is
underestimated. Here the genes are split into folds, and each fold is fitted to factors inferred from the other folds.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from ..._core.threads import Pool
from ..._core.types import Bools, Floats, Ints
from ..._counts.chunks import Chunks, MatrixChunks
from .likelihood import Likelihood
from .loading_extension import BIAS_PRECISION
from .low_rank.projection import project_log_link
from .noise import Noise
from .regression import GeneRegression
from .totals import CountTotals

PROJECTION_TOLERANCE = 0.05  # on a Newton step, so the remaining error is about its square
CELL_INTERCEPT_PRECISION = 1.0  # of the normal prior on a cell's intercept


@dataclass(frozen=True)
class CellData:
    """In-memory counts of cells, with their size factors and `terms`: an intercept column and the design."""

    counts: sparse.csc_array
    size_factors: Floats
    terms: Floats

    def take(self, rows: Ints) -> Self:
        """Return a subset of the cells."""
        return type(self)(self.counts[rows], self.size_factors[rows], self.terms[rows])

    def take_genes(self, genes: Ints | Bools) -> Self:
        """Return the same cells with a subset of the genes."""
        return replace(self, counts=self.counts[:, genes])


@dataclass(frozen=True)
class GenePanel:
    """The parameters of the genes that cells are projected with, under the log link and Gamma noise."""

    loadings: Floats
    effects: Floats  # the coefficients of the cells' terms
    phi: Floats
    factor_precision: Floats  # of the normal prior on the cells' factors

    def take(self, genes: Bools) -> Self:
        """Return a subset of the genes."""
        return replace(self, loadings=self.loadings[genes], effects=self.effects[genes], phi=self.phi[genes])

    def truncate_rank(self, rank: int) -> Self:
        """Keep the `rank` leading factors."""
        return replace(self, loadings=self.loadings[:, :rank], factor_precision=self.factor_precision[:rank])

    def with_cell_intercept(self) -> Self:
        """Append a factor on which every gene has the loading 1."""
        loadings = np.column_stack([self.loadings, np.ones(len(self.phi))])
        precision = np.append(self.factor_precision, CELL_INTERCEPT_PRECISION)
        return replace(self, loadings=loadings, factor_precision=precision)

    @property
    def coefficients(self) -> Floats:
        """The coefficients of a cell's factors and terms, one row per gene."""
        return np.hstack([self.loadings, self.effects])

    @property
    def noise(self) -> Noise:
        """The distribution of u."""
        return Noise.from_estimates("gamma", self.phi, np.zeros_like(self.phi))

    def project_cells(self, chunks: Chunks, size_factors: Floats, terms: Floats, start: Floats | None = None) -> Floats:
        """Return the factors of the cells in `chunks`, optimized from `start`."""
        return project_log_link(
            chunks,
            size_factors,
            terms,
            self.coefficients,
            self.noise,
            self.factor_precision,
            start=start,
            tol=PROJECTION_TOLERANCE,
        )

    def refit_genes(self, cells: CellData, factors: Floats) -> Self:
        """Fit `effects` and `phi` to `cells` on one thread, with `loadings` fixed."""
        rank = factors.shape[1]
        precision = np.where(np.arange(cells.terms.shape[1]) > 0, BIAS_PRECISION, 0.0)
        predictors = np.hstack([factors, cells.terms])
        regression = GeneRegression(predictors, np.log(cells.size_factors), precision, n_fixed=rank)
        coefficients, phi = regression.fit(cells.counts, self.coefficients, Pool(), self.phi)
        return replace(self, effects=coefficients[:, rank:], phi=phi)


def iter_fold_masks(n_genes: int, n_folds: int) -> Iterator[Bools]:
    """Assign genes to folds round-robin, which balances the folds if the genes are sorted."""
    return (np.arange(n_genes) % n_folds == fold for fold in range(min(n_folds, n_genes)))


def estimate_cross_fitted_dispersions(
    panel: GenePanel, cells: CellData, start: Floats, n_folds: int, pool: Pool
) -> Floats:
    """Return each gene's dispersion given factors from the other folds, which are optimized from `start`."""

    def fit_fold(in_fold: Bools) -> Floats:
        other_chunks = MatrixChunks(cells.counts[:, ~in_fold], Pool())
        factors = panel.take(~in_fold).project_cells(other_chunks, cells.size_factors, cells.terms, start)
        return panel.take(in_fold).refit_genes(cells.take_genes(in_fold), factors).phi

    phi = np.empty(len(panel.phi))
    fold_masks = list(iter_fold_masks(len(panel.phi), n_folds))
    for in_fold, fold_phi in zip(fold_masks, pool.map(fit_fold, fold_masks), strict=True):
        phi[in_fold] = fold_phi
    return phi


def compute_held_out_loglik(panel: GenePanel, cells: CellData, in_fold: Bools) -> float:
    """Return the log likelihood of the genes `in_fold` given the other genes, in `cells` that `panel` was not fit to.

    Each of the two gene sets gets a separate intercept per cell. Otherwise independent genes would predict each other,
    because their counts sum to the size factor.
    """
    other_chunks = MatrixChunks(cells.counts[:, ~in_fold], Pool())
    other_panel = panel.take(~in_fold).with_cell_intercept()
    factors = other_panel.project_cells(other_chunks, cells.size_factors, cells.terms)[:, :-1]

    fold_cells = cells.take_genes(in_fold)
    fold_chunks = MatrixChunks(fold_cells.counts, Pool())
    fold_panel = panel.take(in_fold).refit_genes(fold_cells, factors)
    predictors = np.hstack([factors, cells.terms])
    # The factors become fixed terms, so that only the cells' intercepts are estimated.
    intercept_panel = replace(fold_panel.truncate_rank(0), effects=fold_panel.coefficients).with_cell_intercept()
    cell_intercepts = intercept_panel.project_cells(fold_chunks, cells.size_factors, predictors)[:, 0]

    likelihood = Likelihood(fold_panel.coefficients, fold_panel.noise, is_log=True)
    offsets = np.log(cells.size_factors) + cell_intercepts
    return likelihood.compute_total(fold_chunks, CountTotals.from_chunks(fold_chunks), predictors.__getitem__, offsets)
