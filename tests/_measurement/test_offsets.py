"""Gene-specific size factors: for a dominant gene, and for the residual variation around a low-rank fit."""

import anndata as ad
import dask.array as da
import numpy as np
import oracles
import pytest
import simulate as sim
from helpers import assert_input_error, assert_same_fit, compiled, round_trip, sum_rows

import sc_poisson as scp
from sc_poisson._core.hints import Hint

NON_GAMMA_MODELS = ["point_gamma", "unimodal", "npmle"]


def simulate_dominant_gene(n_cells=120, seed=0):
    """Simulate counts in which gene 3 is Gamma, and has a fifth of the molecules of the cells of type a."""
    rng = np.random.default_rng(seed)
    sizes = sim.draw_size_factors(n_cells, rng)
    cell_type = np.where(np.arange(n_cells) % 4, "b", "a")
    counts = sim.draw_counts(sim.gamma(0), 4, 40, sizes, rng)
    bias = np.where(cell_type == "a", 1, 0.1)[:, None]
    counts[:, [3]] = sim.draw_counts(sim.gamma(0.5), 40, 1, sizes, rng, bias=bias)
    return sim.make_adata(counts, sizes, type=cell_type, z=rng.normal(size=n_cells))


def compute_dominant_gene_inputs(adata):
    """Return the counts of gene 3, and its size factors: the rescaled totals of the other genes."""
    x = oracles.read_counts(adata, 3)
    totals = sum_rows(adata)
    return x, (totals - x) / (1 - x.sum() / totals.sum())


@pytest.mark.parametrize("selection", ["subset", "mask_obs", "groupby"])
def test_dominant_gene_is_normalized_by_the_total_of_the_other_genes(selection, tmp_path):
    adata = simulate_dominant_gene()
    is_a = (adata.obs["type"] == "a").to_numpy()
    options = {"models": "gamma", "mask_var": np.arange(40) < 5}
    subset = adata[is_a].copy()
    x, s = compute_dominant_gene_inputs(subset)
    groupby = "type" if selection == "groupby" else None
    adata = subset.copy() if selection == "subset" else adata
    scp.tl.compare_models(adata, groupby=groupby, mask_obs=is_a if selection == "mask_obs" else None, **options)
    adata = round_trip(adata, tmp_path, "h5ad")[subset.obs_names]
    table = scp.get.model_comparison(adata, groupby).drop_duplicates("gene").set_index("gene")
    assert table["loglik_gamma"]["g3"] == pytest.approx(oracles.maximize_gamma(x, s, inflated=False), abs=0.01)
    expected_loglik = oracles.maximize_gamma(oracles.read_counts(subset, 4), sum_rows(subset), inflated=False)
    assert table["loglik_gamma"]["g4"] == pytest.approx(expected_loglik, abs=0.01)
    shape = 1 / table["gamma_dispersion"]["g3"]
    mean = table["gamma_mean"]["g3"]
    posterior_mean = scp.get.posterior(adata, "g3", model="gamma", groupby=groupby, target_sum=1)["mean"]
    np.testing.assert_allclose(posterior_mean, (shape + x) / (s + shape / mean), rtol=1e-4)


def test_explicit_size_factors_get_no_dominant_gene_offset():
    adata = simulate_dominant_gene()[::4].copy()
    scp.tl.compare_models(adata, models="gamma", size_factors=sum_rows(adata), mask_var=np.arange(40) == 3)
    expected = oracles.maximize_gamma(oracles.read_counts(adata, 3), sum_rows(adata), inflated=False)
    assert adata.var["loglik_gamma"]["g3"] == pytest.approx(expected, abs=0.01)


@compiled
@pytest.mark.parametrize("options", [{}, {"covariates": "z"}, {"batch_key": "half"}])
@pytest.mark.parametrize("storage", ["memory", "backed", "dask"])
def test_dominant_gene_offset_applies_to_every_storage_and_design(storage, options, tmp_path):
    adata = simulate_dominant_gene(800)[::4].copy()
    adata.obs["half"] = np.arange(200) % 2
    expected = adata.copy()
    scp.tl.compare_models(expected, size_factors=compute_dominant_gene_inputs(adata)[1], **options)
    if storage == "backed":
        adata.write_h5ad(tmp_path / "counts.h5ad")
        adata = ad.read_h5ad(tmp_path / "counts.h5ad", backed="r")
    elif storage == "dask":
        adata.X = da.from_array(adata.X.toarray(), chunks=(64, 40))
    scp.tl.compare_models(adata, **options)
    assert_same_fit(adata.var.iloc[[3]], expected.var.iloc[[3]], atol=0.02)


@compiled
def test_dominant_gamma_gene_gets_the_gamma_verdict():
    verdicts = []
    for seed in range(10):
        adata = simulate_dominant_gene(8000, seed)[::4].copy()
        scp.tl.compare_models(adata, mask_var=np.arange(40) == 3)
        verdicts.append(adata.var["expression_model"]["g3"])
    assert verdicts.count("gamma") >= 9


@pytest.fixture(scope="module")
def residual_fit_adata():
    """Three cell types. The noise of the first 20 genes is point-Gamma, and that of the others is Gamma."""
    rng = np.random.default_rng(0)
    shape = (900, 300)
    sizes = sim.draw_size_factors(shape[0], rng)
    type_means = rng.lognormal(0, 1, (3, shape[1]))
    noise = np.where(np.arange(shape[1]) < 20, sim.point_gamma(0.4, 0.1)(rng, shape), sim.gamma(0.1)(rng, shape))
    adata = sim.make_adata(rng.poisson(3 * type_means[np.arange(shape[0]) % 3] * noise * sizes[:, None] / 2000), sizes)
    scp.tl.low_rank(adata, 4, size_factors="s", mask_var=np.arange(shape[1]) % 10 > 0, key_added="k")
    scp.tl.compare_models(adata, size_factors="s", key_added="pooled")
    scp.tl.compare_models(adata, size_factors="s", given="k_low_rank")
    return adata


@compiled
def test_given_restricts_the_comparison_to_the_residual_noise(residual_fit_adata):
    point_gamma = residual_fit_adata.var[:20]
    gamma = residual_fit_adata.var[20:]
    assert gamma["pooled_expression_model"].isin(NON_GAMMA_MODELS).mean() > 0.5
    assert gamma["expression_model"].isin(NON_GAMMA_MODELS).mean() <= 0.03
    assert (point_gamma["expression_model"] == "point_gamma").mean() >= 0.9
    assert point_gamma["point_gamma_pi"].median() == pytest.approx(0.4, abs=0.03)
    assert gamma["gamma_dispersion"].median() == pytest.approx(0.1, rel=0.1)
    assert (gamma["gamma_mean"] / gamma["pooled_point_mean"]).median() == pytest.approx(1, rel=0.02)


@compiled
def test_given_does_not_predict_a_count_from_itself():
    rng = np.random.default_rng(0)
    sizes = sim.draw_size_factors(600, rng)
    adata = sim.make_adata(sim.draw_counts(sim.gamma(0.5), 30, 40, sizes, rng), sizes)
    scp.tl.low_rank(adata, 10, size_factors="s")
    scp.tl.compare_models(adata, size_factors="s", given="low_rank")
    assert adata.var["low_rank_dispersion"].mean() < 0.45
    assert adata.var["gamma_dispersion"].mean() == pytest.approx(0.5, rel=0.05)


@compiled
def test_diagnostics_use_the_stored_offsets_of_given(residual_fit_adata, tmp_path):
    adata = round_trip(residual_fit_adata, tmp_path, "h5ad")[::2, 20:60].copy()
    scp.tl.goodness_of_fit(adata)
    assert (adata.var["gof_pval"] < 0.01).mean() <= 0.05
    expected, observed = scp.pl.zeros(adata, models="gamma", return_fig=True).axes[0].collections[0].get_offsets().T
    np.testing.assert_allclose(expected, observed, atol=0.05)
    assert_input_error(adata, scp.tl.posterior_mean, values=["compare_models", "k_low_rank"], model="verdict")


def test_invalid_given_raises(simulated_adata):
    assert_input_error(
        simulated_adata, parameter="given", values=["autoencoder"], size_factors="s", given="autoencoder"
    )
    assert_input_error(
        simulated_adata, hint=Hint.RUN_TOOL, values=["scp.tl.low_rank"], size_factors="s", given="low_rank"
    )
    # `given` requires the log link, and at least 5 fitted genes.
    for values, options in ((["log"], {"link": "identity"}), ([5], {"mask_var": np.arange(7) < 3})):
        scp.tl.low_rank(simulated_adata, 1, size_factors="s", max_iter=2, **options)
        assert_input_error(simulated_adata, parameter="given", values=values, size_factors="s", given="low_rank")


def test_stored_offsets_reproduce_the_likelihood(simulated_adata):
    scp.tl.low_rank(simulated_adata, 1, size_factors="s", max_iter=2)
    scp.tl.compare_models(simulated_adata, size_factors="s", given="low_rank", models="gamma")
    offsets = simulated_adata.obsm["given"] @ simulated_adata.varm["given"][2]
    sizes = simulated_adata.obs["s"].to_numpy() * np.exp(offsets)
    expected = oracles.maximize_gamma(oracles.read_counts(simulated_adata, 2), sizes, inflated=False)
    assert simulated_adata.var["loglik_gamma"].iloc[2] == pytest.approx(expected, abs=0.01)
