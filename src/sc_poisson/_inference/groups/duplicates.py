"""Detection of samples that contain the same molecules.

The totals of independent samples differ by at least their Poisson noise. A copy of a sample differs by less, even if
it was filtered, downsampled or sequenced again.
"""

import numpy as np

from ..._core.arrays import divide_or_zero
from ..._core.types import Floats, Ints

# Rare genes are used, because the variation between cells adds least to their Poisson noise.
MIN_MEAN_TOTAL = 1.0
MAX_GENES = 1_000
MAX_NOISE_FRACTION = 0.6
MIN_Z_SCORE = 4.0
BLOCK_SAMPLES = 1_000


def find_duplicated_samples(totals: Floats, replicate_codes: Ints) -> Ints:
    """Return the pairs of rows of samples x genes of `totals` that are duplicates under different replicates."""
    mean_totals = totals.mean(axis=0)
    candidates = np.flatnonzero(mean_totals >= MIN_MEAN_TOTAL)
    genes = candidates[np.argsort(mean_totals[candidates], kind="stable")[:MAX_GENES]]
    counts = totals[:, genes]
    scales = divide_or_zero(1, counts.sum(axis=1, keepdims=True) * np.sqrt(mean_totals[genes]))
    rates = counts * scales
    variances = rates * scales
    squared_rates = (rates**2).sum(axis=1)
    total_variances = variances.sum(axis=1)
    squared_variances = (variances**2).sum(axis=1)
    pairs = []
    for start in range(0, len(totals), BLOCK_SAMPLES):
        block = slice(start, start + BLOCK_SAMPLES)
        distances = squared_rates[block, None] + squared_rates - 2 * rates[block] @ rates.T
        noise = total_variances[block, None] + total_variances
        noise_sd = np.sqrt(
            2 * (squared_variances[block, None] + squared_variances + 2 * variances[block] @ variances.T)
        )
        is_duplicate = (distances < MAX_NOISE_FRACTION * noise) & (noise - distances > MIN_Z_SCORE * noise_sd)
        pairs.append(
            np.argwhere(is_duplicate & (replicate_codes[block, None] < replicate_codes)) + np.array([start, 0])
        )
    return np.vstack(pairs)
