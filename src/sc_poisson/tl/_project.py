"""Projection of new cells."""

from dataclasses import replace

from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.columns import has_column
from .._anndata.inputs.design import build_design
from .._anndata.inputs.loader import CountOptions, Selection
from .._anndata.results.multi_gene import MultiGeneFit, write_multi_gene_fit
from .._anndata.tool_context import run_tool
from .._core.arrays import to_string_list
from .._core.errors import InputError, Parameter
from .._core.types import SizeFactors
from .._expression.multi_gene.model import ModelName
from .._expression.multi_gene.projection import match_genes, project_fit
from ._multi_gene import get_size_factor_params


@accept_accessors
def project(
    adata: AnnData,
    reference: AnnData,
    *,
    model: ModelName = "low_rank",
    key: str | None = None,
    layer: str | None = None,
    size_factors: SizeFactors = None,
    round_counts: bool = False,
    check_counts: bool = True,
    device: str | None = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Project new cells into the embedding of a stored fit, whose genes' parameters stay fixed.

    Genes are matched by name, in any order. A fitted gene that `adata` lacks is excluded from the likelihood,
    not taken as zero. If the reference was fitted with `batch_key`, batches are matched by label, and a new one
    gets its own bias; cells without that column are one new batch. An autoencoder treats a new batch as its
    average one.

    Parameters
    ----------
    adata
        The new cells, with UMI counts.
    reference
        An AnnData with a fit. Its counts are not read.
    model
        ``"low_rank"`` or ``"autoencoder"``.
    key
        The `key_added` of that fit.
    layer, round_counts, check_counts, n_jobs, copy
        As in :func:`low_rank`.
    size_factors
        On the scale of the reference's. By default they are found in the same way: the cells' totals, or the
        `obs` column of the same name.
    device
        The autoencoder's torch device. By default, a GPU if there is one.
    key_added
        A prefix for every slot; by default, `key`.

    Returns
    -------
    The copy, if `copy`. The slots are those of :func:`low_rank` or :func:`autoencoder`, so
    :func:`posterior_mean` can follow. In `uns`, ``loglik`` and ``held_out`` are those of the new cells under
    the parameters of `reference`, and there is no trace.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> reference, new = adata[:600].copy(), adata[600:].copy()
    >>> scp.tl.low_rank(reference, 10, rng=0)
    >>> scp.tl.project(new, reference)
    >>> new.obsm["X_low_rank"].shape
    (100, 10)
    """
    key_added = key if key_added is None else key_added
    reference_fit = MultiGeneFit(reference, model, key).fit
    gene_matches = match_genes(adata.var_names, reference.var_names, reference_fit.genes.fitted)
    if size_factors is None and reference_fit.params["size_factors_given"]:
        size_factors = str(reference_fit.params["size_factors_column"])
        if not has_column(adata, "obs", size_factors):
            raise InputError(
                t"The reference was fitted with user-supplied size factors. Pass {Parameter('size_factors')} on the "
                t"same scale."
            )
    options = CountOptions(layer, size_factors, round_counts, check_counts, n_jobs)
    with run_tool("projecting cells", adata, key_added=key_added, copy=copy) as tool:
        data = tool.read_input(options, Selection())
        batch_key = to_string_list(reference_fit.params["batch_key"])
        covariates = to_string_list(reference_fit.params["covariates"])
        has_batch_labels = all(has_column(adata, "obs", name) for name in batch_key)
        design = build_design(adata, batch_key if has_batch_labels else None, covariates, data.cell_mask)
        fit = project_fit(reference_fit, data, design, gene_matches, device)
        fit = replace(fit, params={**fit.params, **get_size_factor_params(size_factors)})
        tool.write(write_multi_gene_fit, fit, data.counts, key_added)
        tool.write_size_factors(data)
    return tool.return_value
