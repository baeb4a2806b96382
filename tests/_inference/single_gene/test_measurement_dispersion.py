"""The bound on measurement dispersion, and negative binomial measurement."""

import numpy as np
import oracles
import pytest
import simulate as sim
from helpers import (
    MODELS,
    assert_input_error,
    assert_same_fit,
    compiled,
    fit_models,
    raises_input_error,
    round_trip,
    to_dense,
)
from scipy import optimize, stats

import sc_poisson as scp
from sc_poisson._core.limits import MAX_THETA

CONTROL_FRACTIONS = np.geomspace(1, 1e-3, 20) / np.geomspace(1, 1e-3, 20).sum()


def compute_bounds(adata, **options):
    scp.tl.measurement_dispersion(adata, **options)
    return adata.uns["measurement_dispersion"]


@compiled
@pytest.mark.parametrize(
    ("name", "expected"), [("chromium1", 0.00460), ("chromium2", 0.00217), ("dropseq", 0.00308), ("gemcode", 0.000326)]
)
def test_likelihood_ratio_bound_matches_the_paper_on_real_controls(data_directory, name, expected):
    adata = scp.datasets.ercc_controls(name, path=data_directory / "data" / f"ercc_{name}.h5ad")
    assert compute_bounds(adata)["bound_lr"] == pytest.approx(expected, rel=0.05)


def test_likelihood_ratio_at_the_bound_is_one_tenth(tmp_path):
    adata = sim.simulate_controls(CONTROL_FRACTIONS[:4], np.full(20, 500), 0.05, 0, np.random.default_rng(0))
    result = compute_bounds(adata)
    s = adata.X.sum(axis=1)

    def maximize_loglik(min_dispersion):
        def compute_loss(parameters, x):
            return -stats.nbinom.logpmf(x, 1 / parameters[1], 1 / (1 + s * parameters[0] * parameters[1])).sum()

        parameter_bounds = [(1e-3, 1), (min_dispersion, 1)]
        return -sum(
            optimize.minimize(
                compute_loss, (x.sum() / s.sum(), 0.2), (x,), "Nelder-Mead", bounds=parameter_bounds, tol=1e-7
            ).fun
            for x in adata.X.T
        )

    assert maximize_loglik(result["bound_lr"]) - maximize_loglik(1e-7) == pytest.approx(np.log(0.1), abs=0.01)
    assert np.interp(result["bound_lr"], *result["profile"].values()) == pytest.approx(np.log(0.1), abs=0.05)
    assert round_trip(adata, tmp_path, "zarr").uns["measurement_dispersion"]["bound"] == result["bound"]


@compiled
@pytest.mark.parametrize(
    ("theta", "phi", "n_cells"), [(0.005, 0, 1000), (0.005, 0.002, 1000), (0.05, 0, 84), (0.001, 0, 300)]
)
def test_calibrated_bound_covers_theta(theta, phi, n_cells, monkeypatch):
    # The likelihood profile dominates the run time, and does not affect this bound.
    monkeypatch.setattr("sc_poisson.tl._measurement_dispersion.compute_likelihood_profile", lambda _: (np.nan, [], []))
    rng = np.random.default_rng(0)
    bounds = np.array(
        [
            compute_bounds(
                sim.simulate_controls(CONTROL_FRACTIONS, 3 * sim.draw_size_factors(n_cells, rng), theta, phi, rng)
            )["bound"]
            for _ in range(120)
        ]
    )
    assert (bounds >= theta).mean() >= 0.93
    assert np.median(bounds) <= 3 * theta


def test_default_size_factors_sum_only_spike_ins():
    rng = np.random.default_rng(0)
    controls = sim.simulate_controls(CONTROL_FRACTIONS[:3], np.full(15, 100), 0.05, 0, rng)
    mixed = sim.make_adata(np.hstack([controls.X, rng.poisson(50, (15, 1)), np.zeros((15, 1))]), np.ones(15))
    mixed.var_names = [*controls.var_names, "ERCC1", "ERCC-99999"]
    bound = compute_bounds(mixed)["bound"]
    assert bound == compute_bounds(controls)["bound"]
    assert compute_bounds(controls, size_factors=controls.X.sum(axis=1))["bound"] >= bound
    tool = scp.tl.measurement_dispersion
    assert_input_error(mixed[:, ["ERCC1"]].copy(), tool, parameter="mask_var", values=["ERCC-"])
    assert_input_error(mixed, tool, parameter="mask_var", values=[2], mask_var=mixed.var_names == "ERCC1")
    assert_input_error(mixed[:5].copy(), tool, values=[5])


def test_ercc_controls_selects_one_sample_and_its_spike_ins(tmp_path, monkeypatch):
    adata = sim.make_adata([[1, 2, 0], [3, 4, 5]], [1, 1], sample=["20311", "20312"])
    adata.var_names = ["ERCC-00002", "ERCC1", "ERCC-00003"]
    adata.write_h5ad(path := tmp_path / "14634410.h5ad")
    assert to_dense(scp.datasets.ercc_controls("chromium1", path=path).X).tolist() == [[1]]
    monkeypatch.setattr("pooch.os_cache", lambda _: tmp_path)
    assert to_dense(scp.datasets.ercc_controls("chromium2").X).tolist() == [[3, 5]]
    adata[:, ["ERCC1"]].write_h5ad(path)
    with raises_input_error(values=["ERCC-"]):
        scp.datasets.ercc_controls("gemcode", path=path)


@pytest.mark.parametrize(
    ("theta", "n_cells"), [(0.05, 25), *(pytest.param(theta, 200, marks=compiled) for theta in (0.001, 0.05, 0.3, 1))]
)
def test_negative_binomial_measurement_matches_quadrature(theta, n_cells):
    adata = sim.simulate_gene_panel(n_cells)[:, [3] if n_cells < 100 else [1, 2, 3, 4, 5]].copy()
    table = fit_models(adata, measurement_dispersion=theta)
    s = adata.obs["s"].to_numpy()
    for model in MODELS:
        scp.tl.posterior_mean(adata, model=model, target_sum=1)
        for gene in range(adata.n_vars):
            g = scp.get.expression_model(adata, gene, model)
            x = oracles.read_counts(adata, gene)
            expected = oracles.nb_measurement_loglik(g, x, s, theta)
            assert table[f"loglik_{model}"][gene] == pytest.approx(expected, abs=0.01)
            assert g.logpmf(x, s).sum() == pytest.approx(expected, abs=1e-3)
            for cell in (np.argmin(x), np.argmax(x)):
                mass, first_moment = (
                    oracles.expect(g, lambda lam, k=k: lam**k, x[cell], s[cell], theta) for k in range(2)
                )
                assert adata.layers["posterior_mean"][cell, gene] == pytest.approx(first_moment / mass, rel=1e-4)
    g = scp.get.expression_model(adata, 0, "unimodal")
    assert g.count_cdf(2, 900) == pytest.approx(np.exp(g.logpmf([0, 1, 2], 900)).sum(), abs=1e-6)


@compiled
@pytest.mark.filterwarnings("ignore::scipy.integrate.IntegrationWarning")  # from components that underflow
@pytest.mark.parametrize("theta", [0.001, 1])
def test_outlying_count_has_the_same_likelihood_in_fit_and_model(theta):
    x = np.array([0, 3, 1_000_000])
    s = np.array([1, 2, 1.5])
    n_repeats = [30, 29, 1]
    adata = sim.make_adata(np.repeat(x, n_repeats)[:, None], np.repeat(s, n_repeats))
    row = fit_models(adata, measurement_dispersion=theta, models=[*MODELS, "point_expfam"]).iloc[0]
    for model in (*MODELS, "point_expfam"):
        g = scp.get.expression_model(adata, 0, model)
        if model == "point":  # its probabilities underflow
            expected = stats.nbinom.logpmf(x, 1 / theta, 1 / (1 + s * g.mean() * theta))
        else:
            expected = np.log([oracles.expect(g, np.ones_like, *cell, theta) for cell in zip(x, s, strict=True)])
        np.testing.assert_allclose(g.logpmf(x, s), expected, rtol=0, atol=1e-5)
        assert row[f"loglik_{model}"] == pytest.approx(expected @ n_repeats, abs=0.01)


@compiled
def test_zeros_far_below_a_gamma_have_the_same_likelihood_in_fit_and_model():
    rng = np.random.default_rng(0)
    x = np.append(np.zeros(40), rng.poisson(1e4 * rng.exponential(1, (2, 3000)).prod(axis=0)))
    n_repeats = 50
    adata = sim.make_adata(np.repeat(x, n_repeats)[:, None], 1.0)
    row = fit_models(adata, measurement_dispersion=1, models="gamma").iloc[0]
    g = scp.get.expression_model(adata, 0, "gamma")
    assert g.logpmf(0, 1) == pytest.approx(np.log(oracles.expect(g, np.ones_like, 0, 1, 1)), abs=1e-5)
    assert row["loglik_gamma"] == pytest.approx(n_repeats * g.logpmf(x, 1).sum(), abs=0.01)


@compiled
@pytest.mark.parametrize("theta", [1e-7, 1e-10, 1e-15])
def test_small_dispersion_converges_to_poisson(simulated_adata, theta):
    assert_same_fit(fit_models(simulated_adata, measurement_dispersion=theta), fit_models(simulated_adata))


@compiled
def test_measurement_dispersion_is_excluded_from_expression_dispersion():
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(3000, rng)
    adata = sim.make_adata(sim.draw_counts(sim.gamma(0.1), 20, 10, size_factors, rng, theta=0.1), size_factors)
    assert fit_models(adata, measurement_dispersion=0.1, models="gamma")["gamma_dispersion"].mean() == pytest.approx(
        0.1, abs=0.005
    )


def test_out_of_range_dispersion_raises(simulated_adata):
    assert_input_error(
        simulated_adata, parameter="measurement_dispersion", values=[100, MAX_THETA], measurement_dispersion=100
    )
    assert_input_error(simulated_adata, parameter="measurement_dispersion", values=[-0.1], measurement_dispersion=-0.1)
