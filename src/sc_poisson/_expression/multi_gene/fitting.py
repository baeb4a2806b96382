"""Fitting any multi-gene model, with a row for every cell, whether it was fitted or projected."""

from dataclasses import replace
from typing import Any

import numpy as np

from ..._core.log import logger
from ..._core.threads import limit_blas_threads
from ..._core.types import Floats
from ..._counts.chunks import Chunks
from ..._measurement.fit_input import FitInput
from .autoencoder.batches import NetworkInput
from .autoencoder.fit import NetworkSettings, encode_cells, fit_network
from .loading_extension import extend_loadings
from .low_rank.fit import fit_low_rank, project_low_rank
from .low_rank.settings import LowRankSettings
from .model import CellParameters, FactorModelFit, GeneParameters, compute_bias_centres, compute_loglik
from .problem import FitProblem

type ModelSettings = LowRankSettings | NetworkSettings


def fit_selected_cells(problem: FitProblem, settings: ModelSettings, rng: np.random.Generator) -> FactorModelFit:
    """Fit the model that `settings` describe, with rows for the cells of `problem` only."""
    with limit_blas_threads():
        if isinstance(settings, LowRankSettings):
            return fit_low_rank(problem, settings, rng)
        return fit_network(problem, settings, rng)


def fit_model(
    data: FitInput, settings: ModelSettings, rng: np.random.Generator, params: dict[str, Any]
) -> FactorModelFit:
    """Fit the selected cells and genes, project the other cells, and regress the other genes.

    `params` are stored together with `settings`.
    """
    problem = FitProblem.from_input(data)
    fit = fit_selected_cells(problem, settings, rng)
    if not fit.results["converged"]:
        logger.warning("the fit did not converge in %d iterations", fit.results["n_iter"])
    genes = fit.genes.take(problem.genes)
    loglik = compute_loglik(fit, fit.cells, genes, problem.chunks, problem.totals)
    centre = fit.cells.embedding.mean(axis=0)
    embedding = np.tile(centre, (len(data.cell_mask), 1))
    embedding[data.cell_mask] = fit.cells.embedding
    is_projected = ~data.cell_mask & (data.size_factors > 0)
    if is_projected.any():
        chunks = Chunks(data.counts, is_projected, problem.genes, data.pool)
        size_factors = data.size_factors[is_projected]
        design = problem.design[is_projected]
        embedding[is_projected] = project_cells(fit, genes, chunks, size_factors, design, fit.params.get("device"))[0]
    complete_fit = replace(
        fit,
        params={**fit.params, **data.provenance, **params},
        results={"loglik": loglik, **fit.results},
        shared={**fit.shared, "centre": centre, "median_size_factor": data.median_size_factor},
        cells=CellParameters(embedding, problem.design, data.size_factors),
        genes=replace(fit.genes, bias_centre=compute_bias_centres(fit, data.pool)),
    )
    return extend_loadings(complete_fit, data.counts, data.cell_mask, np.arange(len(problem.means)), data.pool)


def project_cells(
    fit: FactorModelFit, genes: GeneParameters, chunks: Chunks, size_factors: Floats, design: Floats, device: str | None
) -> tuple[Floats, dict[str, float]]:
    """Return the embedding of cells that were not fitted, and any entries that it adds to `fit.results`."""
    if fit.model == "low_rank":
        return project_low_rank(fit, genes, chunks, size_factors, design), {}
    embedding, objective = encode_cells(fit, genes, NetworkInput(chunks, size_factors, design), device)
    return embedding, {"held_out": objective}
