"""Decisive cells: the few cells on which a verdict depends.

The cells that favor the verdict most are removed one at a time, and the verdict is recomputed. A verdict richer than
Gamma is overturned if Gamma or the point mass results, and Gamma is overturned if the point mass results.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from ..._core.types import Floats, Ints
from ..._expression.single_gene.contract import FamilyFit
from ..._expression.single_gene.nonparametric.family import fit_mixtures
from ..._expression.single_gene.parametric.family import fit_parametric
from ..._expression.single_gene.priors import Priors
from ..._expression.single_gene.registry import VERDICTS
from ..._measurement.summary.summary import Sketch, Summary
from ..thresholds import STRONG_RATIO
from .verdict import select_verdicts

MAX_DECISIVE_CELLS = 3
POINT_VERDICT = VERDICTS.index("point")
GAMMA_VERDICT = VERDICTS.index("gamma")
# Removing any few high counts overturns weak evidence for Gamma. So they are decisive only if the probability of one
# of them under the point mass, times the number of cells, is below this.
MAX_OUTLIER_PROBABILITY = 1e-3
# Gamma is fast to refit, and the richer families are not. They are refitted only if the verdict would survive with
# this gain in log likelihood, beyond the terms of the removed cells.
MAX_REFIT_GAIN = 3.5
REFIT_TOLERANCE = 0.5  # of the search for the mode, which finds the optimum long before it proves optimality
MIN_DISPERSION = 1e-8  # approximates the Poisson limit


@dataclass(frozen=True)
class Influence:
    """Each unit's number of decisive cells and, where that is not 0, its fit without them."""

    n_decisive: Ints
    verdict: Floats
    cv: Floats
    cells: Floats  # one row per decisive cell: unit, row of the count matrix, count, expected count
    mean: Floats
    loglik: Floats  # of Gamma, like `cv` and `mean`
    point_loglik: Floats
    reduced_units: Ints  # the units that have decisive cells, in the order of `reduced_summary`
    reduced_summary: Summary


def find_decisive_cells(sketch: Sketch, theta: float, fits: Mapping[str, FamilyFit], verdict: Floats) -> Influence:
    """Find the minimum number of cells, up to `MAX_DECISIVE_CELLS`, whose removal overturns each `verdict`."""
    n_units = len(verdict)
    (x, log_size, cell_indices), log_pmf, units = _select_candidate_cells(sketch, theta, fits, verdict)
    n_decisive = np.zeros(n_units, np.int64)
    reduced_verdict, reduced_cv, reduced_mean, reduced_loglik, point_loglik = np.full((5, n_units), np.nan)
    reduced = sketch.summary.take(units)
    unit_parts = [units[:0]]
    summary_parts = [reduced.take(units[:0])]
    for k in range(MAX_DECISIVE_CELLS):
        if len(units) == 0:
            break
        reduced = reduced.remove_cell(x[units, k], log_size[units, k])
        parametric_fits = fit_parametric(reduced, theta, {}, ())
        parametric_verdict = select_verdicts(parametric_fits)[0]
        removed_loglik = log_pmf[units, : k + 1].sum(axis=1)
        min_verdict, max_verdict = (
            select_verdicts(_shift_loglik(fits, units, gain - removed_loglik) | parametric_fits)[0]
            for gain in (0, MAX_REFIT_GAIN)
        )
        exceeds_gamma = verdict[units] > GAMMA_VERDICT
        is_overturned = np.where(exceeds_gamma, max_verdict <= GAMMA_VERDICT, parametric_verdict == POINT_VERDICT)
        ambiguous = np.flatnonzero(~is_overturned & (min_verdict <= GAMMA_VERDICT) & exceeds_gamma)
        if len(ambiguous):
            is_overturned[ambiguous] = _refit_verdicts(reduced.take(ambiguous), theta) <= GAMMA_VERDICT
        overturned_units = units[is_overturned]
        gamma = parametric_fits["gamma"].columns
        n_decisive[overturned_units] = k + 1
        reduced_verdict[overturned_units] = parametric_verdict[is_overturned]
        reduced_cv[overturned_units] = np.sqrt(gamma["dispersion"][is_overturned])
        reduced_mean[overturned_units] = gamma["mean"][is_overturned]
        reduced_loglik[overturned_units] = parametric_fits["gamma"].loglik[is_overturned]
        point_loglik[overturned_units] = parametric_fits["point"].loglik[is_overturned]
        unit_parts.append(overturned_units)
        summary_parts.append(reduced.take(np.flatnonzero(is_overturned)))
        units = units[~is_overturned]
        reduced = reduced.take(np.flatnonzero(~is_overturned))
    unit, rank = np.nonzero(np.arange(MAX_DECISIVE_CELLS) < n_decisive[:, None])
    expected_counts = reduced_mean[unit] * np.exp(log_size[unit, rank])
    cells: Any = np.column_stack([unit, cell_indices[unit, rank], x[unit, rank], expected_counts])
    return Influence(
        n_decisive,
        reduced_verdict,
        reduced_cv,
        cells,
        reduced_mean,
        reduced_loglik,
        point_loglik,
        np.concatenate(unit_parts),
        Summary.concatenate(summary_parts),
    )


def _refit_verdicts(summary: Summary, theta: float) -> Floats:
    fits = fit_parametric(summary, theta, {}, VERDICTS)
    return select_verdicts(fits | fit_mixtures(summary, theta, fits, VERDICTS, REFIT_TOLERANCE))[0]


def _select_candidate_cells(
    sketch: Sketch, theta: float, fits: Mapping[str, FamilyFit], verdict: Floats
) -> tuple[Floats, Floats, Ints]:
    """Return the cells that favor each unit's verdict most, their ln p(x) under the NPMLE, and the units to examine.

    The cells are (x, ln s, cell index) x units x `MAX_DECISIVE_CELLS`, padded with -1. Their ln p(x) are
    units x `MAX_DECISIVE_CELLS`.
    """
    n_units = len(verdict)
    n_cells = sketch.summary.sum_over_cells(1.0)
    units = np.flatnonzero((verdict >= GAMMA_VERDICT) & (n_cells > MAX_DECISIVE_CELLS + 1))
    extremes = sketch.extremes.take(units)
    row_units = units[extremes.unit_of_row]
    x, log_size, _ = extremes.rows
    point, gamma, npmle = (
        _compute_log_pmf(fits[name].priors.take(row_units), x, log_size, theta) for name in ("point", "gamma", "npmle")
    )
    null_log_ratio = np.where(verdict[row_units] > GAMMA_VERDICT, gamma - npmle, point - gamma)
    order = np.lexsort((null_log_ratio, row_units))
    rank = np.arange(len(row_units)) - extremes.indptr[extremes.unit_of_row]
    is_selected = rank < MAX_DECISIVE_CELLS
    selected_rows = order[is_selected]
    output_index = (row_units[is_selected], rank[is_selected])
    candidates = np.full((3, n_units, MAX_DECISIVE_CELLS), -1.0)
    candidates[:, *output_index] = extremes.rows[:, selected_rows]
    point_log_pmf, npmle_log_pmf = np.zeros((2, n_units, MAX_DECISIVE_CELLS))
    point_log_pmf[output_index] = point[selected_rows]
    npmle_log_pmf[output_index] = npmle[selected_rows]
    can_overturn = fits["gamma"].loglik - fits["point"].loglik < np.log(STRONG_RATIO) - point_log_pmf.sum(axis=1)
    has_outlier = point_log_pmf[:, 0] + np.log(n_cells) < np.log(MAX_OUTLIER_PROBABILITY)
    is_examined = (verdict > GAMMA_VERDICT) | (can_overturn & has_outlier)
    return candidates, npmle_log_pmf, units[is_examined[units]]


def _shift_loglik(fits: Mapping[str, FamilyFit], units: Ints, shift: Floats) -> dict[str, FamilyFit]:
    """Subset to `units` the fields that the verdict depends on, and add `shift` to the log likelihoods."""
    return {
        name: replace(
            fit,
            loglik=fit.loglik[units] + shift,
            n_parameters=fit.n_parameters[units],
            extra_df=np.broadcast_to(fit.extra_df, fit.loglik.shape)[units],
        )
        for name, fit in fits.items()
    }


def _compute_log_pmf(priors: Priors, x: Floats, log_size: Floats, theta: float) -> Floats:
    """Return ln p(x), with one mixture of atoms and Gammas in `priors` per count. `theta` is matched by moments."""
    weight, mean, _, phi = priors.components.T
    x = x[priors.unit_of_component]
    m = mean * np.exp(log_size[priors.unit_of_component])
    shape = 1 / np.maximum(phi + theta + phi * theta, MIN_DISPERSION)
    terms = special.xlogy(x, m / (shape + m)) - shape * np.log1p(m / shape) - special.betaln(x + 1, shape)
    return np.logaddexp.reduceat(terms - np.log(x + shape) + np.log(weight), priors.indptr[:-1]) if len(x) else x
