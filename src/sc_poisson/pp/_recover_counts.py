"""Recovery of counts from normalised values."""

from functools import partial
from typing import Any, cast

import numpy as np
from anndata import AnnData, Raw

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.counts import find_counts, recover_count_matrix, validate_adata_counts
from .._anndata.inputs.genes import get_expression_mask
from .._anndata.inputs.metadata import read_stored_totals
from .._anndata.inputs.size_factors import get_layer_totals_column
from .._anndata.inputs.sources import (
    COUNTS_LAYER,
    UNMATCHED_RAW_MESSAGE,
    find_raw_columns,
    list_candidate_sources,
    open_store,
)
from .._anndata.storage.keys import add_key_prefix
from .._anndata.tool_context import run_tool
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._core.hints import Hint
from .._core.log import logger
from .._core.threads import Pool
from .._counts.margins import Margins, compute_margins
from .._counts.recovery import UnrecoverableError
from .._counts.source_names import format_layer_source, format_source
from .._counts.store import Store
from .._counts.values import ValueKind, classify_fractional_values, sample_cells


@accept_accessors
@expand_docstring
def recover_counts(
    adata: AnnData,
    *,
    layer: str | None = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Recover exact counts from normalised or log-normalised values.

    Each cell was multiplied by one number, and perhaps transformed by log1p in base e, 2 or 10. Both are inferred
    from the values. If any cell's values do not give exactly one set of counts, as after scaling, regression or
    rounding to too few digits, nothing is written.

    Parameters
    ----------
    adata
        Cells x genes.
    layer
        Where the values are. By default, the first of `X`, ``layers["counts"]`` and `raw` that gives counts.
    {key_added n_jobs copy}

    Returns
    -------
    The copy, if `copy`. These slots are written:

    ``layers["counts"]``
        Sparse int32 counts, which the tools then find. They are lazy if the values are in dask.
    ``obs["counts_total_counts"]``
        If `raw` was used and has more genes, the totals over them all, which become the size factors.

    Examples
    --------
    >>> import scanpy as sc, sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> counts = adata.X.copy()
    >>> sc.pp.normalize_total(adata)
    >>> sc.pp.log1p(adata)
    >>> scp.pp.recover_counts(adata)
    >>> (adata.layers["counts"] != counts).nnz
    0
    """
    pool = Pool.from_n_jobs(n_jobs)
    with run_tool("recovering counts", adata, key_added=key_added, copy=copy) as tool:
        name = add_key_prefix(COUNTS_LAYER, key_added)
        counts, source = _recover_first_source(adata, layer, pool)
        logger.info("recovered the counts from %s", format_source(source))
        obs = {}
        if source == "raw":
            if (columns := find_raw_columns(adata)) is None:
                raise InputError(UNMATCHED_RAW_MESSAGE)
            if counts.shape[1] > adata.n_vars:
                totals = _compute_margins(counts, cast(Raw, adata.raw), pool).cell_totals
                if not any((stored.molecules >= totals).all() for stored in read_stored_totals(adata)):
                    obs[get_layer_totals_column(name)] = totals
            counts = counts[:, columns]
        _check_existing_counts(adata, counts, source, name, pool)
        tool.write_slots(layers={name: counts}, obs=obs)
    return tool.return_value


def _recover_first_source(adata: AnnData, layer: str | None, pool: Pool) -> tuple[Any, str]:
    """Return the counts of the first source from which they can be recovered, and that source."""
    failures = t""
    for source in list_candidate_sources(adata, layer):
        if (store := open_store(adata, source)) is None:
            continue
        try:
            return recover_count_matrix(adata, store, pool), source
        except UnrecoverableError as error:
            failures += t"Counts cannot be recovered from {format_source(source)}. {error}\n"
    raise InputError(t"{failures}Load the raw counts, or pass the normalised values as {Parameter('layer')}.")


def _compute_margins(counts: Any, annotations: AnnData | Raw, pool: Pool) -> Margins:
    """Return the margins of `counts`, whose columns are the features of `annotations`."""
    return cast(Margins, compute_margins(Store(counts), get_expression_mask(annotations), pool))


def _check_existing_counts(adata: AnnData, counts: Any, source: str, layer: str, pool: Pool) -> None:
    """Raise InputError if writing `layer` would overwrite other counts or their estimates, or shadow those in `raw`."""
    target = format_layer_source(layer)
    affected_sources = {target, "raw"} if layer == COUNTS_LAYER else {target}
    for affected_source in affected_sources - {source}:
        if (store := open_store(adata, affected_source)) is None:
            continue
        try:
            existing = find_counts(adata, pool, [affected_source], validator=partial(validate_adata_counts, adata))
            checksums = _compute_margins(counts, adata, pool).cells.checksum
            is_conflict = not np.array_equal(existing.margins.cells.checksum, checksums)
        except ValueError:
            is_conflict = (
                affected_source == target and classify_fractional_values(sample_cells(store)[1]) is ValueKind.FRACTIONAL
            )
        if is_conflict:
            raise InputError(
                t"{format_source(affected_source)} already contains other counts than those recovered from "
                t"{format_source(source)}.",
                hint=Hint.KEEP_EXISTING_COUNTS,
                parameter="key_added",
            )
