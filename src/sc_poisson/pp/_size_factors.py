"""Size factors."""

from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.loader import CountOptions, Selection
from .._anndata.storage.keys import add_key_prefix
from .._anndata.storage.size_factor_column import SIZE_FACTOR_COLUMN
from .._anndata.storage.writer import make_record
from .._anndata.tool_context import run_tool
from .._core.docstrings import expand_docstring


@accept_accessors
@expand_docstring
def size_factors(
    adata: AnnData,
    *,
    layer: str | None = None,
    round_counts: bool = False,
    check_counts: bool = True,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Compute each cell's size factor, its total count over all genes. The tools do this automatically.

    Antibodies, peaks and guides are excluded. If genes were dropped, the full totals are taken from `raw` or from
    a column of `obs`, provided that they agree with the counts. If the depths cannot be inferred, it raises an error.

    Parameters
    ----------
    {adata layer round_counts check_counts key_added n_jobs copy}

    Returns
    -------
    The copy, if `copy`. ``obs["poisson_size_factor"]`` is written, and ``uns["poisson_size_factor"]`` records its
    source.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.pp.size_factors(adata)
    >>> adata.uns["poisson_size_factor"]["params"]["size_factors"]
    "adata.obs['n_counts']"
    """
    options = CountOptions(layer, None, round_counts, check_counts, n_jobs)
    with run_tool("computing size factors", adata, key_added=key_added, copy=copy) as tool:
        data = tool.read_input(options, Selection())
        tool.write_size_factors(data)
        tool.write_record(add_key_prefix(SIZE_FACTOR_COLUMN, key_added), make_record(data.provenance))
    return tool.return_value
