"""Correlations of true expression between genes."""

import numpy as np
from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.design import read_factor
from .._anndata.inputs.loader import CountOptions, Selection
from .._anndata.inputs.masks import resolve_mask
from .._anndata.storage.keys import ResultKey
from .._anndata.storage.tables import pack_table
from .._anndata.storage.writer import make_record
from .._anndata.tool_context import run_tool
from .._core.arrays import as_list, format_names, to_string_array
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._core.log import logger
from .._core.types import Columns, Mask, SizeFactors
from .._core.validation import check_positive_integer
from .._inference.correlations.estimation import MIN_RESIDUAL_DF, estimate_correlations, split_cells


@accept_accessors
@expand_docstring
def correlate_genes(
    adata: AnnData,
    *,
    groupby: Columns = None,
    batch_key: Columns = None,
    mask_var: Mask = None,
    n_top_genes: int = 2000,
    layer: str | None = None,
    size_factors: SizeFactors = None,
    mask_obs: Mask = None,
    round_counts: bool = False,
    check_counts: bool = True,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Estimate the correlation of true expression between genes, across cells.

    Measurement noise does not attenuate the estimates, as it does correlations of normalised counts. Up to three
    outlier cells of each gene are winsorized. No earlier fit is needed. See :doc:`/correlations`.

    Parameters
    ----------
    {adata}
    groupby
        One or several `obs` columns, such as cell types. Each group gets its own correlations, of the same genes, and
        slot names end in ``_by_<columns>``. Without it, the markers of a cell type correlate with each other.
    batch_key
        `obs` columns, such as donors. Differences in a gene's mean between these labels are removed, in each group.
    {mask_var}
    n_top_genes
        If more genes are selected, only this many are correlated: those whose variation within groups and batches
        is best measured. Time and memory grow with its square.
    {layer}
    size_factors
        An `obs` column or an array. By default, each cell's total over all genes, whatever `mask_var` is. In totals,
        abundant and variable genes are given less weight. Other size factors are used as they are.
    {mask_obs round_counts check_counts key_added n_jobs copy}

    Returns
    -------
    The copy, if `copy`. These slots are written:

    ``uns["correlate_genes"]``, ``varm["correlate_genes"]``
        What :func:`sc_poisson.get.correlations` reads: 12 MB for each group, with 2,000 genes.
    ``obs["poisson_size_factor"]``
        The size factors, before weighting.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.correlate_genes(adata)
    >>> scp.get.correlations(adata).loc["NKG7", ["CD79A", "CST3", "GNLY"]].idxmax()
    'GNLY'
    """
    if check_positive_integer("n_top_genes", n_top_genes) < 2:
        raise InputError(t"{Parameter('n_top_genes')} must be at least 2, not {n_top_genes}.")
    with run_tool("correlating genes", adata, key_added=key_added, copy=copy) as tool:
        # Batches are not part of the selection, because here they may be nested in groups.
        cell_mask = resolve_mask(adata, "obs", mask_obs)
        batches = read_factor(adata, batch_key, cell_mask, parameter="batch_key")
        count_options = CountOptions(layer, size_factors, round_counts, check_counts, n_jobs)
        data = tool.read_input(count_options, Selection(mask_var, cell_mask & (batches.codes >= 0), groupby=groupby))
        if len(data.gene_indices) < 2:
            raise InputError(t"{Parameter('mask_var')} must select at least 2 genes, not {len(data.gene_indices)}.")
        groups = split_cells(data, batches.codes)
        if not groups:
            raise InputError(
                t"Correlations need {MIN_RESIDUAL_DF} more cells than batches in a group, and the "
                t"{data.cell_mask.sum():,} selected cells do not have that with {Parameter('groupby', groupby)} and "
                t"{Parameter('batch_key', batch_key)}. Select more cells, or merge labels."
            )
        if small_groups := [label for index, label in enumerate(data.groups.labels) if index not in groups]:
            logger.warning("groups with too few cells have no correlations: %s", format_names(small_groups))
        result = estimate_correlations(data, groups, int(n_top_genes), has_default_size_factors=size_factors is None)

        matrix_indices = np.indices(result.dispersions.shape, dtype=np.float64)[0]
        columns = {"matrix_index": matrix_indices, "dispersion": result.dispersions}
        table, schema = pack_table(columns, data.groups, result.genes, adata.n_vars)
        params = {
            "groupby": to_string_array(as_list(groupby)),
            "batch_key": to_string_array(as_list(batch_key)),
            "n_top_genes": int(n_top_genes),
            **data.provenance,
        }
        n_cells = np.zeros(len(data.groups.labels), np.int64)
        n_cells[list(groups)] = [len(group.rows) for group in groups.values()]
        record = make_record(params, n_genes=len(result.genes), n_cells=n_cells, **schema, **result.pair_statistics)
        slot_name = ResultKey(key_added, groupby).get_slot_name("correlate_genes")
        tool.write_record(slot_name, record, data.counts, varm={slot_name: table})
        tool.write_size_factors(data)
    return tool.return_value
