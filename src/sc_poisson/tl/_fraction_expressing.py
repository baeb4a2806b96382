"""The fraction of cells that express a gene."""

import numpy as np
from anndata import AnnData
from scipy import special

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.columns import read_background
from .._anndata.inputs.loader import CountOptions, Selection
from .._anndata.results.background import rescale_background
from .._anndata.storage.keys import ResultKey
from .._anndata.storage.tables import pack_table
from .._anndata.storage.writer import make_record
from .._anndata.tool_context import run_tool
from .._core.arrays import as_list, to_string_array
from .._core.docstrings import expand_docstring
from .._core.hints import Hint
from .._core.memory import check_memory
from .._core.types import Background, Columns, Mask, SizeFactors
from .._core.validation import check_fraction, check_nonnegative, resolve_dispersion, resolve_target_sum
from .._expression.single_gene.fitting import map_summaries
from .._inference.single_gene.expressing import COLUMNS, FractionEstimator

FRACTION_EXPRESSING = "fraction_expressing"
# A threshold of 0 is raised to this expected count in the deepest cell, which no data can distinguish from 0.
MIN_EXPECTED_COUNT = 1e-12
BYTES_PER_INTERVAL = 500  # including its summary


@accept_accessors
@expand_docstring
def fraction_expressing(
    adata: AnnData,
    *,
    threshold: float | None = None,
    background: Background = None,
    level: float = 0.95,
    target_sum: float | None = None,
    groupby: Columns = None,
    batch_key: Columns = None,
    covariates: Columns = None,
    measurement_dispersion: float | None = None,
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
    """Bound the fraction of cells whose true expression exceeds a threshold.

    The interval is a profile of the likelihood over all distributions of expression, so it assumes no shape. It
    is wide where the depth cannot distinguish zero from low expression. There is no point estimate, as one would be
    nearly arbitrary there. It needs no earlier fit.

    Parameters
    ----------
    {adata}
    threshold
        On the scale of ``layers["posterior_mean"]``: by default, 1 is one expected molecule in a cell of median
        depth. Each gene's default is half the level at which its typical molecule is found, over all groups,
        and at most that one molecule.
    {background}
    level
        The confidence level.
    {target_sum groupby batch_key covariates measurement_dispersion layer size_factors mask_var mask_obs}
    {round_counts check_counts key_added n_jobs copy}

    Returns
    -------
    The copy, if `copy`. These slots are written:

    ``var["fraction_expressing_lower"]``, ``var["fraction_expressing_upper"]``, ``_threshold``
        The interval and its threshold, if there is no `groupby`.
    ``varm["fraction_expressing"]``, ``obsm["fraction_expressing"]``, ``uns["fraction_expressing"]``
        The table that :func:`sc_poisson.get.fraction_expressing` reads, its cells' size factors, and the settings.
    ``obs["poisson_size_factor"]``
        The size factors.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.fraction_expressing(adata, groupby="bulk_labels")
    >>> table = scp.get.fraction_expressing(adata, groupby="bulk_labels")
    >>> list(table.columns)
    ['gene', 'group', 'lower', 'upper', 'threshold', 'detection_rate']
    """
    threshold = None if threshold is None else check_nonnegative("threshold", threshold)
    level = check_fraction("level", level)
    ambient_rates = read_background(adata, background)
    theta = resolve_dispersion(measurement_dispersion)
    options = CountOptions(layer, size_factors, round_counts, check_counts, n_jobs)
    with run_tool("bounding the fraction of expressing cells", adata, key_added=key_added, copy=copy) as tool:
        data = tool.read_input(options, Selection(mask_var, mask_obs, batch_key, covariates, groupby))
        n_intervals = len(data.gene_indices) * len(data.groups.labels)
        check_memory(BYTES_PER_INTERVAL * n_intervals, t"Computing {n_intervals:,} intervals", Hint.REDUCE_FIT_COUNT)
        scale = resolve_target_sum(target_sum, data.median_size_factor)
        compute_intervals = FractionEstimator(
            theta,
            loglik_drop=special.chdtri(1, 1 - level) / 2,
            threshold=None if threshold is None else threshold / scale,
            max_default_threshold=1 / data.median_size_factor,
            min_cutoff=MIN_EXPECTED_COUNT / data.size_factors.max(),
            background=rescale_background(adata, ambient_rates, data.counts, data.size_factors, data.pool),
        )
        rows = np.vstack(map_summaries(data, compute_intervals, "profiling", theta=theta))
        columns = dict(zip(COLUMNS, rows.T, strict=True))
        columns["threshold"] *= scale
        table, schema = pack_table(columns, data.groups, data.gene_indices, adata.n_vars)
        obs_keys = {"groupby": groupby, "batch_key": batch_key, "covariates": covariates}
        params = {
            **{name: to_string_array(as_list(keys)) for name, keys in obs_keys.items()},
            "level": level,
            "target_sum": scale,
            "measurement_dispersion": theta,
            "has_background": background is not None,
        }
        if threshold is not None:
            params["threshold"] = threshold
        result_key = ResultKey(key_added, groupby)
        name = result_key.get_slot_name(FRACTION_EXPRESSING)
        var_suffixes = () if groupby else ("lower", "upper", "threshold")
        var = {
            result_key.get_slot_name(f"{FRACTION_EXPRESSING}_{suffix}"): table[:, COLUMNS.index(suffix)].copy()
            for suffix in var_suffixes
        }
        record = make_record({**params, **data.provenance}, **schema)
        obsm = {name: (data.size_factors * data.cell_mask)[:, None]}
        tool.write_record(name, record, data.counts, var=var, varm={name: table}, obsm=obsm)
        tool.write_size_factors(data)
    return tool.return_value
