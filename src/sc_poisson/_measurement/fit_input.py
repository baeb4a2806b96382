"""The input of every fit."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._core.threads import Pool
from .._core.types import Bools, Floats, Ints
from .._counts.tiles import Counts
from .bias import Coding, Design, Factor


@dataclass(frozen=True)
class FitInput:
    """Everything that a fit reads from an AnnData. Per-cell arrays include the cells that are not fitted."""

    counts: Counts
    size_factors: Floats
    size_factor_source: str
    cell_mask: Bools  # the cells to fit: selected, labelled, and with a positive size factor
    gene_indices: Ints  # of the selected genes, in the AnnData
    is_gene: Bools  # of each feature of the AnnData, selected or not
    groups: Factor
    design: Design
    pool: Pool

    @property
    def median_size_factor(self) -> float:
        """The default `target_sum`, as in `scanpy.pp.normalize_total`."""
        return float(np.median(self.size_factors[self.size_factors > 0]))

    @cached_property
    def coding(self) -> Coding:
        """The centring and scaling of the bias terms."""
        return Coding.from_design(self.design, self.cell_mask)

    @property
    def provenance(self) -> dict[str, Any]:
        """The sources of the counts and size factors, for `uns`."""
        return {
            "counts": self.counts.source,
            "round_counts": self.counts.round_counts,
            "size_factors": self.size_factor_source,
        }
