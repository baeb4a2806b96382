"""The direction of each change between groups, and the scores that rank genes. All derive from stored columns."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from ..._core.types import Floats
from ..thresholds import FALSE_DISCOVERY_RATE
from .moderation import NORMAL_CRITICAL_VALUE
from .shapes import SHAPES

# A gene is off in an arm below this mean count in a cell of median depth.
MAX_OFF_MEAN = 0.25
MIN_SWITCH_FOLD = 10
# In `marker_score`, the detection rate of the lower arm is capped at this multiple of the ratio of the means.
MAX_BACKGROUND_RATIO = 2.0

# The responses, with their descriptions for the report.
RESPONSES = {
    "up": "The mean rises.",
    "down": "The mean falls.",
    "switched_on": "It rises from no counts at all, or at least tenfold from nearly none.",
    "switched_off": "It falls to no counts at all, or at least tenfold to nearly none.",
    "variability_only": "Cells differ more, or less, from each other, and the mean is not shown to change.",
    "no_change_found": "Neither the mean nor the variability is shown to change.",
    "not_tested": "Too few counts or replicates for a test.",
}
SWITCH_RESPONSES = ["switched_on", "switched_off"]
MEAN_CHANGE_RESPONSES = ["up", "down", *SWITCH_RESPONSES]


def add_response_columns(table: pd.DataFrame, *, is_group_difference: bool = True) -> pd.DataFrame:
    """Return the stored `table` with `response`, `response_shape` as labels, and `marker_score`.

    Without `is_group_difference`, as for a trend or an interaction, `log2fc` is not the ratio of two means. Then no
    gene is a switch or a marker.
    """
    table = table.copy(deep=False)
    shape_codes = table.pop("response_shape") if "response_shape" in table else np.full(len(table), np.nan)
    shapes = pd.Categorical.from_codes(np.nan_to_num(shape_codes, nan=-1).astype(np.int64), list(SHAPES))
    column_index = table.columns.get_loc("log2fc")
    table.insert(column_index, "response", classify_responses(table, is_group_difference=is_group_difference))
    table.insert(column_index + 1, "response_shape", shapes)
    if "detected_group" in table:
        scores = compute_marker_scores(table) if is_group_difference else np.nan
        table.insert(table.columns.get_loc("detected_group"), "marker_score", scores)
    return table


def classify_responses(table: pd.DataFrame, *, is_group_difference: bool = True) -> pd.Categorical:
    """Return the response of each row of a table of tests."""
    is_increase = table["log2fc"] > 0
    is_mean_unchanged = table["qval_mean"] >= FALSE_DISCOVERY_RATE
    lower_mean = table["mean_reference"].where(is_increase, table["mean_group"])
    is_large = compute_effect_sizes(table) >= np.log2(MIN_SWITCH_FOLD)
    is_switch = is_group_difference & ((lower_mean == 0) | (is_large & (lower_mean < MAX_OFF_MEAN)))
    conditions = {
        "not_tested": table["qval_mean"].isna(),
        "variability_only": is_mean_unchanged & (table["qval_variability"] < FALSE_DISCOVERY_RATE),
        "no_change_found": is_mean_unchanged,
        "switched_on": is_switch & is_increase,
        "switched_off": is_switch,
        "up": is_increase,
    }
    names = list(RESPONSES)
    codes = np.select(list(conditions.values()), [names.index(name) for name in conditions], names.index("down"))
    return pd.Categorical.from_codes(codes, names)


def compute_effect_sizes(table: pd.DataFrame | Mapping[str, Floats]) -> Floats:
    """Return |log2fc_shrunk|, by which genes are ranked. For results without it, the lower bound of |log2fc|."""
    if "log2fc_shrunk" in table:
        return np.abs(np.asarray(table["log2fc_shrunk"]))
    return np.asarray(np.abs(table["log2fc"]) - NORMAL_CRITICAL_VALUE * table["log2fc_se"])


def compute_marker_scores(table: pd.DataFrame) -> Floats:
    """Return `log2fc_shrunk` times the excess detection rate of the arm with the higher mean.

    Ambient RNA or deep sequencing can put a count of a strong marker in every cell, hence the cap on the lower rate.
    """
    effect_sizes = compute_effect_sizes(table)
    signs = np.sign(table["log2fc"].to_numpy())
    detection_rates = table[["detected_reference", "detected_group"]].to_numpy().T
    lower_rates, higher_rates = np.where(signs > 0, detection_rates, detection_rates[::-1])
    background_rates = np.minimum(lower_rates, MAX_BACKGROUND_RATIO * np.exp2(-effect_sizes))
    return np.asarray(signs * effect_sizes * np.maximum(higher_rates - background_rates, 0))
