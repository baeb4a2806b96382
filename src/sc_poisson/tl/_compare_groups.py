"""Tests between groups of cells."""

from typing import Any

from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.gene_sets import GeneSetsLike, read_gene_sets
from .._anndata.inputs.loader import CountOptions
from .._anndata.inputs.samples import DesignColumns
from .._anndata.results.confounders import describe_confounders, find_confounded_genes
from .._anndata.results.gene_sets import pack_gene_sets
from .._anndata.results.replicates import pack_samples
from .._anndata.storage.keys import ResultKey
from .._anndata.storage.tables import pack_table
from .._anndata.storage.writer import make_record
from .._anndata.tool_context import run_tool
from .._core.arrays import to_string_array
from .._core.docstrings import expand_docstring
from .._core.log import logger
from .._core.types import Columns, Mask, SizeFactors
from ._group_tests import collect_params, describe_omissions, read_experiment_input, run_contrasts, sum_counts


@accept_accessors
@expand_docstring
def compare_groups(
    adata: AnnData,
    groupby: Columns,
    *,
    reference: Any = None,
    replicate_key: Columns,
    within: Columns = None,
    covariates: Columns = None,
    interaction: Columns = None,
    interaction_reference: Any = None,
    gene_sets: GeneSetsLike | None = None,
    normalize: bool = True,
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
    """Test each gene for a change in the mean and in the variability of its expression, between groups of cells.

    Both tests count replicates, such as donors, and not cells. A replicate that has cells in both groups is compared
    with itself. Variability is the spread 1 + CV² of expression, free of measurement noise. No earlier fit is needed.

    Parameters
    ----------
    {adata}
    groupby
        The `obs` column of the groups, such as conditions, or a numeric column, such as dose or age.
    reference
        The group with which each of the others is compared, or ``"rest"`` to compare each with all other cells
        if no group has that label. Without it, a trend in the numeric `groupby` is tested, and effects are per unit.
    replicate_key
        The `obs` column of the replicates. Each group needs two. ``None`` makes cells the replicates, which is
        valid for markers within one sample, and gives false discoveries between conditions. Labels such as
        ``doublet`` and ``unassigned`` are not replicates, and their cells are excluded.
    within
        `obs` columns, such as cell types. The groups are compared within each label, as if in separate calls.
    covariates
        `obs` columns to adjust for, such as age, sex or batch. A categorical one, or one of a few integer codes, splits
        a replicate's cells into samples. A numeric one is averaged over each sample. Cells that lack one are excluded.
    interaction
        An `obs` column, such as genotype. The effect is then the change in each of its labels, minus the change in
        `interaction_reference`.
    interaction_reference
        The label of `interaction` with which the others are compared.
    gene_sets
        Sets to test too, such as pathways: a mapping of names to genes, the path of a GMT file, or a table with
        decoupler's columns ``source``, ``target`` and optionally ``weight``. Genes are matched to `var_names`, or to
        the `var` column that has most of them. Requires replicates. See :func:`sc_poisson.get.gene_set_comparison`.
    normalize
        Rescale each replicate so that the typical gene does not change. Turn it off if `size_factors` are already
        on a scale that is comparable between replicates, as those from spike-ins are.
    {layer size_factors}
    mask_var
        The genes to report, over which q-values are computed. All genes still inform the tests.
    {mask_obs round_counts check_counts key_added n_jobs copy}

    Returns
    -------
    The copy, if `copy`. These slots are written:

    ``varm["compare_groups_by_<groupby>"]``, ``uns["compare_groups_by_<groupby>"]``
        The table that :func:`sc_poisson.get.group_comparison` reads, the settings and the ``warning_messages``.
    ``obsm["compare_groups_by_<groupby>"]``
        Each cell's sample, for :func:`sc_poisson.get.replicates`.
    ``obs["poisson_size_factor"]``
        The size factors.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_groups(adata, "bulk_labels", reference="rest", replicate_key=None)
    >>> table = scp.get.group_comparison(adata, "bulk_labels")
    >>> table[table["group"] == "CD19+ B"].nlargest(1, "stat_mean")["gene"].tolist()
    ['CD79B']
    """
    design = DesignColumns(groupby, reference, replicate_key, within, covariates, interaction, interaction_reference)
    with run_tool("comparing groups", adata, key_added=key_added, copy=copy) as tool:
        matched_sets = None if gene_sets is None else read_gene_sets(adata, gene_sets, replicate_key)
        count_options = CountOptions(layer, size_factors, round_counts, check_counts, n_jobs)
        experiment, data = read_experiment_input(tool, design, count_options, mask_var, mask_obs)
        sums, summed_genes = sum_counts(experiment, data, count_options)
        columns, set_tables, normalization_factors = run_contrasts(
            experiment, data, sums, summed_genes, matched_sets, normalize=normalize
        )
        columns["confounder"], gene_messages = find_confounded_genes(adata, experiment, data, columns, key_added)
        warning_messages = [*describe_omissions(experiment), *describe_confounders(adata, experiment), *gene_messages]
        if matched_sets is not None and matched_sets.is_match_doubtful:
            warning_messages.append(matched_sets.match_summary)
        elif matched_sets is not None:
            logger.info("%s", matched_sets.match_summary)
        for message in warning_messages:
            logger.warning("%s", message)
        table, table_metadata = pack_table(columns, experiment.labels, data.gene_indices, adata.n_vars)
        cell_samples, sample_table = pack_samples(experiment, data, normalization_factors)
        record = make_record(
            {**collect_params(experiment), "normalize": bool(normalize), **data.provenance},
            **table_metadata,
            samples=sample_table,
            replicates=to_string_array(experiment.samples.replicates.labels),
            warning_messages=to_string_array(warning_messages),
        )
        if matched_sets is not None:
            record["gene_sets"] = pack_gene_sets(matched_sets, set_tables)
        slot_name = ResultKey(key_added, groupby).get_slot_name("compare_groups")
        tool.write_record(slot_name, record, data.counts, varm={slot_name: table}, obsm={slot_name: cell_samples})
        tool.write_size_factors(data)
    return tool.return_value
