"""The thread pool."""

import os
import subprocess
import sys
import threading

import pytest
import scanpy as sc

from sc_poisson._core.threads import Pool


@pytest.mark.parametrize("n_jobs", [1, 3])
def test_pool_uses_n_jobs_threads_and_preserves_order(n_jobs):
    barrier = threading.Barrier(n_jobs, timeout=60)

    def run_task(item):
        barrier.wait()
        return item, threading.get_ident()

    items, threads = zip(*Pool.from_n_jobs(n_jobs).map(run_task, range(60)), strict=True)
    assert items == tuple(range(60))
    assert len(set(threads)) == n_jobs


@pytest.mark.parametrize(
    ("scanpy_limit", "n_jobs", "expected"), [(None, None, 16), (3, None, 3), (-2, None, 15), (3, -1, 16)]
)
def test_default_n_jobs_follows_only_a_limit_that_the_user_set(monkeypatch, scanpy_limit, n_jobs, expected):
    monkeypatch.setattr("joblib._parallel_backends.cpu_count", lambda: 16)
    sc.settings.reset("n_jobs")
    try:
        if scanpy_limit is not None:
            sc.settings.n_jobs = scanpy_limit
        assert Pool.from_n_jobs(n_jobs).n_threads == expected
    finally:
        sc.settings.reset("n_jobs")


def test_default_n_jobs_follows_scanpys_environment_variable():
    script = "from sc_poisson._core.threads import Pool; print(Pool.from_n_jobs(None).n_threads)"
    assert (
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"SCANPY_N_JOBS": "7"}).strip() == b"7"
    )
