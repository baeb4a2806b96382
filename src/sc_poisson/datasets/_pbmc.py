"""The data set that needs no download."""

import numpy as np
from anndata import AnnData
from scipy import sparse


def pbmc_small() -> AnnData:
    """Return the UMI counts of 700 blood cells and 765 genes, with no download.

    They are the counts behind :func:`scanpy.datasets.pbmc68k_reduced`, from Zheng et al. (2017) and
    10x Genomics. The genes hold a fifth of the molecules, so the tools take ``obs["n_counts"]``, each cell's
    total over all genes, as the size factor.

    Returns
    -------
    Counts in `X`, the authors' cell types in ``obs["bulk_labels"]``, and ``obsm["X_umap"]``.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> scp.datasets.pbmc_small().shape
    (700, 765)
    """
    from scanpy.datasets import pbmc68k_reduced

    reduced = pbmc68k_reduced()
    umap_key = "umap" if "umap" in reduced.obsm else "X_umap"  # it depends on Scanpy's preset
    return AnnData(
        sparse.csr_matrix(reduced.layers["counts"], dtype=np.int32),
        obs=reduced.obs[["bulk_labels", "n_counts", "percent_mito", "phase"]].copy(),
        var=reduced.var[[]].copy(),
        obsm={"X_umap": reduced.obsm[umap_key]},
    )
