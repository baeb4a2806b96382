"""Finding the stored fit that `model` names, and deciding whether a stored result can be reused."""

from contextlib import suppress

import numpy as np
from anndata import AnnData

from ..._core.arrays import as_list, to_string_list
from ..._core.errors import InputError, Parameter
from ..._core.log import logger
from ..._core.types import Ints
from ..._measurement.bias import Factor
from ..storage.keys import ResultKey
from ..storage.records import is_record
from ..storage.tables import StoredTable
from .base import StoredFit
from .cell_prior import CellPrior
from .counts import has_changed_counts
from .multi_gene import MULTI_GENE_MODELS, MultiGeneFit
from .single_gene import COMPARE_MODELS, SingleGeneFit


def open_fit(
    adata: AnnData, model: str | None, result_key: ResultKey, layer: str | None, n_jobs: int | None
) -> StoredFit:
    """Return the single-gene or multi-gene fit of `model`, or the default prior if `model` is None."""
    if model is None:
        stored_tools = [
            tool
            for tool in (COMPARE_MODELS, *MULTI_GENE_MODELS)
            if is_record(adata.uns.get(result_key.get_slot_name(tool)))
        ]
        if not stored_tools or COMPARE_MODELS in stored_tools:
            return CellPrior(adata, result_key, layer, n_jobs, _find_compatible_multi_gene_fit)
        model = stored_tools[0]
    if model not in MULTI_GENE_MODELS:
        return SingleGeneFit(adata, result_key, None if model == "verdict" else model, layer, n_jobs)
    if as_list(result_key.groupby):
        raise InputError(
            t"{Parameter('model', model)} has no groups, so it cannot be combined with "
            t"{Parameter('groupby', result_key.groupby)}. Omit one of them."
        )
    return MultiGeneFit(adata, model, result_key.key, layer, n_jobs)


def _find_compatible_multi_gene_fit(fit: CellPrior) -> MultiGeneFit | None:
    """Return the first multi-gene fit under the key of `fit` whose factors the default prior can reuse."""
    key = fit.result_key.key
    for model in MULTI_GENE_MODELS:
        name = ResultKey(key).get_slot_name(model)
        if not is_record(fit.adata.uns.get(name)):
            continue
        with suppress(ValueError):  # it was fitted to other cells, genes or counts
            candidate = MultiGeneFit(fit.adata, model, key, fit.layer, fit.pool.n_threads)
            if _is_compatible(candidate, fit):
                return candidate
        logger.info("adata.uns[%r] is not reused: it has no noise, or is a fit of other input", name)
    return None


def _is_compatible(candidate: MultiGeneFit, fit: CellPrior) -> bool:
    """Whether `candidate` has a noise model, and the cells, bias terms, size factors and counts of `fit`."""
    has_same_bias_terms = all(
        set(to_string_list(fit.params[name])) == set(to_string_list(candidate.params[name]))
        for name in ("batch_key", "covariates")
    )
    changed_labels = {*candidate.list_changed_labels(), *fit.list_changed_labels()}
    return (
        candidate.cell_mask is not None
        and np.array_equal(candidate.cell_mask, fit.cell_mask)
        # The masks have only the cells that the AnnData still has.
        and candidate.record["n_selected_cells"] == fit.record.get("n_selected_cells")
        and has_same_bias_terms
        and changed_labels.isdisjoint(to_string_list(candidate.record["label_columns"]))
        and candidate.fit.params["noise"] is not None
        and np.allclose(candidate.fitted_size_factors, fit.fitted_size_factors, rtol=1e-6, atol=0)
        and candidate.fitted_counts.source == fit.fitted_counts.source
    )


def is_fit_reusable(
    fit: SingleGeneFit, result_key: ResultKey, genes: Ints, groups: Factor, *, needs_patterns: bool
) -> bool:
    """Whether `fit` is the fit under `result_key` of `genes`, in exactly the cells and labels of `groups`."""
    has_models = fit.has_patterns if needs_patterns else "gamma" in fit.models
    if fit.name != result_key.get_slot_name(COMPARE_MODELS) or fit.params.get("given") or not has_models:
        return False
    fitted_codes = np.where(fit.cells.is_fitted, fit.cells.group, -1)
    requested_codes = np.where(fit.size_factors > 0, groups.codes, -1)
    return _has_selection(fit, genes, groups) and np.array_equal(fitted_codes, requested_codes)


def are_fractions_reusable(fractions: StoredTable, fit: SingleGeneFit, genes: Ints, groups: Factor) -> bool:
    """Whether a result of `fraction_expressing` has `genes` and `groups`, and the cells and counts of `fit`."""
    if not (_has_selection(fractions, genes, groups) and "label_columns" in fractions.record):
        return False
    size_factors = np.ravel(fractions.read_array("obsm", fractions.name))  # 0 for excluded cells
    return np.allclose(size_factors, fit.size_factors * fit.cells.is_fitted, rtol=1e-6, atol=0) and _have_same_counts(
        fractions, fit
    )


def _have_same_counts(table: StoredTable, fit: SingleGeneFit) -> bool:
    """Compare the cells' checksums, or read the counts if the AnnData was subset between the two calls."""
    first, second = (result.read_fingerprints("obs") for result in (table, fit))
    if first is not None and second is not None and np.array_equal(first.checksums, second.checksums):
        return True
    return table.params["counts"] == fit.params["counts"] and not has_changed_counts(table, fit.pool)


def _has_selection(table: StoredTable, genes: Ints, groups: Factor) -> bool:
    """Whether `table` has `genes` and the current labels, and was not computed from a superset of the cells."""
    has_same_cells = table.record.get("n_obs") == table.adata.n_obs and table.groups == groups.labels
    return has_same_cells and bool(np.isin(genes, table.fitted_genes).all()) and not table.list_changed_labels()
