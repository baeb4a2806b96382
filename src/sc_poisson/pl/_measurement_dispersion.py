"""The profile likelihood of the measurement dispersion."""

import numpy as np
from matplotlib.axes import Axes

from .._anndata.storage.keys import ResultKey
from .._anndata.storage.records import StoredResult
from .._core.docstrings import expand_docstring
from .._core.errors import Parameter
from .._inference.single_gene.measurement_dispersion import BOUND_LIKELIHOOD_RATIO, MIN_PROFILE_RATIO
from ._arguments import Datasets, check_page_limit, resolve_datasets
from ._figure import PlotResult, draw_legend, resolve_axes, show_or_return
from ._labels import PAPER_AUTHORS
from ._style import REFERENCE_LINE_STYLE, get_category_colors

MAX_DATASETS = 12


@expand_docstring
def measurement_dispersion(
    adata: Datasets,
    *,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Draw the profile likelihood of the measurement dispersion θ (Supplementary Figure 3).

    Sarkar & Stephens' bound is where a curve crosses the dashed line. A triangle marks the calibrated bound.

    Parameters
    ----------
    adata
        An AnnData after :func:`sc_poisson.tl.measurement_dispersion`, or several in a list or by name.
    {key ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.measurement_dispersion(adata, mask_var=adata.var_names.str.startswith("RP"))
    >>> ax = scp.pl.measurement_dispersion(adata, show=False)
    """
    records = {
        name: StoredResult(dataset, "measurement_dispersion", ResultKey(key)).record
        for name, dataset in resolve_datasets(adata).items()
    }
    check_page_limit(len(records), MAX_DATASETS, t"data sets in {Parameter('adata')}")
    (panel,) = resolve_axes(ax, panel_size=(6.4, 3.2))
    handles = []
    labels = []
    for color, (name, record) in zip(get_category_colors(len(records)), records.items(), strict=True):
        profile = record["profile"]
        handles += panel.plot(profile["theta"], profile["log_ratio"] / np.log(10), color=color)
        panel.plot(record["bound"], 0.6, "v", color=color)
        prefix = f"{name}: " if name else ""
        labels.append(f"{prefix}θ ≤ {record['bound']:.2g}")
    handles.append(panel.axhline(np.log10(BOUND_LIKELIHOOD_RATIO), **REFERENCE_LINE_STYLE))
    labels.append(f"{PAPER_AUTHORS}' rule")
    y_limits = (np.log10(MIN_PROFILE_RATIO), 1.1)
    panel.set(xscale="log", xlabel="measurement dispersion θ", ylabel="log₁₀ likelihood ratio", ylim=y_limits)
    draw_legend(
        panel,
        handles,
        labels,
        title="▼ calibrated bound",
        title_fontsize="small",
        loc="center left",
        bbox_to_anchor=(1, 0.5),
    )
    return show_or_return([panel], ax=ax, show=show, return_fig=return_fig)
