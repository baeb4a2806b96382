"""Initializing, optimizing and normalizing each kind of low-rank model."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...._core.types import Floats, Ints
from ...._counts.chunks import Chunks
from ..noise import Noise
from ..totals import CountTotals
from .alternation import AlternatingNewton
from .ascent import AscentResult, maximize_objective
from .hierarchical import HierarchicalSolver, compute_posterior_means, estimate_hyper_rates, unpack_posteriors
from .identity_link import IdentityLink
from .log_link import LogLink
from .settings import LowRankSettings


@dataclass(frozen=True)
class LowRankSolution:
    """Sorted and normalized factors, on the scale of relative expression. The keys of both dictionaries are stored."""

    factors: Floats
    loadings: Floats
    effects: Floats  # the intercept and the design's coefficients; no columns under the identity link
    ascent: AscentResult
    factor_prior: dict[str, Any]  # the parameters of the prior on a cell's factors, for `project_low_rank`
    gene_tables: dict[str, Floats] = field(default_factory=dict)


def solve_low_rank(
    chunks: Chunks,
    totals: CountTotals,
    size_factors: Floats,
    design: Floats,
    n_comps: int,
    settings: LowRankSettings,
    rng: np.random.Generator,
) -> LowRankSolution:
    """Fit the model that `settings` describe. Every gene of `chunks` must have counts."""
    noise = Noise.initialize(settings.noise, chunks.n_genes)
    penalty = settings.effective_penalty
    if settings.link == "log":
        log_link = LogLink(size_factors, design, n_comps, penalty)
        start = log_link.initialize_state(chunks, totals, noise, rng)
        ascent = maximize_objective(AlternatingNewton(chunks, totals, log_link), start, settings.stopping_rule)
        state, singular_values = log_link.normalize_state(ascent.state)
        loadings, effects = np.hsplit(state.genes, [n_comps])
        return LowRankSolution(state.cells, loadings, effects, ascent, {"precision": penalty / singular_values})

    identity_link = IdentityLink(size_factors / size_factors.mean(), totals, n_comps, penalty)
    start = identity_link.initialize_state(chunks, noise, rng)
    effects = np.empty((chunks.n_genes, 0))
    if settings.prior is None:
        ascent = maximize_objective(AlternatingNewton(chunks, totals, identity_link), start, settings.stopping_rule)
        factors, loadings, _, scales = _normalize_to_proportions(ascent.state.cells, ascent.state.genes, size_factors)
        prior = {"strength": penalty / n_comps, "mode": scales / (n_comps * size_factors.mean())}
        return LowRankSolution(factors, loadings, effects, ascent, prior)

    solver = HierarchicalSolver(chunks, totals)
    ascent = maximize_objective(solver, solver.initialize_state(start), settings.stopping_rule)
    factor_means = compute_posterior_means(ascent.state.cells)
    loading_means = compute_posterior_means(ascent.state.genes)
    factors, loadings, order, scales = _normalize_to_proportions(factor_means, loading_means, size_factors)
    shapes, _ = unpack_posteriors(ascent.state.genes)
    cell_rate, _ = estimate_hyper_rates(totals)
    prior = {"rate": cell_rate, "scales": scales}
    return LowRankSolution(factors, loadings, effects, ascent, prior, {"shape": shapes[:, order]})


def _normalize_to_proportions(
    factors: Floats, loadings: Floats, size_factors: Floats
) -> tuple[Floats, Floats, Ints, Floats]:
    """Scale each column of `loadings` to sum to 1, and sort by decreasing total. Also return the order and scales."""
    scales = loadings.sum(axis=0)
    proportions = factors * scales / size_factors[:, None]
    order = np.argsort(-proportions.sum(axis=0), kind="stable")
    return proportions[:, order], (loadings / scales)[:, order], order, scales[order]
