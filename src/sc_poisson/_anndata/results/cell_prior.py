"""The default prior of posteriors, which is specific to each cell: its inputs and its slots.

It is derived from a single-gene fit, whose counts, size factors, θ, bias terms and groups it uses. Its factors are
those of a stored multi-gene fit of the same input, or else are fitted on first use.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from anndata import AnnData

from ..._core.arrays import to_string_list
from ..._core.log import logger
from ..._core.types import Bools, Floats, Ints
from ..._counts.layers import TileWriter
from ..._counts.tiles import Tile
from ..._expression.multi_gene.groups import compute_group_sums, estimate_group_effects
from ..._expression.multi_gene.model import CellParameters, FactorModelFit, GeneParameters
from ..._inference.multi_gene.cell_prior import build_cell_prior_fit, fit_cell_prior
from ..._inference.thresholds import STRONG_RATIO
from ..._measurement.bias import Design, Factor
from ..._measurement.fit_input import FitInput
from ..._observation.multi_gene import MultiGenePrior
from ..._observation.quantities import Query
from ..inputs.genes import get_expression_mask
from ..storage.keys import ResultKey
from ..storage.records import StoredResult
from ..storage.writer import make_record, write_record
from .multi_gene import MultiGeneFit
from .single_gene import SingleGeneFit

CELL_PRIOR = "cell_prior"
SCALAR_COLUMN_COUNT = 5  # of the `varm` array, before the loadings and the bias
DROPPED_GENES_WARNING = (
    "most genes were dropped after scp.tl.compare_models, so each cell's prior is estimated from the %d that are left. "
    "Run scp.tl.posterior_mean before dropping genes."
)


@dataclass(frozen=True)
class _PriorParameters:
    """The parameters that the default prior adds to the stored fits."""

    fit: FactorModelFit | None  # None at rank 0, or if a stored multi-gene fit provides the factors
    group_effects: Floats | None  # genes x groups


class CellPrior(SingleGeneFit):
    """A single-gene fit whose posteriors also use each cell's other genes.

    `find_multi_gene_fit` returns the stored fit whose factors to reuse, if any. It is called on first use, because it
    reads the counts.
    """

    def __init__(
        self,
        adata: AnnData,
        result_key: ResultKey,
        layer: str | None,
        n_jobs: int | None,
        find_multi_gene_fit: Callable[[CellPrior], MultiGeneFit | None],
    ) -> None:
        super().__init__(adata, result_key, None, layer, n_jobs)
        self._find_multi_gene_fit = find_multi_gene_fit

    @property
    def origin(self) -> dict[str, Any]:
        """The stored multi-gene fit that provides the factors, or else the single-gene fit."""
        return super().origin if self._stored_multi_gene_fit is None else self._stored_multi_gene_fit.origin

    @property
    def prior_identity(self) -> Any:
        return [self.id, None if self.fit is None else self.fit.cells.embedding]

    @cached_property
    def has_prior(self) -> Bools:
        return self.cell_mask | self._is_empty_cell

    @property
    def _has_separate_priors(self) -> bool:
        return False

    @cached_property
    def _differs_in_unlabeled_cells(self) -> Bools:
        return np.zeros(self.adata.n_vars, bool)  # this prior is fitted to them too

    @cached_property
    def _groups(self) -> Factor:
        """The groups, followed by one of the unlabeled cells in `cell_mask`, if there are any."""
        labels = [*self.groups, ""] if self._is_unlabeled.any() else self.groups
        return _make_factor(np.where(self._is_unlabeled, len(self.groups), self.cells.group), labels)

    def _make_prior_writer(self, query: Query, tile: Tile) -> TileWriter:
        """Evaluate `query` under the prior, which at rank 0 is each gene's verdict."""
        if self._prior is None:
            return super()._make_prior_writer(query, tile)
        return partial(self._prior.select_tile(tile).write_quantity, query)

    def write(self, adata: AnnData) -> list[str]:
        """Store the newly fitted parameters in `adata`, which is this fit's AnnData or a copy, and list the slots."""
        if self._stored_parameters is not None or (self._stored_multi_gene_fit is not None and not self.is_grouped):
            return []
        name = self.result_key.get_slot_name(CELL_PRIOR)
        parameters = self._parameters
        obsm = {}
        varm = {} if parameters.group_effects is None else {f"{name}_groups": parameters.group_effects}
        if parameters.fit is not None:
            obsm[name] = _pack_cells(parameters.fit.cells)
            varm[name] = _pack_genes(parameters.fit.genes)
        rank = 0 if self.fit is None else self.fit.cells.embedding.shape[1]
        record = make_record({"n_comps": rank}, origin=super().origin, factors=self.origin)
        return write_record(adata, name, record, self.fitted_counts, obsm=obsm, varm=varm)

    @cached_property
    def fit(self) -> FactorModelFit | None:
        """The multi-gene fit of all genes. It is None at rank 0, unless the single-gene fit is grouped."""
        return self._parameters.fit or self._reused_fit

    @cached_property
    def _prior(self) -> MultiGenePrior | None:
        """The multi-gene prior, or None if the single-gene prior applies."""
        if self.fit is None:
            return None
        is_selected = np.isin(np.arange(self.adata.n_vars), self.fitted_genes)
        genes = self.fit.genes
        genes = replace(
            genes,
            fitted=genes.fitted & is_selected,
            regressed=genes.regressed & is_selected,
            mean=np.where(is_selected, genes.mean, np.nan),
        )
        cells = replace(self.fit.cells, size_factors=self.size_factors)
        fit = replace(self.fit, cells=cells, genes=genes)
        return MultiGenePrior(fit, self.theta, self._parameters.group_effects, self._groups.codes)

    @cached_property
    def _stored_multi_gene_fit(self) -> MultiGeneFit | None:
        return self._find_multi_gene_fit(self)

    @cached_property
    def _reused_fit(self) -> FactorModelFit | None:
        """The stored multi-gene fit, with loadings for this fit's genes, and with this fit's size factors."""
        if self._stored_multi_gene_fit is None:
            return None
        fit = self._stored_multi_gene_fit.extend_to_genes(self.fitted_genes)
        return replace(fit, cells=replace(fit.cells, size_factors=self.fitted_size_factors))

    @cached_property
    def _parameters(self) -> _PriorParameters:
        return self._stored_parameters or self._fit_parameters()

    @cached_property
    def _stored_parameters(self) -> _PriorParameters | None:
        """The parameters that an earlier call stored, if they are complete and derive from the current fits."""
        with suppress(ValueError, KeyError):
            stored = StoredResult(self.adata, CELL_PRIOR, self.result_key)
            stored.check_fingerprints()
            source_ids = [int(stored.record[field]["id"]) for field in ("origin", "factors")]
            if source_ids == [self.id, self.origin["id"]]:
                return self._read_parameters(stored)
        return None

    def _read_parameters(self, stored: StoredResult) -> _PriorParameters:
        effects = np.asarray(stored.read_array("varm", f"{stored.name}_groups")) if self.is_grouped else None
        if not stored.has_slot("varm", stored.name):
            return _PriorParameters(None, effects)
        rank = int(stored.params["n_comps"])
        cells = _unpack_cells(np.asarray(stored.read_array("obsm", stored.name)), rank)
        genes = _unpack_genes(np.asarray(stored.read_array("varm", stored.name)), rank)
        return _PriorParameters(build_cell_prior_fit(cells, genes), effects)

    def _fit_parameters(self) -> _PriorParameters:
        data = self._build_fit_input()
        new_fit = None
        if self._reused_fit is None and data.cell_mask.any() and len(self.fitted_genes):
            if 2 * self.adata.n_vars < int(self.record.get("n_var", 0)):
                logger.warning(DROPPED_GENES_WARNING, len(data.gene_indices))
            new_fit = fit_cell_prior(data, needs_genes=self.is_grouped)
        fit = new_fit or self._reused_fit
        if not self.is_grouped or fit is None:
            return _PriorParameters(new_fit, None)
        group_codes = np.where(data.cell_mask, data.groups.codes, -1)
        n_groups = len(data.groups.labels)
        effects = np.ones((self.adata.n_vars, n_groups))
        if len(self.fitted_genes):
            sums = compute_group_sums(fit, data.counts, group_codes, n_groups, self.fitted_genes, self.pool)
            effects[self.fitted_genes] = estimate_group_effects(sums, STRONG_RATIO)
        return _PriorParameters(new_fit, effects)

    def _build_fit_input(self) -> FitInput:
        """Rebuild the input of the single-gene fit, for the AnnData's current cells and genes."""
        cells = self.cells
        batches = _make_factor(cells.batch, to_string_list(self.record["batches"]))
        design = Design(batches, cells.covariates, to_string_list(self.params["covariates"]))
        # Genes that `mask_var` excluded are still informative about the cell.
        is_gene = get_expression_mask(self.adata)
        genes = np.union1d(self.fitted_genes, np.flatnonzero(is_gene))
        source = str(self.params["size_factors"])
        return FitInput(
            self.fitted_counts,
            self.fitted_size_factors,
            source,
            self.cell_mask,
            genes,
            is_gene,
            self._groups,
            design,
            self.pool,
        )


def _make_factor(codes: Ints, labels: list[str]) -> Factor:
    return Factor(codes, labels, [[label] for label in labels])


def _pack_cells(cells: CellParameters) -> Floats:
    # The size factors keep the array from being empty at rank 0.
    return np.column_stack([cells.size_factors, cells.embedding, cells.design])


def _unpack_cells(array: Floats, rank: int) -> CellParameters:
    size_factors, embedding, design = np.hsplit(array, [1, 1 + rank])
    return CellParameters(embedding=embedding, design=design, size_factors=size_factors[:, 0])


def _pack_genes(genes: GeneParameters) -> Floats:
    scalars = [genes.regressed, genes.mean, genes.dispersion, genes.intercept, genes.bias_centre]
    return np.column_stack([*scalars, genes.loadings, genes.bias])


def _unpack_genes(array: Floats, rank: int) -> GeneParameters:
    scalars, loadings, bias = np.hsplit(array, [SCALAR_COLUMN_COUNT, SCALAR_COLUMN_COUNT + rank])
    # The copies are C-contiguous, like the arrays of a new fit.
    regressed, mean, dispersion, intercept, bias_center = scalars.T.copy()
    return GeneParameters(
        fitted=np.zeros(len(array), bool),
        regressed=regressed.astype(bool),
        mean=mean,
        dispersion=dispersion,
        pi=np.zeros(len(array)),
        intercept=intercept,
        loadings=loadings.copy(),
        bias=bias.copy(),
        bias_centre=bias_center,
        tables={},
    )
