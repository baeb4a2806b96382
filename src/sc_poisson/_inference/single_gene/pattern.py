"""Expression patterns: what the counts show about the bulk of the cells, which excludes the decisive ones."""

from collections.abc import Mapping

import numpy as np
from scipy import special

from ..._core.arrays import expand_rows
from ..._core.types import Bools, Floats, Ints
from ..._expression.single_gene.contract import FamilyFit
from ..._expression.single_gene.parametric.fit import fit_units
from ..._expression.single_gene.priors import DISPERSION, WEIGHT
from ..._measurement.summary.reduce import COUNT, LOG_SIZE
from ..._measurement.summary.summary import Summary
from .influence import GAMMA_VERDICT, MAX_DECISIVE_CELLS, Influence
from .shape import compute_off_fraction_bound, compute_top_fraction, is_heavier_than_gamma

# The stored code is an index into this tuple, so a new pattern can only be appended.
PATTERNS = ("two_populations", "outliers", "long_tail", "steady", "graded", "undetermined", "restricted")
# The order of tables and plots, from the most to the least informative.
PATTERN_ORDER = ("two_populations", "restricted", "long_tail", "graded", "steady", "outliers", "undetermined")

# Two populations require these log likelihood ratios over one population, ...
MIN_LOG_RATIO_OVER_GAMMA = 6.0
MIN_LOG_RATIO_OVER_UNIFORM = 4.0
# ... enough cells in each, ...
MIN_POPULATION_FRACTION = 0.02
MIN_POPULATION_CELLS = 12
# ... separated means, with a detectable mean count in the upper one, ...
MIN_POPULATION_FOLD = 5.0
MIN_ON_COUNT = 1.5
# ... and a dip in the density of log expression, unless the upper one is compact and further from the lower.
MAX_DIP_RATIO = 0.8
MAX_DIP_RATIO_WITH_LONG_TAIL = 0.5
MIN_LONG_TAIL_DISPERSION = 2.0
MAX_COMPACT_DISPERSION = 0.5
MIN_FOLD_WITHOUT_DIP = 7.0
N_DENSITY_POINTS = 200
MIN_RESOLVED_DISPERSION = 1e-3  # on that many points

# The counts must exclude that these fractions of the cells are off.
GRADED_MAX_OFF_FRACTION = 0.3
LONG_TAIL_MAX_OFF_FRACTION = 0.5
# The upper of two Gammas is a second level of expression, and not a tail, if its dispersion is below the first of
# these and it has the cells of a population, or below the second and the expression is restricted.
MIN_TAIL_DISPERSION = 0.1
MIN_RESTRICTED_TAIL_DISPERSION = 1.0

# A restricted gene has the first fraction of its expression in the second of the cells, and a CV significantly above
# that of a switch that is on in half of them.
RESTRICTED_EXPRESSION_FRACTION = 2 / 3
RESTRICTED_CELL_FRACTION = 0.25
RESTRICTED_CV = 1.0

STEADY_CV = 0.25
CV_TEST_LOG_RATIO = special.chdtri(1, 0.1) / 2  # one-sided, at 95%


def classify_patterns(
    summary: Summary, theta: float, fits: Mapping[str, FamilyFit], verdict: Floats, influence: Influence
) -> dict[str, Floats]:
    """Return the columns of each unit's index in `PATTERNS`, and of the fraction and the means of two populations."""
    units, weights, means = _find_two_populations(summary, fits)
    parameters = np.column_stack([weights[:, 1], means[:, 1], means[:, 0]])
    on_fraction, on_mean, off_mean = expand_rows(parameters, units, summary.n_units).T

    gamma = fits["gamma"]
    has_outliers = influence.n_decisive > 0
    bulk_mean = np.where(has_outliers, influence.mean, gamma.columns["mean"])
    bulk_phi = np.where(has_outliers, influence.cv**2, gamma.columns["dispersion"])
    has_shape = has_enough_detected_cells(summary)
    # Removing the most extreme cells biases the evidence of variation downwards, so the remainder needs only 95%.
    is_bulk_variable = influence.loglik - influence.point_loglik > CV_TEST_LOG_RATIO
    is_variable = has_shape & np.where(has_outliers, is_bulk_variable, verdict >= GAMMA_VERDICT)
    is_restricted = _is_restricted(summary, theta, fits["npmle"], is_variable & (bulk_phi > RESTRICTED_CV**2))
    is_beyond_gamma = is_variable & (verdict > GAMMA_VERDICT) & ~has_outliers
    units = np.flatnonzero(is_beyond_gamma | (is_variable & ~is_restricted))
    max_off_fraction = np.ones(summary.n_units)
    max_off_fraction[units] = compute_off_fraction_bound(
        summary.take(units), bulk_mean[units], bulk_phi[units], GRADED_MAX_OFF_FRACTION
    )
    is_tail_candidate = is_beyond_gamma & (max_off_fraction < LONG_TAIL_MAX_OFF_FRACTION)

    is_steady = _is_steady(summary, theta, bulk_mean, np.where(has_outliers, np.inf, bulk_phi), gamma.loglik)
    units = influence.reduced_units
    is_steady[units] = _is_steady(
        influence.reduced_summary, theta, bulk_mean[units], bulk_phi[units], influence.loglik[units]
    )
    conditions = {  # in order of precedence
        "two_populations": np.isfinite(on_fraction),
        "long_tail": _has_long_tail(summary, fits, is_tail_candidate, is_restricted),
        "restricted": is_restricted,
        "steady": has_shape & is_steady,
        "graded": max_off_fraction < GRADED_MAX_OFF_FRACTION,
        "outliers": has_outliers,
    }
    codes = [PATTERNS.index(name) for name in conditions]
    pattern = np.select(list(conditions.values()), codes, PATTERNS.index("undetermined")).astype(np.float64)
    return {"expression_pattern": pattern, "on_fraction": on_fraction, "on_mean": on_mean, "off_mean": off_mean}


def has_enough_detected_cells(summary: Summary) -> Bools:
    """Return whether each unit has counts in more than `MAX_DECISIVE_CELLS` cells, which any shape requires."""
    return np.rint(summary.sum_over_cells(summary.rows[COUNT] > 0)) > MAX_DECISIVE_CELLS


def _find_two_populations(summary: Summary, fits: Mapping[str, FamilyFit]) -> tuple[Ints, Floats, Floats]:
    """Return the units that have two populations, and units x (off, on) of their weights and of their means."""
    two_gamma = fits["two_gamma"]
    gamma = fits["gamma"]
    units = np.flatnonzero((two_gamma.loglik - gamma.loglik > MIN_LOG_RATIO_OVER_GAMMA) & (two_gamma.priors.sizes == 2))
    weights, means, _, phi = np.moveaxis(two_gamma.priors.take(units).components.reshape(-1, 2, 4), 2, 0)
    off_mean, on_mean = means.T
    on_phi = phi[:, 1]
    candidates = summary.take(units)
    n_cells = candidates.sum_over_cells(1.0)

    has_enough_cells = _is_population(weights.min(axis=1, initial=1), n_cells)
    min_detectable_mean = MIN_ON_COUNT * n_cells / candidates.sum_over_cells(np.exp(candidates.rows[LOG_SIZE]))
    is_separated = on_mean >= np.maximum(MIN_POPULATION_FOLD * off_mean, min_detectable_mean)
    max_dip_ratio = np.where(on_phi < MIN_LONG_TAIL_DISPERSION, MAX_DIP_RATIO, MAX_DIP_RATIO_WITH_LONG_TAIL)
    has_dip = _compute_dip_ratio(weights, means, phi) < max_dip_ratio
    is_compact_and_distant = (on_phi < MAX_COMPACT_DISPERSION) & (on_mean > MIN_FOLD_WITHOUT_DIP * off_mean)
    uniform_loglik = _compute_uniform_loglik(candidates, gamma.columns["mean"][units])
    is_nonuniform = two_gamma.loglik[units] - uniform_loglik > MIN_LOG_RATIO_OVER_UNIFORM
    is_accepted = has_enough_cells & is_separated & (has_dip | is_compact_and_distant) & is_nonuniform
    return units[is_accepted], weights[is_accepted], means[is_accepted]


def _is_population(fraction: Floats, n_cells: Floats) -> Bools:
    """Return whether `fraction` of `n_cells` is enough cells for a population."""
    return fraction >= np.maximum(MIN_POPULATION_FRACTION, MIN_POPULATION_CELLS / n_cells)


def _compute_dip_ratio(weights: Floats, means: Floats, phi: Floats) -> Floats:
    """Return the minimum density of ln λ between two Gammas, divided by the density at the lower peak."""
    shape = 1 / np.maximum(phi, MIN_RESOLVED_DISPERSION)
    log_means = np.log(means)
    offset = np.linspace(log_means[:, 0], log_means[:, 1], N_DENSITY_POINTS)[..., None] - log_means
    log_components = shape * (np.log(shape) + offset - np.exp(offset)) - special.gammaln(shape) + np.log(weights)
    log_density = np.logaddexp.reduce(log_components, axis=2)
    log_peaks = np.minimum(np.maximum.accumulate(log_density), np.maximum.accumulate(log_density[::-1])[::-1])
    return np.exp((log_density - log_peaks).min(axis=0))


def _compute_uniform_loglik(summary: Summary, mean: Floats) -> Floats:
    """Return the log likelihood of U(0, 2 `mean`), a single population that two Gammas fit far better than one."""
    max_rate = 2 * mean[summary.unit_of_row] * np.exp(summary.rows[LOG_SIZE])
    pmf = special.gammainc(summary.rows[COUNT] + 1, max_rate) / max_rate
    return summary.sum_over_cells(np.log(np.maximum(pmf, np.finfo(float).tiny)))


def _has_long_tail(summary: Summary, fits: Mapping[str, FamilyFit], is_candidate: Bools, is_restricted: Bools) -> Bools:
    """Return the candidates that depart from Gamma by a heavier upper tail, and not by a second level."""
    units = np.flatnonzero(is_candidate)
    n_cells = summary.take(units).sum_over_cells(1.0)
    is_heavier = is_heavier_than_gamma(
        fits["npmle"].priors.take(units), n_cells, fits["gamma"].columns["dispersion"][units]
    )
    two_gamma = fits["two_gamma"].priors
    upper_weight, upper_phi = two_gamma.components[two_gamma.indptr[units + 1] - 1][:, [WEIGHT, DISPERSION]].T
    is_second_level = np.where(
        is_restricted[units],
        upper_phi < MIN_RESTRICTED_TAIL_DISPERSION,
        (upper_phi < MIN_TAIL_DISPERSION) & _is_population(upper_weight, n_cells),
    )
    has_long_tail = np.zeros(summary.n_units, bool)
    has_long_tail[units] = is_heavier & ~is_second_level
    return has_long_tail


def _is_restricted(summary: Summary, theta: float, npmle: FamilyFit, is_candidate: Bools) -> Bools:
    """Return the candidates whose expression is concentrated in a minority of the cells, after winsorizing."""
    units = np.flatnonzero(is_candidate)
    n_cells = summary.take(units).sum_over_cells(1.0)
    units = units[
        compute_top_fraction(npmle.priors.take(units), n_cells, RESTRICTED_CELL_FRACTION)
        > RESTRICTED_EXPRESSION_FRACTION
    ]
    clipped = summary.take(units).clip_top_counts(MAX_DECISIVE_CELLS)
    null_loglik, loglik = fit_units(clipped, theta, 2, RESTRICTED_CV**2)[0].T
    is_restricted = np.zeros(summary.n_units, bool)
    is_restricted[units] = loglik - null_loglik > CV_TEST_LOG_RATIO
    return is_restricted


def _is_steady(summary: Summary, theta: float, mean: Floats, phi: Floats, loglik: Floats) -> Bools:
    """Test whether the CV of the Gamma fit (`mean`, `phi`, `loglik`) is below `STEADY_CV`."""
    expected_total = mean * summary.sum_over_cells(np.exp(summary.rows[LOG_SIZE]))
    has_power = expected_total * STEADY_CV**2 > CV_TEST_LOG_RATIO
    units = np.flatnonzero((phi < STEADY_CV**2) & has_power)
    null_loglik = fit_units(summary.take(units), theta, 1, STEADY_CV**2)[0][:, 0]
    is_steady = np.zeros(summary.n_units, bool)
    is_steady[units] = loglik[units] - null_loglik > CV_TEST_LOG_RATIO
    return is_steady
