"""Fits reach the maximum likelihood, and report the log likelihood of the distribution that they return."""

import signal
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import oracles
import pandas as pd
import pytest
import simulate as sim
from helpers import LOGLIKS, MODELS, assert_finite, compiled, fit_models, sum_rows
from scipy import stats

import sc_poisson as scp
from sc_poisson._anndata.results.single_gene import SingleGeneFit
from sc_poisson._anndata.storage.keys import ResultKey
from sc_poisson._expression.single_gene.nonparametric import search

ALL_MODELS = [*MODELS, "point_expfam"]
NESTED_PAIRS = [
    ("point", "gamma"),
    ("gamma", "point_gamma"),
    ("gamma", "unimodal"),
    ("point_gamma", "npmle"),
    ("unimodal", "npmle"),
]


def assert_exact(adata, genes, sizes, models=MODELS):
    """Check the stored log likelihoods of `genes` against SciPy, and the nesting and `fit_gap` of all genes."""
    subset = adata[:, np.asarray(genes)].copy()
    # get.expression_model would load the stored fit again for each gene and model.
    fit = SingleGeneFit(subset, ResultKey())
    for gene, x in enumerate(subset.X.toarray().T.astype(float)):
        for model in models:
            g = fit.get_expression_model(model, gene, 0)
            assert g.weights.sum() == pytest.approx(1, abs=1e-9)
            assert oracles.loglik(g, x, sizes) == pytest.approx(subset.var[f"loglik_{model}"].iloc[gene], abs=0.01)
            assert model != "unimodal" or oracles.is_unimodal(g)
    for nested, general in NESTED_PAIRS:
        assert (adata.var[f"loglik_{general}"] >= adata.var[f"loglik_{nested}"]).all()
    assert adata.var["fit_gap"].max() <= 0.05


def test_logliks_match_returned_distributions(fitted_adata):
    assert_exact(fitted_adata, range(fitted_adata.n_vars), fitted_adata.obs["s"].to_numpy(), ALL_MODELS)


@pytest.mark.parametrize("gene", range(1, 6))
def test_parametric_fits_match_scipy_optimizer(fitted_adata, gene):
    x = oracles.read_counts(fitted_adata, gene)
    s = fitted_adata.obs["s"].to_numpy()
    row = fitted_adata.var.iloc[gene]
    for model in ("gamma", "point_gamma"):
        oracle_loglik = oracles.maximize_gamma(x, s, inflated=model == "point_gamma")
        assert oracle_loglik - 1e-3 <= row[f"loglik_{model}"] <= oracle_loglik + 0.05


@pytest.mark.parametrize("gene", [2, 3, 4, 5])
def test_grid_search_gains_at_most_fit_gap(fitted_adata, gene):
    x = oracles.read_counts(fitted_adata, gene)
    s = fitted_adata.obs["s"].to_numpy()
    row = fitted_adata.var.iloc[gene]
    g = scp.get.expression_model(fitted_adata, gene, "unimodal")
    modes = np.unique([*oracles.make_grid(x, s, 16), g.lower[0], g.upper[0]])
    oracle_logliks = {"npmle": oracles.maximize_npmle(x, s), "unimodal": oracles.maximize_unimodal(x, s, modes)}
    for model, oracle_loglik in oracle_logliks.items():
        assert row[f"loglik_{model}"] - 0.1 <= oracle_loglik <= row[f"loglik_{model}"] + row["fit_gap"]


@pytest.mark.parametrize("model", ["unimodal", "npmle"])
def test_fit_gap_bounds_shortfall_of_early_stop(simulated_adata, model, monkeypatch):
    search_mixtures = search.search_mixtures

    def stop_early(indptr, rows, theta, is_point_mass, lower_bounds, tolerance, results, *outputs):
        search_mixtures(indptr, rows, theta, is_point_mass, lower_bounds, tolerance, results, *outputs)
        results[getattr(search, model.upper()), :2, search.LOGLIK] -= [0.5, 3]

    monkeypatch.setattr(search, "search_mixtures", stop_early)
    adata = simulated_adata[:, [3, 5, 6]].copy()
    table = fit_models(adata)
    s = adata.obs["s"].to_numpy()
    for gene, row in table[:2].iterrows():
        x = oracles.read_counts(adata, gene)
        g = scp.get.expression_model(adata, gene, "unimodal")
        oracle_loglik = (
            oracles.maximize_npmle(x, s)
            if model == "npmle"
            else oracles.maximize_unimodal(x, s, [g.lower[0], g.upper[0]])
        )
        shortfall = oracle_loglik - row[f"loglik_{model}"]
        assert 0.4 < shortfall <= row["fit_gap"] <= shortfall + 0.1
    assert table["fit_gap"][2] == 0


@compiled
@pytest.mark.parametrize("seed", range(6))
def test_random_genes_are_exact(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.lognormal(0, rng.uniform(0.05, 1.5), int(10 ** rng.uniform(0.5, 3.5)))
    shapes = [sim.gamma(0), sim.gamma(3), sim.point_gamma(0.9, 0.1), sim.log_normal(2), sim.bimodal(0.02, 100)]
    counts = [sim.draw_counts(shape, 10 ** rng.uniform(-2, 2.5), 1, sizes, rng) for shape in shapes * 3]
    adata = sim.make_adata(np.hstack(counts), sizes)
    fit_models(adata)
    assert_exact(adata, range(adata.n_vars), sizes)


@compiled
@pytest.mark.parametrize(
    ("n_cells", "max_size", "mean", "phi", "outlier"),
    [
        pytest.param(2000, None, 1, 0.7, 1_000_000, id="one very large count"),
        pytest.param(2000, 1e6, 100, 0.7, None, id="size factors from 1 to 1e6"),
        pytest.param(2000, None, 1e5, 0.01, None, id="all counts very large"),
        pytest.param(200_000, None, 1, 0.7, None, id="200,000 cells"),
    ],
)
def test_extreme_genes_are_exact(n_cells, max_size, mean, phi, outlier):
    rng = np.random.default_rng(1)
    sizes = np.geomspace(1, max_size, n_cells).round() if max_size else sim.draw_size_factors(n_cells, rng)
    counts = sim.draw_counts(sim.gamma(phi), mean, 2, sizes, rng)
    if outlier:
        counts[7, 0] = outlier
    adata = sim.make_adata(counts, sizes)
    fit_models(adata)
    assert_exact(adata, range(2), sizes)


def assert_gene_exact(counts, sizes):
    """Fit `ALL_MODELS` to the `counts` of one gene, and check them with `assert_exact`."""
    adata = sim.make_adata(counts[:, None], sizes)
    fit_models(adata, models=ALL_MODELS)
    assert_exact(adata, [0], sizes, ALL_MODELS)


@compiled
@pytest.mark.parametrize(
    ("count", "n_cells", "decades"),
    [(10_000, 60, 1), (1_000_000, 60, 1), (10_000, 5000, 0.5), (1_000_000, 400, 0.03), (100, 3000, 0.001)],
)
@pytest.mark.parametrize("fraction", [1, 0.8])
def test_count_tied_in_many_cells_is_exact(count, n_cells, decades, fraction):
    rng = np.random.default_rng(0)
    sizes = 10 ** (decades * rng.random(n_cells))
    assert_gene_exact(np.where(rng.random(n_cells) < fraction, count, rng.poisson(1, n_cells)), sizes)


@compiled
def test_large_counts_are_exact_after_tiles_merge(monkeypatch):
    monkeypatch.setattr("sc_poisson._counts.tiles.TILE_NONZEROS", 60)
    rng = np.random.default_rng(0)
    assert_gene_exact(rng.choice([0, 3, 10_000, 10_001], 1200), 10 ** rng.random(1200))


@compiled
def test_rare_genes_among_very_many_cells_are_exact():
    rng = np.random.default_rng(0)
    n_cells = 50_000
    sizes = 2000 * rng.lognormal(0, 0.9, n_cells)
    counts = np.zeros((n_cells, 6), int)
    for gene, (n_detected, count) in enumerate([(1, 1), (1, 30), (5, 2), (40, 1), (40, 4), (600, 1)]):
        # Detection is independent of the size factors, so the zeros strongly affect the fit.
        counts[rng.choice(n_cells, n_detected), gene] = count
    adata = sim.make_adata(counts, sizes)
    scp.tl.compare_models(adata, size_factors="s", check_counts=False)
    assert_exact(adata, range(6), sizes)


def test_zeros_far_below_the_mean_are_exact():
    sizes = np.array([1, 1.005, 1.01, 1, 1])
    adata = sim.make_adata(np.array([0, 0, 0, 500_000, 500_000])[:, None], sizes)
    row = fit_models(adata, models="gamma").iloc[0]
    expected = stats.poisson.logpmf(oracles.read_counts(adata, 0), sizes * row["point_mean"]).sum()
    assert row["loglik_point"] == pytest.approx(expected, abs=0.01)


def draw_large_dispersed_counts(n_cells=2000):
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(0, 0.4, n_cells)
    means = sizes * rng.exponential(1, n_cells)
    return rng.poisson(means / means.max() * 990_000), sizes


@compiled
def test_hundreds_of_atoms_and_many_local_maxima_are_exact():
    assert_gene_exact(*draw_large_dispersed_counts())


@compiled
@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs POSIX timers")
@pytest.mark.parametrize(
    "calling_module",
    [
        "_expression.single_gene.nonparametric.family",
        "_inference.single_gene.fraction",
        "_observation.single_gene.tiles",
    ],
)
def test_signal_interrupts_long_kernel(calling_module):
    counts, sizes = draw_large_dispersed_counts(1000)
    adata = sim.make_adata(counts[:, None], sizes)
    if calling_module.startswith("_expression"):
        run_kernel = partial(fit_models, adata)
    elif calling_module.startswith("_inference"):
        run_kernel = partial(scp.tl.fraction_expressing, adata, size_factors="s", threshold=1e4)
    else:
        fit_models(adata)
        run_kernel = partial(scp.get.posterior, adata, 0, model="unimodal")
    signal_counts = Counter()

    def handle_signal(signal_number, frame):
        # If a kernel does not check for signals, the handler runs only once at its call site, when it returns.
        call_site = frame, frame.f_lasti
        signal_counts[call_site] += frame.f_globals.get("__name__") == f"sc_poisson.{calling_module}"
        if signal_counts[call_site] == 3:
            raise KeyboardInterrupt

    previous_handler = signal.signal(signal.SIGVTALRM, handle_signal)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.002, 0.002)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_kernel()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)


@pytest.mark.parametrize("models", ["point", "gamma", "point_gamma", "point_expfam"])
def test_fit_gap_is_nan_without_upper_bound(simulated_adata, models):
    assert fit_models(simulated_adata[:, [2, 6]].copy(), models=models)["fit_gap"].isna().all()


@pytest.mark.parametrize(
    ("counts", "sizes"),
    [([3], [10]), ([5] * 20, [100] * 20), ([4, 5, 6] * 10, [50] * 30), ([1, 0, 0], [1, 1e6, 1e3]), ([0, 0], [5, 7])],
    ids=["one cell", "constant", "under-dispersed", "one molecule", "no counts"],
)
def test_degenerate_genes_have_finite_results(counts, sizes):
    adata = sim.make_adata(np.array(counts)[:, None], np.array(sizes, dtype=float))
    table = fit_models(adata)
    assert_finite(table)
    assert_exact(adata, [0], adata.obs["s"].to_numpy())
    if len(set(sizes)) == 1:
        assert table["gamma_dispersion"][0] == table["point_gamma_pi"][0] == 0
    if not any(counts):
        assert (table[LOGLIKS] == 0).all(axis=None)
        assert table["expression_model"].isna().all()


@compiled
def test_pbmc_small_reaches_scipy_maxima():
    reference = pd.read_csv(Path(__file__).parents[2] / "reference" / "pbmc_small.csv", index_col="gene")
    adata = scp.datasets.pbmc_small()[:, reference.index].copy()
    scp.tl.compare_models(adata)
    differences = adata.var[LOGLIKS].to_numpy() - reference[MODELS]
    assert len(differences) >= 30
    assert (differences >= -0.05).all(axis=None)
    assert (differences[MODELS[:3]] <= 0.05).all(axis=None)
    assert_exact(adata, range(adata.n_vars), adata.obs["n_counts"].to_numpy(float))


def fit_and_check_genes(adata, genes):
    """Fit all genes, check `genes` against SciPy, and return their log likelihoods."""
    sizes = sum_rows(adata)
    scp.tl.compare_models(adata, size_factors=sizes)
    assert_exact(adata, genes, sizes)
    return adata.var[LOGLIKS].to_numpy()[genes]


@compiled
@pytest.mark.parametrize(
    "name",
    [
        *("pbmc3k", "pbmc_facs", "celseq2_5lines"),
        *(f"ercc_{protocol}" for protocol in ("chromium1", "chromium2", "dropseq", "gemcode")),
    ],
)
def test_real_data_reach_reference_logliks(load_dataset, data_directory, name):
    reference = pd.read_csv(data_directory / "reference" / f"{name}.csv")
    logliks = fit_and_check_genes(load_dataset(name), reference["column"].to_numpy())
    assert (logliks >= reference[MODELS].to_numpy() - 0.05).all()


@compiled
@pytest.mark.parametrize("name", ["kang_ifnb", "ercc_indrops"])
def test_real_data_without_reference_are_exact(load_dataset, name):
    adata = load_dataset(name)
    fit_and_check_genes(adata, np.arange(0, adata.n_vars, 500))
