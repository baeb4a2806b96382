"""An edit of `obs["poisson_size_factor"]` is either used or raises an error, and is never ignored or overwritten."""

from functools import partial

import numpy as np
import pytest
from helpers import assert_input_error, round_trip, to_dense
from public import call_function, make_input, make_small_adata, needs_stored_result, run_for_functions_with

import sc_poisson as scp
from sc_poisson._core.hints import Hint

COLUMN = "poisson_size_factor"
# These two neither write size factors nor use the cells' depths.
INDEPENDENT_FUNCTIONS = ("pp.recover_counts", "tl.measurement_dispersion")


def edit_column(adata, column=COLUMN):
    edited = adata.obs[column].to_numpy() * np.linspace(1, 3, adata.n_obs)
    adata.obs[column] = edited
    return edited


def assert_edit_error(adata, function=scp.tl.compare_models, column=COLUMN, **options):
    hint = Hint.PASS_EDITED_SIZE_FACTORS
    assert_input_error(adata, function, parameter="size_factors", hint=hint, values=[column], **options)


@pytest.fixture
def annotated_adata():
    """Small data with the size factor column."""
    adata = make_small_adata()
    scp.pp.size_factors(adata)
    return adata


@run_for_functions_with("layer", where=lambda name: name not in INDEPENDENT_FUNCTIONS)
def test_every_function_that_reads_counts_raises_on_an_edit(name, annotated_adata):
    input_adata = make_input(name) if needs_stored_result(name) else annotated_adata
    edit_column(input_adata)
    assert_edit_error(input_adata, partial(call_function, name))


@run_for_functions_with("size_factors", "key_added")
def test_an_edit_is_preserved_when_passed_or_under_another_key(name, annotated_adata):
    edited = edit_column(annotated_adata)
    for options in ({"size_factors": COLUMN}, {"key_added": "k"}):
        call_function(name, annotated_adata, **options)
        np.testing.assert_array_equal(annotated_adata.obs[COLUMN], edited)
    assert_edit_error(annotated_adata)


def test_a_multi_gene_prior_raises_only_on_an_edit_under_its_key(annotated_adata):
    call_function("tl.low_rank", annotated_adata, key_added="k")
    edit_column(annotated_adata)
    scp.tl.posterior_mean(annotated_adata, model="low_rank", key="k")
    edit_column(annotated_adata, f"k_{COLUMN}")
    assert_edit_error(annotated_adata, scp.tl.posterior_mean, f"k_{COLUMN}", model="low_rank", key="k")


@pytest.mark.parametrize("suffix", [None, "h5ad", "zarr"])
def test_a_passed_edit_is_used_and_is_still_detected_in_a_saved_subset(annotated_adata, suffix, tmp_path):
    edited = edit_column(annotated_adata)
    cells = [20, 3, 11, 7]
    scp.tl.compare_models(annotated_adata, models="gamma", size_factors=COLUMN)
    np.testing.assert_allclose(
        annotated_adata.var["point_mean"], to_dense(annotated_adata.X).sum(axis=0) / edited.sum()
    )
    subset = annotated_adata[cells, 1:4].copy()
    subset = round_trip(subset, tmp_path, suffix) if suffix else subset
    scp.tl.posterior_mean(subset, model="gamma", target_sum=1)
    shape = 1 / subset.var["gamma_dispersion"].to_numpy()
    mean = subset.var["gamma_mean"].to_numpy()
    expected = (to_dense(subset.X) + shape) / (edited[cells, None] + shape / mean)
    np.testing.assert_allclose(subset.layers["posterior_mean"], expected, rtol=1e-4)
    assert_edit_error(subset)
    edit_column(subset)
    assert_edit_error(subset, scp.tl.posterior_mean, model="gamma")


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_an_unedited_column_is_replaced(annotated_adata, suffix, tmp_path):
    subset = round_trip(annotated_adata[::-2].copy(), tmp_path, suffix)
    subset.obs[COLUMN] = subset.obs[COLUMN].astype(np.float32)
    size_factors = np.arange(1.0, 13)
    scp.tl.compare_models(subset, models="point", size_factors=size_factors)
    np.testing.assert_array_equal(subset.obs[COLUMN], size_factors)


@pytest.mark.parametrize("change", [lambda s: s.mask(s.index == "5", s * 1.001), lambda s: s.astype(str)])
def test_any_edit_raises_until_the_column_is_deleted(annotated_adata, change):
    annotated_adata.obs[COLUMN] = change(annotated_adata.obs[COLUMN])
    assert_edit_error(annotated_adata, scp.pp.size_factors)
    del annotated_adata.obs[COLUMN]
    scp.pp.size_factors(annotated_adata)
    np.testing.assert_array_equal(annotated_adata.obs[COLUMN], annotated_adata.obs["total_counts"])


def test_a_column_created_by_the_user_counts_as_an_edit():
    adata = make_small_adata()
    adata.obs[COLUMN] = 1.0
    assert_edit_error(adata)
