"""The fractions of responding cells."""

import pandas as pd
from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.results.responders import StoredResponders
from .._anndata.storage.keys import ResultKey
from .._core.docstrings import expand_docstring
from .._core.types import Columns


@accept_accessors
@expand_docstring
def responders(adata: AnnData, groupby: Columns, *, key: str | None = None) -> pd.DataFrame:
    """Return the results of :func:`~sc_poisson.tl.estimate_responders`, with a row for each group and `within` label.

    Parameters
    ----------
    {fitted groupby_read key}

    Returns
    -------
    ``group``, and each `within` column under its own name. A subset of the AnnData returns the original table.

    ``fraction``, ``lower``, ``upper``
        The fraction of the group's cells that respond, and its 95% interval.
    ``reason``
        ``undetermined`` if the interval is wider than 0.5. With ``no_response_found``,
        ``response_not_confirmed``, ``too_few_replicates`` or ``confounded``, there is no fraction.
    ``n_changed_genes``, ``pval_score``
        A response is found if a gene's ``qval_mean`` in :func:`~sc_poisson.tl.compare_groups` is under 0.05. It is
        confirmed if it recurs in held-out replicates, with a p-value under 0.05.
    ``n_cells_group``, ``n_cells_reference``
        The size of the comparison.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.estimate_responders(adata, "phase", reference="G1", replicate_key=None)
    >>> scp.get.responders(adata, "phase")["group"].tolist()
    ['G2M', 'S']
    """
    return StoredResponders(adata, ResultKey(key, groupby)).to_frame()
