"""The response signature of each fold, and the test of the cross-fitted scores."""

from typing import NamedTuple

import numpy as np
from scipy import special

from ..._core.arrays import divide_or_zero
from ..._core.types import Floats, Ints
from .folds import FoldDesign

MIN_Z_SCORE = 2.5  # below it, a gene's log fold change is shrunk to 0
PSEUDOCOUNT = 2.0  # added to each arm's total
# Two folds each train on the other, so their mean scores are correlated, which at most doubles the null variance.
CROSS_FITTING_VARIANCE_FACTOR = 2.0


class Moments(NamedTuple):
    """Weighted sums over cells of the counts x, with size factors s."""

    totals: Floats  # of x: arms x replicates x genes
    squares: Floats  # of x²: arms x folds x genes
    products: Floats  # of x s: arms x folds x genes


class Signature(NamedTuple):
    """The genes that respond in the training folds. A cell's score is the weighted sum of their counts."""

    gene_indices: Ints  # among the selected genes
    reference_rates: Floats  # counts per unit of size factor
    log_fold_changes: Floats
    weights: Floats


def fit_signature(design: FoldDesign, moments: Moments, held_out_fold: int) -> Signature:
    """Learn the signature from the replicates outside `held_out_fold`."""
    is_training = design.replicate_folds != held_out_fold
    weighted_depths = design.cell_weights * design.size_factors
    sample_depths = design.sum_by_sample(weighted_depths)[:, is_training, None]
    depths = sample_depths.sum(axis=1)
    totals = moments.totals[:, is_training]
    rates = totals.sum(axis=1) / depths

    def sum_training_cells(values: Floats) -> Floats:
        return design.sum_by_sample(values)[:, is_training].sum(axis=1, keepdims=True)

    squares = np.delete(moments.squares, held_out_fold, axis=1).sum(axis=1)
    products = np.delete(moments.products, held_out_fold, axis=1).sum(axis=1)
    squared_residuals = (
        squares - 2 * rates * products + rates**2 * sum_training_cells(weighted_depths * design.size_factors)
    )
    variances = np.maximum(squared_residuals / depths, rates)
    fano_factors = np.maximum(divide_or_zero(variances.sum(axis=0), rates.sum(axis=0)), 1)

    # The variance of the difference in rates is the larger of those between cells and between replicates.
    pooled_rates = (totals.sum(axis=(0, 1)) + 0.5) / depths.sum()
    inverse_depth = np.sum(sum_training_cells(weighted_depths * design.cell_weights) / depths**2)
    residuals = (totals - sample_depths * rates[:, None]) / depths[:, None]
    n_training = is_training.sum()
    replicate_variances = np.sum((residuals[1] - residuals[0]) ** 2, axis=0) * n_training / max(n_training - 1, 1)
    z_squared = (rates[1] - rates[0]) ** 2 / np.maximum(
        fano_factors * pooled_rates * inverse_depth, replicate_variances
    )

    threshold = min(MIN_Z_SCORE**2, z_squared.max() / 2)  # a weak response retains its best genes
    genes = np.flatnonzero(z_squared > threshold)
    reference_rates, group_rates = rates[:, genes] + PSEUDOCOUNT / depths.mean()
    log_fold_changes = np.log(group_rates / reference_rates) * (1 - threshold / z_squared[genes])
    return Signature(genes, reference_rates, log_fold_changes, log_fold_changes / fano_factors[genes])


def compute_score_pvalue(design: FoldDesign, scores: Floats) -> float:
    """Test whether the group's samples have higher mean scores, within pairs, or for unpaired ones within folds."""
    arms, replicates = np.nonzero(design.n_cells)
    means = design.sum_by_sample(scores)[arms, replicates] / design.sum_by_sample(design.size_factors)[arms, replicates]
    # A compromise between equal weights and weights that are proportional to the number of cells.
    precisions = np.sqrt(design.n_cells[arms, replicates])
    block_keys = np.where(design.is_paired[replicates], design.n_folds + replicates, design.replicate_folds[replicates])
    blocks = np.unique(block_keys, return_inverse=True)[1]
    x, y = (
        values - (np.bincount(blocks, precisions * values) / np.bincount(blocks, precisions))[blocks]
        for values in (arms, means)
    )
    information = precisions @ x**2
    effect = precisions @ (x * y) / information
    residual_df = len(means) - blocks.max() - 2
    variance = CROSS_FITTING_VARIANCE_FACTOR * (precisions @ (y - effect * x) ** 2) / residual_df / information
    return float(special.stdtr(residual_df, -effect / np.sqrt(np.maximum(variance, np.finfo(float).tiny))))
