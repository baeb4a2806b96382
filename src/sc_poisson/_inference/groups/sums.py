"""Reduction of the counts to the statistics that the tests need, per sample and gene.

The first pass computes each sample's totals. The second thins every count x, in expectation, by a factor t that brings
all samples to the mean count of the lower arm. For any distribution of expression,

    E (1 - t)^x = E exp(-t s λ),

so the sums are free of measurement noise, and depend on neither the depth nor the mean. `spread` uses them.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ..._core.jit import kernel
from ..._core.numerics.elementary import exp, log1p
from ..._core.threads import Pool
from ..._core.types import Bools, Floats, Ints
from ..._counts.tiles import Counts, Tile
from ..._counts.values import get_kernel_arrays
from .contrast import Contrast

# Bounds a cell's expected count after thinning. A higher bound would damp outliers more, and rely more on the Gamma.
MAX_THINNED_MEAN = 1.5
# The grid of log target means on which the spread of the thinned depths is tabulated.
LOG_MEAN_STEP = 0.5
LOG_MEAN_GRID = np.arange(-7.0, 8.0, LOG_MEAN_STEP)
# A dominant gene has this fraction of an arm's molecules, and this multiple of the average gene's fraction.
MIN_DOMINANT_FRACTION = 0.01
MIN_DOMINANT_FOLD = 10.0
MIN_REMAINING_FRACTION = 0.1  # of each arm's depth, once the dominant genes are excluded

# Sums of k = t x, and of the excess h = (1 - t)^x - 1 + t x, which is about t² for each pair of molecules in a cell.
# `n_detected` is the number of cells with x > 0.
SAMPLE_SUMS_DTYPE = np.dtype(
    (np.record, [("total", float), ("thinned", float), ("excess", float), ("n_detected", np.uint32)])
)
ARM_SUMS_DTYPE = np.dtype(
    (np.record, [(name, float) for name in ("pairs", "thinned_squared", "excess_squared", "cross_product")])
)


class CsrTile(NamedTuple):
    """The counts of a tile in CSR format."""

    indptr: Ints
    gene_indices: Ints  # among the summed genes
    counts: Ints


class ContrastSums:
    """The sums of one contrast, accumulated tile by tile.

    `size_factors` has an entry for every row of the count matrix. `is_in_size_factors` marks, among the summed genes,
    those whose counts are part of the size factors.
    """

    def __init__(self, contrast: Contrast, size_factors: Floats, is_in_size_factors: Bools) -> None:
        n_genes = len(is_in_size_factors)
        self.contrast = contrast
        self.sample_sums: Any = np.zeros((contrast.n_samples, n_genes), SAMPLE_SUMS_DTYPE)
        self.arm_sums: Any = np.zeros((2, n_genes), ARM_SUMS_DTYPE)
        self._is_in_size_factors = is_in_size_factors
        self._cell_size_factors = size_factors[contrast.cell_indices]
        self._dominant_counts = np.zeros(len(contrast.cell_indices))

    @cached_property
    def sample_size_factors(self) -> Floats:
        """The sum of the size factors in each sample."""
        return np.bincount(self.contrast.sample_codes, self._cell_size_factors).astype(np.float64)

    @cached_property
    def target_means(self) -> Floats:
        """The mean count to which each gene is thinned: the minimum over the two arms."""
        sum_by_arm = self.contrast.sum_by_arm
        return (sum_by_arm(self.sample_sums["total"]) / sum_by_arm(self.contrast.n_cells)[:, None]).min(axis=0)

    @cached_property
    def is_dominant(self) -> Bools:
        """The genes to exclude from the depths, through which their variation would appear in every other gene."""
        sum_by_arm = self.contrast.sum_by_arm
        fractions = sum_by_arm(self.sample_sums["total"]) / sum_by_arm(self.sample_size_factors)[:, None]
        min_fraction = max(MIN_DOMINANT_FRACTION, MIN_DOMINANT_FOLD / fractions.shape[1])
        is_dominant = self._is_in_size_factors & (fractions.max(axis=0) >= min_fraction)
        return np.asarray(is_dominant & ((fractions @ is_dominant).max() < 1 - MIN_REMAINING_FRACTION))

    def compute_detection_rates(self) -> Floats:
        """Return arms x genes of the fraction of cells with a count."""
        sum_by_arm = self.contrast.sum_by_arm
        return sum_by_arm(self.sample_sums["n_detected"]) / sum_by_arm(self.contrast.n_cells)[:, None]

    def compute_relative_depths(self, cells: slice | Ints = slice(None)) -> Floats:
        """Return the depths of `cells` without the dominant genes, divided by the mean of their sample."""
        depths = _subtract_dominant_counts(self._cell_size_factors[cells], self._dominant_counts[cells])
        return depths / self._mean_depths[self.contrast.sample_codes[cells]]

    @cached_property
    def _mean_depths(self) -> Floats:
        dominant_totals = self.sample_sums["total"][:, self.is_dominant].sum(axis=1)
        return _subtract_dominant_counts(self.sample_size_factors, dominant_totals) / self.contrast.n_cells

    def compute_depth_spreads(self, gene_indices: Ints) -> Floats:
        """Return samples x genes of 1 + CV² of the cells' depths after thinning."""
        log_means = np.log(np.clip(self.target_means[gene_indices], *np.exp(LOG_MEAN_GRID[[0, -1]])))
        interpolation_weights = np.maximum(1 - np.abs(log_means - LOG_MEAN_GRID[:, None]) / LOG_MEAN_STEP, 0)
        return self._depth_spread_table @ interpolation_weights

    @cached_property
    def _depth_spread_table(self) -> Floats:
        """The depth spreads as samples x `LOG_MEAN_GRID`."""
        sample_codes = self.contrast.sample_codes
        depths = self.compute_relative_depths()
        ratios = []
        for target_mean in np.exp(LOG_MEAN_GRID):
            thinned = depths / (1 + target_mean * depths / MAX_THINNED_MEAN)
            ratios.append(np.bincount(sample_codes, thinned**2) / np.bincount(sample_codes, thinned) ** 2)
        return np.transpose(ratios * self.contrast.n_cells)

    def add_totals(self, tile: Tile, csr: CsrTile) -> None:
        """Add a tile in the first pass."""
        cells, rows = self._locate_cells(tile)
        _add_totals(csr, rows, self.contrast.sample_codes[cells], self.sample_sums)

    def add_dominant_counts(self, tile: Tile, csr: CsrTile) -> None:
        """Add a tile's counts of the dominant genes. A cell needs all of them before `add_thinned_counts` reads it."""
        cells, rows = self._locate_cells(tile)
        _add_masked_row_sums(csr, rows, cells, self.is_dominant, self._dominant_counts)

    def add_thinned_counts(self, tile: Tile, csr: CsrTile) -> None:
        """Add a tile in the second pass."""
        cells, rows = self._locate_cells(tile)
        _add_thinned_counts(
            csr,
            rows,
            self.contrast.sample_codes[cells],
            self.compute_relative_depths(cells),
            self.contrast.arm_codes,
            self.contrast.n_cells,
            self.target_means,
            self.sample_sums,
            self.arm_sums,
        )

    def _locate_cells(self, tile: Tile) -> tuple[Ints, Ints]:
        """Return the indices of the shared cells in the contrast and in `tile`, sorted by sample for cache locality."""
        start, stop = np.searchsorted(self.contrast.cell_indices, [tile.cells.start, tile.cells.stop])
        cells = start + np.argsort(self.contrast.sample_codes[start:stop], kind="stable")
        return cells, self.contrast.cell_indices[cells] - tile.cells.start


def _subtract_dominant_counts(depths: Floats, dominant_counts: Floats) -> Floats:
    return np.where(dominant_counts > 0, np.maximum(depths - dominant_counts, 1), depths)


def accumulate_sums(all_sums: Sequence[ContrastSums], counts: Counts, gene_indices: Ints, pool: Pool) -> None:
    """Fill `all_sums` from the counts of ascending `gene_indices`. All contrasts share each pass."""

    def read_tile(tile: Tile) -> tuple[Tile, CsrTile]:
        indptr, indices, values = get_kernel_arrays(counts.read(tile).tocsr())
        if len(tile.genes) < len(gene_indices):
            indices = np.searchsorted(gene_indices, tile.genes).astype(np.int32)[indices]
        return tile, CsrTile(indptr, indices, values)

    def run_pass(loaded_tiles: Iterable[tuple[Tile, CsrTile]], *steps: Callable[..., None]) -> None:
        for tile, csr in loaded_tiles:
            for step in steps:
                pool.map(partial(step, tile=tile, csr=csr), all_sums)

    tiles = counts.make_tiles(gene_indices)
    cached_tiles = [read_tile(tiles[0])] if len(tiles) == 1 else None
    run_pass(cached_tiles or pool.stream(read_tile, tiles, "summing"), ContrastSums.add_totals)
    if cached_tiles or counts.store.is_row_major:  # each tile has all genes of its cells
        run_pass(
            cached_tiles or pool.stream(read_tile, tiles, "summarizing"),
            ContrastSums.add_dominant_counts,
            ContrastSums.add_thinned_counts,
        )
    else:
        dominant_genes = gene_indices[np.any([sums.is_dominant for sums in all_sums], axis=0)]
        run_pass(pool.stream(read_tile, counts.make_tiles(dominant_genes)), ContrastSums.add_dominant_counts)
        run_pass(pool.stream(read_tile, tiles, "summarizing"), ContrastSums.add_thinned_counts)


@kernel
def _add_totals(csr: CsrTile, rows: Ints, sample_codes: Ints, sample_sums: Any) -> None:
    for i in range(len(rows)):
        sample_row = sample_sums[sample_codes[i]]
        for k in range(csr.indptr[rows[i]], csr.indptr[rows[i] + 1]):
            sample = sample_row[csr.gene_indices[k]]
            sample.total += csr.counts[k]
            sample.n_detected += csr.counts[k] > 0


@kernel
def _add_masked_row_sums(csr: CsrTile, rows: Ints, cells: Ints, gene_mask: Bools, cell_totals: Floats) -> None:
    for i in range(len(rows)):
        total = 0
        for k in range(csr.indptr[rows[i]], csr.indptr[rows[i] + 1]):
            total += csr.counts[k] * gene_mask[csr.gene_indices[k]]
        cell_totals[cells[i]] += total


@kernel
def _add_thinned_counts(
    csr: CsrTile,
    rows: Ints,
    sample_codes: Ints,
    depths: Floats,
    arm_codes: Ints,
    n_cells: Ints,
    target_means: Floats,
    sample_sums: Any,
    arm_sums: Any,
) -> None:
    for i in range(len(rows)):
        n = n_cells[sample_codes[i]]
        sample_row = sample_sums[sample_codes[i]]
        arm_row = arm_sums[arm_codes[sample_codes[i]]]
        for k in range(csr.indptr[rows[i]], csr.indptr[rows[i] + 1]):
            gene = csr.gene_indices[k]
            x = float(csr.counts[k])
            sample = sample_row[gene]
            arm = arm_row[gene]
            saturation = 1.0 + target_means[gene] * depths[i] / MAX_THINNED_MEAN
            t = min(sample.total, target_means[gene] * n) / (sample.total * saturation)
            thinned = t * x
            sample.thinned += thinned
            arm.thinned_squared += thinned * thinned
            if x > 1.0:
                excess = t * t if x == 2.0 else exp(x * log1p(-t)) - 1.0 + thinned
                sample.excess += excess
                arm.pairs += thinned * (thinned - t)
                arm.excess_squared += excess * excess
                arm.cross_product += excess * thinned
