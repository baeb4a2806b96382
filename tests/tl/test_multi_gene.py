"""The effects of the multi-gene tools' parameters."""

import numpy as np
import pytest
from helpers import assert_input_error, compiled
from oracles import zinb_logpmf
from planted import MODELS, compute_reference_loglik, simulate_low_rank
from public import call_function, make_small_adata

import sc_poisson as scp
from sc_poisson._inference.multi_gene import held_out

RANK_ONE = {"m": {**MODELS["nmf"], "penalty": 0}}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def compute_held_out_scores(adata, **options):
    scp.tl.compare_low_rank(adata, 1, **{"size_factors": "size", "n_splits": 1, **options})
    return adata.uns["compare_low_rank"]["scores"]


@compiled
@pytest.mark.parametrize("fraction", [0.2, 0.9])
def test_the_score_is_the_log_likelihood_of_held_out_counts(fraction):
    adata = simulate_low_rank(1000, 20, 1, link="identity")
    rng = np.random.default_rng(1)
    scores = compute_held_out_scores(adata, models=RANK_ONE, fraction=fraction, n_splits=3)
    means = (1 - fraction) * adata.obs[["size"]].to_numpy() * adata.layers["expression"]
    assert scores["split"].tolist() == [0, 1, 2]
    # Each cell's depth is fitted too, which costs it half a unit, times the ratio of test to training molecules.
    expected = zinb_logpmf(rng.poisson(means), means).mean() - (1 - fraction) / fraction / 2 / adata.n_vars
    np.testing.assert_allclose(scores["loglik"], expected, atol=0.03)


@compiled
@pytest.mark.parametrize("design", [{"batch_key": "batch"}, {"covariates": "age"}], ids=str)
def test_bias_terms_improve_the_held_out_score(design):
    adata = simulate_low_rank(150, 30, 1, bias=0.8)
    without_design = compute_held_out_scores(adata, models="glmpca")["loglik"][0]
    with_design = compute_held_out_scores(adata, models="glmpca", **design)["loglik"][0]
    assert with_design > without_design + 0.1


@pytest.mark.parametrize(("name", "expected"), MODELS.items(), ids=MODELS)
def test_a_named_model_has_the_documented_settings(name, expected):
    (settings,) = held_out.build_candidates(name, 3, has_design=False).values()
    assert {"link": settings.link, "noise": settings.noise, "prior": settings.prior} == {"prior": None, **expected}


@pytest.mark.parametrize(("name", "variational"), [("autoencoder", False), ("vae", True)])
def test_a_named_network_has_the_documented_settings(name, variational, torch):
    (settings,) = held_out.build_candidates(name, 3, has_design=False).values()
    assert (settings.variational, settings.n_comps) == (variational, 3)


@pytest.mark.parametrize("tool", ["low_rank", "autoencoder"])
def test_new_cells_are_projected_with_the_covariates_of_the_reference(tool, monkeypatch):
    # The oracle reads the stored parameters, so they must remain those of the barely trained reference.
    monkeypatch.setattr("sc_poisson._expression.multi_gene.projection.MIN_DEVIANCE", np.inf)
    if tool == "autoencoder":
        pytest.importorskip("torch")
    options = {"max_iter": 2} if tool == "low_rank" else {"max_epochs": 2}
    reference = simulate_low_rank(bias=0.5)
    new_cells = simulate_low_rank(5, bias=0.5, seed=1)
    getattr(scp.tl, tool)(reference, 2, covariates="age", size_factors="size", **options)
    scp.tl.project(new_cells, reference, model=tool)
    ages = reference.obs["age"].to_numpy()
    np.testing.assert_allclose(
        new_cells.obsm[f"{tool}_design"][:, 0], (new_cells.obs["age"] - ages.mean()) / ages.std()
    )
    np.testing.assert_array_equal(new_cells.obs[f"{tool}_size_factor"], new_cells.obs["size"])
    assert new_cells.uns[tool]["loglik"] == pytest.approx(compute_reference_loglik(new_cells, tool), rel=1e-9)


def test_the_network_has_the_requested_shape_and_epochs(torch):
    call_function("tl.autoencoder", adata := make_small_adata(), n_comps=3, n_hidden=7, max_epochs=4)
    assert adata.obsm["X_autoencoder"].shape == (adata.n_obs, 3)
    assert adata.varm["autoencoder"].shape == (adata.n_vars, 7)
    assert len(adata.uns["autoencoder"]["trace"]) == 4


@pytest.mark.parametrize(("fraction", "n_held_out"), [(0.25, 6), (0.5, 12)])
def test_training_uses_validation_fraction_and_n_jobs(fraction, n_held_out, torch, monkeypatch):
    from sc_poisson._expression.multi_gene.autoencoder import training

    calls = []

    def capture_call(network, cells, is_held_out, original=training.compute_mean_objective):
        calls.append((is_held_out.sum(), torch.get_num_threads()))
        return original(network, cells, is_held_out)

    monkeypatch.setattr(training, "compute_mean_objective", capture_call)
    call_function("tl.autoencoder", make_small_adata(), validation_fraction=fraction, n_jobs=3)
    assert calls == [(n_held_out, 3)]


def test_projection_uses_the_requested_device(torch):
    call_function("tl.autoencoder", reference := make_small_adata())
    options = {"reference": reference, "model": "autoencoder"}
    assert_input_error(
        make_small_adata(), scp.tl.project, parameter="device", values=["abacus"], device="abacus", **options
    )
    projected = scp.tl.project(make_small_adata(), device="cpu", copy=True, **options)
    np.testing.assert_allclose(projected.obsm["X_autoencoder"], reference.obsm["X_autoencoder"], atol=1e-5)
