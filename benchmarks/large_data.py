"""All five models on up to a million cells x 20,000 genes, read from disk.

Genes are drawn from unimodal fits of `pbmc3k`. The files take 6 GB, and stay in `directory` for the next run.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
from scipy import sparse

import sc_poisson as scp
from benchmarks.common import Row, print_table, read_dataset
from benchmarks.measure import ResourceUsage, measure_call, run_in_new_process
from tests import oracles

N_GENES = 20_000
CELLS_PER_BLOCK = 10_000
SAMPLES_PER_GENE = 4096
N_DONORS = 200
N_CELL_TYPES = 20
RELATIVE_DEPTH = 0.78  # relative to `pbmc3k`, which gives about 700 nonzeros per cell
MODELS = ("point", "gamma", "point_gamma", "unimodal", "npmle")
CHECKED_GENE_RANKS = [0, 3, 10, 30, 100, 300, 1000, 3000, 10_000]  # by decreasing mean


def draw_block(
    expression_samples: Sequence[np.ndarray], size_factors: np.ndarray, rng: np.random.Generator
) -> sparse.csr_matrix:
    """Draw cells x genes of counts, where each gene's expression is resampled from its `expression_samples`."""
    n_cells = len(size_factors)
    cumulative_sizes = np.cumsum(size_factors)
    total_size = cumulative_sizes[-1]
    data = []
    indices = []
    for expression in expression_samples:
        max_expression = expression.max()
        if max_expression * size_factors.mean() < 0.5:
            # Thin a Poisson process, so that the cost of a rare gene is proportional to its total count.
            event_positions = rng.random(rng.poisson(max_expression * total_size)) * total_size
            event_cells = np.searchsorted(cumulative_sizes, event_positions)
            cell_indices, event_counts = np.unique(event_cells, return_counts=True)
            counts = rng.binomial(event_counts, rng.choice(expression, len(cell_indices)) / max_expression)
        else:
            cell_indices = np.arange(n_cells)
            counts = rng.poisson(size_factors * rng.choice(expression, n_cells))
        data.append(counts[counts > 0])
        indices.append(cell_indices[counts > 0])
    indptr = np.cumsum([0, *map(len, data)])
    csc_arrays = np.concatenate(data).astype(np.float32), np.concatenate(indices), indptr
    return sparse.csc_matrix(csc_arrays, (n_cells, len(expression_samples))).tocsr()


def write_simulated_file(path: Path, n_cells: int, mean_depth: float | None = None) -> None:
    """Write an h5ad file block by block. `n_cells` must be a multiple of `CELLS_PER_BLOCK`."""
    real = read_dataset("pbmc3k")
    rng = np.random.default_rng(0)
    real = real[:, real.X.getnnz(axis=0) > 0].copy()
    scp.tl.compare_models(real)
    expression_samples = [
        scp.get.expression_model(real, int(gene_index), "unimodal").rvs(SAMPLES_PER_GENE, rng)
        for gene_index in np.resize(rng.permutation(real.n_vars), N_GENES)
    ]
    depths = real.obs["poisson_size_factor"].to_numpy() * RELATIVE_DEPTH * real.n_vars / N_GENES
    if mean_depth is not None:
        depths *= mean_depth / (depths.mean() * np.mean(expression_samples, axis=1).sum())
    obs = pd.DataFrame({"group": pd.Categorical(np.arange(n_cells) % 10)}, index=np.arange(n_cells).astype(str))
    var = pd.DataFrame(index=np.arange(N_GENES).astype(str))
    temporary_path = path.with_suffix(".part")
    ad.AnnData(obs=obs, var=var).write_h5ad(temporary_path)
    with h5py.File(temporary_path, "r+") as file:
        for start in range(0, n_cells, CELLS_PER_BLOCK):
            size_factors = rng.choice(depths, CELLS_PER_BLOCK) * rng.lognormal(0, 0.05, CELLS_PER_BLOCK)
            block = draw_block(expression_samples, size_factors, rng)
            if start == 0:
                ad.io.write_elem(file, "X", block, dataset_kwargs={"indptr_dtype": "int64", "chunks": (2**18,)})
            else:
                ad.io.sparse_dataset(file["X"]).append(block)
    temporary_path.rename(path)


def compute_max_loglik_error(path: Path, adata: ad.AnnData, table: pd.DataFrame) -> float:
    """Return the maximum absolute difference between the log likelihoods in `table` and SciPy's, over a few genes."""
    gene_indices = np.sort(np.argsort(-table["gamma_mean"].to_numpy())[CHECKED_GENE_RANKS])
    blocks = ad.read_h5ad(path, backed="r").chunked_X(50_000)
    counts = np.vstack([block[:, gene_indices].toarray() for block, _, _ in blocks])
    size_factors = adata.obs["poisson_size_factor"].to_numpy()
    errors = [
        oracles.loglik(scp.get.expression_model(adata, int(gene_index), model), x.astype(float), size_factors)
        - table[f"loglik_{model}"].iloc[gene_index]
        for gene_index, x in zip(gene_indices, counts.T, strict=True)
        for model in MODELS
    ]
    return np.abs(errors).max()


def benchmark_compare_models(path: Path, input_format: str) -> Row:
    scp.tl.compare_models(scp.datasets.pbmc_small())  # load the kernels
    readers = {
        "backed": lambda: ad.read_h5ad(path, backed="r"),
        "`read_lazy`": lambda: ad.experimental.read_lazy(path),
        "in memory": lambda: ad.read_h5ad(path),
    }
    adata = readers[input_format]()
    usage = measure_call(lambda: scp.tl.compare_models(adata, n_jobs=2))
    table = scp.get.model_comparison(adata)
    n_nonzeros = table["detection_rate"] @ table["n_cells"]
    return (
        f"{adata.n_obs:,}",
        input_format,
        f"{n_nonzeros / 1e6:,.0f} M",
        f"{usage.seconds:.1f} s",
        f"{usage.peak_megabytes:,.0f} MB",
        f"{usage.added_megabytes:,.0f} MB",
        f"{table['fit_gap'].max():.3f}",
        f"{compute_max_loglik_error(path, adata, table):.4f}" if input_format == "backed" else "",
    )


def benchmark_compare_groups(path: Path) -> ResourceUsage:
    """Compare two conditions within each cell type, with cells assigned to donors and types at random."""
    scp.tl.compare_groups(scp.datasets.pbmc_small(), "phase", reference="G1", replicate_key=None)  # load the kernels
    adata = ad.read_h5ad(path, backed="r")
    donors, cell_types = np.random.default_rng(0).integers([[N_DONORS], [N_CELL_TYPES]], size=(2, adata.n_obs))
    adata.obs = adata.obs.assign(donor=donors, condition=donors % 2, group=cell_types).astype("category")
    return measure_call(
        lambda: scp.tl.compare_groups(adata, "condition", reference=0, replicate_key="donor", within="group", n_jobs=2)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    paths = {n_cells: directory / f"cells_{n_cells}.h5ad" for n_cells in (100_000, 1_000_000)}
    for n_cells, path in paths.items():
        if not path.exists():
            write_simulated_file(path, n_cells)
    jobs = [(100_000, "in memory"), (100_000, "backed"), (1_000_000, "backed"), (1_000_000, "`read_lazy`")]
    print_table(
        [
            "Cells",
            "Input",
            "Nonzeros",
            "Time",
            "Peak memory",
            "Of which the call",
            "Largest `fit_gap`",
            "Largest error in ℓ",
        ],
        (run_in_new_process(benchmark_compare_models, paths[n_cells], input_format) for n_cells, input_format in jobs),
    )
    usage = run_in_new_process(benchmark_compare_groups, paths[1_000_000])
    print(f"`tl.compare_groups` on a million cells: {usage.seconds:.1f} s, {usage.peak_megabytes:,.0f} MB")


if __name__ == "__main__":
    main()
