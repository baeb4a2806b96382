"""Posteriors with a low-rank fit as the prior."""

import logging

import numpy as np
import pytest
from helpers import assert_input_error, compute_posterior_layers
from oracles import zinb_logpmf
from planted import MODELS, compute_prior_mean, get_parameters, simulate_low_rank
from scipy import integrate, stats

import sc_poisson as scp
from sc_poisson._core.hints import Hint

pytestmark = pytest.mark.usefixtures("allow_small_panels")


def integrate_noise_posterior(x, mean, phi, pi):
    """Return the posterior mean and SD of the noise u."""
    log_u = np.linspace(-80, 8, 20_001)
    u = np.exp(log_u)
    density = (1 - pi) * stats.gamma.pdf(u, 1 / phi, scale=phi / (1 - pi)) * stats.poisson.pmf(x, mean * u) * u
    total, moment1, moment2 = (integrate.trapezoid(density * u**k, log_u) for k in range(3))
    total += pi * (x == 0)
    return moment1 / total, np.sqrt(moment2 / total - (moment1 / total) ** 2)


@pytest.mark.parametrize("model", [MODELS["nbmf"], MODELS["nb_glmpca"], {"noise": "point_gamma", "batch_key": "batch"}])
def test_moments_match_quadrature_and_exclude_the_bias(model):
    adata = simulate_low_rank(noise="point_gamma", bias=0.5)
    scp.tl.low_rank(adata, 1, **model, max_iter=3, rng=0)
    layers = compute_posterior_layers(adata, "low_rank", target_sum=100, sd=True)
    means, phi, pi = get_parameters(adata)
    x = adata.X.toarray()
    prior = compute_prior_mean(adata, biased=False)
    sizes = adata.obs["low_rank_size_factor"].to_numpy()
    prior *= 100 * means.sum(axis=0) / (sizes @ prior)
    assert 0 < (x[:3] == 0).sum() < x[:3].size
    for i, j in np.ndindex(3, adata.n_vars):
        expected = prior[i, j] * np.array(integrate_noise_posterior(x[i, j], means[i, j], phi[j], pi[j]))
        np.testing.assert_allclose([layer[i, j] for layer in layers.values()], expected, rtol=1e-5)
    assert list(layers) == ["posterior_mean", "posterior_sd"]
    assert "posterior_mean" not in adata.layers


def test_without_noise_the_posterior_is_the_fit_at_the_median_depth(caplog):
    adata = simulate_low_rank()
    scp.tl.low_rank(adata, 2, noise=None, max_iter=3, rng=0)
    with caplog.at_level(logging.WARNING, "sc_poisson"):
        layers = compute_posterior_layers(adata, "low_rank", sd=True)
    depth = np.median(adata.X.toarray().sum(axis=1))
    np.testing.assert_allclose(layers["posterior_mean"], depth * compute_prior_mean(adata), rtol=1e-6)
    assert not layers["posterior_sd"].any()
    assert "no noise" in caplog.text


def test_counts_come_from_the_layer_that_was_fitted():
    adata = simulate_low_rank(noise="gamma")
    scp.pp.thin(adata, rng=0)
    scp.tl.low_rank(adata, 2, layer="train", max_iter=2, rng=0)
    default, explicit = (compute_posterior_layers(adata, "low_rank", layer=layer) for layer in (None, "train"))
    np.testing.assert_array_equal(default["posterior_mean"], explicit["posterior_mean"])
    del adata.layers["train"]
    assert_input_error(adata, compute_posterior_layers, parameter="layer", values=["train"], model="low_rank")


@pytest.mark.compiled
def test_other_genes_improve_on_the_single_gene_estimate():
    adata = simulate_low_rank(400, 80, noise="gamma", depth=1)
    scp.tl.low_rank(adata, 2, size_factors="size", mask_var=np.arange(80) >= 40, rng=0)
    scp.tl.compare_models(adata, size_factors="size")
    new_counts = np.random.default_rng(0).poisson(1000 * adata.layers["expression"])
    multi_gene_loglik, single_gene_loglik = (
        zinb_logpmf(new_counts, compute_posterior_layers(adata, model, target_sum=1000)["posterior_mean"])
        for model in ("low_rank", "verdict")
    )
    for genes in (slice(40), slice(40, None)):
        assert multi_gene_loglik[:, genes].mean() > single_gene_loglik[:, genes].mean() + 0.02


def test_missing_fit_and_invalid_target_sum_raise():
    adata = simulate_low_rank()
    expected_call = "low_rank(adata, key_added='k'"
    assert_input_error(
        adata, compute_posterior_layers, hint=Hint.RUN_TOOL, values=[expected_call], model="low_rank", key="k"
    )
    scp.tl.low_rank(adata, 1, max_iter=1, rng=0)
    for target_sum in (0, -1):
        assert_input_error(
            adata, compute_posterior_layers, parameter="target_sum", model="low_rank", target_sum=target_sum
        )
    del adata.varm["low_rank"]
    assert_input_error(adata, compute_posterior_layers, hint=Hint.RERUN_TOOL, values=["varm"], model="low_rank")
