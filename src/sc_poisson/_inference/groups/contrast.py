"""The cells, samples and design matrix of one comparison."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from ..._core.types import Floats, Ints
from .design import MIN_REPLICATES, SampleDesign


@dataclass(frozen=True)
class SampleTerms:
    """The variables of a contrast, per sample."""

    values: Floats  # 0 for the reference and 1 for the group, or the numbers of a trend
    modifier_codes: Ints | None  # of an interaction: 0 for its reference, 1 for the other label
    covariates: Floats  # samples x terms
    replicate_codes: Ints | None  # None if cells are the replicates

    @cached_property
    def arm_codes(self) -> Ints:
        """Whether each value is in the upper part of the split that best balances the numbers of samples."""
        levels, counts = np.unique(self.values, return_counts=True)
        if len(levels) < 2:
            return (self.values > 0).astype(np.int64)
        imbalances = np.abs(np.cumsum(counts)[:-1] - len(self.values) / 2)
        return (self.values > levels[imbalances.argmin()]).astype(np.int64)

    @cached_property
    def arm_distance(self) -> float:
        """The difference between the mean values of the arms, or 1 if an arm is empty."""
        if len(np.unique(self.arm_codes)) < 2:
            return 1.0
        return float(self.values[self.arm_codes == 1].mean() - self.values[self.arm_codes == 0].mean())

    @cached_property
    def main_terms(self) -> Floats:
        """Samples x terms without the covariates. The last coefficient is the effect over one `arm_distance`.

        On that scale a trend is as large as a difference between groups, whatever its unit, so the same priors apply.
        """
        origin = self.values.min() if len(self.values) else 0
        scaled = (self.values - origin) / self.arm_distance
        interaction = [] if self.modifier_codes is None else [self.modifier_codes, self.modifier_codes * scaled]
        return np.column_stack([np.ones(len(scaled)), scaled, *interaction])

    def build_design(self) -> SampleDesign:
        """Return the design whose last term is the effect."""
        matrix = np.column_stack([self.main_terms[:, :-1], self.covariates, self.main_terms[:, -1]])
        contrast_vector = np.zeros(matrix.shape[1])
        contrast_vector[-1] = 1
        return SampleDesign(matrix, contrast_vector, self.replicate_codes)


@dataclass(frozen=True)
class Contrast:
    """The cells and samples on which one effect is tested. A replicate can have several samples in each arm."""

    cell_indices: Ints  # ascending rows of the count matrix
    sample_codes: Ints  # per cell
    arm_codes: Ints  # per sample: 0 for the reference or the lower values of a trend, 1 for the group or the higher
    design: SampleDesign
    terms: SampleTerms

    @classmethod
    def from_terms(cls, cell_indices: Ints, sample_codes: Ints, terms: SampleTerms) -> Self:
        """Build the contrast of the samples that `terms` describes."""
        return cls(cell_indices, sample_codes, terms.arm_codes, terms.build_design(), terms)

    @property
    def n_samples(self) -> int:
        """The number of samples in both arms."""
        return len(self.arm_codes)

    @cached_property
    def n_cells(self) -> Ints:
        """The number of cells in each sample."""
        return np.bincount(self.sample_codes, minlength=self.n_samples)

    @cached_property
    def n_replicates(self) -> Ints:
        """The number of replicates in each arm."""
        return self._count_replicates(self.arm_codes, 2)

    @cached_property
    def min_replicates(self) -> Ints:
        """For each arm, the minimum number of replicates over the two labels of an interaction."""
        if self.terms.modifier_codes is None:
            return self.n_replicates
        return self._count_replicates(2 * self.terms.modifier_codes + self.arm_codes, 4).reshape(2, 2).min(axis=0)

    def _count_replicates(self, level_codes: Ints, n_levels: int) -> Ints:
        if self.terms.replicate_codes is None:
            return np.bincount(level_codes, self.n_cells, minlength=n_levels).astype(np.int64)
        distinct_keys = np.unique(self.terms.replicate_codes * n_levels + level_codes)
        return np.bincount(distinct_keys % n_levels, minlength=n_levels)

    @property
    def has_too_few_replicates(self) -> bool:
        """Whether `min_replicates` is below `MIN_REPLICATES` in an arm."""
        return bool(self.min_replicates.min() < MIN_REPLICATES)

    @property
    def is_testable(self) -> bool:
        """Whether the effect is estimable and replicated."""
        return not self.has_too_few_replicates and self.design.is_testable

    @property
    def untestable_reason(self) -> str:
        """Why the effect cannot be tested, if it cannot."""
        return "confounded" if not self.has_too_few_replicates and self.design.is_confounded else "too_few_replicates"

    @property
    def n_pairs(self) -> int:
        """The number of replicates whose samples are compared with each other."""
        return self.design.n_pairs if self.is_testable else 0

    def sum_by_arm(self, values: Floats | Ints) -> Floats:
        """Reduce samples x genes to arms x genes."""
        return np.asarray(np.array([1.0 - self.arm_codes, self.arm_codes]) @ values, np.float64)
