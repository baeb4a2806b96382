"""Compare `pp.highly_variable_genes` with Scanpy's two methods for counts, by how well the genes separate cell types.

Each selection goes through Scanpy's normalisation, logarithm, scaling and PCA. The score is the fraction of a cell's 15
nearest neighbours that have its label. `seurat_v3` needs scikit-misc.
"""

import sys
import warnings
from collections.abc import Iterator
from functools import partial
from time import perf_counter

import numpy as np
import scanpy as sc
from anndata import AnnData
from sklearn.neighbors import NearestNeighbors

import sc_poisson as scp
from benchmarks.common import LABEL_COLUMNS, Row, normalize_and_log, print_table, read_labelled_cells

N_NEIGHBORS = 15
N_COMPS = 30
GENE_COUNTS = (200, 2000)
METHODS = {
    "sc_poisson": scp.pp.highly_variable_genes,
    "`seurat_v3`": partial(sc.pp.highly_variable_genes, flavor="seurat_v3"),
    "Pearson residuals": sc.experimental.pp.highly_variable_genes,
}


def compute_neighbor_purity(log_normalized: AnnData, gene_mask: np.ndarray) -> float:
    scaled = sc.pp.scale(log_normalized[:, gene_mask].X.toarray(), max_value=10)
    _, neighbor_indices = NearestNeighbors(n_neighbors=N_NEIGHBORS).fit(sc.pp.pca(scaled, N_COMPS)).kneighbors()
    labels = log_normalized.obs["label"].cat.codes.to_numpy()
    return float(np.mean(labels[neighbor_indices] == labels[:, None]))


def iter_rows(name: str) -> Iterator[Row]:
    adata = read_labelled_cells(name)
    sc.pp.filter_genes(adata, min_cells=3)
    log_normalized = normalize_and_log(adata)
    fitted = adata.copy()
    scp.tl.compare_models(fitted)
    ranks_by_method = {}
    timings = []
    for method, select_genes in METHODS.items():
        ranked = adata.copy()
        start = perf_counter()
        select_genes(ranked, n_top_genes=max(GENE_COUNTS))
        timings.append(perf_counter() - start)
        ranks_by_method[method] = ranked.var["highly_variable_rank"].to_numpy()
    timing_text = " / ".join(f"{seconds:.2f}" for seconds in timings)
    for n_genes in GENE_COUNTS:
        purities = [compute_neighbor_purity(log_normalized, ranks < n_genes) for ranks in ranks_by_method.values()]
        scores = [f"{purity:.3f}" for purity in purities]
        has_one_decisive_cell = fitted.var["n_decisive_cells"][ranks_by_method["sc_poisson"] < n_genes] == 1
        yield [f"`{name}`", f"{n_genes:,}", *scores, f"{np.mean(has_one_decisive_cell):.1%}", timing_text]


def main() -> None:
    warnings.simplefilter("ignore")
    scp.pp.highly_variable_genes(scp.datasets.pbmc_small())  # load the kernels
    header = ["Data", "Genes", *METHODS, "Our one-cell genes", "Seconds"]
    print_table(header, (row for name in sys.argv[1:] or LABEL_COLUMNS for row in iter_rows(name)))


if __name__ == "__main__":
    main()
