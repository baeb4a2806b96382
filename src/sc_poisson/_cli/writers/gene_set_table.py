"""The table of gene_sets.csv, and its summary."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ... import get
from ..._anndata.results.gene_sets import StoredGeneSets
from ..._anndata.results.group_comparison import GroupComparison
from ..._anndata.storage.keys import ResultKey
from ..._inference.thresholds import FALSE_DISCOVERY_RATE


def build_gene_set_table(adata: AnnData, condition_key: str) -> pd.DataFrame:
    """Return `get.gene_set_comparison`, with the most significant rows first."""
    return get.gene_set_comparison(adata, condition_key).sort_values(["qval", "pval"])


def summarize_gene_sets(adata: AnnData, condition_key: str) -> list[str]:
    """Return the lines that count the matched genes and the changed sets."""
    stored = StoredGeneSets(GroupComparison(adata, ResultKey(None, condition_key)))
    n_changed = (stored["qval"] <= FALSE_DISCOVERY_RATE).any(axis=1).sum()
    n_tested = np.isfinite(stored["pval"]).any(axis=1).sum()
    return [
        stored.match_summary,
        f"{n_changed:,} of {n_tested:,} tested gene sets change in some comparison (q ≤ {FALSE_DISCOVERY_RATE:g}).",
    ]
