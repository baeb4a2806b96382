import logging

import anndata as ad
import numpy as np
import pytest
from helpers import assert_input_error
from oracles import zinb_logpmf
from planted import (
    MODELS,
    compute_min_r_squared,
    compute_prior_mean,
    compute_reference_loglik,
    get_parameters,
    parametrize_low_rank_models,
    simulate_low_rank,
)
from scipy import optimize, sparse

import sc_poisson as scp
from sc_poisson._core.hints import Hint

pytestmark = pytest.mark.usefixtures("allow_small_panels")
ASCENT_MODULE = "sc_poisson._expression.multi_gene.low_rank.ascent"


def fit_low_rank(adata, n_comps=2, **options):
    return scp.tl.low_rank(adata, n_comps, **{"rng": 0, "size_factors": "size", **options}, copy=True)


@parametrize_low_rank_models
def test_stored_likelihood_matches_scipy(model):
    adata = fit_low_rank(simulate_low_rank(**model), **model, max_iter=25)
    record = adata.uns["low_rank"]
    assert record["loglik"] == pytest.approx(compute_reference_loglik(adata), rel=1e-9)
    assert len(record["trace"]) == record["n_iter"] <= 25
    assert record["trace"][-1] > record["trace"][0]


@pytest.mark.compiled
@pytest.mark.parametrize("name", [name for name in MODELS if name != "hpf"])
def test_likelihood_is_monotone_in_max_iter(name, monkeypatch):
    monkeypatch.setattr(f"{ASCENT_MODULE}.INITIAL_MOMENTUM", 20.0)  # so that a sweep overshoots
    adata = simulate_low_rank(**MODELS[name])
    gains = np.diff(
        [compute_reference_loglik(fit_low_rank(adata, **MODELS[name], penalty=0, max_iter=n)) for n in range(1, 7)]
    )
    assert gains.min() == 0 < gains.max()


def test_every_sweep_without_momentum_increases_the_hierarchical_bound(monkeypatch):
    monkeypatch.setattr(f"{ASCENT_MODULE}.INITIAL_MOMENTUM", 0.0)
    trace = fit_low_rank(simulate_low_rank(link="identity"), **MODELS["hpf"], max_iter=15).uns["low_rank"]["trace"]
    # The trace is a running maximum, so a rejected sweep would give a difference of 0.
    assert len(trace) == 15
    assert (np.diff(trace) > 0).all()


@pytest.mark.compiled
@parametrize_low_rank_models
@pytest.mark.parametrize("n_comps", [1, 9, 19])
def test_objective_without_penalty_is_the_likelihood_of_the_stored_fit(model, n_comps):
    adata = fit_low_rank(simulate_low_rank(150, 70, 4, **model, depth=2), n_comps, **model, penalty=0, max_iter=12)
    record = adata.uns["low_rank"]
    expected = compute_reference_loglik(adata)
    assert record["loglik"] == pytest.approx(expected, rel=1e-9)
    if "prior" in model:
        assert record["trace"][-1] < expected
    else:
        assert record["trace"][-1] == pytest.approx(expected, rel=1e-9)


@pytest.mark.compiled
@parametrize_low_rank_models
def test_recovers_simulated_parameters(model):
    adata = fit_low_rank(simulate_low_rank(600, 120, 3, **model), 3, **model)
    assert adata.uns["low_rank"]["converged"]
    assert compute_min_r_squared(adata.obsm["truth"], adata.obsm["X_low_rank"]) > 0.9
    assert compute_min_r_squared(adata.varm["truth"], adata.varm["low_rank"]) > 0.9
    if model["link"] == "identity":
        correlations = np.corrcoef(adata.varm["truth"].T, adata.varm["low_rank"].T)[:3, 3:]
        assert correlations.max(axis=1).min() > 0.97
    if model["noise"]:
        assert np.median(np.abs(adata.var["low_rank_dispersion"] - adata.var["phi"])) < 0.05
    if model["noise"] == "point_gamma":
        assert np.median(np.abs(adata.var["low_rank_pi"] - adata.var["pi"])) < 0.03


@pytest.mark.compiled
@pytest.mark.parametrize("name", [name for name in MODELS if name != "hpf"])
def test_scipy_cannot_improve_a_gene_at_the_maximum(name):
    model = MODELS[name]
    adata = fit_low_rank(simulate_low_rank(200, 30, **model, depth=10), **model, penalty=0, tol=1e-10)
    factors = adata.obsm["X_low_rank"]
    size_factors = adata.obs["size"].to_numpy()
    x = adata.X.toarray()
    means, phi, pi = get_parameters(adata)
    is_log = model["link"] == "log"

    def compute_loss(values, gene):
        change = values[:2] * (1 if is_log else adata.varm["low_rank"][gene])
        mean = means[:, gene] * np.exp(values[2])
        mean = mean * np.exp(factors @ change) if is_log else mean + size_factors * (factors @ change)
        return -zinb_logpmf(x[:, gene], mean, phi[gene] * np.exp(values[3]), pi[gene] * np.exp(values[4])).sum()

    for gene in range(5):
        optimum = optimize.minimize(compute_loss, np.zeros(5), (gene,), bounds=[(-0.3, 0.3)] * 5)
        assert compute_loss(np.zeros(5), gene) - optimum.fun < 1e-3


@pytest.mark.compiled
def test_ridge_penalty_equals_the_nuclear_norm_at_the_optimum():
    adata = fit_low_rank(simulate_low_rank(100, 40), 3, noise=None, penalty=4.0, tol=1e-10)
    nuclear_norm = np.linalg.svd(adata.obsm["X_low_rank"] @ adata.varm["low_rank"].T)[1].sum()
    assert adata.uns["low_rank"]["trace"][-1] == pytest.approx(
        compute_reference_loglik(adata) - 4.0 * nuclear_norm, abs=1e-3
    )


def test_log_link_factors_are_normalized_as_principal_components():
    adata = fit_low_rank(simulate_low_rank(rank=3), 3, penalty=1, max_iter=5)
    factors = adata.obsm["X_low_rank"]
    loadings = adata.varm["low_rank"]
    np.testing.assert_allclose(loadings.T @ loadings, np.eye(3), atol=1e-12)
    np.testing.assert_allclose(np.corrcoef(factors.T), np.eye(3), atol=1e-9)
    np.testing.assert_allclose(factors.mean(axis=0), 0, atol=1e-12)
    assert (np.diff(factors.var(axis=0)) < 0).all()


def test_identity_link_factors_are_sorted_proportions():
    adata = fit_low_rank(simulate_low_rank(link="identity"), 3, **MODELS["nmf"], max_iter=5)
    assert adata.obsm["X_low_rank"].min() > 0
    assert adata.varm["low_rank"].min() > 0
    np.testing.assert_allclose(adata.varm["low_rank"].sum(axis=0), 1)
    assert (np.diff(adata.obsm["X_low_rank"].sum(axis=0)) < 0).all()


def test_likelihood_with_batches_and_covariates():
    adata = fit_low_rank(simulate_low_rank(bias=0.5), batch_key="batch", covariates="age", max_iter=8)
    assert adata.uns["low_rank"]["loglik"] == pytest.approx(compute_reference_loglik(adata), rel=1e-9)
    np.testing.assert_allclose(adata.obsm["low_rank_design"].T @ adata.obsm["X_low_rank"], 0, atol=1e-9)


@pytest.mark.compiled
def test_bias_is_recovered_and_removed_from_the_embedding():
    adata = simulate_low_rank(500, 80, noise="gamma", bias=0.8)
    assert compute_min_r_squared(adata.obsm["truth"], fit_low_rank(adata).obsm["X_low_rank"]) < 0.6
    adata = fit_low_rank(adata, batch_key="batch", covariates="age")
    assert compute_min_r_squared(adata.obsm["truth"], adata.obsm["X_low_rank"]) > 0.9
    bias = adata.varm["low_rank_bias"]
    estimate = np.column_stack([bias[:, 1] - bias[:, 0], bias[:, 2] * 10 / adata.obs["age"].std()])
    assert np.abs(estimate - adata.varm["effects"]).mean() < 0.1


@pytest.mark.compiled
def test_default_penalty_keeps_separated_genes_finite():
    adata = ad.AnnData(sparse.block_diag([simulate_low_rank(40, 15, seed=k).X for k in range(2)], format="csr"))
    max_eta = {}
    for penalty in (None, 0):
        scp.tl.low_rank(adata, 3, noise=None, penalty=penalty, rng=0)
        max_eta[penalty] = np.abs(adata.obsm["X_low_rank"] @ adata.varm["low_rank"].T).max()
    assert max_eta[None] < 6 < max_eta[0]


@pytest.mark.compiled
@parametrize_low_rank_models
def test_scale_of_size_factors_only_rescales_expression(model):
    adata = simulate_low_rank(60, 20, **model)
    unscaled, scaled = (
        fit_low_rank(adata, **model, size_factors=adata.obs["size"] * c, max_iter=10) for c in (1, 1e-3)
    )
    np.testing.assert_allclose(compute_prior_mean(scaled), 1e3 * compute_prior_mean(unscaled), rtol=1e-3)


def test_mask_var_changes_neither_size_factors_nor_the_length_of_slots():
    adata = simulate_low_rank()
    mask_var = np.arange(10) % 2 == 0
    scp.tl.low_rank(adata, 2, mask_var=mask_var, max_iter=3, rng=0)
    np.testing.assert_array_equal(adata.obs["low_rank_size_factor"], np.ravel(adata.X.sum(axis=1)))
    np.testing.assert_array_equal(adata.var["low_rank_fitted"], mask_var)
    np.testing.assert_array_equal(adata.var["low_rank_regressed"], ~mask_var)
    assert adata.uns["low_rank"]["loglik"] == pytest.approx(compute_reference_loglik(adata), rel=1e-9)


def test_cells_and_genes_without_counts_keep_their_rows():
    x = simulate_low_rank().X.toarray()
    x[3] = 0
    x[:, 5] = 0
    adata = scp.tl.low_rank(ad.AnnData(x), 2, max_iter=3, rng=0, copy=True)
    np.testing.assert_allclose(adata.obsm["X_low_rank"][3], 0, atol=1e-12)
    assert np.flatnonzero(~adata.var["low_rank_fitted"]).tolist() == [5]


def build_extreme_counts():
    rng = np.random.default_rng(0)
    base = simulate_low_rank(40, 24).X.toarray()
    return {
        "one cell": base[:1],
        "one gene": base[:, :1],
        "constant": np.full((20, 6), 4),
        "under-dispersed": rng.binomial(5, 0.8, (30, 8)),
        "one huge count": np.where(np.arange(base.size).reshape(base.shape) == 77, 10**6, base),
        "depths of 1 to 1e6": rng.poisson(np.logspace(0, 6, 40)[:, None] * rng.dirichlet(np.ones(12), 40)),
        "one count per cell": np.eye(12, dtype=int),
    }


@pytest.mark.compiled
@parametrize_low_rank_models
@pytest.mark.parametrize("case", build_extreme_counts())
def test_extreme_counts_give_a_correct_finite_likelihood(model, case):
    adata = scp.tl.low_rank(
        ad.AnnData(sparse.csr_matrix(build_extreme_counts()[case])),
        **model,
        max_iter=30,
        check_counts=False,
        rng=0,
        copy=True,
    )
    nonempty = adata[np.ravel(adata.X.sum(axis=1)) > 0]
    assert adata.uns["low_rank"]["loglik"] == pytest.approx(compute_reference_loglik(nonempty), rel=1e-6)


def test_max_iter_and_tol_stop_the_fit(caplog):
    adata = simulate_low_rank()
    with caplog.at_level(logging.WARNING, "sc_poisson"):
        truncated = fit_low_rank(adata, noise=None, max_iter=3).uns["low_rank"]
    assert (truncated["n_iter"], truncated["converged"]) == (3, False)
    assert "did not converge" in caplog.text
    loose, tight = (fit_low_rank(adata, noise=None, tol=tol).uns["low_rank"] for tol in (1e-2, 1e-7))
    assert loose["converged"]
    assert tight["converged"]
    assert loose["n_iter"] < tight["n_iter"]


def test_seed_determines_the_initialization():
    adata = simulate_low_rank(link="identity")
    first, same_seed, other_seed = (fit_low_rank(adata, **MODELS["nmf"], max_iter=1, rng=seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.varm["low_rank"], same_seed.varm["low_rank"])
    assert not np.array_equal(first.varm["low_rank"], other_seed.varm["low_rank"])


@pytest.mark.parametrize(
    ("options", "parameter", "hint", "values"),
    [
        ({"n_comps": 0}, "n_comps", None, [0]),
        ({"n_comps": 2.0}, "n_comps", None, [2.0]),
        ({"n_comps": 11}, "n_comps", None, [11, 10]),
        ({"link": "logit"}, "link", None, ["logit"]),
        ({"noise": "normal"}, "noise", None, ["normal"]),
        ({"link": "identity", "noise": "point_gamma"}, "noise", None, ["point_gamma", "log"]),
        ({"prior": "hierarchical"}, "prior", None, ["hierarchical", "identity"]),
        ({"link": "identity", "batch_key": "batch"}, "link", None, ["identity", "log"]),
        ({"penalty": -1}, "penalty", None, [-1]),
        ({"tol": np.nan}, "tol", None, ["nan"]),
        ({"max_iter": 0}, "max_iter", None, [0]),
        ({"key_added": "a/b"}, "key_added", None, ["a/b"]),
        ({"layer": "structure"}, None, Hint.ROUND_COUNTS, ["cell0", "gene0"]),
        ({"covariates": "batch"}, "covariates", Hint.PASS_CATEGORIES_AS_BATCHES, ["batch"]),
    ],
)
def test_invalid_arguments_raise(options, parameter, hint, values):
    assert_input_error(simulate_low_rank(), scp.tl.low_rank, parameter=parameter, hint=hint, values=values, **options)


def test_selected_genes_without_counts_raise():
    adata = ad.AnnData(sparse.csr_matrix([[1, 0], [2, 0]]))
    mask_var = np.array([False, True])
    assert_input_error(adata, scp.tl.low_rank, parameter="mask_var", hint=Hint.CHECK_GENE_SELECTION, mask_var=mask_var)


@pytest.mark.compiled
@pytest.mark.parametrize(("name", "target"), [("nmf", -4_955_500), ("glmpca", -4_900_000)])
def test_reaches_the_likelihood_of_the_best_other_implementations(load_dataset, name, target):
    counts = load_dataset("pbmc_facs").X.tocsr()
    adata = ad.AnnData(counts[:, np.sort(np.argsort(-np.ravel(counts.sum(axis=0)), kind="stable")[:2000])])
    scp.tl.low_rank(adata, 10, **MODELS[name], penalty=0, max_iter=40, rng=0)
    assert compute_reference_loglik(adata) > target


@pytest.mark.compiled
@pytest.mark.parametrize("strength", [0.1, 0.5])
def test_default_early_stopping_reaches_nearly_all_of_the_gain(strength):
    rng = np.random.default_rng(0)
    log_means = strength * rng.normal(size=(600, 3)) @ rng.normal(size=(3, 200))
    adata = ad.AnnData(sparse.csr_matrix(rng.poisson(3 * np.exp(log_means) * rng.gamma(10, 0.1, log_means.shape))))
    early, complete = (scp.tl.low_rank(adata, 3, tol=tol, copy=True).uns["low_rank"]["trace"] for tol in (None, 1e-8))
    assert len(early) < len(complete)
    assert early[-1] - early[0] > 0.98 * (complete[-1] - complete[0])
