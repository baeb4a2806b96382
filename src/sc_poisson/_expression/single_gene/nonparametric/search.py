"""The NPMLE, and the unimodal fit by branch and bound over windows for its mode.

The window of all λ gives the NPMLE, and a window of one point gives a unimodal fit. The fit for any window is an upper
bound on every unimodal fit whose mode is in that window.
"""

import math
from typing import Any

import numpy as np

from ...._core.jit import kernel, noinline, nonallocating, to_nonliteral
from ...._core.types import Bools, Floats, Ints
from .starts import SavedMixtures, initialize_mixture, narrow_window, restore_mixture, save_mixture, widen_window
from .table import LikelihoodTable, build_table, from_panel_position, refine_panel_scale, to_panel_position
from .window import Mixture, MixtureSolver, allocate_solver, get_support, optimize_mixture

# The first axis of the kernel's outputs.
NPMLE, UNIMODAL = range(2)
# The last axis of `results`.
LOGLIK, UPPER_BOUND, MODE = range(3)
# The second axis of `components`. POSITION is the location in panels.
MASS, LOWER, UPPER, POSITION = range(4)

# The largest gap between the log likelihood and its upper bound, for the search and for the fit of one window.
SEARCH_TOLERANCE = 0.035
WINDOW_TOLERANCE = 0.01
# If a fit is MAX_SHORTFALL below one that is nested in it, the unit is refitted with both tolerances scaled down.
MAX_SHORTFALL = 0.006
REFIT_TOLERANCE_FACTOR = 0.2
# The queue holds one window per panel, within these limits, as more precise counts give more local maxima in the mode.
MIN_QUEUE_CAPACITY = 64
MAX_QUEUE_CAPACITY = 1024
MAX_WINDOWS = 5000
# A queued window. Its log likelihood, its upper bound and the size of its initial mixture are those of its parent.
_WINDOW_FIELDS = [
    ("low", float),
    ("high", float),
    ("loglik", float),
    ("upper_bound", float),
    ("n_components", np.int64),
]
WINDOW_DTYPE = np.dtype((np.record, _WINDOW_FIELDS))
# A window is split at least this far from either end, relative to its width or to one panel, whichever is smaller.
SPLIT_MARGIN = 0.45
# The `gap_ratio` of `optimize_mixture`, which stops early in a window that is unlikely to be pruned.
GAP_RATIO = 0.03
# A mode is evaluated once the standard deviation of a window's atoms is below this many panels.
MAX_ATOM_SD = 0.04
# A window narrower than this many panels starts from the best fit so far, if it contains that fit's mode.
MAX_WARM_START_WIDTH = 3.0


@kernel
def search_mixtures(
    indptr: Ints,
    rows: Floats,
    theta: float,
    is_point_mass: Bools,
    lower_bounds: Floats,
    tolerance: float,
    results: Floats,
    component_ptr: Ints,
    components: Floats,
) -> None:
    """Fill `results[model, unit]`, and `components[model]` from the index `component_ptr[model, unit]`.

    Units with `is_point_mass` are skipped. `lower_bounds[model, unit]` is a log likelihood known to be attainable.
    """
    queue = np.empty(MAX_QUEUE_CAPACITY, WINDOW_DTYPE)
    for unit in range(len(is_point_mass)):
        if is_point_mass[unit]:
            component_ptr[NPMLE, unit + 1] = component_ptr[NPMLE, unit]
            component_ptr[UNIMODAL, unit + 1] = component_ptr[UNIMODAL, unit]
            continue
        panel_scale = 1.0
        tolerance_factor = 1.0
        unit_results = results[:, unit]
        while True:
            table = build_table(indptr, rows, unit, theta, np.float64(0.0), panel_scale)
            solver = allocate_solver(table)
            row_buffer = np.empty(len(table.weight))
            mixture = solver.mixture
            m1 = np.float64(0.0)
            m2 = table.edges[-1]
            search_tolerance = tolerance_factor * tolerance
            window_tolerance = tolerance_factor * WINDOW_TOLERANCE
            n_components = initialize_mixture(table, mixture)
            n_components, unit_results[NPMLE, LOGLIK], unit_results[NPMLE, UPPER_BOUND] = optimize_mixture(
                table, solver, n_components, m1, m2, -math.inf, window_tolerance, math.inf
            )
            previous_scale = panel_scale
            panel_scale = refine_panel_scale(
                table, panel_scale, mixture.location, mixture.mass[:n_components], solver.gradient_weight, row_buffer
            )
            if panel_scale != previous_scale:
                continue
            queue_capacity = min(max(len(table.edges), MIN_QUEUE_CAPACITY), MAX_QUEUE_CAPACITY)
            shape = (queue_capacity + 2, len(mixture.mass))
            saved = SavedMixtures(np.empty(shape), np.empty(shape))
            for model in range(len(results)):
                if model == UNIMODAL:
                    n_components = _fit_unimodal(
                        table, solver, n_components, queue, saved, search_tolerance, window_tolerance, unit_results
                    )
                    m1 = m2 = unit_results[model, MODE]
                component_ptr[model, unit + 1] = component_ptr[model, unit] + n_components
                for j in range(n_components):
                    k = component_ptr[model, unit] + j
                    components[model, MASS, k] = mixture.mass[j]
                    components[model, LOWER, k], components[model, UPPER, k] = get_support(mixture.location[j], m1, m2)
                    components[model, POSITION, k] = to_panel_position(table.edges, mixture.location[j])
            npmle_loglik = unit_results[NPMLE, LOGLIK]
            unimodal_loglik = unit_results[UNIMODAL, LOGLIK]
            npmle_shortfall = max(lower_bounds[NPMLE, unit], unimodal_loglik) - npmle_loglik
            unimodal_shortfall = lower_bounds[UNIMODAL, unit] - unimodal_loglik
            if tolerance_factor < 1.0 or max(npmle_shortfall, unimodal_shortfall) < MAX_SHORTFALL:
                break
            tolerance_factor = REFIT_TOLERANCE_FACTOR


@nonallocating
def _fit_unimodal(
    table: LikelihoodTable,
    solver: MixtureSolver,
    n_components: int,
    queue: Any,
    saved: SavedMixtures,
    search_tolerance: float,
    window_tolerance: float,
    results: Floats,
) -> int:
    """Replace the NPMLE in `solver` by the best unimodal mixture, fill `results[UNIMODAL]`, and return its size."""
    noinline()
    edges = table.edges
    mixture = solver.mixture
    queue_capacity = len(saved.mass) - 2
    parent_slot = queue_capacity
    best_slot = queue_capacity + 1
    npmle_result = results[NPMLE]
    result = results[UNIMODAL]
    # Moving mass from beyond the outermost peaks of the rows to those peaks is a gain, so the mode is between them.
    low = table.peak[0]
    high = table.peak[0]
    for peak in table.peak:
        low = min(low, peak)
        high = max(high, peak)
    loglik = npmle_result[LOGLIK]
    upper_bound = npmle_result[UPPER_BOUND]
    best_loglik = -math.inf
    best_n_components = n_components
    max_upper_bound = -math.inf
    n_queued = to_nonliteral(0)
    for n_visited in range(MAX_WINDOWS):
        if upper_bound > best_loglik + search_tolerance:
            low_position = to_panel_position(edges, low)
            high_position = to_panel_position(edges, high)
            atom_mean, atom_sd = _compute_atom_moments(
                edges, mixture, n_components, low, high, low_position, high_position
            )
            save_mixture(mixture, n_components, saved, parent_slot)

            # Evaluate one mode in the window, which may raise the best log likelihood.
            if n_visited == 0 or atom_sd < MAX_ATOM_SD:
                dominant = 0
                for j in range(n_components):
                    dominant = j if mixture.mass[j] > mixture.mass[dominant] else dominant
                mode = min(max(mixture.location[dominant], low), high)
                mode = mode if n_visited == 0 or n_components == 1 else from_panel_position(edges, atom_mean)
                if n_visited == 0 or mode != result[MODE]:
                    narrow_window(edges, mixture.location[:n_components], low, high, mode, mode)
                    trial_n_components, trial_loglik, _ = optimize_mixture(
                        table, solver, n_components, mode, mode, best_loglik, window_tolerance, math.inf
                    )
                    if trial_loglik > best_loglik:
                        best_loglik = trial_loglik
                        best_n_components = trial_n_components
                        result[MODE] = mode
                        save_mixture(mixture, trial_n_components, saved, best_slot)

            # Branch: split the window near the mean of its atoms, and queue both parts.
            width = high_position - low_position
            if upper_bound > best_loglik + search_tolerance and n_queued + 2 <= queue_capacity and width > 1e-7:
                margin = SPLIT_MARGIN * min(width, 1.0)
                split = from_panel_position(edges, min(max(atom_mean, low_position + margin), high_position - margin))
                for m1, m2 in ((split, high), (low, split)):
                    restore_mixture(mixture, n_components, saved, parent_slot)
                    narrow_window(edges, mixture.location[:n_components], low, high, m1, m2)
                    save_mixture(mixture, n_components, saved, n_queued)
                    window = queue[n_queued]
                    window.low = m1
                    window.high = m2
                    window.loglik = loglik
                    window.upper_bound = upper_bound
                    window.n_components = n_components
                    n_queued += 1
                upper_bound = -math.inf
        max_upper_bound = max(max_upper_bound, upper_bound)
        if n_queued == 0:
            break

        # Pop the window with the highest log likelihood. Once the queue is half full, pop the newest to limit its size.
        n_queued -= 1
        selected = n_queued
        for k in range(n_queued if n_queued < queue_capacity // 2 else 0):
            selected = k if queue[k].loglik > queue[selected].loglik else selected
        low = queue[selected].low
        high = queue[selected].high
        upper_bound = queue[selected].upper_bound
        n_components = queue[selected].n_components
        restore_mixture(mixture, n_components, saved, selected)
        queue[selected] = queue[n_queued]
        for j in range(queue[n_queued].n_components):
            saved.location[selected, j] = saved.location[n_queued, j]
            saved.mass[selected, j] = saved.mass[n_queued, j]

        # Bound: fit the window, unless the bound of its parent already prunes it.
        if upper_bound > best_loglik + search_tolerance:
            target = best_loglik + search_tolerance
            mode = result[MODE]
            can_warm_start = (
                low <= mode <= high
                and to_panel_position(edges, high) - to_panel_position(edges, low) < MAX_WARM_START_WIDTH
            )
            if can_warm_start and best_n_components + 2 <= len(mixture.mass):  # `widen_window` adds two atoms
                restore_mixture(mixture, best_n_components, saved, best_slot)
                n_components = widen_window(mixture, best_n_components, mode, low, high)
            n_components, loglik, window_bound = optimize_mixture(
                table, solver, n_components, low, high, target, window_tolerance, GAP_RATIO
            )
            upper_bound = min(upper_bound, window_bound)
    for k in range(n_queued):
        max_upper_bound = max(max_upper_bound, queue[k].upper_bound, upper_bound)
    result[LOGLIK] = best_loglik
    result[UPPER_BOUND] = max_upper_bound
    restore_mixture(mixture, best_n_components, saved, best_slot)
    return best_n_components


@nonallocating
def _compute_atom_moments(
    edges: Floats,
    mixture: Mixture,
    n_components: int,
    low: float,
    high: float,
    low_position: float,
    high_position: float,
) -> tuple[float, float]:
    """Return the mean and the standard deviation of the panel positions of the atoms in the window [`low`, `high`]."""
    total_mass = 1e-12  # with no atoms, this makes the mean the midpoint of the window
    first_moment = total_mass * (high_position - low_position) / 2.0
    second_moment = first_moment * (high_position - low_position)
    for j in range(n_components):
        if low <= mixture.location[j] <= high:
            offset = to_panel_position(edges, mixture.location[j]) - low_position
            total_mass += mixture.mass[j]
            first_moment += mixture.mass[j] * offset
            second_moment += mixture.mass[j] * offset * offset
    mean = first_moment / total_mass if first_moment > 1e-9 * total_mass else 0.0  # keeps a mode at 0 exact
    return low_position + mean, math.sqrt(max(second_moment / total_mass - mean * mean, 0.0))
