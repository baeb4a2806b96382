"""Data sets, Scanpy's standard preprocessing and Markdown output for all benchmarks."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import anndata as ad
import numpy as np

type Row = Sequence[Any]

REPOSITORY_ROOT = Path(__file__).parents[1]
FIGURE_DIRECTORY = REPOSITORY_ROOT / "docs" / "figures"
PEER_DIRECTORY = Path(__file__).parent / "peers"
# The obs column with the published cell types of each data set.
LABEL_COLUMNS = {
    "pbmc3k": "cell_type",
    "pbmc_facs": "celltype",
    "celseq2_5lines": "cell_line_demuxlet",
    "kang_pbmc": "cell_type",
    "pbmc4k_soup": "cell_type",
    "vangalen_aml": "cell_type",
}
ERCC_DATASETS = ("chromium1", "chromium2", "dropseq", "gemcode", "indrops")
MODELS_BEYOND_GAMMA = ["point_gamma", "unimodal", "npmle"]
PATTERN_HEADER = ["two populations", "outliers", "long tail", "steady", "graded", "undetermined", "restricted"]


def get_data_path(*parts: str) -> Path:
    return Path(os.environ["SC_POISSON_DATA"], *parts)


def read_dataset(name: str) -> ad.AnnData:
    return ad.read_h5ad(get_data_path("data", f"{name}.h5ad"))


def read_labelled_cells(name: str) -> ad.AnnData:
    """Return the singlets that have a published cell type, with that type in obs["label"]."""
    adata = read_dataset(name)
    adata.obs["label"] = adata.obs[LABEL_COLUMNS[name]].astype("category")
    is_singlet = adata.obs.get("demuxlet_cls", "SNG") == "SNG"
    adata = adata[adata.obs["label"].notna() & is_singlet].copy()
    adata.X = adata.X.astype("float32")
    return adata


@cache
def read_real_depths() -> np.ndarray:
    """Return the total counts of the cells of `pbmc3k`, from which simulations sample size factors."""
    return np.ravel(read_dataset("pbmc3k").X.sum(axis=1)).astype(float)


def normalize_and_log(adata: ad.AnnData) -> ad.AnnData:
    """Return a copy of `adata` after Scanpy's `normalize_total` and `log1p`."""
    import scanpy as sc  # imported late, so that benchmarks of peak memory do not load it

    log_normalized = adata.copy()
    sc.pp.normalize_total(log_normalized)
    sc.pp.log1p(log_normalized)
    return log_normalized


def find_variable_genes(log_normalized: ad.AnnData, n_top_genes: int) -> np.ndarray:
    """Return the mask of Scanpy's highly variable genes."""
    import scanpy as sc

    metrics = sc.pp.highly_variable_genes(log_normalized, n_top_genes=n_top_genes, out=True)
    return metrics["highly_variable"].to_numpy()


def print_table(header: Sequence[str], rows: Iterable[Row]) -> None:
    """Print a Markdown table, flushing each row as soon as it is computed."""
    print()
    for row in (header, ["---"] * len(header)):
        print("|", " | ".join(row), "|")
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)


def print_requested_tables(tables: Mapping[str, tuple[Callable[[], Iterable[Row]], Sequence[str]]]) -> None:
    """Print the tables named on the command line, or all. `tables` maps a name to a row generator and a header."""
    requested_names = sys.argv[1:] or tables
    for name, (iter_rows, header) in tables.items():
        if name in requested_names:
            print_table(header, iter_rows())
