from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_input_error, compute_posterior_layers
from oracles import zinb_logpmf
from planted import (
    compute_min_r_squared,
    compute_prior_mean,
    compute_reference_loglik,
    get_parameters,
    simulate_low_rank,
)
from scipy import stats

import sc_poisson as scp
from sc_poisson._core.hints import Hint

pytestmark = pytest.mark.usefixtures("allow_small_panels")

torch = pytest.importorskip("torch")

NOISES = [None, "gamma", "point_gamma"]


def fit_autoencoder(adata, **options):
    defaults = {"n_hidden": 16, "max_epochs": 8, "size_factors": "size", "n_jobs": 1, "rng": 0}
    return scp.tl.autoencoder(adata, 2, **{**defaults, **options}, copy=True)


@pytest.mark.parametrize("noise", NOISES)
def test_stored_likelihood_and_the_training_objective_match_scipy(noise):
    adata = fit_autoencoder(simulate_low_rank(noise=noise, bias=0.3), noise=noise, variational=False, batch_key="batch")
    expected = compute_reference_loglik(adata, "autoencoder")
    assert adata.uns["autoencoder"]["loglik"] == pytest.approx(expected, rel=1e-9)
    scp.tl.project(adata, adata, model="autoencoder")
    assert adata.n_obs * adata.uns["autoencoder"]["held_out"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.compiled
@pytest.mark.filterwarnings("ignore:Observation names are not unique")
def test_lower_bound_matches_monte_carlo(monkeypatch):
    # The oracle reads the stored parameters, so they must remain those of the barely trained reference.
    monkeypatch.setattr("sc_poisson._expression.multi_gene.projection.MIN_DEVIANCE", np.inf)
    reference = fit_autoencoder(simulate_low_rank(noise="gamma"))
    rng = np.random.default_rng(0)
    adata = simulate_low_rank(noise="gamma")[np.zeros(4000, int)].to_memory(copy=True)
    scp.tl.project(adata, reference, model="autoencoder")
    shared = reference.uns["autoencoder"]["shared"]
    encoder = reference.varm["autoencoder_encoder"]
    x = adata.X[0].toarray()[0]
    weights = shared["network"]
    hidden = (np.log1p(x * shared["depth"] / adata.obs["size"].iloc[0]) - encoder[:, -1]) @ encoder[:, :-1]
    hidden = np.maximum(stats.zscore(hidden) + weights["encoder_offset"], 0)
    mean, log_sd = np.split(hidden @ weights["latent"] + weights["latent_offset"], 2)
    np.testing.assert_allclose(adata.obsm["X_autoencoder"][0], mean, atol=1e-4)
    posterior = stats.norm(mean, np.exp(log_sd))
    adata.obsm["X_autoencoder"] = z = posterior.rvs((4000, 2), rng)
    draws = zinb_logpmf(x, *get_parameters(adata, "autoencoder")).sum(axis=1)
    draws += (stats.norm.logpdf(z) - posterior.logpdf(z)).sum(axis=1)
    assert adata.uns["autoencoder"]["held_out"] == pytest.approx(draws.mean(), abs=5 * stats.sem(draws))


@pytest.mark.compiled
@pytest.mark.parametrize(("noise", "variational"), [(None, False), ("gamma", True), ("point_gamma", True)])
def test_recovers_simulated_parameters(noise, variational):
    adata = simulate_low_rank(1200, 60, noise=noise)
    adata = fit_autoencoder(adata, noise=noise, variational=variational, n_hidden=64, max_epochs=50)
    assert compute_min_r_squared(adata.obsm["truth"], adata.obsm["X_autoencoder"]) > 0.8
    log_estimate = np.log(compute_prior_mean(adata, "autoencoder"))
    log_truth = np.log(adata.layers["structure"])
    assert np.corrcoef(log_estimate.ravel(), log_truth.ravel())[0, 1] > 0.93
    if noise:
        assert np.median(np.abs(adata.var["autoencoder_dispersion"] - adata.var["phi"])) < 0.06
    if noise == "point_gamma":
        assert np.median(np.abs(adata.var["autoencoder_pi"] - adata.var["pi"])) < 0.03


@pytest.mark.compiled
def test_batch_effects_are_removed_from_the_embedding_and_the_posterior():
    adata = simulate_low_rank(1200, 60, noise="gamma", bias=0.8)
    adata = fit_autoencoder(adata, batch_key="batch", covariates="age", n_hidden=64, max_epochs=50)
    batch = adata.obs["batch"].cat.codes.to_numpy()
    assert compute_min_r_squared(batch[:, None], adata.obsm["X_autoencoder"]) < 0.05
    estimate = compute_posterior_layers(adata, "autoencoder")["posterior_mean"]
    raw_difference, corrected_difference = (
        np.abs(np.log(values[batch == 0].mean(axis=0) / values[batch == 1].mean(axis=0))).mean()
        for values in (adata.X.toarray(), estimate)
    )
    assert corrected_difference < raw_difference / 4


def test_stops_early_and_keeps_the_best_weights():
    adata = fit_autoencoder(
        simulate_low_rank(40, 30, depth=1), variational=False, validation_fraction=0.25, max_epochs=2000
    )
    record = adata.uns["autoencoder"]
    assert record["converged"]
    assert record["trace"].argmax() + 1 < record["n_iter"] < 2000
    truncated = fit_autoencoder(
        adata, variational=False, validation_fraction=0.25, max_epochs=record["trace"].argmax() + 1
    )
    np.testing.assert_array_equal(truncated.obsm["X_autoencoder"], adata.obsm["X_autoencoder"])


def test_seed_determines_the_fit_and_global_torch_state_is_unchanged():
    state = torch.get_rng_state()
    n_threads = torch.get_num_threads()
    with torch.no_grad():
        first, same_seed, other_seed = (
            fit_autoencoder(simulate_low_rank(), rng=seed).obsm["X_autoencoder"] for seed in (1, 1, 2)
        )
    np.testing.assert_array_equal(first, same_seed)
    assert not np.array_equal(first, other_seed)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == n_threads


def test_fit_with_masks_matches_scipy_and_its_projection():
    adata = fit_autoencoder(simulate_low_rank(), mask_obs=np.arange(30) >= 5, mask_var=np.arange(10) > 0)
    assert adata.uns["autoencoder"]["loglik"] == pytest.approx(
        compute_reference_loglik(adata[5:], "autoencoder"), rel=1e-9
    )
    projected = scp.tl.project(adata[:, ::-1], adata, model="autoencoder", copy=True)
    np.testing.assert_allclose(projected.obsm["X_autoencoder"], adata.obsm["X_autoencoder"], atol=1e-5)


def test_compare_low_rank_accepts_autoencoders():
    adata = simulate_low_rank(100, 20)
    models = {str(n): {"variational": True, "n_hidden": 16, "max_epochs": n} for n in (1, 60)}
    scp.tl.compare_low_rank(adata, 2, models=models, n_splits=1, n_jobs=1, rng=0)
    assert adata.uns["compare_low_rank"]["best_model"] == "60"


@pytest.mark.parametrize(
    ("options", "parameter", "hint", "values"),
    [
        ({"device": "abacus"}, "device", None, ["abacus"]),
        ({"noise": "normal"}, "noise", None, ["normal"]),
        ({"variational": "no"}, "variational", None, ["no"]),
        ({"validation_fraction": 1.0}, "validation_fraction", None, [1.0]),
        ({"mask_obs": np.arange(30) < 5}, "mask_obs", Hint.CHECK_CELL_SELECTION, [10, 5]),
    ],
)
def test_invalid_arguments_raise(options, parameter, hint, values):
    assert_input_error(
        simulate_low_rank(), scp.tl.autoencoder, parameter=parameter, hint=hint, values=values, **options
    )


@pytest.mark.parametrize(("device", "fused"), [("cpu", True), ("meta", False)])
def test_adam_is_fused_only_on_supported_devices(device, fused):
    from sc_poisson._expression.multi_gene.autoencoder.training import _create_optimizer

    weights = {name: torch.tensor(np.ones(2), device=device) for name in ("noise", "intercept", "other")}
    assert bool(_create_optimizer(SimpleNamespace(weights=weights)).defaults["fused"]) == fused
