"""The fraction of cells that express a gene: its threshold and its interval."""

from dataclasses import dataclass

import numpy as np

from ..._core.arrays import divide_or_zero
from ..._core.types import Floats
from ..._expression.single_gene.fitting import SummarizedGenes
from ..._expression.single_gene.parametric.fit import fit_units
from ..._expression.single_gene.parametric.starts import GAMMA
from ..._measurement.summary.reduce import COUNT
from ..._measurement.summary.summary import Summary
from .fraction import compute_profile_intervals
from .influence import MAX_DECISIVE_CELLS

COLUMNS = ("lower", "upper", "threshold", "detection_rate")
# The default threshold, as a fraction of the gene's size-biased mean E[λ²] / E[λ].
THRESHOLD_FRACTION = 0.5


@dataclass(frozen=True)
class FractionEstimator:
    """Computes the intervals for a block of genes. Thresholds are values of λ above each gene's background."""

    theta: float
    loglik_drop: float  # of the profile log likelihood, at the endpoints
    threshold: float | None  # None selects a default for each gene
    max_default_threshold: float  # caps the default: λ of one count in a cell of median depth
    min_cutoff: float  # lower bound of threshold plus background
    background: Floats  # for every gene of the AnnData

    def __call__(self, genes: SummarizedGenes) -> Floats:
        """Return units x `COLUMNS`."""
        summary = genes.summary
        background = self.background[genes.gene_indices]
        if self.threshold is None:
            gene_thresholds = self._compute_default_thresholds(summary, background)
        else:
            gene_thresholds = np.full(len(background), self.threshold)
        thresholds = np.repeat(gene_thresholds, summary.n_strata)
        cutoffs = np.maximum(np.repeat(gene_thresholds + background, summary.n_strata), self.min_cutoff)
        intervals = compute_profile_intervals(summary, self.theta, cutoffs, self.loglik_drop)
        detection_rate = np.rint(summary.sum_over_cells(summary.rows[COUNT] > 0)) / np.rint(summary.sum_over_cells(1.0))
        return np.column_stack([intervals, thresholds, detection_rate])

    def _compute_default_thresholds(self, summary: Summary, background: Floats) -> Floats:
        """Return a fraction of each gene's size-biased mean over all groups, capped at one molecule."""
        pooled = summary.merge_strata(np.zeros(1, np.int64)) if summary.n_strata > 1 else summary
        estimates = fit_units(pooled.clip_top_counts(MAX_DECISIVE_CELLS), self.theta, GAMMA + 1)
        _, mean, phi, _ = (values[:, GAMMA] for values in estimates)
        endogenous_mean = np.maximum(mean - background, 0)
        size_biased_mean = endogenous_mean + divide_or_zero(phi * mean**2, endogenous_mean)
        thresholds = np.minimum(THRESHOLD_FRACTION * size_biased_mean, self.max_default_threshold)
        return np.where(endogenous_mean > 0, thresholds, self.max_default_threshold)
