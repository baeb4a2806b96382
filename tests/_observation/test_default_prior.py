"""The default, cell-specific prior, checked against simulated expression."""

import logging

import anndata as ad
import numpy as np
import pytest
from helpers import assert_input_error, compiled, round_trip
from oracles import zinb_logpmf
from planted import get_parameters, simulate_low_rank
from scipy import integrate, sparse, stats

import sc_poisson as scp
from sc_poisson._anndata.results.single_gene import SEPARATE_PRIORS_WARNING
from sc_poisson._expression.multi_gene import sample

pytestmark = pytest.mark.usefixtures("allow_small_panels")

GAMMA_OPTIONS = {"models": "gamma", "size_factors": "size"}


@pytest.fixture(scope="module", autouse=True)
def _limit_ranks():
    """Keep fits fast without the JIT."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sc_poisson._inference.multi_gene.cell_prior.RANKS", (0, 1, 2))
        yield


def simulate_two_types(n_cells, n_genes, *, fold=10.0, depth=1.0, phi=0.2, seed=0):
    """Simulate two cell types, each with a quarter of the genes as markers."""
    rng = np.random.default_rng(seed)
    cell_type = np.arange(n_cells) % 2
    sizes = rng.lognormal(np.log(1000), 0.3, n_cells)
    means = depth / 1000 * np.where(np.arange(n_genes) // 2 % 4 == cell_type[:, None], 1 / fold, 1.0)
    counts = rng.poisson(sizes[:, None] * means * rng.gamma(1 / phi, phi, means.shape))
    adata = ad.AnnData(sparse.csr_matrix(counts), layers={"truth": means})
    adata.obs["size"] = sizes
    adata.obs["type"] = cell_type.astype(str)
    adata.obs["half"] = rng.choice(["a", "b"], n_cells)
    return adata


def compute_posterior_mean(adata, **options):
    """Return the posterior means on the scale of layers["truth"], without modifying `adata`."""
    estimated = scp.tl.posterior_mean(adata, target_sum=1, key_added="new", copy=True, **options)
    (name,) = (name for name in estimated.layers if name and name.startswith("new_"))
    return np.asarray(estimated.layers[name])


def compute_recovered_fraction(adata, values):
    """Return each marker's difference between the types in `values`, as a fraction of the true difference."""
    is_type_0 = (adata.obs["type"] == "0").to_numpy()
    estimated, true = (
        matrix[is_type_0].mean(axis=0) - matrix[~is_type_0].mean(axis=0) for matrix in (values, adata.layers["truth"])
    )
    return estimated[true != 0] / true[true != 0]


@pytest.fixture(scope="module")
def _adata_pair():
    adata = simulate_two_types(50, 12, fold=30, depth=20, phi=0.05)
    scp.tl.compare_models(adata, **GAMMA_OPTIONS, mask_var=np.arange(12) < 11)
    return adata, scp.tl.posterior_mean(adata, target_sum=1, copy=True)


@pytest.fixture
def adata_pair(_adata_pair):
    """An AnnData with a single-gene fit of all but the last gene, and a copy with the default posterior means."""
    return tuple(adata.copy() for adata in _adata_pair)


def test_get_posterior_writes_nothing_and_agrees_with_the_layer(adata_pair):
    adata, estimated = adata_pair
    table = scp.get.posterior(adata, [4, 0], target_sum=1)
    assert set(adata.uns) == {"compare_models"}
    assert estimated.uns["cell_prior"]["params"]["n_comps"] == 1
    np.testing.assert_allclose(table["mean"], estimated.layers["posterior_mean"][:, [4, 0]].T.ravel(), rtol=1e-6)
    assert np.isnan(estimated.layers["posterior_mean"]).all(axis=0).tolist() == [False] * 11 + [True]


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_a_saved_subset_keeps_the_prior(adata_pair, suffix, tmp_path):
    _, estimated = adata_pair
    cells = [7, 2, 30]
    genes = [5, 11, 0]
    subset = round_trip(estimated[cells][:, genes].copy(), tmp_path, suffix)
    np.testing.assert_allclose(
        compute_posterior_mean(subset), estimated.layers["posterior_mean"][cells][:, genes], rtol=1e-6
    )


def test_a_refit_removes_the_prior(adata_pair):
    adata, estimated = adata_pair
    for target in adata_pair:
        scp.tl.compare_models(target, **GAMMA_OPTIONS)
    for attribute in ("obs", "var", "obsm", "varm", "layers", "uns"):
        assert set(getattr(estimated, attribute).keys()) == set(getattr(adata, attribute).keys())


def test_rank_0_equals_the_verdict_prior_and_dropped_genes_log_a_warning(adata_pair, caplog):
    subset = adata_pair[0][:, :1].copy()
    with caplog.at_level(logging.WARNING, "sc_poisson"):
        scp.tl.posterior_mean(subset)
    # The warning reports the number of remaining genes.
    assert any(record.levelno == logging.WARNING and record.args == (1,) for record in caplog.records)
    assert subset.uns["cell_prior"]["params"]["n_comps"] == 0
    np.testing.assert_array_equal(
        compute_posterior_mean(subset), compute_posterior_mean(adata_pair[0], model="verdict")[:, :1]
    )


def test_a_stored_fit_is_used_if_it_is_compatible(adata_pair):
    _, adata = adata_pair
    default = compute_posterior_mean(adata)
    fast_options = {"size_factors": "size", "max_iter": 2}
    scp.tl.low_rank(adata, 1, **fast_options)
    np.testing.assert_array_equal(
        compute_posterior_mean(adata)[:, :11], compute_posterior_mean(adata, model="low_rank")[:, :11]
    )
    adata.layers["other"] = adata.X[::-1]
    for incompatible in (
        {"layer": "other"},
        {"noise": None},
        {"mask_obs": adata.obs["type"] == "0"},
        {"batch_key": "type"},
        {"size_factors": None},
    ):
        scp.tl.low_rank(adata, 1, **fast_options | incompatible)
        np.testing.assert_array_equal(compute_posterior_mean(adata), default)
    del adata.uns["compare_models"]
    np.testing.assert_array_equal(compute_posterior_mean(adata), compute_posterior_mean(adata, model="low_rank"))


def test_measurement_noise_matches_quadrature():
    adata = simulate_low_rank(noise="gamma", depth=20)
    theta = 0.05
    scp.tl.compare_models(adata, **GAMMA_OPTIONS, measurement_dispersion=theta)
    scp.tl.low_rank(adata, 1, size_factors="size", max_iter=5)
    means, total_dispersion, _ = get_parameters(adata)
    gene = total_dispersion.argmax()
    u = np.linspace(1e-6, 20, 20_001)[:, None]
    phi = (1 + total_dispersion[gene]) / (1 + theta) - 1
    m = means[:, gene]
    density = stats.gamma.pdf(u, 1 / phi, scale=phi) * np.exp(zinb_logpmf(adata.X.toarray()[:, gene], m * u, theta))
    mass, moment1, moment2 = (integrate.trapezoid(density * u**k, axis=0) for k in range(3))
    table = scp.get.posterior(adata, int(gene), target_sum=1)
    scale = m / adata.obs["size"].to_numpy()
    # The relative error of the Gamma approximation to the posterior is about θ.
    np.testing.assert_allclose(table["mean"], scale * moment1 / mass, rtol=theta)
    np.testing.assert_allclose(table["sd"], scale * np.sqrt(moment2 / mass - (moment1 / mass) ** 2), rtol=2 * theta)


def test_group_effects_differ_from_1_only_with_evidence():
    adata = simulate_two_types(120, 1, fold=8, depth=2)
    adata = ad.concat(
        [adata, simulate_two_types(120, 1, fold=1, depth=2, seed=1)], axis=1, merge="first", index_unique="-"
    )
    adata.obs.loc["0", "type"] = None
    scp.tl.compare_models(adata, **GAMMA_OPTIONS, groupby="type")
    scp.tl.posterior_mean(adata, groupby="type", target_sum=1)
    values = adata.layers["posterior_mean_by_type"]
    effects = adata.varm["cell_prior_by_type_groups"]
    assert effects[0, 1] / effects[0, 0] == pytest.approx(8, rel=0.35)
    assert (effects[1] == 1).all()
    sizes = np.where(adata.obs["type"] == "0", adata.obs["size"], 0)
    assert sizes @ values[:, 0] == pytest.approx(((sizes > 0) @ adata.X)[0], rel=0.15)
    np.testing.assert_allclose(compute_posterior_mean(adata[:3].copy(), groupby="type"), values[:3], rtol=1e-6)


@pytest.mark.parametrize("model", [{}, {"link": "identity", "penalty": 1}])
def test_genes_outside_a_fit_retain_their_type_difference_and_total_count(model, monkeypatch):
    monkeypatch.setattr(sample, "MAX_SAMPLE_CELLS", 40)
    adata = simulate_two_types(80, 10, depth=8, phi=0.02)
    scp.tl.low_rank(adata, 2 if model else 1, **model, size_factors="size", mask_var=np.arange(10) < 8, max_iter=8)
    values = compute_posterior_mean(adata, model="low_rank")
    assert adata.var["low_rank_regressed"].tolist() == [False] * 8 + [True] * 2
    np.testing.assert_allclose(compute_recovered_fraction(adata, values)[-2:], 1, atol=0.15)
    np.testing.assert_allclose(adata.obs["size"] @ values[:, 8:], np.ravel(adata.X[:, 8:].sum(axis=0)), rtol=0.01)


def test_missing_loadings_of_genes_outside_a_fit_are_computed_on_read():
    adata = simulate_two_types(30, 6, depth=8)
    scp.tl.low_rank(adata, 1, size_factors="size", mask_var=np.arange(6) > 0, max_iter=2)
    expected = compute_posterior_mean(adata)
    slots = adata.uns["low_rank"]["slots"]
    slots["var"] = slots["var"][slots["var"] != "low_rank_regressed"]
    adata.varm["low_rank"][0] = 0
    np.testing.assert_allclose(compute_posterior_mean(adata), expected, rtol=1e-6)


def test_too_few_cells_to_hold_out_get_the_verdict_prior():
    adata = simulate_two_types(4, 4, depth=50)
    scp.tl.compare_models(adata, **GAMMA_OPTIONS)
    np.testing.assert_array_equal(compute_posterior_mean(adata), compute_posterior_mean(adata, model="verdict"))


@compiled
@pytest.mark.parametrize("mask_var", [None, np.arange(120) < 3])
def test_marker_differences_are_recovered(mask_var):
    adata = simulate_two_types(1000, 120, depth=0.5)
    scp.tl.compare_models(adata, **GAMMA_OPTIONS, mask_var=mask_var)
    assert np.nanmedian(compute_recovered_fraction(adata, compute_posterior_mean(adata))) == pytest.approx(1, abs=0.1)
    assert np.nanmedian(compute_recovered_fraction(adata, compute_posterior_mean(adata, model="verdict"))) < 0.4


@compiled
def test_independent_genes_get_rank_0_although_they_sum_to_the_size_factor():
    adata = simulate_two_types(1000, 40, fold=1, depth=np.geomspace(100, 0.5, 40), phi=0.5)
    scp.tl.compare_models(adata, models="gamma")
    np.testing.assert_array_equal(compute_posterior_mean(adata), compute_posterior_mean(adata, model="verdict"))


@compiled
def test_prior_does_not_predict_a_genes_noise_from_that_gene():
    adata = simulate_low_rank(1000, 12, noise="gamma", depth=50)
    scp.tl.compare_models(adata, **GAMMA_OPTIONS)
    table = scp.get.posterior(adata, list(adata.var_names))
    # A posterior's shape is 1 / φ + x.
    phi = 1 / ((table["mean"] / table["sd"]) ** 2 - table["count"]).to_numpy()[:: adata.n_obs]
    assert 0.9 < np.min(phi / adata.var["phi"]) < np.median(phi / adata.var["phi"]) < 1.6


@compiled
def test_random_halves_differ_only_under_a_named_family_which_warns(caplog):
    adata = simulate_two_types(1000, 200, depth=0.1)
    scp.tl.compare_models(adata, **GAMMA_OPTIONS, groupby="half")
    is_half_a = (adata.obs["half"] == "a").to_numpy()
    significant_fractions = []
    for model in (None, "verdict", "gamma"):
        values = compute_posterior_mean(adata, groupby="half", model=model)
        significant_fractions.append(np.mean(stats.mannwhitneyu(values[is_half_a], values[~is_half_a]).pvalue < 0.001))
    assert max(significant_fractions[:2]) <= 0.02 < 0.5 < significant_fractions[2]
    assert [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING] == [
        SEPARATE_PRIORS_WARNING
    ]


@compiled
def test_bias_is_removed_within_groups_and_a_gene_undetected_in_one_batch_keeps_its_scale():
    adata = simulate_two_types(1200, 80, depth=4)
    rng = np.random.default_rng(0)
    is_second_batch = rng.random(1200) < np.where(adata.obs["type"] == "0", 0.8, 0.2)
    capture_rate = np.where(is_second_batch[:, None], np.append(rng.uniform(0.3, 1, 79), 0), 1)
    adata.X = sparse.csr_matrix(rng.binomial(adata.X.toarray(), capture_rate))
    adata.obs["batch"] = is_second_batch.astype(str)
    scp.tl.compare_models(adata, **GAMMA_OPTIONS, groupby="type", batch_key="batch")
    scp.tl.low_rank(adata, 1, size_factors="size")  # incompatible, since it has no batch terms
    values = compute_posterior_mean(adata, groupby="type")
    for cell_type in "01":
        is_in_type = (adata.obs["type"] == cell_type).to_numpy()
        ratios = values[is_in_type & is_second_batch].mean(axis=0) / values[is_in_type & ~is_second_batch].mean(axis=0)
        assert np.percentile(np.abs(np.log(ratios)), 90) < 0.15
    assert adata.obs["size"] @ values[:, -1] == pytest.approx(adata.X[:, -1].sum(), rel=0.1)


@compiled
@pytest.mark.parametrize("chunks", [(70, -1), (-1, 9)])
def test_dask_and_threads_give_the_same_layer(chunks, monkeypatch):
    da = pytest.importorskip("dask.array")
    monkeypatch.setattr(sample, "MAX_SAMPLE_CELLS", 150)
    monkeypatch.setattr("sc_poisson._counts.tiles.TILE_NONZEROS", 2000)
    adata = simulate_two_types(200, 30, depth=4)
    lazy = ad.AnnData(da.from_array(adata.X.toarray(), chunks), obs=adata.obs)
    for target, n_jobs in ((adata, 1), (lazy, 3)):
        scp.tl.compare_models(target, **GAMMA_OPTIONS, groupby="type")
        scp.tl.posterior_mean(target, groupby="type", n_jobs=n_jobs)
    name = "posterior_mean_by_type"
    np.testing.assert_allclose(lazy.layers[name].compute(), adata.layers[name], rtol=1e-6)


def project_new_batch(n_cells, n_genes):
    """Return a reference of two batches, a third batch of one type without counts of the last gene, and its bias."""
    reference = simulate_two_types(n_cells, n_genes, depth=10)
    query = simulate_two_types(n_cells, n_genes, depth=10, seed=1)
    scp.tl.low_rank(reference, 1, size_factors="size", batch_key="half", max_iter=10)
    query = query[::2].copy()
    rng = np.random.default_rng(0)
    bias = np.append(rng.lognormal(0, 0.4, n_genes - 1), 0)
    query.X = sparse.csr_matrix(rng.poisson(query.obs[["size"]].to_numpy() * query.layers["truth"] * bias))
    query.obs["half"] = "c"
    scp.tl.project(query, reference)
    return reference, query, bias


def test_gene_undetected_in_a_new_batch_keeps_its_scale():
    _, query, _ = project_new_batch(60, 8)
    assert compute_posterior_mean(query)[:, -1].mean() == pytest.approx(query.layers["truth"][0, -1], rel=0.15)


@compiled
def test_projection_separates_the_bias_of_a_new_batch_from_its_cell_type():
    _, query, bias = project_new_batch(400, 100)
    estimated_bias = (query.obsm["low_rank_design"] @ query.varm["low_rank_bias"].T)[0]
    errors = np.log(compute_posterior_mean(query).mean(axis=0) / query.layers["truth"][0])
    assert np.corrcoef(estimated_bias[:-1], np.log(bias[:-1]))[0, 1] > 0.95
    assert np.sqrt(np.mean(errors**2)) < 0.15
    reprojected = scp.tl.project(query, query, copy=True)
    np.testing.assert_allclose(reprojected.obsm["X_low_rank"], query.obsm["X_low_rank"], atol=1e-6)


def test_a_projection_is_not_reused_as_the_default_prior(adata_pair):
    adata, estimated = adata_pair
    reference = adata[::2].copy()
    scp.tl.low_rank(reference, 1, size_factors="size", max_iter=2)
    scp.tl.project(adata, reference)
    np.testing.assert_array_equal(compute_posterior_mean(adata), estimated.layers["posterior_mean"])


@pytest.mark.parametrize("model", [None, "verdict", "gamma", "low_rank"])
@pytest.mark.parametrize("groupby", [None, "half"])
def test_cells_that_a_fit_excluded_have_missing_posteriors(model, groupby, caplog):
    adata = simulate_two_types(30, 4, depth=20)
    is_fitted = (adata.obs["type"] == "0").to_numpy()
    options = {"model": model, "groupby": None if model == "low_rank" else groupby}
    scp.tl.compare_models(adata, **GAMMA_OPTIONS, groupby=groupby, mask_obs=is_fitted)
    scp.tl.low_rank(adata, 1, size_factors="size", mask_obs=is_fitted, max_iter=2)
    np.testing.assert_array_equal(np.isfinite(compute_posterior_mean(adata, **options)).T, [is_fitted] * 4)
    assert "15 cells" in caplog.text
    table = scp.get.posterior(adata, 0, **options)
    np.testing.assert_array_equal(table.loc[:, "mean":].notna().T, [is_fitted] * 5)
    assert np.isnan(compute_posterior_mean(adata[~is_fitted].copy(), **options)).all()


def test_given_raises_for_cells_that_its_fit_excluded():
    adata = simulate_two_types(30, 6, depth=20)
    is_fitted = np.arange(30) < 20
    scp.tl.low_rank(adata, 1, size_factors="size", mask_obs=is_fitted, max_iter=2)
    assert_input_error(adata, parameter="given", values=[10], given="low_rank", **GAMMA_OPTIONS)
    scp.tl.compare_models(adata, given="low_rank", mask_obs=is_fitted, **GAMMA_OPTIONS)
    assert (scp.get.model_comparison(adata)["n_cells"] == 20).all()


@compiled
def test_an_unlabeled_cell_type_keeps_its_markers_or_is_missing():
    adata = simulate_two_types(200, 16, fold=30, depth=10, phi=0.05)
    is_labeled = (adata.obs["type"] == "0").to_numpy()
    adata.obs["label"] = adata.obs["half"].where(is_labeled)
    scp.tl.compare_models(adata, **GAMMA_OPTIONS, groupby="label")
    values = compute_posterior_mean(adata, groupby="label")
    np.testing.assert_allclose(compute_recovered_fraction(adata, values), 1, atol=0.15)
    values = compute_posterior_mean(adata, groupby="label", model="verdict")
    is_marker = np.ptp(adata.layers["truth"], axis=0) > 0
    np.testing.assert_array_equal(np.isnan(values), np.outer(~is_labeled, is_marker))


@compiled
def test_projected_cells_of_a_new_type_keep_their_markers():
    adata = simulate_two_types(200, 16, fold=30, depth=10, phi=0.05)
    reference = adata[::2].copy()
    query = adata[1::2].copy()
    scp.tl.low_rank(reference, 1, size_factors="size", max_iter=10)
    scp.tl.project(query, reference)
    totals = query.obs["size"] @ compute_posterior_mean(query)
    np.testing.assert_allclose(totals, np.ravel(query.X.sum(axis=0)), rtol=0.15)
