"""The objective of a multi-gene fit at each iteration."""

from collections.abc import Sequence

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._anndata.results.multi_gene import MultiGeneFit
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._expression.multi_gene.model import ModelName
from ._figure import PlotResult, draw_legend, resolve_axes, show_or_return
from ._style import FOREGROUND_COLOR, PALETTE

AXIS_LABELS = {
    "low_rank": ("Pass over the cells", "Objective"),
    "autoencoder": ("Epoch", "Objective per held-out cell"),
}


@expand_docstring
def convergence(
    adata: AnnData,
    model: ModelName = "low_rank",
    *,
    key: str | None = None,
    ax: Sequence[Axes] | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Plot the objective of a multi-gene fit after each pass, and beside it each gain on the best so far.

    Parameters
    ----------
    adata
        An AnnData with a fit.
    model
        ``"low_rank"`` or ``"autoencoder"``.
    {key ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.low_rank(adata, 5, rng=0)
    >>> objective, gains = scp.pl.convergence(adata, show=False)
    """
    record = MultiGeneFit(adata, model, key).record
    if "trace" not in record:
        raise InputError(
            t"The cells of {Parameter('adata')} were projected, not fitted, so {Parameter('model', model)} has no "
            t"trace. Plot the convergence of the reference."
        )
    trace = np.asarray(record["trace"])
    x_label, y_label = AXIS_LABELS[model]
    iterations = np.arange(1, len(trace) + 1)
    gains = np.diff(np.maximum.accumulate(trace))
    has_gain = gains > 0
    axes = resolve_axes(ax, 2)
    objective_ax, gain_ax = axes
    objective_ax.plot(iterations, trace, ".-", color=PALETTE[0], markersize=4)
    objective_ax.set(ylabel=y_label, title="Converged" if record["converged"] else "Stopped while still improving")
    objective_ax.yaxis.set_major_formatter(lambda value, _: f"{value:,.10g}".replace("-", "−"))
    gain_ax.plot(iterations[1:][has_gain], gains[has_gain], ".", color=PALETTE[0], markersize=4)
    if tolerance := float(record["params"].get("tol", 0)):
        tolerance_line = gain_ax.axhline(tolerance * abs(trace[-1]), color=FOREGROUND_COLOR, linestyle=":")
        draw_legend(gain_ax, [tolerance_line], ["tolerance"])
    gain_ax.set(ylabel="Gain", yscale="log" if has_gain.any() else "linear")
    for panel in axes:
        panel.set(xlabel=x_label, xlim=(0, len(trace) + 1))
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return show_or_return(axes, ax=ax, show=show, return_fig=return_fig)
