"""The first pass over a matrix: it validates every value, and computes statistics of each cell and each gene.

The statistics include fingerprints, by which a stored fit identifies its counts. Each nonzero entry is hashed with its
cell id and gene id. The `checksum` of a cell or gene is the sum of its hashes, and its `min_hash` is their minimum.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .._core.jit import kernel, scalar
from .._core.numerics.hashing import RANDOM_BITS, draw_random_bits
from .._core.threads import Pool
from .._core.types import Bools, Floats, Ints
from .store import Block, Partition, Store
from .values import InvalidValue, as_counts, find_invalid_value, get_kernel_arrays

# A cell's `total` and `singletons` (entries equal to 1) are over genes, and its `non_gene_total` is over antibodies,
# peaks and guides. `is_counted` is 0 for those features, and 1 for genes and cells.
ADDITIVE_FIELDS = ("total", "non_gene_total", "nonzeros", "singletons", "checksum")
FIELDS = ("id", "is_counted", *ADDITIVE_FIELDS, "max_count", "min_hash")
STATISTICS_DTYPE = np.dtype((np.record, [(name, np.int64) for name in FIELDS]))
# A record array of `STATISTICS_DTYPE` with one record per row or column, or one such record.
type AxisStatistics = Any

NO_ID = -1  # of a column of `raw` that is not in the AnnData
# The low bits of a `min_hash` store the entry's id on the other axis.
ID_BITS = 27
ID_MASK = 2**ID_BITS - 1
NO_HASH = 2**RANDOM_BITS  # greater than any hash


@dataclass(frozen=True)
class Margins:
    """The statistics of each row and each column of a matrix."""

    cells: AxisStatistics
    genes: AxisStatistics

    @property
    def cell_totals(self) -> Floats:
        """Each cell's total count over genes."""
        return self.cells.total.astype(np.float64)


def compute_margins(
    store: Store, is_gene: Bools, pool: Pool, *, round_counts: bool = False, ids: tuple[Ints, Ints] | None = None
) -> Margins | InvalidValue:
    """Compute the margins, or return the first value that is not a count. Cell and gene `ids` default to indices."""
    cell_ids, gene_ids = ids or map(np.arange, store.matrix.shape)
    margins = _create_margins(cell_ids, gene_ids, is_gene)

    def make_task(partition: Partition) -> Callable[[Block], Margins | InvalidValue]:
        rows, columns = partition
        return partial(_compute_block_margins, cell_ids[rows], gene_ids[columns], is_gene[columns], round_counts)

    for (rows, columns), result in store.map_partitions(make_task, pool, "checking counts"):
        if isinstance(result, InvalidValue):
            return InvalidValue(result.kind, result.row + rows.start, result.column + columns.start, result.value)
        _merge_statistics(margins.cells[rows], result.cells)
        _merge_statistics(margins.genes[columns], result.genes)
    return margins


def _create_margins(cell_ids: Ints, gene_ids: Ints, is_gene: Bools) -> Margins:
    return Margins(_create_statistics(cell_ids, is_counted=True), _create_statistics(gene_ids, is_counted=is_gene))


def _create_statistics(ids: Ints, *, is_counted: Bools | bool) -> AxisStatistics:
    statistics: AxisStatistics = np.zeros(len(ids), STATISTICS_DTYPE).view(np.recarray)
    statistics.id = ids
    statistics.is_counted = is_counted
    statistics.min_hash = NO_HASH
    return statistics


def _merge_statistics(target: AxisStatistics, update: AxisStatistics) -> None:
    for name in ADDITIVE_FIELDS:
        target[name] += update[name]
    target.max_count = np.maximum(target.max_count, update.max_count)
    target.min_hash = np.minimum(target.min_hash, update.min_hash)


def _compute_block_margins(
    cell_ids: Ints, gene_ids: Ints, is_gene: Bools, round_counts: bool, block: Block
) -> Margins | InvalidValue:
    if invalid_value := find_invalid_value(block, round_counts=round_counts):
        return invalid_value
    margins = _create_margins(cell_ids, gene_ids, is_gene)
    is_csr = block.format == "csr"
    major, minor = (margins.cells, margins.genes) if is_csr else (margins.genes, margins.cells)
    _accumulate_entries(*get_kernel_arrays(as_counts(block)), is_csr, np.asarray(major), np.asarray(minor))
    return margins


@kernel
def _accumulate_entries(
    indptr: Ints, indices: Ints, counts: Ints, is_csr: bool, major: AxisStatistics, minor: AxisStatistics
) -> None:
    for i in range(len(major)):
        major_record = major[i]
        major_id = major_record.id
        is_counted = major_record.is_counted
        accumulator = _load_accumulator(major_record)
        for k in range(indptr[i], indptr[i + 1]):
            minor_record = minor[np.uint32(indices[k])]
            x = int(counts[k])
            cell_id, gene_id = (major_id, minor_record.id) if is_csr else (minor_record.id, major_id)
            entry_hash = draw_random_bits(x, (cell_id << ID_BITS) + gene_id) if gene_id != NO_ID else NO_HASH
            accumulator = _add_entry(accumulator, minor_record.id, minor_record.is_counted, x, entry_hash)
            minor_accumulator = _add_entry(_load_accumulator(minor_record), major_id, is_counted, x, entry_hash)
            _store_accumulator(minor_record, minor_accumulator)
        _store_accumulator(major_record, accumulator)


# The mutable fields of one record as a tuple, which can stay in registers.
type Accumulator = tuple[int, int, int, int, int, int, int]


@scalar
def _load_accumulator(record: AxisStatistics) -> Accumulator:
    return (
        record.total,
        record.non_gene_total,
        record.nonzeros,
        record.singletons,
        record.max_count,
        record.checksum,
        record.min_hash,
    )


@scalar
def _store_accumulator(record: AxisStatistics, accumulator: Accumulator) -> None:
    (
        record.total,
        record.non_gene_total,
        record.nonzeros,
        record.singletons,
        record.max_count,
        record.checksum,
        record.min_hash,
    ) = accumulator


@scalar
def _add_entry(accumulator: Accumulator, other_axis_id: int, is_counted: int, x: int, entry_hash: int) -> Accumulator:
    total, non_gene_total, nonzeros, singletons, max_count, checksum, min_hash = accumulator
    return (
        total + x * is_counted,
        non_gene_total + x * (1 - is_counted),
        nonzeros + 1,
        singletons + int(x == 1) * is_counted,
        max(max_count, x),
        checksum + (entry_hash & ID_MASK),
        min(min_hash, (entry_hash & ~ID_MASK) | (other_axis_id & ID_MASK)),
    )
