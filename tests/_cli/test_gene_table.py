"""genes.csv is `get.model_comparison` with gene ids, and with the most informative rows and columns first."""

import numpy as np
import pandas as pd
import pytest
from helpers import fit_models

import sc_poisson as scp
from sc_poisson._cli.writers.gene_table import build_gene_table


@pytest.mark.parametrize("groupby", [None, ["type"]], ids=["pooled", "grouped"])
def test_table_equals_model_comparison_with_informative_rows_and_columns_first(fitted_adata, groupby):
    table = build_gene_table(fitted_adata, groupby, None)
    expected = scp.get.model_comparison(fitted_adata, groupby)
    pd.testing.assert_frame_equal(table.sort_index(), expected, check_like=True)
    label_columns = ["gene", "group"] if groupby else ["gene"]
    leading_columns = [*label_columns, "expression_pattern", "expression_mean_scaled", "expression_cv"]
    assert table.columns[: len(leading_columns)].tolist() == leading_columns
    # g5 is the two-population gene with the higher mean, and g6 has no counts.
    assert table["gene"].iloc[[0, -1]].tolist() == ["g5", "g6"]
    assert table["expression_pattern"].unique().tolist()[-1] == "undetermined"
    means_by_pattern = table.groupby("expression_pattern", observed=True)["expression_mean"]
    assert all(means.is_monotonic_decreasing for _, means in means_by_pattern)


def test_without_patterns_variable_genes_come_first(simulated_adata):
    fit_models(simulated_adata, models="gamma")
    table = build_gene_table(simulated_adata, None, None)
    assert table["gene"].tolist()[-3:] == ["g0", "g1", "g6"]
    assert (table["expression_model"].iloc[:-3] == "gamma").all()


@pytest.mark.parametrize(
    ("var_columns", "gene_symbols", "name_prefix", "id_prefix"),
    [
        (["gene_ids"], None, "g", "gene_ids"),
        (["symbol"], "symbol", "symbol", "g"),
        (["symbol", "Accession"], "symbol", "symbol", "Accession"),
    ],
)
def test_each_row_has_its_gene_id(simulated_adata, var_columns, gene_symbols, name_prefix, id_prefix):
    n_genes = simulated_adata.n_vars
    for column in var_columns:
        simulated_adata.var[column] = [f"{column}{index}" for index in range(n_genes)]
    fit_models(simulated_adata, models="point", groupby="type", mask_var=np.arange(n_genes) > 0)
    table = build_gene_table(simulated_adata, ["type"], gene_symbols)
    assert table.columns[:3].tolist() == ["gene", "gene_id", "group"]
    assert sorted(table[["gene", "gene_id"]].to_numpy().tolist()) == [
        [f"{name_prefix}{index}", f"{id_prefix}{index}"] for index in range(1, n_genes) for _ in "ab"
    ]
