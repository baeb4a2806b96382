"""The slots of `pp.background`, and the conversion of its rates to other size factors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from ..._core.threads import Pool
from ..._core.types import Floats
from ..._counts.tiles import Counts
from ..._measurement.fit_input import FitInput
from ..inputs.columns import read_numeric_column
from ..storage.keys import ResultKey, add_key_prefix
from ..storage.records import StoredResult, is_record
from ..storage.writer import make_record, write_record
from .counts import find_result_counts

BACKGROUND = "background"


def write_background(
    adata: AnnData, data: FitInput, rates: Floats, results: Mapping[str, Any], key: str | None
) -> list[str]:
    """Store `rates` with the size factors that are their unit, and list the slots."""
    name = add_key_prefix(BACKGROUND, key)
    record = make_record(data.provenance, **results)
    obsm = {name: data.size_factors[:, None].copy()}
    return write_record(adata, name, record, data.counts, var={name: rates}, obsm=obsm)


def rescale_background(adata: AnnData, rates: Floats, counts: Counts, size_factors: Floats, pool: Pool) -> Floats:
    """Convert `rates` that `pp.background` stored to the scale of `counts` per unit of `size_factors`.

    Other rates are returned unchanged, since the caller defines them on that scale.
    """
    stored = _find_background(adata, rates)
    if stored is None:
        return rates
    stored_size_factors = np.ravel(stored.read_array("obsm", stored.name))
    if np.allclose(stored_size_factors, size_factors, rtol=1e-6, atol=0):
        return rates
    # Ambient molecules are the same fraction of a thinned layer as of the complete counts.
    stored_total = find_result_counts(stored, pool).gene_totals.sum()
    count_ratio = counts.gene_totals.sum() / stored_total if stored_total else 1.0
    return rates * count_ratio * stored_size_factors.sum() / size_factors.sum()


def _find_background(adata: AnnData, rates: Floats) -> StoredResult | None:
    """Find the result with these `rates`, so that its column may be passed by name or as an array."""
    for name, entry in adata.uns.items():
        if not (f"_{name}".endswith(f"_{BACKGROUND}") and is_record(entry) and "obsm" in entry.get("slots", {})):
            continue
        column = read_numeric_column(adata, "var", name)
        if column is not None and np.array_equal(column, rates):
            key = name.removesuffix(BACKGROUND).removesuffix("_") or None
            return StoredResult(adata, BACKGROUND, ResultKey(key))
    return None
