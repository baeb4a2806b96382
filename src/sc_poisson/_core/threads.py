"""The thread pool that runs serial kernels over blocks."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from numbers import Integral
from typing import Any, Self

import joblib
import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from .errors import InputError, Parameter
from .log import create_progress_bar

BUFFERED_TASKS_PER_THREAD = 16  # so that one slow task does not idle the other threads


class _BlasLimiter:
    """Limits BLAS to one thread while any pool runs. The setting is global, so callers are counted."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._caller_count = 0
        self._limiter: Any = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if self._caller_count == 0:
                self._limiter = _get_controller().limit(limits=1, user_api="blas")
            self._caller_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._caller_count -= 1
                if self._caller_count == 0:
                    self._limiter.restore_original_limits()


_get_controller = cache(ThreadpoolController)
limit_blas_threads = _BlasLimiter()


@dataclass(frozen=True)
class Pool:
    """Runs tasks on threads and returns results in order, so that they do not depend on the thread count."""

    n_threads: int = 1

    @classmethod
    def from_n_jobs(cls, n_jobs: int | None) -> Self:
        """Interpret `n_jobs`: -1 is all cores, -2 all but one, and None the user's limit in Scanpy or all cores."""
        if n_jobs is None:
            n_jobs = _get_default_n_jobs()
        if not isinstance(n_jobs, Integral) or n_jobs == 0:
            raise InputError(t"{Parameter('n_jobs')} must be a nonzero integer or None, not {n_jobs!r}.")
        # The default backend reports one job inside a daemon process, such as a dask worker.
        with joblib.parallel_config(backend="threading"):
            return cls(joblib.effective_n_jobs(n_jobs))

    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], description: str | None = None
    ) -> list[Result]:
        """Apply `function` to every item, with a progress bar if there is a `description`."""
        return list(self.stream(function, items, description, buffer_size=BUFFERED_TASKS_PER_THREAD * self.n_threads))

    def stream[Item, Result](
        self,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        description: str | None = None,
        *,
        buffer_size: int = 1,
    ) -> Iterator[Result]:
        """Yield results in order, with at most `ahead` tasks pending, which bounds memory."""
        with limit_blas_threads(), create_progress_bar(description, len(items)) as bar:
            is_serial = self.n_threads == 1 or len(items) <= 1
            for result in map(function, items) if is_serial else self._map_on_threads(function, items, buffer_size):
                yield result
                del result
                bar.update()

    def _map_on_threads[Item, Result](
        self, function: Callable[[Item], Result], items: Sequence[Item], buffer_size: int
    ) -> Iterator[Result]:
        executor = ThreadPoolExecutor(min(self.n_threads, buffer_size), thread_name_prefix="sc_poisson")
        try:
            yield from executor.map(function, items, buffersize=buffer_size)
        finally:
            executor.shutdown(cancel_futures=True)


def _get_default_n_jobs() -> int:
    """Return `scanpy.settings.n_jobs` if the user set it, and otherwise -1: Scanpy's own default is at most 4."""
    if "scanpy" not in sys.modules and "SCANPY_N_JOBS" not in os.environ:
        return -1  # nothing can have set it, and importing Scanpy takes seconds
    from scanpy import settings

    return settings.n_jobs if "n_jobs" in settings.model_fields_set else -1


def partition_by_cost(costs: ArrayLike, budget: float) -> list[slice]:
    """Split a sequence into the minimum number of slices whose total costs are about equal and near `budget`."""
    cumulative = np.cumsum(costs, dtype=np.float64)
    if cumulative.size == 0:
        return []
    slice_count = max(1, int(np.ceil(cumulative[-1] / budget)))
    cuts = np.searchsorted(cumulative, cumulative[-1] * np.arange(1, slice_count) / slice_count, side="right")
    edges = np.unique(np.concatenate([[0], cuts, [cumulative.size]]))
    return [slice(start, stop) for start, stop in pairwise(edges.tolist())]
