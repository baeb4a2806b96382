"""Evaluating quantities over tiles of counts, in tasks of a few genes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ..._core.threads import Pool, partition_by_cost
from ..._core.types import Floats, Ints
from ..._counts.store import Block
from ..._counts.values import get_kernel_arrays
from ..._expression.single_gene.priors import Priors
from ..._measurement.bias import CellTerms
from ..._measurement.offsets import Offsets
from ..._measurement.summary.columns import SortedCells
from ..quantities import Query
from .interpolation import evaluate_columns, scatter_columns

TASK_ENTRIES = 2**18
# With this many genes, a task writes a complete cache line in each row of the layer.
MIN_GENES_PER_TASK = 16
# The maximum interpolation error: relative for expression, and absolute for probabilities.
INTERPOLATION_TOLERANCE = 1e-5


@dataclass(frozen=True)
class GeneColumns:
    """The counts and priors of a range of genes, for cells that are sorted by group."""

    counts: sparse.csc_array  # int32; it may also contain columns outside `genes`
    genes: slice
    group_ptr: Ints
    log_sizes: Floats  # including the bias terms: a row for each of `genes`, or one for all
    priors: Priors  # of all genes of `counts`
    theta: float

    @property
    def units(self) -> slice:
        """The range of `priors` that belongs to `genes`."""
        n_groups = len(self.group_ptr) - 1
        return slice(self.genes.start * n_groups, self.genes.stop * n_groups)

    @property
    def nonzeros(self) -> tuple[Ints, Ints, Ints]:
        """The CSC arrays of `genes`, in the dtypes that kernels require."""
        return get_kernel_arrays(self.counts, self.genes)

    def evaluate_quantity(
        self, quantity: int, argument: float = 0.0, tolerance: float = INTERPOLATION_TOLERANCE
    ) -> Floats:
        """Return genes x cells of `quantity`."""
        out = np.empty((self.genes.stop - self.genes.start, self.counts.shape[0]))
        prior_ptr = self.priors.indptr[self.units.start : self.units.stop + 1]
        evaluate_columns(
            *self.nonzeros,
            self.group_ptr,
            self.log_sizes,
            prior_ptr,
            self.priors.components,
            self.theta,
            quantity,
            float(argument),
            tolerance,
            out,
        )
        return out


@dataclass(frozen=True)
class TileModel:
    """The part of a fit that one tile needs. It is small, since dask copies it to a worker."""

    cells: SortedCells
    terms: CellTerms  # in the order of `cells`
    offsets: Offsets  # in the order of `cells`
    priors: Priors
    bias: Floats
    theta: float

    def map_genes[Result](self, function: Callable[[GeneColumns], Result], block: Block, pool: Pool) -> list[Result]:
        """Apply `function` to consecutive ranges of the genes of `block`."""
        counts = self.cells.extract_columns(block)
        n_cells, n_genes = counts.shape

        def process_genes(genes: slice) -> Result:
            log_sizes = self.offsets.add_to_log_sizes(self.terms.compute_log_sizes(self.bias[genes]), counts, genes)
            return function(GeneColumns(counts, genes, self.cells.stratum_ptr, log_sizes, self.priors, self.theta))

        genes_per_thread = math.ceil(n_genes / pool.n_threads)
        genes_per_task = min(max(MIN_GENES_PER_TASK, TASK_ENTRIES // max(n_cells, 1)), genes_per_thread)
        return pool.map(process_genes, partition_by_cost(np.ones(n_genes), genes_per_task))

    def write_quantity(self, query: Query, block: Block, pool: Pool, out: NDArray[Any]) -> None:
        """Evaluate `query` for the counts in `block`, and write the result to `out`, which is cells x genes."""

        def write_columns(columns: GeneColumns) -> None:
            values = columns.evaluate_quantity(query.quantity, query.argument)
            scatter_columns(values, self.cells.order, query.scale, columns.genes.start, out)

        self.map_genes(write_columns, block, pool)
