"""The decoder's hidden layer in NumPy, so that reading a stored fit does not need torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...._core.types import Floats


def compute_hidden_units(weights: Mapping[str, Any], latent: Floats, design: Floats) -> Floats:
    """Return the activations of the hidden layer, in which log expression is linear."""
    return np.maximum(np.hstack([latent, design]) @ weights["decoder"] + weights["decoder_offset"], 0.0)


def compute_mean_hidden_units(
    weights: Mapping[str, Any], latent: Floats, batch_fractions: Floats, n_terms: int
) -> Floats:
    """Average the hidden units over the batches, weighted by `batch_fractions`, with covariates at their means.

    The decoder was not trained on design rows between batches, so its outputs are averaged instead of its inputs.
    """
    if not len(batch_fractions):
        batch_fractions = np.ones(1)
    n_batches = len(batch_fractions)
    average = np.zeros((len(latent), len(weights["decoder_offset"])))
    for batch, fraction in enumerate(batch_fractions):
        design_row = np.zeros(n_terms)
        design_row[:n_batches] = (np.arange(n_batches) == batch) - batch_fractions
        average += fraction * compute_hidden_units(weights, latent, np.tile(design_row, (len(latent), 1)))
    return average
