"""Each fast path to a summary reproduces the log likelihood of the individual cells."""

import numpy as np
import oracles
import pytest
import simulate as sim
import statsmodels.api as sm
from helpers import MODELS, compiled, fit_models

import sc_poisson as scp
from sc_poisson._anndata.inputs.loader import CountOptions, Selection, load_fit_input
from sc_poisson._expression.single_gene.fitting import summarize_genes
from sc_poisson._measurement.summary import bins


def assert_exact_logliks(adata, table, models, groupby=None):
    s = adata.obs["s"].to_numpy()
    for _, row in table.iterrows():
        gene = adata.var_names.get_loc(row["gene"])
        group = row.get("group")
        cells = np.ones(len(s), bool) if group is None else (adata.obs[groupby] == group).to_numpy()
        for model in models:
            g = scp.get.expression_model(adata, gene, model, group=group)
            expected = oracles.loglik(g, oracles.read_counts(adata, gene)[cells], s[cells])
            assert row[f"loglik_{model}"] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("n_cells", [200, pytest.param(30_000, marks=compiled)])
def test_depth_bins_reproduce_the_exact_likelihood(n_cells, monkeypatch):
    monkeypatch.setattr("sc_poisson._counts.tiles.TILE_NONZEROS", n_cells)
    monkeypatch.setattr(bins, "MIN_CELLS_PER_BIN", 0)
    block_nonzeros = []
    original_add = bins.DepthBins.add_block

    def wrap_add(self, cells, block):
        block_nonzeros.append(block.nnz)
        return original_add(self, cells, block)

    monkeypatch.setattr(bins.DepthBins, "add_block", wrap_add)
    adata = sim.simulate_gene_panel(n_cells)
    models = MODELS if n_cells > 200 else ["gamma"]
    adata.obs["type"] = adata.obs["type"].where(adata.obs["z"] < 2)
    table = fit_models(adata, models=models, groupby="type")
    assert sum(block_nonzeros) == adata.X.nnz
    assert_exact_logliks(adata, table, models, "type")


@compiled
def test_depth_bins_identify_an_outlier_among_the_binned_counts(monkeypatch):
    monkeypatch.setattr("sc_poisson._counts.tiles.TILE_NONZEROS", 10_000)
    rng = np.random.default_rng(0)
    sizes = sim.draw_size_factors(20_000, rng)
    sizes[77] = 2
    counts = sim.draw_counts(sim.gamma(0.2), 3, 1, sizes, rng)
    counts[77] = 6
    adata = sim.make_adata(counts, sizes)
    fit_models(adata)
    assert scp.get.decisive_cells(adata)[["cell", "count"]].to_numpy().tolist() == [["77", 6]]


@pytest.mark.parametrize("depths", [[900], [500, 900, 4000]])
def test_few_distinct_depths_need_one_row_for_each_count(depths):
    rng = np.random.default_rng(0)
    sizes = np.resize(depths, 300).astype(float)
    adata = sim.make_adata(sim.draw_counts(sim.gamma(1), [0.02, 3], 2, sizes, rng), sizes)
    assert_exact_logliks(adata, fit_models(adata, models="gamma"), ["point", "gamma"])
    summary = summarize_genes(load_fit_input(adata, CountOptions(size_factors="s"), Selection()))
    assert summary.rows_per_gene.tolist() == [len({*zip(x, sizes, strict=True)}) for x in adata.X.toarray().T]


def test_units_with_at_most_one_count_are_fitted_separately():
    rng = np.random.default_rng(0)
    counts = np.zeros((12, 5), int)
    counts[[0, 0, 1, 7], [0, 1, 2, 3]] = 1
    adata = sim.make_adata(counts, sim.draw_size_factors(12, rng), type=np.repeat(["a", "b"], 6))
    table = fit_models(adata, groupby="type")
    assert_exact_logliks(adata, table, ["point", "gamma", "npmle"], "type")
    depths = adata.obs.groupby("type")["s"].sum().to_numpy()
    np.testing.assert_allclose(table["point_mean"], (counts.reshape(2, 6, 5).sum(axis=1).T / depths).ravel())


@compiled
@pytest.mark.parametrize(("mean", "slope"), [(0.01, 0.5), (0.3, 0.3), (0.3, 2.5), (5, -1)])
def test_covariate_grid_matches_the_regression_on_individual_cells(mean, slope):
    rng = np.random.default_rng(0)
    sizes = sim.draw_size_factors(8000, rng)
    z = np.column_stack([rng.uniform(-1.7, 1.7, 8000), rng.exponential(size=8000)])
    bias = np.exp(z @ [slope, 0.2])
    x = sim.draw_counts(sim.gamma(1), mean, 1, sizes, rng, bias=(bias / bias.mean())[:, None])
    adata = sim.make_adata(x, sizes, y=z[:, 0], z=z[:, 1])
    row = fit_models(adata, models="gamma", covariates=["y", "z"]).iloc[0]
    coefficients = scp.get.coefficients(adata)
    start = [np.log(mean / sizes.mean() / bias.mean()), slope, 0.2, 1]
    expected = sm.NegativeBinomial(x[:, 0], sm.add_constant(z), exposure=sizes).fit(start, maxiter=500, disp=0)
    assert row["loglik_gamma"] == pytest.approx(expected.llf, abs=0.02)
    np.testing.assert_allclose(coefficients["gamma_se"], expected.bse[1:3], rtol=0.01)
    assert (np.abs(coefficients["gamma_coef"] - expected.params[1:3]) < 0.2 * expected.bse[1:3]).all()
