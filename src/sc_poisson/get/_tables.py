"""Tidy tables."""

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.genes import get_gene_names
from .._anndata.results.single_gene import SingleGeneFit, decode_column
from .._anndata.storage.keys import ResultKey
from .._anndata.storage.tables import StoredTable
from .._core.arrays import to_string_list
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._core.hints import Hint
from .._core.types import Columns
from .._expression.single_gene.registry import FAMILIES
from .._inference.single_gene.comparison import DECISIVE_COLUMNS

SCALED_COLUMNS = ("on_mean", "off_mean", "expression_mean")


@accept_accessors
@expand_docstring
def model_comparison(
    adata: AnnData, groupby: Columns = None, *, key: str | None = None, gene_symbols: str | None = None
) -> pd.DataFrame:
    """Return the results of :func:`~sc_poisson.tl.compare_models`, with a row for each fitted gene and group.

    Parameters
    ----------
    {fitted groupby_read key gene_symbols}

    Returns
    -------
    ``gene``; ``group``, with `groupby`, and each of its columns if there are several;
    the `var` columns of the fit; ``log_ratio_<model>``, the natural log of the
    likelihood ratio that ``pval_<model>`` tests; ``n_cells`` and ``detection_rate``. Columns that end in ``_scaled``
    have the means on the scale of plots and thresholds: counts in a cell of median depth.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_models(adata, groupby="bulk_labels")
    >>> len(scp.get.model_comparison(adata, groupby="bulk_labels"))
    7650
    """
    fit = SingleGeneFit(adata, ResultKey(key, groupby))
    table = fit.to_frame(gene_symbols)
    table = table.assign(**{name: decode_column(name, table[name].to_numpy()) for name in fit.columns})
    for model in fit.models:
        if FAMILIES[model].null_model:
            ratios = fit.compute_log_ratio(model, fit.fitted_genes).ravel()
            table.insert(table.columns.get_loc("pval_gamma"), f"log_ratio_{model}", ratios)
    for name in (name for name in SCALED_COLUMNS if name in table):
        table.insert(table.columns.get_loc(name) + 1, f"{name}_scaled", table[name] * fit.target_sum)
    return table


@accept_accessors
@expand_docstring
def decisive_cells(
    adata: AnnData, groupby: Columns = None, *, key: str | None = None, gene_symbols: str | None = None
) -> pd.DataFrame:
    """Return the cells on which verdicts depend: removing a gene's one to three cells overturns its verdict.

    Parameters
    ----------
    {fitted groupby_read key gene_symbols}

    Returns
    -------
    A row for each gene and decisive cell that the AnnData has: ``gene``; ``group``, with `groupby`; ``cell``;
    ``count``; and ``expected_count``, under the fit without the decisive cells.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_models(adata)
    >>> list(scp.get.decisive_cells(adata).columns)
    ['gene', 'cell', 'count', 'expected_count']
    """
    fit = SingleGeneFit(adata, ResultKey(key, groupby))
    if not fit.has_patterns or (cell_fingerprints := fit.read_fingerprints("obs")) is None:
        raise InputError(
            t"adata.uns[{fit.name!r}] has no decisive cells, which {fit.tool_call} finds only with the default "
            t"{Parameter('models')}.",
            hint=Hint.RERUN_TOOL,
        )
    table = pd.DataFrame(fit.record["decisive_cells"], columns=DECISIVE_COLUMNS)
    table = table.astype(dict.fromkeys(DECISIVE_COLUMNS[:-1], np.int64))
    # The inner joins replace original indices with names, and drop the genes and cells that the AnnData now lacks.
    for column, original_indices, names in (
        ("gene", fit.original_gene_indices, get_gene_names(adata, gene_symbols)),
        ("cell", cell_fingerprints.original_indices, adata.obs_names),
    ):
        table = table.merge(pd.DataFrame({column: original_indices, "name": np.asarray(names)}))
        table[column] = table.pop("name")
    table["group"] = pd.Categorical.from_codes(table["group"], fit.groups)
    return table if fit.is_grouped else table.drop(columns="group")


@accept_accessors
@expand_docstring
def fraction_expressing(
    adata: AnnData, groupby: Columns = None, *, key: str | None = None, gene_symbols: str | None = None
) -> pd.DataFrame:
    """Return the intervals of :func:`sc_poisson.tl.fraction_expressing`, with a row for each gene and group.

    Parameters
    ----------
    {fitted groupby_read key gene_symbols}

    Returns
    -------
    ``gene``; ``group``, with `groupby`, and each of its columns if there are several;
    ``lower`` and ``upper``; the ``threshold``; and ``detection_rate``, the fraction of cells with a count.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.fraction_expressing(adata)
    >>> scp.get.fraction_expressing(adata).shape
    (765, 5)
    """
    return StoredTable(adata, "fraction_expressing", ResultKey(key, groupby)).to_frame(gene_symbols)


@accept_accessors
@expand_docstring
def coefficients(
    adata: AnnData, groupby: Columns = None, *, key: str | None = None, gene_symbols: str | None = None
) -> pd.DataFrame:
    """Return the bias coefficients β of the negative binomial and the zero-inflated regressions.

    A batch's coefficient is the natural log of its bias over the first batch's. Where a gene is absent from a batch,
    the value is large but finite, and its standard error is about 1e5.

    Parameters
    ----------
    {fitted groupby_read key gene_symbols}

    Returns
    -------
    A row for each gene and term: ``gene``, ``term``, ``gamma_coef`` and ``gamma_se``, and if that model was fitted
    ``point_gamma_coef`` and ``point_gamma_se``.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_models(adata, batch_key="phase", covariates=["percent_mito"])
    >>> scp.get.coefficients(adata)["term"].unique().tolist()
    ['phase[G2M]', 'phase[S]', 'percent_mito']
    """
    fit = SingleGeneFit(adata, ResultKey(key, groupby))
    if not fit.has_bias:
        raise InputError(
            t"adata.uns[{fit.name!r}] has no bias terms. Pass {Parameter('batch_key')} or {Parameter('covariates')} "
            t"to scp.tl.compare_models."
        )
    batch_key = "+".join(to_string_list(fit.params["batch_key"]))
    batch_terms = [f"{batch_key}[{label}]" for label in to_string_list(fit.record["batches"])[1:]]
    terms = batch_terms + to_string_list(fit.params["covariates"])
    columns = ["gamma_coef", "gamma_se"]
    if "point_gamma" in fit.models:
        columns += ["point_gamma_coef", "point_gamma_se"]
    genes = fit.fitted_genes
    values = fit.read_gene_array("bias_coefficients")[genes]
    table = pd.DataFrame(values.reshape(-1, len(columns)), columns=columns)
    table.insert(0, "term", np.tile(terms, len(genes)))
    table.insert(0, "gene", np.repeat(get_gene_names(adata, gene_symbols).to_numpy()[genes], len(terms)))
    return table
