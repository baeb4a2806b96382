"""The mean of genes in each sample of a comparison."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from .. import get
from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.design import format_group_label
from .._anndata.inputs.genes import get_gene_names, resolve_gene_indices
from .._anndata.results.group_comparison import GroupComparison
from .._anndata.results.replicates import RESERVED_COLUMNS
from .._anndata.storage.keys import ResultKey
from .._core.arrays import as_list, to_string_list
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._core.hints import Hint
from .._core.types import Columns
from ._arguments import Genes, Groups, check_gene_limit, check_group_limit, resolve_group_indices
from ._figure import PlotResult, draw_figure_legend, resolve_axes, show_or_return
from ._labels import wrap_label
from ._sample_panel import SamplePanels, set_expression_scale

MAX_SAMPLE_PANELS = 96
MAX_COLUMNS = 8
MAX_GENE_COLUMNS = 4  # without `within`
# In inches.
PANEL_HEIGHT = 2.3
LEGEND_HEIGHT = 0.6
MIN_FIGURE_WIDTH = 3.6  # for the legend


@accept_accessors
@expand_docstring
def replicates(
    adata: AnnData,
    genes: Genes,
    groupby: Columns,
    *,
    groups: Groups = None,
    key: str | None = None,
    layer: str | None = None,
    n_jobs: int | None = None,
    gene_symbols: str | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Draw the samples behind a result of :func:`~sc_poisson.tl.compare_groups`, which shows whether replicates agree.

    Each gene and `within` label gets a panel, with a dot for each sample of :func:`sc_poisson.get.replicates`: its
    mean, plus and minus one standard error between cells. Lines join the samples of a replicate. Samples that no test
    used are hollow, and those without a group or `within` label are not drawn. An `outlier_replicate` is named.

    The dots are not adjusted for covariates. The panels of a gene share an axis that is linear near 0 and logarithmic
    above. Titles give `log2fc` and `qval_mean`, for up to three comparisons in a panel.

    Parameters
    ----------
    {fitted genes groupby_read}
    groups
        The groups or the `within` labels to draw, in order. By default, all. The reference is always drawn.
    {key layer_read n_jobs gene_symbols ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_groups(adata, "phase", reference="G1", replicate_key=None)
    >>> axes = scp.pl.replicates(adata, ["NKG7", "LDHB"], "phase", show=False)
    """
    comparison = GroupComparison(adata, ResultKey(key, groupby))
    gene_indices = resolve_gene_indices(adata, genes, gene_symbols)
    gene_names = get_gene_names(adata, gene_symbols)
    contrasts = resolve_group_indices(comparison.group_parts, groups)
    table = get.replicates(adata, groupby, gene_indices.tolist(), key=key, layer=layer, n_jobs=n_jobs)
    samples = _read_samples(table, comparison).assign(gene_index=gene_indices.repeat(len(table) // len(gene_indices)))
    samples = samples.dropna(subset=["group", "subset", "modifier", "mean"])

    contrasts_by_subset: dict[str, list[int]] = {}
    n_within = len(to_string_list(comparison.params["within"]))
    for contrast in contrasts:
        subset = format_group_label(comparison.group_parts[contrast][1 : 1 + n_within])
        contrasts_by_subset.setdefault(subset, []).append(contrast)
    subsets = [subset for subset in contrasts_by_subset if (samples["subset"] == subset).any()]
    if not subsets:
        raise InputError(
            t"{Parameter('adata')} has no complete sample of these comparisons in adata.uns[{comparison.name!r}].",
            hint=Hint.RERUN_TOOL,
        )
    check_group_limit(len(subsets), MAX_SAMPLE_PANELS)
    check_gene_limit(len(gene_indices), MAX_SAMPLE_PANELS // len(subsets))
    panels = SamplePanels(
        comparison, contrasts, samples[samples["subset"].isin(subsets)], has_all_groups=groups is None
    )

    ncols = min(MAX_GENE_COLUMNS, len(gene_indices))
    if len(subsets) > 1:
        ncols = math.ceil(len(subsets) / math.ceil(len(subsets) / MAX_COLUMNS))
    if ax is None:
        axes = _create_axes(len(gene_indices), len(subsets), ncols, panels.width)
    else:
        axes = resolve_axes(ax, len(gene_indices) * len(subsets))
    handles_by_label: dict[str, Any] = {}
    for panel, (gene, subset) in zip(axes, product(gene_indices, subsets), strict=True):
        gene_samples = panels.samples[panels.samples["gene_index"] == gene]
        set_expression_scale(panel, gene_samples)
        panel_samples = gene_samples[gene_samples["subset"] == subset]
        handles_by_label |= panels.draw_panel(panel, panel_samples, gene, contrasts_by_subset[subset])
        heading = wrap_label(f"{gene_names[gene]} in {subset}" if subset else gene_names[gene], 26)
        panel.set_title("\n".join([heading, *panels.format_tests(gene, contrasts_by_subset[subset])]), fontsize="small")
        if (spec := panel.get_subplotspec()) is None or spec.is_first_col():
            panel.set_ylabel("mean expression\n(counts per typical cell)", fontsize="small")
    draw_figure_legend(axes, handles_by_label, is_new_figure=ax is None, ncols=ncols)
    return show_or_return(axes, ax=ax, show=show, return_fig=return_fig)


def _create_axes(n_genes: int, n_subsets: int, ncols: int, panel_width: float) -> list[Axes]:
    """Return `n_subsets` Axes for each gene. If there are several, each gene starts a new row."""
    stride = 1 if n_subsets == 1 else ncols * math.ceil(n_subsets / ncols)
    nrows = math.ceil(n_genes * stride / ncols)
    panel_size = (max(panel_width, MIN_FIGURE_WIDTH / ncols), PANEL_HEIGHT + LEGEND_HEIGHT / nrows)
    axes = resolve_axes(None, n_genes * stride, ncols=ncols, panel_size=panel_size)
    for index, panel in enumerate(axes):
        if index % stride >= n_subsets:
            panel.remove()
    return [panel for index, panel in enumerate(axes) if index % stride < n_subsets]


def _read_samples(table: pd.DataFrame, comparison: GroupComparison) -> pd.DataFrame:
    """Replace the design's columns in the `table` of `get.replicates` with one column for each role."""

    def join_labels(names: list[str]) -> pd.Series:
        parts = table[[f"group_{name}" if name in RESERVED_COLUMNS else name for name in names]]
        labels = [format_group_label(row) for row in parts.to_numpy().tolist()]
        return pd.Series(labels, dtype=object).where(parts.notna().all(axis=1))

    return table[["mean", "mean_se", "n_cells", "is_excluded"]].assign(
        group=join_labels(as_list(comparison.result_key.groupby)),
        subset=join_labels(to_string_list(comparison.params["within"])),
        modifier=join_labels(comparison.interaction),
        replicate=join_labels(to_string_list(comparison.params["replicate_key"])),
    )
