"""QQ plots of the residuals and the p-values of `tl.goodness_of_fit`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator, ScalarFormatter
from scipy import special

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.columns import read_column
from .._anndata.inputs.genes import get_gene_names, resolve_gene_indices
from .._anndata.results.counts import check_unchanged_input
from .._anndata.results.single_gene import SingleGeneFit
from .._anndata.storage.keys import ResultKey
from .._anndata.storage.records import StoredResult
from .._core.docstrings import expand_docstring
from .._core.types import Columns, Floats, Ints
from .._counts.tiles import Tile
from .._expression.single_gene.registry import FAMILIES
from .._inference.groups.moderation import MIN_PVALUE
from .._inference.single_gene.goodness import QuantileResiduals
from .._inference.thresholds import FALSE_DISCOVERY_RATE
from ._arguments import Genes, check_gene_limit
from ._figure import MAX_PANELS, PlotResult, resolve_axes, show_or_return
from ._gene_labels import check_label_count, label_top_genes
from ._labels import escape_mathtext
from ._style import GRAY, PALETTE, REFERENCE_LINE_STYLE, SCATTER_STYLE

MAX_QQ_POINTS = 2000
# Uniform residuals are accurate to 1e-5, so the normal quantiles of those closer to 0 or 1 are not meaningful.
RESIDUAL_CLIP = 1e-7
TEST_TITLES = {"gof": "fit", "depth": "independence of depth"}  # by the prefix of the test's columns


@accept_accessors
@expand_docstring
def goodness_of_fit(
    adata: AnnData,
    genes: Genes | None = None,
    *,
    n_top: int = 8,
    groupby: Columns = None,
    key: str | None = None,
    gene_symbols: str | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Draw the results of :func:`sc_poisson.tl.goodness_of_fit`.

    Parameters
    ----------
    {fitted}
    genes
        Genes whose residuals get a normal QQ plot each, with a pointwise 95% band. By default, two panels show the
        p-values of all genes instead.
    n_top
        The number of genes to label in those two panels.
    {groupby_read}
    key
        The key of the tests, which by default is that of their fit.
    {gene_symbols ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_models(adata)
    >>> scp.tl.goodness_of_fit(adata, model="gamma")
    >>> ax = scp.pl.goodness_of_fit(adata, "HLA-DRA", show=False)
    """
    result_key = ResultKey(key, groupby)
    gene_names = get_gene_names(adata, gene_symbols)
    result = StoredResult(adata, "goodness_of_fit", result_key)
    fit_key, model, layer = (str(result.params[name]) or None for name in ("key", "model", "layer"))
    fit = SingleGeneFit(adata, ResultKey(fit_key, groupby), model, layer)
    result.check_fingerprints()
    if result.record["origin"]["id"] != fit.id:
        raise result.make_mismatch_error("was computed from a different fit than the stored one")

    check_unchanged_input(fit)

    def read_result(name: str) -> Floats:
        return read_column(adata, "var", result_key.get_slot_name(name)).to_numpy()

    if genes is None:
        check_label_count(n_top)
        axes = resolve_axes(ax, len(TEST_TITLES), panel_size=(4.6, 3.5))
        for panel, (test, title) in zip(axes, TEST_TITLES.items(), strict=True):
            _draw_pvalues(panel, read_result(f"{test}_pval"), read_result(f"{test}_qval"), gene_names, n_top, title)
        return show_or_return(axes, ax=ax, show=show, return_fig=return_fig)
    gene_indices = resolve_gene_indices(adata, genes, gene_symbols)
    check_gene_limit(len(gene_indices), MAX_PANELS)
    residuals = _compute_residuals(fit, model, gene_indices, seed=int(result.params["seed"]))
    axes = resolve_axes(ax, len(gene_indices), panel_size=(3.4, 3.4))
    for panel, gene, gene_residuals in zip(axes, gene_indices, residuals, strict=True):
        _draw_residuals(panel, gene_residuals)
        family = model or (None if fit.is_grouped else fit.get_expression_model(None, gene, 0).name)
        family_label = f"{FAMILIES[family].label}, " if family else ""
        pvalue = read_result("gof_pval")[gene]
        panel.set_title(f"{escape_mathtext(gene_names[gene])}: {family_label}p = {pvalue:.2g}", fontsize="medium")
    return show_or_return(axes, ax=ax, show=show, return_fig=return_fig)


def _compute_residuals(fit: SingleGeneFit, model: str | None, gene_indices: Ints, seed: int) -> Floats:
    """Return genes x fitted cells of the randomized quantile residuals, on the uniform scale."""
    fit.check_genes(gene_indices)
    fit.get_fitted_cells()  # raises if the AnnData has none
    tile = Tile(slice(0, fit.adata.n_obs), np.unique(gene_indices))
    tile_model = fit.make_tile_model_factory(fit.get_priors(model, tile.genes), tile.genes)(tile)
    sampler = QuantileResiduals(tile_model, tile, seed)
    blocks = tile_model.map_genes(sampler.draw_residuals, fit.load_counts().read(tile), fit.pool)
    residuals = np.vstack([uniform for uniform, _ in blocks])
    return residuals[np.searchsorted(tile.genes, gene_indices)]


def _draw_residuals(ax: Axes, residuals: Floats) -> None:
    """Draw a normal QQ plot of uniform `residuals`, with a pointwise 95% band."""
    n = len(residuals)
    # Subsample evenly on the normal scale, which keeps every point in the tails.
    quantiles = special.ndtr(np.linspace(-1, 1, MAX_QQ_POINTS) * special.ndtri(1 - 0.25 / n))
    ranks = np.arange(n) if n <= MAX_QQ_POINTS else np.unique((quantiles * n).astype(int))
    expected = special.ndtri((ranks + 0.5) / n)
    lower, upper = (special.ndtri(special.betaincinv(ranks + 1, n - ranks, level)) for level in (0.025, 0.975))
    ax.fill_between(expected, lower, upper, color=GRAY, alpha=0.6, linewidth=0)
    observed = special.ndtri(np.clip(np.sort(residuals)[ranks], RESIDUAL_CLIP, 1 - RESIDUAL_CLIP))
    ax.scatter(expected, observed, color=PALETTE[0], **SCATTER_STYLE)
    ax.set(xlabel="normal quantile", ylabel="randomised quantile residual")


def _draw_pvalues(ax: Axes, pvalues: Floats, qvalues: Floats, gene_names: pd.Index, n_top: int, title: str) -> None:
    """Draw a uniform QQ plot of `pvalues` on the -log10 scale, and label the `n_top` most significant genes."""
    n_tested = np.isfinite(pvalues).sum()
    is_rejected = qvalues <= FALSE_DISCOVERY_RATE
    ranks = np.argsort(np.argsort(pvalues))
    observed = -np.log10(np.maximum(pvalues, MIN_PVALUE))
    expected = -np.log10((ranks + 0.5) / max(n_tested, 1))
    diagonal = np.linspace(0, np.log10(2 * max(n_tested, 1)))
    ax.set_yscale("asinh", linear_width=3, base=10, subs=(1, 2, 5))
    ax.set_yticks([0, 2, 5, 10, 20, 50, 100, 300], minor=False)
    ax.yaxis.set(major_formatter=ScalarFormatter(), minor_locator=NullLocator())
    ax.plot(diagonal, diagonal, **REFERENCE_LINE_STYLE)
    ax.scatter(expected, observed, c=np.where(is_rejected, PALETTE[1], PALETTE[0]), **SCATTER_STYLE)
    ax.set(xlabel="expected −log₁₀ p", ylabel="observed −log₁₀ p", ylim=(0, 1.2 * np.nanmax([*observed, 5])))
    summary = f"{is_rejected.sum():,} of {n_tested:,} genes rejected at FDR {FALSE_DISCOVERY_RATE:g}"
    ax.set_title(f"{title}\n{summary}", fontsize="medium")
    label_top_genes(ax, expected, observed, gene_names, np.where(is_rejected, observed, np.nan), n_top)
