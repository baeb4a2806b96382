"""Ambient RNA."""

from dataclasses import replace

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.typing import ArrayLike

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.columns import resolve_vector
from .._anndata.inputs.genes import get_expression_mask
from .._anndata.inputs.loader import CountOptions, Selection, load_fit_input
from .._anndata.results.background import write_background
from .._anndata.tool_context import run_tool
from .._core.arrays import format_names, to_string_array
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._core.hints import Hint
from .._core.log import logger
from .._core.types import Bools, Floats, Ints, SizeFactors
from .._core.validation import check_nonnegative
from .._expression.multi_gene.moments import estimate_gamma_moments
from .._inference.single_gene.contamination import estimate_contamination
from .._measurement.fit_input import FitInput

# A droplet with more than this fraction of the median cell's counts is not empty.
MAX_EMPTY_DEPTH_FRACTION = 0.25
# At least this fraction of the cells' molecules must be in genes that the droplets also have.
MIN_SHARED_FRACTION = 0.9


@accept_accessors
@expand_docstring
def background(
    adata: AnnData,
    droplets: AnnData | ArrayLike | str,
    *,
    contamination: float | None = None,
    layer: str | None = None,
    size_factors: SizeFactors = None,
    round_counts: bool = False,
    check_counts: bool = True,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Estimate each gene's ambient counts, for ``background=`` where a threshold is used.

    A count is then x ~ Poisson(s · (λ + b)), with b the gene's fraction of the molecules in empty droplets, times the
    fraction of a cell's molecules that are ambient. The counts are not changed.

    Parameters
    ----------
    {adata}
    droplets
        Empty droplets of the same sample. An AnnData may be the entire unfiltered matrix, as droplets with over a
        quarter of the median cell's counts are excluded. Or their summed counts: a Series by gene, a `var` column or
        an array. If genes were dropped from `adata`, pass all genes, so that each one's fraction is known.
    contamination
        The fraction of a cell's molecules that are ambient, such as 0.05. By default it is estimated from the cells
        in which markers are not expressed, which needs several cell types.
    {layer size_factors round_counts check_counts key_added n_jobs copy}

    Returns
    -------
    The copy, if `copy`. These slots are written:

    ``var["background"]``, ``obsm["background"]``
        b, in ambient counts per unit of size factor, and those size factors. A call with other size factors converts b.
    ``uns["background"]``
        ``contamination``, and the ``markers`` from which it was estimated.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.pp.background(adata, adata.X.sum(axis=0), contamination=0.05)  # as if ambient RNA were the average cell
    >>> scp.tl.fraction_expressing(adata, background="background")
    """
    if contamination is not None and check_nonnegative("contamination", contamination) >= 1:
        raise InputError(
            t"{Parameter('contamination')} must be a fraction below 1, such as 0.05 for 5%, not {contamination!r}."
        )
    options = CountOptions(layer, size_factors, round_counts, check_counts, n_jobs)
    with run_tool("estimating the background", adata, key_added=key_added, copy=copy) as tool:
        data = tool.read_input(options, Selection())
        profile = _compute_ambient_profile(adata, data, droplets, size_factors_are_totals=size_factors is None)
        markers: Ints = np.empty(0, np.int64)
        if contamination is None:
            contamination, markers = estimate_contamination(data, profile)
            logger.info("estimated %.1f%% of ambient RNA from %d markers", 100 * contamination, len(markers))
        results = {"contamination": float(contamination), "markers": to_string_array(adata.var_names[markers])}
        tool.write(write_background, data, contamination * profile, results, key_added)
    return tool.return_value


def _compute_ambient_profile(
    adata: AnnData, data: FitInput, droplets: AnnData | ArrayLike | str, *, size_factors_are_totals: bool
) -> Floats:
    """Return each gene's λ in a droplet that contains only ambient RNA."""
    is_gene = data.is_gene
    gene_totals = data.counts.gene_totals
    if isinstance(droplets, AnnData):
        depths = data.size_factors if size_factors_are_totals else data.counts.margins.cell_totals
        max_depth = MAX_EMPTY_DEPTH_FRACTION * np.median(depths[data.cell_mask])
        droplets = _compute_empty_droplet_means(droplets, max_depth, data.pool.n_threads)
    other_genes_total = 0.0  # over the droplets' genes that `adata` lacks
    if isinstance(droplets, pd.Series) and not droplets.index.equals(adata.var_names):
        _check_droplet_genes(droplets.index, adata.var_names, gene_totals, is_gene)
        other_genes_total = droplets.drop(adata.var_names, errors="ignore").sum()
        droplets = droplets.reindex(adata.var_names, fill_value=0)
    values = pd.to_numeric(resolve_vector(adata, "var", droplets, "droplets"), errors="coerce").to_numpy(np.float64)
    is_valid = np.isfinite(values) & (values >= 0)
    if not is_valid.all():
        raise InputError(
            t"{Parameter('droplets')} must contain a finite, non-negative count for each gene, not "
            t"{values[np.argmin(is_valid)]:g}."
        )
    ambient_counts = values * is_gene
    if not ambient_counts.any():
        raise InputError(t"{Parameter('droplets')} must contain counts, but is zero for all {is_gene.sum():,} genes.")
    if size_factors_are_totals and other_genes_total:
        return ambient_counts / (ambient_counts.sum() + other_genes_total)
    # These genes are assumed to have the same fraction of the ambient molecules as of the cells' molecules.
    return ambient_counts / ambient_counts.sum() * gene_totals[is_gene].sum() / data.size_factors.sum()


def _check_droplet_genes(droplet_genes: pd.Index, var_names: pd.Index, gene_totals: Floats, is_gene: Bools) -> None:
    """Raise InputError unless `droplet_genes` are unique, and account for most of the cells' `gene_totals`."""
    is_shared = var_names.isin(droplet_genes)
    if gene_totals[is_gene & is_shared].sum() < MIN_SHARED_FRACTION * gene_totals[is_gene].sum():
        raise InputError(
            t"{Parameter('droplets')} lacks genes such as {format_names(var_names[~is_shared])}. Use the same gene "
            t"names for the droplets and the cells."
        )
    if not droplet_genes.is_unique:
        duplicates = format_names(droplet_genes[droplet_genes.duplicated()].unique())
        raise InputError(
            t"{Parameter('droplets')} has ambiguous gene names: {duplicates}.", hint=Hint.MAKE_NAMES_UNIQUE
        )


def _compute_empty_droplet_means(droplets: AnnData, max_depth: float, n_jobs: int) -> pd.Series:
    """Return each gene's mean count in the `droplets` that have at most `max_depth` counts."""
    options = CountOptions(size_factors=np.ones(droplets.n_obs), check_counts=False, n_jobs=n_jobs)
    data = load_fit_input(droplets, options, Selection())
    depths = data.counts.margins.cell_totals
    is_empty = depths <= max_depth
    if not depths[is_empty].any():
        raise InputError(
            t"No row of {Parameter('droplets')} has from 1 to {max_depth:,.0f} counts, so none is empty. Pass the "
            t"unfiltered matrix."
        )
    means, _ = estimate_gamma_moments(replace(data, cell_mask=is_empty))
    return pd.Series(means * get_expression_mask(droplets), droplets.var_names)
