"""Validation, classification and conversion of the values of a matrix."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from scipy import sparse

from .._core.limits import MAX_COUNT
from .._core.types import Bools, Floats, Ints
from .store import Block, Store
from .transforms import Transform

# A value this close to an integer is a count with floating-point error.
INTEGER_TOLERANCE = 1e-4
# The logarithm of a count or of a count per million is below this.
MAX_LOG_COUNT = 20.0
# Values are classified from the `SAMPLE_SIZE` cells with the most nonzeros among the first `SAMPLE_CANDIDATES`.
SAMPLE_SIZE = 30
SAMPLE_CANDIDATES = 1000
# Estimates of counts have more integers than this fraction, because most molecules map to one gene only.
MIN_INTEGER_FRACTION = 0.25
# A transform is identified if it solves more than this fraction of the sampled cells.
MIN_SOLVED_FRACTION = 0.9

# A cell is normalised if its minimum fractional value is frequent and not negligible,
MIN_REPEATS = 8
MIN_REPEAT_FRACTION = 0.25
NEGLIGIBLE_ESTIMATE = 1e-5
# unless that value is a molecule split evenly between genes.
MAX_MULTIMAPPED_GENES = 10
MULTIMAPPING_TOLERANCE = 0.015
# A cell is also normalised if it is sparse, mostly fractional, and has no fractional value as small as one molecule.
MIN_FRACTIONAL_VALUES = 30
MAX_DENSITY = 0.6
MAX_SINGLETON_VALUE = 1.5


class ValueKind(StrEnum):
    """Why values are not counts. Each completes the sentence "they are ..."."""

    NOT_FINITE = "not all finite"
    NEGATIVE = "partly negative"
    SCALED = "scaled values or residuals"
    NORMALISED = "normalised counts"
    LOG_NORMALISED = "log-transformed counts"
    TRANSFORMED = "normalised or log-transformed values from which counts cannot be recovered"
    PARTLY_NORMALISED = "normalised or log-transformed, at least in some cells"
    FRACTIONAL = "fractional estimates of counts"
    TOO_LARGE = f"above the limit of {MAX_COUNT:,} for one count"


@dataclass(frozen=True)
class InvalidValue:
    """An entry that is not a count."""

    kind: ValueKind
    row: int
    column: int
    value: float


def find_invalid_value(block: Block, *, round_counts: bool) -> InvalidValue | None:
    """Return the first entry of `block` that is not a count. With `round_counts`, estimates of counts are valid."""
    data = block.data
    if data.size == 0:
        return None
    min_value = data.min()
    max_value = data.max()
    if not (np.isfinite(min_value) and np.isfinite(max_value)):
        return _locate_first(block, ~np.isfinite(data), ValueKind.NOT_FINITE)
    if min_value < 0:
        is_scaled = np.mean(data < 0) > 0.1 and (data != np.rint(data)).any()
        return _locate_first(block, data < 0, ValueKind.SCALED if is_scaled else ValueKind.NEGATIVE)
    if float(max_value) > MAX_COUNT:
        return _locate_first(block, data > MAX_COUNT, ValueKind.TOO_LARGE)
    if data.dtype.kind != "f" or np.array_equal(data, np.rint(data)):
        return None
    is_invalid = _mark_normalised_entries(block) if round_counts else _is_fractional(data)
    if not is_invalid.any():
        return None
    return _locate_first(block, is_invalid, ValueKind.PARTLY_NORMALISED if round_counts else ValueKind.FRACTIONAL)


def _locate_first(block: Block, is_invalid: Bools, kind: ValueKind) -> InvalidValue:
    entries = block.tocoo()
    invalid_indices = np.flatnonzero(is_invalid)
    first = invalid_indices[np.lexsort((entries.col[invalid_indices], entries.row[invalid_indices]))[0]]
    return InvalidValue(kind, int(entries.row[first]), int(entries.col[first]), float(entries.data[first]))


def as_counts(block: Block) -> Block:
    """Convert validated values to int32 counts without explicit zeros."""
    is_float = block.data.dtype.kind == "f"
    data = np.rint(block.data, out=np.empty(len(block.data), np.int32), casting="unsafe") if is_float else block.data
    index_dtype = np.int32 if block.nnz < 2**31 else np.int64
    indices, indptr = (array.astype(index_dtype, copy=False) for array in (block.indices, block.indptr))
    counts = type(block)((data.astype(np.int32, copy=False), indices, indptr), block.shape)
    if not counts.data.all():
        counts = counts.copy()
        counts.eliminate_zeros()
    return counts


def as_float_rows(block: Block) -> Block:
    """Copy `block` to a float64 CSR array without explicit zeros."""
    values = block.tocsr().astype(np.float64)
    values.eliminate_zeros()
    return values


def sample_cells(store: Store) -> tuple[Ints, sparse.csr_array]:
    """Return the row indices and the values of the cells from which the values are classified."""
    n_cells, n_columns = store.matrix.shape
    candidate_rows = slice(0, min(n_cells, SAMPLE_CANDIDATES))
    candidates = store.compute([store.read(candidate_rows, np.arange(n_columns), as_float_rows)])[0].tocsr()
    nonzeros = np.diff(candidates.indptr)
    rows = np.argsort(-nonzeros, kind="stable")[: min(SAMPLE_SIZE, np.count_nonzero(nonzeros))]
    return rows, candidates[rows]


def classify_fractional_values(sample: sparse.csr_array) -> ValueKind:
    """Classify the fractional values of a `sample` of complete rows."""
    if not (np.isfinite(sample.data).all() and sample.nnz and sample.data.min() > 0):
        return ValueKind.FRACTIONAL
    if np.mean(~_is_fractional(sample.data)) > MIN_INTEGER_FRACTION:
        return ValueKind.FRACTIONAL
    transform, solved_fraction = Transform.infer(sample)
    if solved_fraction > MIN_SOLVED_FRACTION:
        return ValueKind.NORMALISED if transform.log_base is None else ValueKind.LOG_NORMALISED
    can_be_log = sample.data.max() < MAX_LOG_COUNT
    if _is_constant(sample.sum(axis=1)) or (can_be_log and _is_constant(sample.expm1().sum(axis=1))):
        return ValueKind.TRANSFORMED
    return ValueKind.TRANSFORMED if _mark_normalised_entries(sample).any() else ValueKind.FRACTIONAL


def _is_constant(totals: Floats) -> bool:
    return len(totals) > 1 and bool(np.ptp(totals) < 1e-3 * totals.mean())


def _is_fractional(values: Floats) -> Bools:
    return np.abs(values - np.rint(values)) > INTEGER_TOLERANCE * np.minimum(values, 100)


def _mark_normalised_entries(block: Block) -> Bools:
    """Mark the minimum fractional value of each normalised cell, which is the value of one molecule.

    Such a cell repeats that value, or is sparse and has no value as small as one molecule. Estimates of counts do
    neither, except for molecules that are split evenly between genes.
    """
    rows = block.tocoo().row
    values = block.data.astype(np.float64)
    is_fractional = _is_fractional(values)
    minima = np.full(block.shape[0], np.inf)
    np.minimum.at(minima, rows[is_fractional], values[is_fractional])
    is_minimum = values == minima[rows]
    n_repeats, n_fractional, n_nonzero = (
        np.bincount(rows[mask], minlength=len(minima)) for mask in (is_minimum, is_fractional, values > 0)
    )

    multiples = np.outer(np.where(n_fractional > 0, minima, 0), np.arange(2, MAX_MULTIMAPPED_GENES + 1))
    has_integer_multiple = (np.abs(multiples - np.rint(multiples)) < MULTIMAPPING_TOLERANCE).any(axis=1)
    # However many genes share a molecule, its shares sum to an integer, and the cell's other molecules are integers.
    shared_molecules = np.where(n_fractional > 0, minima, 0) * n_repeats
    sums_to_integer = np.abs(shared_molecules - np.maximum(np.rint(shared_molecules), 1)) < MULTIMAPPING_TOLERANCE
    is_mostly_fractional = n_fractional > (1 - MIN_INTEGER_FRACTION) * n_nonzero
    is_multimapped = (
        (has_integer_multiple & (minima > MULTIMAPPING_TOLERANCE)) | sums_to_integer | ~is_mostly_fractional
    )
    is_frequent = (n_repeats >= MIN_REPEATS) & (n_repeats > MIN_REPEAT_FRACTION * n_fractional)
    repeats_minimum = is_frequent & (minima > NEGLIGIBLE_ESTIMATE) & ~is_multimapped

    is_sparse = (n_fractional >= MIN_FRACTIONAL_VALUES) & (n_nonzero < MAX_DENSITY * block.shape[1])
    lacks_singletons = is_sparse & is_mostly_fractional & (minima > MAX_SINGLETON_VALUE)
    return is_minimum & (repeats_minimum | lacks_singletons)[rows]


def get_kernel_arrays(block: Block, major_range: slice | None = None) -> tuple[Ints, Ints, Ints]:
    """Return `indptr`, `indices` and the counts of a range of the major axis, in the dtypes that kernels take."""
    indptr = block.indptr if major_range is None else block.indptr[major_range.start : major_range.stop + 1]
    indptr = indptr.astype(np.int64)
    entries = slice(indptr[0], indptr[-1])
    indices, counts = (np.require(array[entries], np.int32, ["C", "W"]) for array in (block.indices, block.data))
    return indptr - indptr[0], indices, counts
