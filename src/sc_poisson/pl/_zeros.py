"""Observed against expected fractions of zeros."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from scipy import sparse

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.genes import get_gene_names
from .._anndata.results.single_gene import SingleGeneFit
from .._anndata.storage.keys import ResultKey
from .._core.arrays import as_list
from .._core.docstrings import expand_docstring
from .._core.threads import partition_by_cost
from .._core.types import Columns, Floats, Ints
from .._counts.tiles import Counts
from .._expression.single_gene.registry import FAMILIES
from .._observation.quantities import LOG_PMF
from .._observation.single_gene.tiles import TASK_ENTRIES, GeneColumns
from ._figure import PlotResult, resolve_axes, show_or_return
from ._gene_labels import check_label_count, label_top_genes
from ._style import REFERENCE_LINE_STYLE, SCATTER_STYLE, get_model_style

STRATUM_WIDTH = 0.1  # in ln s


@accept_accessors
@expand_docstring
def zeros(
    adata: AnnData,
    *,
    models: Columns = None,
    n_top: int = 5,
    groupby: Columns = None,
    key: str | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Draw each gene's observed fraction of zeros against the fraction that a model expects.

    Parameters
    ----------
    {fitted}
    models
        A panel for each; by default, the point mass and Gamma.
    n_top
        The number of genes to label: those furthest from the diagonal.
    groupby
        The grouping of the fit to read. Fractions are over all its groups together.
    {key layer_read gene_symbols ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_models(adata)
    >>> axes = scp.pl.zeros(adata, show=False)
    """
    fit = SingleGeneFit(adata, ResultKey(key, groupby), layer=layer)
    fit.check_labels()
    model_names = as_list(models) or fit.models[:2]
    genes = fit.fitted_genes
    check_label_count(n_top)
    counts = fit.load_counts()
    n_cells = len(fit.get_fitted_cells().group)
    expected_by_model = _compute_expected_zeros(fit, counts, model_names)[:, genes] / n_cells
    observed = _count_observed_zeros(fit, counts)[genes] / n_cells
    gene_names = get_gene_names(adata, gene_symbols)[genes]
    axes = resolve_axes(ax, len(model_names), ncols=3, panel_size=(4.2, 3.5))
    for panel, model, expected in zip(axes, model_names, expected_by_model, strict=True):
        panel.axline((0, 0), slope=1, **REFERENCE_LINE_STYLE)
        panel.scatter(expected, observed, color=get_model_style(model)["color"], **SCATTER_STYLE)
        panel.set(xlabel="expected share of zeros", ylabel="observed share of zeros", title=FAMILIES[model].label)
        label_top_genes(panel, expected, observed, gene_names, np.abs(observed - expected), n_top)
    return show_or_return(axes, ax=ax, show=show, return_fig=return_fig)


def _count_observed_zeros(fit: SingleGeneFit, counts: Counts) -> Floats:
    """Return the number of zeros in the fitted cells, with an element for each gene of the AnnData."""
    is_fitted = fit.cells.is_fitted
    n_zeros = np.full(fit.adata.n_vars, is_fitted.sum(), np.float64)
    if is_fitted.all():
        return n_zeros - counts.gene_nonzeros
    for tile in counts.make_tiles(fit.fitted_genes):
        n_zeros[tile.genes] -= is_fitted[tile.cells].astype(np.float64) @ counts.read(tile).astype(bool)
    return n_zeros


def _compute_expected_zeros(fit: SingleGeneFit, counts: Counts, models: Sequence[str]) -> Floats:
    """Return models x genes of the expected number of zeros in the fitted cells."""
    genes = fit.fitted_genes
    n_zeros = np.zeros((len(models), fit.adata.n_vars))
    # Offsets and bias terms make the size factors gene-specific, so those genes cannot share strata of cells.
    has_specific_size_factors = fit.offsets.has_offset[genes] | fit.has_bias
    stratified_genes = genes[~has_specific_size_factors]
    per_cell_genes = genes[has_specific_size_factors]
    if len(stratified_genes):
        n_zeros[:, stratified_genes] = [_sum_zero_pmf_over_strata(fit, model, stratified_genes) for model in models]
    if len(per_cell_genes):
        factories = [
            fit.make_tile_model_factory(fit.get_priors(model, per_cell_genes), per_cell_genes) for model in models
        ]
        for tile in counts.make_tiles(per_cell_genes):
            block = counts.read(tile)
            for model_zeros, make_tile_model in zip(n_zeros, factories, strict=True):
                sums = make_tile_model(tile).map_genes(_sum_zero_pmf_over_cells, block, fit.pool)
                model_zeros[tile.genes] += np.concatenate(sums)
    return n_zeros


def _sum_zero_pmf_over_strata(fit: SingleGeneFit, model: str, genes: Ints) -> Floats:
    """Approximate the sum of P(x = 0) over cells, by strata of group and ln s.

    Two quadrature nodes represent each stratum, and match the mean and variance of its ln s.
    """
    cells = fit.get_fitted_cells()
    log_size_factors = pd.Series(np.log(cells.size_factors))
    strata = log_size_factors.groupby([cells.group, log_size_factors // STRATUM_WIDTH])
    nodes = strata.mean().to_numpy()[:, None] + np.outer(strata.std(ddof=0), [-1, 1])
    stratum_sizes = strata.size()
    weights = np.repeat(stratum_sizes.to_numpy() / 2, 2)
    group_indptr = 2 * np.searchsorted(stratum_sizes.index.get_level_values(0), np.arange(len(fit.groups) + 1))
    zero_counts = sparse.csc_array((nodes.size, len(genes)), dtype=np.int32)
    priors = fit.get_priors(model, genes)
    columns = GeneColumns(zero_counts, slice(None), group_indptr, nodes.reshape(1, -1), priors, fit.theta)

    def sum_over_nodes(gene_slice: slice) -> Floats:
        return np.exp(replace(columns, genes=gene_slice).evaluate_quantity(LOG_PMF)) @ weights

    gene_slices = partition_by_cost(np.full(len(genes), nodes.size), TASK_ENTRIES)
    return np.concatenate(fit.pool.map(sum_over_nodes, gene_slices))


def _sum_zero_pmf_over_cells(columns: GeneColumns) -> Floats:
    zero_columns = replace(columns, counts=sparse.csc_array(columns.counts.shape, dtype=np.int32))
    return np.exp(zero_columns.evaluate_quantity(LOG_PMF)).sum(axis=1)
