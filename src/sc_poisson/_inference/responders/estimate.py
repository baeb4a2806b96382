"""The responding fraction of each contrast, with its interval and the cells' probabilities."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from ..._core.threads import Pool
from ..._core.types import Bools, Floats, Ints
from ..._counts.tiles import Counts
from .folds import FoldDesign
from .likelihood import StrengthLikelihood
from .mixture import fit_mixture
from .signature import Signature, compute_score_pvalue, fit_signature
from .streaming import compute_moments, compute_scores

# The stored code is an index into this tuple, so the order is fixed.
REASONS = ("undetermined", "no_response_found", "response_not_confirmed", "too_few_replicates", "confounded")
MAX_SCORE_PVALUE = 0.05
MAX_INTERVAL_WIDTH = 0.5
MAX_JACKKNIFE_GROUPS = 10
MAX_BLOCK_CELLS = 5_000  # per arm in the mixture's fit, and per block of probabilities; it bounds time and memory


class ResponderEstimate(NamedTuple):
    """The result for one contrast."""

    reason: str | None
    pval_score: float = np.nan
    fraction: float = np.nan
    lower: float = np.nan
    upper: float = np.nan
    probabilities: Floats | None = None  # of the group's cells


def estimate_contrasts(
    designs: Sequence[FoldDesign], has_changed_genes: Bools, counts: Counts, gene_indices: Ints, pool: Pool
) -> list[ResponderEstimate]:
    """Estimate each of `designs` from ascending `gene_indices`.

    A response needs both `has_changed_genes` and a difference in scores, as each alone has too many false positives.
    """
    signatures = [
        [fit_signature(design, moments, fold) for fold in range(design.n_folds)]
        for design, moments in zip(designs, compute_moments(designs, counts, gene_indices, pool), strict=True)
    ]
    scores = compute_scores(designs, signatures, counts, gene_indices, pool)

    def estimate_contrast(index: int) -> ResponderEstimate:
        pvalue = compute_score_pvalue(designs[index], scores[index])
        if not has_changed_genes[index]:
            return ResponderEstimate("no_response_found", pvalue)
        if pvalue >= MAX_SCORE_PVALUE or not all(len(signature.gene_indices) for signature in signatures[index]):
            return ResponderEstimate("response_not_confirmed", pvalue)
        return _estimate_fraction(designs[index], scores[index], signatures[index])._replace(pval_score=pvalue)

    return pool.map(estimate_contrast, range(len(designs)), "estimating fractions")


def _estimate_fraction(design: FoldDesign, scores: Floats, signatures: Sequence[Signature]) -> ResponderEstimate:
    likelihood = StrengthLikelihood.from_scores(design, scores, signatures)
    if np.ptp(likelihood.grid) == 0:
        return ResponderEstimate("response_not_confirmed")
    reference_cells, group_cells = (_select_cells(design, likelihood.point_estimates, arm) for arm in (0, 1))
    reference = likelihood.evaluate_cells(reference_cells)
    group = likelihood.evaluate_cells(group_cells)
    weights = design.cell_weights[reference_cells]
    fit = fit_mixture(reference, weights, group, likelihood.grid)
    lower, upper = fit.compute_profile_interval()
    if design.has_replicates:
        # The profile counts cells. The jackknife adds the differences between replicates, with the signatures fixed.
        n_groups = min(design.n_replicates, MAX_JACKKNIFE_GROUPS)
        codes = design.replicate_codes % n_groups
        fractions = []
        for code in range(n_groups):
            is_retained = codes[reference_cells] != code
            retained_group = group[codes[group_cells] != code]
            refit = fit_mixture(
                reference[is_retained], weights[is_retained], retained_group, likelihood.grid, fit.shifts
            )
            fractions.append(refit.fraction)
        residual_df = max(n_groups - (1 if design.is_paired.all() else 2), 1)
        margin = special.stdtrit(residual_df, 0.975) * np.sqrt((n_groups - 1) * np.var(fractions))
        lower = min(lower, fit.fraction - margin)
        upper = max(upper, fit.fraction + margin)
    lower, upper = np.clip([lower, upper], 0, 1)
    cells = np.flatnonzero(design.arm_codes)
    blocks = np.split(cells, range(MAX_BLOCK_CELLS, len(cells), MAX_BLOCK_CELLS))
    return ResponderEstimate(
        reason="undetermined" if upper - lower > MAX_INTERVAL_WIDTH else None,
        fraction=fit.fraction,
        lower=lower,
        upper=upper,
        probabilities=np.concatenate([fit.compute_probabilities(likelihood.evaluate_cells(block)) for block in blocks]),
    )


def _select_cells(design: FoldDesign, strengths: Floats, arm: int) -> Ints:
    """Return the cells of `arm`, or about `MAX_BLOCK_CELLS` at even quantiles of each replicate's `strengths`."""
    cells = np.flatnonzero((design.arm_codes == arm) & (design.cell_weights > 0))
    if len(cells) <= MAX_BLOCK_CELLS:
        return cells
    cells = cells[np.lexsort((strengths[cells], design.replicate_codes[cells]))]
    selected = []
    for sample in np.split(cells, np.flatnonzero(np.diff(design.replicate_codes[cells])) + 1):
        size = max(1, round(len(sample) * MAX_BLOCK_CELLS / len(cells)))
        selected.append(sample[((np.arange(size) + 0.5) * len(sample) / size).astype(np.int64)])
    return np.concatenate(selected)
