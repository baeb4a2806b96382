"""The results that a plot needs: stored ones if they are reusable, or else new ones that are not stored."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from anndata import AnnData

from .. import tl
from .._anndata.inputs.design import read_factor
from .._anndata.inputs.loader import CountOptions
from .._anndata.inputs.masks import resolve_mask
from .._anndata.inputs.sources import list_layer_names, open_store
from .._anndata.results.counts import has_changed_counts
from .._anndata.results.lookup import are_fractions_reusable, is_fit_reusable
from .._anndata.results.single_gene import COMPARE_MODELS, SingleGeneFit
from .._anndata.storage.keys import ResultKey
from .._anndata.storage.records import is_record, load_lazy_arrays
from .._anndata.storage.tables import StoredTable
from .._core.arrays import to_string_list
from .._core.errors import InputError, Parameter
from .._core.hints import Hint
from .._core.types import Background, Columns, Ints, Mask, SizeFactors
from .._counts.source_names import parse_layer_name
from .._measurement.bias import Factor

FRACTIONS_TOOL = "fraction_expressing"


@dataclass(frozen=True)
class FitRequest:
    """The genes, cells and counts for which a plot needs results."""

    result_key: ResultKey
    gene_indices: Ints
    groups: Factor  # from `read_cell_groups`
    count_options: CountOptions
    has_cell_mask: bool

    @property
    def overrides_counts(self) -> bool:
        """Whether `layer` or `size_factors` was passed."""
        return self.count_options.layer is not None or self.count_options.size_factors is not None

    @property
    def overrides_input(self) -> bool:
        """Whether the counts, the size factors or the cells may differ from those of a stored result."""
        return self.overrides_counts or self.has_cell_mask


def read_cell_groups(adata: AnnData, groupby: Columns, mask_obs: Mask) -> Factor:
    """Return the group of each cell. The code is -1 for cells that `mask_obs` excludes or that have no label."""
    cell_mask = resolve_mask(adata, "obs", mask_obs)
    groups = read_factor(adata, groupby, cell_mask, parameter="groupby")
    return replace(groups, codes=np.where(cell_mask, groups.codes, -1))


def make_shallow_copy(adata: AnnData) -> AnnData:
    """Return an AnnData that tools can write to, and that shares the matrices of `adata`, in memory or on disk."""
    raw = adata.raw
    return AnnData(
        None if open_store(adata, "X") is None else adata.X,
        obs=adata.obs.copy(),
        var=adata.var.copy(),
        uns=dict(adata.uns),
        obsm=dict(adata.obsm),
        varm=dict(adata.varm),
        layers={name: adata.layers[name] for name in list_layer_names(adata)},
        raw=None if raw is None else {"X": raw.X, "var": raw.var},
    )


def load_or_compute_results(
    adata: AnnData, request: FitRequest, *, threshold: float | None, background: Background, needs_patterns: bool
) -> tuple[SingleGeneFit, StoredTable]:
    """Return the results of `compare_models` and `fraction_expressing` for `request`, without modifying `adata`."""
    result_key = request.result_key
    genes = request.gene_indices
    stored_fit = _find_stored_fit(adata, request)
    is_stale = stored_fit is not None and has_changed_counts(stored_fit, stored_fit.pool)
    options = _build_tool_options(adata, request)
    if stored_fit is not None:
        options |= _get_measurement_options(stored_fit, request, is_stale=is_stale)

    if (
        stored_fit is not None
        and not (request.overrides_input or is_stale)
        and is_fit_reusable(stored_fit, result_key, genes, request.groups, needs_patterns=needs_patterns)
    ):
        fit = stored_fit
    else:
        adata_copy = make_shallow_copy(adata)
        tl.compare_models(adata_copy, models=None if needs_patterns else "gamma", **options)
        fit = SingleGeneFit(adata_copy, result_key, n_jobs=request.count_options.n_jobs)

    has_default_options = not request.overrides_input and threshold is None and background is None
    if has_default_options and is_record(adata.uns.get(result_key.get_slot_name(FRACTIONS_TOOL))):
        fractions = StoredTable(adata, FRACTIONS_TOOL, result_key)
        if are_fractions_reusable(fractions, fit, genes, request.groups):
            return fit, fractions
    adata_copy = make_shallow_copy(adata)
    tl.fraction_expressing(adata_copy, threshold=threshold, background=background, **options)
    return fit, StoredTable(adata_copy, FRACTIONS_TOOL, result_key)


def _find_stored_fit(adata: AnnData, request: FitRequest) -> SingleGeneFit | None:
    """Return the stored fit of the requested grouping, or else any fit under the same key."""
    result_key = request.result_key
    key = result_key.key
    pooled_name = ResultKey(key).get_slot_name(COMPARE_MODELS)
    grouped_names = [name for name in adata.uns if name.startswith(f"{pooled_name}_by_")]
    names = [
        name
        for name in (result_key.get_slot_name(COMPARE_MODELS), pooled_name, *grouped_names)
        if is_record(adata.uns.get(name))
    ]
    if not names and key is not None and result_key.get_slot_name(FRACTIONS_TOOL) not in adata.uns:
        raise InputError(
            t"No result is stored under {Parameter('key', key)}. Omit it, or store one with "
            t"{result_key.format_call(COMPARE_MODELS)}.",
            hint=Hint.RUN_TOOL,
        )
    if not names or request.overrides_counts:
        return None
    params = load_lazy_arrays(adata.uns[names[0]]["params"])
    try:
        return SingleGeneFit(
            adata, ResultKey(key, to_string_list(params["groupby"])), n_jobs=request.count_options.n_jobs
        )
    except ValueError:  # the fit is of other cells or genes, as after anndata.concat
        return None


def _build_tool_options(adata: AnnData, request: FitRequest) -> dict[str, Any]:
    """Return the keyword arguments that `compare_models` and `fraction_expressing` share."""
    return {
        **request.count_options._asdict(),  # its fields are public parameters
        "mask_var": np.isin(np.arange(adata.n_vars), request.gene_indices),
        "mask_obs": request.groups.codes >= 0,
        "groupby": request.result_key.groupby,
        "key_added": request.result_key.key,
    }


def _get_size_factors(fit: SingleGeneFit, *, is_stale: bool) -> SizeFactors:
    """Return the size factors of `fit`, or only their `obs` column if the counts have changed since."""
    source = str(fit.params["size_factors"])
    if is_stale:
        return next((name for name in fit.adata.obs.columns if source == f"adata.obs[{name!r}]"), None)
    # Row sums are recomputed, not passed: the tool then knows that they include each gene's own counts, which matters
    # for dominant genes.
    has_all_genes = fit.record.get("n_var") == fit.adata.n_vars
    return None if has_all_genes and source.startswith("row sums") else fit.size_factors


def _get_measurement_options(fit: SingleGeneFit, request: FitRequest, *, is_stale: bool) -> dict[str, Any]:
    """Return the measurement options of `fit`, so that a plot agrees with it and a subset keeps its size factors."""
    options: dict[str, Any] = {
        "layer": parse_layer_name(str(fit.params["counts"])),
        "size_factors": _get_size_factors(fit, is_stale=is_stale),
        "round_counts": request.count_options.round_counts or bool(fit.params["round_counts"]),
        "check_counts": is_stale and request.count_options.check_counts,
        "measurement_dispersion": fit.theta,
    }
    # Under a different grouping, the bias terms could absorb the difference between the plotted groups.
    if fit.name == request.result_key.get_slot_name(COMPARE_MODELS):
        options |= {name: to_string_list(fit.params[name]) for name in ("batch_key", "covariates")}
    return options
