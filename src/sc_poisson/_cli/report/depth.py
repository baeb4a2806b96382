"""The check that expression is independent of depth, on a sample whose size does not grow with the matrix."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from ... import tl
from ..._anndata.inputs.genes import get_gene_names
from ..._anndata.inputs.sources import find_raw_columns, open_store
from ..._anndata.results.single_gene import SingleGeneFit
from ..._core.arrays import to_string_list
from ..._core.errors import InputError
from ..._core.types import Ints
from ..._counts.values import as_counts
from ..._inference.thresholds import FALSE_DISCOVERY_RATE

# Cells are sampled in contiguous blocks, which a file reads much faster than scattered rows.
N_CELL_BLOCKS = 25
CELLS_PER_BLOCK = 200
# A matrix that is stored by gene is read for all cells of each gene, so fewer genes of a large one are checked.
MAX_CHECKED_GENES = 100
MAX_READ_ENTRIES = 20_000_000
# With many cells any slope is significant, so it must also imply this fold change between these quantiles of depth.
MIN_FOLD_CHANGE = 1.5
DEPTH_QUANTILES = (0.1, 0.9)
MIN_SAMPLED_CELLS = 30  # with fewer, even a steep slope is not significant
MAX_LISTED_GENES = 5


def find_depth_dependent_genes(fit: SingleGeneFit, gene_symbols: str | None) -> dict[str, Any] | None:
    """Test the most expressed genes for a trend with depth. Return None if the data cannot show one."""
    total_expression = np.nan_to_num(fit["expression_mean"] * fit["n_cells"]).sum(axis=1)
    n_genes = np.clip(MAX_READ_ENTRIES // fit.adata.n_obs, 1, MAX_CHECKED_GENES)
    gene_indices = np.argsort(-total_expression, kind="stable")[:n_genes]
    gene_indices = gene_indices[total_expression[gene_indices] > 0]
    cell_partitions = np.array_split(np.flatnonzero(fit.cells.is_fitted), N_CELL_BLOCKS)
    cell_indices = np.concatenate([partition[:CELLS_PER_BLOCK] for partition in cell_partitions])
    log_depths = pd.Series(np.log(fit.size_factors[cell_indices]))
    centered_log_depths = log_depths - log_depths.groupby(fit.cells.group[cell_indices]).transform("median")
    log_depth_range = np.ptp(np.quantile(centered_log_depths, DEPTH_QUANTILES))
    if len(gene_indices) == 0 or len(cell_indices) < MIN_SAMPLED_CELLS or log_depth_range == 0:
        return None

    sample = _subsample_fit(fit, cell_indices, gene_indices)
    # The depth test needs only a mean and a variance, and one Gamma is much faster than a mixture.
    tl.goodness_of_fit(sample, groupby=fit.result_key.groupby, model="gamma" if "gamma" in fit.models else None)
    slopes = sample.var[fit.result_key.get_slot_name("depth_slope")].to_numpy()
    qvalues = sample.var[fit.result_key.get_slot_name("depth_qval")].to_numpy()
    is_dependent = (qvalues < FALSE_DISCOVERY_RATE) & (np.abs(slopes) * log_depth_range > np.log(MIN_FOLD_CHANGE))
    dependent_slopes = pd.Series(slopes, get_gene_names(fit.adata, gene_symbols)[gene_indices])[is_dependent]
    return {
        "n_cells": sample.n_obs,
        "n_checked": len(gene_indices),
        "n_dependent": len(dependent_slopes),
        "min_fold_change": MIN_FOLD_CHANGE,
        "depth_ratio": np.exp(log_depth_range),
        "increasing_genes": dependent_slopes[dependent_slopes > 0].nlargest(MAX_LISTED_GENES).index.tolist(),
        "decreasing_genes": dependent_slopes[dependent_slopes < 0].nsmallest(MAX_LISTED_GENES).index.tolist(),
    }


def _subsample_fit(fit: SingleGeneFit, cell_indices: Ints, gene_indices: Ints) -> AnnData:
    """Subset only the counts and the fit. Subsetting the AnnData would load its other matrices."""
    arrays = {
        attribute: {
            name: fit.read_array(attribute, name)[indices] for name in to_string_list(fit.record["slots"][attribute])
        }
        for attribute, indices in (("obsm", cell_indices), ("varm", gene_indices))
    }
    counts = _read_sampled_counts(fit.adata, str(fit.params["counts"]), cell_indices, gene_indices)
    sample_record = {**fit.record, "params": {**fit.params, "counts": "X"}}
    return AnnData(counts, uns={fit.name: sample_record}, obsm=arrays["obsm"], varm=arrays["varm"])


def _read_sampled_counts(adata: AnnData, source: str, cell_indices: Ints, gene_indices: Ints) -> sparse.csr_array:
    """Read only the sample. `Counts.read` would first need a validation pass over the complete matrix."""
    store = open_store(adata, source)
    gene_columns = find_raw_columns(adata) if source == "raw" else np.arange(adata.n_vars)
    if store is None or gene_columns is None:
        raise InputError(t"The fitted counts in {source!r} are missing.")
    sorted_columns, column_order = np.unique(gene_columns[gene_indices], return_inverse=True)
    if not store.is_row_major:
        return store.matrix[:, sorted_columns][cell_indices][:, column_order]
    blocks = []
    for rows in np.split(cell_indices, np.flatnonzero(np.diff(cell_indices) > CELLS_PER_BLOCK) + 1):
        block = store.read(slice(int(rows[0]), int(rows[-1]) + 1), sorted_columns, as_counts)
        blocks.append(block[rows - rows[0]])
    return sparse.vstack(blocks, format="csr")[:, column_order]
