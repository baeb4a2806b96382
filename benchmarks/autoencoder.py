"""Compare `tl.autoencoder` with scvi-tools: the evidence lower bound (ELBO) of test cells, and the training time."""

import argparse
import sys
from collections.abc import Iterator
from time import perf_counter

import anndata as ad
import numpy as np

import sc_poisson as scp
from benchmarks.common import PEER_DIRECTORY, Row, print_table
from benchmarks.multi_gene_common import N_THREADS, read_top_genes, run_peer

TEST_FRACTION = 0.1


def train_autoencoder(adata: ad.AnnData, n_test_cells: int, device: str, seed: int) -> tuple[float, float, float]:
    """Hold out the first `n_test_cells` cells. Return the training seconds, the epochs and the ELBO per test cell."""
    test = adata[:n_test_cells].copy()
    training = adata[n_test_cells:].copy()
    scp.tl.autoencoder(test, max_epochs=1, device=device, n_jobs=N_THREADS)  # warm-up
    start = perf_counter()
    scp.tl.autoencoder(training, device=device, n_jobs=N_THREADS, rng=seed)
    seconds = perf_counter() - start
    scp.tl.project(test, training, model="autoencoder", device=device, n_jobs=N_THREADS)
    return seconds, training.uns["autoencoder"]["n_iter"], test.uns["autoencoder"]["held_out"]


def iter_rows(options: argparse.Namespace) -> Iterator[Row]:
    adata = read_top_genes()
    adata = adata[np.random.default_rng(0).permutation(adata.n_obs)].copy()
    n_test_cells = round(TEST_FRACTION * adata.n_obs)

    def format_row(tool: str, seed: int, seconds: float, n_epochs: float, elbo: float) -> Row:
        return [tool, options.device, seed, f"{n_epochs:.0f}", f"{seconds:.1f} s", f"{elbo:,.1f}"]

    for seed in range(options.seeds):
        yield format_row("`tl.autoencoder`", seed, *train_autoencoder(adata, n_test_cells, options.device, seed))
    peer_output = run_peer([options.scvi_python, PEER_DIRECTORY / "scvi_vae.py"], adata.X, n_test_cells, options.device)
    if peer_output is not None:
        yield format_row("scvi-tools", 0, *peer_output[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seeds", type=int, default=3, help="number of training runs")
    parser.add_argument("--scvi-python", default=sys.executable, help="Python executable with scvi-tools")
    header = ["Tool", "Device", "Seed", "Epochs", "Time", "Lower bound per unseen cell"]
    print_table(header, iter_rows(parser.parse_args()))


if __name__ == "__main__":
    main()
