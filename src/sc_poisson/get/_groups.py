"""The results of comparisons between groups."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.genes import get_gene_names, resolve_gene_indices
from .._anndata.results.gene_sets import StoredGeneSets
from .._anndata.results.group_comparison import GroupComparison
from .._anndata.results.replicates import StoredSamples
from .._anndata.storage.keys import ResultKey
from .._core.docstrings import expand_docstring
from .._core.threads import Pool
from .._core.types import Columns


@accept_accessors
@expand_docstring
def group_comparison(
    adata: AnnData, groupby: Columns, *, key: str | None = None, gene_symbols: str | None = None
) -> pd.DataFrame:
    """Return the results of :func:`~sc_poisson.tl.compare_groups`, with a row for each gene, group and `within` label.

    Parameters
    ----------
    {fitted groupby_read key gene_symbols}

    Returns
    -------
    ``gene``, ``group``, and each `within` and `interaction` column under its own name. Changes are of the group over
    the reference. For a trend they are per unit, and the columns that end in ``_group`` and ``_reference`` describe the
    samples with the higher and the lower values. For an interaction, those columns pool both of its labels.

    ``response``, ``response_shape``
        The direction of the change, such as ``up`` or ``switched_on``, and how the cells share it, such as ``uniform``
        or ``more_cells``. :doc:`/conditions` has the rules.
    ``detected_group``, ``detected_reference``, ``marker_score``
        The fractions of cells with a count, and a score for ranking markers that combines them with the change.
    ``log2fc``, ``log2fc_lower``, ``log2fc_upper``, ``log2fc_se``, ``stat_mean``, ``pval_mean``, ``qval_mean``
        The change in mean expression, its 95% interval, and its test as a signed z-score. Q-values are found within
        each comparison, and favour the genes whose test has power, by ``expected_se_mean``.
    ``log2fc_shrunk``
        The change, shrunk towards 0 where it is uncertain. Rank genes by it.
    ``outlier_replicate``
        The replicate, if any, in which the gene is at least ten times as high as in every other.
    ``log2_spread``, ``log2_spread_se``, ``stat_variability``, ``pval_variability``, ``qval_variability``
        The change in the spread 1 + CV² of expression. It is negative where the expression is more uniform among cells.
    ``mean_group``, ``mean_reference``, ``cv_group``, ``cv_reference``
        The mean, as counts in a cell of median depth, and the coefficient of variation within replicates.
    ``n_replicates_group``, ``n_cells_group``, and likewise ``_reference``; ``n_pairs``
        The size of the comparison, and how many replicates were compared with themselves.
    ``reason``
        Why values are missing. With ``no_counts``, ``too_few_counts``, ``too_few_replicates`` or ``confounded``,
        nothing was tested. With ``too_few_counts_for_variability``, the mean was.
    ``confounder``
        What else can explain a change: ``sex``, ``absent_from_group`` or ``ambient``.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_groups(adata, "phase", reference="G1", replicate_key=None)
    >>> scp.get.group_comparison(adata, "phase")["group"].unique().tolist()
    ['G2M', 'S']
    """
    return GroupComparison(adata, ResultKey(key, groupby)).to_frame(gene_symbols)


@accept_accessors
@expand_docstring
def gene_set_comparison(adata: AnnData, groupby: Columns, *, key: str | None = None) -> pd.DataFrame:
    """Return the tests of the `gene_sets` of :func:`~sc_poisson.tl.compare_groups`, by comparison and set.

    A set changes if its genes move in one direction, relative to the other genes, by more than they do between
    replicates. A gene with a negative weight counts in the opposite direction.

    Parameters
    ----------
    {fitted groupby_read key}

    Returns
    -------
    ``gene_set``, ``group``, and each `within` and `interaction` column under its own name.

    ``n_listed``, ``n_genes``
        The number of genes in the set, and of those in the data with enough counts to test, whatever `mask_var` is.
    ``log2fc``
        The mean of their ``log2fc``, weighted by precision. It is per unit for a trend.
    ``stat``, ``pval``, ``qval``
        The test as a signed z-score, its p-value, and Benjamini and Hochberg's q-value within each comparison.
    ``reason``
        Why a set was not tested: ``too_few_genes`` (under three), ``too_few_replicates`` or ``confounded``.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> adata.obs["donor"] = [index % 4 for index in range(adata.n_obs)]  # for illustration
    >>> sets = {"B cell": ["CD79A", "CD79B", "MS4A1", "absent"]}
    >>> scp.tl.compare_groups(adata, "phase", reference="G1", replicate_key="donor", gene_sets=sets)
    >>> scp.get.gene_set_comparison(adata, "phase")["n_genes"].tolist()
    [3, 3]
    """
    return StoredGeneSets(GroupComparison(adata, ResultKey(key, groupby))).to_frame()


@accept_accessors
@expand_docstring
def replicates(
    adata: AnnData,
    groupby: Columns,
    genes: str | int | Sequence[str | int] | None = None,
    *,
    key: str | None = None,
    gene_symbols: str | None = None,
    layer: str | None = None,
    n_jobs: int | None = None,
) -> pd.DataFrame:
    """Return the samples of :func:`~sc_poisson.tl.compare_groups`, and optionally the means of genes in each.

    A sample is the cells of one replicate that share their group and all other labels of the design.

    Parameters
    ----------
    {fitted groupby_read}
    genes
        Names or indices. Their means are computed from the counts, which must be those that were compared.
    {key gene_symbols layer_read n_jobs}

    Returns
    -------
    A row for each sample, or for each of `genes` and each sample, with each column of the design under its own name.

    ``n_cells``, ``depth``
        The number of cells, and their mean size factor, which by default is their total count.
    ``normalization_factor``
        The factor by which `normalize` rescaled the depth. If the sample is the reference of several comparisons, this
        is their geometric mean.
    ``is_excluded``, ``reason``
        Whether no test used the sample, and why: ``missing_label``, ``not_a_replicate``, ``missing_covariate``,
        ``too_few_replicates`` or ``confounded``.
    ``gene``, ``mean``, ``mean_se``
        The mean as counts in a cell of median depth, like ``mean_group``, and its standard error between cells. They
        are missing if the AnnData no longer has all cells of the sample.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_groups(adata, "phase", reference="G1", replicate_key=None)
    >>> scp.get.replicates(adata, "phase", ["CD79A"])["phase"].tolist()
    ['G1', 'G2M', 'S']
    """
    samples = StoredSamples(GroupComparison(adata, ResultKey(key, groupby)))
    table = samples.to_frame()
    if genes is None:
        return table
    gene_indices = resolve_gene_indices(adata, genes, gene_symbols)
    means, standard_errors = samples.compute_means(gene_indices, layer, Pool.from_n_jobs(n_jobs))
    gene_names = np.repeat(get_gene_names(adata, gene_symbols).to_numpy()[gene_indices], len(table))
    table = table.iloc[np.tile(table.index, len(gene_indices))].reset_index(drop=True)
    table.insert(0, "gene", gene_names)
    return table.assign(mean=means.ravel(), mean_se=standard_errors.ravel())
