"""Bounds on the deviation of measurement from Poisson."""

from dataclasses import replace

import numpy as np
from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.genes import SPIKE_IN_PREFIX, get_spike_in_mask
from .._anndata.inputs.loader import CountOptions, Selection, load_fit_input
from .._anndata.storage.keys import add_key_prefix
from .._anndata.storage.writer import make_record
from .._anndata.tool_context import run_tool
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._core.hints import Hint
from .._core.log import logger
from .._core.threads import Pool
from .._core.types import Floats, Mask, SizeFactors
from .._core.validation import check_fraction
from .._counts.store import Block
from .._expression.single_gene.fitting import summarize_genes
from .._inference.single_gene.measurement_dispersion import compute_calibrated_bound, compute_likelihood_profile
from .._measurement.fit_input import FitInput
from .._measurement.summary.reduce import COUNT

MIN_CONTROL_GENES = 2
MIN_CELLS = 10


@accept_accessors
@expand_docstring
def measurement_dispersion(
    adata: AnnData,
    *,
    mask_var: Mask = None,
    level: float = 0.95,
    layer: str | None = None,
    size_factors: SizeFactors = None,
    mask_obs: Mask = None,
    round_counts: bool = False,
    check_counts: bool = True,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Bound the dispersion θ of measurement, Var[x | λ] = m + θm², from control genes.

    Pass the bound to :func:`compare_models` as `measurement_dispersion` to see whether a conclusion depends on
    Poisson measurement.

    Parameters
    ----------
    {adata}
    mask_var
        The control genes, as a `var` column or a boolean array. By default, names that start with ``ERCC-``.
    level
        The confidence level of ``bound``.
    {layer}
    size_factors
        An `obs` column or an array. By default, **each cell's total over the control genes alone**: spike-ins
        are added per droplet, so endogenous genes carry no information on their depth.
    {mask_obs round_counts check_counts key_added n_jobs copy}

    Returns
    -------
    The copy, if `copy`. ``uns["measurement_dispersion"]`` gets:

    ``bound``
        The calibrated upper bound. It allows for the noise that dividing by the total removes.
    ``bound_lr``
        The bound of Sarkar & Stephens, where the likelihood ratio against θ = 0 is 0.1. It can fall below the true θ.
    ``profile``
        The arrays ``theta`` and ``log_ratio``, the natural logarithm of that ratio.
    ``n_genes``, ``n_cells``, ``params``
        The numbers of genes and cells that were used, and the settings.

    Examples
    --------
    >>> import anndata as ad, numpy as np, sc_poisson as scp
    >>> counts = np.random.default_rng(0).poisson(np.geomspace(1, 500, 20), (500, 20))
    >>> adata = ad.AnnData(counts)
    >>> adata.var_names = [f"ERCC-{k:05}" for k in range(20)]
    >>> scp.tl.measurement_dispersion(adata)
    >>> adata.uns["measurement_dispersion"]["bound"] < 0.001
    True
    """
    level = check_fraction("level", level)
    if mask_var is None and not (mask_var := get_spike_in_mask(adata)).any():
        raise InputError(
            t"No gene's name starts with {SPIKE_IN_PREFIX!r}. Select the control genes with {Parameter('mask_var')}."
        )
    uses_control_totals = size_factors is None
    # Placeholder size factors skip the inference of depths; the control totals replace them below.
    initial_size_factors = np.ones(adata.n_obs) if uses_control_totals else size_factors
    options = CountOptions(layer, initial_size_factors, round_counts, check_counts, n_jobs)
    with run_tool("bounding the measurement dispersion", adata, key_added=key_added, copy=copy) as tool:
        # Not `tool.read_input`: this tool is independent of the size factor column, and of edits of it.
        data = load_fit_input(adata, options, Selection(mask_var, mask_obs))
        if uses_control_totals:
            totals = _sum_control_counts(data)
            source = "the totals of the control genes"
            data = replace(
                data, size_factors=totals, size_factor_source=source, cell_mask=data.cell_mask & (totals > 0)
            )
            logger.info("size factors are instead %s", source)
        n_cells = int(data.cell_mask.sum())
        if n_cells < MIN_CELLS:
            raise InputError(
                t"Only {n_cells} cells of {Parameter('adata')} have counts of the control genes; at least {MIN_CELLS} "
                t"are required."
            )
        summary = summarize_genes(data)
        summary = summary.take(np.flatnonzero(summary.sum_over_cells(summary.rows[COUNT]) > 0))
        if summary.n_units < MIN_CONTROL_GENES:
            raise InputError(
                t"{Parameter('mask_var')} must select at least {MIN_CONTROL_GENES} control genes with counts, not "
                t"{summary.n_units}.",
                hint=Hint.CHECK_GENE_SELECTION,
            )
        bound_lr, thetas, log_ratios = compute_likelihood_profile(summary)
        record = make_record(
            {"level": level, **data.provenance},
            bound=compute_calibrated_bound(summary, level, size_factors_are_totals=uses_control_totals),
            bound_lr=bound_lr,
            profile={"theta": thetas, "log_ratio": log_ratios},
            n_genes=summary.n_units,
            n_cells=n_cells,
        )
        tool.write_record(add_key_prefix("measurement_dispersion", key_added), record)
    return tool.return_value


def _sum_rows(block: Block, pool: Pool) -> Floats:
    return block.sum(axis=1, dtype=np.int64)


def _sum_control_counts(data: FitInput) -> Floats:
    """Return each cell's total count over the selected genes."""
    totals = np.zeros(data.counts.n_cells)
    tiles = data.counts.make_tiles(data.gene_indices)
    for tile, sums in zip(tiles, data.counts.map(lambda _: _sum_rows, tiles, data.pool), strict=True):
        totals[tile.cells] += sums
    return totals
