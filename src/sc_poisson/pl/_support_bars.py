"""The table and the bar charts of the support for each model, which `model_support` and `overview` share."""

from collections.abc import Sequence
from textwrap import fill
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator

from .._anndata.results.single_gene import SingleGeneFit
from .._core.errors import InputError, Parameter
from .._core.types import Bools
from .._expression.single_gene.registry import FAMILIES, VERDICTS
from .._inference.single_gene.adequacy import MIN_DETECTION, GammaAdequacy, is_counted
from .._inference.single_gene.verdict import is_strong_evidence
from .._inference.thresholds import STRONG_PVALUE, STRONG_RATIO
from ._arguments import Groups, resolve_group_indices
from ._labels import PAPER_AUTHORS, format_model_test, wrap_label
from ._style import GRAY

TITLE_WIDTH = 68  # characters
RULE_COLORS = {"calibrated": "#444444", "paper": GRAY}
OUTLIER_HATCH_STYLE: dict[str, Any] = {"hatch": "////", "edgecolor": "white", "linewidth": 0}
SUPPORT_COLUMNS = [
    "model",
    "label",
    "n_genes",
    "adequacy",
    "calibrated",
    "paper",
    "calibrated_outliers",
    "paper_outliers",
]


def compute_support_table(
    fits: dict[str, SingleGeneFit],
    min_ratio: float = STRONG_RATIO,
    alpha: float = STRONG_PVALUE,
    min_detection: float = MIN_DETECTION,
    groups: Groups = None,
) -> pd.DataFrame:
    """Return the fraction of genes with strong evidence, with a row for each model and each data set or group.

    The "paper" rule uses `min_ratio` alone, and the "calibrated" rule also `alpha`. The columns that end in
    "_outliers" are the fractions whose evidence depends on the decisive cells. "adequacy" is the `GammaAdequacy` of
    the data set or group, or None if the fit has no patterns.
    """
    rows = []
    for dataset_name, fit in fits.items():
        is_detected = is_counted(fit["detection_rate"], min_detection)
        adequacies = {
            group: GammaAdequacy.from_columns(fit, min_detection, group) if fit.has_patterns else None
            for group in resolve_group_indices(fit.group_parts, groups)
        }
        n_genes = is_detected.sum(axis=0)
        labels = [": ".join(filter(None, (dataset_name, group))) for group in fit.groups]
        for model in (model for model in fit.models if FAMILIES[model].null_model):
            log_ratio = fit.compute_log_ratio(model)
            pvalues = fit[f"pval_{model}"]
            passes_calibrated = is_strong_evidence(log_ratio, pvalues, min_ratio, alpha)
            passes_paper = is_strong_evidence(log_ratio, pvalues, min_ratio, 1)
            is_outlier_driven = _is_outlier_driven(fit, model)
            masks = (
                passes_calibrated,
                passes_paper,
                passes_calibrated & is_outlier_driven,
                passes_paper & is_outlier_driven,
            )
            fractions = np.column_stack([(mask & is_detected).sum(axis=0) / np.maximum(n_genes, 1) for mask in masks])
            rows += [
                (model, labels[group], n_genes[group], adequacy, *fractions[group])
                for group, adequacy in adequacies.items()
            ]
    if not rows:
        raise InputError(t"The fit in {Parameter('adata')} has only the point mass, so there are no models to compare.")
    return pd.DataFrame(rows, columns=SUPPORT_COLUMNS)


def _is_outlier_driven(fit: SingleGeneFit, model: str) -> Bools:
    """Return a genes x groups mask of where the verdict without the decisive cells is simpler than `model`."""
    if not fit.has_patterns:
        return np.zeros(fit["n_cells"].shape, bool)
    return fit["model_without_outliers"] < VERDICTS.index(model)


def make_support_legend(
    table: pd.DataFrame, min_ratio: float = STRONG_RATIO, alpha: float = STRONG_PVALUE
) -> dict[str, Any]:
    """Return the legend handles of the bars by label."""
    handles = {
        f"calibrated: ratio ≥ {min_ratio:g} and p ≤ {alpha:g}": Patch(color=RULE_COLORS["calibrated"]),
        f"{PAPER_AUTHORS}: ratio ≥ {min_ratio:g}": Patch(color=RULE_COLORS["paper"]),
    }
    if table["paper_outliers"].any():
        handles["rests on three cells or fewer"] = Patch(facecolor=GRAY, **OUTLIER_HATCH_STYLE)
    return handles


def draw_pooled_support(ax: Axes, table: pd.DataFrame) -> None:
    """Draw the bars of all models of one data set or group in one panel."""
    _draw_bars(ax, table, [format_model_test(model, " ") for model in table["model"]])
    if adequacy := table["adequacy"].iloc[0]:
        ax.set_title(fill(adequacy.format_summary(), TITLE_WIDTH), fontsize="medium")
    else:
        ax.set_title(f"models, in {table['n_genes'].iloc[0]:,} genes")


def draw_support_by_label(axes: Sequence[Axes], table: pd.DataFrame) -> None:
    """Draw a panel for each model, with bars for each data set or group."""
    for ax, (model, rows) in zip(axes, table.groupby("model", sort=False), strict=True):
        _draw_bars(ax, rows, [wrap_label(label, 30) for label in rows["label"]])
        ax.set_title(format_model_test(model, "\n"), fontsize="medium")
        # The panels share the tick labels of the first, unless the data sets have different models.
        ax.tick_params(labelleft=ax is axes[0] or len(rows) * len(axes) != len(table))
    _annotate_adequacies(axes[-1], rows["adequacy"].tolist())


def _annotate_adequacies(ax: Axes, adequacies: Sequence[GammaAdequacy | None]) -> None:
    """Write each row's fractions of genes that need more than Gamma, as a column to the right of `ax`."""
    style: dict[str, Any] = {"xytext": (6, 0), "textcoords": "offset points", "fontsize": "small"}
    if any(adequacies):
        ax.annotate(
            "need more than\nGamma (without\noutlier cells)", (1, 1), xycoords="axes fraction", va="bottom", **style
        )
    for row, adequacy in enumerate(adequacies):
        if adequacy and adequacy.n_units:
            text = f"{adequacy.fraction:.1%} ({adequacy.fraction_without_outliers:.1%})"
            ax.annotate(text, (1, row), xycoords=("axes fraction", "data"), va="center", **style)


def _draw_bars(ax: Axes, table: pd.DataFrame, labels: Sequence[str]) -> None:
    """Draw a bar for each rule in each row of `table`, with one annotation per row."""
    for offset, (rule, color) in zip((-0.2, 0.2), RULE_COLORS.items(), strict=True):
        bars = ax.barh(np.arange(len(table)) + offset, table[rule], 0.4, color=color)
        for bar, hatch_width in zip(bars, table[f"{rule}_outliers"], strict=True):
            origin = (bar.get_width() - hatch_width, bar.get_y())
            ax.add_patch(Rectangle(origin, hatch_width, bar.get_height(), fill=False, **OUTLIER_HATCH_STYLE))
    for row, (calibrated, paper) in enumerate(zip(table["calibrated"], table["paper"], strict=True)):
        text = " / ".join(dict.fromkeys(f"{fraction:.1%}" for fraction in (calibrated, paper)))
        ax.annotate(text, (paper, row), (3, 0), textcoords="offset points", va="center", fontsize="x-small")
    x_limit = 1.6 * max(table["paper"].max(), 0.01)
    ax.set_yticks(range(len(table)), labels)
    ax.set(xlim=(0, x_limit), ylim=(len(table) - 0.4, -0.6), xlabel="genes with strong evidence")
    ticks = [tick for tick in MaxNLocator(4).tick_values(0, x_limit) if tick <= min(x_limit, 1)]
    ax.set_xticks(ticks, [f"{100 * tick:g}%" for tick in ticks])
