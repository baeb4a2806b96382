"""Alternative explanations of a significant change."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from ..._core.arrays import divide_or_zero
from ..._core.types import Bools, Floats, Ints
from ..._measurement.bias import COLLINEARITY_TOLERANCE
from ..thresholds import FALSE_DISCOVERY_RATE

# In order of precedence. The stored code is an index into this tuple, so the order is fixed.
GENE_CONFOUNDERS = ("sex", "absent_from_group", "ambient")
MIN_SEX_FOLD = 4.0
# A gene that is only switched off has a few stray molecules where the other arm's rate predicts this many.
MIN_MISSING_MOLECULES = 100.0
# This many such genes indicate a join, so that rarer genes without counts are flagged too.
MIN_JOIN_GENES = 10
# The contamination of one sample can be this multiple of the estimate of `pp.background`.
MAX_BACKGROUND_FOLD = 3.0
# Without that estimate, ambient RNA is assumed to be up to this fraction of the average cell of the same arm.
MAX_CONTAMINATION = 0.1


@dataclass(frozen=True)
class ArmMeans:
    """The columns of a result. `families` is equal for contrasts that differ only in `within`."""

    columns: dict[str, Floats]  # genes x contrasts
    families: Ints

    @cached_property
    def is_significant(self) -> Bools:
        """Genes x contrasts of whether the mean changes."""
        return self.columns["qval_mean"] < FALSE_DISCOVERY_RATE

    @cached_property
    def _means(self) -> Floats:
        """Arms x genes x contrasts, with 0 for an untested contrast."""
        return np.nan_to_num([self.columns["mean_reference"], self.columns["mean_group"]])

    @cached_property
    def _n_cells(self) -> Floats:
        """Arms x 1 x contrasts, with 0 for an untested contrast."""
        n_cells = np.array([self.columns["n_cells_reference"][:1], self.columns["n_cells_group"][:1]])
        return n_cells * np.isfinite(self.columns["mean_group"][:1])

    def _sum_over_family(self, values: Floats) -> Floats:
        """Replace each contrast of arms x genes x contrasts by the sum over its family."""
        membership = sparse.eye_array(self.families.max() + 1, format="csr")[self.families]
        return (values.reshape(-1, len(self.families)) @ membership)[:, self.families].reshape(values.shape)

    def find_sex_differences(self, is_sex_marker: Bools) -> Bools:
        """Return which changes are large, and of a gene that only one sex expresses."""
        is_large = self._means.max(axis=0) >= MIN_SEX_FOLD * self._means.min(axis=0)
        return self.is_significant & is_large & is_sex_marker[:, None]

    def find_absent_genes(self) -> Bools:
        """Return which changes are of a gene that has no counts in an entire group, though the other has many."""
        totals = self._sum_over_family(self._means * self._n_cells)
        expected_totals = self._sum_over_family(self._means[::-1] * self._n_cells)
        is_missing = (totals == 0) & (expected_totals >= MIN_MISSING_MOLECULES)
        is_join = is_missing.sum(axis=1, keepdims=True) >= MIN_JOIN_GENES
        return self.is_significant & (is_missing | (is_join & (totals == 0))).any(axis=0)

    def find_ambient_changes(self, background: Floats | None) -> Bools:
        """Return which changes are of a gene whose mean does not exceed that of ambient RNA in either arm.

        `background` is per gene, on the scale of the means.
        """
        pooled_means = divide_or_zero(
            self._sum_over_family(self._means * self._n_cells), self._sum_over_family(self._n_cells)
        )
        limits = MAX_CONTAMINATION * pooled_means
        if background is not None:
            limits = np.maximum(limits, MAX_BACKGROUND_FOLD * background[:, None])
        higher_arms = self._means.argmax(axis=0, keepdims=True)
        return self.is_significant & np.take_along_axis(self._means <= limits, higher_arms, axis=0)[0]


def compute_explained_fraction(effect_term: Floats, base_terms: Floats, added_terms: Floats) -> float:
    """Return the adjusted partial R² of `effect_term` on `added_terms`, given `base_terms`.

    It is 0 if no degree of freedom is left, as for a column with a label per sample.
    """
    mean_squares = []
    for terms in (base_terms, np.hstack([base_terms, added_terms])):
        scaled = divide_or_zero(terms, np.abs(terms).max(axis=0))
        coefficients, _, rank, _ = np.linalg.lstsq(scaled, effect_term, rcond=COLLINEARITY_TOLERANCE)
        if rank >= len(effect_term):
            return 0.0
        mean_squares.append(np.sum((effect_term - scaled @ coefficients) ** 2) / (len(effect_term) - rank))
    return float(1 - mean_squares[1] / mean_squares[0])
