"""Alternating ascent with momentum, made monotone by backtracking whenever the objective does not increase."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ...._core.log import create_progress_bar
from ...._core.types import Floats
from ...._counts.chunks import Chunk
from ..noise import Noise

INITIAL_MOMENTUM = 0.35
MOMENTUM_GROWTH = 1.12
MOMENTUM_DECAY = 0.75
MAX_MOMENTUM = 0.97
N_WARMUP_SWEEPS = 2  # without momentum, because the first steps are too long to extrapolate
BACKTRACK_FACTOR = 0.3
MIN_STEP_SIZE = 1e-4
GAIN_WINDOW = 3  # gains are averaged over this many sweeps, because the first one after a restart gains little


@dataclass(frozen=True)
class FactorState:
    """A row of parameters for each cell and for each gene."""

    cells: Floats
    genes: Floats
    noise: Noise

    def interpolate(self, other: FactorState, fraction: float) -> FactorState:
        """Return the state at `fraction` of the way to `other`. A negative `fraction` extrapolates."""

        def interpolate_array(start: Floats, end: Floats) -> Floats:
            return start + fraction * (end - start)

        return FactorState(
            interpolate_array(self.cells, other.cells),
            interpolate_array(self.genes, other.genes),
            Noise(interpolate_array(self.noise.parameters, other.noise.parameters)),
        )


@dataclass(frozen=True)
class SweepResult:
    """The result of one pass over the cells."""

    objective: float  # at `state`
    state: FactorState  # with updated cells
    proposal: FactorState  # with updated cells and genes; its objective is unknown


class SweepSolver(Protocol):
    """The model-specific part of `maximize_objective`."""

    def run_sweep(self, state: FactorState, *, monotone: bool) -> SweepResult:
        """Make one pass over the cells, which never lowers the objective if `monotone`."""

    def extrapolate(self, previous: FactorState, state: FactorState, momentum: float) -> FactorState:
        """Extrapolate beyond `state`, away from `previous`."""


@dataclass(frozen=True)
class StoppingRule:
    """Stop after `max_iter` sweeps, or once the gain per sweep is below both thresholds."""

    max_iter: int
    tol: float  # relative to the absolute value of the objective
    gain_fraction: float = np.inf  # relative to the total gain since the first sweep

    def has_converged(self, objectives: list[float]) -> bool:
        """Return whether the `objectives` of the accepted sweeps meet both thresholds."""
        if len(objectives) <= GAIN_WINDOW:
            return False
        gain = (objectives[-1] - objectives[-1 - GAIN_WINDOW]) / GAIN_WINDOW
        return gain < self.tol * abs(objectives[-1]) and gain < self.gain_fraction * (objectives[-1] - objectives[0])


@dataclass(frozen=True)
class AscentResult:
    """The best state, and the best objective after each sweep."""

    state: FactorState
    trace: Floats
    converged: bool


def maximize_objective(solver: SweepSolver, start: FactorState, stopping_rule: StoppingRule) -> AscentResult:
    """Run sweeps from `start` until `stopping_rule` is met, or until backtracking fails."""
    best = solver.run_sweep(start, monotone=True)
    previous = best.proposal
    momentum = INITIAL_MOMENTUM
    n_failures = 0
    trace = [best.objective]
    accepted_objectives = [best.objective]
    converged = False
    with create_progress_bar("fitting factors", stopping_rule.max_iter) as progress_bar:
        while len(trace) < stopping_rule.max_iter and not converged:
            if n_failures:
                # Try the proposal without momentum, and then ever smaller fractions of it.
                trial = best.state.interpolate(best.proposal, BACKTRACK_FACTOR ** (n_failures - 1))
            else:
                trial = solver.extrapolate(previous, best.proposal, momentum if len(trace) >= N_WARMUP_SWEEPS else 0.0)
            sweep = solver.run_sweep(trial, monotone=n_failures > 0)
            if sweep.objective > best.objective:
                previous = best.proposal
                best = sweep
                n_failures = 0
                momentum = min(momentum * MOMENTUM_GROWTH, MAX_MOMENTUM)
                accepted_objectives.append(best.objective)
            else:
                momentum *= MOMENTUM_DECAY
                n_failures += 1
            trace.append(best.objective)
            converged = stopping_rule.has_converged(accepted_objectives) or BACKTRACK_FACTOR**n_failures < MIN_STEP_SIZE
            progress_bar.update()
    return AscentResult(best.state, np.array(trace), converged)


def iterate_to_convergence(
    update: Callable[[Chunk, Floats], Floats], chunk: Chunk, start: Floats, *, max_iter: int, tol: float
) -> Floats:
    """Apply `update` to each cell's row until its largest change is at most `tol` times its largest magnitude."""
    values = start.copy()
    active = np.arange(len(start))
    for _ in range(max_iter):
        old_values = values[active]
        new_values = update(chunk.take(active), old_values)
        values[active] = new_values
        active = active[np.abs(new_values - old_values).max(axis=1) > tol * np.abs(new_values).max(axis=1)]
        if not len(active):
            break
    return values
