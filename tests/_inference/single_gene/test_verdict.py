"""Calibration and power of the verdicts. benchmarks/calibration.py has the full grid."""

import numpy as np
import pytest
import simulate as sim
from helpers import compiled, fit_models
from scipy import stats

import sc_poisson as scp


def fit_simulated_genes(shape, mean, n_cells, n_genes, seed=0):
    rng = np.random.default_rng(seed)
    size_factors = sim.draw_size_factors(n_cells, rng)
    return fit_models(sim.make_adata(sim.draw_counts(shape, mean, n_genes, size_factors, rng), size_factors))


@compiled
@pytest.mark.parametrize(
    ("phi", "mean", "n_cells"),
    [(0, 0.01, 5000), (0, 100, 200), (0.05, 10, 500), (1, 3, 1000), (5, 5, 200), (5, 100, 200)],
)
def test_true_models_are_rarely_called_richer(phi, mean, n_cells):
    allowed = ["point", "gamma"] if phi else ["point"]
    verdicts = fit_simulated_genes(sim.gamma(phi), mean, n_cells, 500)["expression_model"]
    assert (~verdicts.isin(allowed)).mean() <= 0.03


@compiled
@pytest.mark.parametrize("shape", [sim.point_gamma(0.7, 2), sim.point_gamma(0.3, 0.05)])
def test_point_gamma_genes_are_rarely_called_npmle(shape):
    assert (fit_simulated_genes(shape, 50, 200, 500)["expression_model"] == "npmle").mean() <= 0.03


@compiled
@pytest.mark.parametrize("shape", [sim.log_normal(1.5), sim.uniform(1)])
def test_unimodal_genes_are_rarely_called_multimodal(shape):
    assert fit_simulated_genes(shape, 100, 200, 400)["multimodal"].mean() <= 0.03


@compiled
@pytest.mark.parametrize(
    ("shape", "mean", "verdict"),
    [
        (sim.point_gamma(0.4, 0.2), 5, "point_gamma"),
        (sim.log_normal(1.5), 2, "unimodal"),
        (sim.bimodal(0.4, 10), 10, "npmle"),
        (sim.gamma(1), 1, "gamma"),
    ],
)
def test_clear_structure_gets_the_true_verdict(shape, mean, verdict):
    assert (fit_simulated_genes(shape, mean, 2000, 100)["expression_model"] == verdict).mean() >= 0.9


@pytest.mark.parametrize("models", ["point", "point_expfam"])
def test_there_is_no_verdict_without_a_comparison(simulated_adata, models):
    table = fit_models(simulated_adata[:, [2, 3]].copy(), models=models)
    assert table["expression_model"].isna().all()
    assert (table["expression_var"] > 0).all()


def test_boundary_tests_are_half_chi_squared(fitted_adata):
    table = scp.get.model_comparison(fitted_adata).query("log_ratio_gamma > 0")
    np.testing.assert_allclose(table["pval_gamma"], stats.chi2.sf(2 * table["log_ratio_gamma"], 1) / 2)


def test_moments_are_those_of_the_verdict(fitted_adata):
    for gene, row in fitted_adata.var.dropna(subset="expression_model").iterrows():
        g = scp.get.expression_model(fitted_adata, gene, "gamma" if row["expression_model"] == "point" else None)
        assert (g.mean(), g.var()) == pytest.approx((row["expression_mean"], row["expression_var"]), rel=1e-12)


@compiled
def test_marker_genes_match_the_paper(load_dataset):
    pbmc = load_dataset("pbmc3k")
    scp.tl.compare_models(pbmc, mask_var=pbmc.var_names == "PPBP")
    assert pbmc.var.loc["PPBP", "expression_model"] == "unimodal"
    sorted_cells = load_dataset("pbmc_facs")
    markers = ["HLA-DRA", "CD79A", "CD79B", "HLA-DPA1"]
    mixture = sorted_cells.obs["subpop"].isin(["B cell", "T cell"])
    scp.tl.compare_models(sorted_cells, mask_obs=mixture, mask_var=sorted_cells.var_names.isin(markers))
    assert sorted_cells.var.loc[markers[:2], "multimodal"].all()
    assert sorted_cells.var.loc[markers, "expression_model"].isin(["point_gamma", "unimodal", "npmle"]).all()
