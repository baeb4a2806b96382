"""The parameter `size_factors`."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._core.errors import InputError, Parameter
from ..._core.threads import Pool
from ..._core.types import Floats, SizeFactors
from ..._counts.source_names import parse_layer_name
from ..._counts.tiles import Counts
from ..._measurement.count_metadata import CountMetadata
from ..._measurement.size_factors import infer_size_factors, validate_size_factors
from .columns import resolve_vector


def get_layer_totals_column(layer: str) -> str:
    """Return the name of the `obs` column for size factors that are specific to `layer`, such as a thinned one."""
    return f"{layer}_total_counts"


def resolve_size_factors(
    adata: AnnData, counts: Counts, metadata: CountMetadata, size_factors: SizeFactors, pool: Pool
) -> tuple[Floats, str]:
    """Return the size factors and a description of their source. Cells with a size factor of 0 have no counts."""
    if size_factors is None:
        size_factors = _find_layer_column(adata, counts.source)
    if size_factors is None:
        return infer_size_factors(counts, metadata, pool)
    vector = resolve_vector(adata, "obs", size_factors, "size_factors")
    if not pd.api.types.is_numeric_dtype(vector) or pd.api.types.is_bool_dtype(vector):
        raise InputError(t"{Parameter('size_factors')} must be numbers, not {vector.dtype}.")
    values = vector.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)
    validate_size_factors(values, counts.margins, metadata.cell_names)
    return values, f"adata.obs[{size_factors!r}]" if isinstance(size_factors, str) else "the size_factors array"


def _find_layer_column(adata: AnnData, source: str) -> str | None:
    """Find the `obs` column of layer-specific size factors, under this package's name or scVelo's."""
    layer = parse_layer_name(source)
    names = () if layer is None else (get_layer_totals_column(layer), f"initial_size_{layer}")
    return next((name for name in names if name in adata.obs.columns), None)
