"""The panels of `replicates`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import NullLocator

from .._anndata.inputs.design import format_group_label
from .._anndata.results.group_comparison import GroupComparison
from .._core.arrays import to_string_list
from .._inference.groups.testing import REASONS
from ._figure import make_marker_handle
from ._labels import CHARACTER_WIDTH, compute_count_ticks, escape_mathtext
from ._style import FOREGROUND_COLOR, GRAY, get_category_colors

MAX_TITLE_TESTS = 3
MAX_LOG_RANGE = 1000  # the ratio of the highest mean to the end of the linear part of the y axis
# In units of the distance between adjacent groups.
JITTER_WIDTH = 0.44
MEAN_LINE_WIDTH = 0.64
BLOCK_GAP = 0.5  # between the labels of `interaction`
# In inches.
MIN_PANEL_WIDTH = 2.0
TREND_PANEL_WIDTH = 2.6
GROUP_WIDTH = 0.4
Y_AXIS_WIDTH = 0.6
EXCLUDED_COLOR = "#777777"
ESTIMATE_STYLE: dict[str, Any] = {"color": FOREGROUND_COLOR, "linewidth": 1.2, "zorder": 4}
PAIR_STYLE: dict[str, Any] = {"color": GRAY, "linewidth": 0.7}


def set_expression_scale(ax: Axes, samples: pd.DataFrame) -> None:
    """Set a y axis from 0 that includes all `samples`, and is logarithmic above the lowest positive mean."""
    means = samples["mean"]
    upper = 1.15 * (means + samples["mean_se"].fillna(0)).max() or 1.0
    unit = 10 ** np.round(np.log10(max(means[means > 0].to_numpy().min(initial=upper), upper / MAX_LOG_RANGE)))
    ax.set_yscale("asinh", linear_width=unit)
    ticks = unit * np.array(compute_count_ticks(0, upper / unit, max_ticks=6))
    ax.set_yticks(ticks, [f"{tick:,g}" for tick in ticks])
    ax.yaxis.set_minor_locator(NullLocator())
    ax.set_ylim(-unit * np.sinh(0.04 * np.arcsinh(upper / unit)), upper)
    ax.tick_params(labelsize="small")


class SamplePanels:
    """Draws panels with one x axis. `samples` gains `color`, and positions without and with jitter: `center`, `x`."""

    def __init__(
        self, comparison: GroupComparison, contrasts: list[int], samples: pd.DataFrame, *, has_all_groups: bool
    ) -> None:
        self._comparison = comparison
        self._replicate_name = "+".join(to_string_list(comparison.params["replicate_key"]))
        parts = [comparison.group_parts[contrast] for contrast in contrasts]
        modifiers = [comparison.interaction_reference, *(self._get_modifier(contrast) for contrast in contrasts)]
        self._modifiers = list(dict.fromkeys([*modifiers, *(samples["modifier"] if has_all_groups else [])]))
        samples = samples[samples["modifier"].isin(self._modifiers)]
        if comparison.is_trend:
            self._groups = []
            color_codes = samples["modifier"].map(self._modifiers.index)
            centers = samples["group"].astype(np.float64)
            spacing = np.diff(np.unique(centers)).min(initial=np.ptp(centers.to_numpy()) / 8)
        else:
            groups = [] if comparison.has_pooled_reference else [comparison.reference]
            groups += [group for group, *_ in parts]
            if has_all_groups or comparison.has_pooled_reference:
                groups += list(samples["group"])
            self._groups = list(dict.fromkeys(groups))
            samples = samples[samples["group"].isin(self._groups)]
            color_codes = samples["group"].map(self._groups.index)
            centers = color_codes + self._block_width * samples["modifier"].map(self._modifiers.index)
            spacing = 1
        # Offsets follow the order of the labels, so that equal changes of paired replicates are parallel lines.
        offsets = samples.groupby(centers)["replicate"].transform(_compute_offsets)
        self._colors = get_category_colors(len(self._groups or self._modifiers))
        self.samples = samples.assign(center=centers, x=centers + JITTER_WIDTH * spacing * offsets, color=color_codes)
        # Lines show the change between groups, or between the labels of `interaction` if only those are paired.
        spans_groups = (samples.groupby("replicate")["group"].nunique() > 1).any()
        self._line_keys = ["replicate", "modifier"] if spans_groups else ["replicate"]

    @property
    def width(self) -> float:
        """The width of a panel in inches."""
        if self._comparison.is_trend:
            return TREND_PANEL_WIDTH
        min_width = MIN_PANEL_WIDTH if len(self._groups) == 2 else TREND_PANEL_WIDTH
        return max(min_width, Y_AXIS_WIDTH + GROUP_WIDTH * self._block_width * len(self._modifiers))

    @property
    def _block_width(self) -> float:
        return len(self._groups) + BLOCK_GAP

    def _get_modifier(self, contrast: int) -> str:
        parts = self._comparison.group_parts[contrast]
        return format_group_label(parts[len(parts) - len(self._comparison.interaction) :])

    def draw_panel(self, ax: Axes, samples: pd.DataFrame, gene: int, contrasts: list[int]) -> dict[str, Any]:
        """Draw the `samples` of one gene and `within` label, and return the legend's handles by label."""
        handles = {"sample mean ± standard error": make_marker_handle(FOREGROUND_COLOR, markersize=4)}
        included = samples[~samples["is_excluded"]]
        excluded = samples[samples["is_excluded"]]
        _draw_dots(ax, included, [self._colors[code] for code in included["color"]], is_hollow=False)
        if len(excluded):
            _draw_dots(ax, excluded, [EXCLUDED_COLOR] * len(excluded), is_hollow=True)
            handles["not used in a test"] = make_marker_handle(EXCLUDED_COLOR, markerfacecolor="white", markersize=4)
        if self._replicate_name and (lines := self._build_replicate_lines(included)):
            ax.add_collection(LineCollection(lines, zorder=1, **PAIR_STYLE), autolim=False)
            handles[f"same {self._replicate_name}"] = Line2D([], [], **PAIR_STYLE)
        if not self._comparison.interaction and self._draw_estimates(ax, included, gene, contrasts):
            handles["fitted trend" if self._comparison.is_trend else "group mean"] = Line2D([], [], **ESTIMATE_STYLE)
        if self._mark_outliers(ax, included, gene, contrasts):
            handles["outlier"] = make_marker_handle(FOREGROUND_COLOR, markerfacecolor="none", markersize=8)
        if self._comparison.is_trend and self._comparison.interaction:
            handles |= zip(self._modifiers, map(make_marker_handle, self._colors), strict=True)
        self._configure_x_axis(ax)
        return handles

    def format_tests(self, gene: int, contrasts: list[int]) -> list[str]:
        """Return a line of the title for each of `contrasts`, or none if there are too many."""
        comparison = self._comparison
        effect = f"{'Δ ' if comparison.interaction else ''}log₂FC{'/unit' if comparison.is_trend else ''}"
        lines = []
        for contrast in contrasts if len(contrasts) <= MAX_TITLE_TESTS else []:
            log2fc, qvalue, reason = (comparison[name][gene, contrast] for name in ("log2fc", "qval_mean", "reason"))
            if np.isfinite(qvalue):
                text = f"{effect} {log2fc:+.2g}, q = {qvalue:.2g}"
            else:
                text = REASONS[int(reason)].replace("_", " ") if reason >= 0 else "not tested"
            labels = [comparison.group_parts[contrast][0]] * (len(self._groups) > 2)
            labels += [self._get_modifier(contrast)] * (len(self._modifiers) > 2)
            lines.append(escape_mathtext(f"{format_group_label(labels)}: {text}" if labels else text))
        return lines

    def _build_replicate_lines(self, samples: pd.DataFrame) -> list[Any]:
        """Return lines between a replicate's positions. Repeated samples are joined, and represented by their mean."""
        lines = []
        for _, replicate_samples in samples.groupby(self._line_keys):
            vertices = []
            for x, repeats in replicate_samples.groupby("x"):
                vertices.append((x, np.average(repeats["mean"], weights=repeats["n_cells"])))
                if len(repeats) > 1:
                    lines.append([(x, repeats["mean"].min()), (x, repeats["mean"].max())])
            if len(vertices) > 1:
                lines.append(vertices)
        return lines

    def _draw_estimates(self, ax: Axes, samples: pd.DataFrame, gene: int, contrasts: list[int]) -> bool:
        """Draw the stored group means or the stored slope, and return whether there are any."""
        comparison = self._comparison
        tested = [
            contrast for contrast in contrasts if np.isfinite(comparison.read_values("qval_mean", gene, contrast))
        ]
        if not tested or samples.empty:
            return False
        if comparison.is_trend:
            slope = comparison.read_values("log2fc", gene, tested[0])
            centers = samples["center"]
            x = np.linspace(centers.min(), centers.max())
            relative_levels = 2 ** (slope * (centers - centers.mean()))
            # No intercept is stored, so the curve is scaled to the mean of the cells.
            scale = samples["mean"] @ samples["n_cells"] / (relative_levels @ samples["n_cells"])
            ax.plot(x, scale * 2 ** (slope * (x - centers.mean())), **ESTIMATE_STYLE)
            return True
        means = {
            comparison.group_parts[index][0]: comparison.read_values("mean_group", gene, index) for index in tested
        }
        if not comparison.has_pooled_reference:
            means[comparison.reference] = comparison.read_values("mean_reference", gene, tested).mean()
        for group, mean in means.items():
            x = self._groups.index(group) + MEAN_LINE_WIDTH * np.array([-0.5, 0.5])
            ax.plot(x, [mean, mean], **ESTIMATE_STYLE)
        return True

    def _mark_outliers(self, ax: Axes, samples: pd.DataFrame, gene: int, contrasts: list[int]) -> bool:
        """Circle and name the highest sample of each `outlier_replicate`, and return whether there are any."""
        comparison = self._comparison
        labels = to_string_list(comparison.record["replicates"])
        rows = set()
        for contrast in contrasts:
            code = comparison.read_values("outlier_replicate", gene, contrast)
            if not code >= 0:
                continue
            is_candidate = samples["replicate"] == labels[int(code)]
            is_candidate &= samples["modifier"].isin([comparison.interaction_reference, self._get_modifier(contrast)])
            if not comparison.is_trend and not comparison.has_pooled_reference:
                is_candidate &= samples["group"].isin([comparison.reference, comparison.group_parts[contrast][0]])
            if is_candidate.any():
                rows.add(samples.loc[is_candidate, "mean"].idxmax())
        middle = (self.samples["x"].min() + self.samples["x"].max()) / 2
        for x, mean, replicate in samples.loc[sorted(rows), ["x", "mean", "replicate"]].to_numpy():
            ax.plot(x, mean, "o", color=FOREGROUND_COLOR, markerfacecolor="none", markersize=8, clip_on=False)
            ax.annotate(
                escape_mathtext(replicate),
                (x, mean),
                (-7 if x > middle else 7, 0),
                textcoords="offset points",
                ha="right" if x > middle else "left",
                va="center",
                fontsize="x-small",
            )
        return bool(rows)

    def _configure_x_axis(self, ax: Axes) -> None:
        if self._comparison.is_trend:
            x = self.samples["x"]
            margin = 0.06 * (x.max() - x.min()) or 1.0
            ax.set_xlim(x.min() - margin, x.max() + margin)
            ax.set_xlabel(escape_mathtext(self._comparison.part_names[0]), fontsize="small")
            return
        block_starts = self._block_width * np.arange(len(self._modifiers))
        ticks = np.add.outer(block_starts, np.arange(len(self._groups))).ravel()
        ax.set_xlim(-0.55, ticks[-1] + 0.55)
        is_crowded = CHARACTER_WIDTH * max(map(len, self._groups)) * len(ticks) > self.width - Y_AXIS_WIDTH / 2
        style: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if is_crowded else {}
        labels = [
            escape_mathtext(f"{group}{', ' if is_crowded else '\n'}{modifier}" if modifier else group)
            for modifier in self._modifiers
            for group in self._groups
        ]
        ax.set_xticks(ticks, labels, **style)


def _compute_offsets(labels: pd.Series) -> Any:
    """Map the sorted distinct `labels` to evenly spaced offsets between -0.5 and 0.5."""
    codes, distinct_labels = pd.factorize(labels, sort=True, use_na_sentinel=False)
    return (codes + 0.5) / len(distinct_labels) - 0.5


def _draw_dots(ax: Axes, samples: pd.DataFrame, colors: list[Any], *, is_hollow: bool) -> None:
    if samples.empty:
        return
    x, means, errors = samples[["x", "mean", "mean_se"]].fillna(0).to_numpy().T
    ax.vlines(x, np.maximum(means - errors, 0), means + errors, colors=colors, linewidth=0.7, alpha=0.6)
    ax.scatter(x, means, s=13, facecolors="white" if is_hollow else colors, edgecolors=colors, linewidths=0.7, zorder=3)
