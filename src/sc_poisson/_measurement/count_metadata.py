"""The annotations of an AnnData that count validation and size factor inference use."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from .._core.types import Bools, Floats, Ints
from .._counts.store import Store

# A matrix with more genes is considered a whole transcriptome, unless its metadata show that genes were dropped.
WHOLE_TRANSCRIPTOME_GENES = 5000
# `obs` columns: the row sums of SCTransform's counts, and the detected genes according to `scanpy.pp.filter_cells`.
SCT_TOTALS_COLUMN = "nCount_SCT"
DETECTED_GENES_COLUMN = "n_genes"
# The `var` column of each of Scanpy's methods for highly variable genes, and the score of an average gene.
AVERAGE_VARIABILITY_SCORES = {"dispersions_norm": 0.0, "variances_norm": 1.0, "residual_variances": 1.0}
# The boolean `var` columns in which Scanpy and Seurat mark the highly variable genes.
VARIABLE_GENE_COLUMNS = ("highly_variable", "vst.variable", "mvp.variable", "vf_vst_counts_variable")


@dataclass(frozen=True)
class StoredTotals:
    """The `obs` column `name` with each cell's total count, and the number of detected features if it is stored too."""

    name: str
    molecules: Floats
    detected_features: Floats | None


@dataclass(frozen=True)
class AnnotatedStore:
    """A matrix of an AnnData with the annotations of its columns, which in `raw` differ from `adata.var`."""

    store: Store
    feature_names: pd.Index
    is_gene: Bools
    columns: Ints | None  # the column of each gene of the AnnData; None if any is missing or ambiguous


@dataclass(frozen=True)
class CountMetadata:
    """Annotations that are read once per call. A column that is missing or not numeric is None."""

    cell_names: pd.Index
    feature_names: pd.Index
    is_gene: Bools
    stored_totals: Sequence[StoredTotals]  # in descending order of their sums
    sct_totals: Floats | None
    detected_genes: Floats | None
    # From `scanpy.pp.calculate_qc_metrics`.
    qc_gene_totals: Floats | None
    qc_gene_means: Floats | None
    variability_scores: Mapping[str, Floats]
    variable_gene_flags: Mapping[str, Floats]
    n_raw_features: int  # 0 without `raw`
    # Lazy and cached: most calls do not need `raw`, and accessing it in a view of a backed file loads it.
    get_raw: Callable[[], AnnotatedStore | None]

    @property
    def has_wider_raw(self) -> bool:
        """Whether `raw` has more features than the AnnData."""
        return self.n_raw_features > len(self.feature_names)
