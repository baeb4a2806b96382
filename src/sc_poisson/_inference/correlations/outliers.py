"""Winsorization of the counts, so that up to three cells cannot create a correlation."""

from functools import partial

import numpy as np
from scipy import sparse

from ..._core.types import Floats, Ints
from ..._counts.store import Block
from .pairs import Floats32
from .reader import CellGroup, Task

MAX_OUTLIER_CELLS = 3
# An outlier's Pearson residual exceeds this multiple of the gene's reference: its fourth largest, or `MIN_REFERENCE`.
OUTLIER_RATIO = 2.0
MIN_REFERENCE = 1.0
RESIDUAL_DISPERSION = 0.3  # fixed, because outliers inflate an estimate
ENTRY_DTYPE = np.dtype([("cell", np.int64), ("gene", np.int64), ("count", float), ("mean", float), ("residual", float)])


class MaxResiduals:
    """Accumulates the entries with each gene's `MAX_OUTLIER_CELLS` + 1 largest Pearson residuals."""

    def __init__(self, group: CellGroup, batch_totals: Floats) -> None:
        self.group = group
        self.rates = (batch_totals / group.batch_depths[:, None]).astype(np.float32)
        self.entries = np.empty(0, ENTRY_DTYPE)

    def make_task(self, cells: slice) -> Task:
        """Return the function that finds the largest residuals of `cells`."""
        return partial(_find_max_entries, self.group.size_factors[cells], self.group.batches[cells], self.rates)

    def add_result(self, cells: slice, result: np.ndarray) -> None:
        """Merge the entries of `cells`."""
        result["cell"] += cells.start
        entries = np.concatenate([self.entries, result])
        self.entries = entries[_select_max_residuals(entries["gene"], entries["residual"], self.rates.shape[1])]

    def compute_excess_counts(self) -> sparse.csr_array:
        """Return the cells x genes of counts whose subtraction lowers each outlier to its gene's reference."""
        n_genes = self.rates.shape[1]
        genes = self.entries["gene"]
        references = np.full(n_genes, np.inf)
        np.minimum.at(references, genes, self.entries["residual"])
        references[np.bincount(genes, minlength=n_genes) <= MAX_OUTLIER_CELLS] = MIN_REFERENCE
        outliers = self.entries[self.entries["residual"] > OUTLIER_RATIO * references[genes]]
        limits = np.ceil(outliers["mean"] + references[outliers["gene"]] * _compute_deviations(outliers["mean"]))
        excess = np.maximum(outliers["count"] - limits, 0)
        return sparse.csr_array((excess, (outliers["cell"], outliers["gene"])), shape=(len(self.group.rows), n_genes))


def _compute_deviations(means: Floats) -> Floats:
    return np.sqrt(means * (1 + RESIDUAL_DISPERSION * means))


def _find_max_entries(size_factors: Floats, batches: Ints, rates: Floats32, block: Block) -> np.ndarray:
    n_genes = block.shape[1]
    row_lengths = np.diff(block.indptr)
    means = rates.take(np.repeat(batches * n_genes, row_lengths) + block.indices)
    means *= np.repeat(size_factors.astype(np.float32), row_lengths)
    residuals = (block.data - means) / _compute_deviations(means)
    candidates = np.flatnonzero(residuals > MIN_REFERENCE)
    indices = candidates[_select_max_residuals(block.indices[candidates], residuals[candidates], n_genes)]
    cells = np.searchsorted(block.indptr, indices, side="right") - 1
    fields = [cells, block.indices[indices], block.data[indices], means[indices], residuals[indices]]
    return np.rec.fromarrays(fields, dtype=ENTRY_DTYPE).view(ENTRY_DTYPE, np.ndarray)


def _select_max_residuals(genes: Ints, residuals: Floats, n_genes: int) -> Ints:
    """Return the indices of each gene's `MAX_OUTLIER_CELLS` + 1 largest `residuals`, which are positive."""
    # The maxima of disjoint subsets bound the smallest of them from below, which leaves few entries to sort.
    n_selected = MAX_OUTLIER_CELLS + 1
    maxima = np.zeros((n_selected, n_genes), residuals.dtype)
    subsets = zip(np.array_split(genes, n_selected), np.array_split(residuals, n_selected), strict=True)
    for subset_maxima, (subset_genes, subset_residuals) in zip(maxima, subsets, strict=True):
        np.maximum.at(subset_maxima, subset_genes, subset_residuals)
    candidates = np.flatnonzero(residuals >= maxima.min(axis=0)[genes])
    order = candidates[np.lexsort((-residuals[candidates], genes[candidates]))]
    ranks = np.arange(len(order)) - np.searchsorted(genes[order], genes[order])
    return order[ranks < n_selected]
