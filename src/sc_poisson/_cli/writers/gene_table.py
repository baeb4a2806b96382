"""The table of genes.csv, with the most informative rows and columns first."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ... import get
from ..._anndata.inputs.genes import get_gene_names
from ..._anndata.results.single_gene import SingleGeneFit
from ..._anndata.storage.keys import ResultKey
from ..._inference.single_gene.pattern import PATTERN_ORDER

# The columns of gene ids in Scanpy, CELLxGENE, Bioconductor and loom files, in lower case.
ID_COLUMNS = ("gene_ids", "gene_id", "ensembl_id", "ensembl_ids", "ensembl", "feature_id", "id", "accession")
LEADING_COLUMNS = (
    "expression_pattern",
    "expression_mean_scaled",
    "expression_cv",
    "expression_cv_lower",
    "expression_cv_upper",
    "detection_rate",
    "on_fraction",
    "on_mean_scaled",
    "off_mean_scaled",
    "n_decisive_cells",
    "expression_model",
    "n_cells",
)


def build_gene_table(adata: AnnData, groupby: list[str] | None, gene_symbols: str | None) -> pd.DataFrame:
    """Return `get.model_comparison` with its index and the gene ids, sorted by pattern and then by descending mean."""
    fit = SingleGeneFit(adata, ResultKey(None, groupby))
    table = get.model_comparison(adata, groupby, gene_symbols=gene_symbols)
    table = table.rename(columns={"gene_id": "group_gene_id"})  # only a `groupby` column can already have that name
    if (gene_ids := find_gene_ids(adata, gene_symbols)) is not None:
        table.insert(1, "gene_id", np.repeat(gene_ids.to_numpy()[fit.fitted_genes], len(fit.groups)))
    label_columns = table.columns[: table.columns.get_loc(fit.columns[0])]
    leading_columns = [name for name in LEADING_COLUMNS if name in table]
    column_order = list(dict.fromkeys([*label_columns, *leading_columns, *table.columns]))
    row_order = np.lexsort([-table["expression_mean"], _compute_pattern_ranks(table)])
    return table.iloc[row_order][column_order]


def find_gene_ids(adata: AnnData, gene_symbols: str | None) -> pd.Index | None:
    """Return the gene ids that accompany the gene names, or None if there are none."""
    column_by_lower_case = {name.lower(): name for name in adata.var.columns if name != gene_symbols}
    for name in ID_COLUMNS:
        if name in column_by_lower_case:
            return get_gene_names(adata, column_by_lower_case[name])
    return None if gene_symbols is None else adata.var_names


def _compute_pattern_ranks(table: pd.DataFrame) -> pd.Series:
    """Rank the rows by `PATTERN_ORDER` or, without patterns, by verdict with the most flexible model first."""
    if "expression_pattern" in table:
        return table["expression_pattern"].cat.reorder_categories(PATTERN_ORDER).cat.codes
    return -table["expression_model"].cat.codes
