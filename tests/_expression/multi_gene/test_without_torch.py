import subprocess
import sys

import pytest
from helpers import copy_contents, list_differences
from planted import simulate_low_rank

import sc_poisson as scp

pytestmark = pytest.mark.usefixtures("allow_small_panels")

SCRIPT = """
import sys, anndata, numpy, sc_poisson
sc_poisson.tl.low_rank(anndata.AnnData(numpy.eye(3) + 1), 1, max_iter=1, size_factors=[1, 1, 1])
assert "torch" not in sys.modules
"""


def test_other_models_never_import_torch():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)


def test_autoencoder_raises_import_error_that_names_the_extra(monkeypatch):
    adata = simulate_low_rank()
    original = adata.copy()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r"sc-poisson\[torch\]"):
        scp.tl.autoencoder(adata)
    assert not list_differences(copy_contents(adata), copy_contents(original))
    assert not adata.uns
