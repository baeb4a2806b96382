"""Fitted distributions and posteriors of selected genes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.columns import read_background
from .._anndata.inputs.genes import get_gene_names, resolve_gene_indices
from .._anndata.results.background import rescale_background
from .._anndata.results.base import StoredFit
from .._anndata.results.lookup import open_fit
from .._anndata.results.single_gene import SingleGeneFit
from .._anndata.storage.keys import ResultKey
from .._core.docstrings import expand_docstring
from .._core.hints import Hint
from .._core.log import logger
from .._core.memory import check_memory
from .._core.types import Background, Columns, Floats
from .._core.validation import check_fraction, check_nonnegative, resolve_target_sum
from .._counts.store import Block
from .._counts.tiles import Tile
from .._observation.distribution import ExpressionModel
from .._observation.quantities import MEAN, PROB_ABOVE, QUANTILE, SD, Query

BYTES_PER_ROW = 150


@accept_accessors
@expand_docstring
def expression_model(
    adata: AnnData,
    gene: str | int,
    model: str | None = None,
    group: Any = None,
    *,
    groupby: Columns = None,
    key: str | None = None,
    gene_symbols: str | None = None,
) -> ExpressionModel:
    """Return a gene's fitted distribution of relative expression.

    Parameters
    ----------
    {fitted}
    gene
        A name or an index.
    model
        A model that was fitted. By default, the gene's verdict.
    group
        A group's label, or a tuple of its labels in several columns.
    groupby
        The grouping of the fit to read. It is needed only if several groupings have this `group`.
    {key gene_symbols}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_models(adata)
    >>> g = scp.get.expression_model(adata, "CD79A", "point_gamma")
    >>> g.logpmf([0, 1, 2], 2000).shape
    (3,)
    """
    if group is not None and groupby is None:
        fit = SingleGeneFit.from_group(adata, key, group)
    else:
        fit = SingleGeneFit(adata, ResultKey(key, groupby))
    gene_index = resolve_gene_indices(adata, [gene], gene_symbols)[0]
    return fit.get_expression_model(model, gene_index, fit.get_group_index(group))


@accept_accessors
@expand_docstring
def posterior(
    adata: AnnData,
    genes: str | int | Sequence[str | int],
    *,
    model: str | None = None,
    level: float = 0.95,
    threshold: float = 1.0,
    background: Background = None,
    target_sum: float | None = None,
    groupby: Columns = None,
    key: str | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Summarise each cell's posterior of expression, for selected genes.

    Values are on the scale of ``layers["posterior_mean"]``. The fitted prior is taken as known, and the NPMLE's is
    discrete, so its intervals end on its atoms.

    Parameters
    ----------
    {fitted}
    genes
        Names or indices.
    model
        The prior, as in :func:`~sc_poisson.tl.posterior_mean`. The default is fitted anew in each call, until that
        function has stored it.
    level
        The probability of the equal-tailed credible interval.
    threshold
        The expression to exceed, on that scale.
    {background target_sum groupby_read key layer_read gene_symbols n_jobs}

    Returns
    -------
    A row for each gene and cell: ``cell``, ``gene``, ``count``, ``mean``, ``sd``, ``lower``, ``upper``, and
    ``prob_above``, the probability that expression exceeds `threshold`. Only that column allows for `background`.
    Cells that the fit excluded have NaN.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_models(adata)
    >>> scp.get.posterior(adata, ["CD79A", "NKG7"]).shape
    (1400, 8)
    """
    tail_probability = (1 - check_fraction("level", level)) / 2
    threshold = check_nonnegative("threshold", threshold)
    fit = open_fit(adata, model, ResultKey(key, groupby), layer, n_jobs)
    scale = resolve_target_sum(target_sum, fit.target_sum)
    gene_indices = resolve_gene_indices(adata, genes, gene_symbols)
    ambient_rates = read_background(adata, background)
    fit.check_genes(gene_indices)
    n_rows = adata.n_obs * len(gene_indices)
    check_memory(BYTES_PER_ROW * n_rows, t"A table of {n_rows:,} rows", Hint.REDUCE_GENE_COUNT)
    unique_genes, inverse = np.unique(gene_indices, return_inverse=True)
    tile = Tile(slice(0, adata.n_obs), unique_genes)
    counts = fit.load_counts()
    block = counts.read(tile)
    ambient_rates = rescale_background(adata, ambient_rates, counts, fit.size_factors, fit.pool)
    for message in fit.list_warnings(unique_genes):
        logger.warning(message)
    columns = {
        "cell": np.tile(adata.obs_names.to_numpy(), len(gene_indices)),
        "gene": np.repeat(get_gene_names(adata, gene_symbols).to_numpy()[gene_indices], adata.n_obs),
        "count": block.toarray().T[inverse].ravel(),
    }
    queries = {
        "mean": Query(MEAN, target_sum=scale),
        "sd": Query(SD, target_sum=scale),
        "lower": Query(QUANTILE, tail_probability, scale),
        "upper": Query(QUANTILE, 1 - tail_probability, scale),
    }
    for name, query in queries.items():
        columns[name] = _evaluate_query(fit, query, tile, block).T[inverse].ravel()
    # A query has one cutoff, so genes are evaluated together only if their backgrounds are equal.
    cutoffs = threshold / scale + ambient_rates[unique_genes]
    probabilities = np.empty(block.shape)
    for cutoff in np.unique(cutoffs):
        subset = np.flatnonzero(cutoffs == cutoff)
        subtile = Tile(tile.cells, unique_genes[subset])
        probabilities[:, subset] = _evaluate_query(fit, Query(PROB_ABOVE, cutoff), subtile, block[:, subset])
    columns["prob_above"] = np.clip(probabilities, 0, 1).T[inverse].ravel()
    return pd.DataFrame(columns)


def _evaluate_query(fit: StoredFit, query: Query, tile: Tile, block: Block) -> Floats:
    """Return the posterior quantity of `query` for each count in `block`, which holds the counts of `tile`."""
    values: Any = np.empty(block.shape)
    fit.make_tile_writer(query, tile)(block, fit.pool, values)
    return values
