"""Hashes of the `obs` columns that a result was computed from, by which a plot detects edited labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._core.arrays import to_string_array, to_string_list
from ..._core.numerics.hashing import RANDOM_BITS
from ..._core.types import Floats
from ..inputs.columns import has_column, read_column

# The `params` of a record whose values name `obs` columns.
LABEL_PARAMS = ("groupby", "within", "interaction", "replicate_key", "batch_key", "covariates")


def list_label_columns(adata: AnnData, params: Mapping[str, Any]) -> list[str]:
    """Return the `obs` columns that `params` name."""
    names = (name for param in LABEL_PARAMS for name in to_string_list(np.ravel(params.get(param, []))))
    return [name for name in dict.fromkeys(names) if has_column(adata, "obs", name)]


def hash_labels(adata: AnnData, column: str) -> Floats:
    """Hash each cell's value in `column`, independently of the dtype and of the order of the categories."""
    labels = pd.Categorical(read_column(adata, "obs", column))
    is_numeric = pd.api.types.is_numeric_dtype(labels.categories)
    values = labels.categories.to_numpy(np.float64) if is_numeric else to_string_array(list(labels.categories))
    hashes = pd.util.hash_array(values, categorize=False) >> np.uint64(64 - RANDOM_BITS)
    return np.append(hashes.astype(np.float64), -1.0)[labels.codes]  # a missing label has the code -1
