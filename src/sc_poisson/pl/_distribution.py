"""The distribution of a gene's expression in each group."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.columns import read_column
from .._anndata.inputs.design import format_group_label
from .._anndata.inputs.genes import get_gene_names, resolve_gene_indices
from .._anndata.inputs.loader import CountOptions
from .._anndata.storage.keys import ResultKey
from .._core.arrays import as_list
from .._core.docstrings import expand_docstring
from .._core.errors import Parameter
from .._core.types import Background, Columns, Mask, SizeFactors
from ._arguments import (
    Genes,
    Groups,
    check_gene_limit,
    check_group_limit,
    check_groups_have_groupby,
    check_page_limit,
    resolve_group_indices,
)
from ._density import Density
from ._density_panel import GenePanels
from ._figure import MAX_PANELS, PlotResult, resolve_axes, show_or_return
from ._fitting import FitRequest, load_or_compute_results, read_cell_groups
from ._labels import CHARACTER_WIDTH, escape_mathtext, wrap_label
from ._replicate_patterns import ReplicateLabels, find_unconfirmed_patterns

type RowLabel = tuple[str, ...]  # the label in each `groupby` column

MAX_GENES_BY_GROUP = 6
MAX_HUES = 6
# In inches.
PANEL_WIDTH = 3.8
CURVE_HEIGHT = 1.5
COMPACT_CURVE_HEIGHT = 0.55  # with more than three rows
LEGEND_LINE_HEIGHT = 0.15
VERTICAL_MARGINS = 1.0  # for the title and the x label of a column of panels


@accept_accessors
@expand_docstring
def distribution(
    adata: AnnData,
    genes: Genes,
    *,
    groupby: Columns = None,
    hue: str | None = None,
    replicate_key: Columns = None,
    groups: Groups = None,
    threshold: float | None = None,
    background: Background = None,
    key: str | None = None,
    layer: str | None = None,
    size_factors: SizeFactors = None,
    mask_obs: Mask = None,
    round_counts: bool = False,
    check_counts: bool = True,
    n_jobs: int | None = None,
    gene_symbols: str | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Draw how true expression is spread over cells, which shows whether a gene is graded or on and off.

    The curve is the fitted density of log expression, lightly smoothed. It is of two Gammas for two populations, and
    otherwise of the verdict's model, with the unimodal one in place of the NPMLE. Outliers are left out of it, and
    drawn as crosses. Where the counts show no shape, or there are under ten cells, a triangle marks the mean.

    Cells below 0.1 counts cannot be told from cells that are off, and are in the bar at the left. Bars have one scale
    in all panels, and curves are scaled to their panel; that of a few rare cells is repeated, magnified, as a dashed
    line. The bar's fraction is the model's. The legend's interval, for the fraction above the dotted line, assumes
    no model: quote that one.

    Stored results of :func:`~sc_poisson.tl.compare_models` and :func:`~sc_poisson.tl.fraction_expressing` are drawn
    if they are of these genes, cells, counts and labels. Otherwise the genes are fitted, with the settings of any
    stored fit. The AnnData is not changed.

    Parameters
    ----------
    {adata genes}
    groupby
        `obs` columns, such as cell types. Each group gets a row of panels, and each of up to six genes a column.
    hue
        An `obs` column of up to six labels, such as conditions, which are overlaid in each panel.
    replicate_key
        The `obs` column of the replicates, such as donors. By default, that of a stored
        :func:`~sc_poisson.tl.compare_groups` of `hue` or `groupby`; ``[]`` ignores it. Two populations, a restricted
        pattern or a long tail must then hold within replicates. Otherwise each replicate gets its own bar and thin
        curve, and the legend says in how many the pattern is found.
    {groups threshold background key layer size_factors mask_obs round_counts check_counts n_jobs}
    {gene_symbols ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> axes = scp.pl.distribution(adata, ["NKG7", "LDHB"], show=False)
    """
    gene_indices = resolve_gene_indices(adata, genes, gene_symbols)
    gene_names = get_gene_names(adata, gene_symbols)
    n_genes = len(gene_indices)
    facets = _Facets(as_list(groupby), hue)
    is_grouped = bool(facets.row_columns)
    check_groups_have_groupby(groups, is_grouped=is_grouped)
    result_key = ResultKey(key, facets.columns)
    if hue is not None:
        read_column(adata, "obs", hue, parameter="hue")  # otherwise a missing column is attributed to `groupby`
    cell_groups = read_cell_groups(adata, facets.columns, mask_obs)
    row_labels = facets.select_rows(cell_groups.label_parts, groups)
    hues = facets.list_hues(adata, cell_groups.label_parts)
    replicates = ReplicateLabels.read(adata, replicate_key, result_key, cell_groups.codes >= 0)
    check_group_limit(len(row_labels), MAX_PANELS)
    check_gene_limit(n_genes, MAX_GENES_BY_GROUP if is_grouped else MAX_PANELS)
    check_page_limit(len(hues), MAX_HUES, t"labels of {Parameter('hue', hue)} (use {Parameter('groupby')} for more)")

    count_options = CountOptions(layer, size_factors, round_counts, check_counts, n_jobs)
    request = FitRequest(result_key, gene_indices, cell_groups, count_options, has_cell_mask=mask_obs is not None)
    fit, fractions = load_or_compute_results(
        adata, request, threshold=threshold, background=background, needs_patterns=True
    )
    rows = facets.assign_groups(fit.group_parts, row_labels)

    curve_height = COMPACT_CURVE_HEIGHT if len(rows) > 3 else CURVE_HEIGHT
    axes_height = curve_height + LEGEND_LINE_HEIGHT * len(hues)
    panel_width = PANEL_WIDTH + CHARACTER_WIDTH * max(map(len, hues)) / 2 + is_grouped / n_genes
    panel_height = axes_height + 0.1 + VERTICAL_MARGINS / len(rows)
    ncols = n_genes if is_grouped else 3
    axes = resolve_axes(ax, len(rows) * n_genes, ncols=ncols, panel_size=(panel_width, panel_height))
    displayed_groups = [group for group_by_hue in rows.values() for group in group_by_hue.values()]
    for column, gene in enumerate(gene_indices):
        densities = {group: Density.from_fit(fit, gene, group) for group in displayed_groups}
        replicate_densities = find_unconfirmed_patterns(fit, gene, displayed_groups, replicates, n_jobs)
        gene_panels = GenePanels(fit, fractions, gene, densities, hues, replicate_densities)
        gene_axes = axes[column::n_genes]
        for panel, (row_label, group_by_hue) in zip(gene_axes, rows.items(), strict=True):
            gene_panels.draw_panel(panel, group_by_hue, 0.95 * curve_height / axes_height)
            panel.tick_params(labelbottom=panel is gene_axes[-1] or ax is not None)
            if is_grouped and column == 0:
                panel.set_ylabel(wrap_label(format_group_label(row_label)), rotation=0, ha="right", va="center")
        gene_axes[0].set_title(escape_mathtext(gene_names[gene]))
        gene_axes[-1].set_xlabel(gene_panels.x_label, fontsize="small")
    if not is_grouped:
        axes[0].set_ylabel("density of cells", fontsize="small")
    return show_or_return(axes, ax=ax, show=show, return_fig=return_fig)


@dataclass(frozen=True)
class _Facets:
    """Assigns groups to rows of panels and to hues. `group_parts` has each group's label in each of `columns`."""

    row_columns: list[str]
    hue_column: str | None

    @property
    def columns(self) -> list[str]:
        """The `obs` columns that define the fitted groups."""
        return list(dict.fromkeys(self.row_columns + as_list(self.hue_column)))

    def select_rows(self, group_parts: Sequence[Sequence[str]], groups: Groups) -> list[RowLabel]:
        """Return the labels of the rows that `groups` selects."""
        row_labels = list(dict.fromkeys(map(self._get_row_label, group_parts)))
        return [row_labels[index] for index in resolve_group_indices(row_labels, groups)]

    def list_hues(self, adata: AnnData, group_parts: Sequence[Sequence[str]]) -> list[str]:
        """Return the hues that occur, in the order of the column's categories."""
        if self.hue_column is None:
            return [""]
        used_hues = set(map(self._get_hue, group_parts))
        categories = pd.Categorical(read_column(adata, "obs", self.hue_column)).categories
        return [hue for hue in map(str, categories) if hue in used_hues]

    def assign_groups(
        self, group_parts: Sequence[Sequence[str]], row_labels: list[RowLabel]
    ) -> dict[RowLabel, dict[str, int]]:
        """Return the index of the group of each row and hue."""
        rows: dict[RowLabel, dict[str, int]] = {label: {} for label in row_labels}
        for group, parts in enumerate(group_parts):
            if (label := self._get_row_label(parts)) in rows:
                rows[label][self._get_hue(parts)] = group
        # A group without any counts was not fitted, which can leave a row empty.
        return {label: group_by_hue for label, group_by_hue in rows.items() if group_by_hue}

    def _get_row_label(self, parts: Sequence[str]) -> RowLabel:
        return tuple(parts[: len(self.row_columns)])

    def _get_hue(self, parts: Sequence[str]) -> str:
        return "" if self.hue_column is None else parts[self.columns.index(self.hue_column)]
