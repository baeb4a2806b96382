"""Binomial thinning."""

import numpy as np
from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.loader import CountOptions, Selection
from .._anndata.inputs.size_factors import get_layer_totals_column
from .._anndata.storage.keys import add_key_prefix
from .._anndata.tool_context import run_tool
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._core.types import Seed, SizeFactors
from .._core.validation import check_fraction
from .._measurement.thinning import split_counts


@accept_accessors
@expand_docstring
def thin(
    adata: AnnData,
    fraction: float = 0.5,
    *,
    layer: str | None = None,
    size_factors: SizeFactors = None,
    round_counts: bool = False,
    check_counts: bool = True,
    key_added: str | None = None,
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Split the molecules at random into training and test counts.

    Under Poisson measurement the two are independent measurements of the same expression, so whatever is
    learned from one can be checked on the other. The split does not depend on how the counts are stored.

    Parameters
    ----------
    {adata}
    fraction
        The probability that a molecule goes to the training counts.
    {layer}
    size_factors
        An `obs` column or an array; by default, each cell's total. Totals are thinned with the counts, and
        other size factors are divided in proportion.
    {round_counts check_counts key_added n_jobs rng copy}

    Returns
    -------
    The copy, if `copy`. These slots are written:

    ``layers["train"]``, ``layers["test"]``
        Sparse counts that add up to the original ones; they are lazy if those are in dask.
    ``obs["train_total_counts"]``, ``obs["test_total_counts"]``
        Their size factors, which every tool uses when given that layer.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.pp.thin(adata, rng=0)
    >>> scp.tl.low_rank(adata, 5, layer="train", rng=0)
    """
    generator = np.random.default_rng(rng)
    fraction = check_fraction("fraction", fraction)
    options = CountOptions(layer, size_factors, round_counts, check_counts, n_jobs)
    with run_tool("thinning counts", adata, key_added=key_added, copy=copy) as tool:
        names = [add_key_prefix(name, key_added) for name in ("train", "test")]
        if layer in names:
            raise InputError(
                t"Thinning would overwrite its input, {Parameter('layer', layer)}. Pass another "
                t"{Parameter('key_added')}."
            )
        data = tool.read_input(options, Selection())
        genes = np.arange(adata.n_vars)
        parts = split_counts(data, genes, data.is_gene, fraction, generator, lazy=data.counts.store.is_dask)
        for name, part in zip(names, parts, strict=True):
            tool.write_slots(layers={name: part.counts}, obs={get_layer_totals_column(name): part.size_factors})
    return tool.return_value
