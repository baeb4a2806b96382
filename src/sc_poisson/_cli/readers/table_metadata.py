"""The rows and columns of a table of counts that are neither genes nor cells."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from ..._anndata.inputs.genes import is_metadata_name
from ..._core.arrays import format_names
from ..._core.log import logger
from ..._core.types import Bools

# In place of a cell's name, these denote a summary of all cells.
SUMMARY_NAME = r"(?:grand|row|col|column)?[ ._]?(?:totals?|sums?|means?|average)"
MIN_TOTAL_TERMS = 3
# CosMx assigns the transcripts outside all cells of a field of view to the cell 0.
COSMX_FIELD_COLUMN = "fov"
COSMX_CELL_COLUMN = "cell_ID"


def extract_metadata(adata: AnnData) -> AnnData:
    """Return `adata` without summaries of cells, and with the variables that describe cells moved to `obs`."""
    counts: Any = adata.X
    is_summary = np.array(adata.obs_names.str.fullmatch(SUMMARY_NAME, case=False)) | _is_total_column(counts.T)
    if {COSMX_FIELD_COLUMN, COSMX_CELL_COLUMN} <= set(adata.obs):
        is_summary |= (adata.obs[COSMX_CELL_COLUMN] == 0).to_numpy()
    if is_summary.any():
        logger.info("leaving out %s, which are not cells", format_names(adata.obs_names[is_summary]))
        adata = adata[~is_summary].copy()
        counts = adata.X

    is_metadata = is_metadata_name(adata.var_names) | _is_continuous_column(counts)
    is_metadata[~is_metadata] = _is_total_column(counts[:, ~is_metadata] if is_metadata.any() else counts)
    if is_metadata.any():
        logger.info("reading %s as metadata of the cells, not as genes", format_names(adata.var_names[is_metadata]))
        names = [name or "total" for name in adata.var_names[is_metadata]]
        metadata = pd.DataFrame(counts[:, is_metadata].toarray(), columns=names, dtype=np.float64)
        adata = adata[:, ~is_metadata].copy()
        for name, values in metadata.items():
            adata.obs[name] = pd.to_numeric(values, downcast="integer").to_numpy()
    return adata


def _is_total_column(counts: sparse.spmatrix) -> Bools:
    """Return which column, if any, is the sum of all others in every row."""
    is_total = np.zeros(counts.shape[1], bool)
    column_sums = counts.T @ np.ones(counts.shape[0])
    if np.count_nonzero(column_sums) > MIN_TOTAL_TERMS:
        index = column_sums.argmax()
        is_total[index] = np.allclose(2 * counts[:, [index]].toarray().ravel(), counts @ np.ones(counts.shape[1]))
    return is_total


def _is_continuous_column(counts: sparse.csr_matrix) -> Bools:
    """Return which columns are mostly fractional, such as coordinates, if all others are integers and the majority."""
    fractional_counts = np.bincount(counts.indices[counts.data % 1 != 0], minlength=counts.shape[1])
    is_continuous = fractional_counts > counts.shape[0] / 2
    return is_continuous & (not fractional_counts[~is_continuous].any() and is_continuous.mean() < 1 / 2)
