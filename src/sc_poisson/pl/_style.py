"""Colors and line styles that the plots share."""

from typing import Any

import numpy as np
from matplotlib import colormaps

FOREGROUND_COLOR = "#222222"
GRAY = "#b8b8b8"
# The Okabe-Ito palette, which is colorblind-safe.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
# Color and dash pattern. Fitted curves often coincide, and distinct dash patterns keep all of them visible.
MODEL_STYLES = {
    "point": ("#7f7f7f", (0, (1, 2))),
    "gamma": (PALETTE[0], (0, (6, 3))),
    "point_gamma": (PALETTE[4], (2, (3, 3))),
    "point_expfam": (PALETTE[5], (0, (2, 5))),
    "unimodal": (PALETTE[2], (0, (5, 2, 1, 2))),
    "npmle": (PALETTE[1], (0, (2, 2))),
    "two_gamma": (PALETTE[3], (0, (9, 4))),
}
FALLBACK_MODEL_STYLE = (FOREGROUND_COLOR, (0, (4, 4)))
PATTERN_COLORS = {
    "two_populations": FOREGROUND_COLOR,
    "restricted": PALETTE[1],
    "outliers": PALETTE[4],
    "long_tail": PALETTE[2],
    "steady": PALETTE[3],
    "graded": PALETTE[5],
    "undetermined": GRAY,
}
BOLD_LINE_STYLE: dict[str, Any] = {"linestyle": "-", "linewidth": 3.0, "zorder": 1.9}  # below the thin lines
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": FOREGROUND_COLOR, "linewidth": 0.7, "linestyle": "--"}
SCATTER_STYLE: dict[str, Any] = {"s": 5, "linewidths": 0, "rasterized": True}


def get_model_style(model: str, *, is_bold: bool = False) -> dict[str, Any]:
    """Return the line style of a single-gene model."""
    color, dashes = MODEL_STYLES.get(model, FALLBACK_MODEL_STYLE)
    return {"color": color} | (BOLD_LINE_STYLE if is_bold else {"linestyle": dashes, "linewidth": 1.2})


def get_category_colors(n_categories: int) -> list[Any]:
    """Return a distinct color for each category."""
    if n_categories <= len(PALETTE):
        return list(PALETTE[:n_categories])
    if n_categories <= 20:
        dark_first = np.arange(20).reshape(10, 2).T.ravel()  # tab20 alternates dark and light shades
        return list(colormaps["tab20"](dark_first[:n_categories]))
    return list(colormaps["turbo"](np.linspace(0, 1, n_categories)))
