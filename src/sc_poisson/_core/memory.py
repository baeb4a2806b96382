"""The memory that is available to this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from .errors import InputError, Message
from .hints import Hint

CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller, for cgroups v2 and v1: the limit file, the usage file, and the key prefix in `memory.stat`.
CGROUP_NAMES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def check_memory(byte_count: int, description: Message, hint: Hint) -> None:
    """Raise InputError if `byte_count` exceeds the memory that the machine, its cgroups and its ulimits allow."""
    available_bytes = max(0, min([psutil.virtual_memory().available, *_iter_cgroup_bytes(), *_iter_ulimit_bytes()]))
    if byte_count > available_bytes:
        raise InputError(
            t"{description} needs {byte_count / 1e9:,.1f} GB of memory, and {available_bytes / 1e9:,.1f} GB "
            t"is available.",
            hint=hint,
        )


def _iter_cgroup_bytes() -> Iterator[int]:
    """Yield the bytes available under each memory limit of this process's cgroup and its ancestors."""
    for line in CGROUP_MEMBERSHIP_PATH.read_text().splitlines() if CGROUP_MEMBERSHIP_PATH.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in CGROUP_NAMES:
            continue
        limit_file, usage_file, prefix = CGROUP_NAMES[controller]
        group_path = Path(group.lstrip("/"))
        for directory in (CGROUP_ROOT / controller / level for level in (group_path, *group_path.parents)):
            with suppress(OSError, ValueError):  # a hidden level, or a limit of "max"
                free_bytes = int((directory / limit_file).read_text()) - int((directory / usage_file).read_text())
                statistics = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                # The page cache counts as usage, but is reclaimable.
                yield free_bytes + sum(
                    int(statistics.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive")
                )


def _iter_ulimit_bytes() -> Iterator[int]:
    if psutil.LINUX:
        process = psutil.Process()
        memory = process.memory_info()
        for resource, used_bytes in ((psutil.RLIMIT_AS, memory.vms), (psutil.RLIMIT_DATA, memory.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                yield limit - used_bytes
