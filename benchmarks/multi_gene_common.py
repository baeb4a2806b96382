"""The count matrix and the peer runner of the multi-gene benchmarks."""

import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata as ad
import numpy as np
from scipy import io

from benchmarks.common import read_dataset

N_THREADS = 2
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")

logging.getLogger("sc_poisson").setLevel(logging.ERROR)  # fits stop before convergence on purpose


def read_top_genes(n_genes: int = 2000) -> ad.AnnData:
    """Return the `n_genes` genes of `pbmc_facs` with the highest total counts. Their row sums are the size factors."""
    counts = read_dataset("pbmc_facs").X.tocsr()
    gene_totals = np.asarray(counts.sum(axis=0)).ravel()
    gene_indices = np.sort(np.argsort(-gene_totals, kind="stable")[:n_genes])
    return ad.AnnData(counts[:, gene_indices])


def run_peer(command: Sequence[Any], counts: Any, *arguments: Any) -> np.ndarray | None:
    """Run `command COUNTS.mtx *arguments OUT.csv` and return its table. On failure, print the error and return None."""
    environment = os.environ | dict.fromkeys(THREAD_VARIABLES, str(N_THREADS))
    with TemporaryDirectory() as directory:
        counts_path = Path(directory, "counts.mtx")
        output_path = Path(directory, "out.csv")
        io.mmwrite(counts_path, counts)
        command_line = [str(part) for part in (*command, counts_path, *arguments, output_path)]
        try:
            subprocess.run(command_line, env=environment, cwd=directory, check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            reason = (getattr(error, "stderr", "") or str(error)).strip().splitlines()[-1]
            print(f"Skipped {' '.join(command_line[: len(command)])}: {reason}", file=sys.stderr)
            return None
        return np.loadtxt(output_path, delimiter=",", ndmin=2)
