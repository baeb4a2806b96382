"""Fitting the selected families to a summary, and comparing them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from ..._core.arrays import divide_or_zero
from ..._core.types import Bools, Floats, Ints
from ..._expression.single_gene.contract import FamilyFit
from ..._expression.single_gene.fitting import SummarizedGenes
from ..._expression.single_gene.priors import Priors
from ..._expression.single_gene.registry import FAMILIES, VERDICTS
from ..._expression.single_gene.regression import BiasEstimates
from ..._measurement.summary.reduce import COUNT
from ..._measurement.summary.summary import Sketch, Summary
from .influence import POINT_VERDICT, find_decisive_cells
from .moments import compute_cv_interval, compute_moment_variances
from .pattern import PATTERNS, STEADY_CV, classify_patterns, has_enough_detected_cells
from .verdict import compute_pvalues, select_verdicts

# The maximum observed error in log likelihood that summaries and likelihood tables introduce.
MAX_APPROXIMATION_ERROR = 0.01
# A log likelihood that is at most this far below that of a nested family is reported as equal to it.
NESTING_TOLERANCE = 0.045
DECISIVE_COLUMNS = ("gene", "group", "cell", "count", "expected_count")


@dataclass(frozen=True)
class Comparison:
    """The results for a block of genes. A unit is one gene in one group; units with equal summaries share one fit."""

    table: dict[str, Floats]  # one row per fit
    fit_indices: Ints  # each unit's row in `table`; units are ordered by gene, and then by group
    priors: dict[str, Priors]  # per unit; a unit without counts has no components
    bias: BiasEstimates | None
    decisive_cells: Floats  # rows of `DECISIVE_COLUMNS`

    def __getitem__(self, column: str) -> Floats:
        """Return one column of `table`, with an element for each unit."""
        return self.table[column][self.fit_indices]

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Concatenate the results for consecutive blocks of genes."""
        biases = [part.bias for part in parts if part.bias is not None]
        row_offsets = np.cumsum([0, *(len(part.table["n_cells"]) for part in parts[:-1])])
        return cls(
            {name: np.concatenate([part.table[name] for part in parts]) for name in parts[0].table},
            np.concatenate([offset + part.fit_indices for offset, part in zip(row_offsets, parts, strict=True)]),
            {name: Priors.concatenate([part.priors[name] for part in parts]) for name in parts[0].priors},
            BiasEstimates.concatenate(biases) if biases else None,
            np.vstack([part.decisive_cells for part in parts]),
        )


def compare_families(models: Sequence[str], theta: float, genes: SummarizedGenes) -> Comparison:
    """Fit and compare `models`, which must be in the order of the registry."""
    bias = genes.bias
    n_groups = genes.summary.n_strata
    if bias is None:
        units, fit_indices = _deduplicate_units(genes.summary)
    else:
        units = fit_indices = np.arange(genes.summary.n_units)
    summary = genes.summary.take(units)
    raw_fits = _fit_families(models, theta, summary)
    fits = _enforce_nesting({name: raw_fits[name] for name in models})
    n_detected = summary.sum_over_cells(summary.rows[COUNT] > 0)
    n_cells = summary.sum_over_cells(1.0)
    has_counts = n_detected > 0
    verdict, is_multimodal = select_verdicts(fits)

    table = {}
    decisive_cells = np.empty((0, len(DECISIVE_COLUMNS)))
    if set(VERDICTS) <= set(models):
        influence = find_decisive_cells(Sketch(summary, genes.extremes.take(units)), theta, fits, verdict)
        table = classify_patterns(summary, theta, fits, verdict, influence)
        table |= {
            "n_decisive_cells": influence.n_decisive.astype(np.float64),
            "cv_without_outliers": influence.cv,
            "model_without_outliers": influence.verdict,
        }
        gene, group = np.divmod(units[influence.cells[:, 0].astype(np.int64)], n_groups)
        decisive_cells = np.column_stack([genes.gene_indices[gene], group, influence.cells[:, 1:]])
    table["expression_model"] = np.where(has_counts, verdict, np.nan)
    if "npmle" in fits:
        table["multimodal"] = is_multimodal.astype(np.float64)
    table |= _compute_moment_columns(summary, theta, raw_fits, np.fmax(verdict, VERDICTS.index("gamma")), bias)
    has_shape = has_enough_detected_cells(summary)
    table["expression_cv_lower"] *= has_shape
    table["expression_cv"][~(has_shape & _is_cv_informative(table))] = np.nan
    table |= {f"loglik_{name}": fit.loglik for name, fit in fits.items()}
    if bias is not None and "point_gamma" in fits:
        gene_loglik = raw_fits["gamma"].loglik.reshape(-1, n_groups).sum(axis=1) + bias.loglik_gain
        table["loglik_point_gamma_regression"] = np.repeat(gene_loglik, n_groups)
    table |= {f"pval_{name}": compute_pvalues(fits, name, null) for name in fits if (null := FAMILIES[name].null_model)}
    table |= {f"{name}_{column}": values for name, fit in fits.items() for column, values in fit.columns.items()}
    if gaps := [
        fit.loglik_upper_bound - raw_fits[name].loglik
        for name, fit in fits.items()
        if fit.loglik_upper_bound is not None
    ]:
        table["fit_gap"] = (np.maximum(np.max(gaps, axis=0), 0) + MAX_APPROXIMATION_ERROR) * has_counts
    else:
        table["fit_gap"] = np.full(summary.n_units, np.nan)
    table["n_cells"] = np.rint(n_cells)
    table["detection_rate"] = divide_or_zero(np.rint(n_detected), np.rint(n_cells))
    unit_mask = has_counts[fit_indices]
    priors = {name: fit.priors.take(fit_indices[unit_mask]).expand_units(unit_mask) for name, fit in fits.items()}
    return Comparison(table, fit_indices, priors, bias, decisive_cells)


def _deduplicate_units(summary: Summary) -> tuple[Ints, Ints]:
    """Return the distinct units, and each unit's index among them.

    Only units with at most one molecule are merged. In small groups, they are the majority.
    """
    x, log_size, _ = summary.rows
    n_molecules = summary.sum_over_cells(x)
    units = np.arange(summary.n_units)
    count_key = np.where(n_molecules < 1.5, summary.sum_over_cells(1.0) + n_molecules / 2, -1.0 - units)
    size_key = summary.sum_over_cells(log_size * (1 + np.pi * x))
    fit_indices = pd.factorize(count_key + 1j * size_key)[0]
    is_first_occurrence = np.diff(np.maximum.accumulate(fit_indices), prepend=-1) > 0
    return units[is_first_occurrence], fit_indices


def _fit_families(models: Sequence[str], theta: float, summary: Summary) -> dict[str, FamilyFit]:
    """Return the fits of `models`, and of any other families that their solvers produce."""
    fits: dict[str, FamilyFit] = {}
    for name in models:
        if name not in fits:
            fits |= FAMILIES[name].solver(summary, theta, fits, models)
    return fits


def _enforce_nesting(fits: dict[str, FamilyFit]) -> dict[str, FamilyFit]:
    """Raise each log likelihood to its lower bounds, where the difference is within `NESTING_TOLERANCE`."""
    for name, fit in fits.items():
        lower_bounds = [fits[nested].loglik for nested in FAMILIES[name].nested_families if nested in fits]
        if fit.loglik_lower_bound is not None:
            lower_bounds.append(fit.loglik_lower_bound)
        max_loglik = np.max([fit.loglik, *lower_bounds], axis=0)
        fits[name] = replace(fit, loglik=np.where(max_loglik - fit.loglik <= NESTING_TOLERANCE, max_loglik, fit.loglik))
    return fits


def _compute_moment_columns(
    summary: Summary, theta: float, fits: dict[str, FamilyFit], model_codes: Floats, bias: BiasEstimates | None
) -> dict[str, Floats]:
    """Return the moments of expression and their standard errors. `model_codes` index `VERDICTS`, per unit."""
    moments = np.zeros((2, summary.n_units))
    for code in np.unique(model_codes):
        moments = np.where(model_codes == code, fits[VERDICTS[int(code)]].priors.compute_moments(), moments)
    mean, variance = moments
    gamma = fits["gamma"].columns
    empirical, model_based = compute_moment_variances(summary, theta, gamma["mean"], gamma["dispersion"], variance)
    # Small samples miss the tail that dominates these errors, so where Gamma is selected, it gives their lower bound.
    squared_errors = np.where(model_codes == VERDICTS.index("gamma"), np.maximum(empirical, model_based), empirical)
    cv_lower, cv_upper = compute_cv_interval(summary, moments, squared_errors)  # the CV does not depend on the scale
    if bias is not None:
        # The error of the bias is a factor on λ, so it scales the mean linearly and the variance quadratically.
        relative_variance = divide_or_zero(model_based[0], gamma["mean"] ** 2)
        bias_variance = np.maximum(bias.log_mean_variance.ravel() - relative_variance, 0)
        squared_errors += bias_variance * (moments * [[1], [2]]) ** 2
    mean_se, variance_se = np.sqrt(squared_errors)
    return {
        "expression_mean": mean,
        "expression_mean_se": mean_se,
        "expression_var": variance,
        "expression_var_se": variance_se,
        "expression_cv": divide_or_zero(np.sqrt(variance), mean),
        "expression_cv_lower": cv_lower,
        "expression_cv_upper": cv_upper,
    }


def _is_cv_informative(table: dict[str, Floats]) -> Bools:
    """Return where the counts show variation or steadiness. Elsewhere the estimate is noise, and most often 0."""
    is_variable = (table["expression_model"] > POINT_VERDICT) | (table["expression_cv_lower"] > 0)
    is_steady = table["expression_cv_upper"] < STEADY_CV
    if "expression_pattern" in table:
        is_steady = table["expression_pattern"] == PATTERNS.index("steady")
    return is_variable | is_steady
