"""The input that both multi-gene solvers share."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..._core.errors import InputError, Parameter
from ..._core.hints import Hint
from ..._core.log import logger
from ..._core.types import Floats, Ints
from ..._counts.chunks import Chunks
from ..._measurement.fit_input import FitInput
from .model import GeneParameters
from .moments import estimate_gamma_moments
from .noise import Noise
from .totals import CountTotals


@dataclass(frozen=True)
class FitProblem:
    """The counts of the selected cells, and of the selected genes that are detected in them."""

    data: FitInput
    genes: Ints
    chunks: Chunks
    totals: CountTotals
    design: Floats  # of every cell, fitted or not
    means: Floats  # of every gene, fitted or not
    dispersions: Floats  # of every gene, fitted or not

    @classmethod
    def from_input(cls, data: FitInput) -> Self:
        """Read and summarize the counts of `data`."""
        means, dispersions = estimate_gamma_moments(data)
        genes = data.gene_indices[means[data.gene_indices] > 0]
        if not len(genes):
            raise InputError(
                t"None of the {len(data.gene_indices):,} selected genes has any counts in the selected cells.",
                hint=Hint.CHECK_GENE_SELECTION,
                parameter="mask_var",
            )
        if n_undetected := len(data.gene_indices) - len(genes):
            logger.info("%d genes have no counts and are excluded", n_undetected)
        chunks = Chunks(data.counts, data.cell_mask, genes, data.pool)
        totals = CountTotals.from_chunks(chunks)
        return cls(data, genes, chunks, totals, data.coding.build_design_matrix(data.design), means, dispersions)

    def resolve_rank(self, n_comps: int | None, default: int) -> int:
        """Return `n_comps`, or `default` for None. Raise InputError if `n_comps` exceeds a dimension of the counts."""
        max_rank = min(self.chunks.n_cells, self.chunks.n_genes)
        if n_comps is None:
            return min(default, max_rank)
        if n_comps > max_rank:
            raise InputError(
                t"{Parameter('n_comps', n_comps)} exceeds the maximum of {max_rank} for {self.chunks.n_cells:,} cells "
                t"and {self.chunks.n_genes:,} genes with counts."
            )
        return n_comps

    def build_gene_parameters(
        self, loadings: Floats, effects: Floats, noise: Noise, tables: dict[str, Floats]
    ) -> GeneParameters:
        """Return parameters for all genes from those of `genes`. `effects` has the intercept and bias, or is empty."""
        fitted_genes = GeneParameters(
            fitted=np.ones(len(self.genes), bool),
            regressed=np.zeros(len(self.genes), bool),
            mean=self.means[self.genes],
            dispersion=noise.phi,
            pi=noise.pi,
            intercept=effects[:, :1].sum(axis=1),  # 0 if there are no columns
            loadings=loadings,
            bias=effects[:, 1:],
            bias_centre=np.zeros(len(self.genes)),
            tables=tables,
        )
        return fitted_genes.expand_rows(self.genes, self.means, self.dispersions)
