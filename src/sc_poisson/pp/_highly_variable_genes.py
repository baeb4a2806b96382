"""Selecting genes by the variance of their expression."""

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.loader import CountOptions, Selection
from .._anndata.storage.keys import add_key_prefix
from .._anndata.storage.writer import make_record
from .._anndata.tool_context import run_tool
from .._core.arrays import expand_rows
from .._core.docstrings import expand_docstring
from .._core.types import Columns, Mask, SizeFactors
from .._core.validation import check_positive_integer
from .._expression.single_gene.fitting import map_summaries
from .._inference.single_gene.variable_genes import score_variability


@accept_accessors
@expand_docstring
def highly_variable_genes(
    adata: AnnData,
    *,
    n_top_genes: int = 2000,
    batch_key: Columns = None,
    covariates: Columns = None,
    layer: str | None = None,
    size_factors: SizeFactors = None,
    mask_var: Mask = None,
    mask_obs: Mask = None,
    round_counts: bool = False,
    check_counts: bool = True,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Mark the genes whose expression varies most, free of measurement noise.

    Genes are ranked by the likelihood ratio of Gamma over constant expression. Each gene's three highest counts are
    first capped at its fourth, so that a few outlying cells cannot make it variable.

    Parameters
    ----------
    {adata}
    n_top_genes
        The maximum number of genes to mark.
    {batch_key covariates layer size_factors mask_var mask_obs round_counts check_counts key_added n_jobs copy}

    Returns
    -------
    The copy, if `copy`. These slots are written:

    ``var["highly_variable"]``, ``var["highly_variable_rank"]``
        The selection, which :func:`scanpy.pp.pca` reads, and the rank of each selected gene, from 0.
    ``var["means"]``, ``var["dispersions"]``, ``var["dispersions_norm"]``
        The mean of expression in a cell of median depth, its squared coefficient of variation without the outliers,
        and the score: the root of twice the log ratio, less its median over genes.
        :func:`scanpy.pl.highly_variable_genes` draws them.
    ``obs["poisson_size_factor"]``, ``uns["hvg"]``
        The size factors and the settings.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.pp.highly_variable_genes(adata, n_top_genes=100)
    >>> bool(adata.var.loc["GNLY", "highly_variable"])
    True
    """
    n_top_genes = check_positive_integer("n_top_genes", n_top_genes)
    options = CountOptions(layer, size_factors, round_counts, check_counts, n_jobs)
    with run_tool("selecting highly variable genes", adata, key_added=key_added, copy=copy) as tool:
        data = tool.read_input(options, Selection(mask_var, mask_obs, batch_key, covariates))
        statistics = np.vstack(map_summaries(data, score_variability, "scoring"))
        mean, phi, log_ratio = expand_rows(statistics, data.gene_indices, adata.n_vars).T
        root_deviance = np.where(mean > 0, np.sqrt(2 * np.maximum(log_ratio, 0)), np.nan)
        score = root_deviance - pd.Series(root_deviance).median()
        rank = pd.Series(score).rank(method="first", ascending=False).to_numpy() - 1
        columns = {
            "highly_variable": rank < n_top_genes,
            "highly_variable_rank": np.where(rank < n_top_genes, rank, np.nan),
            "means": mean * data.median_size_factor,
            "dispersions": phi,
            "dispersions_norm": score,
        }
        var = {add_key_prefix(name, key_added): values for name, values in columns.items()}
        record = make_record({"n_top_genes": n_top_genes, **data.provenance}, flavor="sc_poisson")
        tool.write_record(add_key_prefix("hvg", key_added), record, var=var)
        tool.write_size_factors(data)
    return tool.return_value
