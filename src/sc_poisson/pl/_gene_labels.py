"""Labeling the top genes of a scatter plot."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._core.errors import Parameter
from .._core.types import Floats, Ints
from .._core.validation import check_positive_integer
from ._arguments import check_page_limit
from ._labels import escape_mathtext
from ._style import GRAY

# The number of labels that fill the height of a panel at the default spacing. More are spaced more closely.
LABELS_PER_PANEL = 11
MAX_GENE_LABELS = 25


def check_label_count(n_labels: int, parameter: str = "n_top") -> None:
    """Raise InputError unless `n_labels`, which is set by `parameter`, is an integer from 0 to MAX_GENE_LABELS."""
    if n_labels != 0:
        n_labels = check_positive_integer(parameter, n_labels)
        check_page_limit(n_labels, MAX_GENE_LABELS, t"gene labels (set by {Parameter(parameter)})")


def label_top_genes(ax: Axes, x: Floats, y: Floats, gene_names: Any, scores: Floats, n_top: int) -> Ints:
    """Label the `n_top` genes with the highest finite `scores`, in a column beside `ax` to avoid overlaps.

    Return their indices.
    """
    top_genes = np.argsort(-np.nan_to_num(scores, nan=-np.inf), kind="stable")[:n_top]
    top_genes = top_genes[np.isfinite(scores[top_genes])]
    top_genes = top_genes[np.argsort(-y[top_genes], kind="stable")]
    n_labels = len(top_genes)
    spacing = 1 / max(n_top, LABELS_PER_PANEL)
    ax.autoscale_view()
    points = (ax.transData - ax.transAxes).transform(np.column_stack([x[top_genes], y[top_genes]]))
    # Center the column on its points, in axes coordinates, and then clamp it to the panel.
    first_y = points[:, 1].sum() / max(n_labels, 1) + spacing * (n_labels - 1) / 2
    first_y = min(max(first_y, spacing * (n_labels - 0.5)), 1 - spacing / 2)
    for rank, gene in enumerate(top_genes):
        ax.annotate(
            escape_mathtext(gene_names[gene]),
            (x[gene], y[gene]),
            xytext=(1.03, first_y - rank * spacing),
            textcoords="axes fraction",
            fontsize="x-small",
            va="center",
            arrowprops={"arrowstyle": "-", "color": GRAY, "linewidth": 0.5, "relpos": (0, 0.5), "shrinkB": 1},
        )
    return top_genes
