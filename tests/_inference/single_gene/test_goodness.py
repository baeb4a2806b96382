"""The goodness-of-fit test and the test of dependence on depth."""

import numpy as np
import oracles
import pytest
import simulate as sim
import statsmodels.api as sm
from helpers import assert_input_error, compiled, fit_models
from scipy import stats

import sc_poisson as scp


def run_goodness_of_fit(counts, size_factors, model, **options):
    adata = sim.make_adata(counts, size_factors, half=np.arange(len(size_factors)) % 2)
    fit_models(adata, models=model, **options)
    scp.tl.goodness_of_fit(adata, model=model, groupby=options.get("groupby"))
    return adata.var.rename(columns=lambda name: name.removesuffix("_by_half"))


@compiled
@pytest.mark.parametrize(
    ("shape", "mean", "model", "options"),
    [
        (sim.gamma(0), 0.005, "point", {}),
        (sim.gamma(2), 0.2, "gamma", {"groupby": "half"}),
        (sim.point_gamma(0.4, 0.3), 5, "point_gamma", {"batch_key": "half"}),
        (sim.log_normal(1), 3, "unimodal", {}),
        (sim.bimodal(0.3, 8), 4, "npmle", {}),
    ],
)
def test_true_models_are_rarely_rejected(shape, mean, model, options):
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(1000, rng)
    var = run_goodness_of_fit(sim.draw_counts(shape, mean, 3000, size_factors, rng), size_factors, model, **options)
    assert ((var[["gof_pval", "depth_pval"]] < 0.01).mean() <= 0.015).all()


@compiled
def test_violations_are_detected_at_the_nominal_fdr():
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(2000, rng)
    depth_bias = (size_factors / size_factors.mean())[:, None] ** 0.3
    gene_sets = [(sim.bimodal(0.4, 10), 200, 1.0), (sim.gamma(0.5), 200, depth_bias), (sim.gamma(0.5), 1600, 1.0)]
    var = run_goodness_of_fit(
        np.hstack([sim.draw_counts(shape, 4, n, size_factors, rng, bias=bias) for shape, n, bias in gene_sets]),
        size_factors,
        "gamma",
    )
    for test, violating_genes in (("gof", slice(200)), ("depth", slice(200, 400))):
        is_rejected = var[f"{test}_qval"] <= 0.05
        assert is_rejected[violating_genes].mean() >= 0.9
        assert is_rejected[400:].sum() <= 0.07 * is_rejected.sum()
    assert var["depth_slope"][200:400].mean() == pytest.approx(0.3, abs=0.03)


def test_statistics_match_scipy_and_statsmodels(fitted_adata):
    scp.tl.goodness_of_fit(fitted_adata, model="point")
    x = oracles.read_counts(fitted_adata, 5)
    s = fitted_adata.obs["s"].to_numpy()
    row = fitted_adata.var.iloc[5]
    distribution = stats.poisson(s * row["point_mean"])
    quantiles = distribution.cdf(x - 1) + np.random.default_rng(0).random(len(x)) * distribution.pmf(x)
    assert row["gof_statistic"] == pytest.approx(stats.kstest(quantiles, "uniform").statistic, abs=0.03)
    np.testing.assert_allclose(
        fitted_adata.var["gof_pval"], stats.kstwo.sf(fitted_adata.var["gof_statistic"], len(x)), atol=0.01
    )
    glm = sm.GLM(
        oracles.read_counts(fitted_adata, 0), sm.add_constant(np.log(s)), sm.families.Poisson(), offset=np.log(s)
    )
    null_params = np.array([np.log(fitted_adata.var["point_mean"].iloc[0]), 0])
    step = np.linalg.solve(-glm.hessian(null_params), glm.score(null_params))
    assert fitted_adata.var["depth_slope"].iloc[0] == pytest.approx(step[1], rel=1e-4)
    assert fitted_adata.var["depth_pval"].iloc[0] >= stats.chi2.sf(step @ glm.score(null_params), 1) * 0.999


def test_random_draws_depend_only_on_the_seed(fitted_adata):
    def compute_pvalues(**options):
        return scp.tl.goodness_of_fit(fitted_adata, copy=True, **options).var["gof_pval"]

    pvalues = compute_pvalues()
    assert compute_pvalues(mask_var=fitted_adata.var_names == "g2", n_jobs=1)["g2"] == pvalues["g2"]
    assert compute_pvalues(rng=1)["g2"] != pvalues["g2"]
    assert np.isnan(pvalues["g6"])
    assert_input_error(
        fitted_adata, scp.tl.goodness_of_fit, parameter="mask_var", mask_var=fitted_adata.var_names == "g6"
    )


def test_equal_depths_give_a_depth_pvalue_of_one():
    counts = np.random.default_rng(0).poisson(3, (30, 2))
    assert (run_goodness_of_fit(counts, np.full(30, 7.0), "gamma")["depth_pval"] == 1).all()
