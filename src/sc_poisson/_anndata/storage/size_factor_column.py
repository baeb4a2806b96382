"""The size factor column of `obs`.

Fits store their own copies of the size factors, so an edit of the column would have no effect, and raises an error.
Edits are detected by comparison with a copy of the column in `obsm`.
"""

import numpy as np
from anndata import AnnData

from ..._core.errors import InputError
from ..._core.hints import Hint
from ..._core.types import Floats
from ..._measurement.fit_input import FitInput
from ..inputs.columns import read_numeric_column
from .keys import add_key_prefix
from .records import is_record, load_lazy_arrays

SIZE_FACTOR_COLUMN = "poisson_size_factor"


def write_size_factors(adata: AnnData, data: FitInput, key: str | None) -> str:
    """Write the size factors of `data`, unless the user edited the column, and return the slot."""
    name = add_key_prefix(SIZE_FACTOR_COLUMN, key)
    if not _is_edited(adata, name):
        adata.obs[name] = data.size_factors
        adata.obsm[name] = data.size_factors[:, None].copy()
    return f"obs[{name!r}]"


def check_size_factor_edit(adata: AnnData, size_factors: Floats, key: str | None) -> None:
    """Raise InputError if the user edited the column, and it differs from the `size_factors` in use."""
    name = add_key_prefix(SIZE_FACTOR_COLUMN, key)
    if _is_edited(adata, name) and not _matches_column(adata, name, size_factors):
        raise InputError(
            t"adata.obs[{name!r}] was edited, and differs from the size factors of this call. Only a new fit can "
            t"use it.",
            hint=Hint.PASS_EDITED_SIZE_FACTORS,
            parameter="size_factors",
        )


def _is_edited(adata: AnnData, name: str) -> bool:
    if name not in adata.obs.columns:
        return False
    if name in adata.obsm:
        return not _matches_column(adata, name, np.ravel(load_lazy_arrays(adata.obsm[name])))
    # Format version 1 stored no copy in `obsm`, so the column that it wrote is indistinguishable from an edit.
    return not any(is_record(entry) and entry["format_version"] == 1 for entry in adata.uns.values())


def _matches_column(adata: AnnData, name: str, size_factors: Floats) -> bool:
    column = read_numeric_column(adata, "obs", name)
    return column is not None and np.allclose(column, size_factors, rtol=1e-6, atol=0, equal_nan=True)
