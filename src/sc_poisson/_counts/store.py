"""Partitioned reads of a matrix. Only this module depends on the array types that an AnnData can contain."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise, product
from typing import Any

import numpy as np
from anndata.abc import CSCDataset, CSRDataset
from scipy import sparse

from .._core.errors import InputError
from .._core.log import create_progress_bar
from .._core.threads import Pool, partition_by_cost
from .._core.types import Ints

type Block = sparse.csr_array | sparse.csc_array
# The rows and the columns of one read.
type Partition = tuple[slice, slice]

EMPTY_COUNT_BLOCK = sparse.csr_matrix((0, 0), dtype=np.int32)  # the `meta` of a dask array of counts
# Sizes of a partition, in stored values. A small sparse matrix is split too, to use several threads.
DENSE_PARTITION_SIZE = 2**23
MAX_SPARSE_PARTITION_SIZE = 2**22
MIN_SPARSE_PARTITION_SIZE = 2**19
MIN_PARTITION_COUNT = 5
MAX_READER_THREADS = 4
MAX_BATCH_RECORDS = 2**21  # rows plus columns of the partitions in one dask graph


@dataclass(frozen=True)
class Store:
    """A cells x genes matrix: dense or sparse, in memory, on disk or in dask."""

    matrix: Any

    @property
    def is_dask(self) -> bool:
        """Whether reads are dask tasks."""
        return hasattr(self.matrix, "__dask_graph__")

    @property
    def is_remote(self) -> bool:
        """Whether reads run on a dask cluster."""
        if not self.is_dask:
            return False
        from dask import config

        return "distributed" in str(config.get("scheduler", ""))

    @property
    def is_in_memory(self) -> bool:
        """Whether reads need no I/O."""
        return isinstance(self.matrix, np.ndarray) or sparse.issparse(self.matrix)

    @property
    def is_row_major(self) -> bool:
        """Whether ranges of cells are cheaper to read than ranges of genes."""
        if self.is_dask:
            return self.matrix.numblocks[0] >= self.matrix.numblocks[1]
        return getattr(self.matrix, "format", None) != "csc"

    @property
    def _is_sparse(self) -> bool:
        return sparse.issparse(self.matrix) or isinstance(self.matrix, CSRDataset | CSCDataset)

    @cached_property
    def _sparse_arrays(self) -> tuple[Any, ...]:
        """The `data`, `indices` and `indptr`. On disk, slicing these is many times faster than slicing the matrix."""
        names = ("data", "indices", "indptr")
        return tuple(getattr(self.matrix, name) if self.is_in_memory else self.matrix.group[name] for name in names)

    @cached_property
    def _delayed_chunks(self) -> Any:
        return self.matrix.to_delayed()

    @cached_property
    def _boundaries(self) -> tuple[list[int], list[int]]:
        """The row boundaries and the column boundaries of the partitions."""
        if self.is_dask:
            row_boundaries, column_boundaries = (np.cumsum([0, *sizes]).tolist() for sizes in self.matrix.chunks)
            return row_boundaries, column_boundaries
        n_major, n_minor = self.matrix.shape if self.is_row_major else self.matrix.shape[::-1]
        if self._is_sparse:
            n_values = self._sparse_arrays[0].shape[0] + 1
            size = min(max(n_values // MIN_PARTITION_COUNT, MIN_SPARSE_PARTITION_SIZE), MAX_SPARSE_PARTITION_SIZE)
            step = max(1, size * n_major // n_values)
        else:
            step = max(1, DENSE_PARTITION_SIZE // n_minor)
        major_boundaries = [*range(0, n_major, step), n_major]
        return (major_boundaries, [0, n_minor]) if self.is_row_major else ([0, n_minor], major_boundaries)

    def map_partitions(
        self, make_task: Callable[[Partition], Callable[[Block], Any]], pool: Pool, description: str
    ) -> Iterator[tuple[Partition, Any]]:
        """Run a task on every partition. The first runs alone, so that the caller can fail early."""
        first, *remaining = self._list_partitions()

        def submit_task(partition: Partition) -> Any:
            return self.call(_apply_to_block, make_task(partition), self._read_partition(partition))

        def compute_batch(batch: slice) -> Any:
            return self.compute([submit_task(partition) for partition in remaining[batch]])

        yield first, self.compute([submit_task(first)])[0]
        if self.is_dask:
            # A result has a record for each row and column of its partition, so batches bound the memory.
            record_counts = [rows.stop - rows.start + columns.stop - columns.start for rows, columns in remaining]
            batches = partition_by_cost(record_counts, MAX_BATCH_RECORDS)
            results: Iterator[Any] = chain.from_iterable(Pool().stream(compute_batch, batches, description))
        else:
            results = pool.stream(
                submit_task, remaining, description, buffer_size=min(pool.n_threads, MAX_READER_THREADS)
            )
        yield from zip(remaining, results, strict=True)

    def read(self, cells: slice, columns: Ints, convert: Callable[[Block], Block]) -> Any:
        """Return the block of `cells` and ascending `columns`, or the dask task that reads it."""
        if self._is_sparse and self.is_row_major and len(columns) == self.matrix.shape[1]:  # no slicing or stacking
            return _apply_to_block(convert, self._read_partition((cells, slice(None))))
        row_boundaries, column_boundaries = self._boundaries
        grid = []
        for top, bottom in pairwise(row_boundaries):
            rows = slice(max(top, cells.start), min(bottom, cells.stop))
            if rows.stop <= rows.start:
                continue
            rows_to_read = slice(top, bottom) if self.is_dask or not self.is_row_major else rows
            local_rows = slice(rows.start - rows_to_read.start, rows.stop - rows_to_read.start)
            blocks = []
            for left, right in pairwise(column_boundaries):
                local_columns = columns[np.searchsorted(columns, left) : np.searchsorted(columns, right)] - left
                if local_columns.size:
                    array = self._read_partition((rows_to_read, slice(left, right)))
                    blocks.append(self.call(_extract_block, array, local_rows, local_columns, convert))
            grid.append(blocks)
        return self.call(_stack_grid, grid)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call `function` now, or for a dask matrix return the task that calls it."""
        if not self.is_dask:
            return function(*arguments)
        from dask import delayed

        return delayed(function)(*arguments)

    def compute(self, tasks: list[Any], description: str | None = None) -> Any:
        """Return the results of `tasks`, which are return values of `call`."""
        if not self.is_dask:
            return tasks
        from dask import compute

        with create_progress_bar(description, 0) as bar:

            def set_total(graph: Any) -> None:
                if not bar.disable:
                    bar.total = _count_tasks(graph, [task.key for task in tasks])

            # Dask's (start, start_state, pretask, posttask, finish). Registered callbacks would also receive the
            # graphs of other threads.
            callbacks = (set_total, None, None, lambda *_: bar.update(), None)
            return compute(*tasks, callbacks=[callbacks], optimize_graph=False)

    @staticmethod
    def concatenate_tasks(tasks: list[Any], shapes: list[tuple[int, int]], meta: Any, axis: int = 0) -> Any:
        """Concatenate the blocks that dask `tasks` return into a dask array. `meta` is an empty block of their type."""
        import dask.array as da

        arrays = [da.from_delayed(task, shape, meta=meta) for task, shape in zip(tasks, shapes, strict=True)]
        return da.concatenate(arrays, axis)

    def _list_partitions(self) -> list[Partition]:
        """List the non-empty partitions in row-major order."""
        row_ranges, column_ranges = (
            [slice(start, stop) for start, stop in pairwise(boundaries) if stop > start]
            for boundaries in self._boundaries
        )
        return list(product(row_ranges, column_ranges))

    def _read_partition(self, partition: Partition) -> Any:
        """Return the unvalidated array of `partition`, or its dask chunk."""
        rows, columns = partition
        if self.is_dask:
            # Empty chunks repeat a boundary; the last occurrence starts the non-empty chunk.
            i = np.searchsorted(self._boundaries[0], rows.start, "right") - 1
            j = np.searchsorted(self._boundaries[1], columns.start, "right") - 1
            return self._delayed_chunks[i, j]
        if not self._is_sparse:
            return self.matrix[rows] if self.is_row_major else self.matrix[:, columns]
        data, indices, indptr = self._sparse_arrays
        major_range = rows if self.is_row_major else columns
        indptr = indptr[major_range.start : major_range.stop + 1]
        entries = slice(int(indptr[0]), int(indptr[-1]))
        n_major = len(indptr) - 1
        # SciPy would otherwise upcast all of `indices` to the dtype of `indptr`.
        local_indptr = (indptr - indptr[0]).astype(sparse.get_index_dtype(maxval=indptr[-1] - indptr[0]))
        arrays = data[entries], indices[entries], local_indptr
        if self.is_row_major:
            return sparse.csr_array(arrays, shape=(n_major, self.matrix.shape[1]))
        return sparse.csc_array(arrays, shape=(self.matrix.shape[0], n_major))


def _count_tasks(graph: Any, keys: list[Any]) -> int:
    """Count the tasks of a dask `graph` that run to compute `keys`. Literal data are nodes, but do not run."""
    from dask.optimization import cull
    from dask.task_spec import DataNode

    required_nodes, _ = cull(graph, keys)
    return sum(not isinstance(node, DataNode) for node in required_nodes.values())


def _to_canonical_block(array: Any) -> Block:
    """Return a sparse array with sorted, unique indices, without modifying `array`."""
    if not sparse.issparse(array):
        dense = np.asarray(array)
        flat_indices = np.flatnonzero(dense != 0)
        indptr = np.searchsorted(flat_indices, np.arange(dense.shape[0] + 1) * dense.shape[1])
        values = dense.ravel()[flat_indices]
        values = values.astype(np.result_type(values, np.float32) if values.dtype.kind == "f" else np.int64)
        indices = (flat_indices % dense.shape[1]).astype(np.int32)
        return sparse.csr_array((values, indices, indptr.astype(np.int32)), shape=dense.shape)
    block = sparse.csc_array(array) if array.format == "csc" else sparse.csr_array(array)
    if not block.has_canonical_format:
        # Upcast first, because the sum of duplicates could overflow a narrow dtype.
        block = type(block)((block.data.astype(np.float64), block.indices.copy(), block.indptr.copy()), block.shape)
        block.sum_duplicates()
    return block


def _check_sparse_indices(array: Any) -> None:
    """Raise InputError for a corrupt sparse matrix, with which compiled code would access memory out of bounds."""
    if not (sparse.issparse(array) and array.format in ("csr", "csc")):
        return
    n_minor = array.shape[1] if array.format == "csr" else array.shape[0]
    for index in (array.indices.min(initial=0), array.indices.max(initial=0)):
        if not 0 <= index < n_minor:
            raise InputError(
                t"The sparse matrix is corrupt: index {index} is out of bounds for size {n_minor:,}. Save it again."
            )
    if (is_decreasing := np.diff(array.indptr) < 0).any():
        raise InputError(
            t"The sparse matrix is corrupt: indptr decreases {is_decreasing.sum():,} times. Save it again."
        )


def _apply_to_block(function: Callable[[Block], Any], array: Any) -> Any:
    _check_sparse_indices(array)
    return function(_to_canonical_block(array))


def _extract_block(array: Any, rows: slice, columns: Ints, convert: Callable[[Block], Block]) -> Block:
    _check_sparse_indices(array)
    if rows.stop - rows.start < array.shape[0]:
        array = array[rows]
    if len(columns) < array.shape[1]:
        array = array[:, columns]
    return convert(_to_canonical_block(array))


def _stack_grid(grid: list[list[Block]]) -> Block:
    rows = [row[0] if len(row) == 1 else sparse.hstack([block.tocsc() for block in row]) for row in grid]
    return rows[0] if len(rows) == 1 else sparse.vstack([row.tocsr() for row in rows])
