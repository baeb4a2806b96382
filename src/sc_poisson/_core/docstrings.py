"""The documentation of keywords that many functions share."""

import re
from collections.abc import Callable
from inspect import cleandoc
from typing import Any

KEYWORDS = {
    "adata": "Cells x genes, with UMI counts: in memory, backed, lazy or in dask.",
    "layer": 'Where the counts are. By default, the first of `X`, ``layers["counts"]`` and `raw` that holds counts.',
    "size_factors": "An `obs` column or an array. By default, each cell's total over all genes, whatever "
    "`mask_var` is.",
    "mask_var": "The genes to use, as a `var` column or a boolean array. By default, all but antibodies, peaks "
    "and guides.",
    "mask_obs": "The cells to use, as an `obs` column or a boolean array.",
    "groupby": "One or several `obs` columns. Each group gets its own distribution, and slot names end in "
    "``_by_<columns>``.",
    "batch_key": "`obs` columns of batch labels. Each gene gets a multiplicative bias in each batch, which also "
    "absorbs differences in cell composition unless `groupby` holds them apart.",
    "covariates": "Numeric `obs` columns z. Each gene gets a bias exp(z′β).",
    "measurement_dispersion": "θ, at most 1, for negative binomial in place of Poisson measurement.",
    "target_sum": "The total to which λ is scaled. By default the median size factor, as in "
    ":func:`scanpy.pp.normalize_total`.",
    "background": 'Ambient counts per unit of size factor, as a `var` column such as ``"background"`` or an '
    "array: see :func:`sc_poisson.pp.background`. The threshold is counted above it.",
    "round_counts": "Accept fractional estimates of counts, and round them.",
    "check_counts": "Reject integers that do not look like the UMI counts of cells: reads, counts that were "
    "scaled or corrected for depth, genes x cells, or mostly empty droplets.",
    "key": "The `key_added` of the fit to read.",
    "key_added": 'A prefix for every slot: with ``"k"``, each name starts with ``k_``.',
    "n_jobs": "The number of threads. By default ``scanpy.settings.n_jobs`` if you set it, and otherwise all cores. "
    "Results do not depend on it, but for rounding in PyTorch.",
    "rng": "A seed or a generator. The default gives the same result each time, and ``None`` a fresh one.",
    "copy": "Write to a copy, and return it.",
    "gene_symbols": "A `var` column of the names by which genes are given and shown.",
    "genes": "Names or indices.",
    "groups": "The labels of the groups to draw, in order. By default, all.",
    "threshold": "A cell expresses a gene above this many counts per typical cell. By default each gene has its own, "
    "of at most 1: see :func:`sc_poisson.tl.fraction_expressing`.",
    "ax": "The Axes to draw on, one for each panel.",
    "show": "Show the plot; otherwise its Axes are returned. By default it is shown, unless `ax` is given or "
    "Scanpy's ``autoshow`` is off.",
    "return_fig": "Return the figure, without showing it.",
}
# Other meanings of the same keywords, for functions that read a stored fit.
STORED_FIT_KEYWORDS = {
    "fitted": ("adata", "An AnnData that holds the fit."),
    "groupby_read": ("groupby", "The grouping of the fit to read."),
    "key_added_read": ("key_added", "A prefix for every slot. By default, `key`."),
    "layer_read": ("layer", "Where the counts are. By default, where the fit found them."),
}


def expand_docstring[Function: Callable[..., Any]](function: Function) -> Function:
    """Expand each line ``{name other ...}`` of a docstring into the entries of those keywords."""

    def expand_line(line: re.Match[str]) -> str:
        entries = (STORED_FIT_KEYWORDS.get(name) or (name, KEYWORDS[name]) for name in line[1].split())
        return "\n".join(f"{name}\n    {text}" for name, text in entries)

    function.__doc__ = re.sub(r"^\{([\w ]+)\}$", expand_line, cleandoc(function.__doc__ or ""), flags=re.MULTILINE)
    return function
