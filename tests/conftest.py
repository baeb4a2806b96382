import gc
import os
from functools import cache
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import pytest
import simulate
from helpers import MODELS

import sc_poisson as scp

plt.switch_backend("agg")


def pytest_sessionstart():
    # Numba, Matplotlib and zarr make millions of objects, and looking for cycles among them every 700 is slow.
    gc.set_threshold(100_000)


def pytest_runtest_setup(item):
    if os.environ.get("NUMBA_DISABLE_JIT") == "1" and item.get_closest_marker("compiled"):
        pytest.skip("needs the JIT")


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real data sets and reference values."""
    if "SC_POISSON_DATA" not in os.environ:
        pytest.skip("SC_POISSON_DATA does not name the directory of real data sets")
    return Path(os.environ["SC_POISSON_DATA"])


@pytest.fixture(scope="session")
def load_dataset(data_directory):
    """Load a fresh copy of a real data set by name."""
    read = cache(lambda name: ad.read_h5ad(data_directory / "data" / f"{name}.h5ad"))
    return lambda name: read(name).copy()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def allow_small_panels():
    """Accept the row sums of a few genes as size factors, so that matrices are small enough to fit without the JIT."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"MIN_GENES": 1, "MIN_MEDIAN_TOTAL": 0, "MAX_FEATURE_FRACTION": 1}.items():
            patch.setattr(f"sc_poisson._measurement.row_sums.{name}", value)
        yield


@pytest.fixture(scope="session")
def _simulated_adata():
    return simulate.simulate_gene_panel(120)


@pytest.fixture
def simulated_adata(_simulated_adata):
    """A small data set with one gene of each kind, and size factors in obs["s"]."""
    return _simulated_adata.copy()


@pytest.fixture(scope="session")
def _fitted_adata(_simulated_adata):
    adata = _simulated_adata.copy()
    scp.tl.compare_models(adata, size_factors="s", models=[*MODELS, "point_expfam"])
    scp.tl.compare_models(adata, size_factors="s", groupby="type")
    return adata


@pytest.fixture
def fitted_adata(_fitted_adata):
    """`simulated_adata` with all six models fitted, and five within obs["type"]."""
    return _fitted_adata.copy()
