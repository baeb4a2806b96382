"""The matrices of an AnnData that can contain counts: X, the layers and `raw`."""

from itertools import chain
from typing import Any, cast

import numpy as np
import pandas as pd
from anndata import AnnData, Raw

from ..._core.arrays import format_names
from ..._core.errors import InputError, Parameter
from ..._core.hints import Hint
from ..._core.limits import MAX_CELLS, MAX_GENES
from ..._core.types import Ints
from ..._core.validation import check_limit
from ..._counts.source_names import X_LAYER, format_layer_source, format_source, parse_layer_name
from ..._counts.store import Store
from .columns import read_column

COUNTS_LAYER = "counts"
UNMATCHED_RAW_MESSAGE = t"Some genes are missing or ambiguous in adata.raw. {Hint.COPY_RAW_TO_LAYER}"


def list_layer_names(adata: AnnData) -> list[str]:
    """List the layers. anndata also lists X, under None."""
    return [name for name in adata.layers if name is not None]


def list_candidate_sources(adata: AnnData, layer: str | None) -> list[str]:
    """Validate the type and shape of `adata`, and list the sources to search for counts in order of preference."""
    if not isinstance(adata, AnnData):
        raise TypeError(f"Expected an AnnData, not {type(adata).__name__}. Wrap a matrix in anndata.AnnData.")
    if 0 in adata.shape:
        empty_axis = "cells" if adata.n_obs == 0 else "genes"
        raise InputError(
            t"The AnnData has no {empty_axis}: its shape is {adata.shape}. Check your filters.", parameter="adata"
        )
    check_limit(adata.n_obs, MAX_CELLS, "cells", Hint.SUBSAMPLE_CELLS)
    check_limit(adata.n_vars, MAX_GENES, "genes", Hint.CHECK_ORIENTATION)
    if layer is None:
        return ["X", format_layer_source(COUNTS_LAYER), "raw"]
    layers = list_layer_names(adata)
    if layer not in (*layers, X_LAYER):
        raise InputError(t"{Parameter('layer', layer)} does not exist. The layers are: {format_names(layers)}.")
    return [format_layer_source(layer)]


def open_store(adata: AnnData, source: str) -> Store | None:
    """Return the matrix of `source`, or None if `adata` does not have it."""
    matrix: Any
    if source == "raw":
        matrix = None if adata.raw is None else adata.raw.X
    elif source == "X":
        try:
            matrix = adata.X
        except KeyError:  # a backed file without X
            matrix = None
    else:
        matrix = adata.layers.get(parse_layer_name(source))
    if matrix is None:
        return None
    if matrix.dtype.kind not in "biuf":
        raise InputError(
            t"{format_source(source)} has dtype {matrix.dtype}, which cannot represent counts. Convert it to numbers.",
            parameter="layer",
        )
    return Store(matrix)


def find_raw_columns(adata: AnnData) -> Ints | None:
    """Return the column of `raw` for each gene of `adata`, or None if any is missing or ambiguous."""
    raw = cast(Raw, adata.raw)
    # A conversion from Seurat leaves the gene names in a column of `raw.var`.
    name_columns = (pd.Index(read_column(raw, "var", column)) for column in raw.var.columns)
    for names in chain([raw.var_names], name_columns):
        if names.equals(adata.var_names):
            return np.arange(adata.n_vars)
        unique_indices = np.flatnonzero(~names.duplicated(keep=False))
        matches = names[unique_indices].get_indexer(adata.var_names)
        if (matches >= 0).all():
            return unique_indices[matches]
    return None
