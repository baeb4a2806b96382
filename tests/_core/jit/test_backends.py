"""The choice between the tuned and the stock compiler."""

import os
import subprocess
import sys

import numba
import pytest
from helpers import compiled

from sc_poisson._core.jit import decorators

SCRIPT = """
import sys
import numba, numpy as np
from numba.core import caching, typed_passes
if sys.argv[1] == "stock":
    # A future release, in which a private name that the tuned compiler imports is gone.
    numba.__version__ = "0.999.0"
    del typed_passes.NopythonRewrites
if sys.argv[2] == "read_only":
    caching.CacheImpl._locator_classes = []
import sc_poisson
from sc_poisson._core import jit
from sc_poisson._core.jit import interrupts, simd

@jit.scalar
def square(x):
    return x * x

@jit.nonallocating
def sum_squares(values):
    jit.noinline()
    return square(simd.sum_lanes(2.0 * simd.load(values, 0)))

@jit.kernel
def run(values):
    interrupts.check_interrupt()
    return sum_squares(values)

print(jit.decorators.backend.__name__.rpartition(".")[2], run(np.arange(4.0)), run.stats.cache_hits.total())
"""


@compiled
@pytest.mark.parametrize(
    ("backend", "directory_mode", "expected_hits"),
    [("tuned", "writable", [0, 1]), ("stock", "writable", [0, 1]), ("stock", "read_only", [0])],
)
def test_backend_compiles_and_caches(tmp_path, backend, directory_mode, expected_hits):
    if backend == "tuned" and numba.version_info.short not in decorators.TESTED_NUMBA_VERSIONS:
        pytest.skip("the tuned compiler was not tested with this Numba")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for hit_count in expected_hits:
        output = subprocess.check_output([sys.executable, script, backend, directory_mode], env=environment, text=True)
        assert output.split() == [backend, "144.0", str(hit_count)]


@compiled
def test_other_numba_code_is_unaffected():
    @numba.experimental.jitclass([("x", numba.float64)])
    class Box:
        def __init__(self):
            self.x = 1.0

    assert Box().x == 1
