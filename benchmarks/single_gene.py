"""Time and likelihood of `compare_models` and its peers, on the genes detected in at least 1% of the cells.

All run on one thread. Slow peers fit evenly spaced genes, and their time is extrapolated to all genes.
"""

import argparse
import subprocess
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from scipy import stats

import sc_poisson as scp
from benchmarks.common import PEER_DIRECTORY, Row, print_table, read_dataset

# The options of `compare_models` for each formula.
DESIGNS = {"~ 1": {}, "~ batch": {"batch_key": "batch"}, "~ z": {"covariates": "z"}}
# For each peer, the var column with the same model's log likelihood, and the number of genes to fit (None: all).
PEERS = {
    "glmGamPoi": ("loglik_gamma", None),
    "edgeR": ("loglik_gamma", 300),
    "PyDESeq2": ("loglik_gamma", 300),
    "MASS": ("loglik_gamma", 30),
    "pscl": ("loglik_point_gamma_regression", 30),
    "ashr_unimodal": ("loglik_unimodal", 40),
    "ashr_npmle": ("loglik_npmle", 40),
}
# The data set, the design and the peers of each comparison.
JOBS = [
    ("pbmc_facs", "~ 1", ["glmGamPoi", "ashr_unimodal", "ashr_npmle"]),
    *((name, "~ 1", ["glmGamPoi"]) for name in ("celseq2_5lines", "pbmc3k", "vangalen_aml", "ercc_chromium1")),
    *(("pbmc_facs", design, ["glmGamPoi", "edgeR", "PyDESeq2", "MASS", "pscl"]) for design in ("~ batch", "~ z")),
]
HEADER = [
    "Data",
    "Design",
    "Ours",
    "Peer",
    "Peer's time",
    "Speed-up",
    "With all five",
    "Genes ahead / behind",
    "Our lead in ℓ",
]
LOGLIK_TOLERANCE = 0.01  # smaller differences count as ties


def prepare_dataset(name: str) -> ad.AnnData:
    adata = read_dataset(name)
    adata.obs["s"] = np.ravel(adata.X.sum(axis=1))
    # A synthetic batch, and a covariate of cell quality.
    adata.obs["batch"] = np.array(list("abcd"))[np.arange(adata.n_obs) % 4]
    adata.obs["z"] = stats.zscore(np.log(adata.X.getnnz(axis=1) / adata.obs["s"]))
    return adata[:, adata.X.getnnz(axis=0) >= 0.01 * adata.n_obs].copy()


def measure_fit(adata: ad.AnnData, **options: Any) -> float:
    """Return the minimum seconds of two single-threaded calls of `compare_models`."""
    timings = []
    for _ in range(2):
        start = perf_counter()
        scp.tl.compare_models(adata, size_factors="s", n_jobs=1, **options)
        timings.append(perf_counter() - start)
    return min(timings)


def run_r_peer(peer: str, adata: ad.AnnData, design: str, rscript: str) -> tuple[float, np.ndarray]:
    """Return the seconds of the fit, and each gene's log likelihood."""
    with TemporaryDirectory() as directory:
        adata.obs[["s", "batch", "z"]].to_csv(Path(directory, "cells.csv"), index=False)
        adata.X.T.toarray().astype(np.int32).tofile(Path(directory, "counts.bin"))
        command = [rscript, PEER_DIRECTORY / "single_gene.R", peer, directory, design]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        result = pd.read_csv(Path(directory, "result.csv"))
    return result["seconds"].iloc[0], result["loglik"].to_numpy()


def run_pydeseq2(adata: ad.AnnData, design: str) -> tuple[float, np.ndarray]:
    """Return the seconds of the fit, and each gene's log likelihood."""
    from pydeseq2.dds import DeseqDataSet

    counts = adata.to_df()
    size_factors = (adata.obs["s"] / adata.obs["s"].mean()).to_numpy()
    dataset = DeseqDataSet(counts=counts, metadata=adata.obs[["batch", "z"]], design=design, n_cpus=1, quiet=True)
    dataset.obs["size_factors"] = size_factors
    dataset.layers["normed_counts"] = counts.to_numpy() / size_factors[:, None]
    dataset.var["_normed_means"] = dataset.layers["normed_counts"].mean(axis=0)
    start = perf_counter()
    dataset.fit_genewise_dispersions()
    phi = dataset.var["genewise_dispersions"].to_numpy()
    dataset.var["dispersions"] = phi
    dataset.fit_LFC()
    seconds = perf_counter() - start
    mean = size_factors[:, None] * np.exp(dataset.obsm["design_matrix"].to_numpy() @ dataset.varm["LFC"].to_numpy().T)
    return seconds, stats.nbinom.logpmf(counts, 1 / phi, 1 / (1 + mean * phi)).sum(axis=0)


def iter_job_rows(name: str, design: str, peers: list[str], options: argparse.Namespace) -> Iterator[Row]:
    adata = prepare_dataset(name)
    gamma_seconds = measure_fit(adata, models="gamma", **DESIGNS[design])
    all_models_seconds = measure_fit(adata, models=None, **DESIGNS[design])
    for peer in peers:
        loglik_column, max_genes = PEERS[peer]
        n_genes = min(max_genes or adata.n_vars, adata.n_vars)
        sample = adata[:, np.linspace(0, adata.n_vars - 1, n_genes).astype(int)].copy()
        if peer == "PyDESeq2":
            peer_seconds, peer_logliks = run_pydeseq2(sample, design)
        else:
            rscript = options.ashr_rscript if "ashr" in peer else options.rscript
            peer_seconds, peer_logliks = run_r_peer(peer, sample, design, rscript)
        peer_seconds *= adata.n_vars / n_genes
        seconds = gamma_seconds if loglik_column == "loglik_gamma" else all_models_seconds
        loglik_gains = (sample.var[loglik_column] - peer_logliks).dropna()
        n_higher = (loglik_gains > LOGLIK_TOLERANCE).sum()
        n_lower = (loglik_gains < -LOGLIK_TOLERANCE).sum()
        yield (
            f"`{name}`",
            f"`{design}`",
            f"{seconds:.2f} s",
            peer.replace("_", ", "),
            f"{peer_seconds:,.1f} s",
            f"{peer_seconds / seconds:,.0f}×",
            f"{peer_seconds / all_models_seconds:,.1f}×" if peer == "glmGamPoi" else "",
            f"{n_higher} / {n_lower} of {len(loglik_gains):,}",
            f"{loglik_gains.min():.3f} to {loglik_gains.max():,.2f}",
        )


def iter_rows(options: argparse.Namespace) -> Iterator[Row]:
    for name, design, peers in JOBS:
        requested_peers = [peer for peer in peers if peer in options.peers]
        if design in options.designs and requested_peers:
            yield from iter_job_rows(name, design, requested_peers, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", default="Rscript", help="Rscript executable with glmGamPoi, edgeR, MASS and pscl")
    parser.add_argument("--ashr-rscript", default="Rscript", help="Rscript executable with ashr")
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=DESIGNS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    print_table(HEADER, iter_rows(parser.parse_args()))


if __name__ == "__main__":
    main()
