"""Recovery of the counts from a matrix of normalised or log-normalised values."""

from enum import StrEnum
from typing import Any

import numpy as np
from scipy import sparse

from .._core.errors import InputError
from .._core.hints import Hint
from .._core.threads import Pool, partition_by_cost
from .._core.types import Floats
from .store import EMPTY_COUNT_BLOCK, Block, Store
from .transforms import LOW_PRECISION, NOT_INTEGER, SOLVED, TOO_FEW_VALUES, Transform
from .values import as_float_rows, sample_cells

TASK_ENTRIES = 2**22


class RecoveryFailure(StrEnum):
    """Why values do not determine counts. Each completes the sentence "The values ..."."""

    NOT_POSITIVE = "include negative or missing entries, as scaled data do"
    NOT_INTEGER = "are not integers under any scaling"
    LOW_PRECISION = "have too few digits to determine its counts"
    TOO_FEW_VALUES = "are too few to determine its scale"


FAILURE_BY_STATUS = {
    NOT_INTEGER: RecoveryFailure.NOT_INTEGER,
    LOW_PRECISION: RecoveryFailure.LOW_PRECISION,
    TOO_FEW_VALUES: RecoveryFailure.TOO_FEW_VALUES,
}


class UnrecoverableError(InputError):
    """A cell's values do not determine its counts."""


def recover_matrix(store: Store, cell_names: Any, candidate_totals: list[Floats], pool: Pool) -> Any:
    """Return the counts as a CSR matrix, or for dask as an array of CSR blocks.

    The cells may have been divided by one of `candidate_totals`.
    """
    n_cells, n_columns = store.matrix.shape
    sample_rows, sample = sample_cells(store)
    transform = Transform()
    if len(sample_rows):
        _check_positive(sample)
        transform, _ = Transform.infer(sample)
        transform = transform.with_totals(sample, sample_rows, [np.ones(n_cells), *candidate_totals])
    row_ranges = partition_by_cost(np.full(n_cells, n_columns), TASK_ENTRIES)
    columns = np.arange(n_columns)

    def submit_recovery(rows: slice) -> Any:
        block = store.read(rows, columns, as_float_rows)
        return store.call(_recover_block, transform.select_cells(rows), cell_names[rows], block)

    if not store.is_dask:
        return sparse.vstack(pool.map(submit_recovery, row_ranges, "recovering"), format="csr")
    tasks = [submit_recovery(rows) for rows in row_ranges]
    store.compute([task.nnz for task in tasks], "recovering")  # raises any error now, not when the result is computed
    return Store.concatenate_tasks(
        tasks, [(rows.stop - rows.start, n_columns) for rows in row_ranges], EMPTY_COUNT_BLOCK
    )


def _recover_block(transform: Transform, cell_names: Any, block: Block) -> sparse.csr_matrix:
    values = block.tocsr()
    _check_positive(values)
    counts, _, statuses = transform.invert(values)
    if len(failed_rows := np.flatnonzero(statuses != SOLVED)):
        row = failed_rows[statuses[failed_rows].argmin()]  # the most severe failure
        message = t"The values of cell {cell_names[row]!r} {FAILURE_BY_STATUS[statuses[row]]}."
        if statuses[row] == TOO_FEW_VALUES:
            raise UnrecoverableError(t"{message} Remove such cells, or provide their totals.", hint=Hint.STORE_TOTALS)
        raise UnrecoverableError(message)
    return sparse.csr_matrix((counts, values.indices, values.indptr), values.shape)


def _check_positive(values: sparse.csr_array) -> None:
    if not (np.isfinite(values.data).all() and (values.data > 0).all()):
        raise UnrecoverableError(t"The values {RecoveryFailure.NOT_POSITIVE}.")
