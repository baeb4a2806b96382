"""Summarize the counts of each gene by group, and apply a fitting function to the summaries in parallel tasks."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from ..._core.hints import Hint
from ..._core.limits import MAX_TERMS
from ..._core.threads import Pool, partition_by_cost
from ..._core.types import Floats, Ints
from ..._core.validation import check_limit
from ..._counts.store import Block
from ..._counts.tiles import Tile
from ..._measurement.bias import CellTerms
from ..._measurement.fit_input import FitInput
from ..._measurement.offsets import Offsets
from ..._measurement.summary.bins import DepthBins
from ..._measurement.summary.columns import SortedCells, summarise_block
from ..._measurement.summary.summary import (
    FINAL_TOLERANCE,
    PARTIAL_TOLERANCE,
    RaggedTable,
    Sketch,
    Summary,
    merge_sketches,
)
from .gene_tile import GeneTile
from .parametric.fit import Strata
from .parametric.starts import GAMMA, POINT_GAMMA
from .regression import BiasEstimates, BiasRegression

FAN_IN = 8  # sketches per merge
# Costs are relative to that of one nonzero count.
TASK_COST = 600_000
UNIT_COST = 10
MOLECULE_COST = 0.1
ROW_COST = 3
COST_DOUBLING_ROWS = 200  # in a unit with this many summary rows, each costs twice `ROW_COST`
MIN_TASKS = 8  # a small input gets smaller tasks, so that all threads are used
FINAL_TASK_SPLIT = 3  # the last task is split into this many, so that the threads finish together
UNITS_PER_DASK_TASK = 500
SUMMARY_DESCRIPTION = "summarising"  # of the progress bar


@dataclass(frozen=True)
class SummarizedGenes:
    """The input of one fitting task. Each gene has one unit per group, whose size factors include the bias."""

    gene_indices: Ints  # in the AnnData's `var`
    summary: Summary
    extremes: RaggedTable
    bias: BiasEstimates | None


def map_summaries[Result](
    data: FitInput,
    function: Callable[[SummarizedGenes], Result],
    description: str,
    offsets: Offsets | None = None,
    *,
    theta: float = 0.0,
    with_point_gamma: bool = False,
) -> list[Result]:
    """Apply the picklable `function` to consecutive chunks of `data.genes`, and return its results in order.

    `description` labels the progress bar. `theta` and `with_point_gamma` configure the bias regression, if any.
    """
    strata, stratum_of_cell = _find_strata(data)
    n_strata = len(strata.group)
    covariate_scales = data.coding.covariate_scales
    regression = None
    if not data.design.is_empty:
        n_families = (POINT_GAMMA if with_point_gamma else GAMMA) + 1
        regression = BiasRegression(strata, covariate_scales, theta, n_families)
        check_limit(
            regression.n_parameters,
            MAX_TERMS,
            "regression parameters (batches, covariates and three times the groups)",
            Hint.FIT_GROUPS_SEPARATELY,
        )
    counts = data.counts
    gene_costs = counts.gene_nonzeros + MOLECULE_COST * counts.gene_totals + UNIT_COST * n_strata
    fitter = _GeneFitter(function, regression, gene_costs)
    traversal = _MatrixTraversal(data, stratum_of_cell, n_strata, offsets)
    needs_all_cells = len(covariate_scales) or (offsets is not None and offsets.factors.size)
    if needs_all_cells or not counts.store.is_row_major or len(counts.make_tiles(data.gene_indices)) == 1:
        return traversal.fit_by_gene(fitter, data.gene_indices, description)
    return traversal.fit_by_cell(fitter, description)


def summarize_genes(data: FitInput) -> Summary:
    """Return one summary of all of `data.genes`, for fits that are not separable by gene."""
    return Summary.concatenate(map_summaries(data, operator.attrgetter("summary"), SUMMARY_DESCRIPTION))


def _find_strata(data: FitInput) -> tuple[Strata, Ints]:
    """Return the pairs of group and batch that occur, and each cell's index into them, or -1 if it is not fitted."""
    n_groups = len(data.groups.labels)
    n_batches = len(data.design.batch.labels)
    cell_codes = data.groups.codes * n_batches + data.design.batch.codes
    stratum_codes = np.arange(n_groups) if data.design.is_empty else np.unique(cell_codes[data.cell_mask])
    strata = Strata(stratum_codes // n_batches, stratum_codes % n_batches, n_groups, n_batches)
    return strata, np.where(data.cell_mask, np.searchsorted(stratum_codes, cell_codes), -1)


@dataclass(frozen=True)
class _GeneFitter[Result]:
    """Splits genes into tasks, corrects their bias and calls `function`. dask copies it, so it holds no matrix."""

    function: Callable[[SummarizedGenes], Result]
    regression: BiasRegression | None
    gene_costs: Floats  # for each gene of the AnnData

    @property
    def tolerance(self) -> float:
        """The tolerance of the summaries by stratum. After a regression they are pooled, so their errors add up."""
        return FINAL_TOLERANCE if self.regression is None else PARTIAL_TOLERANCE

    def fit_sketch(
        self, gene_indices: Ints, sketch: Sketch, pool: Pool, description: str | None = None
    ) -> list[Result]:
        """Fit the genes of a `sketch` by stratum."""
        row_counts = np.diff(sketch.summary.indptr).reshape(len(gene_indices), -1)
        tasks = self._partition_tasks(ROW_COST * (row_counts * (1 + row_counts / COST_DOUBLING_ROWS)).sum(axis=1))
        return pool.map(
            lambda genes: self._fit_genes(gene_indices[genes], sketch.select_genes(genes)), tasks, description
        )

    def fit_block(
        self,
        gene_indices: Ints,
        cells: SortedCells,
        terms: CellTerms,
        offsets: Offsets | None,
        description: str | None,
        block: Block,
        pool: Pool,
    ) -> list[Result]:
        """Fit the genes of a `block` of counts that contains all cells."""
        tile = GeneTile(cells, cells.extract_columns(block), terms, offsets)

        def run_task(genes: slice) -> Result:
            if self.regression is None or not len(self.regression.covariate_scales):
                return self._fit_genes(gene_indices[genes], tile.build_sketch(genes, self.tolerance))
            sketch, bias = tile.correct_covariates(genes, self.regression)
            return self.function(SummarizedGenes(gene_indices[genes], sketch.summary, sketch.extremes, bias))

        return pool.map(run_task, self._partition_tasks(self.gene_costs[gene_indices]), description)

    def _partition_tasks(self, costs: Floats) -> list[slice]:
        costs = costs + (0 if self.regression is None else self.regression.n_parameters**2)
        task_cost = np.clip(costs.sum() / MIN_TASKS, TASK_COST / MIN_TASKS**2, TASK_COST)
        is_in_final_task = np.cumsum(costs) > costs.sum() - task_cost
        return partition_by_cost(costs * np.where(is_in_final_task, FINAL_TASK_SPLIT, 1), task_cost)

    def _fit_genes(self, gene_indices: Ints, sketch: Sketch) -> Result:
        bias = None
        if self.regression is not None:
            sketch, bias = self.regression.correct_batches(sketch)
        return self.function(SummarizedGenes(gene_indices, sketch.summary, sketch.extremes, bias))


@dataclass(frozen=True)
class _MatrixTraversal:
    """Reads the count matrix in tiles of genes or in tiles of cells, and passes the result to a `_GeneFitter`."""

    data: FitInput
    stratum_of_cell: Ints  # -1 for a cell that is not fitted
    n_strata: int
    offsets: Offsets | None

    def fit_by_gene[Result](self, fitter: _GeneFitter[Result], genes: Ints, description: str) -> list[Result]:
        """Read `genes` in tiles that contain all cells, and fit each tile."""
        data = self.data
        tiles = data.counts.make_gene_tiles(genes)
        cells = self._sort_cells(tiles[0].cells)
        covariates = data.coding.compute_centred_covariates(data.design)
        terms = CellTerms(data.size_factors, data.cell_mask, data.groups.codes, data.design.batch.codes, covariates)
        terms = terms.take(cells.order)
        # With several tiles, the progress bar counts the tiles instead of the tasks within one.
        task_description = description if len(tiles) == 1 else None

        def make_task(tile: Tile) -> Callable[[Block, Pool], list[Result]]:
            offsets = None if self.offsets is None else self.offsets.take(cells.order, tile.genes)
            return partial(fitter.fit_block, tile.genes, cells, terms, offsets, task_description)

        return list(chain.from_iterable(data.counts.map(make_task, tiles, data.pool, description)))

    def fit_by_cell[Result](self, fitter: _GeneFitter[Result], description: str) -> list[Result]:
        """Sketch each tile of cells, merge the sketches, and fit the merged sketch."""
        genes = self.data.gene_indices
        store = self.data.counts.store
        sketch = self._replace_offset_genes(self._build_merged_sketch(fitter.tolerance), fitter.gene_costs)
        if isinstance(sketch, Sketch):
            return fitter.fit_sketch(genes, sketch, self.data.pool, description)
        tasks = [
            store.call(fitter.fit_sketch, genes[chunk], store.call(Sketch.select_genes, sketch, chunk), Pool())
            for chunk in partition_by_cost(np.full(len(genes), self.n_strata), UNITS_PER_DASK_TASK)
        ]
        return list(chain.from_iterable(store.compute(tasks, description)))

    def _sort_cells(self, cells: slice) -> SortedCells:
        return SortedCells.from_strata(
            self.stratum_of_cell[cells], self.n_strata, self.data.size_factors[cells], cells.start
        )

    def _build_merged_sketch(self, tolerance: float) -> Any:
        """Return the merged sketch of all tiles of cells, or a dask task that computes it."""
        counts = self.data.counts
        genes = self.data.gene_indices
        pool = self.data.pool
        store = counts.store
        tiles = counts.make_tiles(genes)

        def make_task(tile: Tile) -> Callable[[Block, Pool], Sketch]:
            return partial(summarise_block, self._sort_cells(tile.cells), PARTIAL_TOLERANCE)

        if not store.is_remote:
            margins = counts.gene_nonzeros[genes], counts.gene_totals[genes]
            bins = DepthBins.from_margins(self.stratum_of_cell, self.n_strata, self.data.size_factors, *margins)
            if bins is not None:
                return _merge_tree(
                    self._iter_binned_sketches(bins, tiles), partial(merge_sketches, pool=pool), tolerance
                )
        if store.is_dask:
            tasks = (counts.submit_task(make_task, tile) for tile in tiles)
            return _merge_tree(tasks, lambda *arguments: store.call(merge_sketches, *arguments, Pool()), tolerance)
        sketches = counts.map(make_task, tiles, pool, SUMMARY_DESCRIPTION)
        return _merge_tree(sketches, partial(merge_sketches, pool=pool), tolerance)

    def _iter_binned_sketches(self, bins: DepthBins, tiles: list[Tile]) -> Iterator[Sketch]:
        """Yield a sketch of each tile's counts that `bins` does not accumulate, and then the sketch of `bins`."""
        pool = self.data.pool
        for block, tile in zip(pool.stream(self.data.counts.read, tiles, SUMMARY_DESCRIPTION), tiles, strict=True):
            cells = self._sort_cells(tile.cells)
            yield summarise_block(cells, PARTIAL_TOLERANCE, bins.add_block(tile.cells, block), pool, with_zeros=False)
        yield bins.build_sketch(PARTIAL_TOLERANCE, pool)

    def _replace_offset_genes(self, sketch: Any, gene_costs: Floats) -> Any:
        """Sketch the genes that have offsets again, by gene, and substitute them in `sketch` or in its dask task."""
        genes = self.data.gene_indices
        if self.offsets is None or not len(indices := np.flatnonzero(self.offsets.has_offset[genes])):
            return sketch
        sketcher = _GeneFitter(operator.attrgetter("summary", "extremes"), None, gene_costs)
        replacements = [Sketch(*fields) for fields in self.fit_by_gene(sketcher, genes[indices], SUMMARY_DESCRIPTION)]
        call = operator.call if isinstance(sketch, Sketch) else self.data.counts.store.call
        return call(Sketch.replace_genes, sketch, indices, Sketch.concatenate(replacements))


def _merge_tree(sketches: Iterable[Any], merge_function: Callable[[list[Any], float], Any], tolerance: float) -> Any:
    """Merge a stream of `sketches` in a tree of fixed shape, so that few are in memory at once."""
    levels: list[list[Any]] = [[]]
    for sketch in sketches:
        for level in levels:
            if len(level) < FAN_IN:
                level.append(sketch)
                break
            # A full level is merged and carried to the next one.
            level[:], sketch = [sketch], merge_function(level[:], PARTIAL_TOLERANCE)
        else:
            levels.append([sketch])
    remaining = list(chain.from_iterable(levels))
    return remaining[0] if len(remaining) == 1 else merge_function(remaining, tolerance)
