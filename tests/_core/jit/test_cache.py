"""The kernel cache of the tuned compiler."""

import os

import numba
import pytest
from helpers import compiled

from sc_poisson._core.jit import decorators, kernel

pytestmark = [
    compiled,
    pytest.mark.skipif(not decorators.backend.__name__.endswith("tuned"), reason="this Numba uses its stock cache"),
]


@pytest.fixture
def create_kernel(tmp_path, monkeypatch):
    """Create the same kernel repeatedly, as later processes would, with its cache in `tmp_path`."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    def create():
        def double(x):
            return 2 * x

        return kernel(double)

    return create


def zero_machine_code(content):
    """Overwrite a part of the machine code, so that the file still unpickles."""
    start = max(content.find(b"\x7fELF"), 0) + 64
    return content[:start] + bytes(64) + content[start + 64 :]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("corrupt", [lambda _: b"", lambda content: content[:100], zero_machine_code])
def test_corrupt_cache_is_recompiled_and_repaired(create_kernel, tmp_path, suffix, corrupt):
    create_kernel()(1)
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(corrupt(path.read_bytes()))
    for hits in (0, 1):
        double = create_kernel()
        assert double(2) == 4
        assert double.stats.cache_hits.total() == hits


def test_partial_save_on_a_full_disk_never_loads_other_code(create_kernel, tmp_path, monkeypatch):
    def replace_only_the_index(source, target, replace=os.replace):
        if target.endswith(".nbc"):
            raise OSError(28, "No space left on device")
        replace(source, target)

    create_kernel()(1)
    next(tmp_path.rglob("*.nbi")).unlink()
    monkeypatch.setattr(os, "replace", replace_only_the_index)
    # The second time, the index points to the code for integers.
    assert [create_kernel()(0.25) for _ in range(2)] == [0.5, 0.5]
