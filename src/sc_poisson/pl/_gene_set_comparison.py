"""The changes of gene sets between groups."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.results.counts import check_unchanged_input
from .._anndata.results.gene_sets import StoredGeneSets
from .._anndata.results.group_comparison import GroupComparison
from .._anndata.storage.keys import ResultKey
from .._core.arrays import as_list, format_names
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._core.hints import Hint
from .._core.types import Columns, Ints
from .._core.validation import check_fraction, check_positive_integer
from .._inference.thresholds import FALSE_DISCOVERY_RATE
from ._arguments import Groups, check_page_limit, resolve_group_indices
from ._figure import MAX_PANELS, PlotResult, draw_figure_legend, resolve_axes, show_or_return
from ._labels import CHARACTER_WIDTH, escape_mathtext, wrap_label
from ._style import FOREGROUND_COLOR, GRAY, PALETTE

MAX_SETS = 60
MAX_COLUMNS = 6
MAX_NAME_LENGTH = 60  # characters
PANEL_WIDTH = 2.2  # inches
ROW_HEIGHT = 0.22  # inches
COLORS = {"no clear change": GRAY, "up": PALETTE[1], "down": PALETTE[0]}


@accept_accessors
@expand_docstring
def gene_set_comparison(
    adata: AnnData,
    groupby: Columns,
    *,
    gene_sets: str | Sequence[str] | None = None,
    groups: Groups = None,
    n_top: int = 15,
    fdr: float = FALSE_DISCOVERY_RATE,
    key: str | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Draw the fold changes of the gene sets that :func:`~sc_poisson.tl.compare_groups` tested.

    Each comparison gets a panel, with the same sets and the same scale. Those without a tested set get none.

    Parameters
    ----------
    {fitted groupby_read}
    gene_sets
        The names of the sets to draw, in order. By default, the `n_top` with the smallest p-value in any panel.
    groups
        The groups or the `within` labels to draw, in order. By default, all.
    n_top
        The number of sets to draw.
    fdr
        Sets with a q-value up to this are coloured.
    {key ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> adata.obs["donor"] = [index % 4 for index in range(adata.n_obs)]  # for illustration
    >>> sets = {"B cell": ["CD79A", "CD79B", "MS4A1"], "cytotoxic": ["NKG7", "GNLY", "GZMB"]}
    >>> scp.tl.compare_groups(adata, "phase", reference="G1", replicate_key="donor", gene_sets=sets)
    >>> axes = scp.pl.gene_set_comparison(adata, "phase", show=False)
    """
    fdr = check_fraction("fdr", fdr)
    n_top = check_positive_integer("n_top", n_top)
    comparison = GroupComparison(adata, ResultKey(key, groupby))
    check_unchanged_input(comparison)
    stored = StoredGeneSets(comparison)
    selected = resolve_group_indices(comparison.group_parts, groups)
    contrasts = [index for index in selected if np.isfinite(stored["pval"][:, index]).any()]
    untested_labels = [comparison.groups[index] for index in selected if index not in contrasts]
    if not contrasts:
        raise InputError(
            t"No gene set was tested in the {Parameter('groups')} {format_names(untested_labels)}. "
            t"scp.get.gene_set_comparison gives the reason."
        )
    check_page_limit(len(contrasts), MAX_PANELS, t"comparisons of {Parameter('groups')}", Hint.SELECT_GROUPS)
    set_indices = _find_top_sets(stored, contrasts, n_top) if gene_sets is None else _resolve_sets(stored, gene_sets)
    check_page_limit(len(set_indices), MAX_SETS, t"sets of {Parameter('n_top' if gene_sets is None else 'gene_sets')}")

    names = [_shorten_name(stored.names[index]) for index in set_indices]
    ncols = int(np.ceil(len(contrasts) / np.ceil(len(contrasts) / MAX_COLUMNS)))
    width = PANEL_WIDTH + (1 + CHARACTER_WIDTH * max(map(len, names))) / ncols
    axes = resolve_axes(ax, len(contrasts), ncols=ncols, panel_size=(width, 1.4 + ROW_HEIGHT * len(names)))
    limit = 1.08 * np.nanmax(np.abs(stored["log2fc"][np.ix_(set_indices, contrasts)]), initial=0) or 1
    for index, (panel, contrast) in enumerate(zip(axes, contrasts, strict=True)):
        _draw_panel(panel, stored, set_indices, contrast, fdr)
        panel.set(xlim=(-limit, limit), ylim=(len(names) - 0.4, -0.6))
        panel.set_yticks(range(len(names)), map(escape_mathtext, names))
        panel.tick_params(labelsize="small", labelleft=ax is not None or index % ncols == 0)
    handles = {
        f"{label} (q ≤ {fdr:g})" if code else label: Patch(color=color)
        for code, (label, color) in enumerate(COLORS.items())
    }
    if untested_labels:
        handles[f"not tested: {format_names(untested_labels)}"] = Patch(color="none")
    draw_figure_legend(axes, handles, is_new_figure=ax is None, ncols=3)
    return show_or_return(axes, ax=ax, show=show, return_fig=return_fig)


def _find_top_sets(stored: StoredGeneSets, contrasts: list[int], n_top: int) -> Ints:
    """Return the `n_top` most significant sets, by descending fold change in their most significant contrast."""
    evidence = np.nan_to_num(np.abs(stored["stat"][:, contrasts]), nan=-1)
    top_sets = np.argsort(-evidence.max(axis=1), kind="stable")[:n_top]
    top_sets = top_sets[evidence[top_sets].max(axis=1) >= 0]
    effects = stored["log2fc"][:, contrasts][top_sets, evidence[top_sets].argmax(axis=1)]
    return top_sets[np.argsort(-effects, kind="stable")]


def _resolve_sets(stored: StoredGeneSets, gene_sets: str | Sequence[str]) -> Ints:
    names = [str(name) for name in as_list(gene_sets)]
    unknown_names = [name for name in names if name not in stored.names]
    if unknown_names or not names:
        raise InputError(
            t"{Parameter('gene_sets')} must be among {format_names(stored.names)}, not {format_names(unknown_names)}."
        )
    return np.array([stored.names.index(name) for name in names])


def _shorten_name(name: str) -> str:
    """Elide the middle of a long name, as related sets often differ only in their last words."""
    half_length = MAX_NAME_LENGTH // 2
    return name if len(name) <= MAX_NAME_LENGTH else f"{name[:half_length]}…{name[-half_length:]}"


def _draw_panel(ax: Axes, stored: StoredGeneSets, set_indices: Ints, contrast: int, fdr: float) -> None:
    comparison = stored.comparison
    effects = stored["log2fc"][set_indices, contrast]
    is_significant = stored["qval"][set_indices, contrast] <= fdr
    color_codes = is_significant * np.where(stored["stat"][set_indices, contrast] > 0, 1, 2)
    ax.barh(range(len(effects)), np.nan_to_num(effects), color=np.array(list(COLORS.values()))[color_codes])
    for row in np.flatnonzero(np.isnan(effects)):
        ax.text(0, float(row), " too few genes", fontsize="x-small", verticalalignment="center")
    ax.axvline(0, color=FOREGROUND_COLOR, linewidth=0.7)
    ax.set_title(wrap_label(comparison.describe_contrast(contrast), 26), fontsize="medium")
    prefix = "Δ " if comparison.interaction else ""
    ax.set_xlabel(f"{prefix}log₂ change{' per unit' if comparison.is_trend else ''}", fontsize="small")
