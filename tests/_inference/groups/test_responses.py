"""The rules of `response` and `marker_score`, on tables with known values."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from sc_poisson._inference.groups.responses import add_response_columns, compute_effect_sizes


def make_table(mean_reference, mean_group, log2fc_shrunk, **columns):
    defaults = {"log2fc": 1.1 * np.asarray(log2fc_shrunk), "qval_mean": 0.001, "qval_variability": 0.5}
    table = pd.DataFrame({"log2fc_shrunk": np.atleast_1d(log2fc_shrunk)})
    return table.assign(mean_reference=mean_reference, mean_group=mean_group, **defaults | columns)


@pytest.mark.parametrize(
    ("mean_reference", "mean_group", "log2fc_shrunk", "is_switch"),
    [
        (0.0, 0.05, 2.0, True),  # no counts in one arm, at any fold change
        (0.01, 0.5, 5.0, True),
        (0.01, 0.11, 3.1, False),  # tenfold only before shrinkage
        (0.9, 90.0, 6.6, False),  # most cells of the lower arm have a count
    ],
)
def test_switch_needs_an_arm_that_is_off(mean_reference, mean_group, log2fc_shrunk, is_switch):
    table = make_table([mean_reference, mean_group], [mean_group, mean_reference], [log2fc_shrunk, -log2fc_shrunk])
    expected = ["switched_on", "switched_off"] if is_switch else ["up", "down"]
    assert add_response_columns(table)["response"].tolist() == expected
    assert add_response_columns(table, is_group_difference=False)["response"].tolist() == ["up", "down"]


def test_response_without_a_significant_mean_has_no_direction():
    table = make_table(0.0, 5.0, [6.0] * 3, qval_mean=[np.nan, 0.05, 0.05], qval_variability=[np.nan, np.nan, 0.01])
    assert add_response_columns(table)["response"].tolist() == ["not_tested", "no_change_found", "variability_only"]


def test_marker_score_needs_both_a_fold_change_and_detection():
    genes = pd.DataFrame(
        {
            "specific": (6.0, 0.9, 0.05),
            "ambient": (5.0, 1.0, 1.0),
            "moderate": (2.0, 0.5, 0.1),
            "one_cell": (7.0, 0.01, 0.0),
            "housekeeping": (0.7, 1.0, 0.99),
            "absent": (-6.0, 0.05, 0.9),
        },
        ["log2fc_shrunk", "group", "reference"],
    ).T
    table = make_table(
        1.0,
        1.0,
        genes["log2fc_shrunk"].to_numpy(),
        detected_group=genes["group"].to_numpy(),
        detected_reference=genes["reference"].to_numpy(),
    )
    scores = add_response_columns(table)["marker_score"]
    assert (scores.diff().dropna() < 0).all()
    assert scores.iloc[-1] == -scores.iloc[0]
    assert add_response_columns(table, is_group_difference=False)["marker_score"].isna().all()


def test_result_without_shrunken_fold_changes_is_ranked_by_lower_bound():
    table = pd.DataFrame({"log2fc": [2.0, -2.0], "log2fc_se": [0.5, 0.1]})
    assert compute_effect_sizes(table).tolist() == pytest.approx(stats.norm.ppf(0.025, 2, [0.5, 0.1]))
