"""Fitting the low-rank models, and projecting cells onto them."""

import numpy as np

from ...._core.hints import Hint
from ...._core.memory import check_memory
from ...._core.threads import Pool
from ...._core.types import Floats
from ...._counts.chunks import Chunks
from ..model import CellParameters, FactorModelFit, GeneParameters, build_coefficients, build_noise
from ..problem import FitProblem
from .alternation import CELL_TOLERANCE
from .log_link import add_intercept
from .projection import project_hierarchical, project_identity_link, project_log_link
from .settings import LowRankSettings
from .solve import solve_low_rank

DEFAULT_RANK = 20
CURVATURE_COPIES_PER_THREAD = 3


def fit_low_rank(problem: FitProblem, settings: LowRankSettings, rng: np.random.Generator) -> FactorModelFit:
    """Return a fit with rows for the cells of `problem` only."""
    data = problem.data
    n_comps = problem.resolve_rank(settings.n_comps, DEFAULT_RANK)
    size_factors = data.size_factors[data.cell_mask]
    design = problem.design[data.cell_mask]
    check_curvature_memory(n_comps + 1 + design.shape[1], len(problem.genes), data.pool, Hint.REDUCE_TERM_COUNT)
    solution = solve_low_rank(problem.chunks, problem.totals, size_factors, design, n_comps, settings, rng)
    ascent = solution.ascent
    genes = problem.build_gene_parameters(solution.loadings, solution.effects, ascent.state.noise, solution.gene_tables)
    return FactorModelFit(
        model="low_rank",
        params=settings.to_params(n_comps),
        results={"trace": ascent.trace, "n_iter": len(ascent.trace), "converged": bool(ascent.converged)},
        shared={"design": data.coding.to_record(), "cell_prior": solution.factor_prior},
        cells=CellParameters(solution.factors, design, size_factors),
        genes=genes,
    )


def check_curvature_memory(n_terms: int, n_genes: int, pool: Pool, hint: Hint) -> None:
    """Raise InputError if the curvatures of `n_genes` genes with `n_terms` coefficients do not fit in memory."""
    byte_count = 2 * n_terms**2 * n_genes * CURVATURE_COPIES_PER_THREAD * pool.n_threads  # float32 triangles
    check_memory(byte_count, t"Fitting {n_terms} factors and terms to each of {n_genes:,} genes", hint)


def project_low_rank(
    fit: FactorModelFit,
    genes: GeneParameters,
    chunks: Chunks,
    size_factors: Floats,
    design: Floats,
    *,
    start: Floats | None = None,
    tol: float = CELL_TOLERANCE,
) -> Floats:
    """Return the factors of cells under the likelihood and prior of `fit`. Only the log link uses `start` and `tol`."""
    prior = fit.shared["cell_prior"]
    noise = build_noise(fit, genes)
    if fit.is_log:
        terms = add_intercept(design)
        coefficients = build_coefficients(fit, genes)
        precision = prior["precision"]
        return project_log_link(chunks, size_factors, terms, coefficients, noise, precision, start=start, tol=tol)
    if fit.params["prior"] is None:
        return project_identity_link(chunks, size_factors, genes.loadings, noise, prior["strength"], prior["mode"])
    shapes = genes.tables["shape"]
    return project_hierarchical(chunks, size_factors, genes.loadings, shapes, prior["rate"], prior["scales"])
