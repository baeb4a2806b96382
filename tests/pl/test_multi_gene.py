"""The plots of multi-gene fits."""

import numpy as np
import pytest
from helpers import assert_input_error
from matplotlib import pyplot
from planted import MODELS, simulate_low_rank

import sc_poisson as scp
from sc_poisson._core.hints import Hint

pytestmark = pytest.mark.usefixtures("allow_small_panels")


@pytest.fixture(scope="module")
def adata(allow_small_panels):
    adata = simulate_low_rank()
    adata.var["symbol"] = [f"$g_{j}$" for j in range(10)]
    scp.tl.low_rank(adata, 2, mask_var=np.arange(10) > 0, max_iter=6, rng=0)
    scp.tl.low_rank(adata, 2, **MODELS["nmf"], max_iter=1, key_added="nmf", rng=0)
    models = {"_first": {"max_iter": 2}, "$2$": {"noise": None, "max_iter": 2}}
    scp.tl.compare_low_rank(adata, [1, 2], models=models, n_splits=2, rng=0)
    return adata


def get_strings(texts):
    return [text.get_text() for text in texts]


def test_compare_low_rank_draws_splits_means_and_the_best_rank(adata):
    ax = scp.pl.compare_low_rank(adata, show=False)
    record = adata.uns["compare_low_rank"]
    scores = record["scores"].query("model == '_first'")
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), scores[["n_comps", "loglik"]])
    np.testing.assert_allclose(ax.lines[0].get_ydata(), scores["loglik"].to_numpy().reshape(2, 2).mean(axis=0))
    assert ax.lines[-1].get_xdata() == [record["best_n_comps"]]
    assert get_strings(ax.get_legend().texts) == ["_first", r"\$2\$", "best"]
    ax.figure.canvas.draw()


def test_factor_genes_draws_the_largest_absolute_loadings(adata):
    axes = scp.pl.factor_genes(adata, n_top=3, gene_symbols="symbol", show=False)
    for ax, loadings in zip(axes, adata.varm["low_rank"].T, strict=True):
        magnitudes = np.abs(loadings) * adata.var["low_rank_fitted"].to_numpy()
        top_genes = sorted(np.argsort(-magnitudes)[:3], key=loadings.__getitem__)
        assert get_strings(ax.get_yticklabels()) == [rf"\$g_{j}\$" for j in top_genes]
        np.testing.assert_array_equal([bar.get_width() for bar in ax.patches], loadings[top_genes])
    assert "gene0" not in get_strings(scp.pl.factor_genes(adata, 1, n_top=50, show=False).get_yticklabels())


def test_factor_genes_ranks_nonnegative_loadings_by_enrichment(adata):
    adata = adata[:, :3].copy()
    adata.varm["nmf_low_rank"] = np.array([[0.8, 0.8], [0.19, 0.01], [0.01, 0.19]])
    adata.var["nmf_low_rank_mean"] = [0.8, 0.1, 0.1]
    axes = scp.pl.factor_genes(adata, n_top=1, key="nmf", show=False)
    assert [get_strings(ax.get_yticklabels()) for ax in axes] == [["gene1"], ["gene2"]]


def test_convergence_draws_the_trace_and_its_gains(adata):
    figure, axes = pyplot.subplots(1, 2)
    objective_ax, gain_ax = scp.pl.convergence(adata, ax=axes)
    trace = adata.uns["low_rank"]["trace"]
    np.testing.assert_array_equal(objective_ax.lines[0].get_ydata(), trace)
    assert gain_ax.lines[0].get_ydata().sum() == pytest.approx(trace[-1] - trace[0])
    assert objective_ax.get_title() == "Stopped while still improving"
    assert objective_ax.figure is figure
    scp.pl.convergence(adata, key="nmf", return_fig=True).canvas.draw()


@pytest.mark.parametrize(
    ("plot", "parameter", "hint", "values"),
    [
        (lambda adata: scp.pl.compare_low_rank(adata, key="k"), None, Hint.RUN_TOOL, ["scp.tl.compare_low_rank"]),
        (lambda adata: scp.pl.convergence(adata, "autoencoder"), None, Hint.RUN_TOOL, ["scp.tl.autoencoder"]),
        (lambda adata: scp.pl.convergence(scp.tl.project(adata[:2], adata, copy=True)), "adata", None, ["low_rank"]),
        (lambda adata: scp.pl.factor_genes(adata, 2), "factors", None, [1, 2]),
        (lambda adata: scp.pl.factor_genes(adata, []), "factors", None, [1, "[]"]),
        (lambda adata: scp.pl.factor_genes(adata[:, :1]), "adata", None, [1]),
        (lambda adata: scp.pl.factor_genes(adata, gene_symbols="name"), "gene_symbols", None, ["name"]),
    ],
)
def test_invalid_input_raises_before_a_figure_is_created(adata, plot, parameter, hint, values):
    assert_input_error(adata, plot, parameter=parameter, hint=hint, values=values)
    assert not pyplot.get_fignums()
