"""`get.replicates` against per-sample statistics that are computed directly from the counts."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import simulate as sim
import statsmodels.api as sm
from helpers import compare_arms, compiled, raises_input_error, round_trip

import sc_poisson as scp
from sc_poisson._core.hints import Hint
from sc_poisson._counts import tiles

pytestmark = compiled


@pytest.fixture(scope="module")
def _compared_adata():
    rng = np.random.default_rng(0)
    cells = np.arange(240)
    size_factors = sim.draw_size_factors(len(cells), rng)
    capture_rates = np.array([[0.5], [1], [2]])[cells % 3]
    counts = sim.draw_counts(sim.gamma(0.3), np.geomspace(1, 9, 220), 220, size_factors, rng, bias=capture_rates)
    donors = np.where(cells < 4, None, np.array(["x/1", "=y", "z"])[cells % 3])
    adata = sim.make_adata(counts, size_factors, arm=np.resize(["a", "b"], 240), donor=donors, depth=cells // 120)
    compare_arms(adata, within="depth")
    return adata


@pytest.fixture
def adata(_compared_adata):
    return _compared_adata.copy()


def test_every_selected_cell_is_in_one_sample(adata):
    table = scp.get.replicates(adata, "arm").rename(columns={"depth": "s", "group_depth": "depth"})
    excluded = table[table["is_excluded"]]
    assert excluded["donor"].isna().all()
    assert excluded["reason"].tolist() == ["missing_label"] * 2
    assert excluded["n_cells"].sum() == 4
    expected = adata.obs.groupby(["depth", "arm", "donor"], observed=True)["s"].agg(["size", "mean"])
    np.testing.assert_allclose(table.loc[~table["is_excluded"], ["n_cells", "s"]], expected)


def test_sample_means_average_to_the_means_of_the_comparison(adata):
    gene = adata.var_names[7]
    table = scp.get.replicates(adata, "arm", gene).query("not is_excluded")
    assert table["normalization_factor"].max() > 3 * table["normalization_factor"].min()
    weights = table["n_cells"] * table["depth"] * table["normalization_factor"]
    keys = [table["group_depth"], table["arm"]]
    means = (table["mean"] * weights).groupby(keys).sum() / weights.groupby(keys).sum()
    expected = scp.get.group_comparison(adata, "arm").set_index("gene").loc[gene, ["mean_reference", "mean_group"]]
    np.testing.assert_allclose(means, expected.to_numpy(float).ravel())


def test_standard_error_is_the_sandwich_estimate(adata):
    row = scp.get.replicates(adata, "arm", [9, 2]).iloc[-1]
    cells = adata[(adata.obs["donor"] == "z") & (adata.obs["arm"] == "b") & (adata.obs["depth"] == 1)]
    size_factors = cells.obs["s"].to_numpy()
    fit = sm.WLS(cells.X[:, 2].toarray().ravel(), size_factors, weights=1 / size_factors).fit(cov_type="HC1")
    scale = adata.obs["s"].median() / row["normalization_factor"]
    assert [row["mean"], row["mean_se"]] == pytest.approx([fit.params[0] * scale, fit.bse[0] * scale])


@pytest.mark.parametrize("storage", ["zarr", "lazy", "csc"])
def test_table_is_preserved_by_saving_reordering_and_tiling(adata, tmp_path, monkeypatch, storage):
    expected = scp.get.replicates(adata, "arm", adata.var_names[[9, 2]])
    adata = round_trip(adata[::-1, 1:12].copy(), tmp_path, "zarr" if storage == "zarr" else "h5ad")
    if storage == "lazy":
        adata = ad.experimental.read_lazy(tmp_path / "saved.h5ad")
    elif storage == "csc":
        adata.X = adata.X.tocsc()
    monkeypatch.setattr(tiles, "TILE_NONZEROS", 200)
    pd.testing.assert_frame_equal(scp.get.replicates(adata, "arm", [8, 1]), expected)


def test_sample_that_lost_cells_has_no_mean(adata):
    expected = scp.get.replicates(adata, "arm", 3)
    expected.loc[expected["group_depth"] == "1", ["mean", "mean_se"]] = np.nan
    pd.testing.assert_frame_equal(scp.get.replicates(adata[:130].copy(), "arm", 3), expected)


def test_changed_counts_or_a_result_without_samples_raise(adata):
    adata.X = adata.X * 2
    with raises_input_error(hint=Hint.RERUN_TOOL):
        scp.get.replicates(adata, "arm", 3)
    del adata.uns["compare_groups_by_arm"]["samples"]
    with raises_input_error(hint=Hint.RERUN_TOOL):
        scp.get.replicates(adata, "arm")
