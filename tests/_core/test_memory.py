"""The memory limits of cgroups and ulimits."""

from types import SimpleNamespace

import psutil
import pytest
from helpers import raises_input_error

from sc_poisson._core import memory
from sc_poisson._core.hints import Hint

GB = 10**9


@pytest.mark.parametrize(
    ("membership", "directory", "names", "unlimited"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", ""), "max"),
        ("0::/outside/the/container", ".", ("memory.max", "memory.current", ""), "max"),
        ("4:memory:/job/step\n0::/", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"), 2**63),
    ],
)
def test_check_memory_respects_cgroups(tmp_path, monkeypatch, membership, directory, names, unlimited):
    limit, usage, prefix = names
    for level, value in ((tmp_path / directory, 3 * GB), (tmp_path / directory / "step", unlimited)):
        level.mkdir(parents=True, exist_ok=True)
        (level / limit).write_text(f"{value}\n")
        (level / usage).write_text(f"{2 * GB}\n")
        (level / "memory.stat").write_text(f"{prefix}inactive_file {GB // 4}\n{prefix}active_file {GB // 4}\n")
    (tmp_path / "membership").write_text(membership)
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "CGROUP_MEMBERSHIP_PATH", tmp_path / "membership")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))
    memory.check_memory(GB, "A layer", Hint.USE_LAZY_LAYER)
    with raises_input_error(hint=Hint.USE_LAZY_LAYER, values=[1.5]):
        memory.check_memory(2 * GB, "A layer", Hint.USE_LAZY_LAYER)


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces these limits")
@pytest.mark.parametrize(("name", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_check_memory_respects_ulimits(name, used):
    process = psutil.Process()
    resource = getattr(psutil, name)
    before = process.rlimit(resource)
    process.rlimit(resource, (getattr(process.memory_info(), used) + GB // 5, before[1]))
    try:
        memory.check_memory(GB // 10, "A layer", Hint.USE_LAZY_LAYER)
        with raises_input_error(values=[pytest.approx(0.2, abs=0.05)]):
            memory.check_memory(GB // 2, "A layer", Hint.USE_LAZY_LAYER)
    finally:
        process.rlimit(resource, before)
