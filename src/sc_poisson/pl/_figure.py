"""Creating figures and legends, and showing or returning them."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from .._core.errors import InputError, Parameter
from ._labels import escape_mathtext

type PlotResult = Figure | Axes | list[Axes] | None

PANEL_SIZE = (4.0, 3.0)  # inches
MAX_PANELS = 24


def despine_axes(ax: Axes) -> Axes:
    """Hide the top and right spines and the grid, and return `ax`."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(visible=False)
    return ax


def resolve_axes(
    ax: Axes | Sequence[Axes] | None, n_panels: int = 1, *, ncols: int = 4, panel_size: tuple[float, float] = PANEL_SIZE
) -> list[Axes]:
    """Return the `n_panels` Axes in `ax`, or if it is None those of a new figure, in row-major order."""
    if ax is not None:
        axes = list(np.ravel(np.asarray(ax, dtype=object)))
        if len(axes) != n_panels:
            raise InputError(t"{Parameter('ax')} contains {len(axes)} Axes, but this plot has {n_panels} panels.")
        return axes
    from matplotlib import pyplot

    ncols = min(ncols, n_panels)
    nrows = math.ceil(n_panels / ncols)
    figure = pyplot.figure(figsize=(panel_size[0] * ncols, panel_size[1] * nrows), layout="constrained")
    return [despine_axes(figure.add_subplot(nrows, ncols, index + 1)) for index in range(n_panels)]


def show_or_return(axes: Sequence[Axes], *, ax: Any, show: bool | None, return_fig: bool) -> PlotResult:
    """Show or return a plot, following Scanpy. If the caller passed `ax`, `show` defaults to False."""
    if return_fig:
        return axes[0].get_figure(root=True)
    if show is None:
        show = ax is None and _is_autoshow_enabled()
    if not show:
        return axes[0] if len(axes) == 1 else list(axes)
    from matplotlib import pyplot

    pyplot.show()
    return None


def _is_autoshow_enabled() -> bool:
    # Importing Scanpy takes seconds. If it has not been imported, its settings have their defaults.
    return "scanpy" not in sys.modules or sys.modules["scanpy"].settings.autoshow


def draw_legend(ax: Axes, handles: Sequence[Any], labels: Sequence[Any], **options: Any) -> None:
    """Draw a legend with all `labels` verbatim, including those that start with an underscore."""
    ax.legend(handles, map(escape_mathtext, labels), **{"frameon": False, "fontsize": "small", **options})


def draw_figure_legend(
    axes: Sequence[Axes], handles_by_label: Mapping[str, Any], *, is_new_figure: bool, ncols: int = 8
) -> None:
    """Draw one legend for all `axes`: below a new figure, or else inside the first of the caller's Axes."""
    handles = list(handles_by_label.values())
    if not is_new_figure:
        draw_legend(axes[0], handles, list(handles_by_label), fontsize="x-small")
    elif figure := axes[0].get_figure(root=True):
        labels = map(escape_mathtext, handles_by_label)
        figure.legend(handles, labels, loc="outside lower center", ncols=ncols, frameon=False, fontsize="small")


def make_marker_handle(color: Any, **style: Any) -> Line2D:
    """Return a legend handle that is a marker without a line."""
    return Line2D([], [], **{"marker": "o", "markersize": 5, "linestyle": "", "color": color, **style})
