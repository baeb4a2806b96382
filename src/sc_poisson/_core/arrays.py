"""Small operations on arrays and on lists of names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from .types import Columns, Floats, Ints

MAX_LISTED_NAMES = 8


def divide_or_zero(numerator: ArrayLike, denominator: ArrayLike) -> Floats:
    """Divide elementwise, with 0 where `denominator` is 0."""
    numerator, denominator = np.broadcast_arrays(numerator, denominator)
    return np.divide(numerator, denominator, out=np.zeros(numerator.shape), where=denominator != 0)


def expand_rows(values: Floats, indices: Ints, row_count: int) -> Floats:
    """Return an array of `row_count` rows that has `values` at `indices` and NaN elsewhere."""
    expanded = np.full((row_count, *values.shape[1:]), np.nan)
    expanded[indices] = values
    return expanded


def format_names(names: Sequence[Any] | pd.Index) -> str:
    """Format the first `MAX_LISTED_NAMES` names for a message."""
    text = ", ".join(repr(str(name)) for name in names[:MAX_LISTED_NAMES])
    return text + (", ..." if len(names) > MAX_LISTED_NAMES else "") or "none"


def as_list(columns: Columns) -> list[str]:
    """Convert None, one name or several names to a list."""
    return [] if columns is None else [columns] if isinstance(columns, str) else list(columns)


def to_string_array(values: Sequence[Any]) -> Any:
    """Convert `values` to an array of strings that h5ad and zarr both write, even if it is empty."""
    return np.array([str(value) for value in values], dtype=object)


def to_string_list(values: Any) -> list[str]:
    """Convert a stored list of strings, which a file returns as an array, to a list."""
    return [str(value) for value in np.asarray(values).tolist()]


def build_indptr(sizes: Any) -> Ints:
    """Return the index pointer of a ragged array whose rows have these `sizes`."""
    return np.cumulative_sum(sizes, dtype=np.int64, include_initial=True)


def take_ragged(indptr: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """Return the sizes of the given `rows` of a ragged array, and the indices of their entries."""
    sizes = indptr[rows + 1].astype(np.int64) - indptr[rows]
    return sizes, np.arange(sizes.sum()) + np.repeat(indptr[rows] - (np.cumsum(sizes) - sizes), sizes)
