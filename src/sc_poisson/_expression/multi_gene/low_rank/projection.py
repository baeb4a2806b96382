"""Estimating the factors of cells with the genes' parameters fixed, for each kind of low-rank model."""

from functools import partial

import numpy as np

from ...._core.types import Floats
from ...._counts.chunks import Chunks
from ..noise import Noise
from .alternation import CellRegressions, CellSpecification
from .hierarchical import CellPosteriors, pack_posteriors
from .identity_link import build_cell_specification
from .penalties import RidgePenalty


def project_log_link(
    chunks: Chunks,
    size_factors: Floats,
    terms: Floats,
    coefficients: Floats,
    noise: Noise,
    precision: Floats,
    *,
    start: Floats | None,
    tol: float,
) -> Floats:
    """Return the factors of cells, given the genes' `coefficients` on the factors and on `terms`."""
    cells = CellSpecification(np.log(size_factors), terms, RidgePenalty(precision))
    regressions = CellRegressions(cells, coefficients, noise, is_log=True)
    return np.vstack(list(chunks.map(partial(regressions.fit_factors, start=start, tol=tol))))


def project_identity_link(
    chunks: Chunks, size_factors: Floats, loadings: Floats, noise: Noise, strength: float, mode: Floats
) -> Floats:
    """Return the factor proportions of cells, given `loadings` and the `strength` and `mode` of the penalty."""
    regressions = CellRegressions(build_cell_specification(size_factors, strength, mode), loadings, noise, is_log=False)
    return np.vstack(list(chunks.map(regressions.fit_factors))) / size_factors[:, None]


def project_hierarchical(
    chunks: Chunks, size_factors: Floats, loadings: Floats, shapes: Floats, hyper_rate: float, scales: Floats
) -> Floats:
    """Return the factor proportions of cells. The genes' posteriors have means `loadings * scales`, and `shapes`."""
    posteriors = CellPosteriors(pack_posteriors(shapes, shapes / (loadings * scales)), hyper_rate)
    return np.vstack(list(chunks.map(posteriors.infer_means))) * scales / size_factors[:, None]
