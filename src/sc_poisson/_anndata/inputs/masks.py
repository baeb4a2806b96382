"""The parameters `mask_obs` and `mask_var`."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._core.errors import InputError, Parameter
from ..._core.types import Bools, Mask
from .columns import AXIS_ITEMS, Axis, resolve_vector
from .genes import get_expression_mask


def resolve_mask(adata: AnnData, axis: Axis, mask: Mask) -> Bools:
    """Resolve `mask_obs` or `mask_var`. None selects every cell, or every gene expression feature."""
    if mask is None:
        return np.ones(adata.n_obs, dtype=bool) if axis == "obs" else get_expression_mask(adata)
    parameter = f"mask_{axis}"
    values = resolve_vector(adata, axis, mask, parameter)
    if pd.api.types.infer_dtype(values, skipna=False) != "boolean" or values.isna().any():
        raise InputError(
            t"{Parameter(parameter)} must be boolean without missing values, but has dtype {values.dtype} and "
            t"{values.isna().sum():,} missing values."
        )
    if not values.any():
        raise InputError(t"{Parameter(parameter)} selects none of the {len(values):,} {AXIS_ITEMS[axis]}.")
    return values.to_numpy(dtype=bool, copy=True)
