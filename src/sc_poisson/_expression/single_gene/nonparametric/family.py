"""The solver of the unimodal family and the NPMLE."""

from collections.abc import Collection, Mapping

import numpy as np

from ...._core.types import Bools, Floats, Ints
from ...._measurement.noise import to_stabilized_scale
from ...._measurement.summary.reduce import LOG_SIZE
from ...._measurement.summary.summary import Summary
from ..contract import FamilyFit
from ..priors import Priors
from . import search

# When parameters are counted, components closer than MIN_SEPARATION panels are merged, and those with the mass of
# at most MIN_COMPONENT_CELLS cells are ignored.
MIN_SEPARATION = 0.08
MIN_COMPONENT_CELLS = 0.01
# Atoms more than WIDE_GAP standard deviations of a count apart each fit a few separate cells. They gain the logarithm
# of the gap in log likelihood, which no smooth density can. These three constants are calibrated by simulation.
WIDE_GAP = 2.5
DF_PER_LOG_GAP = 1.5
MIN_EXTRA_DF = 1.0


def fit_mixtures(
    summary: Summary,
    theta: float,
    previous_fits: Mapping[str, FamilyFit],
    requested: Collection[str],
    approximate_tolerance: float | None = None,
) -> dict[str, FamilyFit]:
    """Fit both families, since the search for the mode starts from the NPMLE.

    With an `approximate_tolerance`, in log likelihood, that search stops early, and a fit need not reach the
    likelihood of the parametric fits that are nested in it.
    """
    point = previous_fits["point"]
    n_units = summary.n_units
    is_point_mass = np.full(n_units, point.is_npmle)
    if approximate_tolerance is None:
        tolerance = search.SEARCH_TOLERANCE
        lower_bounds = _compute_lower_bounds(previous_fits)
    else:
        tolerance = approximate_tolerance
        lower_bounds = np.full((2, n_units), -np.inf)
    results = np.zeros((2, n_units, 3))
    component_ptr = np.zeros((2, n_units + 1), np.int64)
    components = np.empty((2, 4, 3 * summary.rows.shape[1] + 16 * n_units))
    search.search_mixtures(
        summary.indptr, summary.rows, theta, is_point_mass, lower_bounds, tolerance, results, component_ptr, components
    )
    results[:, is_point_mass, : search.MODE] = point.loglik[is_point_mass, None]
    sizes = np.diff(component_ptr)
    n_cells = summary.sum_over_cells(1.0)
    geometric_mean_size = np.exp(summary.sum_over_cells(summary.rows[LOG_SIZE]) / n_cells)
    fits = {}
    for name, model in (("unimodal", search.UNIMODAL), ("npmle", search.NPMLE)):
        is_unimodal = model == search.UNIMODAL
        unit = np.repeat(np.arange(n_units), sizes[model])
        order = np.lexsort((components[model, search.POSITION, : len(unit)], unit))
        mass, lower, upper, position = components[model][:, order]
        priors = Priors.from_sizes(sizes[model], np.column_stack([mass, lower, upper, np.zeros_like(mass)]))
        is_counted = mass * n_cells[unit] > MIN_COMPONENT_CELLS
        has_fixed_location = (position == 0) | ((lower == upper) & is_unimodal)
        n_parameters = _count_parameters(
            unit[is_counted], position[is_counted], has_fixed_location[is_counted], n_units
        )
        mean_count = upper * geometric_mean_size[unit]
        fits[name] = FamilyFit(
            results[model, :, search.LOGLIK],
            priors.with_atoms(is_point_mass, point.columns["mean"]),
            np.where(is_point_mass, 1.0, n_parameters + is_unimodal),  # the mode is one more parameter
            loglik_lower_bound=lower_bounds[model],
            loglik_upper_bound=results[model, :, search.UPPER_BOUND],
            extra_df=0.0
            if is_unimodal
            else _compute_extra_df(unit[is_counted], mean_count[is_counted], theta, n_units),
        )
    return fits


def _compute_lower_bounds(parametric_fits: Mapping[str, FamilyFit]) -> Floats:
    """Return (NPMLE, unimodal) x units of the best log likelihood of a parametric fit that belongs to that family."""
    gamma = parametric_fits["gamma"]
    general_fit = parametric_fits.get("point_gamma", gamma)
    # With a shape of at most 1, the Gamma's mode is at 0, where the atom is.
    is_unimodal = general_fit.columns["dispersion"] >= 1
    return np.array([general_fit.loglik, np.where(is_unimodal, general_fit.loglik, gamma.loglik)])


def _compute_extra_df(unit: Ints, mean_count: Floats, theta: float, n_units: int) -> Floats:
    """Return the degrees of freedom that each NPMLE gains from the gaps between its atoms' ascending `mean_count`."""
    gaps = np.diff(to_stabilized_scale(mean_count, theta)) * (np.diff(unit) == 0)
    log_gaps = np.bincount(unit[1:], np.log(np.maximum(gaps / WIDE_GAP, 1)), minlength=n_units)
    return MIN_EXTRA_DF + DF_PER_LOG_GAP * log_gaps


def _count_parameters(unit: Ints, position: Floats, has_fixed_location: Bools, n_units: int) -> Floats:
    """Count a mass and, unless it is fixed, a location per distinct component, minus 1 as the masses sum to 1."""
    is_distinct = (np.diff(unit, prepend=-1) > 0) | (np.diff(position, prepend=0) > MIN_SEPARATION)
    is_fixed = np.bincount(np.cumsum(is_distinct) - 1, has_fixed_location) > 0
    return np.bincount(unit[is_distinct], 2.0 - is_fixed, minlength=n_units).astype(np.float64) - 1.0
