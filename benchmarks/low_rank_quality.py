"""How well the default embedding of `tl.low_rank` recovers cell labels: the task `clustering` of low_rank.py.

Scanpy and scikit-learn are imported inside the functions, so that the other tasks do not load them.
"""

import argparse
from collections.abc import Iterator

import anndata as ad
import numpy as np

import sc_poisson as scp
from benchmarks.common import LABEL_COLUMNS, Row, find_variable_genes, normalize_and_log, print_table, read_dataset
from benchmarks.multi_gene_common import N_THREADS

DATASETS = ("pbmc_facs", "celseq2_5lines")
N_VARIABLE_GENES = 2000
N_SEEDS = 5


def score_embedding(embedding: np.ndarray, labels: np.ndarray) -> list[str]:
    """Return the adjusted Rand indices of Leiden and k-means, and the fraction of neighbours with a cell's label."""
    import scanpy as sc
    from sklearn.cluster import KMeans
    from sklearn.metrics import adjusted_rand_score
    from sklearn.neighbors import kneighbors_graph

    adata = ad.AnnData(embedding)
    sc.pp.neighbors(adata, use="X")
    rand_indices = []
    for seed in range(N_SEEDS):
        sc.tl.leiden(adata, flavor="igraph", n_iterations=2, rng=seed)
        kmeans_clusters = KMeans(len(set(labels)), n_init=10, random_state=seed).fit_predict(embedding)
        clusterings = adata.obs["leiden"], kmeans_clusters
        rand_indices.append([adjusted_rand_score(labels, clusters) for clusters in clusterings])
    graph = kneighbors_graph(embedding, 15).tocoo()
    neighbor_purity = np.mean(labels[graph.row] == labels[graph.col])
    return [f"{score:.3f}" for score in (*np.mean(rand_indices, axis=0), neighbor_purity)]


def iter_clustering_rows(name: str) -> Iterator[Row]:
    import scanpy as sc

    adata = read_dataset(name)
    labels = adata.obs[LABEL_COLUMNS[name]].to_numpy(str)
    log_normalized = normalize_and_log(adata)
    gene_masks = {f"{N_VARIABLE_GENES:,} variable": find_variable_genes(log_normalized, N_VARIABLE_GENES), "all": None}
    for description, gene_mask in gene_masks.items():
        scp.tl.low_rank(adata, mask_var=gene_mask, rng=0, n_jobs=N_THREADS)
        embedding = adata.obsm["X_low_rank"]
        sc.pp.pca(log_normalized, embedding.shape[1], mask=gene_mask)
        yield [f"`{name}`", description, "log-normalised PCA", *score_embedding(log_normalized.obsm["X_pca"], labels)]
        yield [f"`{name}`", description, "`tl.low_rank`", *score_embedding(embedding, labels)]


def benchmark_clustering(options: argparse.Namespace) -> None:
    print_table(
        ["Data", "Genes", "Embedding", "Leiden ARI", "k-means ARI", "Neighbours with the same label"],
        (row for name in DATASETS for row in iter_clustering_rows(name)),
    )
