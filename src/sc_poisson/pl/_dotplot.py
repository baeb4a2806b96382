"""A dot plot of true expression, in the layout of `scanpy.pl.dotplot`."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import FuncNorm, Normalize
from matplotlib.transforms import Affine2DBase, ScaledTranslation

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.genes import get_gene_names, resolve_gene_indices
from .._anndata.inputs.loader import CountOptions
from .._anndata.storage.keys import ResultKey
from .._core.arrays import as_list, divide_or_zero
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._core.types import Background, Columns, Ints, Mask, SizeFactors
from .._core.validation import check_choice
from ._arguments import Genes, Groups, check_gene_limit, check_group_limit, resolve_group_indices
from ._figure import PlotResult, draw_legend, make_marker_handle, resolve_axes, show_or_return
from ._fitting import FitRequest, load_or_compute_results, read_cell_groups
from ._labels import CHARACTER_WIDTH, compute_count_ticks, escape_mathtext
from ._style import FOREGROUND_COLOR, GRAY

MAX_GENES = 80
MAX_GROUPS = 60
# In inches.
DOT_SPACING = 0.3
LEGEND_WIDTH = 1.9
LEGEND_HEIGHT = 2.5
MAX_DOT_DIAMETER = 17.0  # in points, for a fraction of 1
LEGEND_FRACTIONS = (0.05, 0.25, 0.5, 1.0)
RING_STYLE: dict[str, Any] = {"facecolors": "none", "edgecolors": "#777777", "linewidths": 0.6}


@accept_accessors
@expand_docstring
def dotplot(
    adata: AnnData,
    genes: Genes | Mapping[str, Genes],
    groupby: Columns,
    *,
    groups: Groups = None,
    threshold: float | None = None,
    background: Background = None,
    standard_scale: str | None = None,
    cmap: str = "Reds",
    key: str | None = None,
    layer: str | None = None,
    size_factors: SizeFactors = None,
    mask_obs: Mask = None,
    round_counts: bool = False,
    check_counts: bool = True,
    n_jobs: int | None = None,
    gene_symbols: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Draw each gene's mean, and the fraction of cells that truly express it, in each group.

    The area of a dot is the lower bound of that fraction, and the area of its ring the upper bound. A wide gap means
    that there are too few cells, or too few counts, to estimate it. The colour is the mean of the Gamma fit, with any
    background in it.

    Stored results are drawn, or else the genes are fitted, as in :func:`distribution`. The AnnData is not changed.

    Parameters
    ----------
    {adata}
    genes
        Names or indices; or lists of them by heading, as in :func:`scanpy.pl.dotplot`.
    groupby
        One or several `obs` columns. Each group gets a row.
    {groups threshold background}
    standard_scale
        ``"var"`` divides each gene's means by their maximum over the groups.
    cmap
        The name of a Matplotlib colour map.
    {key layer size_factors mask_obs round_counts check_counts n_jobs gene_symbols ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> ax = scp.pl.dotplot(adata, {"B": ["CD79A", "MS4A1"], "NK": ["NKG7"]}, "bulk_labels", show=False)
    """
    check_choice("standard_scale", standard_scale, (None, "var"))
    if not as_list(groupby):
        raise InputError(t"{Parameter('groupby')} must name at least one obs column, not {groupby!r}.")
    # An empty mapping becomes an empty list of genes, for which resolve_gene_indices raises.
    genes_by_heading = (genes or {"": []}) if isinstance(genes, Mapping) else {"": genes}
    indices_by_heading = {
        str(heading): resolve_gene_indices(adata, heading_genes, gene_symbols)
        for heading, heading_genes in genes_by_heading.items()
    }
    gene_indices = np.concatenate(list(indices_by_heading.values()))
    result_key = ResultKey(key, groupby)
    colormap = colormaps.get_cmap(cmap)
    cell_groups = read_cell_groups(adata, groupby, mask_obs)
    check_gene_limit(len(gene_indices), MAX_GENES)
    check_group_limit(len(resolve_group_indices(cell_groups.label_parts, groups)), MAX_GROUPS)

    count_options = CountOptions(layer, size_factors, round_counts, check_counts, n_jobs)
    request = FitRequest(result_key, gene_indices, cell_groups, count_options, has_cell_mask=mask_obs is not None)
    fit, fractions = load_or_compute_results(
        adata, request, threshold=threshold, background=background, needs_patterns=False
    )
    group_indices = resolve_group_indices(fit.group_parts, groups)
    gene_names = get_gene_names(adata, gene_symbols)[gene_indices]
    group_labels = [fit.groups[group] for group in group_indices]
    selection = np.ix_(gene_indices, group_indices)
    means = fit.read_values("gamma_mean", *selection) * fit.target_sum
    lower = fractions.read_values("lower", *selection).ravel()
    upper = fractions.read_values("upper", *selection).ravel()
    if standard_scale:
        means = divide_or_zero(means, means.max(axis=1, keepdims=True))
        norm = Normalize(0, 1)
    else:
        norm = FuncNorm((np.arcsinh, np.sinh), 0, means.max() or 1)

    n_genes, n_groups = means.shape
    width = DOT_SPACING * max(n_genes, 2) + _estimate_text_width(group_labels) + LEGEND_WIDTH + 0.3
    grid_height = max(DOT_SPACING * n_groups, LEGEND_HEIGHT)
    height = grid_height + _estimate_text_width(gene_names) + _estimate_text_width(indices_by_heading) + 0.4
    (panel,) = resolve_axes(ax, panel_size=(width, height))
    x, y = np.indices(means.shape).reshape(2, -1)
    edge_style: dict[str, Any] = {"edgecolors": FOREGROUND_COLOR, "linewidths": 0.3 * (lower > 0)}
    dots = panel.scatter(x, y, MAX_DOT_DIAMETER**2 * lower, means.ravel(), cmap=colormap, norm=norm, **edge_style)
    panel.scatter(x, y, MAX_DOT_DIAMETER**2 * upper, **RING_STYLE)
    panel.set_xticks(range(n_genes), map(escape_mathtext, gene_names), rotation=90)
    panel.set_yticks(range(n_groups), map(escape_mathtext, group_labels))
    panel.set(xlim=(-0.6, n_genes - 0.4), ylim=(n_groups - 0.4, -0.6))
    panel.spines[:].set_visible(True)
    if isinstance(genes, Mapping):
        _draw_headings(panel, indices_by_heading)
    _draw_size_legend(panel, fractions.params)
    _draw_colorbar(panel, dots, is_scaled=bool(standard_scale))
    return show_or_return([panel], ax=ax, show=show, return_fig=return_fig)


def _estimate_text_width(labels: Iterable[str]) -> float:
    """Return the approximate width of the longest of `labels`, in inches."""
    return CHARACTER_WIDTH * max(map(len, labels))


def _draw_headings(ax: Axes, indices_by_heading: Mapping[str, Ints]) -> None:
    edges = np.cumsum([0, *map(len, indices_by_heading.values())]) - 0.5
    for edge in edges[1:-1]:
        ax.axvline(edge, color=GRAY, linewidth=0.6)
    needs_rotation = any(
        CHARACTER_WIDTH * len(heading) > DOT_SPACING * len(indices) for heading, indices in indices_by_heading.items()
    )
    top_axis = ax.secondary_xaxis("top")
    top_axis.set_xticks(
        (edges[:-1] + edges[1:]) / 2, map(escape_mathtext, indices_by_heading), rotation=90 * needs_rotation
    )
    top_axis.tick_params(length=0)


def _draw_size_legend(ax: Axes, params: Mapping[str, Any]) -> None:
    """Draw the legend of the dot sizes to the right of `ax`. `params` are those of `fraction_expressing`."""
    handles = [
        make_marker_handle("#999999", markersize=MAX_DOT_DIAMETER * fraction**0.5, markeredgewidth=0)
        for fraction in LEGEND_FRACTIONS
    ]
    suffix = "\nabove the background" if params.get("has_background") else ""
    draw_legend(
        ax,
        handles,
        [f"{fraction:.0%}" for fraction in LEGEND_FRACTIONS],
        title=f"cells expressing{suffix}\ndot: at least; ring: at most\n({params['level']:.0%} interval)",
        title_fontsize="small",
        loc="upper left",
        bbox_to_anchor=(1, 1),
        labelspacing=0.9,
        alignment="left",
    )


def _draw_colorbar(ax: Axes, dots: PathCollection, *, is_scaled: bool) -> None:
    """Draw the colorbar below the size legend."""
    # Inches from the upper right corner of `ax`, so that the offset does not depend on the size of the panel.
    transform = ax.figure.dpi_scale_trans + ScaledTranslation(1, 1, cast("Affine2DBase", ax.transAxes))
    colorbar_ax = ax.inset_axes((0.15, 0.25 - LEGEND_HEIGHT, 1.4, 0.12), transform=transform)
    colorbar = ax.figure.colorbar(dots, colorbar_ax, orientation="horizontal")
    title = "mean, of the gene's highest" if is_scaled else "mean (counts per typical cell)"
    colorbar_ax.set_title(title, fontsize="small", loc="left")
    colorbar.set_ticks([0, 0.5, 1] if is_scaled else compute_count_ticks(0, dots.get_clim()[1], 5))
    colorbar_ax.xaxis.set_major_formatter("{x:g}")
    colorbar_ax.tick_params(labelsize="small")
