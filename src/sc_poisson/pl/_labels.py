"""Text of labels, and the positions of ticks."""

from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from .._expression.single_gene.registry import FAMILIES
from .._inference.single_gene.pattern import PATTERN_ORDER, PATTERNS

LABEL_WIDTH = 22  # characters
CHARACTER_WIDTH = 0.085  # inches
PAPER_AUTHORS = "Sarkar & Stephens"
EXPRESSION_LABEL = "expression (counts per typical cell)"
ORDERED_PATTERN_CODES = [PATTERNS.index(pattern) for pattern in PATTERN_ORDER]


def escape_mathtext(label: Any) -> str:
    """Escape a user-supplied label, so that Matplotlib does not parse it as mathtext."""
    return str(label).replace("$", r"\$")


def wrap_label(label: Any, width: int = LABEL_WIDTH) -> str:
    """Escape a user-supplied label, and wrap it at `width` characters."""
    return escape_mathtext(fill(str(label), width, break_long_words=False))


def format_pattern(code: float) -> str:
    """Return the display name of a stored pattern code."""
    return PATTERNS[int(code)].replace("_", " ")


def format_model_test(model: str, separator: str) -> str:
    """Return the display name of the test of `model` against its null model."""
    null_model = str(FAMILIES[model].null_model)
    return f"{FAMILIES[model].label}{separator}over {FAMILIES[null_model].label}"


def compute_count_ticks(lower: float, upper: float, max_ticks: int = 7) -> list[float]:
    """Return round tick values between `lower` and `upper` for an arcsinh-scaled axis of counts."""
    if upper < 2 or upper < 4 * lower:
        grids: list[Any] = [MaxNLocator(max_ticks - 2, integer=upper >= 2).tick_values(lower, upper)]
    else:
        decades = 10.0 ** np.arange(np.log10(upper) + 1)
        grids = [np.append(0, np.outer(decades, steps)) for steps in ((1, 2, 5), (1, 3), (1,))]
    candidates = [[float(tick) for tick in grid if lower <= tick <= upper] for grid in grids]
    return next((ticks for ticks in candidates if len(ticks) <= max_ticks), candidates[-1])
