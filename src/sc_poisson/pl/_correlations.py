"""A clustered heat map of the correlations between genes."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from anndata import AnnData
from matplotlib import colormaps
from matplotlib.axes import Axes

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.genes import get_gene_names
from .._anndata.results.correlations import ESTIMATES, StoredCorrelations
from .._core.docstrings import expand_docstring
from .._core.errors import Parameter
from .._core.types import Columns, Floats, Ints
from .._core.validation import check_choice, check_positive_integer
from ._arguments import Genes, check_gene_limit, check_page_limit
from ._figure import PlotResult, resolve_axes, show_or_return
from ._labels import CHARACTER_WIDTH, escape_mathtext
from ._style import GRAY

MAX_GENES = 200
MODULE_SIZE = 8
INCHES_PER_GENE = 0.15
MIN_HEAT_MAP_INCHES = 2.5


@accept_accessors
@expand_docstring
def correlations(
    adata: AnnData,
    genes: Genes | None = None,
    *,
    group: Any = None,
    value: Literal["shrunk", "unshrunk"] = "shrunk",
    n_top: int = 40,
    groupby: Columns = None,
    key: str | None = None,
    gene_symbols: str | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Plot the correlations of true expression as a heat map, with genes ordered by hierarchical clustering.

    Gray marks a pair without an estimate.

    Parameters
    ----------
    adata
        An AnnData after :func:`sc_poisson.tl.correlate_genes`.
    genes
        Names or indices. A single gene is drawn with those that correlate most with it. By default, a few genes of
        each of the most strongly correlated modules.
    group
        The label of the group, if the genes were correlated within groups.
    value
        The estimate to draw: see :func:`sc_poisson.get.correlations`.
    n_top
        The number of genes to draw, unless `genes` has several.
    groupby
        The grouping to read, if several stored results have `group`.
    {key gene_symbols ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.correlate_genes(adata)
    >>> ax = scp.pl.correlations(adata, "NKG7", n_top=15, show=False)
    """
    check_choice("value", value, ESTIMATES)
    n_top = check_positive_integer("n_top", n_top)
    result = StoredCorrelations(adata, key, groupby, group)
    indices = np.unique(result.resolve_genes(genes, gene_symbols))
    if genes is None or len(indices) == 1:
        candidates = result.fitted_genes
        check_page_limit(min(n_top, len(candidates)), MAX_GENES, t"genes (set by {Parameter('n_top')})")
        strengths = np.abs(np.nan_to_num(result.read_matrix(candidates, "shrunk")))
        np.fill_diagonal(strengths, np.inf)  # each gene ranks first among its own partners
        if genes is None:
            indices = candidates[_select_modules(strengths, n_top)]
        else:
            indices = candidates[np.argsort(-strengths[np.searchsorted(candidates, indices[0])], kind="stable")[:n_top]]
    check_gene_limit(len(indices), MAX_GENES)
    indices = indices[_compute_cluster_order(result.read_matrix(indices, "shrunk"))]

    names = get_gene_names(adata, gene_symbols)[indices]
    side = max(INCHES_PER_GENE * len(names), MIN_HEAT_MAP_INCHES) + CHARACTER_WIDTH * max(map(len, names))
    (panel,) = resolve_axes(ax, panel_size=(side + 1.0, side + 0.3))
    _draw_heat_map(panel, result.read_matrix(indices, value), [escape_mathtext(name) for name in names], value)
    panel.set_title(escape_mathtext(result.groups[result.group_index]))
    return show_or_return([panel], ax=ax, show=show, return_fig=return_fig)


def _select_modules(strengths: Floats, n_genes: int) -> Ints:
    """Select `n_genes` as modules of a hub and its partners, so that one large module does not fill the plot."""
    partner_strengths = np.sort(strengths, axis=1)[:, -MODULE_SIZE:-1]
    priorities = partner_strengths.sum(axis=1)
    is_available = np.ones(len(strengths), bool)
    selected: list[int] = []
    while len(selected) < n_genes and is_available.any():
        available = np.flatnonzero(is_available)
        hub = available[np.argmax(priorities[available])]
        module = available[np.argsort(-strengths[hub, available], kind="stable")[:MODULE_SIZE]]
        selected.extend(module)
        is_available[module] = False
        # A gene's priority falls with the fraction of its strongest correlation that this hub matches.
        strongest = np.max(partner_strengths, axis=1, initial=np.finfo(np.float64).eps)
        priorities *= 1 - np.minimum(strengths[hub] / strongest, 1) ** 2
    return np.array(selected[:n_genes])


def _compute_cluster_order(matrix: Floats) -> Ints:
    """Return the leaf order of average linkage on the distances 1 − r."""
    from scipy.cluster.hierarchy import leaves_list, linkage
    from scipy.spatial.distance import squareform

    if len(matrix) < 3:
        return np.arange(len(matrix))
    return leaves_list(linkage(squareform(1 - np.nan_to_num(matrix)), "average", optimal_ordering=True))


def _draw_heat_map(ax: Axes, matrix: Floats, labels: list[str], value: str) -> None:
    colormap = colormaps["RdBu_r"].with_extremes(bad=GRAY)
    image = ax.imshow(matrix, cmap=colormap, vmin=-1, vmax=1, interpolation="nearest", aspect="auto")
    ax.set_xticks(range(len(labels)), labels, rotation=90, fontsize=8)
    ax.set_yticks(range(len(labels)), labels, fontsize=8)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.grid(visible=False)
    colorbar_ax = ax.inset_axes((1.03, 0.2, 0.03, 0.6))
    ax.figure.colorbar(image, cax=colorbar_ax, ticks=[-1, -0.5, 0, 0.5, 1], label=f"Correlation ({value})")
