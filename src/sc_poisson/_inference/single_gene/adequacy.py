"""Whether the negative binomial is enough: the fraction of genes whose verdict is more complex than Gamma."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from ..._core.types import Bools, Floats
from .influence import GAMMA_VERDICT

MIN_DETECTION = 0.01


class ResultColumns(Protocol):
    """A table of `compare_models` with patterns, whose columns have an element for each gene and group."""

    def __getitem__(self, column: str, /) -> Floats: ...


def is_counted(detection_rate: Floats, min_detection: float) -> Bools:
    """Return the units that have counts, in at least `min_detection` of their cells."""
    return (detection_rate >= min_detection) & (detection_rate > 0)


@dataclass(frozen=True)
class GammaAdequacy:
    """The fractions of `n_units` counted units that need more than Gamma, with and without their decisive cells."""

    n_units: int
    fraction: float
    fraction_without_outliers: float
    min_detection: float

    @classmethod
    def from_columns(
        cls, columns: ResultColumns, min_detection: float = MIN_DETECTION, group: int | None = None
    ) -> Self:
        """Count the verdicts of all units, or of one `group` if the columns are genes x groups."""
        detection_rate, verdict, n_decisive = (
            columns[name] if group is None else columns[name][:, group]
            for name in ("detection_rate", "expression_model", "n_decisive_cells")
        )
        unit_mask = is_counted(detection_rate, min_detection)
        is_beyond_gamma = unit_mask & (verdict > GAMMA_VERDICT)
        n_units = int(unit_mask.sum())
        counts = np.array([is_beyond_gamma.sum(), (is_beyond_gamma & (n_decisive == 0)).sum()])
        fraction, fraction_without_outliers = counts / max(n_units, 1)
        return cls(n_units, fraction, fraction_without_outliers, min_detection)

    def format_summary(self, *, is_grouped: bool = False) -> str:
        """Return the answer as one sentence. If `is_grouped`, a gene counts once in each group."""
        noun = "gene-group pairs" if is_grouped else "genes"
        condition = (
            f"detected in at least {100 * self.min_detection:g}% of cells" if self.min_detection else "with counts"
        )
        if not self.n_units:
            return f"There are no {noun} {condition}, so the negative binomial was not assessed."
        return (
            f"Of {self.n_units:,} {noun} {condition}, {self.fraction:.1%} need more than the negative binomial, and "
            f"{self.fraction_without_outliers:.1%} without their outlier cells."
        )
