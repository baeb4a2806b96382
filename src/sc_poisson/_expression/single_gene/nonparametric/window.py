"""The maximum likelihood mixture for one window [m1, m2] of the mode, by constrained Newton steps (Wang 2007).

The problem is convex, and at every step ℓ + n ln(max D / n) is an upper bound on its maximum. `gradient` defines D.
"""

import math
from typing import NamedTuple

import numpy as np

from ...._core.jit import allocator, inline, noinline, nonallocating, scalar
from ...._core.jit.interrupts import check_interrupt
from ...._core.jit.simd import LANES, broadcast, compare_lanes, load, store, sum_lanes
from ...._core.numerics.elementary import log
from ...._core.numerics.newton import (
    ARMIJO_CONSTANT,
    MAX_HALVINGS,
    QuadraticModel,
    allocate_quadratic,
    solve_newton_step,
)
from ...._core.types import Floats, Ints
from .blocks import BLOCK_SIZE, solve_step_by_blocks
from .curvature import CHUNK_ROWS, ChunkBuffers, add_derivatives
from .gradient import INTEGRAL, N_SAMPLES, find_peaks, tabulate_excess
from .table import MIN_UNIFORM_WIDTH, LikelihoodTable, integrate_rows, locate_in_panel

MAX_STEPS = 200
# A Newton step only doubles a likelihood that is too small, so no step may multiply one by less than this.
MIN_LIKELIHOOD_RATIO = 0.2
MIN_LIKELIHOOD = 1e-30
MIN_RELATIVE_RATE = 0.9  # of a new component, as a fraction of the tolerance
MAX_SQUARED_CHANGE = 0.6  # for q up to this, -ln(1 - q) ≤ q + q²
INTERRUPT_CHECK_SIZE = 100_000  # components x rows, above which each step checks for signals


class Mixture(NamedTuple):
    """Buffers for the components of a mixture. The number in use is passed separately, as `n_components`."""

    location: Floats
    mass: Floats


class MixtureSolver(NamedTuple):
    """A mixture, and the buffers of `optimize_mixture`."""

    mixture: Mixture
    likelihoods: Floats  # components x rows
    marginal: Floats  # f, the marginal likelihood of each row
    inverse_marginal: Floats  # 1 / f
    gradient_weight: Floats  # approximately w / f
    sqrt_weight: Floats  # √w
    relative_change: Floats  # of f in the last step; also a temporary buffer within a step
    window_integrals: Floats  # each row's integral from 0 to m1, and to m2
    excess: Floats  # panels x coefficients of D - n
    rates: Floats  # at the samples of one panel
    order: Ints  # of the components by location
    chunk_buffers: ChunkBuffers
    model: QuadraticModel
    block_model: QuadraticModel


@allocator
def allocate_solver(table: LikelihoodTable) -> MixtureSolver:
    """Allocate a solver for the largest number of components that `table` can require."""
    n_rows = len(table.weight)
    n_panels = len(table.edges) - 1
    capacity = min(3 * n_rows, 8 * n_panels) + 16
    padded_capacity = capacity + LANES
    row_arrays = np.empty((7, n_rows))  # one allocation, as allocations dominate the time of a small unit
    sqrt_weight = row_arrays[3]
    for r in range(n_rows):
        sqrt_weight[r] = math.sqrt(table.weight[r])
    return MixtureSolver(
        mixture=Mixture(np.empty(capacity), np.empty(capacity)),
        likelihoods=np.empty((capacity, n_rows)),
        marginal=row_arrays[0],
        inverse_marginal=row_arrays[1],
        gradient_weight=row_arrays[2],
        sqrt_weight=sqrt_weight,
        relative_change=row_arrays[4],
        window_integrals=row_arrays[5:],
        excess=np.empty((n_panels, INTEGRAL + 1)),
        rates=np.empty(N_SAMPLES + LANES),
        order=np.empty(capacity, np.int64),
        chunk_buffers=ChunkBuffers(
            np.empty(padded_capacity, np.uint32),
            np.empty((padded_capacity, min(n_rows, CHUNK_ROWS))),
            np.empty((padded_capacity, padded_capacity)),
        ),
        model=allocate_quadratic(padded_capacity),
        block_model=allocate_quadratic(BLOCK_SIZE if capacity > BLOCK_SIZE else 0),
    )


@scalar
def get_support(location: float, m1: float, m2: float) -> tuple[float, float]:
    """Return the lower and upper end of the component at `location`, for the window [`m1`, `m2`]."""
    return (location, m1) if location < m1 else (m2, location) if location > m2 else (location, location)


@nonallocating
def optimize_mixture(
    table: LikelihoodTable,
    solver: MixtureSolver,
    n_components: int,
    m1: float,
    m2: float,
    target: float,
    tolerance: float,
    gap_ratio: float,
) -> tuple[int, float, float]:
    """Optimize `solver.mixture`. Return its new `n_components`, its log likelihood and an upper bound on the maximum.

    The gap is the upper bound minus the log likelihood. The iteration stops when the gap is at most `tolerance`, when
    the upper bound is at most `target`, or when the log likelihood exceeds `target` by `gap_ratio` times the gap.
    """
    noinline()
    location, mass = solver.mixture
    marginal = solver.marginal
    n_rows = len(marginal)
    n_cells = table.n_cells
    weight = table.weight
    for side in range(2):
        integrate_rows(table, m2 if side else m1, table.integrals[0], np.float64(1.0), solver.window_integrals[side])
    _fill_likelihoods(table, location[:n_components], m1, m2, solver.window_integrals, solver.likelihoods)
    _mix_likelihoods(solver.likelihoods, mass[:n_components], marginal)
    loglik = table.loglik_offset
    upper_bound = math.inf
    gain = -1.0
    min_rate = MIN_RELATIVE_RATE * tolerance
    for r in range(n_rows):
        marginal[r] = max(marginal[r], MIN_LIKELIHOOD)
        loglik += weight[r] * log(marginal[r])
    for step in range(MAX_STEPS):
        if n_components * n_rows > INTERRUPT_CHECK_SIZE:
            check_interrupt()
        has_moved = gain >= 0.0
        # The first step only updates the masses, since the peaks of the rate are not useful before that.
        should_add_components = step > 0 or n_components == 1
        n_new = 0
        bound_correction = _fill_gradient_weights(table, solver, has_moved)
        if should_add_components:
            tabulate_excess(table, solver.gradient_weight, solver.excess)
            new_locations = location[n_components:]
            n_new, max_rate = find_peaks(
                table.edges, solver.excess, m1, m2, table.cutoff, min_rate, solver.rates, new_locations
            )
            upper_bound = min(upper_bound, loglik + bound_correction + n_cells * math.log1p(max_rate / n_cells))
            gap = upper_bound - loglik
            if gap <= tolerance or upper_bound <= target or gap_ratio * gap < loglik - target:
                break
            new_likelihoods = solver.likelihoods[n_components:]
            _fill_likelihoods(table, new_locations[:n_new], m1, m2, solver.window_integrals, new_likelihoods)
            for j in range(n_components, n_components + n_new):
                mass[j] = 0.0
        gain = _update_masses(table, solver, n_components + n_new)
        n_components = _remove_empty_components(solver.mixture, solver.likelihoods, n_components + n_new)
        if gain < 0.0 and should_add_components and not has_moved:
            break
        loglik += max(gain, 0.0)
    return n_components, loglik, upper_bound


@inline
def _fill_gradient_weights(table: LikelihoodTable, solver: MixtureSolver, has_moved: bool) -> float:
    """Write 1 / f, and w / f as the last Newton step predicted it. Return the resulting correction to the upper bound.

    A step with a relative change c in f predicted 1 - c² times the true w / f. Any positive values give a valid bound.
    The predicted ones have no excess at the current components, so the bound becomes tight one step earlier.
    """
    weight = table.weight
    gradient_weight = solver.gradient_weight
    inverse_marginal = solver.inverse_marginal
    change = solver.relative_change
    deficit_sum = bound_correction = broadcast(0.0)
    for r in range(len(gradient_weight)):  # from here on, `change` is c²
        change[r] = min(change[r] * change[r], MAX_SQUARED_CHANGE) if has_moved else 0.0
    for r in range(0, len(gradient_weight), LANES):
        deficit = load(weight, r) * load(change, r)
        deficit_sum = deficit_sum + deficit
        bound_correction = bound_correction + deficit * load(change, r)
    scale = table.n_cells / (table.n_cells - sum_lanes(deficit_sum))
    for r in range(0, len(gradient_weight), LANES):
        store(inverse_marginal, r, 1.0 / load(solver.marginal, r))
        store(gradient_weight, r, load(weight, r) * (scale - scale * load(change, r)) * load(inverse_marginal, r))
    return sum_lanes(bound_correction)


@nonallocating
def _fill_likelihoods(
    table: LikelihoodTable, locations: Floats, m1: float, m2: float, window_integrals: Floats, likelihoods: Floats
) -> None:
    """Write every row's likelihood under the components at `locations`."""
    noinline()
    for j in range(len(locations)):
        location = locations[j]
        length = min(location - m1, 0.0) + max(location - m2, 0.0)
        baseline = window_integrals[int(location > m2)]
        half_width = locate_in_panel(table.edges, location)[2]
        is_uniform = abs(length) > MIN_UNIFORM_WIDTH * half_width
        integrate_rows(table, location, baseline, 1.0 / length if is_uniform else 0.0, likelihoods[j])


@nonallocating
def _mix_likelihoods(likelihoods: Floats, masses: Floats, out: Floats) -> None:
    """Write Σ `masses[j]` · `likelihoods[j]` to `out`."""
    noinline()
    for r in range(0, len(out), LANES):
        sums = broadcast(0.0)
        for j in range(len(masses)):
            sums = sums + masses[j] * load(likelihoods, j * len(out) + r)
        store(out, r, sums)


@scalar
def _remove_empty_components(mixture: Mixture, likelihoods: Floats, n_components: int) -> int:
    """Overwrite each component that has no mass with the last one, and return the new `n_components`."""
    location, mass = mixture
    for j in range(n_components - 1, -1, -1):
        if mass[j] <= 0.0:
            n_components -= 1
            location[j] = location[n_components]
            mass[j] = mass[n_components]
            for r in range(0, likelihoods.shape[1] if j < n_components else 0, LANES):
                store(likelihoods[j], r, load(likelihoods[n_components], r))
    return n_components


@inline
def _update_masses(table: LikelihoodTable, solver: MixtureSolver, n_components: int) -> float:
    """Take one Newton step on Σ w ln f - n Σ mass, whose maximizer has a total mass of 1.

    Returns the gain in log likelihood, or -1 if no step increases it.
    """
    location, mass = solver.mixture
    marginal = solver.marginal
    change = solver.relative_change
    model = solver.model
    n_rows = len(marginal)
    n_cells = table.n_cells
    for j in range(n_components):
        model.gradient[j] = -n_cells
        model.slack[j] = mass[j]
    row_scale = change  # reuses the buffer, which is filled again below
    for r in range(0, n_rows, LANES):
        store(row_scale, r, load(solver.sqrt_weight, r) * load(solver.inverse_marginal, r))
    add_derivatives(solver.likelihoods, n_components, solver.sqrt_weight, row_scale, solver.chunk_buffers, model)
    if n_components <= BLOCK_SIZE:
        slope = solve_newton_step(model, n_components)
    else:
        slope = solve_step_by_blocks(model, n_components, location, solver.order, solver.block_model)
    if not slope > 0.0:
        return -1.0

    # Shorten the step so that no row's f is multiplied by less than MIN_LIKELIHOOD_RATIO.
    added_mass = 0.0
    min_change = MIN_LIKELIHOOD_RATIO - 1.0
    violation_bits = 0
    for j in range(n_components):
        added_mass += model.step[j]
    _mix_likelihoods(solver.likelihoods, model.step[:n_components], change)
    for r in range(0, n_rows, LANES):
        change_lanes = load(change, r) * load(solver.inverse_marginal, r)
        store(change, r, change_lanes)
        violation_bits |= compare_lanes(broadcast(min_change), change_lanes)
    for r in range(n_rows if violation_bits else 0):
        min_change = min(min_change, change[r])
    step_length = (MIN_LIKELIHOOD_RATIO - 1.0) / min_change

    for _ in range(MAX_HALVINGS):
        gain = -n_cells * math.log1p(step_length * added_mass)
        for r in range(n_rows):
            gain += table.weight[r] * log(1.0 + step_length * change[r])
        # A gain below about 1e-16 n is lost to rounding, but the step still tightens the upper bound.
        if gain >= ARMIJO_CONSTANT * step_length * slope - 1e-15 * n_cells:
            normalizer = 1.0 / (1.0 + step_length * added_mass)
            for j in range(n_components):
                mass[j] = (mass[j] + step_length * model.step[j]) * normalizer
            for r in range(0, n_rows, LANES):
                store(change, r, step_length * load(change, r))
                store(marginal, r, load(marginal, r) * (1.0 + load(change, r)) * normalizer)
            return max(gain, 0.0)
        step_length /= 2.0
    return -1.0
