"""Missing labels, variant spellings and numeric labels."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import raises_input_error

from sc_poisson._anndata.inputs.columns import read_numeric_column
from sc_poisson._anndata.inputs.design import format_group_label, read_covariate, read_factor
from sc_poisson._anndata.inputs.labels import R_INTEGER_NA, is_missing_label, normalize_labels
from sc_poisson._core.hints import Hint


def make_adata(labels):
    return ad.AnnData(obs=pd.DataFrame({"arm": labels}).rename(index=str))


def read_arms(labels, cell_mask=True):
    return read_factor(make_adata(labels), "arm", np.broadcast_to(cell_mask, len(labels)), parameter="groupby")


@pytest.mark.parametrize("dtype", [object, "str", "category"])
def test_missing_notations_are_null_and_similar_words_are_labels(dtype):
    missing = [None, "", " ", " n/a", "#N/A", "nan"]
    present = ["None", "null", "Na", "-", "0"]
    labels = pd.Series(missing + present, dtype=dtype)
    expected = [True] * len(missing) + [False] * len(present)
    assert is_missing_label(labels).tolist() == expected
    assert normalize_labels(labels).dropna().tolist() == present
    assert (read_arms(labels).codes < 0).tolist() == expected


@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize(
    "variant", ["tr\u00e8s\u00a0haut", "tre\u0300s haut", " tr\u00e8s haut\t", "\ufefftr\u00e8s haut"]
)
def test_labels_that_are_displayed_identically_are_merged(variant, dtype, caplog):
    labels = pd.Series(["bas", variant, "tr\u00e8s haut", "tr\u00e8s haut"], dtype=dtype)
    factor = read_arms(labels)
    assert factor.labels == ["bas", "tr\u00e8s haut"]
    assert factor.codes.tolist() == [0, 1, 1, 1]
    assert repr(variant) in caplog.text
    assert format_group_label(variant, factor.labels) == "tr\u00e8s haut"
    assert normalize_labels(labels).tolist() == ["bas", *["tr\u00e8s haut"] * 3]


@pytest.mark.parametrize("labels", [["Stim", "stim"], ["1 \u00b5M", "1 \u03bcM"]])
def test_look_alike_labels_raise_unless_ordered_or_unselected(labels):
    with raises_input_error("groupby", values=["arm", *labels]):
        read_arms(labels)
    assert read_arms(pd.Categorical(labels, labels, ordered=True)).labels == labels
    assert read_arms(labels, [False, True]).labels == labels[1:]


@pytest.mark.parametrize("dtype", ["int32", "int64", "Int32", "float32", "float64"])
def test_r_integer_na_is_missing(dtype):
    column = pd.Series([3, R_INTEGER_NA, 5], dtype=dtype)
    adata = make_adata(column)
    np.testing.assert_array_equal(read_numeric_column(adata, "obs", "arm"), [3, np.nan, 5])
    assert read_arms(column).labels == [str(column[0]), str(column[2])]
    with raises_input_error("covariates", Hint.EXCLUDE_INCOMPLETE_CELLS, ["arm", 1]):
        read_covariate(adata, "arm", np.ones(3, bool))


def test_na_is_a_group_but_not_a_replicate():
    labels = ["EU", "NA"]
    assert read_arms(labels).labels == labels
    assert read_factor(make_adata(labels), "arm", np.ones(2, bool), parameter="replicate_key").codes.tolist() == [0, -1]


def test_integers_match_floats_with_the_same_value():
    assert format_group_label(0, ["0.0", "10.0"]) == "0.0"
    assert format_group_label((1.0, "a"), ["1 | b", "1 | a"]) == "1 | a"
    assert format_group_label(0, ["0.0", "0"]) == "0"
    assert format_group_label("1.10", ["1.1", "1.0"]) == "1.10"
