"""The genes' curvatures. They affect the steps but not the optimum, so under the log link they are subsampled."""

from typing import Any

import numpy as np

from ...._core.types import Floats
from .newton import pack_outer_products

CELLS_PER_COEFFICIENT = 80
MIN_INCLUSION_PROBABILITY = 0.08


def compute_sampling_weights(predictors: Floats, log_size_factors: Floats) -> Floats:
    """Return each cell's inverse inclusion probability, or 0 if it is not sampled.

    Sampling is systematic and proportional to leverage, so all cells of a rare type are included.
    """
    scaled = predictors * np.exp(log_size_factors / 2)[:, None]
    leverage = np.einsum("ik,ik->i", scaled @ np.linalg.pinv(scaled.T @ scaled, hermitian=True), scaled)
    probability = np.clip(CELLS_PER_COEFFICIENT * leverage, MIN_INCLUSION_PROBABILITY, 1)
    return np.diff(np.floor(np.cumsum(probability)), prepend=0) / probability


def sum_gene_curvatures(entry_weights: Any, predictors: Floats, sampling_weights: Floats) -> Any:
    """Return each gene's packed curvature: the weighted sum of the outer products of the sampled `predictors`."""
    if not sampling_weights.all():
        is_sampled = sampling_weights > 0
        entry_weights = entry_weights[is_sampled]
        predictors = predictors[is_sampled]
        sampling_weights = sampling_weights[is_sampled]
    return entry_weights.T @ pack_outer_products(predictors * np.sqrt(sampling_weights[:, None]))
