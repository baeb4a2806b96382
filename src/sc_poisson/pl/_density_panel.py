"""The panels of one gene in `distribution`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from .._anndata.results.single_gene import SingleGeneFit
from .._anndata.storage.tables import StoredTable
from .._core.types import Floats
from ._density import DETECTION_LIMIT, MIN_CELLS, Density
from ._figure import draw_legend, make_marker_handle
from ._labels import EXPRESSION_LABEL, escape_mathtext, format_pattern
from ._replicate_patterns import ReplicateDensities
from ._style import FOREGROUND_COLOR, PALETTE

# Ratios on the logarithmic x axis: the gap between the bars and the curves, and the margin beyond the maximum level.
BAR_GAP_RATIO = 1.5
X_MARGIN_RATIO = 1.4
BAR_WIDTH = 0.09  # relative to the x range of the curves
MIN_X_LIMIT = 12.0
# The y axis is scaled to the highest peak, but to at least this fraction of cells per doubling, so that the curve of
# a rare population stays low.
MIN_Y_SCALE = 0.2
# Curves that are lower than the y scale by this factor are repeated, magnified, unless their peak is negligible.
MIN_ZOOM = 5
MIN_ZOOMED_PEAK = 5e-4
MOSTLY_UNDETECTED_FRACTION = 2 / 3
MAX_BAR_HEIGHT = 0.8  # relative to the y scale; the remainder is for the bar's label
COMPACT_LEGEND_STYLE: dict[str, Any] = {
    "handlelength": 0.7,
    "handletextpad": 0.4,
    "labelspacing": 0.2,
    "borderaxespad": 0,
    "borderpad": 0.1,
}


@dataclass(frozen=True)
class GenePanels:
    """Draws the panels of one gene, all with the same x axis."""

    fit: SingleGeneFit
    fractions: StoredTable  # the result of `fraction_expressing`
    gene_index: int
    densities: dict[int, Density]  # by group index
    hues: list[str]
    replicate_densities: dict[int, ReplicateDensities]  # by group index; they replace the group's density

    def draw_panel(self, ax: Axes, group_by_hue: dict[str, int], height_fraction: float) -> None:
        """Draw a bar and a curve for each hue in the lower `height_fraction` of `ax`, and the legend above them."""
        bar_edges = self._configure_axes(ax)
        max_height = max(density.heights.max(initial=0) for density in self._list_densities(group_by_hue.values()))
        y_scale = max(MIN_Y_SCALE, max_height)
        handles = []
        densities = []
        colors: list[str] = []
        for hue, group in group_by_hue.items():
            index = self.hues.index(hue)
            edges = bar_edges[index : index + 2]
            if group in self.replicate_densities:
                handles.append(
                    self.replicate_densities[group].draw(ax, edges, MAX_BAR_HEIGHT * y_scale, PALETTE[index])
                )
            else:
                handles.append(_draw_density(ax, self.densities[group], edges, y_scale, PALETTE[index]))
            densities += self._list_densities([group])
            colors += [PALETTE[index]] * (len(densities) - len(colors))
        if MIN_ZOOMED_PEAK < max_height < y_scale / MIN_ZOOM:
            _draw_magnified_curves(ax, densities, colors, zoom=int(0.8 * y_scale / max_height))
        ax.set_ylim(0, y_scale / height_fraction)
        if not self._has_background and self._threshold > DETECTION_LIMIT:
            ax.axvline(self._threshold, ymax=height_fraction, color=FOREGROUND_COLOR, linewidth=0.7, linestyle=":")
        labels = [self._format_legend_label(hue, group) for hue, group in group_by_hue.items()]
        draw_legend(ax, handles, labels, loc="upper left", fontsize="x-small", **COMPACT_LEGEND_STYLE)

    @property
    def x_label(self) -> str:
        """The label of the x axis, which also explains the legend's intervals and the markers."""
        suffix = " over the background" if self._has_background else ""
        level = self.fractions.params["level"]
        lines = [EXPRESSION_LABEL, f"expressing: above {self._threshold:.2g}{suffix} ({level:.0%} interval)"]
        marker_labels = []
        if any(density.is_mean_only for density in self._list_densities(self.densities)):
            marker_labels.append("▼ mean, where no shape can be told")
        if any(len(density.outlier_levels) for density in self.densities.values()):
            marker_labels.append("× outlier")
        if marker_labels:
            lines.append("   ".join(marker_labels))
        for name in {densities.replicate_name for densities in self.replicate_densities.values()}:
            lines.append(escape_mathtext(f"thin lines: each {name}, where they differ"))
        return "\n".join(lines)

    def _list_densities(self, groups: Iterable[int]) -> list[Density]:
        """Return the densities that are drawn for `groups`."""
        densities = []
        for group in groups:
            replicates = self.replicate_densities.get(group)
            densities += [self.densities[group]] if replicates is None else replicates.densities
        return densities

    @property
    def _has_background(self) -> bool:
        return bool(self.fractions.params.get("has_background"))

    @property
    def _threshold(self) -> float:
        """The threshold of `fraction_expressing`, rescaled to the `target_sum` of the fit."""
        threshold = self.fractions.read_values("threshold", self.gene_index, 0)
        return threshold * self.fit.target_sum / self.fractions.params["target_sum"]

    def _configure_axes(self, ax: Axes) -> Floats:
        """Set the scale, limits and ticks, and return the edges of the bars."""
        densities = self._list_densities(self.densities)
        x_limit = max(MIN_X_LIMIT, *(X_MARGIN_RATIO * density.max_level for density in densities))
        bar_edges = (
            DETECTION_LIMIT
            / BAR_GAP_RATIO
            * (x_limit / DETECTION_LIMIT) ** (BAR_WIDTH * np.arange(-len(self.hues), 1.0))
        )
        bar_center = np.sqrt(bar_edges[0] * bar_edges[-1])
        ticks = 10.0 ** np.arange(0, np.log10(x_limit))
        ax.set(xscale="log", xlim=(bar_edges[0] / 1.2, x_limit), yticks=[])
        ax.xaxis.set_minor_locator(NullLocator())
        ax.set_xticks([bar_center, *ticks], [f"too low\n(< {DETECTION_LIMIT:g})", *map("{:,.0f}".format, ticks)])
        ax.tick_params(labelsize="small")
        ax.spines["left"].set_visible(False)
        return bar_edges

    def _format_legend_label(self, hue: str, group: int) -> str:
        unit = (self.gene_index, group)
        n_cells = self.fit.read_values("n_cells", *unit)
        pattern = format_pattern(self.fit.read_values("expression_pattern", *unit))
        if self.fit.read_values("detection_rate", *unit) == 0:
            pattern = "no counts"
        elif n_cells < MIN_CELLS:
            pattern = "few cells"
        elif group in self.replicate_densities:
            pattern = self.replicate_densities[group].label
        elif pattern == "graded" and self.densities[group].undetected_fraction > MOSTLY_UNDETECTED_FRACTION:
            pattern = "mostly too low"  # "graded" would describe only a minority of the cells
        interval = _format_percent_interval(
            self.fractions.read_values("lower", *unit), self.fractions.read_values("upper", *unit)
        )
        prefix = f"{hue}: " if hue else ""
        return f"{prefix}{interval} expressing, {pattern} (n = {n_cells:,.0f})"


def _format_percent_interval(lower: float, upper: float) -> str:
    """Format an interval of fractions in percent, rounded outward."""
    decimals = 1 if upper < 0.05 else 0
    scaled_lower, scaled_upper = np.round(np.array([lower, upper]) * 10 ** (2 + decimals), 2)
    return f"{np.floor(scaled_lower) / 10**decimals:g}–{np.ceil(scaled_upper) / 10**decimals:g}%"


def _draw_magnified_curves(ax: Axes, densities: list[Density], colors: list[Any], zoom: int) -> None:
    for density, color in zip(densities, colors, strict=True):
        ax.plot(density.levels, zoom * density.heights, color=color, linewidth=0.8, linestyle="--")
    ax.text(1, 0.3, f"dashed: ×{zoom}", transform=ax.transAxes, ha="right", fontsize="x-small")


def _format_bar_label(density: Density) -> str:
    if not len(density.levels) and density.mean != 0:  # without a shape, the fraction is not estimated
        return "most"
    return ">99%" if 0.99 < density.undetected_fraction < 1 else f"{density.undetected_fraction:.0%}"


def _draw_density(ax: Axes, density: Density, bar_edges: Floats, y_scale: float, color: str) -> Line2D:
    """Draw the bar, curve and markers of one group, and return its legend handle."""
    bar_height = MAX_BAR_HEIGHT * y_scale * density.undetected_fraction
    ax.bar(bar_edges[0], bar_height, np.diff(bar_edges), align="edge", color=color, alpha=0.8, linewidth=0)
    if density.undetected_fraction >= 0.005:
        bar_center = np.sqrt(bar_edges.prod())
        ax.text(bar_center, bar_height, _format_bar_label(density), ha="center", va="bottom", fontsize="xx-small")
    if len(density.levels):
        ax.fill_between(density.levels, density.heights, color=color, alpha=0.25, linewidth=0)
        ax.plot(density.levels, density.heights, color=color, linewidth=1.3)
    marker_y = 0.12 * y_scale
    if density.is_mean_only:
        ax.plot(density.mean, marker_y, "v", color=color, markersize=5)
    outlier_x = density.outlier_levels[density.outlier_levels >= DETECTION_LIMIT]
    if len(outlier_x):
        ax.plot(outlier_x, np.full(len(outlier_x), marker_y), "x", color=color, markersize=4, markeredgewidth=0.8)
    return make_marker_handle(color, marker="v" if density.is_mean_only else "s")
