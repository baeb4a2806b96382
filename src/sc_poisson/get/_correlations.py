"""The matrices of `correlate_genes`."""

from collections.abc import Sequence
from typing import Any, Literal

import pandas as pd
from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.genes import get_gene_names
from .._anndata.results.correlations import VALUES, StoredCorrelations
from .._core.docstrings import expand_docstring
from .._core.types import Columns
from .._core.validation import check_choice


@accept_accessors
@expand_docstring
def correlations(
    adata: AnnData,
    genes: str | int | Sequence[str | int] | None = None,
    *,
    group: Any = None,
    value: Literal["shrunk", "unshrunk", "pval", "qval"] = "shrunk",
    groupby: Columns = None,
    key: str | None = None,
    gene_symbols: str | None = None,
) -> pd.DataFrame:
    """Return the results of :func:`~sc_poisson.tl.correlate_genes`, as genes x genes.

    Parameters
    ----------
    {fitted}
    genes
        Names or indices. By default, all that were correlated.
    group
        The label of the group, if the genes were correlated within groups.
    value
        ``"shrunk"`` is the most accurate estimate, and is near 0 where the counts are too few to tell.
        ``"unshrunk"`` is nearly unbiased, but noisy: it can reach ±1 by chance, and is NaN for a gene that varies no
        more than noise does. ``"pval"`` tests whether two genes are independent across cells. ``"qval"`` is Benjamini
        and Hochberg's, over all pairs that were correlated in the group, whatever `genes` is.
    groupby
        The grouping to read, if several stored results have `group`.
    {key gene_symbols}

    Returns
    -------
    A symmetric table. Estimates have three significant digits. A gene without counts in the group has NaN. After cells
    are subset, the values are still those of the original cells.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.correlate_genes(adata, groupby="phase")
    >>> scp.get.correlations(adata, ["NKG7", "GNLY", "CST3"], group="G1", value="qval").shape
    (3, 3)
    """
    check_choice("value", value, VALUES)
    result = StoredCorrelations(adata, key, groupby, group)
    indices = result.resolve_genes(genes, gene_symbols)
    names = get_gene_names(adata, gene_symbols)[indices]
    return pd.DataFrame(result.read_matrix(indices, value), index=names, columns=names, copy=False)
