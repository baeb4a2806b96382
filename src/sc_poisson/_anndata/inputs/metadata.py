"""Reading of `CountMetadata`, so that validation and size factor inference do not depend on AnnData."""

import re
from collections.abc import Iterable
from functools import cache, partial

import numpy as np
from anndata import AnnData

from ..._core.types import Floats
from ..._measurement.count_metadata import (
    AVERAGE_VARIABILITY_SCORES,
    DETECTED_GENES_COLUMN,
    SCT_TOTALS_COLUMN,
    VARIABLE_GENE_COLUMNS,
    AnnotatedStore,
    CountMetadata,
    StoredTotals,
)
from .columns import read_numeric_column
from .genes import get_expression_mask
from .sources import find_raw_columns, open_store

# The `obs` columns of total counts, each with the columns in which the same tool stores the detected features.
# Case and separators are ignored, so "nUMI" is also Monocle's "n.umi".
TOTALS_COLUMNS = {
    "total_counts": ("n_genes_by_counts", "total_features_by_counts"),  # Scanpy, early scater
    "n_counts": ("n_genes",),
    **{  # Seurat
        f"nCount_{assay}": (f"nFeature_{assay}",)
        for assay in ("RNA", "Spatial", "originalexp", "Xenium", "Nanostring", "Vizgen")
    },
    "nUMI": ("nGene", "num_genes_expressed"),
    "sum": ("detected",),  # scater
    "initial_size": (),  # scVelo
    "raw_sum": ("nnz",),  # CELLxGENE Census
    "total_mRNAs": ("num_genes_expressed",),  # Monocle 2
    "tscp_count": ("gene_count",),  # Parse
    "transcript_counts": (),  # Xenium
    **dict.fromkeys(("n_umis", "num_umi", "num_umis", "total_umi", "total_umis", "umi_count", "umi_counts"), ()),
    **dict.fromkeys(("umis", "n_molecules", "total_molecules", "library_size", "lib_size"), ()),
}


def read_count_metadata(adata: AnnData) -> CountMetadata:
    """Read the annotations of `adata` that describe its counts. No matrix is read."""
    return CountMetadata(
        cell_names=adata.obs_names,
        feature_names=adata.var_names,
        is_gene=get_expression_mask(adata),
        stored_totals=read_stored_totals(adata),
        sct_totals=read_numeric_column(adata, "obs", SCT_TOTALS_COLUMN),
        detected_genes=read_numeric_column(adata, "obs", DETECTED_GENES_COLUMN),
        qc_gene_totals=read_numeric_column(adata, "var", "total_counts"),
        qc_gene_means=read_numeric_column(adata, "var", "mean_counts"),
        variability_scores=_read_gene_columns(adata, AVERAGE_VARIABILITY_SCORES),
        variable_gene_flags=_read_gene_columns(adata, VARIABLE_GENE_COLUMNS),
        n_raw_features=0 if adata.raw is None else adata.raw.n_vars,
        get_raw=cache(partial(_open_raw, adata)),
    )


def read_stored_totals(adata: AnnData) -> list[StoredTotals]:
    """Read the `obs` columns of total counts, the largest first. Among equals, those with detected features lead."""
    columns_by_key: dict[str, list[str]] = {}
    for column in adata.obs.columns:
        columns_by_key.setdefault(_normalize_column_name(column), []).append(column)

    def read_columns(*names: str) -> dict[str, Floats]:
        columns = (column for name in names for column in columns_by_key.get(_normalize_column_name(name), ()))
        return {name: values for name in columns if (values := read_numeric_column(adata, "obs", name)) is not None}

    totals = []
    for totals_name, feature_names in TOTALS_COLUMNS.items():
        for name, molecules in read_columns(totals_name).items():
            complete = (values for values in read_columns(*feature_names).values() if np.isfinite(values).all())
            totals.append(StoredTotals(name, molecules, next(complete, None)))
    return sorted(totals, key=lambda stored: (-np.nansum(stored.molecules), stored.detected_features is None))


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\W_]", "", str(name).lower())


def _read_gene_columns(adata: AnnData, names: Iterable[str]) -> dict[str, Floats]:
    return {name: values for name in names if (values := read_numeric_column(adata, "var", name)) is not None}


def _open_raw(adata: AnnData) -> AnnotatedStore | None:
    if adata.raw is None or (store := open_store(adata, "raw")) is None:
        return None
    return AnnotatedStore(store, adata.raw.var_names, get_expression_mask(adata.raw), find_raw_columns(adata))
