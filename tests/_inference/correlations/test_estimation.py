"""Estimates and tests of correlation, against simulations with known truth."""

import numpy as np
import pytest
import simulate as sim
from scipy import sparse, stats

import sc_poisson as scp
from sc_poisson._inference.correlations.moments import PairMoments
from sc_poisson._inference.correlations.outliers import MaxResiduals
from sc_poisson._inference.correlations.pvalues import compute_scores
from sc_poisson._inference.correlations.reader import CellGroup

N_CELLS = 1500


def correlate_expression(mean_counts, rng, *, size_factors="s", **obs):
    """Draw counts around `mean_counts`, and return a function that gets a matrix of their correlations."""
    depths = sim.draw_size_factors(len(mean_counts), rng)
    adata = sim.make_adata(rng.poisson(mean_counts * (depths / depths.mean())[:, None]), depths, **obs)
    scp.tl.correlate_genes(adata, size_factors=size_factors, batch_key=list(obs), check_counts=False)
    return lambda value: scp.get.correlations(adata, value=value).to_numpy()


def get_pairs(matrix):
    return matrix[np.triu_indices(len(matrix), 1)]


def draw_correlated_pairs(correlation, n_pairs, rng):
    """Draw exponential expression, in which the genes j and j + `n_pairs` have `correlation`."""
    shared = rng.gamma(correlation, size=(N_CELLS, n_pairs))
    return np.tile(shared, 2) + rng.gamma(1 - correlation, size=(N_CELLS, 2 * n_pairs))


@pytest.mark.parametrize("correlation", [0.3, 0.9])
def test_unshrunk_estimates_are_not_attenuated(correlation):
    rng = np.random.default_rng(0)
    get_matrix = correlate_expression(0.5 * draw_correlated_pairs(correlation, 80, rng), rng)
    assert np.median(np.diagonal(get_matrix("unshrunk"), 80)) == pytest.approx(correlation, abs=0.04)


@pytest.mark.parametrize(
    ("sampler", "mean_count", "min_ratio"),
    [(sim.gamma(0.5), 2, 0.7), (sim.gamma(0.5), 0.02, 0.1), (sim.log_normal(1.2), 2, 0.3)],
    ids=["gamma", "low counts", "heavy tails"],
)
def test_independent_genes_have_nominal_error_rates(sampler, mean_count, min_ratio):
    rng = np.random.default_rng(1)
    get_matrix = correlate_expression(mean_count * sampler(rng, (N_CELLS, 300)), rng)
    assert min_ratio < np.mean(get_pairs(get_matrix("pval")) < 0.002) / 0.002 < 1.3
    assert np.quantile(np.abs(get_pairs(get_matrix("shrunk"))), 0.999) < 0.05


def test_shrinkage_recovers_a_module_at_low_counts():
    rng = np.random.default_rng(2)
    in_module = np.arange(150) < 50
    shared = np.where(in_module, rng.gamma(0.6, size=(N_CELLS, 1)), rng.gamma(0.6, size=(N_CELLS, 150)))
    get_matrix = correlate_expression(0.2 * (shared + rng.gamma(0.4, size=shared.shape)), rng)
    expected = get_pairs(0.6 * np.outer(in_module, in_module))
    errors = {value: np.nanmean((get_pairs(get_matrix(value)) - expected) ** 2) for value in ("shrunk", "unshrunk")}
    assert errors["shrunk"] < errors["unshrunk"] / 5
    assert np.mean(get_pairs(get_matrix("shrunk"))[expected > 0]) == pytest.approx(0.6, abs=0.1)


@pytest.mark.parametrize("n_batches", [3, N_CELLS // 3])
def test_batch_effects_are_removed(n_batches):
    rng = np.random.default_rng(3)
    batches = np.arange(N_CELLS) % n_batches
    mean_counts = rng.gamma(4, 0.5, (N_CELLS, 100)) * rng.lognormal(0, 0.6, (n_batches, 100))[batches]
    mean_counts[:, :50] *= (1 + batches % 3)[:, None]
    assert np.mean(get_pairs(correlate_expression(mean_counts, rng)("pval")) < 0.05) > 0.25
    pvalues = get_pairs(correlate_expression(mean_counts, rng, batch=batches)("pval"))
    assert np.mean(pvalues < 0.05) == pytest.approx(0.05, abs=0.015)


def test_dominant_gene_induces_no_correlation():
    rng = np.random.default_rng(4)
    mean_counts = rng.gamma(5, 0.6, (N_CELLS, 200))
    mean_counts[:, 0] = rng.exponential(250, N_CELLS)
    matrix = correlate_expression(mean_counts, rng, size_factors=None)("unshrunk")
    assert abs(matrix[0, 1:].mean()) < 0.02
    assert abs(get_pairs(matrix[1:, 1:]).mean()) < 0.02


def test_totals_of_a_small_panel_induce_no_negative_correlation():
    rng = np.random.default_rng(5)
    matrix = correlate_expression(rng.gamma(10, 0.3, (N_CELLS, 40)), rng, size_factors=None)("unshrunk")
    assert abs(get_pairs(matrix).mean()) < 0.02


@pytest.mark.parametrize("shapes", [[1e6], [1, 20, 1000, 3]], ids=["constant", "mixed"])
def test_totals_of_a_small_deep_panel_keep_nominal_error_rates(shapes):
    rng = np.random.default_rng(8)
    shapes = np.resize(shapes, 60)
    mean_counts = rng.gamma(shapes, 1 / shapes, (N_CELLS, 60)) * np.geomspace(1, 300, 60)
    get_matrix = correlate_expression(mean_counts, rng, size_factors=None)
    assert np.mean(get_pairs(get_matrix("pval")) < 0.01) < 0.02
    assert np.abs(get_pairs(get_matrix("shrunk"))).max() < 0.2


def test_three_outlier_cells_create_no_correlation():
    rng = np.random.default_rng(6)
    mean_counts = rng.gamma(3, 0.7, (N_CELLS, 60))
    mean_counts[[5, 700, 1400], :10] = 300
    get_matrix = correlate_expression(mean_counts, rng)
    assert np.median(get_pairs(get_matrix("unshrunk")[:10, :10])) < 0.15
    assert get_pairs(get_matrix("shrunk")[:10, :10]).max() < 0.15


def test_genes_of_a_rare_population_remain_correlated():
    rng = np.random.default_rng(7)
    mean_counts = rng.gamma(3, 0.7, (N_CELLS, 60))
    mean_counts[:, :5] = np.where(np.arange(N_CELLS) < 12, 30, 0.001)[:, None]
    assert get_pairs(correlate_expression(mean_counts, rng)("shrunk")[:5, :5]).min() > 0.8


def test_only_counts_far_above_the_reference_are_lowered():
    counts = np.ones((100, 3), np.float32)
    counts[[3, 40, 77, 90], 0] = [50, 60, 8, 6]
    counts[[3, 40, 77, 90], 1] = 50
    counts[:, 2] = 40 * (np.arange(100) == 55)
    outliers = MaxResiduals(CellGroup(np.arange(100), np.ones(100), np.zeros(100, int)), counts.sum(axis=0)[None])
    for cells in (slice(0, 50), slice(50, 100)):
        outliers.add_result(cells, outliers.make_task(cells)(sparse.csr_array(counts[cells])))
    expected = counts.copy()
    expected[[3, 40, 55], [0, 0, 2]] = [6, 6, 2]
    np.testing.assert_array_equal(counts - outliers.compute_excess_counts().toarray(), expected)


@pytest.mark.parametrize("skewness", [0.3, 2, 10])
def test_scores_follow_the_pearson_type_3_tail(skewness):
    z = np.array([-4, 4, 8], np.float32)
    scores = compute_scores(PairMoments(z, np.ones_like(z), np.full_like(z, skewness)))
    np.testing.assert_allclose(scores, [-4, *stats.norm.isf(stats.pearson3.sf(z[1:], skewness))], rtol=0.03)
