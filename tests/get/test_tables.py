"""Each row of a table belongs to the gene and the group that it names."""

import numpy as np
import pytest
from helpers import fit_models

import sc_poisson as scp


def test_each_column_of_a_combined_group_is_a_column_of_the_table(simulated_adata):
    table = fit_models(simulated_adata, models="point", groupby=["batch", "type"])
    assert table.columns[:4].tolist() == ["gene", "group", "batch", "type"]
    assert len(table) == 6 * simulated_adata.n_vars
    for row in table.itertuples():
        cells = simulated_adata[
            (simulated_adata.obs["batch"] == row.batch) & (simulated_adata.obs["type"] == row.type), row.gene
        ]
        assert row.group == f"{row.batch} | {row.type}"
        assert (row.n_cells, row.detection_rate) == pytest.approx((cells.n_obs, cells.X.nnz / cells.n_obs))
        g = scp.get.expression_model(
            simulated_adata, row.gene, "point", (row.batch, row.type), groupby=["batch", "type"]
        )
        assert [row.point_mean, g.mean()] == pytest.approx([cells.X.sum() / cells.obs["s"].sum()] * 2)


def test_labels_may_contain_the_separator_and_columns_may_have_reserved_names(simulated_adata):
    simulated_adata.obs["gene"] = np.where(simulated_adata.obs["type"] == "a", "a | b", "c")
    table = fit_models(simulated_adata[:, [2]].copy(), models="point", groupby=["gene", "batch"])
    assert set(table["gene"]) == {"g2"}
    cell_counts = table.set_index(["group_gene", "batch"])["n_cells"].to_dict()
    assert cell_counts == simulated_adata.obs.value_counts(["gene", "batch"]).to_dict()


def test_fractions_of_a_combined_group(simulated_adata):
    adata = simulated_adata[:, [0]].copy()
    is_on = ((adata.obs["type"] == "b") & (adata.obs["batch"] == "y")).to_numpy()
    adata.X = 20 * is_on[:, None]
    scp.tl.fraction_expressing(adata, threshold=5, groupby=["type", "batch"], size_factors="s")
    table = scp.get.fraction_expressing(adata, ["type", "batch"]).set_index(["type", "batch"])
    assert len(table) == 6
    assert table.loc[("b", "y"), "lower"] > 0.8
    assert table["upper"].drop(("b", "y")).max() < 0.2


@pytest.mark.parametrize(
    ("model", "null_model"),
    [("gamma", "point"), ("point_gamma", "gamma"), ("unimodal", "gamma"), ("npmle", "unimodal")],
)
def test_a_log_ratio_is_relative_to_the_null_model(fitted_adata, model, null_model):
    table = scp.get.model_comparison(fitted_adata, "type")
    np.testing.assert_array_equal(table[f"log_ratio_{model}"], table[f"loglik_{model}"] - table[f"loglik_{null_model}"])


def test_a_group_is_looked_up_under_the_key(simulated_adata):
    simulated_adata.obs["one"] = 1.0
    fit_models(simulated_adata, models="point", groupby="type")
    fit_models(simulated_adata, models="point", groupby="type", size_factors="one", key_added="k")
    g = scp.get.expression_model(simulated_adata, "g2", "point", "b", key="k")
    assert g.mean() == pytest.approx(simulated_adata[simulated_adata.obs["type"] == "b", "g2"].X.toarray().mean())
