"""Sketches from a tile that contains all cells, which allows gene-specific size factors."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from ..._core.arrays import build_indptr, take_ragged
from ..._core.threads import partition_by_cost
from ..._measurement.bias import CellTerms
from ..._measurement.offsets import Offsets
from ..._measurement.summary.columns import SortedCells
from ..._measurement.summary.grid import CovariateGrid
from ..._measurement.summary.reduce import GeneEntries
from ..._measurement.summary.summary import PARTIAL_TOLERANCE, Sketch
from .regression import MIN_LOG_BIAS, BiasEstimates, BiasRegression

MAX_DENSE_ENTRIES = 2**19  # genes x cells in one chunk
# Covariate grids, coarsest first. For a gene detected in n cells, with slope γ, a grid of width w loses about
# GRID_LOSS_FACTOR · n · γ⁴ · w⁶ of log likelihood. After a fit on the first grid, each gene uses the coarsest grid
# whose loss is at most MAX_GRID_LOSS.
GRID_WIDTHS = (1.0, 0.4, 0.0)
GRID_LOSS_FACTOR = 2e-5
MAX_GRID_LOSS = 5e-3


@dataclass(frozen=True)
class GeneTile:
    """The counts of some genes in all cells. `terms` and `offsets` are in the order of `cells`."""

    cells: SortedCells
    columns: sparse.csc_array
    terms: CellTerms
    offsets: Offsets | None

    def build_sketch(self, genes: slice, tolerance: float) -> Sketch:
        """Return the sketch of the columns `genes`, by stratum."""
        chunks = self._split_genes(genes)
        return Sketch.concatenate([self.cells.build_sketch(self._get_entries(chunk), tolerance) for chunk in chunks])

    def correct_covariates(self, genes: slice, regression: BiasRegression) -> tuple[Sketch, BiasEstimates]:
        """Fit the covariates and any batches. Return the sketch by group, with the bias in its size factors."""
        sketches = []
        biases = []
        for chunk in self._split_genes(genes, is_dense=True):
            entries = self._get_entries(chunk)
            bias = self._estimate_bias(entries, regression)
            log_bias = self.terms.compute_log_sizes(bias.centered_beta) - self.cells.log_size
            # The grid only approximates the sum of the size factors, so center the bias again over the cells.
            sizes = np.exp(entries.log_sizes)
            shift = np.log(np.einsum("gc,gc->g", np.exp(log_bias), np.broadcast_to(sizes, log_bias.shape)))
            shift -= np.log(sizes.sum(axis=1))
            bias.centered_beta[:, : regression.strata.n_batches] -= shift[:, None]
            log_sizes = np.maximum(log_bias - shift[:, None], MIN_LOG_BIAS) + entries.log_sizes
            sketches.append(self.cells.build_sketch(entries._replace(log_sizes=log_sizes), PARTIAL_TOLERANCE))
            biases.append(bias)
        return Sketch.concatenate(sketches).merge_strata(regression.strata.first_of_group), BiasEstimates.concatenate(
            biases
        )

    def _split_genes(self, genes: slice, *, is_dense: bool = False) -> list[slice]:
        """Split `genes` where offsets start or end, and where a dense chunk would exceed `MAX_DENSE_ENTRIES`."""
        n_genes = genes.stop - genes.start
        has_offsets = np.zeros(n_genes, bool) if self.offsets is None else self.offsets.has_offset[genes]
        costs = (has_offsets | is_dense) * len(self.cells.order) + 1
        cost_boundaries = [chunk.start for chunk in partition_by_cost(costs, MAX_DENSE_ENTRIES)]
        offset_boundaries = np.flatnonzero(np.diff(has_offsets)) + 1
        starts = genes.start + np.union1d(cost_boundaries, offset_boundaries).astype(int)
        return [slice(start, stop) for start, stop in pairwise([*starts, genes.stop])]

    def _get_entries(self, genes: slice) -> GeneEntries:
        log_sizes = self.cells.log_size[None]
        if self.offsets is not None:
            log_sizes = self.offsets.add_to_log_sizes(log_sizes, self.columns, genes)
        return self.cells.get_entries(self.columns, genes, log_sizes)

    @cached_property
    def _grids(self) -> list[CovariateGrid]:
        z = self.terms.covariates
        sd = z.std(axis=0)
        standardized = np.ascontiguousarray((z / np.where(sd > 0, sd, 1)).T)
        return [CovariateGrid(self.cells.stratum, self.cells.log_size, standardized, width) for width in GRID_WIDTHS]

    def _estimate_bias(self, entries: GeneEntries, regression: BiasRegression) -> BiasEstimates:
        """Fit all genes on the coarsest grid, then refit on a finer one those whose loss exceeds `MAX_GRID_LOSS`."""
        # Gene-specific size factors require the last grid, which lists every cell.
        grids = self._grids if np.array_equal(entries.log_sizes, self.cells.log_size[None]) else self._grids[-1:]
        bias, slopes = regression.estimate_bias(*grids[0].summarise_entries(entries))
        loss = GRID_LOSS_FACTOR * np.diff(entries.gene_ptr) * slopes**4
        for coarse_grid, fine_grid in pairwise(grids):
            needs_refit = (loss * coarse_grid.width**6 > MAX_GRID_LOSS) & (loss * fine_grid.width**6 <= MAX_GRID_LOSS)
            if not needs_refit.any():
                continue
            sizes, entry_indices = take_ragged(entries.gene_ptr, np.flatnonzero(needs_refit))
            refit_entries = entries._replace(
                gene_ptr=build_indptr(sizes), cells=entries.cells[entry_indices], counts=entries.counts[entry_indices]
            )
            refined_bias, _ = regression.estimate_bias(*fine_grid.summarise_entries(refit_entries))
            for name, values in vars(refined_bias).items():
                getattr(bias, name)[needs_refit] = values
        return bias
