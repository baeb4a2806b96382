"""Compare the run times of this checkout and another source tree, such as the last release. Each run is a process."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import anndata as ad
import numpy as np
from scipy import stats

import sc_poisson as scp
from benchmarks.common import REPOSITORY_ROOT, Row, find_variable_genes, normalize_and_log, print_table, read_dataset

type TimedCall = Callable[[], object]

N_VARIABLE_GENES = 2000
SINGLE_CORE_GENE_STRIDE = 5  # the single-core jobs are slow, so they fit a subset of the genes
# Short jobs are noisy, so a job is repeated until it reaches either limit, and its median time is reported.
MAX_REPEATS = 7
TIME_BUDGET_SECONDS = 25
FIRST_FIT_SCRIPT = """
import sc_poisson as scp
adata = scp.datasets.pbmc_small()
scp.tl.compare_models(adata)
"""
# These run with an empty kernel cache, and their time includes the import.
COLD_START_SCRIPTS = {
    "First result ever": FIRST_FIT_SCRIPT,
    "The same, with posteriors and a plot": (
        FIRST_FIT_SCRIPT + "scp.tl.posterior_mean(adata); scp.pl.model_fit(adata, 'LYZ')"
    ),
}


def prepare_compare_models(name: str, gene_stride: int = 1, **options: object) -> TimedCall:
    adata = read_dataset(name)
    depths = np.ravel(adata.X.sum(axis=1))
    adata.obs["total_counts"] = depths
    adata.obs["equal"] = np.median(depths)
    adata.obs["z"] = stats.zscore(np.log(adata.X.getnnz(axis=1) / depths))
    adata.obs["y"] = np.random.default_rng(0).normal(size=adata.n_obs)
    scp.tl.compare_models(adata[:, :100].copy(), **{"size_factors": "total_counts", **options})  # load the kernels
    return partial(scp.tl.compare_models, adata[:, ::gene_stride].copy(), **options)


def prepare_backed_fit() -> TimedCall:
    scp.tl.compare_models(scp.datasets.pbmc_small())  # load the kernels
    return partial(scp.tl.compare_models, ad.read_h5ad(os.environ["LARGE_FILE"], backed="r"))


def prepare_factorization_input() -> tuple[ad.AnnData, np.ndarray]:
    """Load the kernels, and return `vangalen_aml` and the mask of its variable genes."""
    adata = read_dataset("vangalen_aml")
    gene_mask = find_variable_genes(normalize_and_log(adata), N_VARIABLE_GENES)
    scp.tl.low_rank(scp.datasets.pbmc_small(), 2, max_iter=2)
    return adata, gene_mask


def prepare_low_rank(n_comps: int | None) -> TimedCall:
    adata, gene_mask = prepare_factorization_input()
    return partial(scp.tl.low_rank, adata, n_comps, mask_var=gene_mask, rng=0)


def prepare_scanpy_pca() -> TimedCall:
    import scanpy as sc

    adata, gene_mask = prepare_factorization_input()
    return lambda: sc.pp.pca(normalize_and_log(adata), 20, mask=gene_mask)


# Each job does its untimed setup, and returns the call to time.
JOBS: dict[str, Callable[[], TimedCall]] = {
    **{f"`{name}`": partial(prepare_compare_models, name) for name in ("pbmc_facs", "celseq2_5lines", "vangalen_aml")},
    "`pbmc_facs`, equal size factors": partial(prepare_compare_models, "pbmc_facs", size_factors="equal"),
    "The file in LARGE_FILE": prepare_backed_fit,
    **{
        f"`vangalen_aml`, one core, {design}": partial(
            prepare_compare_models, "vangalen_aml", SINGLE_CORE_GENE_STRIDE, n_jobs=1, **options
        )
        for design, options in {
            "plain": {},
            "one covariate": {"covariates": "z"},
            "two covariates": {"covariates": ["z", "y"]},
            "by donor and cell type": {"groupby": ["donor", "cell_type"]},
        }.items()
    },
    "`low_rank`": partial(prepare_low_rank, None),
    "`low_rank`, rank 50": partial(prepare_low_rank, 50),
    "Scanpy's normalise, log and PCA": prepare_scanpy_pca,
}


def measure_job(job: str, source_directory: Path) -> float:
    """Return the seconds of `job` in a new process that imports `sc_poisson` from `source_directory`."""
    environment = os.environ | {"PYTHONPATH": str(source_directory), "MPLBACKEND": "agg"}
    if job in JOBS:
        command = [sys.executable, "-m", "benchmarks.release", source_directory, "--worker", job]
        return float(subprocess.check_output(command, env=environment))
    with TemporaryDirectory() as empty_cache:
        environment["NUMBA_CACHE_DIR"] = empty_cache
        start = perf_counter()
        subprocess.run([sys.executable, "-c", COLD_START_SCRIPTS[job]], env=environment, check=True)
        return perf_counter() - start


def compute_row(job: str, baseline_directory: Path) -> Row:
    timings: list[list[float]] = []
    while len(timings) < MAX_REPEATS and np.sum(timings) < TIME_BUDGET_SECONDS:
        timings.append([measure_job(job, directory) for directory in (baseline_directory, REPOSITORY_ROOT / "src")])
    baseline_seconds, seconds = np.median(timings, axis=0)
    return [job, f"{baseline_seconds:.3g} s", f"{seconds:.3g} s", f"{baseline_seconds / seconds:.2f}×"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, help="directory that contains the other `sc_poisson` package")
    parser.add_argument("--jobs", default="", help="run only the jobs whose name contains this text")
    parser.add_argument("--worker", help=argparse.SUPPRESS)  # time this job in the current process
    options = parser.parse_args()
    if options.worker:
        timed_call = JOBS[options.worker]()
        start = perf_counter()
        timed_call()
        print(perf_counter() - start)
    else:
        jobs = [job for job in (*JOBS, *COLD_START_SCRIPTS) if options.jobs in job]
        print_table(["Job", "Other", "This checkout", "Speed-up"], (compute_row(job, options.baseline) for job in jobs))


if __name__ == "__main__":
    main()
