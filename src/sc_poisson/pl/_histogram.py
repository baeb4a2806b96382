"""The histogram of one gene's counts, and the CDFs of its fitted distributions. All genes use the same axis scales."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from .._core.types import Floats, Ints
from .._observation.distribution import ExpressionModel
from ._labels import EXPRESSION_LABEL, compute_count_ticks

type StyledModel = tuple[ExpressionModel, dict[str, Any]]  # a distribution and its line style

MAX_BINS = 32
# Expected frequencies are summed over this many strata of the size factors, instead of over cells.
N_SIZE_FACTOR_STRATA = 100
N_CDF_POINTS = 800
CDF_TICKS = (0.0001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.9999)


@dataclass(frozen=True)
class CountBins:
    """Bins of integer counts, whose width increases with the count."""

    edges: Ints  # bin i contains the counts from edges[i] to edges[i + 1] - 1

    @classmethod
    def from_counts(cls, counts: Ints) -> Self:
        """Return bins that span `counts`."""
        start = int(counts.min())
        stop = int(counts.max()) + 1
        if stop <= MAX_BINS:
            return cls(np.arange(max(stop + 1, 5)))
        return cls(np.unique(np.rint(np.geomspace(start + 1, stop + 1, MAX_BINS)).astype(int) - 1))

    @property
    def centers(self) -> Floats:
        """The x coordinate of each bin."""
        return (self.edges[:-1] + self.edges[1:] - 1) / 2

    def compute_observed(self, counts: Ints) -> Floats:
        """Return the number of cells in each bin, divided by its width."""
        return np.histogram(counts, self.edges - 0.5)[0] / np.diff(self.edges)

    def compute_expected(self, g: ExpressionModel, size_factors: Floats) -> Floats:
        """Return the expected number of cells in each bin under `g`, divided by its width."""
        stratum_means, stratum_sizes = _compute_strata(size_factors)
        cdf = g.count_cdf(np.maximum(self.edges - 1, 0)[:, None], stratum_means)
        n_cells_below = cdf @ stratum_sizes * (self.edges > 0)
        return np.maximum(np.diff(n_cells_below), 0) / np.diff(self.edges)

    def configure_axes(self, ax: Axes, observed: Floats) -> None:
        """Use a log y axis, so that single cells in the tail are visible beside thousands of zeros."""
        ax.set(yscale="log", xlabel="count", ylabel="cells per count")
        ax.set_ylim(observed[observed > 0].min() / 4, observed.max() * 3)
        ax.yaxis.set_minor_locator(NullLocator())
        ax.yaxis.set_major_formatter("{x:,g}")
        _configure_count_axis(ax, self.edges[0] - 0.6, self.edges[-1] - 0.4)


def _compute_strata(size_factors: Floats) -> tuple[Floats, Floats]:
    """Return the mean size factor and the number of cells of each nonempty stratum, of equal width in ln s."""
    log_size_factors = np.log(np.maximum(size_factors, np.finfo(float).tiny))
    n_cells, edges = np.histogram(log_size_factors, N_SIZE_FACTOR_STRATA)
    totals = np.histogram(log_size_factors, edges, weights=size_factors)[0]
    is_nonempty = n_cells > 0
    return totals[is_nonempty] / n_cells[is_nonempty], n_cells[is_nonempty].astype(float)


def _configure_count_axis(ax: Axes, lower: float, upper: float) -> None:
    """Use an arcsinh x axis, which is linear near 0 and logarithmic for large counts."""
    ticks = compute_count_ticks(max(lower, 0), upper)
    ax.set_xscale("function", functions=(np.arcsinh, np.sinh))
    ax.set_xticks(ticks, [f"{tick:,.10g}" for tick in ticks])
    ax.set_xlim(lower, upper)


def draw_cdfs(ax: Axes, curves: list[StyledModel], target_sum: float, n_cells: int) -> None:
    """Draw CDFs of expression on a logit y axis, out to the tail probability that `n_cells` cells can resolve."""
    tail_mass = 0.5 / max(n_cells, 10)
    lower, upper = _find_cdf_range([g for g, _ in curves], target_sum, tail_mass)
    levels = np.sinh(np.linspace(np.arcsinh(lower if lower > 1 else 0), np.arcsinh(upper), N_CDF_POINTS))
    for g, style in curves:
        cdf = np.clip(np.append(0, g.cdf(levels / target_sum)), tail_mass / 4, 1 - tail_mass / 4)
        ax.plot(np.append(levels[0], levels), cdf, **style)
    left_margin = 0.03 * np.ptp(np.arcsinh(levels))
    _configure_count_axis(ax, np.sinh(np.arcsinh(levels[0]) - left_margin), upper)
    ax.set(yscale="logit", xlabel=EXPRESSION_LABEL, ylabel="cells at or below")
    ax.yaxis.set_minor_locator(NullLocator())
    ax.set_yticks(CDF_TICKS, [f"{100 * tick:g}%" for tick in CDF_TICKS])
    ax.set_ylim(tail_mass / 2, 1 - tail_mass / 2)


def _find_cdf_range(distributions: list[ExpressionModel], target_sum: float, tail_mass: float) -> Floats:
    """Return the range of levels, with margins, that contains the quantiles from `tail_mass` to `1 - tail_mass`."""
    max_mean = max(g.mean() for g in distributions) * target_sum or 1.0
    grid = max_mean * np.geomspace(1e-3, 1 / tail_mass, N_CDF_POINTS)
    indices = np.array([np.searchsorted(g.cdf(grid / target_sum), [tail_mass, 1 - tail_mass]) for g in distributions])
    return grid[np.minimum([indices.min(), indices.max()], N_CDF_POINTS - 1)] * [0.8, 1.25]
