"""A table of few genes in many groups needs little memory, and is read like a complete one."""

import tracemalloc
from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import assert_input_error, compiled, round_trip
from scipy import sparse

import sc_poisson as scp
from sc_poisson._core.hints import Hint

pytestmark = [compiled, pytest.mark.usefixtures("allow_small_panels")]

SELECTED_GENES = [1, 4, 6]
READERS = (scp.get.model_comparison, scp.get.fraction_expressing, scp.get.group_comparison)


def simulate_groups(group_count, gene_count):
    """Simulate counts of the first 8 genes, all of which are dominant."""
    rng = np.random.default_rng(0)
    counts = sparse.csr_matrix(rng.poisson(rng.gamma(4, 2, (12 * group_count, 8))))
    counts.resize((12 * group_count, gene_count))
    adata = ad.AnnData(counts)
    adata.obs["group"] = pd.Categorical(np.arange(adata.n_obs) % group_count).rename_categories(str)
    adata.obs["arm"] = pd.Categorical(np.where(np.arange(adata.n_obs) < adata.n_obs // 2, "a", "b"))
    return adata


def fit_selected_genes(adata):
    mask_var = np.isin(np.arange(adata.n_vars), SELECTED_GENES)
    scp.tl.compare_models(adata, groupby="group", mask_var=mask_var)
    scp.tl.fraction_expressing(adata, groupby="group", mask_var=mask_var)
    scp.tl.compare_groups(adata, "group", reference="0", replicate_key=None, mask_var=mask_var)
    scp.tl.goodness_of_fit(adata, groupby="group")
    return adata


@pytest.fixture(scope="module")
def compact_adata(allow_small_panels):
    return fit_selected_genes(simulate_groups(3, 8))


def test_memory_does_not_grow_with_unselected_genes(compact_adata):
    group_count = 60
    gene_count = 40_000
    adata = simulate_groups(group_count, gene_count)
    options = {"groupby": "group", "show": False}
    calls = [
        fit_selected_genes,
        partial(scp.get.model_comparison, groupby="group"),
        partial(scp.pl.distribution, genes=1, groups="1", **options),
        partial(scp.pl.mean_dispersion, groups="1", **options),
    ]
    tracemalloc.start()
    try:
        for call in calls:
            tracemalloc.reset_peak()
            initial_bytes = tracemalloc.get_traced_memory()[0]
            call(adata)
            assert tracemalloc.get_traced_memory()[1] - initial_bytes < 8 * gene_count * group_count, call
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("storage", ["zarr", "lazy"])
def test_a_saved_subset_equals_a_table_of_all_genes(compact_adata, storage, tmp_path, monkeypatch):
    assert "rows" in compact_adata.uns["compare_models_by_group"]
    monkeypatch.setattr("sc_poisson._anndata.storage.tables._is_compact", lambda *_: False)
    expected = fit_selected_genes(simulate_groups(3, 8))[::2, [6, 0, 1]].copy()
    subset = round_trip(compact_adata[::2, [6, 0, 1]].copy(), tmp_path, "zarr" if storage == "zarr" else "h5ad")
    if storage == "lazy":
        pytest.importorskip("xarray")
        subset = ad.experimental.read_lazy(tmp_path / "saved.h5ad")
    for read in (*READERS, partial(scp.get.posterior, genes=[2, 0], model="verdict")):
        pd.testing.assert_frame_equal(read(subset, groupby="group"), read(expected, groupby="group"))
    actual_ax, expected_ax = (
        scp.pl.mean_dispersion(adata, groupby="group", groups="1", show=False) for adata in (subset, expected)
    )
    np.testing.assert_array_equal(actual_ax.collections[0].get_offsets(), expected_ax.collections[0].get_offsets())


def test_foreign_genes_raise_and_csv_export_works(compact_adata, tmp_path):
    compact_adata.write_csvs(tmp_path)
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "var.csv")["gof_pval_by_group"], compact_adata.var["gof_pval_by_group"]
    )
    parts = [compact_adata, simulate_groups(3, 8)]
    concatenated = ad.concat(parts, axis=1, join="outer", merge="first", uns_merge="first", index_unique="_")
    for read in READERS:
        assert_input_error(concatenated, read, hint=Hint.RERUN_TOOL, groupby="group")
