"""The slots of `compare_models`.

The table is in `varm` and the cells' terms are in `obsm`, so that a subset of the AnnData contains its part of the
fit. The distributions are ragged, and a ragged `varm` array cannot be exported, so they are in the record, indexed by
the table's rows at the time of the fit. The columns of `var` are a copy for users, and are never read.
"""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from ..._core.arrays import expand_rows, format_names, to_string_array, to_string_list
from ..._core.errors import InputError, Parameter
from ..._core.types import Bools, Floats, Ints
from ..._counts.layers import TileWriter
from ..._counts.tiles import Tile
from ..._expression.single_gene.priors import Priors
from ..._expression.single_gene.registry import FAMILIES, VERDICTS
from ..._inference.single_gene.comparison import DECISIVE_COLUMNS, Comparison
from ..._inference.single_gene.pattern import PATTERNS
from ..._inference.single_gene.shared_priors import find_group_clusters, merge_cluster_priors
from ..._measurement.bias import CellTerms
from ..._measurement.fit_input import FitInput
from ..._measurement.offsets import Offsets
from ..._measurement.summary.columns import SortedCells
from ..._observation.distribution import ExpressionModel
from ..._observation.quantities import Query
from ..._observation.single_gene.tiles import TileModel
from ..inputs.design import format_group_label
from ..storage.keys import ResultKey
from ..storage.tables import StoredTable, assign_gene_rows, pack_table
from ..storage.writer import make_record, write_record
from .base import StoredFit, make_masked_writer
from .unlabeled_cells import compute_unlabeled_flags

type TileModelFactory = Callable[[Tile], TileModel]

COMPARE_MODELS = "compare_models"
CELL_COLUMNS = ("size_factor", "fitted", "group", "batch")  # followed by the centered covariates
CATEGORIES = {"expression_pattern": PATTERNS, "expression_model": VERDICTS, "model_without_outliers": VERDICTS}
TABLE_ONLY_COLUMNS = ("n_cells", "detection_rate")  # Scanpy also writes `var["n_cells"]`
MASKED = -1  # the value of "fitted" for a cell that `mask_obs` excluded, since format version 3
SEPARATE_PRIORS_WARNING = (
    "each group has its own prior, so estimates differ between groups even where the counts do not. "
    "Omit `model` for priors that differ only where the counts show it."
)
UNLABELED_CELLS_WARNING = (
    "in {:,} genes, the cells without a label differ from the fitted groups, so their posteriors are NaN. "
    "Omit `model` to estimate them."
)
OLD_FORMAT_WARNING = (
    "{:,} cells were excluded from the fit, and get the priors of the other cells. Run scp.tl.compare_models again, or "
    "omit `model`."
)


def decode_column(name: str, values: Floats) -> Any:
    """Convert the stored float `values` of the table's column `name` to its public dtype."""
    if name in CATEGORIES:
        return pd.Categorical.from_codes(np.nan_to_num(values, nan=-1).astype(int), CATEGORIES[name])
    if name == "multimodal":
        return pd.arrays.BooleanArray(values == 1, np.isnan(values)) if np.isnan(values).any() else values == 1
    return values.astype(int) if name == "n_cells" else values.copy()


def write_single_gene_fit(
    adata: AnnData,
    data: FitInput,
    offsets: Offsets,
    comparison: Comparison,
    result_key: ResultKey,
    params: Mapping[str, Any],
    is_selected: Bools,
) -> list[str]:
    """Replace the fit under `result_key`, and list the slots. `is_selected` is the resolved `mask_obs`."""
    name = result_key.get_slot_name(COMPARE_MODELS)
    groups = data.groups
    design = data.design
    n_vars = adata.n_vars
    table, schema = pack_table(comparison.table, groups, data.gene_indices, n_vars, comparison.fit_indices)
    gene_rows = assign_gene_rows(data.gene_indices, n_vars, len(groups.labels))
    cell_columns = [
        data.size_factors,
        np.where(is_selected, data.cell_mask, MASKED),
        groups.codes,
        design.batch.codes,
        data.coding.compute_centred_covariates(design),
    ]
    obsm = {name: np.column_stack(cell_columns)}
    varm = {name: table}
    if comparison.bias is not None:
        coefficients = comparison.bias.coefficients.reshape(len(data.gene_indices), -1)
        varm[result_key.get_slot_name("measurement_bias")] = expand_rows(
            comparison.bias.centered_beta, data.gene_indices, n_vars
        )
        varm[result_key.get_slot_name("bias_coefficients")] = expand_rows(coefficients, data.gene_indices, n_vars)
    if offsets.factors.size:
        obsm[result_key.get_slot_name("given")] = offsets.factors
        varm[result_key.get_slot_name("given")] = offsets.loadings
    if offsets.dominant_fractions.nnz:
        fractions = offsets.dominant_fractions
        if "rows" in schema:
            schema["own_share"] = np.pad(fractions[data.gene_indices].toarray(), ((0, 1), (0, 0)))
            fractions = fractions.max(axis=1).reshape((-1, 1))
        varm[result_key.get_slot_name("own_share")] = fractions.toarray()
    has_input = is_selected & (data.size_factors > 0) & (design.batch.codes >= 0)
    is_unlabeled = has_input & ~data.cell_mask
    if is_unlabeled.any():
        varm[f"{name}_unlabeled"] = compute_unlabeled_flags(data, comparison, is_unlabeled)
    obs = {}
    if "expression_pattern" in comparison.table:
        cell_indices = comparison.decisive_cells[:, DECISIVE_COLUMNS.index("cell")].astype(np.int64)
        obs[result_key.get_slot_name("n_decided_genes")] = np.bincount(cell_indices, minlength=adata.n_obs)
    var = {}
    if not result_key.groupby:
        var = {
            result_key.get_slot_name(column): decode_column(column, values)
            for column, values in zip(comparison.table, table.T, strict=True)
            if column not in TABLE_ONLY_COLUMNS
        }
    record = make_record(
        {**params, **data.provenance},
        **schema,
        batches=to_string_array(design.batch.labels),
        group_sizes=np.bincount(groups.codes[data.cell_mask], minlength=len(groups.labels)),
        n_selected_cells=int(has_input.sum()),
        median_size_factor=data.median_size_factor,
        decisive_cells=comparison.decisive_cells,
        priors={
            model: _pack_priors(priors, data.gene_indices, gene_rows) for model, priors in comparison.priors.items()
        },
    )
    return write_record(adata, name, record, data.counts, obs=obs, var=var, varm=varm, obsm=obsm)


def _pack_priors(priors: Priors, genes: Ints, gene_rows: Ints) -> dict[str, Any]:
    """Return a mixture for every row and group, with no components if it was not fitted or has no counts."""
    sizes = np.zeros((gene_rows.max() + 1, len(priors) // len(genes)), np.int32)
    sizes[gene_rows[genes]] = priors.sizes.reshape(len(genes), -1)
    return {"sizes": sizes.ravel(), "components": priors.components}


class SingleGeneFit(StoredFit, StoredTable):
    """A fit of `compare_models`. `model` is the prior of its posteriors; None is each gene's verdict."""

    def __init__(
        self,
        adata: AnnData,
        result_key: ResultKey,
        model: str | None = None,
        layer: str | None = None,
        n_jobs: int | None = None,
    ) -> None:
        super().__init__(adata, COMPARE_MODELS, result_key, layer, n_jobs)
        self.models = to_string_list(self.params["models"])
        self.theta = float(self.params["measurement_dispersion"])
        self.check_model(model)
        self.model = model
        self._factory_cache: dict[bytes, TileModelFactory] = {}

    @classmethod
    def from_group(cls, adata: AnnData, key: str | None, group: Any) -> Self:
        """Return the only grouped fit under `key` that has `group`."""
        prefix = ResultKey(key).get_slot_name(f"{COMPARE_MODELS}_by_")
        records = [entry for name, entry in adata.uns.items() if name.startswith(prefix) and "groups" in entry]
        label_lists = [to_string_list(record["groups"]) for record in records]
        groupings = [
            to_string_list(record["params"]["groupby"])
            for record, labels in zip(records, label_lists, strict=True)
            if format_group_label(group, labels) in labels
        ]
        if len(groupings) > 1:
            raise InputError(
                t"{Parameter('groupby')} must be one of {groupings}, because several groupings have "
                t"{Parameter('group', group)}."
            )
        if not groupings:
            stored_labels = [name for record in records for name in to_string_list(record["groups"])]
            raise InputError(
                t"No grouped fit has {Parameter('group', group)}. The groups are: {format_names(stored_labels)}."
            )
        return cls(adata, ResultKey(key, groupings[0]))

    def select_fitted_genes(self) -> SingleGeneFit:
        """Return a fit whose columns are proportional in size to the fitted genes. Its AnnData may lack counts."""
        if not self.is_compact:
            return self
        genes = self.fitted_genes
        slots = {attribute: to_string_list(names) for attribute, names in self.record["slots"].items()}
        subset = AnnData(
            var=self.adata.var.iloc[genes].copy(),
            obsm={name: self.read_array("obsm", name) for name in slots["obsm"]},
            varm={name: self.read_array("varm", name)[genes] for name in slots["varm"]},
            uns={self.name: self.record},
        )
        return SingleGeneFit(subset, self.result_key)

    @cached_property
    def _cell_table(self) -> dict[str, Floats]:
        array = np.asarray(self.read_array("obsm", self.name))
        return dict(zip(CELL_COLUMNS, array.T, strict=False), covariates=array[:, len(CELL_COLUMNS) :])

    @property
    def fitted_size_factors(self) -> Floats:
        return self._cell_table["size_factor"]

    @property
    def target_sum(self) -> float:
        return float(self.record["median_size_factor"])

    @property
    def _is_old_format(self) -> bool:
        """Whether the fit precedes format version 3. It then reproduces the posteriors that were saved with it."""
        return "n_selected_cells" not in self.record

    @property
    def _has_separate_priors(self) -> bool:
        return len(self.groups) > 1 and (self.model is not None or self._is_old_format)

    @cached_property
    def has_prior(self) -> Bools:
        if self._is_old_format:
            return np.ones(self.adata.n_obs, bool)
        return self.cell_mask | self._is_empty_cell

    @cached_property
    def cell_mask(self) -> Bools:
        """The fitted cells, and the selected cells that were excluded only because they have no group."""
        status = self._cell_table["fitted"]
        if self._is_old_format:
            return status == 1
        return (status != MASKED) & (self.fitted_size_factors > 0) & (self.cells.batch >= 0)

    @cached_property
    def _is_unlabeled(self) -> Bools:
        return self.cell_mask & (self.cells.group < 0)

    @cached_property
    def _differs_in_unlabeled_cells(self) -> Bools:
        """Whether each gene lacks a prior for unlabeled cells, because its counts there are unlike the groups'."""
        name = f"{self.name}_unlabeled"
        if not (self.has_slot("varm", name) and self._is_unlabeled.any()):
            return np.zeros(self.adata.n_vars, bool)
        return np.ravel(self.read_array("varm", name)) == 1

    @property
    def _is_empty_cell(self) -> Bools:
        """Whether each cell was selected, but has no counts."""
        return (self._cell_table["fitted"] != MASKED) & (self.fitted_size_factors == 0)

    def list_warnings(self, genes: Ints) -> list[str]:
        messages = super().list_warnings(genes)
        if n_excluded := np.count_nonzero(~np.isin(genes, self.fitted_genes)):
            messages.append(f"{n_excluded} features were excluded from the fit, so their posteriors are NaN")
        if n_differing := np.count_nonzero(self._differs_in_unlabeled_cells[genes]):
            messages.append(UNLABELED_CELLS_WARNING.format(n_differing))
        if self._has_separate_priors:
            messages.append(SEPARATE_PRIORS_WARNING)
        is_unfitted = (self._cell_table["fitted"] != 1) & ~self._is_empty_cell
        if self._is_old_format and (n_unfitted := np.count_nonzero(self.has_prior & is_unfitted)):
            messages.append(OLD_FORMAT_WARNING.format(n_unfitted))
        return messages

    @cached_property
    def cells(self) -> CellTerms:
        """The cells' size factors, and the labels and covariates that they had when fitted."""
        table = self._cell_table
        size_factors = self.size_factors
        is_fitted = (table["fitted"] == 1) & (size_factors > 0)
        group_codes = table["group"].astype(np.int64)
        batch_codes = table["batch"].astype(np.int64)
        return CellTerms(size_factors, is_fitted, group_codes, batch_codes, table["covariates"])

    @cached_property
    def offsets(self) -> Offsets:
        """The gene-specific adjustments of the size factors, other than the bias."""

        def read_or_zeros(attribute: str, base_name: str, shape: tuple[int, int]) -> Floats:
            name = self.result_key.get_slot_name(base_name)
            return np.asarray(self.read_array(attribute, name)) if self.has_slot(attribute, name) else np.zeros(shape)

        n_obs, n_vars = self.adata.shape
        factors = read_or_zeros("obsm", "given", (n_obs, 0))
        loadings = read_or_zeros("varm", "given", (n_vars, 0))
        dominant_fractions = sparse.csr_array((n_vars, len(self.groups)))
        if self.has_slot("varm", self.result_key.get_slot_name("own_share")):
            fractions = self.record["own_share"] if self.is_compact else self.read_gene_array("own_share")
            dominant_fractions = sparse.csr_array(np.asarray(fractions))[self.gene_rows]
        return Offsets(self.size_factors, self.cells.group, factors, loadings, dominant_fractions)

    def get_fitted_cells(self) -> CellTerms:
        """Return the terms of the fitted cells. Raise InputError if the AnnData has none of them."""
        if not self.cells.is_fitted.any():
            raise InputError(
                t"None of the {self.adata.n_obs:,} cells of {Parameter('adata')} was among those fitted in "
                t"adata.uns[{self.name!r}]."
            )
        return self.cells.take(self.cells.is_fitted)

    def compute_log_ratio(self, model: str, genes: int | Ints | None = None) -> Floats:
        """Return the log likelihood ratio that the p-value of `model` tests, as `genes` (default: all) x groups."""
        genes = np.arange(self.adata.n_vars) if genes is None else genes
        null_loglik = self.read_values(f"loglik_{FAMILIES[model].null_model}", genes)
        return self.read_values(f"loglik_{model}", genes) - null_loglik

    def read_gene_array(self, base_name: str) -> Floats:
        """Return one of the fit's arrays in `varm`."""
        return np.asarray(self.read_array("varm", self.result_key.get_slot_name(base_name)))

    @property
    def has_bias(self) -> bool:
        """Whether batches or covariates were fitted."""
        return len(self.record["batches"]) > 1 or len(self.params["covariates"]) > 0

    def read_bias(self, genes: Ints) -> Floats:
        """Return the β that all families share, as genes x terms."""
        if not self.has_bias:
            return np.empty((len(genes), 0))
        return np.nan_to_num(self.read_gene_array("measurement_bias")[genes])

    @property
    def fallback_model(self) -> str | None:
        """The model that replaces the verdict if no models were compared."""
        return None if "gamma" in self.models else self.models[-1]

    @property
    def has_patterns(self) -> bool:
        """Whether all the default models were compared, by a release that classifies patterns."""
        return "expression_pattern" in self.columns

    def check_model(self, model: str | None) -> None:
        """Raise InputError if `model` was not fitted."""
        if model is not None and model not in self.models:
            raise InputError(
                t"{Parameter('model', model)} was not fitted. Choose one of {format_names(self.models)}, or run "
                t"scp.tl.compare_models with it in {Parameter('models')}."
            )

    def check_genes(self, genes: Ints) -> None:
        """Raise InputError if any of `genes` was excluded from the fit."""
        excluded_genes = genes[np.isnan(self.read_values("n_cells", genes, 0))]
        if len(excluded_genes):
            names = format_names(self.adata.var_names[excluded_genes])
            raise InputError(
                t"{names} was not fitted: {Parameter('mask_var')} or its feature type excluded it.", parameter="genes"
            )

    def get_priors(self, model: str | None, genes: Ints, min_verdict: str = "point") -> Priors:
        """Return the distributions of `genes` in each group.

        If `model` is None, each is that of its verdict, or of `min_verdict` if the verdict is a simpler model.
        """
        self.check_model(model)
        model = model or self.fallback_model
        if model is not None:
            packed = self.record["priors"][model]
            n_groups = len(self.groups)
            rows = self.gene_rows if self.is_compact else self.original_gene_indices
            units = rows[genes, None] * n_groups + np.arange(n_groups)
            priors = Priors.from_sizes(packed["sizes"], packed["components"]).take(units.ravel())
            return priors.with_atoms(self.read_values("detection_rate", genes).ravel() == 0)
        verdict_codes = np.fmax(self.read_values("expression_model", genes).ravel(), VERDICTS.index(min_verdict))
        unique_codes, model_indices = np.unique(verdict_codes, return_inverse=True)
        candidates = Priors.concatenate([self.get_priors(VERDICTS[int(code)], genes) for code in unique_codes])
        n_units = len(verdict_codes)
        return candidates.take(model_indices * n_units + np.arange(n_units))

    def _merge_similar_priors(self, priors: Priors, genes: Ints) -> Priors:
        """Pool the `priors` of the groups that differ in neither the mean nor the variance of a gene."""
        statistics = [
            (np.nan_to_num(self.read_values(name, genes)), np.nan_to_num(self.read_values(f"{name}_se", genes)))
            for name in ("expression_mean", "expression_var")
        ]
        group_sizes = np.asarray(self.record["group_sizes"], np.float64)
        return merge_cluster_priors(
            priors, find_group_clusters(statistics, group_sizes), np.tile(group_sizes, len(genes))
        )

    def _make_prior_writer(self, query: Query, tile: Tile) -> TileWriter:
        if given := str(self.params.get("given", "")):
            raise InputError(
                t"adata.uns[{self.name!r}] was fitted with {Parameter('given', given)}, so it describes only the noise "
                t"around that fit, and is not a prior of expression. Pass {Parameter('model', 'low_rank')}, or run "
                t"scp.tl.compare_models without {Parameter('given')}."
            )
        # Consecutive tiles have the same genes, and so the same priors.
        cache_key = tile.genes.tobytes()
        if cache_key not in self._factory_cache:
            # The verdict `point` means only that the data are insufficient, so Gamma replaces it.
            priors = self.get_priors(self.model, tile.genes, min_verdict="gamma")
            if len(self.groups) > 1 and not self._has_separate_priors:
                priors = self._merge_similar_priors(priors, tile.genes)
            self._factory_cache = {cache_key: self.make_tile_model_factory(priors, tile.genes, fitted_only=False)}
        writer = partial(self._factory_cache[cache_key](tile).write_quantity, query)
        return make_masked_writer(writer, self._is_unlabeled[tile.cells], self._differs_in_unlabeled_cells[tile.genes])

    def make_tile_model_factory(self, priors: Priors, genes: Ints, *, fitted_only: bool = True) -> TileModelFactory:
        """Return a function that builds the model of any tile within the ascending `genes`.

        Unless `fitted_only`, unlabeled cells get the mixture of all groups' priors.
        """
        bias = self.read_bias(genes)
        n_groups = len(self.groups)
        group_codes = np.where(self.cells.is_fitted, self.cells.group, -1) if fitted_only else self.cells.group
        if not fitted_only and (group_codes < 0).any():
            group_sizes = np.asarray(self.record["group_sizes"])
            priors = priors.with_pooled(group_sizes / group_sizes.sum())
            group_codes = np.where(group_codes < 0, n_groups, group_codes)
            n_groups += 1

        def build_tile_model(tile: Tile) -> TileModel:
            sorted_cells = SortedCells.from_strata(group_codes[tile.cells], n_groups, np.ones(tile.shape[0]))
            gene_indices = np.searchsorted(genes, tile.genes)
            units = (gene_indices[:, None] * n_groups + np.arange(n_groups)).ravel()
            tile_priors = priors if len(gene_indices) == len(genes) else priors.take(units)
            rows = tile.cells.start + sorted_cells.order
            offsets = self.offsets.take(rows, tile.genes)
            return TileModel(sorted_cells, self.cells.take(rows), offsets, tile_priors, bias[gene_indices], self.theta)

        return build_tile_model

    def get_expression_model(self, model: str | None, gene: int, group: int) -> ExpressionModel:
        """Return the distribution of one `gene` in one `group`."""
        genes = np.array([gene])
        self.check_genes(genes)
        model = (
            model
            or self.fallback_model
            or VERDICTS[int(np.nan_to_num(self.read_values("expression_model", gene, group)))]
        )
        return ExpressionModel(model, self.get_priors(model, genes).take(np.array([group])), self.theta)
