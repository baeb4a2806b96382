"""The table of comparison.csv."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ... import get
from ..._anndata.inputs.design import LABEL_SEPARATOR
from ..._anndata.results.group_comparison import GroupComparison
from ..._anndata.storage.keys import ResultKey
from ..._core.types import Ints
from ..._inference.groups.responses import MEAN_CHANGE_RESPONSES, compute_effect_sizes
from .gene_table import find_gene_ids

LEADING_COLUMNS = (
    "response",
    "response_shape",
    "log2fc_shrunk",
    "log2fc",
    "log2fc_lower",
    "log2fc_upper",
    "qval_mean",
    "detected_reference",
    "detected_group",
    "mean_reference",
    "mean_group",
)


def build_response_table(adata: AnnData, condition_key: str, gene_symbols: str | None) -> pd.DataFrame:
    """Return `get.group_comparison` with its index and with `gene_id`, if the input has one.

    Changes of mean come first. Within those and within the other rows, the order is by contrast, and then by
    |log2fc_shrunk|, descending.
    """
    table = get.group_comparison(adata, condition_key, gene_symbols=gene_symbols)
    table = table.rename(columns={"gene_id": "group_gene_id"})  # only a `within` column can have that name
    if (gene_ids := find_gene_ids(adata, gene_symbols)) is not None:
        table.insert(1, "gene_id", gene_ids.to_numpy()[get_row_gene_indices(adata, condition_key)])
    label_columns = table.columns[: table.columns.get_loc("response")]
    table = table[list(dict.fromkeys([*label_columns, *table.filter(LEADING_COLUMNS), *table.columns]))]
    has_mean_change = table["response"].isin(MEAN_CHANGE_RESPONSES)
    return table.iloc[
        np.lexsort([-compute_effect_sizes(table), get_contrast_labels(table).cat.codes, ~has_mean_change])
    ]


def get_row_gene_indices(adata: AnnData, condition_key: str) -> Ints:
    """Return the gene index of each row of `get.group_comparison`."""
    comparison = GroupComparison(adata, ResultKey(None, condition_key))
    return np.repeat(comparison.fitted_genes, len(comparison.groups))


def get_contrast_labels(response_table: pd.DataFrame) -> pd.Series:
    """Return the contrast of each row, as a categorical whose categories are in the library's order."""
    label_parts = response_table.loc[:, "group":"response"].iloc[:, :-1].sort_index().astype(str)
    labels = label_parts.pop("group")
    if len(label_parts.columns):
        labels = labels.str.cat(label_parts, sep=LABEL_SEPARATOR)
    return labels.astype(pd.CategoricalDtype(labels.unique()))[response_table.index]
