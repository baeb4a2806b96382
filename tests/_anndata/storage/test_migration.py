"""Results saved by each format version are still read completely. The files in formats/ are never rewritten."""

from pathlib import Path

import anndata as ad
import numpy as np
import oracles
import pytest
from formats.write_version_1 import read_everything
from helpers import MODELS, VERDICT, assert_input_error, round_trip

import sc_poisson as scp
from sc_poisson._core.hints import Hint

FORMATS_DIRECTORY = Path(__file__).parents[2] / "formats"


@pytest.fixture
def saved_adata():
    return ad.read_h5ad(FORMATS_DIRECTORY / "version_1.h5ad")


@pytest.fixture
def all_results_adata():
    return ad.read_h5ad(FORMATS_DIRECTORY / "version_1_every_kind.h5ad")


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_readers_return_the_saved_outputs(all_results_adata, suffix, tmp_path):
    expected = all_results_adata.uns.pop("expected")
    actual = read_everything(round_trip(all_results_adata, tmp_path, suffix), VERDICT)
    assert set(actual) == set(expected)
    # That fit excluded the first gene, which is now regressed on its factors.
    actual["zinb"] = actual["zinb"][:, 1:]
    expected["zinb"] = expected["zinb"][:, 1:]
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], rtol=1e-3, atol=1e-9, err_msg=name)


def test_a_subset_is_readable_and_a_concatenation_raises(all_results_adata, saved_adata):
    scp.tl.posterior_mean(subset := all_results_adata[5:, [4, 2]].copy(), model=VERDICT, key="k", key_added="new")
    expected = all_results_adata.uns["expected"]["k"][5:, [4, 2]]
    np.testing.assert_allclose(subset.layers["new_posterior_mean"], expected, rtol=1e-4)
    concatenated = ad.concat(
        [saved_adata, ad.AnnData(saved_adata.X, var=saved_adata.var[[]])],
        join="outer",
        merge="first",
        uns_merge="first",
        index_unique="_",
    )
    assert_input_error(
        concatenated, scp.get.model_comparison, hint=Hint.RERUN_TOOL, values=["compare_models", "several results"]
    )


def test_a_refit_removes_the_saved_fit_and_its_goodness_tests(all_results_adata):
    scp.tl.compare_models(all_results_adata, models="gamma", layer="train", key_added="k")
    assert not [name for name in [*all_results_adata.var, *all_results_adata.uns] if name.startswith("tests_")]
    assert {name for name in all_results_adata.varm if name.startswith("k_")} == {
        "k_compare_models",
        "k_compare_models_stamp",
        "k_fraction_expressing_by_type",
    }
    assert "gof_pval_by_type+batch" in all_results_adata.var


def test_distributions_have_their_saved_likelihoods(saved_adata):
    table = scp.get.model_comparison(saved_adata)
    assert table["expression_model"].tolist()[:3] == saved_adata.var["expression_model"].tolist()[:3]
    for model in [*MODELS, "point_expfam"]:
        g = scp.get.expression_model(saved_adata, 1, model)
        loglik = oracles.loglik(g, oracles.read_counts(saved_adata, 1), saved_adata.obs["s"].to_numpy())
        assert loglik == pytest.approx(saved_adata.var[f"loglik_{model}"].iloc[1], abs=0.01)


@pytest.mark.parametrize(
    ("layer", "options"),
    [
        ("posterior_mean", {"model": VERDICT}),
        ("posterior_mean_by_type", {"model": VERDICT, "groupby": "type"}),
        ("low_rank_posterior_mean", {"model": "low_rank", "key_added": "low_rank"}),
        ("autoencoder_posterior_mean", {"model": "autoencoder", "key_added": "autoencoder"}),
    ],
)
def test_posteriors_equal_the_saved_layers(saved_adata, layer, options):
    expected = saved_adata.layers.pop(layer)
    scp.tl.posterior_mean(saved_adata, **options)
    np.testing.assert_allclose(saved_adata.layers[layer], expected, rtol=1e-3)


def test_tables_and_plots_read_saved_results(saved_adata):
    assert (
        scp.get.fraction_expressing(saved_adata)["upper"].tolist()
        == saved_adata.var["fraction_expressing_upper"].tolist()
    )
    assert scp.get.coefficients(saved_adata, "type")["term"].unique().tolist() == ["batch[y]", "batch[z]", "z"]
    for plot in (scp.pl.goodness_of_fit, scp.pl.measurement_dispersion, scp.pl.compare_low_rank, scp.pl.convergence):
        assert plot(saved_adata, return_fig=True).axes[0].has_data()
