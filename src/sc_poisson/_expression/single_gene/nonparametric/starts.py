"""Initial mixtures for the solver: from a unit's rows, or from the fit of another window."""

from typing import NamedTuple

import numpy as np

from ...._core.jit import allocator, noinline, nonallocating
from ...._core.types import Floats
from ...._measurement.noise import compute_count_sd
from .table import LikelihoodTable, to_panel_position
from .window import Mixture

ATOMS_PER_PANEL = 2
# The initial atoms are posterior means under a Gamma prior with this multiple of the estimated dispersion. They start
# too dispersed because the solver removes mass faster than it adds mass.
DISPERSION_INFLATION = 3.0
# An atom that becomes a uniform is extended by this fraction of its distance from the window, to limit the shift of
# its mean.
UNIFORM_EXTENSION = 0.5


class SavedMixtures(NamedTuple):
    """Slots x components: one slot per queued window, then one for their current parent, then one for the best fit."""

    location: Floats
    mass: Floats


@allocator
def initialize_mixture(table: LikelihoodTable, mixture: Mixture) -> int:
    """Fill `mixture` with each row's weight on an atom near its posterior mean, and return the number of atoms."""
    x, _, s, _ = table.rows
    weight = table.weight
    count_sum = size_sum = pair_sum = squared_size_sum = 0.0
    for r in range(len(x)):
        count_sum = count_sum + weight[r] * x[r]
        pair_sum = pair_sum + weight[r] * x[r] * (x[r] - 1.0)
        size_sum = size_sum + weight[r] * s[r]
        squared_size_sum = squared_size_sum + weight[r] * s[r] * s[r]
    mean = count_sum / size_sum
    phi = DISPERSION_INFLATION * max(pair_sum / (mean * mean * squared_size_sum) - 1.0, 0.0) if mean > 0.0 else 0.0
    n_bins = ATOMS_PER_PANEL * (len(table.edges) - 1) + 1
    bin_weights = np.empty(n_bins)
    location_sums = np.empty(n_bins)
    for k in range(n_bins):
        bin_weights[k] = location_sums[k] = 0.0
    for r in range(len(x)):
        # Shrinkage is limited to one standard deviation of the count, so that no row starts with a tiny likelihood.
        posterior_mean = mean * (1.0 + phi * x[r]) / (1.0 + phi * s[r] * mean)
        max_shift = compute_count_sd(x[r] + 0.25, table.theta) / s[r]
        location = min(max(posterior_mean, table.peak[r] - max_shift), table.peak[r] + max_shift, table.edges[-1])
        k = int(to_panel_position(table.edges, location) * ATOMS_PER_PANEL)
        bin_weights[k] = bin_weights[k] + weight[r]
        location_sums[k] = location_sums[k] + weight[r] * location
    n_atoms = 0
    for k in range(n_bins):
        if bin_weights[k] > 0.0:
            mixture.location[n_atoms] = location_sums[k] / bin_weights[k]
            mixture.mass[n_atoms] = bin_weights[k] / table.n_cells
            n_atoms = n_atoms + 1
    return n_atoms


@nonallocating
def narrow_window(edges: Floats, locations: Floats, low: float, high: float, m1: float, m2: float) -> None:
    """Adapt `locations` from the window [`low`, `high`] to [`m1`, `m2`] within it. Excluded atoms become uniforms."""
    noinline()
    for j in range(len(locations)):
        location = locations[j]
        if low <= location <= high:
            location += UNIFORM_EXTENSION * (location - min(max(location, m1), m2))
        locations[j] = min(max(location, 0.0), edges[-1])


@nonallocating
def widen_window(mixture: Mixture, n_components: int, mode: float, m1: float, m2: float) -> int:
    """Adapt a unimodal `mixture` to the window [`m1`, `m2`] around its `mode`, and return its new size.

    The mass inside the window becomes atoms.
    """
    noinline()
    location, mass = mixture
    mass_below_mode = 0.0
    mass_above_mode = 0.0
    for j in range(n_components):
        free_end = location[j]
        if m1 <= free_end <= m2:
            location[j] = (free_end + mode) / 2.0
            continue
        mass_inside = mass[j] * ((m1 if free_end < m1 else m2) - mode) / (free_end - mode)
        mass[j] = mass[j] - mass_inside
        mass_below_mode = mass_below_mode + mass_inside * (free_end < m1)
        mass_above_mode = mass_above_mode + mass_inside * (free_end > m2)
    for side in range(2):
        location[n_components] = (mode + (m2 if side else m1)) / 2.0
        mass[n_components] = mass_above_mode if side else mass_below_mode
        n_components += int(mass[n_components] > 0.0)
    return n_components


@nonallocating
def save_mixture(mixture: Mixture, n_components: int, saved: SavedMixtures, slot: int) -> None:
    """Copy `mixture` to a `slot` of `saved`."""
    noinline()
    for j in range(n_components):
        saved.location[slot, j] = mixture.location[j]
        saved.mass[slot, j] = mixture.mass[j]


@nonallocating
def restore_mixture(mixture: Mixture, n_components: int, saved: SavedMixtures, slot: int) -> None:
    """Copy a `slot` of `saved` to `mixture`."""
    for j in range(n_components):
        mixture.location[j] = saved.location[slot, j]
        mixture.mass[j] = saved.mass[slot, j]
