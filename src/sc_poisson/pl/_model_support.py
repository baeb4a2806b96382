"""The fraction of genes that support each model."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.results.counts import check_unchanged_input
from .._anndata.results.single_gene import SingleGeneFit
from .._anndata.storage.keys import ResultKey
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._core.types import Columns
from .._core.validation import check_nonnegative
from .._inference.single_gene.adequacy import MIN_DETECTION
from .._inference.thresholds import STRONG_PVALUE, STRONG_RATIO
from ._arguments import Datasets, Groups, check_group_limit, resolve_datasets
from ._figure import PlotResult, draw_figure_legend, resolve_axes, show_or_return
from ._support_bars import (
    compute_support_table,
    draw_pooled_support,
    draw_support_by_label,
    make_support_legend,
)

MAX_ROWS = 40


@accept_accessors
@expand_docstring
def model_support(
    adata: Datasets,
    *,
    groupby: Columns = None,
    groups: Groups = None,
    min_ratio: float = STRONG_RATIO,
    alpha: float = STRONG_PVALUE,
    min_detection: float = MIN_DETECTION,
    key: str | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Draw the fraction of genes with strong evidence for each model (Figure 1b, d, f; Supplementary Figure 2).

    The hatched part of a bar is the genes whose verdict becomes simpler without at most three cells. The text gives
    the fraction of genes whose verdict is more complex than Gamma, with and without those cells; `min_ratio` and
    `alpha` do not change verdicts.

    Parameters
    ----------
    adata
        A fitted AnnData, or several in a list or by name. Several data sets or groups get a panel for each test.
    {groupby_read groups}
    min_ratio
        The likelihood ratio that is strong. Sarkar & Stephens' rule is this alone.
    alpha
        The p-value that the calibrated rule needs as well.
    min_detection
        Count only genes detected in this fraction of the cells, or of the group's cells.
    {key ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_models(adata)
    >>> ax = scp.pl.model_support(adata, show=False)
    """
    if check_nonnegative("min_ratio", min_ratio) < 1:
        raise InputError(t"{Parameter('min_ratio')} must be a likelihood ratio of at least 1, not {min_ratio!r}.")
    fits = {name: SingleGeneFit(dataset, ResultKey(key, groupby)) for name, dataset in resolve_datasets(adata).items()}
    for fit in fits.values():
        check_unchanged_input(fit)
    fits = {name: fit.select_fitted_genes() for name, fit in fits.items()}
    alpha = check_nonnegative("alpha", alpha)
    min_detection = check_nonnegative("min_detection", min_detection)
    table = compute_support_table(fits, min_ratio, alpha, min_detection, groups)
    n_labels = table["label"].nunique()
    n_models = table["model"].nunique()
    check_group_limit(n_labels, MAX_ROWS)
    if n_labels == 1:
        axes = resolve_axes(ax, panel_size=(8.2, 3.3))
        draw_pooled_support(axes[0], table)
    else:
        axes = resolve_axes(ax, n_models, panel_size=(2.3 + 3.8 / n_models, 1.7 + 0.3 * n_labels))
        draw_support_by_label(axes, table)
    handles = make_support_legend(table, min_ratio, alpha)
    draw_figure_legend(axes, handles, is_new_figure=ax is None, ncols=3 if n_labels == 1 or n_models > 2 else 1)
    return show_or_return(axes, ax=ax, show=show, return_fig=return_fig)
