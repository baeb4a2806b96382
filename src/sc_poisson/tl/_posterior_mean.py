"""Estimates of each cell's expression."""

from functools import partial

import numpy as np
from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.results.cell_prior import CellPrior
from .._anndata.results.lookup import open_fit
from .._anndata.storage.fingerprints import get_checksums
from .._anndata.storage.keys import ResultKey
from .._anndata.storage.writer import make_record
from .._anndata.tool_context import run_tool
from .._core.docstrings import expand_docstring
from .._core.log import logger
from .._core.types import Columns
from .._core.validation import resolve_target_sum
from .._counts.layers import build_dense_layer
from .._observation.quantities import MEAN, SD, Query


@accept_accessors
@expand_docstring
def posterior_mean(
    adata: AnnData,
    *,
    model: str | None = None,
    target_sum: float | None = None,
    sd: bool = False,
    groupby: Columns = None,
    key: str | None = None,
    layer: str | None = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Estimate each cell's expression as E[λ | x], from its own count and from its other genes.

    The layer is on the scale of :func:`scanpy.pp.normalize_total`, and free of any fitted bias. Use it to display and
    to score cells. It does not replace normalisation for dot plots or tests: it has no zeros, and cells share a prior.

    Parameters
    ----------
    {fitted}
    model
        The prior. By default it is specific to the cell: a stored multi-gene fit of the same input, or else a
        low-rank fit that is made now, with the rank that predicts held-out counts best. At rank 0 that is
        ``"verdict"``. ``"low_rank"`` or ``"autoencoder"`` names a stored fit. ``"verdict"`` is each gene's verdict,
        or Gamma where that is the point mass, and a model that :func:`compare_models` fitted is that model;
        these use only the cell's own count, and so keep little of a marker's difference between cell types.
    {target_sum}
    sd
        Write the posterior standard deviation too.
    groupby
        The grouping of the fit to read. By default and with ``"verdict"``, groups' priors differ only where the
        counts show it. With a family, each group has its own. With a `model`, a cell with no label gets
        their mixture, or NaN in the genes in which such cells differ from it.
    {key layer_read}
    {key_added_read n_jobs copy}

    Returns
    -------
    The copy, if `copy`. These slots are written, with ``_by_<columns>`` after their names if there is a `groupby`:

    ``layers["posterior_mean"]``, and with `sd` ``layers["posterior_sd"]``
        Dense float32, and lazy if the counts are in dask. Cells that the fit excluded have NaN, as do genes that a
        single-gene fit excluded.
    ``uns["posterior_mean"]``
        Its ``params`` have the `model` and the `target_sum`, and its ``origin`` names the fit.
    ``uns["cell_prior"]``, ``obsm["cell_prior"]``, ``varm["cell_prior"]``, and others with that prefix
        The default prior, if it had to be fitted, under `key`. Later calls read it, also in a subset. Its rank is
        ``n_comps`` among the ``params``.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_models(adata)
    >>> scp.tl.posterior_mean(adata)
    >>> adata.layers["posterior_mean"].shape
    (700, 765)
    """
    quantities = {"posterior_mean": MEAN, "posterior_sd": SD} if sd else {"posterior_mean": MEAN}
    with run_tool("estimating expression", adata, key_added=key_added or None, copy=copy) as tool:
        fit = open_fit(adata, model, ResultKey(key, groupby), layer, n_jobs)
        scale = resolve_target_sum(target_sum, fit.target_sum)
        counts = fit.load_counts()
        for message in fit.list_warnings(np.arange(adata.n_vars)):
            logger.warning(message)
        result_key = ResultKey(key_added or key, groupby)
        layers = {}
        for name, quantity in quantities.items():
            make_writer = partial(fit.make_tile_writer, Query(quantity, target_sum=scale))
            layers[result_key.get_slot_name(name)] = build_dense_layer(counts, make_writer, fit.pool, name)
        params = {"model": model or "default", "target_sum": scale, "layer": layer or ""}
        record = make_record(params, origin=fit.origin)
        tool.inputs += [fit.prior_identity, get_checksums(counts)]
        if isinstance(fit, CellPrior):
            tool.write(fit.write)
        tool.write_record(result_key.get_slot_name("posterior_mean"), record, layers=layers)
    return tool.return_value
