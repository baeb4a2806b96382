"""The default prior of `tl.posterior_mean`: retained signal, spurious signal, and resource use."""

import argparse
import sys
import time
import tracemalloc

import anndata as ad
import numpy as np
from scipy import sparse, stats

import sc_poisson as scp
from benchmarks.common import LABEL_COLUMNS, PEER_DIRECTORY, Row, print_table, read_dataset
from benchmarks.held_out import compute_posterior_mean, read_thinned_dataset, score_test_counts
from benchmarks.markers import compute_retained_fractions
from benchmarks.multi_gene_common import run_peer

PBMC_DATASETS = ("pbmc_facs", "pbmc3k")
DATASETS = (*PBMC_DATASETS, "vangalen_aml")
N_CORRELATED_GENES = 2000
SAVER_MIN_FULL_FITS = 200  # SAVER fits at least this many genes in full, and approximates the others


def get_prior_rank(adata: ad.AnnData) -> int:
    return adata.uns["cell_prior"]["params"]["n_comps"]


def summarize_markers(adata: ad.AnnData, name: str, layer: np.ndarray) -> tuple[int, str]:
    """Return the number of markers, and the median and 10th percentile of their retained fractions as text."""
    labels = adata.obs[LABEL_COLUMNS[name]].to_numpy().astype(str)
    fractions = compute_retained_fractions(adata, labels, layer)
    return len(fractions), "{:.2f}, {:.2f}".format(*np.percentile(fractions, [50, 10]))


def benchmark_markers(options: argparse.Namespace) -> None:
    def compute_row(name: str) -> Row:
        adata = read_dataset(name)
        scp.tl.compare_models(adata)
        n_markers, verdict_summary = summarize_markers(adata, name, compute_posterior_mean(adata, "verdict"))
        _, default_summary = summarize_markers(adata, name, compute_posterior_mean(adata, None))
        return f"`{name}`", n_markers, verdict_summary, default_summary, get_prior_rank(adata)

    print_table(["Data", "Markers", "`verdict`", "Default", "Rank"], map(compute_row, options.data or DATASETS))


def benchmark_independent_genes(options: argparse.Namespace) -> None:
    """Count spurious correlations between genes drawn independently from their fitted Gammas, at the real depths.

    The size factors are the row sums of the simulated counts.
    """

    def compute_row(name: str) -> Row:
        real = read_dataset(name)
        rng = np.random.default_rng(0)
        scp.tl.compare_models(real, models="gamma")
        mean = real.var["gamma_mean"].to_numpy()
        phi = np.maximum(real.var["gamma_dispersion"].to_numpy(), 1e-6)
        counts = [rng.poisson(s * rng.gamma(1 / phi, mean * phi)) for s in real.obs["poisson_size_factor"]]
        adata = ad.AnnData(sparse.csr_matrix(np.array(counts, np.int32)))
        scp.tl.compare_models(adata)
        is_detected = adata.X.getnnz(axis=0) >= 0.01 * adata.n_obs
        gene_indices = rng.permutation(np.flatnonzero(is_detected))[:N_CORRELATED_GENES]
        with np.errstate(invalid="ignore", divide="ignore"):  # a constant estimate gives NaN, counted as uncorrelated
            correlations = np.corrcoef(compute_posterior_mean(adata, None)[:, gene_indices].T)
        r = correlations[np.triu_indices(len(gene_indices), 1)]
        return f"`{name}`", get_prior_rank(adata), f"{np.mean(np.abs(r) > 0.2):.2%}"

    header = ["Depths and genes of", "Rank", r"Pairs with \|r\| > 0.2"]
    print_table(header, map(compute_row, options.data or PBMC_DATASETS))


def compute_false_positive_rate(adata: ad.AnnData, model: str | None) -> float:
    """Return the fraction of detected genes whose posterior means differ between the groups "a" and "b"."""
    scp.tl.posterior_mean(adata, model=model, groupby="group", target_sum=1)
    in_a = (adata.obs["group"] == "a").to_numpy()
    in_b = (adata.obs["group"] == "b").to_numpy()
    is_detected = adata.X[in_a | in_b].getnnz(axis=0) > 0
    layer = adata.layers["posterior_mean_by_group"]
    pvalues = stats.mannwhitneyu(layer[in_a][:, is_detected], layer[in_b][:, is_detected]).pvalue
    return np.mean(pvalues < 0.001)


def benchmark_random_halves(options: argparse.Namespace) -> None:
    """Split the most frequent cell type at random, and group by type and half: in that type alone, and in all cells."""

    def compute_row(name: str) -> Row:
        adata = read_dataset(name)
        labels = adata.obs[LABEL_COLUMNS[name]].astype(object)
        split_type = labels.mode().iloc[0]
        in_split_type = (labels == split_type).to_numpy()
        adata.obs["group"] = labels.mask(in_split_type, np.random.default_rng(1).choice(["a", "b"], adata.n_obs))
        single_type = adata[in_split_type].copy()
        scp.tl.compare_models(single_type, groupby="group")
        scp.tl.compare_models(adata, groupby="group", models="gamma")
        rates = [
            compute_false_positive_rate(single_type, "verdict"),
            compute_false_positive_rate(single_type, None),
            compute_false_positive_rate(adata, None),
        ]
        _, marker_summary = summarize_markers(adata, name, adata.layers["posterior_mean_by_group"])
        return f"`{name}`", split_type, *(f"{rate:.1%}" for rate in rates), marker_summary

    header = ["Data", "Type", "Alone, `verdict`", "Alone, default", "In the tissue, default", "Markers kept"]
    print_table(header, map(compute_row, options.data or PBMC_DATASETS))


def measure_default_call(adata: ad.AnnData) -> tuple[float, float]:
    """Return the wall seconds and the CPU seconds of `posterior_mean`, including the fit of its prior."""
    adata.uns.pop("cell_prior", None)
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    scp.tl.posterior_mean(adata)
    return time.perf_counter() - wall_start, time.process_time() - cpu_start


def load_kernels() -> None:
    adata = scp.datasets.pbmc_small()
    scp.tl.compare_models(adata)
    scp.tl.posterior_mean(adata)


def benchmark_resource_use(options: argparse.Namespace) -> None:
    """Time `pbmc_facs`, and then larger resamples of its cells with every eighth gene."""
    real = read_dataset("pbmc_facs")
    rng = np.random.default_rng(0)
    load_kernels()

    def resample_cells(n_cells: int) -> ad.AnnData:
        counts = real.X.tocsr()[:, ::8][rng.integers(real.n_obs, size=n_cells)]
        # Thinning makes the copies of a cell differ.
        counts.data = rng.binomial(counts.data.astype(np.int64), 0.8).astype(np.int32)
        counts.eliminate_zeros()
        return ad.AnnData(counts)

    def compute_row(n_cells: int | None) -> Row:
        adata = resample_cells(n_cells) if n_cells else real
        scp.tl.compare_models(adata, models="gamma")
        wall_seconds, cpu_seconds = measure_default_call(adata)
        del adata.layers["posterior_mean"]
        tracemalloc.start()
        measure_default_call(adata)
        overhead_bytes = tracemalloc.get_traced_memory()[1] - adata.layers["posterior_mean"].nbytes
        tracemalloc.stop()
        nanoseconds_per_entry = cpu_seconds / adata.n_obs / adata.n_vars * 1e9
        return (
            f"{adata.n_obs:,} x {adata.n_vars:,}",
            get_prior_rank(adata),
            f"{wall_seconds:.1f} s",
            f"{cpu_seconds:.1f} s",
            f"{nanoseconds_per_entry:.0f} ns",
            f"{overhead_bytes / 1e9:.2f} GB",
        )

    header = ["Cells x genes", "Rank", "Time", "Processor time", "Per entry", "Peak memory beyond the layer"]
    print_table(header, map(compute_row, [None, *options.cells]))


def benchmark_peers(options: argparse.Namespace) -> None:
    """Give every method all genes, but score only a random sample of `options.genes`, because SAVER is slow."""
    adata = read_thinned_dataset("pbmc_facs")
    n_genes = options.genes
    adata = adata[:, np.random.default_rng(0).permutation(adata.n_vars)].copy()
    training = adata.layers["train"]
    remainders = adata.obs["train_total_counts"].to_numpy()[:, None] - training.sum(axis=1)
    counts = sparse.hstack([training, remainders]).astype(np.int32)
    load_kernels()
    scp.tl.compare_models(adata, layer="train")
    default_seconds, _ = measure_default_call(adata)
    results = {"Default": (default_seconds, compute_posterior_mean(adata, None)[:, :n_genes])}
    # The last row of a peer's output has its seconds.
    magic_output = run_peer([options.magic_python, PEER_DIRECTORY / "magic_impute.py"], counts, n_genes)
    if magic_output is not None:
        from_roots, from_counts = np.split(magic_output[:-1], 2)
        results["MAGIC, of roots"] = magic_output[-1, 0], from_roots
        results["MAGIC, of counts"] = magic_output[-1, 0], from_counts
    saver_output = run_peer([options.rscript, PEER_DIRECTORY / "saver.R"], counts, n_genes)
    if saver_output is not None:
        saver_seconds = saver_output[-1, 0] * SAVER_MIN_FULL_FITS / n_genes
        results["SAVER, first 200 genes only"] = saver_seconds, saver_output[:-1]
    point_score = score_test_counts(adata[:, :n_genes], compute_posterior_mean(adata, "point")[:, :n_genes])
    print_table(
        ["Method", f"Gain on {n_genes} genes", f"Time for {adata.n_vars:,} genes"],
        [
            (method, f"{score_test_counts(adata[:, :n_genes], expression) - point_score:.3f}", f"{seconds:,.1f} s")
            for method, (seconds, expression) in results.items()
        ],
    )


TASKS = {
    "markers": benchmark_markers,
    "independent": benchmark_independent_genes,
    "halves": benchmark_random_halves,
    "cost": benchmark_resource_use,
    "peers": benchmark_peers,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--data", nargs="*", choices=DATASETS)
    parser.add_argument("--cells", nargs="*", type=int, default=[25_000, 100_000], help="cell counts for `cost`")
    parser.add_argument("--genes", type=int, default=40, help="number of genes that `peers` scores")
    parser.add_argument("--rscript", default="Rscript", help="Rscript executable with SAVER")
    parser.add_argument("--magic-python", default=sys.executable, help="Python executable with MAGIC")
    options = parser.parse_args()
    TASKS[options.task](options)


if __name__ == "__main__":
    main()
