"""Summary rows for a regression on numeric covariates, whose values differ between all cells.

Cells are binned on a grid of ln s and the covariates. A gene's zeros in a bin are replaced by a few points with the
same mean and covariance. So the cost of a gene depends on its nonzeros and the bins, and not on the number of cells.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..._core.arrays import build_indptr
from ..._core.types import Floats, Ints
from .reduce import GeneEntries
from .summary import Summary

DEPTH_WIDTH_RATIO = 0.5  # the width of a bin in ln s, over its width in standard deviations of a covariate
COUNT_BITS = 20  # of the sort key (unit, count)
MIN_VARIANCE = 1e-12  # anything smaller is rounding error


@dataclass(frozen=True)
class CovariateGrid:
    """Bins of cells that are sorted by stratum. With a `width` of 0, every cell has a separate row."""

    stratum: Ints
    log_size: Floats
    covariates: Floats  # terms x cells, in standard deviations
    width: float

    @cached_property
    def _coordinates(self) -> Floats:
        return np.vstack([self.log_size, self.covariates])

    @cached_property
    def _bin_of_cell(self) -> Ints:
        """The bin of each cell, or -1 if the bin has no more cells than the points that would replace them."""
        if not self.width:
            return np.full(len(self.stratum), -1)
        grid_indices = np.floor(np.vstack([self.log_size / DEPTH_WIDTH_RATIO, self.covariates]) / self.width)
        _, bin_indices, bin_sizes = np.unique(
            np.vstack([self.stratum, grid_indices]), axis=1, return_inverse=True, return_counts=True
        )
        is_reducible = bin_sizes > 2 * len(self._coordinates)
        return np.where(is_reducible, np.cumsum(is_reducible) - 1, -1)[bin_indices.ravel()]

    @cached_property
    def _moments(self) -> tuple[Floats, Floats]:
        """The pairwise products of 1 and the coordinates: for each cell, and summed over each bin."""
        terms = np.vstack([np.ones(len(self.stratum)), self._coordinates])
        is_binned = self._bin_of_cell >= 0
        products = np.multiply(*terms[np.array(np.tril_indices(len(terms)))])
        bin_sums = np.array([np.bincount(self._bin_of_cell[is_binned], product[is_binned]) for product in products])
        return products, bin_sums

    def summarise_entries(self, entries: GeneEntries) -> tuple[Summary, Floats]:
        """Return the summary of `entries`, and its covariates as terms x rows. Gene-specific sizes require width 0."""
        n_genes = len(entries.gene_ptr) - 1
        n_strata = len(entries.stratum_ptr) - 1
        entry_cells = entries.cells
        entry_genes = np.repeat(np.arange(n_genes), np.diff(entries.gene_ptr))
        # Each nonzero has a separate row, and so does each zero of an unbinned cell.
        unbinned_cells = np.flatnonzero(self._bin_of_cell < 0)
        is_unbinned = self._bin_of_cell[entry_cells] < 0
        is_zero = np.ones((n_genes, len(unbinned_cells)), bool)
        is_zero[entry_genes[is_unbinned], np.searchsorted(unbinned_cells, entry_cells[is_unbinned])] = False
        zero_genes, zero_indices = np.nonzero(is_zero)
        gene = np.append(zero_genes, entry_genes)
        cell = np.append(unbinned_cells[zero_indices], entry_cells)
        x = np.append(np.zeros_like(zero_indices), entries.counts)
        log_size = entries.log_sizes[gene % len(entries.log_sizes), cell]
        unit = gene * n_strata + self.stratum[cell]
        rows = np.vstack([x, log_size, np.ones(len(x)), self.covariates.take(cell, axis=1)])
        if len(unbinned_cells) < len(self._bin_of_cell):
            bin_units, bin_rows = self._summarise_binned_zeros(
                entry_genes[~is_unbinned], entry_cells[~is_unbinned], n_genes, n_strata
            )
            unit = np.append(bin_units, unit)
            rows = np.hstack([bin_rows, rows])
        rows = rows.take(np.argsort(unit << COUNT_BITS | rows[0].astype(np.int64), kind="stable"), axis=1)
        indptr = build_indptr(np.bincount(unit, minlength=n_genes * n_strata))
        return Summary(indptr, rows[:3], n_strata), rows[3:]

    def _summarise_binned_zeros(self, genes: Ints, cells: Ints, n_genes: int, n_strata: int) -> tuple[Ints, Floats]:
        """Return the units and rows of the points that replace the zeros. `genes` and `cells` index the nonzeros."""
        products, bin_sums = self._moments
        n_dims = len(self._coordinates)
        n_points = 2 * n_dims
        n_bins = bin_sums.shape[1]
        gene_bins = genes * n_bins + self._bin_of_cell[cells]
        nonzero_sums = [np.bincount(gene_bins, product[cells], n_genes * n_bins) for product in products]
        zero_sums = np.tile(bin_sums, n_genes) - nonzero_sums
        occupied = np.flatnonzero(zero_sums[0] > 0.5)
        n_zeros = zero_sums[0, occupied]
        # The Cholesky factor of the mean products has the mean in its first column, followed by that of the covariance.
        cholesky = np.zeros((n_dims + 1, n_dims + 1, len(occupied)))
        for i, j, mean_product in zip(*np.tril_indices(n_dims + 1), zero_sums[:, occupied] / n_zeros, strict=True):
            residual = mean_product - (cholesky[i, :j] * cholesky[j, :j]).sum(axis=0)
            cholesky[i, j] = np.sqrt(np.maximum(residual, MIN_VARIANCE)) if i == j else residual / cholesky[j, j]
        deviations = np.sqrt(n_dims) * cholesky[1:, 1:]
        points = cholesky[1:, :1] + np.concatenate([deviations, -deviations], axis=1)
        points = points.transpose(0, 2, 1).reshape(n_dims, -1)
        stratum_of_bin = np.zeros(n_bins + 1, np.int64)  # the extra element is for bin -1
        stratum_of_bin[self._bin_of_cell] = self.stratum
        unit = occupied // n_bins * n_strata + stratum_of_bin[occupied % n_bins]
        weight = np.repeat(n_zeros / n_points, n_points)
        return np.repeat(unit, n_points), np.vstack([np.zeros_like(weight), points[0], weight, points[1:]])
