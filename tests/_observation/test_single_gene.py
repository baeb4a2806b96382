"""The `ExpressionModel` of every family, and single-gene posteriors, checked against quadrature."""

from types import SimpleNamespace

import numpy as np
import oracles
import pytest
import simulate as sim
from helpers import MODELS, VERDICT, assert_input_error, compiled, fit_models, raises_input_error, to_dense
from scipy import integrate, stats

import sc_poisson as scp
from sc_poisson._core.hints import Hint
from sc_poisson._expression.single_gene.priors import Priors

ALL_MODELS = [*MODELS, "point_expfam"]


@pytest.mark.parametrize("model", ALL_MODELS)
@pytest.mark.parametrize("gene", [2, 3, 4])
def test_expression_model_methods_match_quadrature(fitted_adata, model, gene):
    g = scp.get.expression_model(fitted_adata, gene, model)
    x = np.arange(40.0)
    for s in (3.0, 2500.0):
        np.testing.assert_allclose(np.exp(g.logpmf(x, s)), oracles.pmf(g, x, s), rtol=1e-6, atol=1e-200)
        np.testing.assert_allclose(g.count_cdf(x, s), np.cumsum(oracles.pmf(g, x, s)), atol=1e-6)
    lam = np.append(0, np.geomspace(1e-9, 1, 200_000))
    survival = 1 - g.cdf(lam)
    assert integrate.trapezoid(survival, lam) == pytest.approx(g.mean(), rel=1e-3)
    assert integrate.trapezoid(2 * lam * survival, lam) == pytest.approx(g.var() + g.mean() ** 2, rel=1e-3)
    assert integrate.trapezoid(survival * (1 - survival), lam) / g.mean() == pytest.approx(g.gini(), abs=1e-3)
    assert g.cv() == pytest.approx(np.sqrt(g.var()) / g.mean())
    assert g.nonzero_mean() * (1 - g.cdf(0)) == pytest.approx(g.mean())
    draws = np.sort(g.rvs(20_000, rng=0))
    assert np.abs(np.searchsorted(draws, lam, side="right") / len(draws) - g.cdf(lam)).max() < 0.015
    assert model in repr(g)


@pytest.mark.parametrize("theta", [0, 1e-4, 0.5])
@pytest.mark.parametrize(("lower", "upper", "phi"), [(0, 1.001, 0), (0.999, 3, 0), (1.001, 1.001, 1e-5), (2, 2, 2)])
def test_large_count_matches_quadrature(lower, upper, phi, theta):
    x = 900_000
    s = 900_000
    g = scp.get.ExpressionModel("one", Priors.from_sizes([1], np.array([[1.0, lower, upper, phi]])), float(theta))
    prior = stats.gamma(1 / phi, scale=lower * phi) if phi else stats.uniform(lower, upper - lower)
    # A grid in ln λ that is dense around the mode of the likelihood, and spans the support of the prior.
    bounds = np.log([prior.ppf(1e-12), prior.isf(1e-12)])
    near_mode = np.linspace(-12, 12, 40_001) * np.sqrt(theta + 1 / x)
    log_lam = np.unique(np.clip(np.append(np.linspace(*bounds, 40_001), near_mode), *bounds))
    lam = np.exp(log_lam)
    likelihood = stats.nbinom(1 / theta, 1 / (1 + theta * s * lam)) if theta else stats.poisson(s * lam)
    pmf, cdf = (integrate.trapezoid(f(x) * prior.pdf(lam) * lam, log_lam) for f in (likelihood.pmf, likelihood.cdf))
    assert g.logpmf(x, s) == pytest.approx(np.log(pmf), abs=1e-6)
    assert g.count_cdf(x, s) == pytest.approx(cdf, abs=1e-6)


@compiled
@pytest.mark.parametrize("theta", [0, 0.01])
@pytest.mark.parametrize("model", ["gamma", "unimodal"])
def test_posteriors_of_large_counts_match_quadrature(model, theta):
    x = np.array([200_000, 300_000, 310_000, 500_000])
    s = np.ones(4)
    adata = sim.make_adata(x[:, None], s)
    fit_models(adata, measurement_dispersion=theta)
    g = scp.get.expression_model(adata, 0, model)
    row = scp.get.posterior(adata, 0, model=model, level=0.9, threshold=300_100, target_sum=1).iloc[1]
    edges = x[1] * np.exp(np.linspace(-9, 9, 100_001) * np.sqrt(theta + 1 / x[1]))
    lam = (edges[1:] + edges[:-1]) / 2
    likelihood = stats.nbinom(1 / theta, 1 / (1 + theta * lam)) if theta else stats.poisson(lam)
    mass = np.diff(g.cdf(edges)) * likelihood.pmf(x[1])
    mass /= mass.sum()
    assert row["mean"] == pytest.approx(mass @ lam, rel=1e-5)
    assert row["sd"] ** 2 == pytest.approx(mass @ (lam - mass @ lam) ** 2, rel=1e-3)
    assert 1 - row["prob_above"] == pytest.approx(np.interp(300_100, edges[1:], np.cumsum(mass)), abs=1e-4)
    for bound, level in ((row["lower"], 0.05), (row["upper"], 0.95)):
        assert bound == pytest.approx(edges[np.searchsorted(np.cumsum(mass), level)], rel=1e-4)


def test_invalid_counts_and_size_factors_raise(fitted_adata):
    g = scp.get.expression_model(fitted_adata, "g2")
    for x, s, parameter in ((0.5, 1, "x"), (-1, 1, "x"), (1, -1, "s"), (1, np.nan, "s")):
        with raises_input_error(parameter):
            g.logpmf(x, s)


def select_informative_cells(x, s):
    """Return the indices of zeros and nonzeros, with both small and large size factors."""
    order = np.lexsort((s, x))
    return np.unique([order[0], order[max((x == 0).sum() - 1, 0)], order[len(x) * 3 // 4], order[-1]])


@pytest.mark.parametrize("model", ALL_MODELS)
def test_posterior_means_and_sds_match_quadrature(fitted_adata, model):
    adata = fitted_adata[:, [1, 3, 4, 6]].copy()
    scp.tl.posterior_mean(adata, model=model, target_sum=1, sd=True)
    s = adata.obs["s"].to_numpy()
    for gene in range(adata.n_vars):
        g = scp.get.expression_model(adata, gene, model)
        x = oracles.read_counts(adata, gene)
        for cell in select_informative_cells(x, s)[:: 3 if model == "point_expfam" else 1]:
            total, moment1, moment2 = (oracles.expect(g, lambda lam, k=k: lam**k, x[cell], s[cell]) for k in range(3))
            mean, sd = (float(adata.layers[name][cell, gene]) for name in ("posterior_mean", "posterior_sd"))
            assert mean == pytest.approx(moment1 / total, rel=1e-4, abs=0)
            assert sd**2 == pytest.approx(moment2 / total - (moment1 / total) ** 2, rel=1e-3, abs=1e-7 * mean**2)


@compiled
@pytest.mark.parametrize("model", MODELS)
def test_every_posterior_mean_matches_robbins_formula(model):
    adata = sim.simulate_gene_panel(5000)
    fit_models(adata)
    scp.tl.posterior_mean(adata, model=model, target_sum=1)
    s = adata.obs["s"].to_numpy()
    for gene in range(6):
        g = scp.get.expression_model(adata, gene, model)
        x = oracles.read_counts(adata, gene)
        is_representable = oracles.pmf(g, x + 1, s) > 1e-250
        expected = (
            (x + 1)[is_representable]
            * oracles.pmf(g, x + 1, s)[is_representable]
            / (s * oracles.pmf(g, x, s))[is_representable]
        )
        np.testing.assert_allclose(
            adata.layers["posterior_mean"][is_representable, gene], expected, rtol=1e-4, atol=1e-37
        )


def test_point_gamma_posterior_updates_the_weight_of_zero(fitted_adata):
    """Bayes' rule changes π, which Box 2 of Sarkar & Stephens (2021) leaves at its prior value."""
    scp.tl.posterior_mean(fitted_adata, model="point_gamma", target_sum=1)
    pi, mean, phi = fitted_adata.var.loc["g3", ["point_gamma_pi", "point_gamma_mean", "point_gamma_dispersion"]]
    x = oracles.read_counts(fitted_adata, 3)
    s = fitted_adata.obs["s"].to_numpy()
    zero_weight = (x == 0) * pi / (pi + (1 - pi) * (1 + s * mean * phi) ** (-1 / phi))
    assert pi > 0.3
    np.testing.assert_allclose(
        fitted_adata.layers["posterior_mean"][:, 3],
        (1 - zero_weight) * (x + 1 / phi) / (s + 1 / (phi * mean)),
        rtol=1e-4,
    )


@pytest.mark.parametrize("model", ["point", "gamma", "point_gamma", "unimodal"])
def test_intervals_and_probabilities_match_quadrature(fitted_adata, model):
    adata = fitted_adata[:12].copy()
    table = scp.get.posterior(adata, ["g4", "g3"], model=model, level=0.9, threshold=1e-3, target_sum=1)
    assert list(table["gene"].unique()) == ["g4", "g3"]
    for row in table.iloc[::5].itertuples():
        g = scp.get.expression_model(adata, row.gene, model)
        s = adata.obs.loc[row.cell, "s"]
        assert row.count == adata[row.cell, row.gene].X.sum()

        def posterior_cdf(lam, g=g, x=row.count, s=s):
            return oracles.expect(g, np.ones_like, x, s, upper_limit=lam) / oracles.expect(g, np.ones_like, x, s)

        assert row.prob_above == pytest.approx(1 - posterior_cdf(1e-3), abs=1e-4)
        for bound, level in ((row.lower, 0.05), (row.upper, 0.95)):
            assert posterior_cdf(bound * 1.001 + 1e-300) >= level - 1e-4
            assert bound == 0 or posterior_cdf(bound * 0.999) <= level + 1e-4


def test_verdict_prior_uses_each_genes_model_on_the_scale_of_normalize_total(fitted_adata):
    scp.tl.posterior_mean(fitted_adata, model=VERDICT, sd=True)
    default = fitted_adata.layers["posterior_mean"].copy()
    verdicts = fitted_adata.var["expression_model"].astype(object).fillna("point").replace("point", "gamma")
    assert verdicts.nunique() > 2
    for model in verdicts.unique():
        scp.tl.posterior_mean(fitted_adata, model=model, target_sum=1)
        scaled = fitted_adata.layers["posterior_mean"] * fitted_adata.obs["s"].median()
        np.testing.assert_allclose(default[:, verdicts == model], scaled[:, verdicts == model], rtol=1e-6)
    assert "posterior_sd" not in fitted_adata.layers


def test_cells_with_no_counts_get_the_prior_mean(simulated_adata):
    counts = to_dense(simulated_adata.X)
    counts[:2] = 0
    adata = sim.make_adata(counts, counts.sum(axis=1))
    fit_models(adata, mask_var=adata.var_names != "g0")
    for model in ("point_gamma", "unimodal"):
        scp.tl.posterior_mean(adata, model=model, target_sum=1)
        means = [scp.get.expression_model(adata, gene, model).mean() for gene in range(1, adata.n_vars)]
        np.testing.assert_allclose(adata.layers["posterior_mean"][0], [np.nan, *means], rtol=1e-6)


def test_posterior_mean_raises_on_invalid_input(simulated_adata, fitted_adata, monkeypatch):
    tool = scp.tl.posterior_mean
    assert_input_error(simulated_adata, tool, hint=Hint.RUN_TOOL, values=["scp.tl.compare_models"], model="gamma")
    assert_input_error(fitted_adata, tool, parameter="model", values=["zinb"], model="zinb")
    assert_input_error(fitted_adata, tool, parameter="target_sum", values=[0], model="gamma", target_sum=0)
    assert_input_error(fitted_adata, tool, parameter="model", values=["low_rank"], model="low_rank", groupby="type")
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100))
    assert_input_error(fitted_adata, tool, hint=Hint.USE_LAZY_LAYER, model="gamma")


@compiled
def test_point_expfam_recovers_the_parameters_and_fits_long_tails():
    rng = np.random.default_rng(0)
    sizes = sim.draw_size_factors(5000, rng)
    counts = np.hstack(
        [
            sim.draw_counts(sim.point_gamma(0.4, 0.2), 10, 5, sizes, rng),
            sim.draw_counts(sim.log_normal(1.8), 2, 5, sizes, rng),
            np.eye(5000, 1),
        ]
    )
    table = fit_models(sim.make_adata(counts, sizes), models=[*MODELS, "point_expfam"])
    point_gamma_rows = table[:5]
    np.testing.assert_allclose(point_gamma_rows["point_expfam_nonzero_fraction"], 0.6, atol=0.03)
    np.testing.assert_allclose(point_gamma_rows["point_expfam_nonzero_mean"], 10 / 0.6 / sizes.mean(), rtol=0.05)
    np.testing.assert_allclose(point_gamma_rows["point_expfam_cv"], 1, atol=0.05)
    positive_part = stats.gamma(5, scale=0.2)
    gini = 0.4 + 0.6 * integrate.quad(lambda t: positive_part.cdf(t) * positive_part.sf(t), 0, 20)[0]
    np.testing.assert_allclose(point_gamma_rows["point_expfam_gini"], gini, atol=0.02)
    assert (table["loglik_point_expfam"][5:10] > table["loglik_gamma"][5:10] + 100).all()
    assert table["loglik_point_expfam"][10] == pytest.approx(table["loglik_npmle"][10], abs=0.5)
