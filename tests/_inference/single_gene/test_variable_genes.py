"""The selection of highly variable genes."""

import numpy as np
import oracles
import pytest
import scanpy as sc
import simulate as sim
from helpers import assert_input_error, compiled

import sc_poisson as scp


def simulate_variable_genes(bias=1.0):
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(1000, rng)
    means = rng.lognormal(0, 1.2, 1000)
    is_variable = np.arange(1000) < 100
    expression = np.where(is_variable, sim.gamma(1)(rng, (1000, 1000)), 1)
    return sim.make_adata(
        rng.poisson(expression * bias * np.outer(size_factors / size_factors.mean(), means)),
        size_factors,
        batch=np.arange(1000) % 2,
    )


@compiled
def test_variable_genes_are_selected_and_scanpy_reads_them():
    adata = simulate_variable_genes()
    scp.pp.highly_variable_genes(adata, n_top_genes=100)
    assert adata.var["highly_variable"][:100].mean() >= 0.9
    sc.pp.normalize_total(adata)
    sc.pp.pca(adata, 5)
    assert ((adata.varm["PCs"] != 0).any(axis=1) == adata.var["highly_variable"]).all()
    sc.pl.highly_variable_genes(adata, show=False)


@compiled
@pytest.mark.parametrize("keyword", ["batch_key", "covariates"])
def test_technical_effects_are_not_selected(keyword):
    adata = simulate_variable_genes(np.where(np.outer(np.arange(1000) % 2, np.arange(1000) >= 900), 8, 1))
    for column, min_fraction, max_fraction in ((None, 0.2, 1), ("batch", 0, 0.15)):
        scp.pp.highly_variable_genes(adata, n_top_genes=100, **{keyword: column})
        assert min_fraction <= adata.var["highly_variable"][900:].mean() <= max_fraction


@compiled
def test_outlying_cells_do_not_make_a_gene_variable():
    adata = simulate_variable_genes()
    counts = adata.X.toarray()
    counts[:3, 900:] = 500
    adata.X = counts
    scp.pp.highly_variable_genes(adata, n_top_genes=100, size_factors="s")
    assert adata.var["highly_variable"][900:].mean() <= 0.15


def test_score_is_the_likelihood_ratio_of_winsorized_counts(simulated_adata):
    scp.pp.highly_variable_genes(simulated_adata, size_factors="s")
    var = simulated_adata.var
    s = simulated_adata.obs["s"].to_numpy()
    assert var["highly_variable"].tolist() == [True] * 6 + [False]
    assert var["highly_variable_rank"].idxmin() == var["dispersions_norm"].idxmax()
    expected_scores = []
    for gene in (2, 3, 4, 5):
        x = oracles.read_counts(simulated_adata, gene)
        assert var["means"].iloc[gene] == pytest.approx(np.median(s) * x.sum() / s.sum(), rel=1e-3)
        x = np.minimum(x, np.sort(x)[-4])
        point_loglik = oracles.zinb_logpmf(x, s * x.sum() / s.sum()).sum()
        expected_scores.append(np.sqrt(2 * (oracles.maximize_gamma(x, s, inflated=False) - point_loglik)))
    assert np.diff(var["dispersions_norm"][2:6]) == pytest.approx(np.diff(expected_scores), abs=0.02)
    assert_input_error(
        simulated_adata, scp.pp.highly_variable_genes, parameter="n_top_genes", values=[0], n_top_genes=0
    )
