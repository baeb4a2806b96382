"""The report's section on the comparison between groups."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ... import pl
from ..._anndata.results.group_comparison import GroupComparison
from ..._anndata.storage.keys import ResultKey
from ..._core.arrays import to_string_list
from ..._inference.groups.responses import RESPONSES, compute_effect_sizes
from ..._inference.groups.shapes import SHAPES
from ..._inference.thresholds import FALSE_DISCOVERY_RATE
from .columns import COMPARISON_COLUMNS, Column
from .images import to_data_url
from .tables import format_categories, serialize_table

MAX_COMPARISON_TABLE_BYTES = 1_200_000
MAX_PLOTTED_CONTRASTS = 2
MAX_LISTED_GENES = 4
DPI = 130
LABEL_COLUMNS = ("response", "response_shape", "reason", "confounder")
# These replace the descriptions of `RESPONSES` and `COMPARISON_COLUMNS`, which are for a difference between groups.
TREND_RESPONSES = {"up": "The mean is higher at higher values.", "down": "The mean is lower at higher values."}
INTERACTION_RESPONSES = {
    "up": "The mean rises more, or falls less, than in the label that it is compared with.",
    "down": "The mean falls more, or rises less, than in the label that it is compared with.",
    "variability_only": "The change in variability differs between the labels, and that in the mean is not shown to.",
    "no_change_found": "No change is shown to differ between the labels.",
}
TREND_COLUMNS = {
    "contrast": Column("Comparison", "category", "The column of the trend, and the cells in which it is tested."),
    "log2fc": Column("Change in mean", "number", "In log2 per unit: 1 is a doubling with each unit."),
    "detected_reference": Column("Detected at low values", "fraction", "The share of cells with at least one count."),
    "detected_group": Column("Detected at high values", "fraction", "The same, in the upper half of the samples."),
    "mean_reference": Column("Mean at low values", "number", "Mean expression, as counts in a cell of median depth."),
    "mean_group": Column("Mean at high values", "number", "The same, in the upper half of the samples."),
}
INTERACTION_COLUMNS = {
    "log2fc": Column("Difference of changes", "number", "In log2: 1 is twice the fold change of the other label."),
}


def build_comparison_section(
    adata: AnnData, condition_key: str, response_table: pd.DataFrame, gene_symbols: str | None
) -> dict[str, Any]:
    """Summarize each contrast, plot those with the most changes, and list the genes with significant changes first."""
    comparison = GroupComparison(adata, ResultKey(None, condition_key))
    is_significant = np.fmin(response_table["qval_mean"], response_table["qval_variability"]) < FALSE_DISCOVERY_RATE
    row_order = np.lexsort([-compute_effect_sizes(response_table), ~is_significant])
    table = response_table.assign(
        contrast=pd.Categorical.from_codes(response_table.index % len(comparison.groups), comparison.groups),
        **{name: format_categories(response_table[name]) for name in LABEL_COLUMNS if name in response_table},
    ).iloc[row_order]
    contrasts = {label: _summarize_contrast(rows) for label, rows in table.groupby("contrast", observed=True)}
    change_counts = {
        label: summary["n_up"] + summary["n_down"] for label, summary in contrasts.items() if summary["n_tested"]
    }
    plotted_contrasts = sorted(change_counts, key=lambda label: -change_counts[label])[:MAX_PLOTTED_CONTRASTS]
    image_url = _render_contrasts(adata, condition_key, plotted_contrasts, gene_symbols) if plotted_contrasts else None
    descriptions = RESPONSES.copy()
    columns = COMPARISON_COLUMNS.copy()
    if comparison.is_trend:
        descriptions |= TREND_RESPONSES
        columns |= TREND_COLUMNS
    if comparison.interaction:
        descriptions |= INTERACTION_RESPONSES
        columns |= INTERACTION_COLUMNS
        table = table.drop(columns=table.filter(regex="^(mean|detected)_").columns)  # they pool both labels
    return {
        "condition_key": condition_key,
        "reference": comparison.reference,
        "has_pooled_reference": comparison.has_pooled_reference,
        "is_trend": comparison.is_trend,
        "interaction": comparison.interaction,
        "interaction_reference": comparison.interaction_reference,
        "warning_messages": comparison.warning_messages,
        "replicate_key": to_string_list(comparison.params["replicate_key"]),
        "within": to_string_list(comparison.params["within"]),
        "covariates": to_string_list(comparison.params["covariates"]),
        "fdr": FALSE_DISCOVERY_RATE,
        "contrasts": contrasts,
        "responses": _count_labels(response_table["response"], descriptions),
        "shapes": _count_labels(response_table["response_shape"], SHAPES),
        "n_tested_contrasts": len(change_counts),
        "n_plotted_contrasts": len(plotted_contrasts),
        "image_url": image_url,
        "table": serialize_table(table, columns, MAX_COMPARISON_TABLE_BYTES, is_significant.sum()),
    }


def _count_labels(labels: pd.Series, descriptions: dict[str, str]) -> dict[str, tuple[int, str]]:
    """Return the count and the description of each label that occurs."""
    counts = labels.value_counts()
    return {name: (counts[name], description) for name, description in descriptions.items() if counts[name]}


def _summarize_contrast(rows: pd.DataFrame) -> dict[str, Any]:
    """Return the first row, for its numbers of cells and replicates, with the numbers of changed genes."""
    mean_changes = rows[rows["qval_mean"] < FALSE_DISCOVERY_RATE]
    return rows.iloc[0].to_dict() | {
        "n_tested": rows["pval_mean"].count(),
        "n_up": (mean_changes["log2fc"] > 0).sum(),
        "n_down": (mean_changes["log2fc"] < 0).sum(),
        "n_spread_changes": (rows["qval_variability"] < FALSE_DISCOVERY_RATE).sum(),
        "top_genes": mean_changes["gene"].head(MAX_LISTED_GENES).tolist(),
    }


def _render_contrasts(adata: AnnData, condition_key: str, contrasts: list[str], gene_symbols: str | None) -> str:
    figure: Any = pl.group_comparison(
        adata, condition_key, groups=contrasts, gene_symbols=gene_symbols, return_fig=True
    )
    return to_data_url(figure, DPI)
