"""The held-out log likelihoods of multi-gene models."""

from anndata import AnnData
from matplotlib.axes import Axes

from .._anndata.results.multi_gene import read_low_rank_scores
from .._core.docstrings import expand_docstring
from ._figure import PlotResult, draw_legend, resolve_axes, show_or_return
from ._style import FOREGROUND_COLOR, get_category_colors


@expand_docstring
def compare_low_rank(
    adata: AnnData,
    *,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Plot the held-out log likelihood of each model against its rank. Higher is better.

    A dot is one split, a line joins the means over splits, and a ring marks the best mean.

    Parameters
    ----------
    adata
        An AnnData after :func:`sc_poisson.tl.compare_low_rank`.
    {key ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_low_rank(adata, [1, 4], models=["nmf", "glmpca"], n_splits=1, rng=0)
    >>> ax = scp.pl.compare_low_rank(adata, show=False)
    """
    scores = read_low_rank_scores(adata, key)
    means = scores.groupby(["model", "n_comps"], sort=False)["loglik"].mean()
    models = scores["model"].unique()
    ranks = sorted(scores["n_comps"].unique())
    (panel,) = resolve_axes(ax, panel_size=(5.0, 3.6))
    handles = []
    for model, color in zip(models, get_category_colors(len(models)), strict=True):
        model_scores = scores[scores["model"] == model]
        panel.scatter(model_scores["n_comps"], model_scores["loglik"], s=12, color=color, alpha=0.5, linewidths=0)
        handles += panel.plot(means[model].index, means[model].to_numpy(), color=color, marker="_")
    _, best_rank = means.idxmax()
    handles += panel.plot(best_rank, means.max(), "o", color=FOREGROUND_COLOR, markersize=11, fillstyle="none")
    panel.set(xscale="log", xlabel="Rank", ylabel="Held-out log likelihood per entry")
    panel.set_xticks(ranks, [str(rank) for rank in ranks])
    panel.set_xticks([], minor=True)
    draw_legend(panel, handles, [*models, "best"], loc="upper left", bbox_to_anchor=(1, 1))
    return show_or_return([panel], ax=ax, show=show, return_fig=return_fig)
