"""The fraction of responding cells in each comparison."""

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.design import format_group_label
from .._anndata.results.responders import StoredResponders
from .._anndata.storage.keys import ResultKey
from .._core.docstrings import expand_docstring
from .._core.types import Columns
from ._arguments import Groups, check_group_limit, resolve_group_indices
from ._figure import PlotResult, resolve_axes, show_or_return
from ._labels import CHARACTER_WIDTH, escape_mathtext
from ._style import FOREGROUND_COLOR, GRAY, PALETTE

MAX_ROWS = 100
# In inches.
ROW_HEIGHT = 0.3
MARGIN_HEIGHT = 1.0
WIDTH_WITHOUT_LABELS = 5.0


@accept_accessors
@expand_docstring
def responders(
    adata: AnnData,
    groupby: Columns,
    *,
    groups: Groups = None,
    key: str | None = None,
    ax: Axes | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Draw the fractions of :func:`~sc_poisson.tl.estimate_responders`, with their 95% intervals.

    An undetermined fraction has only its interval, in gray. A comparison without a fraction shows the reason.

    Parameters
    ----------
    {fitted groupby_read}
    groups
        The groups or the `within` labels to draw, in order. By default, all.
    {key ax show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.estimate_responders(adata, "phase", reference="G1", replicate_key=None)
    >>> ax = scp.pl.responders(adata, "phase", show=False)
    """
    result = StoredResponders(adata, ResultKey(key, groupby))
    group_parts = result.group_parts
    indices = resolve_group_indices(group_parts, groups)
    check_group_limit(len(indices), MAX_ROWS)
    table = result.to_frame().iloc[indices]
    # A group that all rows share is named once, in the title.
    has_shared_group = bool(result.within) and table["group"].nunique() == 1
    labels = [format_group_label(group_parts[index][int(has_shared_group) :]) for index in indices]
    title = f"{table['group'].iloc[0]} vs {result.reference}" if has_shared_group else f"vs {result.reference}"
    size = (WIDTH_WITHOUT_LABELS + CHARACTER_WIDTH * max(map(len, labels)), MARGIN_HEIGHT + ROW_HEIGHT * len(labels))
    (panel,) = resolve_axes(ax, panel_size=size)
    for y, row in enumerate(table.itertuples()):
        if np.isnan(row.fraction):
            text = row.reason.replace("_", " ")
        elif row.reason == "undetermined":
            text = row.reason
            panel.plot([row.lower, row.upper], [y, y], color=GRAY)
        else:
            text = f"{row.fraction:.0%} of {row.n_cells_group:,} cells"
            panel.plot([row.lower, row.upper], [y, y], color=PALETTE[0])
            panel.plot(row.fraction, y, "o", color=PALETTE[0], markersize=5)
        panel.text(
            1.02, y, text, transform=panel.get_yaxis_transform(), va="center", fontsize="small", color=FOREGROUND_COLOR
        )
    panel.set_yticks(range(len(labels)), list(map(escape_mathtext, labels)))
    panel.set(
        xlim=(-0.02, 1.02), ylim=(len(labels) - 0.5, -0.5), xlabel="responding cells", title=escape_mathtext(title)
    )
    panel.xaxis.set_major_formatter(PercentFormatter(1))
    return show_or_return([panel], ax=ax, show=show, return_fig=return_fig)
