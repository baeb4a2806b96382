"""The effects of the single-gene tools' parameters."""

from types import SimpleNamespace

import anndata as ad
import numpy as np
import oracles
import pytest
import simulate as sim
import statsmodels.api as sm
from helpers import MODELS, assert_input_error, assert_profile_falls_at, compiled, fit_models
from scipy import optimize, stats

import sc_poisson as scp
from sc_poisson._core.hints import Hint


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ("point", {"point"}),
        ("point_gamma", {"point", "gamma", "point_gamma"}),
        (["unimodal"], {"point", "gamma", "unimodal"}),
        (None, {*MODELS, "two_gamma"}),
    ],
)
def test_a_model_implies_its_null_models(simulated_adata, models, expected):
    table = fit_models(simulated_adata[:30, [2]].copy(), models=models)
    assert {name.removeprefix("loglik_") for name in table.filter(like="loglik_")} == expected


@pytest.mark.parametrize(
    "options",
    [
        {"level": 0.6},
        {"target_sum": 5000},
        {"measurement_dispersion": 0.2},
        {"batch_key": "batch"},
        {"covariates": "z"},
    ],
    ids=str,
)
def test_each_parameter_of_fraction_expressing_changes_the_profile(options):
    rng = np.random.default_rng(0)
    s = sim.draw_size_factors(80, rng)
    batch = np.arange(80) % 2
    z = rng.normal(size=80)
    term = batch if "batch_key" in options else z if "covariates" in options else np.zeros(80)
    x = sim.draw_counts(sim.gamma(0.3), 8, 1, s, rng, bias=np.exp(term - term.mean())[:, None])[:, 0]
    adata = sim.make_adata(x[:, None], s, batch=batch, z=z)
    scp.tl.fraction_expressing(adata, threshold=8, size_factors="s", **options)
    cutoff = 8 / options.get("target_sum", np.median(s))
    if term.any():
        regression = sm.NegativeBinomial(x, sm.add_constant(term), offset=np.log(s / 2000)).fit(disp=0)
        biased = s * np.exp(regression.params[1] * term)
        s = biased * s.sum() / biased.sum()
    row = scp.get.fraction_expressing(adata).iloc[0]
    assert_profile_falls_at(row, x, s, cutoff, options.get("level", 0.95), options.get("measurement_dispersion", 0))


@pytest.mark.parametrize(
    ("tool", "options"), [(scp.tl.fraction_expressing, {"threshold": 1}), (scp.tl.compare_models, {"models": "point"})]
)
def test_the_memory_guard_counts_genes_times_groups(simulated_adata, tool, options, monkeypatch):
    simulated_adata.obs["cell"] = simulated_adata.obs_names
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=100_000))
    assert_input_error(
        simulated_adata, tool, hint=Hint.REDUCE_FIT_COUNT, values=[840], groupby="cell", size_factors="s", **options
    )
    tool(simulated_adata, groupby="type", mask_var=simulated_adata.var_names == "g1", size_factors="s", **options)
    assert f"{tool.__name__}_by_type" in simulated_adata.varm


def test_a_dense_layer_needs_four_bytes_per_entry(fitted_adata, monkeypatch):
    memory = SimpleNamespace(available=4 * fitted_adata.n_obs * fitted_adata.n_vars - 1)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    assert_input_error(fitted_adata, scp.tl.posterior_mean, hint=Hint.USE_LAZY_LAYER, values=[120, 7], model="gamma")
    memory.available += 1
    scp.tl.posterior_mean(fitted_adata, model="gamma")
    assert fitted_adata.layers["posterior_mean"].nbytes == memory.available


@pytest.mark.parametrize("design", [{}, {"batch_key": "z"}, {"covariates": "z"}], ids=str)
def test_measurement_noise_alone_gives_the_standard_errors_of_a_negative_binomial_regression(design):
    rng = np.random.default_rng(0)
    s = sim.draw_size_factors(60, rng)
    z = np.arange(60) % 2
    x = sim.draw_counts(sim.gamma(0), 20, 1, s, rng, bias=1 + z[:, None] * bool(design))[:, 0]
    adata = sim.make_adata(x[:, None], s, z=z)
    row = fit_models(adata, models="gamma", measurement_dispersion=0.3, **design).iloc[0]
    terms = sm.add_constant(z) if design else np.ones(60)
    reference_fit = sm.GLM(x, terms, sm.families.NegativeBinomial(alpha=0.3), offset=np.log(s)).fit()
    assert row["gamma_dispersion"] == 0
    assert row["loglik_gamma"] == pytest.approx(reference_fit.llf, abs=0.005)
    if design:
        coefficients = scp.get.coefficients(adata).iloc[0]
        assert coefficients["gamma_coef"] == pytest.approx(reference_fit.params[1], abs=1e-3)
        assert coefficients["gamma_se"] == pytest.approx(reference_fit.bse[1], rel=0.01)
    else:
        assert row["expression_mean_se"] == pytest.approx(
            np.exp(reference_fit.params[0]) * reference_fit.bse[0], rel=0.01
        )


@pytest.mark.parametrize(("model", "theta"), [("point", 0.3), ("gamma", 0), ("gamma", 0.2)])
@pytest.mark.parametrize("groupby", [None, "type"])
def test_the_depth_test_is_the_score_test_of_a_regression(model, theta, groupby):
    rng = np.random.default_rng(0)
    s = sim.draw_size_factors(60, rng)
    group = np.arange(60) % 2
    bias = (s[:, None] / 2000) ** 0.4 * (1 + 2 * group[:, None] * bool(groupby))
    adata = sim.make_adata(sim.draw_counts(sim.gamma(0.6), 5, 1, s, rng, bias=bias, theta=theta), s, type=group)
    table = fit_models(adata, models=model, measurement_dispersion=theta, groupby=groupby)
    scp.tl.goodness_of_fit(adata, model=model, groupby=groupby)
    terms = np.column_stack([np.log(s), *([group == 0, group == 1] if groupby else [np.ones(60)])])
    rows = table.iloc[group * bool(groupby)]
    mean = s * rows[f"{model}_mean"].to_numpy()
    phi = np.asarray(rows.get("gamma_dispersion", 0))
    variance = mean + (phi + theta + phi * theta) * mean**2
    # A weighted regression of the working residuals is one step of Fisher scoring.
    regression = sm.WLS(oracles.read_counts(adata, 0) / mean - 1, terms, mean**2 / variance)
    scoring_step = regression.fit(cov_type="fixed scale")
    slope_row = scoring_step.model.pinv_wexog[0]
    standard_error = max(scoring_step.bse[0], np.linalg.norm(slope_row * regression.wendog))
    var = adata.var.rename(columns=lambda name: name.removesuffix("_by_type")).iloc[0]
    assert var["depth_slope"] == pytest.approx(scoring_step.params[0], rel=1e-6)
    assert var["depth_pval"] == pytest.approx(2 * stats.norm.sf(abs(scoring_step.params[0]) / standard_error), rel=1e-6)


@compiled
def test_counts_with_measurement_noise_fit_only_with_measurement_dispersion():
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(300, rng)
    adata = sim.make_adata(sim.draw_counts(sim.gamma(0), 10, 40, size_factors, rng, theta=0.3), size_factors)
    for theta, rejection_rate in ((0.3, 0), (None, 1)):
        fit_models(adata, models="point", measurement_dispersion=theta)
        scp.tl.goodness_of_fit(adata, model="point")
        assert (adata.var["gof_pval"] < 0.001).mean() == rejection_rate


def make_spike_ins(counts):
    adata = ad.AnnData(counts)
    adata.var_names = [f"ERCC-{k}" for k in range(adata.n_vars)]
    return adata


@pytest.mark.parametrize("level", [0.5, pytest.param(0.999, marks=compiled)])
def test_the_bound_is_where_the_least_variable_control_is_rejected_at_that_level(level):
    rng = np.random.default_rng(0)
    n_cells = 40
    x = rng.multinomial(900, rng.dirichlet([90, 60, 30], n_cells))
    result = scp.tl.measurement_dispersion(make_spike_ins(x), level=level, copy=True).uns["measurement_dispersion"]
    mean = x.mean(axis=0)
    fractions = x.sum(axis=0) / x.sum()

    def compute_min_pvalue(theta):
        variance = mean * (1 - fractions) + theta * mean**2 * (1 - 2 * fractions + fractions @ fractions)
        df = 2 * (n_cells - 1) / (2 + 1 / variance + 6 * theta)
        return stats.chi2.cdf(df * x.var(axis=0, ddof=1) / variance, df).min()

    # The bound uses half of the error rate, with a Bonferroni correction for the three genes.
    expected = optimize.brentq(lambda theta: compute_min_pvalue(theta) - (1 - level) / 2 / 3, 0, 0.1)
    assert result["bound"] == pytest.approx(expected, rel=1e-4)
    assert (result["n_cells"], result["n_genes"]) == x.shape


@compiled
def test_explicit_size_factors_leave_shared_noise_in_the_bounds():
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(400, rng)
    adata = make_spike_ins(rng.poisson(np.outer(size_factors * sim.gamma(0.1)(rng, 400), np.full(5, 0.5))))
    from_totals, from_explicit = (
        scp.tl.measurement_dispersion(adata, size_factors=argument, copy=True).uns["measurement_dispersion"]
        for argument in (None, size_factors)
    )
    assert max(from_totals["bound"], from_totals["bound_lr"]) < 0.001
    assert 0.08 < from_explicit["bound_lr"] < from_explicit["bound"] < 0.2
