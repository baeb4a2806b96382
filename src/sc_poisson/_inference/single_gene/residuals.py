"""Kernels for the tests in `goodness`. Their histograms and sums are additive over blocks of cells."""

import numpy as np

from ..._core.jit import kernel
from ..._core.numerics.elementary import exp
from ..._core.numerics.hashing import RANDOM_BITS, draw_random_bits
from ..._core.types import Floats, Ints

# Each letter is a factor of the summand: the score r, its variance v under the model, and the log depth t.
N_DEPTH_SUMS = 8
V, VT, VTT, R, RT, RR, RRT, RRTT = range(N_DEPTH_SUMS)


@kernel
def randomize_quantiles(
    quantiles: Floats, log_pmf: Floats, gene_indices: Ints, cell_indices: Ints, seed: int, histograms: Ints
) -> None:
    """Turn `quantiles` from P(X < x) into u = P(X < x) + v P(X = x), with v uniform, and add u to `histograms`."""
    n_bins = histograms.shape[1]
    for gene in range(len(quantiles)):
        u = quantiles[gene]
        gene_log_pmf = log_pmf[gene]
        histogram = histograms[gene]
        for i in range(len(u)):
            uniform = draw_random_bits(seed, (gene_indices[gene] << 32) + cell_indices[i]) * 2.0**-RANDOM_BITS
            u[i] += uniform * exp(gene_log_pmf[i])
        for i in range(len(u)):
            histogram[min(max(int(u[i] * n_bins), 0), n_bins - 1)] += 1


@kernel
def compute_depth_sums(
    csc: tuple[Ints, ...],
    group_ptr: Ints,
    log_sizes: Floats,
    log_depths: Floats,
    mean: Floats,
    dispersion: Floats,
    out: Floats,
) -> None:
    """Write units x sums for the quasi-score r = (x - m) / (1 + φm), which needs only two moments of expression."""
    gene_ptr, cell_indices, counts = csc
    n_groups = len(group_ptr) - 1
    dense_counts = np.empty(len(log_depths))
    for gene in range(len(gene_ptr) - 1):
        for i in range(len(dense_counts)):
            dense_counts[i] = 0.0
        for k in range(gene_ptr[gene], gene_ptr[gene + 1]):
            dense_counts[cell_indices[k]] = counts[k]
        for group in range(n_groups):
            unit = gene * n_groups + group
            group_cells = slice(group_ptr[group], group_ptr[group + 1])
            x = dense_counts[group_cells]
            t = log_depths[group_cells]
            log_size = log_sizes[min(gene, len(log_sizes) - 1)][group_cells]
            mu = mean[unit]
            phi = dispersion[unit]
            v = vt = vtt = r = rt = rr = rrt = rrtt = 0.0
            for i in range(len(x)):
                m = mu * exp(log_size[i])
                weight = 1.0 / (1.0 + phi * m)
                variance = m * weight
                score = (x[i] - m) * weight
                squared_score = score * score
                v += variance
                vt += variance * t[i]
                vtt += variance * t[i] * t[i]
                r += score
                rt += score * t[i]
                rr += squared_score
                rrt += squared_score * t[i]
                rrtt += squared_score * t[i] * t[i]
            sums = out[unit]
            sums[V] = v
            sums[VT] = vt
            sums[VTT] = vtt
            sums[R] = r
            sums[RT] = rt
            sums[RR] = rr
            sums[RRT] = rrt
            sums[RRTT] = rrtt
