"""Multi-gene results are equal for every storage format of the input, and after saving or subsetting."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import anndata as ad
import numpy as np
import pytest
from helpers import compute_posterior_layers
from planted import MODELS, parametrize_low_rank_models, simulate_low_rank
from scipy import sparse

import sc_poisson as scp
from sc_poisson._counts import chunks

pytestmark = pytest.mark.usefixtures("allow_small_panels")

STORAGE_FORMATS = ["dense", "csc", "backed", "lazy h5ad", "lazy zarr", "dask by cell", "dask by gene"]
FAST_OPTIONS = {"n_comps": 2, "max_iter": 3, "rng": 0}


@pytest.fixture
def small_tiles(monkeypatch):
    """Split a small matrix into several reads and tasks, which exceed the capacity of the cache."""
    for name, value in {"TILE_ENTRIES": 120, "MAX_CHUNK_CELLS": 6, "MAX_CACHE_BYTES": 250}.items():
        monkeypatch.setattr(chunks, name, value)


def save_and_open(adata, directory, suffix, *, lazy=False):
    path = directory / f"saved.{suffix}"
    getattr(adata, f"write_{suffix}")(path)
    return open_file(path, lazy=lazy)


def open_file(path, *, lazy):
    if lazy:
        pytest.importorskip("xarray")
        return ad.experimental.read_lazy(path)
    return getattr(ad, f"read_{path.suffix[1:]}")(path)


def convert_storage(adata, storage_format, directory):
    adata = ad.AnnData(adata.X, obs=adata.obs, var=adata.var)
    if storage_format == "backed":
        adata.write_h5ad(directory / "backed.h5ad")
        return ad.read_h5ad(directory / "backed.h5ad", backed="r")
    if storage_format.startswith("lazy"):
        return save_and_open(adata, directory, storage_format.split()[1], lazy=True)
    if storage_format.startswith("dask"):
        da = pytest.importorskip("dask.array")
        adata.X = da.from_array(adata.X.toarray(), (7, -1) if storage_format.endswith("cell") else (-1, 4))
    else:
        adata.X = adata.X.toarray().astype(np.float32) if storage_format == "dense" else adata.X.tocsc()
    return adata


def compute_posterior_mean(adata, model="low_rank", **options):
    layers = compute_posterior_layers(adata.copy() if adata.is_view else adata, model, **options)
    return np.asarray(layers["posterior_mean"])


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("storage_format", STORAGE_FORMATS)
def test_every_storage_format_gives_the_same_results(storage_format, tmp_path):
    baseline = simulate_low_rank(noise="gamma")
    converted = convert_storage(baseline, storage_format, tmp_path)
    for adata in (baseline, converted):
        scp.tl.low_rank(adata, **FAST_OPTIONS, noise="point_gamma", batch_key="batch")
        scp.tl.low_rank(adata, **FAST_OPTIONS, mask_var=np.arange(10) > 0)
        scp.pp.thin(adata, rng=0)
    assert "low_rank_pi" not in converted.var.columns
    np.testing.assert_array_equal(converted.obsm["X_low_rank"], baseline.obsm["X_low_rank"])
    np.testing.assert_array_equal(converted.uns["low_rank"]["trace"], baseline.uns["low_rank"]["trace"])
    np.testing.assert_allclose(compute_posterior_mean(converted), compute_posterior_mean(baseline), rtol=1e-6)
    train = converted.layers["train"]
    assert hasattr(train, "compute") == storage_format.startswith(("lazy", "dask"))
    train = train.compute() if hasattr(train, "compute") else train
    assert (train != baseline.layers["train"]).nnz == 0


@pytest.mark.compiled
@parametrize_low_rank_models
def test_results_are_bitwise_equal_for_any_thread_count(model):
    adata = simulate_low_rank(3500, 30, **model)
    with ThreadPoolExecutor(2) as executor:
        serial, parallel = executor.map(
            lambda n: scp.tl.low_rank(adata, **FAST_OPTIONS, **model, n_jobs=n, copy=True), (1, 3)
        )
    np.testing.assert_array_equal(serial.obsm["X_low_rank"], parallel.obsm["X_low_rank"])
    np.testing.assert_array_equal(serial.varm["low_rank"], parallel.varm["low_rank"])
    assert serial.uns["low_rank"]["loglik"] == parallel.uns["low_rank"]["loglik"]


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["nmf", "nb_glmpca"])
def test_no_dense_matrix_is_allocated(name):
    counts = sparse.random_array((16_000, 2000), density=0.005, format="csr", rng=0).ceil()
    adata = ad.AnnData(counts)
    scp.tl.low_rank(adata[:100].copy(), **FAST_OPTIONS, **MODELS[name])
    tracemalloc.start()
    scp.tl.low_rank(adata, **FAST_OPTIONS, **MODELS[name], n_jobs=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < adata.n_obs * adata.n_vars  # one byte per entry


@pytest.fixture(scope="module", params=["h5ad", "zarr"])
def saved_fits(request, tmp_path_factory, allow_small_panels):
    """Fits of each kind under the keys a, b and c, and the file that contains them."""
    adata = simulate_low_rank(12, 6)
    path = tmp_path_factory.mktemp("fits") / f"saved.{request.param}"
    fits = {"a": MODELS["nmf"], "b": MODELS["hpf"], "c": {"noise": "point_gamma", "batch_key": "batch"}}
    for key, model in fits.items():
        scp.tl.low_rank(adata, **FAST_OPTIONS, **model, key_added=key)
    scp.tl.compare_low_rank(adata, 1, models={"a/b": {"max_iter": 2}}, n_splits=1, rng=0)
    getattr(adata, f"write_{request.param}")(path)
    return adata, path


@pytest.mark.parametrize("lazy", [False, True])
def test_fits_survive_saving(saved_fits, lazy):
    adata, path = saved_fits
    new_cells = simulate_low_rank(3, 6, seed=1)
    loaded = open_file(path, lazy=lazy)
    for key in "abc":
        np.testing.assert_array_equal(compute_posterior_mean(loaded, key=key), compute_posterior_mean(adata, key=key))
        expected, actual = (scp.tl.project(new_cells, reference, key=key, copy=True) for reference in (adata, loaded))
        np.testing.assert_array_equal(expected.obsm[f"{key}_X_low_rank"], actual.obsm[f"{key}_X_low_rank"])
        assert len(scp.pl.convergence(loaded, key=key, show=False)[0].lines[0].get_ydata()) == 3
    assert scp.pl.compare_low_rank(loaded, show=False).get_legend().texts[0].get_text() == "a/b"


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_autoencoder_survives_saving_and_subsetting(suffix, tmp_path):
    pytest.importorskip("torch")
    adata = simulate_low_rank()
    scp.tl.autoencoder(adata, 2, batch_key="batch", n_hidden=8, max_epochs=2, rng=0)
    loaded = save_and_open(adata, tmp_path, suffix)
    expected = compute_posterior_mean(adata, "autoencoder")[5:, ::-2]
    np.testing.assert_allclose(compute_posterior_mean(loaded[5:, ::-2], "autoencoder"), expected, rtol=1e-6)
    projected = scp.tl.project(simulate_low_rank(), loaded, model="autoencoder", copy=True)
    np.testing.assert_allclose(projected.obsm["X_autoencoder"], adata.obsm["X_autoencoder"], atol=1e-5)


@pytest.mark.parametrize("model", [MODELS["nbmf"], {"batch_key": "batch", "covariates": "age"}])
def test_a_subset_contains_the_fit_of_its_cells_and_genes(model):
    adata = simulate_low_rank(noise="gamma")
    cells = [20, 3, 11]
    genes = [7, 0, 4]
    scp.tl.low_rank(adata, **FAST_OPTIONS, **model, mask_var=np.arange(10) > 0)
    np.testing.assert_allclose(
        compute_posterior_mean(adata[cells][:, genes]), compute_posterior_mean(adata)[cells][:, genes], rtol=1e-6
    )


def test_a_refit_removes_stale_slots_and_preserves_other_keys():
    adata = simulate_low_rank()
    fresh = simulate_low_rank()
    for target in (adata, fresh):
        scp.tl.low_rank(target, **FAST_OPTIONS, noise=None, key_added="k")
    scp.tl.low_rank(adata, **FAST_OPTIONS, noise="point_gamma", batch_key="batch")
    for target in (adata, fresh):
        scp.tl.low_rank(target, **FAST_OPTIONS, **MODELS["nmf"])
    for attribute in ("obs", "var", "obsm", "varm", "uns"):
        assert set(getattr(adata, attribute).keys()) == set(getattr(fresh, attribute).keys())
    assert adata.uns["k_low_rank"]["params"]["link"] == "log"


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
def test_neither_a_view_nor_a_copy_changes_the_parent():
    adata = simulate_low_rank()
    view = adata[:20]
    assert scp.tl.low_rank(view, **FAST_OPTIONS) is None
    assert view.obsm["X_low_rank"].shape == (20, 2)
    assert "low_rank" in scp.tl.low_rank(adata, **FAST_OPTIONS, copy=True).uns
    assert (list(adata.uns), list(adata.obsm), list(adata.var)) == ([], ["truth"], ["phi", "pi"])
