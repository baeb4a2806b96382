"""The inputs and the stored results of `correlate_genes`."""

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import simulate as sim
from helpers import assert_input_error, raises_input_error, round_trip
from statsmodels.stats.multitest import multipletests

import sc_poisson as scp
from sc_poisson._core.hints import Hint

VALUES = ("shrunk", "unshrunk", "pval", "qval")
N_CELLS = 240


@pytest.fixture
def adata():
    """Genes g0 to g4 are correlated in the type "a/1" only, g5 to g19 are independent, and the others are constant."""
    rng = np.random.default_rng(0)
    types = rng.choice(["a/1", "b"], N_CELLS)
    expression = np.ones((N_CELLS, 40))
    expression[:, :20] = rng.gamma(2, 0.5, (N_CELLS, 20))
    expression[types == "a/1", :5] = expression[types == "a/1", :1]
    size_factors = sim.draw_size_factors(N_CELLS, rng)
    counts = rng.poisson(expression * size_factors[:, None] / 400)
    counts[200, 30] = 90
    return sim.make_adata(counts, size_factors, type=types, batch=rng.integers(3, size=N_CELLS))


def assert_same_correlations(actual, expected, genes=None, **options):
    for value in VALUES:
        tables = [scp.get.correlations(adata, genes, value=value, **options) for adata in (actual, expected)]
        pd.testing.assert_frame_equal(
            *tables, check_names=False, check_index_type=False, check_column_type=False, atol=0.002, rtol=0.02
        )


def test_each_group_matches_its_own_call(adata):
    adata.obs["sample"] = adata.obs["type"] + adata.obs["batch"].astype(str)  # nested in the groups
    scp.tl.correlate_genes(adata, groupby="type", batch_key="sample")
    for label, expected_correlation in (("a/1", 1), ("b", 0)):
        subset = adata[adata.obs["type"] == label].copy()
        scp.tl.correlate_genes(subset, batch_key="batch")
        table = scp.get.correlations(adata, group=label)
        pd.testing.assert_frame_equal(table, scp.get.correlations(subset))
        assert table.loc["g1", "g3"] == pytest.approx(expected_correlation, abs=0.2)


@pytest.mark.parametrize("storage", ["backed", "lazy", "dask rows", "dask columns"])
def test_streamed_counts_give_the_in_memory_results(adata, storage, tmp_path, monkeypatch):
    path = tmp_path / "input.h5ad"
    adata.write_h5ad(path)
    streamed = ad.experimental.read_lazy(path) if storage == "lazy" else ad.read_h5ad(path, backed="r")
    if storage.startswith("dask"):
        streamed = adata.copy()
        streamed.X = da.from_array(adata.X.toarray(), (70, -1) if storage == "dask rows" else (-1, 25))
    options = {"groupby": "type", "batch_key": "batch", "n_top_genes": 35}
    scp.tl.correlate_genes(adata, **options)
    for name, value in {"MAX_TILE_CELLS": 80, "MAX_CHUNK_CELLS": 30, "MAX_TILES_PER_GRAPH": 2}.items():
        monkeypatch.setattr(f"sc_poisson._inference.correlations.reader.{name}", value)
    scp.tl.correlate_genes(streamed, **options)
    assert_same_correlations(streamed, adata, group="a/1")


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_results_survive_subsetting_and_a_round_trip(adata, suffix, tmp_path):
    scp.tl.correlate_genes(adata, groupby="type")
    genes = ["g7", "g3", "g0", "g39"]
    assert_same_correlations(round_trip(adata[::2, genes].copy(), tmp_path, suffix), adata, genes, group="a/1")
    if suffix == "zarr":
        assert_same_correlations(ad.experimental.read_lazy(tmp_path / "saved.zarr"), adata, genes, group="b")


def test_results_raise_for_foreign_cells(adata):
    other = adata[:50].copy()
    other.obs_names = "other" + other.obs_names
    for part in (adata, other):
        scp.tl.correlate_genes(part)
    with raises_input_error(hint=Hint.RERUN_TOOL):
        scp.get.correlations(ad.concat([adata, other], merge="first", uns_merge="first"))


def test_most_informative_genes_are_selected(adata):
    scp.tl.correlate_genes(adata, n_top_genes=21, mask_var=adata.var_names != "g6")
    selected = set(scp.get.correlations(adata).index)
    assert len(selected) == 21
    assert selected & set(adata.var_names[:20]) == set(adata.var_names[:20]) - {"g6"}
    with raises_input_error("genes", values=["'g6'", 21]):
        scp.get.correlations(adata, ["g0", "g6"])


def test_qvalues_are_over_all_tested_pairs(adata):
    adata.X = adata.X.toarray() * (adata.var_names != "g39")
    scp.tl.correlate_genes(adata)
    pvalues, qvalues, estimates = (scp.get.correlations(adata, value=value) for value in ("pval", "qval", "shrunk"))
    pairs = np.triu_indices(39, 1)
    expected = multipletests(pvalues.to_numpy()[pairs], method="fdr_bh")[1]
    np.testing.assert_allclose(qvalues.to_numpy()[pairs], expected)
    assert scp.get.correlations(adata, ["g9", "g1"], value="qval").iloc[0, 1] == qvalues.loc["g1", "g9"]
    assert pvalues["g39"].isna().all()
    assert estimates["g39"].iloc[:39].isna().all()


@pytest.mark.parametrize("n_detected_genes", [0, 1, 2])
def test_two_genes_are_correlated_if_both_have_counts(adata, n_detected_genes):
    adata.X = adata.X.toarray() * (np.arange(40) >= 2 - n_detected_genes)
    scp.tl.correlate_genes(adata, mask_var=np.arange(40) < 2, mask_obs=adata.obs["type"] == "a/1")
    correlation = scp.get.correlations(adata).iloc[0, 1]
    assert correlation > 0.8 if n_detected_genes == 2 else np.isnan(correlation)


def test_group_is_validated_and_selects_the_result(adata):
    scp.tl.correlate_genes(adata)
    with raises_input_error("group", values=["b"]):
        scp.get.correlations(adata, group="b")
    adata.obs["size"] = np.where(np.arange(N_CELLS) < 5, "small", "b")
    for groupby in ("type", "size"):
        scp.tl.correlate_genes(adata, groupby=groupby)
    with raises_input_error("groupby", values=["by_type", "by_size"]):
        scp.get.correlations(adata, group="b")
    for group in ("small", "absent"):
        with raises_input_error("group", values=[group]):
            scp.get.correlations(adata, group=group)
    assert scp.get.correlations(adata, group="b", groupby="type").loc["g0", "g1"] < 0.2
    assert scp.get.correlations(adata, group="a/1").loc["g0", "g1"] > 0.8
    with raises_input_error("value"):
        scp.get.correlations(adata, value="pearson")


@pytest.mark.parametrize(
    ("parameter", "options"),
    [
        ("n_top_genes", {"n_top_genes": 1}),
        ("mask_var", {"mask_var": np.arange(40) == 0}),
        ("batch_key", {"batch_key": "absent"}),
        ("groupby", {"batch_key": "obs.index"}),
        ("groupby", {"mask_obs": np.arange(N_CELLS) < 10}),
    ],
)
def test_invalid_input_raises(adata, parameter, options):
    assert_input_error(adata, scp.tl.correlate_genes, parameter=parameter, **options)


def test_memory_is_checked_before_estimation():
    wide = sim.make_adata(np.random.default_rng(0).poisson(1, (12, 1000)), np.ones(12))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sc_poisson._core.memory._iter_ulimit_bytes", lambda: [20_000_000])
        assert_input_error(wide, scp.tl.correlate_genes, hint=Hint.REDUCE_FIT_COUNT, values=[1000], size_factors="s")
