"""Resolution of column names and arrays against `obs` and `var`, in memory or lazy."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData, Raw

from ..._core.arrays import format_names
from ..._core.errors import InputError, Parameter
from ..._core.hints import Hint
from ..._core.types import Background, Floats
from .accessors import Axis, read_referenced_vector
from .labels import R_INTEGER_NA

AXIS_ITEMS: dict[Axis, str] = {"obs": "cells", "var": "genes"}


def read_column(adata: AnnData | Raw, axis: Axis, name: str, *, parameter: str | None = None) -> pd.Series:
    """Read the column `name` of `obs` or `var`. `parameter` is the public parameter that named it, for errors."""
    frame = getattr(adata, axis)
    if name in frame.columns:
        return _replace_r_integer_na(
            frame[name] if isinstance(frame, pd.DataFrame) else frame[[name]].to_memory()[name]
        )
    vector = read_referenced_vector(adata, axis, name) if isinstance(adata, AnnData) else None
    if vector is None:
        origin = t"" if parameter is None else t" for {Parameter(parameter)}"
        raise InputError(
            t"There is no column {name!r} in {axis}{origin}. The columns are: {format_names(list(frame.columns))}.",
            hint=Hint.ADD_OBS_COLUMN if axis == "obs" else None,
        )
    return vector


def _replace_r_integer_na(column: pd.Series) -> pd.Series:
    """Return `column` with R's integer NA as a missing value. Integers keep their type, and so their labels."""
    if column.dtype.kind not in "if" or column.dtype.itemsize < 4 or not (is_missing := column == R_INTEGER_NA).any():
        return column
    return (column.astype("Int64") if column.dtype.kind == "i" else column).mask(is_missing)


def has_column(adata: AnnData, axis: Axis, name: str) -> bool:
    """Return whether `read_column` can read `name`."""
    return name in getattr(adata, axis).columns or read_referenced_vector(adata, axis, name) is not None


def read_numeric_column(adata: AnnData, axis: Axis, name: str) -> Floats | None:
    """Read the column `name` as floats, or return None if it is missing or not numeric."""
    if name not in getattr(adata, axis).columns:
        return None
    values = read_column(adata, axis, name)
    if not pd.api.types.is_numeric_dtype(values):
        return None
    return values.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)


def resolve_vector(adata: AnnData, axis: Axis, value: Any, parameter: str) -> pd.Series:
    """Resolve the `value` of `parameter`, a column name or an array, to one element per cell or gene."""
    if isinstance(value, str):
        return read_column(adata, axis, value, parameter=parameter)
    names = getattr(adata, f"{axis}_names")
    vector = _align_series(value, names, axis, parameter) if isinstance(value, pd.Series) else np.asarray(value)
    if vector.ndim == 2 and 1 in vector.shape:  # as the sums of a sparse matrix are
        vector = np.ravel(vector)
    if vector.shape != (len(names),):
        raise InputError(
            t"{Parameter(parameter)} must have one value for each of the {len(names):,} {AXIS_ITEMS[axis]}, "
            t"but has shape {vector.shape}."
        )
    return pd.Series(vector)


def _align_series(series: pd.Series, names: pd.Index, axis: Axis, parameter: str) -> pd.Series:
    """Reorder `series` by `names`. A series whose index has none of them is used by position."""
    if series.index.equals(names) or not series.index.isin(names).any():
        return series
    mismatches = [*series.index[series.index.duplicated()].unique(), *names[~names.isin(series.index)]]
    if mismatches:
        raise InputError(
            t"The index of {Parameter(parameter)} does not match {axis}_names. "
            t"These names are duplicated or missing: {format_names(mismatches)}."
        )
    return series.loc[names]


def read_background(adata: AnnData, background: Background) -> Floats:
    """Resolve `background` to one value per gene. None means no ambient RNA."""
    if background is None:
        return np.zeros(adata.n_vars)
    vector = resolve_vector(adata, "var", background, "background")
    values = pd.to_numeric(vector, errors="coerce").to_numpy(np.float64)
    is_valid = np.isfinite(values) & (values >= 0)
    if not is_valid.all():
        gene = int(np.argmin(is_valid))
        raise InputError(
            t"{Parameter('background')} must be a finite, non-negative number for each gene, but gene "
            t"{adata.var_names[gene]!r} has {vector.iloc[gene]}. Run scp.pp.background."
        )
    return values
