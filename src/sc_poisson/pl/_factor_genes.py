"""The top genes of each factor of a low-rank fit."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from scipy.special import rel_entr

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.genes import get_gene_names
from .._anndata.results.multi_gene import MultiGeneFit
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._core.types import Floats
from .._core.validation import check_positive_integer
from .._expression.multi_gene.model import GeneParameters
from ._arguments import check_page_limit
from ._figure import PlotResult, resolve_axes, show_or_return
from ._labels import escape_mathtext
from ._style import PALETTE

N_DEFAULT_FACTORS = 8
MAX_FACTORS = 50
MAX_GENES = 60


@accept_accessors
@expand_docstring
def factor_genes(
    adata: AnnData,
    factors: int | Sequence[int] | None = None,
    *,
    n_top: int = 10,
    key: str | None = None,
    gene_symbols: str | None = None,
    ncols: int = 4,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Plot the top genes of each factor of a low-rank fit.

    Under the log link these have the largest loadings of either sign. Under the identity link the largest
    loadings belong to the same abundant genes in every factor, so genes are ranked by f ln(f / m), where f is
    the gene's fraction of the factor and m its fraction of the average cell.

    Parameters
    ----------
    adata
        An AnnData after :func:`sc_poisson.tl.low_rank`.
    factors
        Columns of ``obsm["X_low_rank"]``, counted from 0. By default, the first eight.
    n_top
        The number of genes to label for each factor.
    {key gene_symbols}
    ncols
        The number of panels in a row.
    {ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.low_rank(adata, 5, rng=0)
    >>> axes = scp.pl.factor_genes(adata, [0, 1], show=False)
    """
    fit = MultiGeneFit(adata, "low_rank", key).fit
    n_top = check_positive_integer("n_top", n_top)
    is_fitted = fit.genes.fitted
    if not is_fitted.any():
        raise InputError(
            t"None of the {adata.n_vars:,} genes of {Parameter('adata')} was fitted. Plot the AnnData from before "
            t"its genes were subset."
        )
    gene_parameters = fit.genes.take(is_fitted)
    gene_names = get_gene_names(adata, gene_symbols)[is_fitted]
    scores = gene_parameters.loadings if fit.is_log else _compute_enrichment(gene_parameters)
    factor_indices = _resolve_factors(factors, scores.shape[1])
    n_bars = min(n_top, len(gene_names))
    check_page_limit(len(factor_indices), MAX_FACTORS, t"{Parameter('factors')}")
    check_page_limit(n_bars, MAX_GENES, t"genes per factor (set by {Parameter('n_top')})")
    ncols = check_positive_integer("ncols", ncols)
    axes = resolve_axes(ax, len(factor_indices), ncols=ncols, panel_size=(2.8, 1.0 + 0.2 * n_bars))
    for panel, factor in zip(axes, factor_indices, strict=True):
        factor_scores = scores[:, factor]
        top_genes = np.argsort(np.abs(factor_scores) if fit.is_log else factor_scores)[-n_top:]
        top_genes = top_genes[np.argsort(factor_scores[top_genes])]
        top_scores = factor_scores[top_genes]
        panel.barh(range(n_bars), top_scores, color=np.where(top_scores > 0, PALETTE[1], PALETTE[0]))
        panel.set_yticks(range(n_bars), [escape_mathtext(name) for name in gene_names[top_genes]], fontsize="small")
        panel.set(title=f"Factor {factor}", xlabel="Loading" if fit.is_log else "Enrichment, f ln(f / m)")
        panel.locator_params(axis="x", nbins=4)
    return show_or_return(axes, ax=ax, show=show, return_fig=return_fig)


def _compute_enrichment(gene_parameters: GeneParameters) -> Floats:
    """Return genes x factors of f ln(f / m), for the normalized loadings f and the normalized means m."""
    loadings = gene_parameters.loadings
    means = gene_parameters.mean
    return rel_entr(loadings / loadings.sum(axis=0), means[:, None] / means.sum())


def _resolve_factors(factors: int | Sequence[int] | None, n_comps: int) -> list[int]:
    indices = np.arange(min(n_comps, N_DEFAULT_FACTORS)) if factors is None else np.ravel(factors)
    if indices.dtype.kind not in "iu" or not indices.size or not np.isin(indices, np.arange(n_comps)).all():
        raise InputError(t"{Parameter('factors')} must be integers from 0 to {n_comps - 1}, not {factors!r}.")
    return indices.tolist()
