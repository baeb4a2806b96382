"""The search for counts among the matrices of an AnnData."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from string.templatelib import Template
from typing import Any

import numpy as np
from anndata import AnnData

from ..._core.arrays import format_names
from ..._core.errors import InputError, Parameter
from ..._core.hints import Hint
from ..._core.log import logger
from ..._core.threads import Pool
from ..._core.types import Ints
from ..._counts.margins import NO_ID, Margins, compute_margins
from ..._counts.recovery import recover_matrix
from ..._counts.source_names import format_layer_source, format_source, parse_layer_name
from ..._counts.store import Store
from ..._counts.tiles import Counts
from ..._counts.values import InvalidValue, ValueKind, classify_fractional_values, sample_cells
from ..._measurement.count_metadata import AnnotatedStore, CountMetadata
from ..._measurement.count_validation import validate_umi_counts
from .metadata import read_count_metadata, read_stored_totals
from .sources import UNMATCHED_RAW_MESSAGE, list_layer_names, open_store

HINT_BY_KIND = {
    ValueKind.NOT_FINITE: Hint.REMOVE_INVALID_ENTRIES,
    ValueKind.NEGATIVE: Hint.REMOVE_INVALID_ENTRIES,
    ValueKind.SCALED: Hint.LOAD_RAW_COUNTS,
    ValueKind.NORMALISED: Hint.RECOVER_COUNTS,
    ValueKind.LOG_NORMALISED: Hint.RECOVER_COUNTS,
    ValueKind.TRANSFORMED: Hint.LOAD_RAW_COUNTS,
    ValueKind.PARTLY_NORMALISED: Hint.LOAD_RAW_COUNTS,
    ValueKind.FRACTIONAL: Hint.ROUND_COUNTS,
    ValueKind.TOO_LARGE: Hint.LOAD_UMI_COUNTS,
}


def find_counts(
    adata: AnnData,
    pool: Pool,
    sources: list[str],
    *,
    round_counts: bool = False,
    ids: tuple[Ints, Ints] | None = None,
    validator: Callable[[Counts], None] = lambda _: None,
    metadata: CountMetadata | None = None,
) -> Counts:
    """Return the first of `sources` that contains counts for which `validator` does not raise InputError.

    If there is none, the error nests those of all sources. Pass `metadata` if it has already been read.
    """
    metadata = metadata or read_count_metadata(adata)
    ids = ids or (np.arange(adata.n_obs), np.arange(adata.n_vars))
    failures: list[Template] = []
    for source in sources:
        if (matrix := _open_source(adata, source, metadata)) is None:
            continue
        if matrix.columns is None:
            failures.append(t"Cannot use {format_source(source)}. {UNMATCHED_RAW_MESSAGE}")
            continue
        # Outside the `try`: a corrupt matrix is an error, not a reason to use the next source.
        result = _scan_source(matrix, pool, round_counts, ids)
        try:
            if isinstance(result, InvalidValue):
                raise _create_value_error(result, source, matrix, metadata)
            counts = Counts(matrix.store, source, matrix.columns, result, round_counts)
            validator(counts)
        except InputError as error:
            failures.append(t"Cannot use {format_source(source)}. {error}")
        else:
            logger.info("using the counts in %s", format_source(source))
            return counts

    failures = failures or [t"There is no matrix of counts: {format_source(sources[0])} is missing."]
    if other_layers := [name for name in list_layer_names(adata) if format_layer_source(name) not in sources]:
        failures.append(
            t"Other layers are not searched; select one with {Parameter('layer')}: {format_names(other_layers)}."
        )
    message, *remaining = failures
    for failure in remaining:
        message += t"\n{failure}"
    raise InputError(message, parameter="layer")


def validate_adata_counts(adata: AnnData, counts: Counts) -> None:
    """Raise InputError unless `counts` appear to be UMI counts, for a caller that has not read the metadata."""
    validate_umi_counts(counts, read_count_metadata(adata))


def recover_count_matrix(adata: AnnData, store: Store, pool: Pool) -> Any:
    """Recover the counts from the normalised matrix `store`, using any totals in `adata.obs`."""
    candidate_totals = [stored.molecules for stored in read_stored_totals(adata)]
    return recover_matrix(store, adata.obs_names.to_numpy(), candidate_totals, pool)


def _open_source(adata: AnnData, source: str, metadata: CountMetadata) -> AnnotatedStore | None:
    if source == "raw":
        return metadata.get_raw()
    if (store := open_store(adata, source)) is None:
        return None
    return AnnotatedStore(store, metadata.feature_names, metadata.is_gene, np.arange(adata.n_vars))


def _scan_source(
    matrix: AnnotatedStore, pool: Pool, round_counts: bool, ids: tuple[Ints, Ints]
) -> Margins | InvalidValue:
    """Compute the margins of `matrix`. Fractional values are rounded only if they are estimates of counts."""
    cell_ids, gene_ids = ids
    column_ids = np.full(matrix.store.matrix.shape[1], NO_ID)
    column_ids[matrix.columns] = gene_ids
    scan_matrix = partial(compute_margins, matrix.store, matrix.is_gene, pool, ids=(cell_ids, column_ids))
    result = scan_matrix()
    if isinstance(result, Margins) or result.kind is not ValueKind.FRACTIONAL:
        return result
    _, sample = sample_cells(matrix.store)
    kind = classify_fractional_values(sample)
    return (
        scan_matrix(round_counts=True) if round_counts and kind is ValueKind.FRACTIONAL else replace(result, kind=kind)
    )


def _create_value_error(
    invalid: InvalidValue, source: str, matrix: AnnotatedStore, metadata: CountMetadata
) -> InputError:
    hint = HINT_BY_KIND[invalid.kind]
    message = (
        t"The values are not counts: they are {invalid.kind} (cell {metadata.cell_names[invalid.row]!r}, "
        t"gene {matrix.feature_names[invalid.column]!r} has {invalid.value:.6g}). {hint}"
    )
    if hint is Hint.RECOVER_COUNTS and (layer := parse_layer_name(source)) is not None:
        message += t" Select these values with {Parameter('layer', layer)}."
    return InputError(message)
