"""The changes in mean and in spread between groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from .. import tl
from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.genes import get_gene_names, resolve_gene_indices
from .._anndata.results.counts import check_unchanged_input
from .._anndata.results.group_comparison import GroupComparison
from .._anndata.storage.keys import ResultKey
from .._core.arrays import format_names
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._core.hints import Hint
from .._core.types import Bools, Columns, Floats, Ints
from .._core.validation import check_choice, check_fraction
from .._inference.groups.moderation import MIN_PVALUE
from .._inference.groups.responses import compute_effect_sizes
from .._inference.groups.shapes import SHAPES
from .._inference.thresholds import FALSE_DISCOVERY_RATE
from ._arguments import Genes, Groups, check_page_limit, resolve_group_indices
from ._figure import MAX_PANELS, PlotResult, draw_figure_legend, make_marker_handle, resolve_axes, show_or_return
from ._fitting import make_shallow_copy
from ._gene_labels import check_label_count, label_top_genes
from ._labels import wrap_label
from ._style import FOREGROUND_COLOR, GRAY, PALETTE, REFERENCE_LINE_STYLE, SCATTER_STYLE

PANEL_KINDS = {"both": ("volcano", "spread"), "volcano": ("volcano",), "spread": ("spread",)}
# In the order of the code: 1 for a significant change in the mean, plus 2 for one in the variability.
CHANGE_COLORS = {
    "no clear change": GRAY,
    "mean": PALETTE[0],
    "variability": PALETTE[2],
    "mean and variability": PALETTE[1],
}
SHAPE_MARKERS = {"more_cells": "^", "fewer_cells": "v", "some_cells": "X"}
ZERO_LINE_STYLE: dict[str, Any] = REFERENCE_LINE_STYLE | {"linestyle": "-"}
# In log₂. Changes in spread with a larger standard error would fill the panel with noise.
MAX_SPREAD_SE = 1.0
MIN_TREND_LIMIT = 1e-12  # effects per unit have no typical size


@accept_accessors
@expand_docstring
def group_comparison(
    adata: AnnData,
    groupby: Columns,
    *,
    kind: str = "both",
    groups: Groups = None,
    genes: Genes | None = None,
    n_top: int = 6,
    fdr: float = FALSE_DISCOVERY_RATE,
    key: str | None = None,
    gene_symbols: str | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
    **design: Any,
) -> PlotResult:
    """Draw which genes change between groups, and whether all cells change alike.

    Each comparison gets a volcano, and a panel of the change in the spread 1 + CV² against that in the mean. There, a
    gene on the horizontal line changes by the same factor in every cell, and markers show the `response_shape` of
    the others. That panel leaves out genes whose change in spread is not significant and not known to within
    twofold, and those that are nearly off in either group. Panels share their scales.
    Comparisons that could not be tested get no panel.

    Parameters
    ----------
    {adata}
    groupby
        The `obs` column of the groups, such as conditions.
    kind
        ``"volcano"``, ``"spread"`` or ``"both"``.
    groups
        The groups or the `within` labels to draw, in order. By default, all.
    genes
        The genes to label. By default, `n_top` of each panel's significant genes: those with the largest absolute
        `log2fc_shrunk`, or with the strongest evidence of a change in spread. In a volcano, they get 95% intervals.
    n_top
        The number of genes to label.
    fdr
        Genes with a q-value up to this are coloured.
    {key gene_symbols ax show return_fig}
    **design
        Keywords of :func:`sc_poisson.tl.compare_groups`, among them `reference` and `replicate_key`. With these the
        groups are compared anew, and the AnnData is not changed. Without them, the stored comparison is drawn.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> axes = scp.pl.group_comparison(adata, "phase", reference="G1", replicate_key=None, show=False)
    """
    check_choice("kind", kind, PANEL_KINDS)
    fdr = check_fraction("fdr", fdr)
    gene_names = get_gene_names(adata, gene_symbols)
    if genes is None:
        label_mask = None
        n_labels = n_top
    else:
        gene_indices = resolve_gene_indices(adata, genes, gene_symbols)
        label_mask = np.isin(np.arange(len(gene_names)), gene_indices)
        n_labels = len(gene_indices)
    check_label_count(n_labels, "n_top" if genes is None else "genes")
    comparison = _load_or_compute_comparison(adata, ResultKey(key, groupby), design)
    contrasts, untested_labels = _select_contrasts(comparison, groups)

    panel_kinds = PANEL_KINDS[kind]
    n_panels = len(contrasts) * len(panel_kinds)
    ncols = 4 if n_panels <= 12 else 6
    panel_size = (4.2, 3.7) if len(contrasts) == 1 else (3.1, max(2.6, 1 + 0.14 * n_labels))
    axes = resolve_axes(ax, n_panels, ncols=ncols, panel_size=panel_size)
    for offset, panel_kind in enumerate(panel_kinds):
        plots = [_ContrastPlot(comparison, contrast, panel_kind == "volcano", fdr) for contrast in contrasts]
        shared_limits = np.array([plot.limits for plot in plots], np.float64).max(axis=0)
        for panel, plot in zip(axes[offset :: len(panel_kinds)], plots, strict=True):
            plot.draw_panel(panel, shared_limits)
            x, y = plot.points
            scores = np.where(plot.is_significant if label_mask is None else label_mask, plot.scores, np.nan)
            plot.draw_intervals(panel, label_top_genes(panel, x, y, gene_names, scores, n_labels))
    handles = _make_legend(plots, untested_labels)
    legend_ncols = min(n_panels, ncols) + 1
    draw_figure_legend(axes, handles, is_new_figure=ax is None, ncols=legend_ncols)
    return show_or_return(axes, ax=ax, show=show, return_fig=return_fig)


def _load_or_compute_comparison(adata: AnnData, result_key: ResultKey, design: dict[str, Any]) -> GroupComparison:
    """Return the stored comparison if `design` is empty, or else a new one that is not stored in `adata`."""
    if not design:
        try:
            comparison = GroupComparison(adata, result_key)
            check_unchanged_input(comparison)
        except ValueError as error:
            required = t"{Parameter('reference')} and {Parameter('replicate_key')}"
            raise InputError(t"{error} Or pass {required} to this plot.", parameter="reference") from None
        return comparison
    if "replicate_key" not in design:
        raise InputError(
            t"Passing {format_names(list(design))} requests a new comparison, which requires "
            t"{Parameter('replicate_key')}. To plot a stored comparison, pass no keyword of scp.tl.compare_groups.",
            parameter="replicate_key",
        )
    adata_copy = make_shallow_copy(adata)
    tl.compare_groups(adata_copy, result_key.groupby, key_added=result_key.key, copy=False, **design)
    return GroupComparison(adata_copy, result_key)


def _select_contrasts(comparison: GroupComparison, groups: Groups) -> tuple[list[int], list[str]]:
    """Return the indices of the tested contrasts among `groups`, and the labels of the untested ones."""
    selected = resolve_group_indices(comparison.group_parts, groups)
    tested = [
        index
        for index in selected
        if np.isfinite(comparison.read_values("pval_mean", comparison.fitted_genes, index)).any()
    ]
    untested_labels = [comparison.groups[index] for index in selected if index not in tested]
    if not tested:
        raise InputError(
            t"No gene was tested in the {Parameter('groups')} {format_names(untested_labels)}. "
            t"scp.get.group_comparison gives the reason."
        )
    check_page_limit(len(tested), MAX_PANELS, t"comparisons of {Parameter('groups')}", Hint.SELECT_GROUPS)
    return tested, untested_labels


def _make_legend(plots: list[_ContrastPlot], untested_labels: list[str]) -> dict[str, Line2D]:
    """Return the legend handles by label. `plots` are those of the last panel kind."""
    handles = {
        f"{label} (q ≤ {plots[0].fdr:g})" if code else label: make_marker_handle(color)
        for code, (label, color) in enumerate(CHANGE_COLORS.items())
    }
    if not plots[0].is_volcano:
        handles["all cells change alike" if plots[0].comparison.is_group_difference else "no effect on spread"] = (
            Line2D([], [], **ZERO_LINE_STYLE)
        )
    for shape, marker in SHAPE_MARKERS.items():
        if any((plot.markers == marker).any() for plot in plots):
            handles[shape.replace("_", " ")] = make_marker_handle(FOREGROUND_COLOR, marker=marker)
    if untested_labels:
        handles[f"not tested: {format_names(untested_labels)}"] = Line2D([], [], linestyle="")
    return handles


@dataclass(frozen=True)
class _ContrastPlot:
    """One contrast as a volcano plot, or as the change in spread against the change in mean."""

    comparison: GroupComparison
    contrast_index: int
    is_volcano: bool
    fdr: float

    def _get_column(self, name: str) -> Floats:
        return self.comparison.read_values(name, np.arange(self.comparison.adata.n_vars), self.contrast_index)

    def _is_rejected(self, test: str) -> Bools:
        return self._get_column(f"qval_{test}") <= self.fdr

    @property
    def _test_name(self) -> str:
        return "mean" if self.is_volcano else "variability"

    @property
    def _title(self) -> str:
        return wrap_label(self.comparison.describe_contrast(self.contrast_index), 32)

    def _format_axis_label(self, quantity: str) -> str:
        prefix = "Δ " if self.comparison.interaction else ""
        suffix = " per unit" if self.comparison.is_trend else ""
        return f"{prefix}log₂ change in {quantity}{suffix}"

    @property
    def is_significant(self) -> Bools:
        return self._is_rejected(self._test_name)

    @cached_property
    def points(self) -> Floats:
        """2 x genes of the coordinates, with NaN for the genes that are not drawn."""
        x = self._get_column("log2fc")
        if self.is_volcano:
            y = -np.log10(np.maximum(self._get_column("pval_mean"), MIN_PVALUE))
        else:
            is_informative = self.is_significant | (self._get_column("log2_spread_se") <= MAX_SPREAD_SE)
            y = np.where(is_informative, self._get_column("log2_spread"), np.nan)
        return np.where(np.isfinite(y + x), [x, y], np.nan)

    @property
    def scores(self) -> Floats:
        """The scores that select the labels, with NaN for the genes that are not drawn."""
        columns = {name: self._get_column(name) for name in self.comparison.columns}
        scores = compute_effect_sizes(columns) if self.is_volcano else np.abs(columns["stat_variability"])
        return np.where(np.isnan(self.points[1]), np.nan, scores)

    @cached_property
    def markers(self) -> np.ndarray:
        """The marker of each gene, which shows its response shape in the panel of the spread."""
        markers = np.full(self.points.shape[1], "o")
        if not self.is_volcano and "response_shape" in self.comparison.columns:
            for shape, marker in SHAPE_MARKERS.items():
                markers[self._get_column("response_shape") == list(SHAPES).index(shape)] = marker
        return markers

    @property
    def limits(self) -> Floats:
        """The maximum absolute x and y, with a margin."""
        min_limit = MIN_TREND_LIMIT if self.comparison.is_trend else 1
        return 1.08 * np.nanmax(np.abs(self.points), axis=1, initial=min_limit)

    def draw_panel(self, ax: Axes, limits: Floats) -> None:
        x, y = self.points
        x_limit, y_limit = limits
        change_codes = self._is_rejected("mean") + 2 * self._is_rejected("variability")
        for code, color in enumerate(CHANGE_COLORS.values()):
            mask = np.isfinite(y) & (change_codes == code)
            for marker in np.unique(self.markers[mask]):
                genes = mask & (self.markers == marker)
                size = 30 if marker != "o" else 9 if code else 4
                ax.scatter(x[genes], y[genes], color=color, marker=marker, **SCATTER_STYLE).set_sizes([size])
        ax.set(xlim=(-x_limit, x_limit), ylim=(0 if self.is_volcano else -y_limit, y_limit))
        if self.is_volcano:
            quantity = "mean"
            changes = x[self.is_significant]
            y_label = "−log₁₀ p"
        else:
            quantity = "spread"
            changes = y[self.is_significant]
            y_label = f"{self._format_axis_label(quantity)}\n← more even      patchier →"
            ax.axhline(0, **ZERO_LINE_STYLE)
        summary = f"{quantity}: {(changes > 0).sum():,} up, {(changes < 0).sum():,} down"
        ax.set_title(f"{self._title}\n{summary}", fontsize="medium")
        ax.set_xlabel(self._format_axis_label("mean"), fontsize="small")
        ax.set_ylabel(y_label, fontsize="small")
        ax.tick_params(labelsize="small")

    def draw_intervals(self, ax: Axes, gene_indices: Ints) -> None:
        """Draw the 95% intervals of the fold changes in a volcano, if the result has them."""
        if self.is_volcano and "log2fc_lower" in self.comparison.columns:
            bounds = [self._get_column(f"log2fc_{bound}")[gene_indices] for bound in ("lower", "upper")]
            ax.plot(bounds, [self.points[1, gene_indices]] * 2, **ZERO_LINE_STYLE)
