"""Benchmark `tl.low_rank`: its speed alone and against its peers, and its scaling with the number of cells."""

import argparse
import os
import sys
from collections.abc import Iterator
from tempfile import TemporaryDirectory
from time import perf_counter, process_time
from typing import Any, NamedTuple

import anndata as ad
import numpy as np
import psutil
from matplotlib import pyplot

import sc_poisson as scp
from benchmarks.common import FIGURE_DIRECTORY, PEER_DIRECTORY, Row, print_table
from benchmarks.low_rank_quality import benchmark_clustering
from benchmarks.measure import run_in_new_process
from benchmarks.multi_gene_common import N_THREADS, read_top_genes, run_peer

RANK = 10
MODELS: dict[str, dict[str, Any]] = {
    "Poisson NMF": {"link": "identity", "noise": None},
    "NBMF": {"link": "identity", "noise": "gamma"},
    "Poisson GLM-PCA": {"link": "log", "noise": None},
    "NB GLM-PCA": {"link": "log", "noise": "gamma"},
    "ZINB GLM-PCA": {"link": "log", "noise": "point_gamma"},
}
TARGET_LOGLIKS = {"Poisson NMF": -4_955_500, "Poisson GLM-PCA": -4_900_000}
CURVE_ITERATIONS = (1, 2, 3, 5, 8, 12, 18, 27, 40, 60)
# A peer is timed until it is this far below its best log likelihood, which excludes iterations without progress.
LOGLIK_TOLERANCE = 100


class PeerTrace(NamedTuple):
    """The progress of one peer on one model. The columns of `curve` are seconds and log likelihood."""

    model: str
    peer: str
    curve: np.ndarray


def measure_fit(adata: ad.AnnData, model: str, n_comps: int = RANK, **options: Any) -> tuple[float, dict[str, Any]]:
    """Return the seconds of a complete call, from reading the counts to storing the fit, and uns["low_rank"]."""
    options = {"penalty": 0, "rng": 0, "n_jobs": N_THREADS, **MODELS[model], **options}
    start = perf_counter()
    scp.tl.low_rank(adata, n_comps, **options)
    return perf_counter() - start, adata.uns["low_rank"]


def load_kernels(adata: ad.AnnData) -> float:
    """Run two iterations of every model on a few cells, and return the total seconds."""
    return sum(measure_fit(adata[:600].copy(), model, max_iter=2)[0] for model in MODELS)


def measure_time_to_target(adata: ad.AnnData, model: str, target: float, trace: np.ndarray, seed: int = 0) -> float:
    """Time a call that stops at the first iteration at which `trace` reaches the log likelihood `target`.

    Without a penalty, the trace of the objective is the log likelihood.
    """
    if trace[-1] < target:
        return np.inf
    seconds, result = measure_fit(adata, model, max_iter=int(np.argmax(trace >= target)) + 1, rng=seed)
    assert result["loglik"] >= target
    return seconds


def measure_iteration(adata: ad.AnnData, model: str, max_iters: tuple[int, int], **options: Any) -> np.ndarray:
    """Return the wall seconds and the CPU seconds per iteration, from the difference between two fits."""
    measurements = []
    for max_iter in max_iters:
        cpu_start = process_time()
        seconds, result = measure_fit(adata, model, max_iter=max_iter, tol=0, **options)
        measurements.append([seconds, process_time() - cpu_start, result["n_iter"]])
    (difference,) = np.diff(measurements, axis=0)
    return difference[:2] / difference[2]


def compute_target_row(adata: ad.AnnData, model: str, n_seeds: int) -> Row:
    target = TARGET_LOGLIKS[model]
    measurements = []
    for seed in range(n_seeds):
        seconds, result = measure_fit(adata, model, rng=seed)
        seconds_to_target = measure_time_to_target(adata, model, target, result["trace"], seed)
        measurements.append((seconds_to_target, seconds, result["loglik"]))
    target_times, convergence_times, logliks = np.array(measurements).T
    finite_target_times = target_times[np.isfinite(target_times)]
    return [
        model,
        f"{target:,}",
        f"{len(finite_target_times)} of {n_seeds}",
        f"{np.median(target_times):.2f} s",
        f"{finite_target_times.max(initial=0):.2f} s",
        f"{np.median(convergence_times):.1f} s",
        f"{np.median(logliks):,.0f}",
    ]


def benchmark_speed(options: argparse.Namespace) -> None:
    adata = read_top_genes()
    with TemporaryDirectory() as empty_cache:
        os.environ["NUMBA_CACHE_DIR"] = empty_cache
        print(f"First calls of all five models, compiling: {run_in_new_process(load_kernels, adata):.1f} s")
        del os.environ["NUMBA_CACHE_DIR"]
    load_kernels(adata)
    header = ["Model", "Target ℓ", "Seeds that reach it", "Median time", "Slowest of those"]
    print_table(
        [*header, "Median time to converge", "Median final ℓ"],
        (compute_target_row(adata, model, options.seeds) for model in TARGET_LOGLIKS),
    )
    iteration_seconds = {
        model: np.median([measure_iteration(adata, model, (5, 25))[0] for _ in range(3)]) for model in MODELS
    }
    poisson_seconds_by_link = {MODELS[model]["link"]: iteration_seconds[model] for model in TARGET_LOGLIKS}
    print_table(
        ["Model", "Time per pass", "Over its Poisson version"],
        (
            [model, f"{1e3 * seconds:.0f} ms", f"{seconds / poisson_seconds_by_link[MODELS[model]['link']]:.1f}"]
            for model, seconds in iteration_seconds.items()
        ),
    )


def iter_peer_traces(counts: Any, options: argparse.Namespace) -> Iterator[PeerTrace]:
    python_script = PEER_DIRECTORY / "low_rank.py"
    r_script = PEER_DIRECTORY / "glmpca.R"
    for model, peer, command in [
        ("Poisson NMF", "scikit-learn", [sys.executable, python_script, "sklearn"]),
        ("Poisson GLM-PCA", "glmpca (R), AvaGrad", [options.rscript, r_script, "avagrad"]),
        ("Poisson GLM-PCA", "glmpca (R), Fisher", [options.rscript, r_script, "fisher"]),
        ("Poisson GLM-PCA", "fastglmpca (PyPI)", [sys.executable, python_script, "fastglmpca"]),
        (
            "Poisson GLM-PCA",
            f"glmpca-fast, rank {RANK + 1}",
            [options.glmpca_fast_python, python_script, "glmpca_fast"],
        ),
    ]:
        if (curve := run_peer(command, counts, RANK, options.seconds)) is not None:
            yield PeerTrace(model, peer, curve[np.isfinite(curve[:, 1])])


def plot_convergence(adata: ad.AnnData, traces: dict[str, np.ndarray], peer_traces: list[PeerTrace]) -> None:
    """Plot each tool's gap to the best log likelihood against time. `traces` are those of converged fits, by model."""
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 4.2), layout="constrained")
    for ax, (model, target) in zip(axes, TARGET_LOGLIKS.items(), strict=True):
        fits = (measure_fit(adata, model, max_iter=max_iter) for max_iter in CURVE_ITERATIONS)
        curves = {"sc_poisson": np.array([(seconds, result["loglik"]) for seconds, result in fits])}
        curves |= {trace.peer: trace.curve for trace in peer_traces if trace.model == model}
        max_loglik = max(traces[model][-1], *(curve[:, 1].max() for curve in curves.values()))
        for tool, curve in curves.items():
            ax.plot(curve[:, 0], np.maximum(max_loglik - curve[:, 1], 1), ".-" if len(curve) < 30 else "-", label=tool)
        ax.axhline(max_loglik - target, color="grey", linestyle=":", label=f"ℓ = {target:,}")
        ax.set(xscale="log", yscale="log", title=model, xlabel="Seconds", ylabel="Log likelihood below the best")
        ax.set_ylim(top=min(ax.get_ylim()[1], 3e6))
        ax.spines[["top", "right"]].set_visible(False)
        ax.legend(frameon=False, fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=2)
    FIGURE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURE_DIRECTORY / "low_rank_peers.png", dpi=130)


def benchmark_peers(options: argparse.Namespace) -> None:
    adata = read_top_genes()
    load_kernels(adata)
    traces = {model: measure_fit(adata, model)[1]["trace"] for model in TARGET_LOGLIKS}
    peer_traces = list(iter_peer_traces(adata.X, options))

    def compute_row(peer_trace: PeerTrace) -> Row:
        model, peer, curve = peer_trace
        peer_times, peer_logliks = curve.T
        target = min(TARGET_LOGLIKS[model], peer_logliks.max() - LOGLIK_TOLERANCE)
        peer_seconds = peer_times[np.argmax(peer_logliks >= target)]
        seconds = np.median([measure_time_to_target(adata, model, target, traces[model]) for _ in range(3)])
        speedup = peer_seconds / seconds
        return [model, peer, f"{target:,.0f}", f"{peer_seconds:.1f} s", f"{seconds:.2f} s", f"{speedup:.0f}"]

    print_table(["Model", "Peer", "ℓ", "Peer's time", "sc_poisson's", "Ratio"], map(compute_row, peer_traces))
    plot_convergence(adata, traces, peer_traces)


def compute_scaling_row(model: str, n_cells: int) -> Row:
    """Fit `n_cells` cells sampled with replacement. Call this in a new process, whose peak memory is then the fit's."""
    import resource  # Unix only

    real = read_top_genes()
    load_kernels(real)
    adata = ad.AnnData(real.X[np.random.default_rng(0).integers(real.n_obs, size=n_cells)])
    initial_bytes = psutil.Process().memory_info().rss
    wall_seconds, cpu_seconds = measure_iteration(adata, model, (4, 10), n_comps=20, penalty=None)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [
        model,
        f"{n_cells:,}",
        f"{wall_seconds:.2f} s",
        f"{1e6 * cpu_seconds / n_cells:.1f} µs",
        f"{(peak_bytes - initial_bytes) / 1e9:.2f} GB",
    ]


def benchmark_scaling(options: argparse.Namespace) -> None:
    print_table(
        ["Model", "Cells", "Time per pass", "Processor time per cell", "Peak memory beyond the input"],
        (
            run_in_new_process(compute_scaling_row, model, n_cells)
            for model in ("Poisson NMF", "NB GLM-PCA")
            for n_cells in (12_500, 25_000, 100_000)
        ),
    )


TASKS = {
    "speed": benchmark_speed,
    "peers": benchmark_peers,
    "scale": benchmark_scaling,
    "clustering": benchmark_clustering,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, default=10, help="number of initialisations per model in `speed`")
    parser.add_argument("--seconds", type=float, default=30, help="time budget of each peer")
    parser.add_argument(
        "--rscript", default=os.environ.get("RSCRIPT", "Rscript"), help="Rscript executable with glmpca"
    )
    parser.add_argument("--glmpca-fast-python", default=sys.executable, help="Python executable with glmpca-fast")
    options = parser.parse_args()
    TASKS[options.task](options)


if __name__ == "__main__":
    main()
