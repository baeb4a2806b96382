"""Calling the library's tools with the command's options."""

from argparse import Namespace
from typing import Any

import numpy as np
from anndata import AnnData

from .. import pp, tl
from .._anndata.inputs.design import read_factor
from .._anndata.inputs.genes import get_expression_mask, get_gene_names, resolve_gene_indices
from .._anndata.inputs.samples import is_numeric_column
from .._anndata.inputs.sources import COUNTS_LAYER
from .._core.arrays import as_list, format_names
from .._core.errors import InputError, Parameter
from .._core.hints import Hint
from .errors import add_error_context
from .options import ADJUSTMENT_OPTIONS, LABEL_OPTIONS

# Options that are passed to the library under the same name.
COUNT_OPTIONS = ("layer", "size_factors", "round_counts", "check_counts", "n_jobs")
MODEL_OPTIONS = ("models", "groupby", "batch_key", "covariates", "measurement_dispersion")
# The option for each design parameter of `tl.compare_groups`.
COMPARISON_OPTIONS = {
    "groupby": "compare",
    "within": "groupby",
    "reference": "reference",
    "replicate_key": "replicate_key",
    "interaction": "interaction",
    "interaction_reference": "interaction_reference",
    "gene_sets": "gene_sets",
}
OBS_COLUMN_OPTIONS = ("trend", *LABEL_OPTIONS, "adjust_for", "covariates", "size_factors")


def check_columns(adata: AnnData, options: Namespace) -> None:
    """Raise InputError, before any fit, if an option names a missing column or `--compare` is inconsistent."""
    for option in OBS_COLUMN_OPTIONS:
        for column in as_list(getattr(options, option)):
            if column not in adata.obs:
                raise InputError(
                    t"The cells have no column {column!r} for {Parameter(option)}. "
                    t"They have: {format_names(adata.obs.columns)}.",
                    hint=Hint.ADD_OBS_COLUMN,
                )
    if options.trend is not None:
        if not is_numeric_column(adata.obs[options.trend]):
            raise InputError(
                t"{Parameter('trend', options.trend)} must be a numeric column. To compare its labels, pass "
                t"{Parameter('compare')} and {Parameter('reference')}."
            )
    elif options.compare is not None and options.reference is None:
        labels = read_factor(adata, options.compare, np.ones(adata.n_obs, bool)).labels
        raise InputError(
            t"{Parameter('compare')} needs {Parameter('reference')}: one of {format_names(labels)}, "
            t"or 'rest' for all other cells. For a slope, pass {Parameter('trend')}.",
            parameter="reference",
        )
    for option in ("groupby", "replicate_key"):
        if options.compare in as_list(getattr(options, option)):
            raise InputError(
                t"{Parameter(option)} must not include the column of {Parameter('compare', options.compare)}."
            )
    if options.gene_symbols is not None and options.gene_symbols not in adata.var:
        raise InputError(
            t"The genes have no column {options.gene_symbols!r} for {Parameter('gene_symbols')}. "
            t"They have: {format_names(adata.var.columns)}."
        )


def resolve_requested_genes(adata: AnnData, options: Namespace) -> list[int]:
    """Return the distinct indices of `--genes`. A decimal string is an index unless a gene has that name."""
    if not options.genes:
        return []
    gene_names = get_gene_names(adata, options.gene_symbols)
    requested = [int(gene) if gene.isdecimal() and gene not in gene_names else gene for gene in options.genes]
    gene_indices = list(dict.fromkeys(resolve_gene_indices(adata, requested, options.gene_symbols).tolist()))
    is_gene = get_expression_mask(adata)
    if non_gene_names := [gene_names[index] for index in gene_indices if not is_gene[index]]:
        raise InputError(
            t"Only genes are fitted, not antibodies, peaks or guides. "
            t"Remove {format_names(non_gene_names)} from {Parameter('genes')}."
        )
    return gene_indices


def run_analysis(adata: AnnData, options: Namespace, input_name: object) -> None:
    """Add the results to `adata`. The comparison is fast, so it runs first and its errors come before the fit."""
    count_arguments = {name: getattr(options, name) for name in COUNT_OPTIONS}
    if options.recover_counts:
        pp.recover_counts(adata, layer=options.layer, n_jobs=options.n_jobs)
        count_arguments["layer"] = COUNTS_LAYER
    if options.compare is not None:
        _run_comparison(adata, options, count_arguments, input_name)
    model_arguments = {name: getattr(options, name) for name in MODEL_OPTIONS}
    tl.compare_models(adata, **model_arguments, **count_arguments)


def _run_comparison(adata: AnnData, options: Namespace, count_arguments: dict[str, Any], input_name: object) -> None:
    """Compare the groups, adjusting also for the bias terms of the models that are not already in the design."""
    design_arguments = {parameter: getattr(options, option) for parameter, option in COMPARISON_OPTIONS.items()}
    design_columns = [*as_list(options.groupby), *as_list(options.replicate_key), options.compare, options.interaction]
    option_by_covariate: dict[str, str] = {}
    for option in ADJUSTMENT_OPTIONS:
        for column in as_list(getattr(options, option)):
            if option == "adjust_for" or column not in design_columns:
                option_by_covariate.setdefault(column, option)
    option_names = COMPARISON_OPTIONS | {
        "groupby": "compare" if options.trend is None else "trend",
        "covariates": next(iter(option_by_covariate.values()), "adjust_for"),
    }
    with add_error_context(input_name, option_names):
        tl.compare_groups(adata, **design_arguments, covariates=list(option_by_covariate), **count_arguments)
