"""The summary that the command prints."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._anndata.results.group_comparison import GroupComparison
from ..._anndata.results.single_gene import SingleGeneFit
from ..._anndata.storage.keys import ResultKey
from ..._core.arrays import to_string_list
from ..._counts.source_names import format_source
from ..._inference.groups.responses import MEAN_CHANGE_RESPONSES
from ..._inference.single_gene.adequacy import GammaAdequacy
from ..._inference.thresholds import FALSE_DISCOVERY_RATE
from .response_table import get_contrast_labels

# The display names of the models to which `fit_gap` applies.
FIT_GAP_MODELS = {"unimodal": "unimodal", "npmle": "NPMLE"}
MAX_LISTED_GENES = 3


def summarize_fit(adata: AnnData, groupby: list[str] | None, gene_table: pd.DataFrame) -> list[str]:
    """Return lines that describe the input and count the genes by pattern or, without patterns, by verdict."""
    fit = SingleGeneFit(adata, ResultKey(None, groupby))
    lines = [
        f"{fit.cells.is_fitted.sum():,} of {adata.n_obs:,} cells, "
        f"{len(fit.fitted_genes):,} of {adata.n_vars:,} features",
        f"Counts: {format_source(fit.params['counts'])}. Size factors: {fit.params['size_factors']}.",
    ]
    if any(name.startswith("pval_") for name in gene_table):
        title, column = ("Patterns:", "expression_pattern") if fit.has_patterns else ("Verdicts:", "expression_model")
        has_counts = gene_table["detection_rate"] > 0
        categories = gene_table[column].cat.add_categories("no counts").where(has_counts, "no counts")
        lines += [title, _tabulate_counts(gene_table.get("group", "genes"), categories).to_string()]
    if fit.has_patterns:
        lines.append(GammaAdequacy.from_columns(fit).format_summary(is_grouped=fit.is_grouped))
    if model_names := [name for model, name in FIT_GAP_MODELS.items() if f"loglik_{model}" in gene_table]:
        max_gap = np.ceil(1000 * gene_table["fit_gap"].max()) / 1000  # rounded up, so that it remains a bound
        lines.append(f"Every {' and '.join(model_names)} fit is within {max_gap:.3f} of its maximum log likelihood.")
    return lines


def summarize_comparison(adata: AnnData, condition_key: str, response_table: pd.DataFrame) -> list[str]:
    """Return lines that count the responding genes of each contrast, by response, and name the top genes."""
    response_counts = _tabulate_counts(get_contrast_labels(response_table), response_table["response"])
    n_tested = response_counts.drop(columns="not_tested", errors="ignore").sum(axis=1)
    change_counts = response_counts.filter(MEAN_CHANGE_RESPONSES)
    n_responding = change_counts.sum(axis=1).astype(int)
    table = pd.concat([n_tested.rename("tested"), n_responding.rename("respond"), change_counts], axis=1)
    comparison = GroupComparison(adata, ResultKey(None, condition_key))
    replicates = " and ".join(to_string_list(comparison.params["replicate_key"])) or "cells"
    covariates = " and ".join(to_string_list(comparison.params["covariates"]))
    adjustment = f"; adjusted for {covariates}" if covariates else ""
    details = f"q < {FALSE_DISCOVERY_RATE}; replicates: {replicates}{adjustment}"
    changes = response_table[response_table["response"].isin(MEAN_CHANGE_RESPONSES)]
    top_genes = changes["gene"].groupby(get_contrast_labels(response_table), observed=True).agg(_join_top_genes)
    table["largest changes"] = top_genes.reindex(table.index, fill_value="")
    return [f"Genes whose mean {comparison.describe_effect()} ({details}):", table.to_string()]


def _join_top_genes(genes: pd.Series) -> str:
    return ", ".join(genes.head(MAX_LISTED_GENES))


def _tabulate_counts(row_labels: pd.Series | str, column_labels: pd.Series) -> pd.DataFrame:
    counts = pd.crosstab(row_labels, column_labels).rename_axis(index=None, columns=None)
    return counts.set_axis(list(counts.columns), axis=1)
