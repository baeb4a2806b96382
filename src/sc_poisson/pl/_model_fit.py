"""Observed and expected counts of genes, beside their fitted distributions."""

from collections.abc import Sequence

from anndata import AnnData
from matplotlib.axes import Axes

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.genes import resolve_gene_indices
from .._anndata.results.single_gene import SingleGeneFit
from .._anndata.storage.keys import ResultKey
from .._core.arrays import as_list
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._core.types import Columns
from ._arguments import (
    Genes,
    Groups,
    check_gene_limit,
    check_group_limit,
    check_groups_have_groupby,
    resolve_group_indices,
)
from ._figure import MAX_PANELS, PlotResult, draw_figure_legend, resolve_axes, show_or_return
from ._fitted_gene import make_model_legend, read_fitted_genes

MAX_GROUPS = 12


@accept_accessors
@expand_docstring
def model_fit(
    adata: AnnData,
    genes: Genes,
    *,
    models: Columns = None,
    groupby: Columns = None,
    groups: Groups = None,
    key: str | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    ax: Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Draw observed against expected counts, beside the fitted distributions of expression (Figure 1a, c, e, g).

    Each of up to twelve genes gets two panels, with the verdict's model in bold. Bins widen as counts grow, and
    heights are per count. The cumulative fractions are on a logit axis, which shows rare cells at both ends.

    Parameters
    ----------
    {fitted}
    genes
        Names or indices.
    models
        By default the point mass, Gamma, and each richer model for which the gene has strong evidence, as the others
        would lie on these lines. With `groupby`, one model, by default each group's verdict.
    {groupby_read}
    groups
        Up to twelve groups to draw. By default, at most five, from the highest mean to the lowest.
    {key layer_read gene_symbols ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_models(adata)
    >>> counts_ax, cdf_ax = scp.pl.model_fit(adata, "CD79A", show=False)
    """
    fit = SingleGeneFit(adata, ResultKey(key, groupby), layer=layer)
    model_names = as_list(models)
    for model in model_names:
        fit.check_model(model)
    if fit.is_grouped and len(model_names) > 1:
        raise InputError(
            t"{Parameter('models', models)} must be a single model with {Parameter('groupby', groupby)}, because "
            t"each group has one line."
        )
    check_groups_have_groupby(groups, is_grouped=fit.is_grouped)
    group_indices = None if groups is None else resolve_group_indices(fit.group_parts, groups)
    check_group_limit(len(group_indices or ()), MAX_GROUPS)
    n_genes = len(resolve_gene_indices(adata, genes, gene_symbols))
    check_gene_limit(n_genes, MAX_PANELS // 2)
    fitted_genes = read_fitted_genes(fit, genes, gene_symbols)
    ncols = 2 if n_genes <= 4 or fit.is_grouped else 4
    panel_size = (4.8 if fit.is_grouped else 4.2, 2.7 + 0.6 / n_genes)
    axes = resolve_axes(ax, 2 * n_genes, ncols=ncols, panel_size=panel_size)
    for gene, counts_ax, cdf_ax in zip(fitted_genes, axes[::2], axes[1::2], strict=True):
        if fit.is_grouped:
            gene.draw_groups(counts_ax, cdf_ax, model_names[0] if model_names else None, group_indices)
        else:
            gene.draw_models(counts_ax, cdf_ax, model_names or gene.distinct_models)
    if not fit.is_grouped:
        handles = make_model_legend(fitted_genes, model_names)
        draw_figure_legend(axes, handles, is_new_figure=ax is None, ncols=2 * ncols)
    return show_or_return(axes, ax=ax, show=show, return_fig=return_fig)
