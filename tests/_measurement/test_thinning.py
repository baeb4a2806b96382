"""Binomial thinning, and the comparison of models on the held-out counts."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_input_error
from oracles import zinb_logpmf
from planted import MODELS, simulate_low_rank
from scipy import stats

import sc_poisson as scp
from sc_poisson._inference.multi_gene import held_out

pytestmark = pytest.mark.usefixtures("allow_small_panels")


def test_training_and_test_counts_sum_to_the_input_and_are_binomial():
    adata = simulate_low_rank(300, 40)
    scp.pp.thin(adata, 0.3, rng=0)
    x, train, test = (matrix.toarray() for matrix in (adata.X, adata.layers["train"], adata.layers["test"]))
    np.testing.assert_array_equal(train + test, x)
    np.testing.assert_array_equal(adata.obs["train_total_counts"], train.sum(axis=1))
    np.testing.assert_array_equal(adata.obs["test_total_counts"], test.sum(axis=1))
    jitter = np.random.default_rng(1).random(x.shape)
    quantiles = stats.binom.cdf(train - 1, x, 0.3) + jitter * stats.binom.pmf(train, x, 0.3)
    assert stats.kstest(quantiles.ravel(), "uniform").pvalue > 0.01


def test_totals_including_absent_genes_are_thinned_and_other_size_factors_are_scaled():
    adata = simulate_low_rank(300)
    absent_totals = np.arange(300) + 500
    adata.obs["total_counts"] = np.ravel(adata.X.sum(axis=1)) + absent_totals
    scp.pp.thin(adata, 0.3, rng=0)
    absent_training_totals = adata.obs["train_total_counts"] - np.ravel(adata.layers["train"].sum(axis=1))
    assert (
        stats.kstest((absent_training_totals - 0.3 * absent_totals) / np.sqrt(0.21 * absent_totals), "norm").pvalue
        > 0.01
    )
    scp.pp.thin(adata, 0.3, size_factors="size", key_added="k", rng=0)
    np.testing.assert_allclose(adata.obs["k_test_total_counts"], 0.7 * adata.obs["size"])


def test_thin_raises_on_invalid_arguments():
    adata = simulate_low_rank()
    assert_input_error(adata, scp.pp.thin, parameter="fraction", values=[1], fraction=1)
    scp.pp.thin(adata, rng=0)
    # The output would overwrite the input.
    assert_input_error(adata, scp.pp.thin, parameter="layer", values=["train"], layer="train")


def test_score_includes_every_entry(monkeypatch):
    """Rank-one NMF has a closed form. One gene and one cell have no training counts."""
    adata = simulate_low_rank(20, 8)
    parts = []
    original_split = held_out.split_counts

    def split_and_erase(*args, **kwargs):
        training, test = original_split(*args, **kwargs)
        for row, column in ((slice(None), 0), (0, slice(None))):
            training.counts[row, column] *= 0
        training.counts.eliminate_zeros()
        training.size_factors[:] = np.ravel(training.counts.sum(axis=1))
        parts.extend([training, test])
        return training, test

    monkeypatch.setattr(held_out, "split_counts", split_and_erase)
    scp.tl.compare_low_rank(adata, 1, models={"m": {**MODELS["nmf"], "penalty": 0}}, n_splits=1, rng=0)
    train, test = (part.counts.toarray() for part in parts)
    assert test[:, 0].any()
    assert test[0].any()
    means = np.maximum(np.outer(parts[1].size_factors, train.sum(axis=0) / train.sum()), 1e-8)
    (score,) = adata.uns["compare_low_rank"]["scores"]["loglik"]
    assert score == pytest.approx(zinb_logpmf(test, means).mean(), rel=1e-6)


def test_splits_do_not_depend_on_the_other_models():
    adata = simulate_low_rank(15, 6)
    fast_settings = {"noise": None, "max_iter": 2}
    single_model, two_models = (
        scp.tl.compare_low_rank(adata, 1, models=models, n_splits=2, rng=0, copy=True).uns["compare_low_rank"]
        for models in ({"b": fast_settings}, {"a": {"max_iter": 2}, "b": fast_settings})
    )
    pd.testing.assert_frame_equal(
        single_model["scores"], two_models["scores"].query("model == 'b'").reset_index(drop=True)
    )
    assert single_model["scores"]["loglik"].nunique() == 2


@pytest.mark.compiled
@pytest.mark.parametrize("name", ["nmf", "nb_glmpca"])
def test_selects_the_simulated_model_and_rank(name):
    adata = simulate_low_rank(300, 60, 3, **MODELS[name])
    scp.tl.compare_low_rank(adata, [1, 3, 12], n_splits=1, size_factors="size", rng=0)
    result = adata.uns["compare_low_rank"]
    assert (result["best_model"], result["best_n_comps"]) == (name, 3)


def test_default_models_allow_batches():
    adata = simulate_low_rank(12, 5)
    scp.tl.compare_low_rank(adata, 1, batch_key="batch", mask_var=np.arange(5) > 0, n_splits=1, rng=0)
    assert adata.uns["compare_low_rank"]["scores"]["model"].tolist() == ["glmpca", "nb_glmpca"]


@pytest.mark.parametrize(
    ("options", "parameter", "values"),
    [
        ({"models": "pca"}, "models", ["pca"]),
        ({"models": []}, "models", []),
        ({"models": {"m": {"rate": 1}}}, "models", ["m", "rate"]),
        ({"models": "nmf", "batch_key": "batch"}, "link", ["log"]),
        ({"n_comps": [2, 0]}, "n_comps", [0]),
        ({"n_comps": [2, 50]}, "n_comps", [50, 10]),
        ({"n_splits": 0}, "n_splits", [0]),
        ({"fraction": 1e-12}, "fraction", [1e-12]),  # no training counts remain
    ],
)
def test_compare_low_rank_raises_on_invalid_arguments(options, parameter, values):
    assert_input_error(
        simulate_low_rank(), scp.tl.compare_low_rank, parameter=parameter, values=values, **options, rng=0
    )
