"""Counts in files and in dask give the in-memory results. Tiles are small, so that many are merged."""

import io

import anndata as ad
import dask.array as da
import numpy as np
import pytest
import simulate as sim
import zarr
from helpers import assert_input_error, assert_same_fit, compiled, fit_models, raises_input_error, to_dense
from scipy import sparse
from tqdm import tqdm

import sc_poisson as scp
from sc_poisson._counts.store import Store
from sc_poisson._counts.values import as_counts

GOODNESS_OF_FIT_COLUMNS = ["gof_statistic", "depth_pval"]


@pytest.fixture(scope="module")
def reference_adata():
    return sim.simulate_gene_panel(100)[:, [1, 2, 3, 6]].copy()


def run_tools(adata, **options):
    table = fit_models(adata, **{"models": "point_gamma", **options})
    # A parametric model has one maximum, whereas mixtures of nearly equal likelihood can have different posteriors.
    scp.tl.posterior_mean(adata, model="point_gamma", groupby=options.get("groupby"))
    scp.tl.goodness_of_fit(adata, model="gamma", groupby=options.get("groupby"))
    suffix = "_by_type" if "groupby" in options else ""
    return (
        table,
        to_dense(adata.layers[f"posterior_mean{suffix}"]),
        [np.asarray(adata.var[name + suffix]) for name in GOODNESS_OF_FIT_COLUMNS],
    )


def assert_same_results(actual, expected):
    assert_same_fit(actual[0], expected[0])
    np.testing.assert_allclose(actual[1], expected[1], rtol=1e-3)
    np.testing.assert_allclose(actual[2], expected[2], atol=1e-3)


@pytest.fixture
def use_small_tiles(monkeypatch):
    def set_tile_size(nonzeros=20):
        monkeypatch.setattr("sc_poisson._counts.tiles.TILE_NONZEROS", nonzeros)
        for name in ("store.DENSE_PARTITION_SIZE", "store.MAX_SPARSE_PARTITION_SIZE", "layers.LAZY_CHUNK_ENTRIES"):
            monkeypatch.setattr(f"sc_poisson._counts.{name}", 6 * nonzeros)
        monkeypatch.setattr("sc_poisson._counts.store.MAX_BATCH_RECORDS", 3 * nonzeros)
        monkeypatch.setattr("sc_poisson._expression.single_gene.fitting.FAN_IN", 2)

    return set_tile_size


def convert_storage(reference_adata, storage, layout, directory):
    adata = reference_adata.copy()
    adata.X = {"csr": sparse.csr_matrix, "csc": sparse.csc_matrix, "dense": to_dense}[layout](adata.X)
    if storage == "dask":
        chunks = {"csr": (30, -1), "csc": (-1, 1), "dense": (45, 3)}[layout]
        adata.X = da.from_array(adata.X, chunks, asarray=False)
    elif storage == "lazy zarr":
        adata.write_zarr(directory / "a.zarr")
        return ad.experimental.read_lazy(directory / "a.zarr")
    elif storage != "memory":
        adata.write_h5ad(directory / "a.h5ad")
        return (
            ad.read_h5ad(directory / "a.h5ad", backed="r")
            if storage == "backed"
            else ad.experimental.read_lazy(directory / "a.h5ad")
        )
    return adata


@pytest.mark.parametrize("layout", ["csr", "csc", "dense"])
@pytest.mark.parametrize("storage", ["memory", "backed", "lazy h5ad", "lazy zarr", "dask"])
def test_every_storage_gives_the_in_memory_results(reference_adata, storage, layout, tmp_path, use_small_tiles):
    expected = run_tools(reference_adata.copy())
    use_small_tiles()
    adata = convert_storage(reference_adata, storage, layout, tmp_path)
    assert_same_results(run_tools(adata), expected)
    assert isinstance(adata.layers["posterior_mean"], da.Array) == (storage not in ("memory", "backed"))
    assert "loglik_point_gamma" not in fit_models(adata, models="gamma")
    assert "loglik_point_gamma" not in adata.var.columns


@pytest.mark.parametrize("design", [{"groupby": "type", "batch_key": "batch"}, {"covariates": "z"}], ids=str)
@pytest.mark.parametrize(("storage", "layout"), [("lazy zarr", "csr"), ("dask", "csc"), ("backed", "csr")])
def test_designs_give_the_in_memory_results(reference_adata, storage, layout, design, tmp_path, use_small_tiles):
    expected = run_tools(reference_adata.copy(), **design)
    use_small_tiles()
    assert_same_results(run_tools(convert_storage(reference_adata, storage, layout, tmp_path), **design), expected)


@pytest.mark.parametrize("layout", ["csr", "csc", "dense"])
def test_error_identifies_an_invalid_value_in_a_later_partition(reference_adata, layout, tmp_path, use_small_tiles):
    values = to_dense(reference_adata.X)
    values[91, 2] = -1
    use_small_tiles(5)
    adata = convert_storage(sim.make_adata(values, 1.0), "memory", layout, tmp_path)
    assert_input_error(adata, values=["91", "g2", -1], size_factors="s")


def test_progress_total_is_the_number_of_dask_tasks_that_run(monkeypatch):
    bar = tqdm(file=io.StringIO(), disable=False)
    monkeypatch.setattr("sc_poisson._counts.store.create_progress_bar", lambda *_: bar)
    store = Store(da.from_array(np.ones((10, 6)), 2))
    store.compute([store.read(slice(0, 4), np.arange(4), as_counts)], "reading")
    assert bar.total == bar.n == 5  # one per chunk that is read, and one to stack them


def test_tiles_are_thinned_with_independent_draws(use_small_tiles):
    adata = sim.make_adata(np.full((12, 10), 100), 1000.0)
    use_small_tiles()
    scp.pp.thin(adata, size_factors="s")
    assert len(np.unique(to_dense(adata.layers["train"]), axis=0)) == adata.n_obs


@compiled
def test_many_merges_lose_no_accuracy(use_small_tiles):
    adata = sim.simulate_gene_panel(50_000)
    expected = fit_models(adata)
    use_small_tiles(1000)
    assert_same_fit(fit_models(adata), expected)


def test_a_lazy_layer_is_written_block_by_block(reference_adata, tmp_path, use_small_tiles):
    use_small_tiles()
    adata = convert_storage(reference_adata, "lazy zarr", "csr", tmp_path)
    expected = run_tools(adata)[1]
    ad.io.write_elem(zarr.open_group(tmp_path / "out.zarr", mode="w"), "layer", adata.layers["posterior_mean"])
    assert adata.layers["posterior_mean"].numblocks[0] > 1
    np.testing.assert_array_equal(zarr.open_group(tmp_path / "out.zarr")["layer"][:], expected)


def test_backed_file_supports_copy_and_its_view_raises(reference_adata, tmp_path):
    backed = convert_storage(reference_adata, "backed", "csr", tmp_path)
    copy = scp.tl.compare_models(backed, size_factors="s", models="gamma", copy=True)
    assert "loglik_gamma" not in backed.var
    assert_same_fit(copy.var, fit_models(reference_adata.copy(), models="gamma"))
    with raises_input_error("copy"):
        fit_models(backed[:50], models="gamma")


@compiled
def test_cluster_of_two_processes_gives_the_in_memory_results(tmp_path, use_small_tiles):
    from distributed import Client, LocalCluster, get_task_stream

    reference_adata = sim.simulate_gene_panel(3000)
    expected = run_tools(reference_adata.copy(), models=None)
    use_small_tiles(2000)
    adata = convert_storage(reference_adata, "lazy zarr", "csr", tmp_path)
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster), get_task_stream() as stream:
        assert_same_results(run_tools(adata, models=None), expected)
    assert len({task["worker"] for task in stream.data}) == 2
    assert any("summarise" in str(task["key"]) for task in stream.data)
