"""The interface that single-gene and multi-gene fits share: their counts, their scale and their posteriors."""

from abc import ABC, abstractmethod
from functools import cached_property, partial
from typing import Any

import numpy as np
from anndata import AnnData
from numpy.typing import NDArray

from ..._core.threads import Pool
from ..._core.types import Bools, Floats, Ints
from ..._counts.layers import TileWriter
from ..._counts.source_names import parse_layer_name
from ..._counts.store import Block
from ..._counts.tiles import Counts, Tile
from ..._observation.quantities import Query
from ..inputs.columns import read_numeric_column
from ..inputs.size_factors import get_layer_totals_column
from ..storage.keys import ResultKey
from ..storage.records import StoredResult
from ..storage.size_factor_column import check_size_factor_edit
from .counts import find_result_counts

# Between the parts of a binomial split, gene totals differ only by chance, and Pearson's statistic is about 1 per gene.
MAX_PEARSON_PER_GENE = 3.0
MISSING_CELLS_WARNING = "{:,} cells were excluded from the fit in adata.uns[{!r}], so their posteriors are NaN"


class StoredFit(StoredResult, ABC):
    """A fit, as a prior for the AnnData's current cells and genes.

    `layer` locates the counts if they were moved. It may instead name another part of a binomial split of the same
    molecules, which has its own size factors.
    """

    def __init__(self, adata: AnnData, tool: str, result_key: ResultKey, layer: str | None, n_jobs: int | None) -> None:
        super().__init__(adata, tool, result_key)
        self.layer = layer
        self.pool = Pool.from_n_jobs(n_jobs)

    @property
    @abstractmethod
    def fitted_size_factors(self) -> Floats:
        """The size factors that were used for fitting."""

    @property
    @abstractmethod
    def target_sum(self) -> float:
        """The default scale of expression."""

    @property
    @abstractmethod
    def has_prior(self) -> Bools:
        """Whether the fit is a prior for each cell. It is not for excluded cells, which may be of another type."""

    @property
    def prior_identity(self) -> Any:
        """The values that distinguish this prior from any other."""
        return self.id

    def list_warnings(self, genes: Ints) -> list[str]:
        """Return the warnings to log when posteriors of `genes` are computed."""
        n_missing = np.count_nonzero(~self.has_prior)
        return [MISSING_CELLS_WARNING.format(n_missing, self.name)] if n_missing else []

    def make_tile_writer(self, query: Query, tile: Tile) -> TileWriter:
        """Return a picklable function that evaluates `query` for each entry of `tile`, whose genes are ascending."""
        writer = self._make_prior_writer(query, tile)
        return make_masked_writer(writer, ~self.has_prior[tile.cells], np.ones(len(tile.genes), bool))

    @abstractmethod
    def _make_prior_writer(self, query: Query, tile: Tile) -> TileWriter:
        """Return the writer of the cells that have a prior."""

    def check_genes(self, genes: Ints) -> None:
        """Raise InputError if any of `genes` has no prior."""
        return

    @property
    def size_factors(self) -> Floats:
        """The size factors of the counts that `load_counts` returns."""
        layer_size_factors = self._layer_size_factors
        return self.fitted_size_factors if layer_size_factors is None else layer_size_factors

    def load_counts(self) -> Counts:
        """Return the counts. Raise InputError unless they were fitted, or are another part of the same split."""
        check_size_factor_edit(self.adata, self.fitted_size_factors, self.result_key.key)
        layer_size_factors = self._layer_size_factors
        if layer_size_factors is None:
            return self.fitted_counts
        is_same_split = partial(_is_binomial_split, self.fitted_counts, self.fitted_size_factors, layer_size_factors)
        return find_result_counts(self, self.pool, self.layer, is_same_split)

    @cached_property
    def fitted_counts(self) -> Counts:
        """The counts that were used for fitting."""
        return find_result_counts(self, self.pool, self.layer if self._layer_size_factors is None else None)

    @cached_property
    def _layer_size_factors(self) -> Floats | None:
        """The size factors that are stored for `layer`, unless it is the fitted layer."""
        if self.layer is None or self.layer == parse_layer_name(str(self.params["counts"])):
            return None
        return read_numeric_column(self.adata, "obs", get_layer_totals_column(self.layer))


def make_masked_writer(writer: TileWriter, cell_mask: Bools, gene_mask: Bools) -> TileWriter:
    """Return a writer that gives NaN to the entries of a tile that are in both masks."""
    if not (cell_mask.any() and gene_mask.any()):
        return writer
    return partial(_write_masked, writer, np.ix_(cell_mask, gene_mask))


def _write_masked(writer: TileWriter, entries: Any, block: Block, pool: Pool, out: NDArray[np.float32]) -> None:
    writer(block, pool, out)
    out[entries] = np.nan


def _is_binomial_split(
    fitted_counts: Counts, fitted_size_factors: Floats, size_factors: Floats, counts: Counts
) -> bool:
    """Whether the gene totals are split between `counts` and `fitted_counts` in proportion to their size factors."""
    fraction = size_factors.sum() / (size_factors.sum() + fitted_size_factors.sum())
    totals = counts.gene_totals + fitted_counts.gene_totals
    squared_residuals = (counts.gene_totals - fraction * totals) ** 2
    variances = fraction * (1 - fraction) * totals
    is_detected = totals > 0
    pearson_statistic = np.sum(squared_residuals[is_detected] / variances[is_detected])
    return bool(pearson_statistic <= MAX_PEARSON_PER_GENE * (np.count_nonzero(totals) + 3))
