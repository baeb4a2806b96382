"""Every column of `get.posterior`, on the requested scale."""

from types import SimpleNamespace

import numpy as np
import oracles
import planted
import pytest
from helpers import assert_input_error, fit_models
from scipy import integrate, stats

import sc_poisson as scp
from sc_poisson._core.hints import Hint

SUMMARY_COLUMNS = ["mean", "sd", "lower", "upper", "prob_above"]


@pytest.mark.compiled
@pytest.mark.parametrize("groupby", [None, "type"])
@pytest.mark.parametrize(("target_sum", "level", "threshold"), [(None, 0.95, 3), (1e4, 0.5, 20)])
def test_a_gamma_prior_gives_the_conjugate_posterior(fitted_adata, groupby, target_sum, level, threshold):
    options = {"model": "gamma", "target_sum": target_sum, "groupby": groupby}
    table = scp.get.posterior(fitted_adata, ["g4", 2], level=level, threshold=threshold, **options)
    assert table["cell"].tolist() == 2 * fitted_adata.obs_names.tolist()
    assert table["gene"].tolist() == ["g4"] * fitted_adata.n_obs + ["g2"] * fitted_adata.n_obs
    table = table.join(fitted_adata.obs, on="cell").assign(group=lambda table: table["type"])
    table = table.merge(
        scp.get.model_comparison(fitted_adata, groupby), "left", ["gene", "group"] if groupby else "gene"
    )
    x = np.append(oracles.read_counts(fitted_adata, 4), oracles.read_counts(fitted_adata, 2))
    shape = 1 / table["gamma_dispersion"]
    scale = target_sum or fitted_adata.obs["s"].median()
    exact = stats.gamma(shape + x, scale=scale / (table["s"] + shape / table["gamma_mean"]))
    np.testing.assert_array_equal(table["count"], x)
    expected = np.column_stack([exact.mean(), exact.std(), *exact.interval(level)])
    np.testing.assert_allclose(table[SUMMARY_COLUMNS[:4]], expected, rtol=1e-4)
    np.testing.assert_allclose(table["prob_above"], exact.sf(threshold), atol=1e-4)
    scp.tl.posterior_mean(fitted_adata, sd=True, **options)
    for k, name in enumerate(["posterior_mean", "posterior_sd"]):
        layer = fitted_adata.layers[name + "_by_type" * bool(groupby)]
        np.testing.assert_allclose(layer[:, [4, 2]].T.ravel(), expected[:, k], rtol=1e-4)


@pytest.mark.parametrize("model", ["point_gamma", "unimodal", "npmle"])
def test_mixtures_match_quadrature_on_the_requested_scale(fitted_adata, model):
    adata = fitted_adata[:3].copy()
    g = scp.get.expression_model(adata, "g3", model)
    table = scp.get.posterior(adata, "g3", model=model, threshold=20, target_sum=5000)
    for row, x, s in zip(table.itertuples(), oracles.read_counts(adata, 3), adata.obs["s"], strict=True):
        total, first, second = (oracles.expect(g, lambda lam, k=k: (5000 * lam) ** k, x, s) for k in range(3))
        assert row.mean == pytest.approx(first / total, rel=1e-4)
        assert row.sd**2 == pytest.approx(second / total - (first / total) ** 2, rel=1e-3)
        below = oracles.expect(g, np.ones_like, x, s, upper_limit=20 / 5000)
        assert row.prob_above == pytest.approx(1 - below / total, abs=1e-4)


def summarize_by_quadrature(x, expected_count, prior_mean, phi, pi, level, threshold):
    """Summarise `prior_mean` times the noise u, given the count."""
    if phi == 0:
        return [prior_mean, 0, prior_mean, prior_mean, prior_mean > threshold]
    prior = stats.loggamma(1 / phi, loc=np.log(phi / (1 - pi)))
    log_u = np.linspace(prior.ppf(1e-14), prior.isf(1e-14), 8001)
    lam = prior_mean * np.exp(log_u)
    density = (1 - pi) * prior.pdf(log_u) * stats.poisson.pmf(x, expected_count * np.exp(log_u))
    cdf = pi * (x == 0) + integrate.cumulative_trapezoid(density, log_u, initial=0)
    first, second = (integrate.trapezoid(density * lam**k, log_u) / cdf[-1] for k in (1, 2))
    interval = np.interp([(1 - level) / 2, (1 + level) / 2], cdf / cdf[-1], lam, left=0)
    return [first, np.sqrt(second - first**2), *interval, 1 - np.interp(threshold, lam, cdf / cdf[-1])]


@pytest.mark.parametrize("noise", [None, "gamma", "point_gamma"])
@pytest.mark.parametrize(("target_sum", "level", "threshold"), [(None, 0.95, 4), (300, 0.6, 1)])
def test_a_low_rank_prior_matches_quadrature(noise, target_sum, level, threshold):
    adata = planted.simulate_low_rank(noise="point_gamma")
    genes = [7, 2]
    scp.tl.low_rank(adata, 1, noise=noise, size_factors="size", max_iter=3)
    table = scp.get.posterior(adata, genes, model="low_rank", level=level, threshold=threshold, target_sum=target_sum)
    means, phi, pi = planted.get_parameters(adata)
    x = adata.X.toarray()
    prior = planted.compute_prior_mean(adata) * (target_sum or adata.obs["size"].median())
    expected = np.array(
        [
            summarize_by_quadrature(x[i, j], means[i, j], prior[i, j], phi[j], pi[j], level, threshold)
            for j in genes
            for i in range(adata.n_obs)
        ]
    )
    assert np.ptp(expected[:, 4]) > 0.5
    assert (expected[:, 2] == 0).any() == (noise == "point_gamma")
    np.testing.assert_array_equal(table["count"], x[:, genes].T.ravel())
    np.testing.assert_allclose(table[SUMMARY_COLUMNS[:2]], expected[:, :2], rtol=1e-6)
    np.testing.assert_allclose(table[SUMMARY_COLUMNS[2:4]], expected[:, 2:4], rtol=1e-3)
    np.testing.assert_allclose(table["prob_above"], expected[:, 4], atol=1e-4)


def test_invalid_arguments_and_insufficient_memory_raise(simulated_adata, monkeypatch):
    fit_models(simulated_adata, models="gamma", mask_var=simulated_adata.var_names == "g2")
    options = {"function": scp.get.posterior, "model": "gamma"}
    assert_input_error(simulated_adata, parameter="genes", values=["'g3'"], genes=["g2", "g3"], **options)
    assert_input_error(simulated_adata, parameter="level", values=[95], genes="g2", level=95, **options)
    assert_input_error(simulated_adata, parameter="threshold", values=[-1], genes="g2", threshold=-1, **options)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100))
    assert_input_error(simulated_adata, hint=Hint.REDUCE_GENE_COUNT, values=[240], genes=["g2", "g2"], **options)


def test_each_gene_has_its_background_added_to_the_threshold(fitted_adata):
    fitted_adata.var["ambient"] = np.arange(7) * 5e-4
    table = scp.get.posterior(fitted_adata, [4, 2], model="gamma", threshold=1, target_sum=1000, background="ambient")
    var = fitted_adata.var.iloc[[4, 2]]
    shape = np.repeat(1 / var["gamma_dispersion"].to_numpy(), 120)
    mean = np.repeat(var["gamma_mean"].to_numpy(), 120)
    rate = np.tile(fitted_adata.obs["s"], 2) + shape / mean
    exact = stats.gamma(shape + table["count"], scale=1000 / rate)
    np.testing.assert_allclose(table["prob_above"], exact.sf(np.repeat([3, 2], 120)), atol=1e-4)
    np.testing.assert_allclose(table["upper"], exact.ppf(0.975), rtol=1e-4)
