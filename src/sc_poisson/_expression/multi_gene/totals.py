"""The summaries of the counts that the likelihood needs: totals and histograms."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import gammaln

from ..._core.types import Floats, Ints
from ..._counts.chunks import Chunk, Chunks


@dataclass(frozen=True)
class CountTotals:
    """Totals, and a histogram of counts above 1: gene `genes[k]` has count `counts[k]` in `frequencies[k]` cells."""

    cell_totals: Floats
    gene_totals: Floats
    genes: Ints
    counts: Floats
    frequencies: Floats

    @classmethod
    def from_chunks(cls, chunks: Chunks) -> Self:
        """Summarize `chunks` in one pass."""
        cell_totals = []
        gene_totals = np.zeros(chunks.n_genes)
        codes = np.empty(0, np.int64)
        frequencies = np.empty(0)
        for chunk_cell_totals, chunk_gene_totals, chunk_codes, chunk_frequencies in chunks.map(_summarize_chunk):
            cell_totals.append(chunk_cell_totals)
            gene_totals += chunk_gene_totals
            codes, inverse = np.unique(np.concatenate([codes, chunk_codes]), return_inverse=True)
            frequencies = np.bincount(inverse, np.concatenate([frequencies, chunk_frequencies])).astype(np.float64)
        counts, genes = np.divmod(codes, chunks.n_genes)
        return cls(np.concatenate(cell_totals), gene_totals, genes, counts.astype(np.float64), frequencies)

    def sum_by_gene(self, values: Floats) -> Floats:
        """Sum over cells a function of the count that is 0 at 0 and 1, and has `values` at `counts`."""
        return np.bincount(self.genes, self.frequencies * values, len(self.gene_totals)).astype(np.float64)

    @cached_property
    def log_factorials(self) -> float:
        """Σ log x!."""
        return float(self.frequencies @ gammaln(self.counts + 1))


def _summarize_chunk(chunk: Chunk) -> tuple[Floats, Floats, Ints, Ints]:
    """Return the cell totals, the gene totals, and the distinct (count, gene) codes with their frequencies."""
    matrix = chunk.to_csr()
    entries = np.flatnonzero(chunk.counts > 1)
    codes = chunk.counts[entries].astype(np.int64) * chunk.n_genes + chunk.indices[entries]
    cell_totals = matrix @ np.ones(chunk.n_genes)
    gene_totals = np.ones(len(chunk.rows)) @ matrix
    return cell_totals, gene_totals, *np.unique(codes, return_counts=True)
