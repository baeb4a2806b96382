"""The fraction of expressing cells in each sample, fitted to its total and to its number of zeros.

A detection rate grows with depth. So each sample gets the Gamma distribution of expression that explains both its mean
count and its zeros at its own depths, and the fraction is that distribution's mass above a threshold. The zeros depend
on the distribution near the threshold, which the spread does not.
"""

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from ..._core.types import Floats, Ints
from .sums import ContrastSums

# A cell expresses a gene from this mean count in a cell of median depth, as by default in `tl.fraction_expressing`.
EXPRESSION_THRESHOLD = 1.0
N_DEPTH_NODES = 3
MIN_LOG_DISPERSION = -4.0
MAX_LOG_DISPERSION = 10.0
BISECTION_STEPS = 12
# A replicate with this many cells has half the weight of a large one.
HALF_WEIGHT_CELLS = 20


def estimate_expressing_fractions(sums: ContrastSums, gene_indices: Ints, scaled_size_factors: Floats) -> Floats:
    """Return samples x genes of the fraction. `scaled_size_factors` is per sample, in cells of median depth."""
    from scipy.special import gammaincc

    contrast = sums.contrast
    sample_sums = sums.sample_sums.take(gene_indices, axis=1)
    n_cells = contrast.n_cells[:, None]
    depth_spreads = np.bincount(contrast.sample_codes, sums.compute_relative_depths() ** 2)[:, None] / n_cells
    dispersions = _fit_dispersions(
        sample_sums["total"] / n_cells, 1 - sample_sums["n_detected"] / n_cells, depth_spreads
    )
    with np.errstate(divide="ignore"):  # a total of 0 gives a fraction of 0
        relative_thresholds = EXPRESSION_THRESHOLD * scaled_size_factors[:, None] / sample_sums["total"]
    return np.asarray(gammaincc(1 / dispersions, relative_thresholds / dispersions))


def _fit_dispersions(mean_counts: Floats, zero_fractions: Floats, depth_spreads: Floats) -> Floats:
    """Return the Gamma dispersions that give `zero_fractions`, for log-normal depths with 1 + CV² `depth_spreads`."""
    nodes, weights = hermegauss(N_DEPTH_NODES)
    weights /= weights.sum()
    depths = np.exp(nodes[:, None, None] * np.sqrt(np.log(np.maximum(depth_spreads, 1))))
    node_means = mean_counts * depths / np.tensordot(weights, depths, 1)
    log_dispersions = np.full(mean_counts.shape, (MIN_LOG_DISPERSION + MAX_LOG_DISPERSION) / 2)
    step = (MAX_LOG_DISPERSION - MIN_LOG_DISPERSION) / 2
    for _ in range(BISECTION_STEPS):
        step /= 2
        dispersions = np.exp(log_dispersions)
        expected_zeros = np.tensordot(weights, np.exp(-np.log1p(dispersions * node_means) / dispersions), 1)
        log_dispersions += np.where(expected_zeros < zero_fractions, step, -step)
    return np.exp(log_dispersions)


def compute_leave_one_out_range(fractions: Floats, n_cells: Ints, replicate_codes: Ints) -> tuple[Floats, Floats]:
    """Return the range of the mean of samples x genes of `fractions`, over all ways to leave out one replicate."""
    replicate_cells = (np.unique(replicate_codes)[:, None] == replicate_codes) * n_cells
    n_replicate_cells = replicate_cells.sum(axis=1, keepdims=True)
    weights = n_replicate_cells / (n_replicate_cells + HALF_WEIGHT_CELLS)
    weighted = weights * (replicate_cells @ fractions) / n_replicate_cells
    means = weighted / weights if len(weights) == 1 else (weighted.sum(axis=0) - weighted) / (weights.sum() - weights)
    return means.min(axis=0), means.max(axis=0)
