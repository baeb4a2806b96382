"""Evidence on the shape of expression: how many cells can be off, how concentrated it is, and whether it has a tail.

No statistic here can be decided by `MAX_DECISIVE_CELLS` high cells, so each describes the bulk of the cells.
"""

import numpy as np
from scipy import special

from ..._core.arrays import divide_or_zero
from ..._core.types import Bools, Floats
from ..._expression.single_gene.priors import UPPER, WEIGHT, Priors
from ..._measurement.summary.reduce import COUNT, LOG_SIZE
from ..._measurement.summary.summary import Summary
from .influence import MAX_DECISIVE_CELLS

# A cell is off if its expression is below both this fraction of the mean, and this count at the mean depth.
OFF_MEAN_RATIO = 0.05
OFF_COUNT = 0.1
# The values of z in `_compute_damped_bound`. Low ones have the most power at high counts.
DAMPING_FACTORS = (0.01, 0.4, 0.8)
BOUND_STANDARD_ERRORS = 2.0  # one-sided at 95%, allowing for the minimum over `DAMPING_FACTORS`
N_WINSORIZED_CELLS = MAX_DECISIVE_CELLS + 0.5


def compute_off_fraction_bound(summary: Summary, mean: Floats, phi: Floats, target: float) -> Floats:
    """Return an upper confidence bound on the fraction of cells that are off, valid for any distribution of λ.

    `mean` and `phi` are those of the Gamma fit. A bound that is below `target` is not tightened further.
    """
    bound = np.ones(summary.n_units)
    for z in DAMPING_FACTORS:
        units = np.flatnonzero(bound >= target)
        bound[units] = np.minimum(bound[units], _compute_damped_bound(summary.take(units), mean[units], phi[units], z))
    return bound


def _compute_damped_bound(summary: Summary, mean: Floats, phi: Floats, z: float) -> Floats:
    """Bound the fraction of off cells by the mean of u = z^x (1 - 2x / (zst) + x(x - 1) / (zst)²).

    For any t, E[u | λ] = (1 - λ/t)² exp(-sλ(1 - z)), which is never negative and is near 1 in an off cell. The Gamma
    fit only selects t and the weights, so it affects only the power.
    """
    x = summary.rows[COUNT]
    unit = summary.unit_of_row
    m = mean[unit] * np.exp(summary.rows[LOG_SIZE])
    n_cells = summary.sum_over_cells(1.0)
    off_count = m * np.minimum(OFF_MEAN_RATIO, OFF_COUNT * n_cells / summary.sum_over_cells(m))[unit]
    root = m * (1 + phi)[unit] / (1 + ((1 - z) * phi)[unit] * m)  # the st that minimizes E[u] under the Gamma fit
    u = np.exp(x * np.log(z)) * (1 + x / (z * root) * ((x - 1) / (z * root) - 2))
    off_expectation = np.maximum(1 - off_count / root, 0) ** 2 * np.exp((z - 1) * off_count)
    weight = (root / (1 + root)) ** 2
    off_total = summary.sum_over_cells(weight * off_expectation)
    estimate = summary.sum_over_cells(weight * u) / off_total
    # The variance of one more cell keeps the bound positive where no cell has a low count.
    squares = weight**2 * ((u - estimate[unit] * off_expectation) ** 2 + 1 / n_cells[unit])
    return estimate + BOUND_STANDARD_ERRORS * np.sqrt(summary.sum_over_cells(squares)) / off_total


def compute_top_fraction(npmle: Priors, n_cells: Floats, cell_fraction: float) -> Floats:
    """Return the fraction of the winsorized expression that the highest `cell_fraction` of the cells hold."""
    locations = _clip_top_atoms(npmle, n_cells)
    weight = npmle.components[:, WEIGHT]
    is_top = np.clip((cell_fraction - _compute_mass_above(npmle)) / weight, 0, 1)
    return divide_or_zero(npmle.compute_average(is_top * locations), npmle.compute_average(locations))


def is_heavier_than_gamma(npmle: Priors, n_cells: Floats, phi: Floats) -> Bools:
    """Return whether the NPMLE has a higher CV than the Gamma of dispersion `phi`, with both winsorized.

    The Gamma fit follows the low cells, so it understates the CV of a heavier tail and overstates that of a switch.
    """
    locations = _clip_top_atoms(npmle, n_cells)
    npmle_ratio = divide_or_zero(npmle.compute_average(locations**2), npmle.compute_average(locations) ** 2)
    shape = 1 / np.maximum(phi, 1e-8)
    tail_mass = np.minimum(N_WINSORIZED_CELLS / n_cells, 0.5)
    quantile = special.gammainccinv(shape, tail_mass)
    first_moment = shape * special.gammainc(shape + 1, quantile) + tail_mass * quantile
    second_moment = shape * (shape + 1) * special.gammainc(shape + 2, quantile) + tail_mass * quantile**2
    return npmle_ratio * first_moment**2 > second_moment


def _compute_mass_above(npmle: Priors) -> Floats:
    """Return the mass of the higher atoms of the same unit, for each atom. Each unit's atoms are in ascending order."""
    cumulative_mass = np.cumsum(npmle.components[:, WEIGHT])
    return cumulative_mass[npmle.indptr[1:] - 1][npmle.unit_of_component] - cumulative_mass


def _clip_top_atoms(npmle: Priors, n_cells: Floats) -> Floats:
    """Return the atoms' locations, with the mass of the top `N_WINSORIZED_CELLS` cells moved to the next atom."""
    unit = npmle.unit_of_component
    locations = npmle.components[:, UPPER]
    is_kept = (_compute_mass_above(npmle) + npmle.components[:, WEIGHT]) * n_cells[unit] > N_WINSORIZED_CELLS
    return np.minimum(locations, np.maximum.reduceat(locations * is_kept, npmle.indptr[:-1])[unit])
