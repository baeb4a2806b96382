"""The rows of the result table for one contrast."""

from typing import Any

import numpy as np

from ..._core.types import Floats, Ints
from .contrast import Contrast
from .shapes import classify_shapes
from .sums import ContrastSums
from .testing import REASONS, TEST_COLUMNS, MeanFit, add_qvalues, run_tests, to_arm_columns

COLUMNS = (
    *TEST_COLUMNS,
    *(
        f"{name}_{arm}"
        for name in ("mean", "detected", "cv", "n_replicates", "n_cells")
        for arm in ("group", "reference")
    ),
    "n_pairs",
    "reason",
    "response_shape",
)
# The columns of effects and of their uncertainties, which are per unit in a trend.
EFFECT_PREFIXES = ("log2", "expected_se")
# A gene is tested if the null probability that all its molecules fall in the smaller arm is below this.
MAX_ATTAINABLE_PVALUE = 0.01


def build_untested_rows(contrast: Contrast, n_genes: int) -> dict[str, Floats]:
    """Return `COLUMNS` with only the values that need no counts. The reason applies if `contrast` is not testable."""
    values: dict[str, Any] = {
        "n_pairs": contrast.n_pairs,
        "reason": REASONS.index(contrast.untestable_reason),
        **to_arm_columns("n_replicates", contrast.n_replicates),
        **to_arm_columns("n_cells", np.bincount(contrast.arm_codes, contrast.n_cells, minlength=2)),
    }
    return {name: np.full(n_genes, values.get(name, np.nan), np.float64) for name in COLUMNS}


def build_tested_rows(
    sums: ContrastSums, reported_genes: Ints, size_factors: Floats, target_sum: float
) -> tuple[dict[str, Floats], MeanFit | None]:
    """Test all genes of `sums`, as they share information, and return `COLUMNS` for `reported_genes`, and the fit.

    `size_factors` are those of the samples, after normalization. The fit is None if no gene is tested.
    """
    contrast = sums.contrast
    totals = sums.sample_sums["total"]
    gene_totals = totals.sum(axis=0)
    arm_size_factors = contrast.sum_by_arm(size_factors)
    arm_means = target_sum * contrast.sum_by_arm(totals) / arm_size_factors[:, None]
    table = build_untested_rows(contrast, len(gene_totals)) | to_arm_columns("mean", arm_means)
    table |= to_arm_columns("detected", sums.compute_detection_rates())
    table["reason"][:] = np.where(gene_totals > 0, REASONS.index("too_few_counts"), REASONS.index("no_counts"))
    attainable_pvalues = (arm_size_factors.min() / arm_size_factors.sum()) ** gene_totals
    tested_genes = np.flatnonzero(attainable_pvalues < MAX_ATTAINABLE_PVALUE)
    mean_fit = None
    if len(tested_genes):
        columns, mean_fit = run_tests(sums, tested_genes, size_factors, arm_means[:, tested_genes])
        for name, values in columns.items():
            table[name][tested_genes] = values
    table = {name: values[reported_genes] for name, values in table.items()}
    add_qvalues(table)
    table["response_shape"] = classify_shapes(table, sums, reported_genes, size_factors / target_sum)
    arm_distance = contrast.terms.arm_distance
    return {
        name: values / arm_distance if name.startswith(EFFECT_PREFIXES) else values for name, values in table.items()
    }, mean_fit
