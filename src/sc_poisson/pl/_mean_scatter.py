"""Scatter plots of a statistic of each gene against its mean expression."""

from collections.abc import Callable, Sequence

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.genes import get_gene_names
from .._anndata.results.counts import check_unchanged_input
from .._anndata.results.single_gene import SingleGeneFit
from .._anndata.storage.keys import ResultKey
from .._core.docstrings import expand_docstring
from .._core.types import Columns, Floats
from .._core.validation import check_choice
from .._expression.single_gene.registry import FAMILIES, VERDICTS
from .._inference.single_gene.pattern import PATTERNS
from .._inference.thresholds import STRONG_RATIO
from ._arguments import Groups, check_group_limit, resolve_group_indices
from ._figure import MAX_PANELS, PlotResult, draw_figure_legend, make_marker_handle, resolve_axes, show_or_return
from ._gene_labels import check_label_count, label_top_genes
from ._labels import ORDERED_PATTERN_CODES, format_model_test, format_pattern, wrap_label
from ._style import PATTERN_COLORS, REFERENCE_LINE_STYLE, SCATTER_STYLE, get_model_style

# The symlog axis is linear below this dispersion, so that it includes 0.
DISPERSION_LINTHRESH = 0.01


def _draw_against_mean(
    fit: SingleGeneFit,
    values: Floats,
    groups: Groups,
    ax: Axes | Sequence[Axes] | None,
    annotate_panel: Callable[[Axes, Floats, Floats, int], None],
) -> list[Axes]:
    """Draw genes x groups of `values` against the mean, with a panel for each group.

    Points are colored by pattern, or else by verdict. `annotate_panel(panel, x, y, group)` configures the y axis and
    labels the genes.
    """
    group_indices = resolve_group_indices(fit.group_parts, groups)
    n_groups = len(group_indices)
    check_group_limit(n_groups, MAX_PANELS)
    panel_size = (5.2, 4.2) if n_groups <= 2 else (3.8, 3.0)
    axes = resolve_axes(ax, n_groups, panel_size=panel_size)
    # The rare categories are drawn last, on top: the first patterns, and the last verdicts.
    if fit.has_patterns:
        codes = fit["expression_pattern"]
        legend_codes = ORDERED_PATTERN_CODES
        z_order = -np.argsort(legend_codes)
        labels = [format_pattern(code) for code in range(len(PATTERNS))]
        colors = np.array([PATTERN_COLORS[pattern] for pattern in PATTERNS])
    else:
        codes = fit["expression_model"]
        legend_codes = list(range(len(VERDICTS)))
        z_order = np.arange(len(VERDICTS))
        labels = [FAMILIES[model].label for model in VERDICTS]
        colors = np.array([get_model_style(model)["color"] for model in VERDICTS])
    has_counts = np.isfinite(fit["expression_model"])
    for group, panel in zip(group_indices, axes, strict=True):
        genes = np.flatnonzero(has_counts[:, group])
        genes = genes[np.argsort(z_order[codes[genes, group].astype(int)], kind="stable")]
        x = np.where(has_counts[:, group], fit["expression_mean"][:, group] * fit.target_sum, np.nan)
        y = np.where(has_counts[:, group], values[:, group], np.nan)
        panel.set(xscale="log", xlabel="mean (counts per typical cell)", title=wrap_label(fit.groups[group], 32))
        panel.xaxis.set_minor_locator(NullLocator())
        panel.xaxis.set_major_formatter("{x:,g}")
        panel.scatter(x[genes], y[genes], c=colors[codes[genes, group].astype(int)], **SCATTER_STYLE)
        annotate_panel(panel, x, y, group)
        panel.yaxis.set_major_formatter("{x:,g}")
    handles = {labels[code]: make_marker_handle(colors[code]) for code in legend_codes if code in codes[has_counts]}
    draw_figure_legend(axes, handles, is_new_figure=ax is None, ncols=3 * len(axes))
    return axes


@accept_accessors
@expand_docstring
def evidence(
    adata: AnnData,
    model: str = "unimodal",
    *,
    n_top: int = 10,
    groupby: Columns = None,
    groups: Groups = None,
    key: str | None = None,
    gene_symbols: str | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Draw each gene's evidence for a model against its mean expression. The line is a ratio of 100.

    Parameters
    ----------
    {fitted}
    model
        The model whose log likelihood ratio is drawn, over the one against which it is tested.
    n_top
        The number of genes to label.
    {groupby_read groups key gene_symbols ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_models(adata)
    >>> ax = scp.pl.evidence(adata, "point_gamma", show=False)
    """
    check_choice("model", model, [name for name, family in FAMILIES.items() if family.null_model])
    fit = SingleGeneFit(adata, ResultKey(key, groupby))
    check_unchanged_input(fit)
    fit = fit.select_fitted_genes()
    gene_names = get_gene_names(fit.adata, gene_symbols)
    fit.check_model(model)
    check_label_count(n_top)

    def annotate_panel(panel: Axes, x: Floats, y: Floats, group: int) -> None:
        panel.set_yscale("symlog", linthresh=1, linscale=0.5)
        panel.axhline(np.log(STRONG_RATIO), **REFERENCE_LINE_STYLE)
        panel.set(ylabel=f"ln likelihood ratio,\n{format_model_test(model, ' ')}", ylim=(-0.1, 2 * np.nanmax([*y, 5])))
        label_top_genes(panel, x, y, gene_names, y, n_top)

    axes = _draw_against_mean(fit, fit.compute_log_ratio(model), groups, ax, annotate_panel)
    return show_or_return(axes, ax=ax, show=show, return_fig=return_fig)


@accept_accessors
@expand_docstring
def mean_dispersion(
    adata: AnnData,
    *,
    n_top: int = 10,
    groupby: Columns = None,
    groups: Groups = None,
    key: str | None = None,
    gene_symbols: str | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Draw each gene's Gamma dispersion against its mean expression.

    Parameters
    ----------
    {fitted}
    n_top
        The number of genes to label: those with the most evidence of varying.
    {groupby_read groups key gene_symbols ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_models(adata)
    >>> ax = scp.pl.mean_dispersion(adata, show=False)
    """
    fit = SingleGeneFit(adata, ResultKey(key, groupby))
    check_unchanged_input(fit)
    fit = fit.select_fitted_genes()
    gene_names = get_gene_names(fit.adata, gene_symbols)
    fit.check_model("gamma")
    check_label_count(n_top)

    def annotate_panel(panel: Axes, x: Floats, y: Floats, group: int) -> None:
        panel.set_yscale("symlog", linthresh=DISPERSION_LINTHRESH, linscale=0.5)
        panel.set(ylabel="Gamma dispersion φ", ylim=(-DISPERSION_LINTHRESH / 5, 2 * np.nanmax([*y, 1])))
        scores = np.where(np.isfinite(x), fit.compute_log_ratio("gamma")[:, group], np.nan)
        label_top_genes(panel, x, y, gene_names, scores, n_top)

    axes = _draw_against_mean(fit, fit["gamma_dispersion"], groups, ax, annotate_panel)
    return show_or_return(axes, ax=ax, show=show, return_fig=return_fig)
