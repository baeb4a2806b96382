"""The residuals of winsorized counts about their batch's mean, and the strata of cells that share a weight."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy import sparse

from ..._core.types import Floats, Ints
from ..._counts.store import Block
from .pairs import Floats32
from .reader import CellGroup

STRATA_PER_DOUBLING = 2
MAX_SEGMENT_CELLS = 64  # so that a segment stays in the CPU cache


def assign_strata(group: CellGroup) -> Ints:
    """Return each cell's stratum: its batch and its bin of log size factors, as a consecutive code."""
    bins = np.floor(STRATA_PER_DOUBLING * np.log2(group.size_factors / group.size_factors.mean())).astype(np.int64)
    return np.unique(group.batches * (np.ptp(bins) + 1) + bins - bins.min(), return_inverse=True)[1]


@dataclass(frozen=True)
class ResidualChunk:
    """The part of a `ResidualModel` for a range of cells."""

    size_factors: Floats32
    scales: Floats32
    strata: Ints  # indices into `rates`
    rates: Floats32  # strata x genes
    excess_counts: sparse.csr_array

    def compute_residuals(self, block: Block) -> tuple[Floats32, list[tuple[int, slice]]]:
        """Return the residuals with the cells sorted by stratum, and the stratum and rows of each segment of cells."""
        order = np.argsort(self.strata, kind="stable")
        residuals = block[order].toarray()
        excess = self.excess_counts[order].tocoo()
        residuals[excess.coords] -= excess.data
        segments = [
            (stratum, slice(start, min(start + MAX_SEGMENT_CELLS, stop)))
            for stratum, (first, stop) in enumerate(pairwise([0, *np.cumsum(np.bincount(self.strata))]))
            for start in range(first, stop, MAX_SEGMENT_CELLS)
        ]
        for stratum, rows in segments:
            residuals[rows] -= np.outer(self.size_factors[order[rows]], self.rates[stratum])
            residuals[rows] *= self.scales[order[rows], None]
        return residuals, segments


class ResidualModel:
    """Defines the residuals (x − sr) / √(1 − h), for the rate r of a gene in a batch and the leverage h of a cell.

    Size factors s are rescaled to a mean of 1, so that float32 suffices. With `are_totals`, they sum the counts.
    """

    def __init__(
        self, group: CellGroup, batch_totals: Floats, excess_counts: sparse.csr_array, *, are_totals: bool
    ) -> None:
        mean_size_factor = group.size_factors.mean()
        self.size_factors = group.size_factors / mean_size_factor
        self.excess_counts = excess_counts
        self.strata = assign_strata(group)
        self.stratum_sizes = np.bincount(self.strata)
        stratum_batches = np.empty(len(self.stratum_sizes), np.int64)
        stratum_batches[self.strata] = group.batches
        self.stratum_batch_sizes = group.batch_sizes[stratum_batches]
        leverages = group.size_factors / group.batch_depths[group.batches]
        self.scales = 1 / np.sqrt(np.maximum(1 - leverages, np.finfo(np.float32).eps))

        excess = excess_counts.tocoo()
        totals = batch_totals.copy()
        np.subtract.at(totals, (group.batches[excess.row], excess.col), excess.data)
        self.totals = totals[stratum_batches]  # of each stratum's batch
        self.rates = self.totals * (mean_size_factor / group.batch_depths[stratum_batches, None])
        # Given their total, counts are multinomial: this times s·rⱼ·rₖ is missing from each of their covariances.
        self.multinomial_factor = 1 / mean_size_factor if are_totals else 0.0

    @cached_property
    def depth_sums(self) -> Floats:
        """Σs of each stratum, as a column."""
        return np.bincount(self.strata, self.size_factors).astype(np.float64)[:, None]

    @cached_property
    def squared_depth_sums(self) -> Floats:
        """Σs² of each stratum, as a column."""
        return np.bincount(self.strata, self.size_factors**2).astype(np.float64)[:, None]

    def get_chunk(self, cells: slice) -> tuple[Ints, ResidualChunk]:
        """Return the strata that occur in `cells`, and the chunk that indexes them."""
        strata, local_strata = np.unique(self.strata[cells], return_inverse=True)
        return strata, ResidualChunk(
            self.size_factors[cells].astype(np.float32),
            self.scales[cells].astype(np.float32),
            local_strata,
            self.rates[strata].astype(np.float32),
            self.excess_counts[cells],
        )
