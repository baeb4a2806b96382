"""The default prior: a low-rank model of every gene, with a rank selected on held-out counts.

1. Fit many factors to the most variable genes, in the training part of a sample of the cells.
2. Select the rank that best predicts half of the genes from the other half, in the held-out part of the sample.
3. Project every cell, and regress every gene.
"""

from dataclasses import replace
from itertools import product

import numpy as np

from ..._core.hints import Hint
from ..._core.log import logger
from ..._core.threads import Pool, limit_blas_threads
from ..._core.types import Bools, Floats, Ints
from ..._counts.chunks import Chunks, MatrixChunks
from ..._expression.multi_gene.cross_fit import (
    CellData,
    GenePanel,
    compute_held_out_loglik,
    estimate_cross_fitted_dispersions,
    iter_fold_masks,
)
from ..._expression.multi_gene.loading_extension import regress_genes
from ..._expression.multi_gene.low_rank.fit import check_curvature_memory
from ..._expression.multi_gene.low_rank.log_link import add_intercept
from ..._expression.multi_gene.low_rank.settings import LowRankSettings
from ..._expression.multi_gene.low_rank.solve import solve_low_rank
from ..._expression.multi_gene.model import CellParameters, FactorModelFit, GeneParameters
from ..._expression.multi_gene.moments import estimate_gamma_moments
from ..._expression.multi_gene.sample import SEED, CellSample, score_overdispersion
from ..._expression.multi_gene.totals import CountTotals
from ..._measurement.fit_input import FitInput
from ..thresholds import STRONG_RATIO

RANKS = (0, 1, 2, 4, 8, 14, 24)  # the candidates; one fit is truncated to each
MAX_PANEL_GENES = 1500
MIN_DETECTED_CELLS = 4  # training cells in which a gene of the panel must have counts
HELD_OUT_FRACTION = 0.2
MAX_HELD_OUT_CELLS = 1000
PANEL_SETTINGS = LowRankSettings(None, max_iter=12)  # the panel only projects cells, so an approximate fit suffices
N_DISPERSION_FOLDS = 4
PINV_RCOND = 1e-9


def fit_cell_prior(data: FitInput, *, needs_genes: bool) -> FactorModelFit | None:
    """Return a fit of all cells and of `data.genes`. If the selected rank is 0, return None unless `needs_genes`."""
    with limit_blas_threads():
        sample = CellSample.draw(data.counts, data.cell_mask, data.gene_indices, data.pool)
        design = data.coding.build_design_matrix(data.design)
        terms = add_intercept(design)
        cells = CellData(sample.counts, data.size_factors[sample.rows], terms[sample.rows])
        panel_columns, panel = _select_panel(cells, data.pool)
        panel_genes = data.gene_indices[panel_columns]
        rank = panel.loadings.shape[1]
        logger.info("held-out counts support %d factors", rank)
        if not (rank or needs_genes):
            return None
        embedding = np.zeros((len(design), rank))
        if rank:
            is_projected = data.size_factors > 0
            chunks = Chunks(data.counts, is_projected, panel_genes, data.pool, single_pass=True)
            embedding[is_projected] = panel.project_cells(chunks, data.size_factors[is_projected], terms[is_projected])
        corrected_embedding = embedding - design @ _estimate_design_shifts(embedding, design, data)
        genes = GeneParameters.from_gamma_priors(*estimate_gamma_moments(data), rank, design.shape[1])
        fit = build_cell_prior_fit(CellParameters(corrected_embedding, design, data.size_factors), genes)
        fit = regress_genes(fit, panel.loadings, sample, data.counts, data.cell_mask, data.gene_indices, data.pool)
        if not rank:
            return fit
        phi = estimate_cross_fitted_dispersions(
            panel, cells.take_genes(panel_columns), embedding[sample.rows], N_DISPERSION_FOLDS, data.pool
        )
        return replace(fit, genes=fit.genes.with_rows(panel_genes, dispersion=phi))


def build_cell_prior_fit(cells: CellParameters, genes: GeneParameters) -> FactorModelFit:
    """Return the default prior with the parameters `cells` and `genes`."""
    params = {"link": "log", "noise": "gamma", "n_comps": cells.embedding.shape[1]}
    return FactorModelFit(model="low_rank", params=params, results={}, shared={}, cells=cells, genes=genes)


def _select_panel(cells: CellData, pool: Pool) -> tuple[Ints, GenePanel]:
    """Return the columns of `cells` to project with, and their parameters at the rank that held-out cells select."""
    rng = np.random.default_rng(SEED)
    n_cells = len(cells.size_factors)
    n_held_out = min(int(HELD_OUT_FRACTION * n_cells), MAX_HELD_OUT_CELLS)
    is_held_out = rng.permutation(n_cells) < n_held_out
    training = cells.take(np.flatnonzero(~is_held_out))
    order = np.argsort(-score_overdispersion(training.counts, training.size_factors), kind="stable")
    is_eligible = np.diff(training.counts.indptr) >= MIN_DETECTED_CELLS
    columns = np.sort(order[is_eligible[order]][:MAX_PANEL_GENES])
    # Half of the genes must determine a cell's factors, and scoring a rank needs enough held-out cells.
    ranks = [rank for rank in RANKS if 2 * rank <= min(len(columns), n_held_out)]
    if len(ranks) == 1:
        return columns[:0], GenePanel(np.empty((0, 0)), np.empty((0, 0)), np.empty(0), np.empty(0))
    training = training.take_genes(columns)
    held_out = cells.take(np.flatnonzero(is_held_out)).take_genes(columns)
    panel = _fit_panel(training, ranks[-1], rng, pool)

    def score_fold(task: tuple[int, Bools]) -> float:
        rank, in_fold = task
        return compute_held_out_loglik(panel.truncate_rank(rank), held_out, in_fold)

    fold_logliks = pool.map(score_fold, list(product(ranks, iter_fold_masks(len(columns), 2))))
    logliks = np.reshape(fold_logliks, (len(ranks), -1)).sum(axis=1)
    # Select the lowest rank whose likelihood is within a factor of `STRONG_RATIO` of the maximum.
    selected_rank = ranks[np.argmax(logliks > logliks.max() - np.log(STRONG_RATIO))]
    return columns, panel.truncate_rank(selected_rank)


def _fit_panel(cells: CellData, rank: int, rng: np.random.Generator, pool: Pool) -> GenePanel:
    chunks = MatrixChunks(cells.counts, pool)
    check_curvature_memory(rank + cells.terms.shape[1], chunks.n_genes, pool, Hint.USE_VERDICT_PRIOR)
    totals = CountTotals.from_chunks(chunks)
    solution = solve_low_rank(chunks, totals, cells.size_factors, cells.terms[:, 1:], rank, PANEL_SETTINGS, rng)
    phi = solution.ascent.state.noise.phi
    return GenePanel(solution.loadings, solution.effects, phi, solution.factor_prior["precision"])


def _estimate_design_shifts(embedding: Floats, design: Floats, data: FitInput) -> Floats:
    """Regress `embedding` on `design` within groups, so that a batch's composition is not mistaken for its bias."""
    group_codes = data.groups.codes[data.cell_mask]
    design = design[data.cell_mask]
    group_means = np.zeros((len(data.groups.labels), design.shape[1]))
    np.add.at(group_means, group_codes, design / np.bincount(group_codes)[group_codes, None])
    centred = design - group_means[group_codes]
    return np.linalg.pinv(centred.T @ centred, rcond=PINV_RCOND, hermitian=True) @ (
        centred.T @ embedding[data.cell_mask]
    )
