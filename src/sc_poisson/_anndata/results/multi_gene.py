"""The slots of a multi-gene fit.

Per-cell values are in `obs` or `obsm`, and per-gene values in `var` or `varm`, so that a subset of the AnnData
contains the fit of its cells and genes.
"""

from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._core.types import Bools, Floats, Ints
from ..._core.validation import check_choice
from ..._counts.layers import TileWriter
from ..._counts.tiles import Counts, Tile
from ..._expression.multi_gene.loading_extension import extend_loadings
from ..._expression.multi_gene.model import CellParameters, FactorModelFit, GeneParameters, ModelName
from ..._observation.multi_gene import MultiGenePrior
from ..._observation.quantities import Query
from ..inputs.columns import read_column
from ..storage.keys import ResultKey, add_key_prefix
from ..storage.records import StoredResult
from ..storage.writer import make_record, write_record
from .base import StoredFit

MULTI_GENE_MODELS = ("low_rank", "autoencoder")
COMPARE_LOW_RANK = "compare_low_rank"

GENE_TABLE_SUFFIXES = ("shape", "encoder")
# All other fields of the record are the fit's `results`.
METADATA_FIELDS = (
    "format_version",
    "slots",
    "id",
    "n_obs",
    "n_var",
    "label_columns",
    "n_selected_cells",
    "params",
    "shared",
)
NO_NOISE_WARNING = (
    "this fit has no noise, so each posterior is the fitted mean, regardless of the observed count. "
    "Fit with noise='gamma' for posteriors that depend on the count."
)


def write_multi_gene_fit(
    adata: AnnData, fit: FactorModelFit, counts: Counts, key: str | None, cell_mask: Bools | None = None
) -> list[str]:
    """Replace any fit of the same model under `key`, and list the slots.

    `cell_mask` selects the fitted cells. It is None for a projection, whose parameters are those of other cells.
    """
    name = add_key_prefix(fit.model, key)
    cells = fit.cells
    genes = fit.genes
    var: dict[str, Any] = {
        f"{name}_fitted": genes.fitted,
        f"{name}_regressed": genes.regressed,
        f"{name}_mean": genes.mean,
        f"{name}_dispersion": genes.dispersion,
    }
    if fit.params["noise"] == "point_gamma":
        var[f"{name}_pi"] = genes.pi
    if fit.is_log:
        var[f"{name}_intercept"] = genes.intercept
    obsm = {add_key_prefix(f"X_{fit.model}", key): cells.embedding}
    varm = {name: genes.loadings}
    if cells.design.size:
        var[f"{name}_bias_centre"] = genes.bias_centre
        obsm[f"{name}_design"] = cells.design
        varm[f"{name}_bias"] = genes.bias
    varm |= {f"{name}_{suffix}": table for suffix, table in genes.tables.items()}
    obs: dict[str, Any] = {f"{name}_size_factor": cells.size_factors}
    record = make_record(fit.params, **fit.results, shared=dict(fit.shared))
    if cell_mask is not None:
        obs[f"{name}_fitted"] = cell_mask.copy()
        record["n_selected_cells"] = int(cell_mask.sum())
    return write_record(adata, name, record, counts, obs=obs, var=var, obsm=obsm, varm=varm)


def read_low_rank_scores(adata: AnnData, key: str | None) -> pd.DataFrame:
    """Return the scores of `tl.compare_low_rank` as a DataFrame, which they are not after `read_lazy`."""
    scores = StoredResult(adata, COMPARE_LOW_RANK, ResultKey(key)).record["scores"]
    return pd.DataFrame({name: np.asarray(scores[name]) for name in ("model", "n_comps", "loglik")})


class MultiGeneFit(StoredFit):
    """A fit of `low_rank` or `autoencoder`. The cells' fingerprints are checked only when the counts are read."""

    def __init__(
        self, adata: AnnData, model: str, key: str | None, layer: str | None = None, n_jobs: int | None = None
    ) -> None:
        check_choice("model", model, MULTI_GENE_MODELS)
        super().__init__(adata, model, ResultKey(key), layer, n_jobs)
        self.read_fingerprints("var")  # raises for genes that were not fitted
        self.model = cast(ModelName, model)

    @property
    def fitted_size_factors(self) -> Floats:
        return read_column(self.adata, "obs", f"{self.name}_size_factor").to_numpy(np.float64)

    @property
    def target_sum(self) -> float:
        return float(self.record["shared"]["median_size_factor"])

    @cached_property
    def cell_mask(self) -> Bools | None:
        """The fitted cells. It is None for a projection, and before format version 3."""
        name = f"{self.name}_fitted"
        return read_column(self.adata, "obs", name).to_numpy(bool) if self.has_slot("obs", name) else None

    @cached_property
    def has_prior(self) -> Bools:
        if self.cell_mask is None:
            return np.ones(self.adata.n_obs, bool)
        return self.cell_mask | (self.fitted_size_factors == 0)

    def list_warnings(self, genes: Ints) -> list[str]:
        return super().list_warnings(genes) + ([NO_NOISE_WARNING] if self.params.get("noise") is None else [])

    def _make_prior_writer(self, query: Query, tile: Tile) -> TileWriter:
        return partial(self._prior.select_tile(tile).write_quantity, query)

    def extend_to_genes(self, genes: Ints) -> FactorModelFit:
        """Return `fit`, with loadings for all of `genes` that have counts.

        Only a fit of format version 1 can lack some, so only then are the counts read.
        """
        if self.has_slot("var", f"{self.name}_regressed"):
            return self.fit
        size_factors = self.fitted_size_factors
        fit = replace(self.fit, cells=replace(self.fit.cells, size_factors=size_factors))
        extended_fit = extend_loadings(fit, self.fitted_counts, size_factors > 0, np.unique(genes), self.pool)
        return replace(self.fit, genes=extended_fit.genes)

    @cached_property
    def _prior(self) -> MultiGenePrior:
        return MultiGenePrior(self.extend_to_genes(np.arange(self.adata.n_vars)))

    @cached_property
    def fit(self) -> FactorModelFit:
        """The fit of the AnnData's current cells and genes."""
        embedding = self._read_matrix("obsm", self.result_key.get_slot_name(f"X_{self.model}"))
        genes = GeneParameters(
            fitted=self._read_gene_column("fitted").astype(bool),
            regressed=self._read_gene_column("regressed").astype(bool),
            mean=self._read_gene_column("mean"),
            dispersion=self._read_gene_column("dispersion"),
            pi=self._read_gene_column("pi"),
            intercept=self._read_gene_column("intercept"),
            bias_centre=self._read_gene_column("bias_centre"),
            loadings=self._read_matrix("varm", self.name),
            bias=self._read_matrix("varm", f"{self.name}_bias"),
            tables={
                suffix: self._read_matrix("varm", f"{self.name}_{suffix}")
                for suffix in GENE_TABLE_SUFFIXES
                if self.has_slot("varm", f"{self.name}_{suffix}")
            },
        )
        cells = CellParameters(embedding, self._read_matrix("obsm", f"{self.name}_design"), self.size_factors)
        params = {"noise": None, "prior": None, **self.params}  # some file formats omit values of None
        results = {field: value for field, value in self.record.items() if field not in METADATA_FIELDS}
        return FactorModelFit(self.model, params, results, self.record["shared"], cells, genes)

    def _read_gene_column(self, suffix: str) -> Any:
        """Return a column of `var`, or zeros if the fit did not write it."""
        name = f"{self.name}_{suffix}"
        if not self.has_slot("var", name):
            return np.zeros(self.adata.n_vars)
        return read_column(self.adata, "var", name).to_numpy()

    def _read_matrix(self, attribute: str, name: str) -> Floats:
        """Return an array of `obsm` or `varm`, with no columns if the fit did not write it."""
        if not self.has_slot(attribute, name):
            return np.empty((self.adata.n_obs if attribute == "obsm" else self.adata.n_vars, 0))
        return np.asarray(self.read_array(attribute, name), np.float64)
