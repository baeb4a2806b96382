"""Wall time and peak memory of a call. The memory measurement needs Linux."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple


class ResourceUsage(NamedTuple):
    """The wall time of a call, the peak resident memory of the process, and the part of it that the call added."""

    seconds: float
    peak_megabytes: float
    added_megabytes: float


def _read_status_megabytes(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6


def measure_call(function: Callable[[], Any]) -> ResourceUsage:
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak resident memory
    initial_megabytes = _read_status_megabytes("VmRSS")
    start = perf_counter()
    function()
    seconds = perf_counter() - start
    peak_megabytes = _read_status_megabytes("VmHWM")
    return ResourceUsage(seconds, peak_megabytes, peak_megabytes - initial_megabytes)


def run_in_new_process[T](function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()
