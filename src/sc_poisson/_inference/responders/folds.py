"""The samples of one contrast, their folds for cross-fitting, and the weights of the reference cells."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ..._core.arrays import divide_or_zero
from ..._core.types import Bools, Floats, Ints
from ..groups.contrast import Contrast

MAX_FOLDS = 5
MAX_PSEUDOREPLICATES = 20


@dataclass(frozen=True)
class FoldDesign:
    """The cells of one contrast. Arm 0 is the reference, and a sample is an entry of an arms x replicates array.

    Replicates are numbered so that those of each arm are consecutive. Thus, for any modulus up to an arm's number of
    replicates, each remainder of the codes has cells of that arm.
    """

    cell_indices: Ints  # ascending rows of the count matrix
    arm_codes: Ints  # per cell
    replicate_codes: Ints  # per cell
    size_factors: Floats  # per cell, with a mean of 1
    has_replicates: bool  # otherwise, the replicates are interleaved subsets of the cells

    @classmethod
    def from_contrast(cls, contrast: Contrast, size_factors: Floats) -> Self:
        """Build the design of a testable `contrast`. `size_factors` has an entry for every row of the count matrix."""
        arm_codes = contrast.arm_codes[contrast.sample_codes]
        if contrast.terms.replicate_codes is None:
            ranks = np.where(arm_codes == 1, np.cumsum(arm_codes), np.cumsum(1 - arm_codes))
            replicate_codes = ranks % min(MAX_PSEUDOREPLICATES, *np.bincount(arm_codes))
        else:
            codes = contrast.terms.replicate_codes[contrast.sample_codes]
            # The order is: only in the reference, in both arms, only in the group.
            order = np.argsort(
                np.sign(np.bincount(codes, arm_codes)) - np.sign(np.bincount(codes, 1 - arm_codes)), stable=True
            )
            replicate_codes = np.argsort(order)[codes]
        cell_size_factors = size_factors[contrast.cell_indices]
        return cls(
            contrast.cell_indices,
            arm_codes,
            replicate_codes,
            cell_size_factors / cell_size_factors.mean(),
            contrast.design.has_replicates,
        )

    @cached_property
    def n_replicates(self) -> int:
        """The number of replicates in either arm."""
        return int(self.replicate_codes.max()) + 1

    @cached_property
    def sample_codes(self) -> Ints:
        """Each cell's flat index in arms x replicates."""
        return self.arm_codes * self.n_replicates + self.replicate_codes

    def sum_by_sample(self, values: Floats | None = None) -> Floats:
        """Sum a value per cell, which defaults to 1, into arms x replicates."""
        return np.bincount(self.sample_codes, values, 2 * self.n_replicates).reshape(2, -1).astype(np.float64)

    @cached_property
    def n_cells(self) -> Floats:
        """The number of cells, as arms x replicates."""
        return self.sum_by_sample()

    @property
    def is_paired(self) -> Bools:
        """Which replicates have cells in both arms."""
        return np.asarray(self.n_cells.all(axis=0))

    @cached_property
    def n_folds(self) -> int:
        """The number of folds, each of which has cells of both arms."""
        return int(min(MAX_FOLDS, *np.count_nonzero(self.n_cells, axis=1)))

    @property
    def replicate_folds(self) -> Ints:
        """The fold of each replicate."""
        return np.arange(self.n_replicates) % self.n_folds

    @cached_property
    def cell_folds(self) -> Ints:
        """The fold of each cell."""
        return self.replicate_folds[self.replicate_codes]

    @cached_property
    def cell_weights(self) -> Floats:
        """Weights that give the reference the group's composition of replicates. The group's cells have weight 1.

        Group cells whose replicate is not in the reference are represented by all reference cells equally.
        """
        n_reference, n_group = self.n_cells
        weights = divide_or_zero(n_group, n_reference) + n_group[n_reference == 0].sum() / n_reference.sum()
        weights *= n_reference.sum() / n_group.sum()
        return np.where(self.arm_codes == 1, 1.0, weights[self.replicate_codes])
