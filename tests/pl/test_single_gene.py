"""The plots of stored single-gene results draw the correct values, and display labels verbatim."""

import re
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import oracles
import pytest
import simulate as sim
from helpers import MODELS, compiled, fit_models, raises_input_error
from matplotlib.legend import Legend
from scipy import stats

import sc_poisson as scp
from sc_poisson._core.hints import Hint


def render_texts(figure):
    figure.canvas.draw()
    return {text.get_text().replace(r"\$", "$") for text in figure.findobj(plt.Text)}


def test_model_fit_draws_observed_and_expected_counts(fitted_adata):
    counts_ax, cdf_ax = scp.pl.model_fit(fitted_adata, "g2", models=["gamma", "unimodal"], show=False)
    x = oracles.read_counts(fitted_adata, 2)
    s = fitted_adata.obs["s"].to_numpy()
    np.testing.assert_array_equal(counts_ax.patches[0].get_data().values, np.bincount(x.astype(int)))
    for model, line, cdf in zip(["gamma", "unimodal"], counts_ax.lines, cdf_ax.lines, strict=True):
        g = scp.get.expression_model(fitted_adata, "g2", model)
        np.testing.assert_allclose(
            line.get_ydata(), oracles.pmf(g, line.get_xdata()[:, None], s).sum(axis=1), rtol=0.01
        )
        np.testing.assert_allclose(cdf.get_ydata()[1:], g.cdf(cdf.get_xdata()[1:] / np.median(s)), atol=0.005)


@pytest.mark.parametrize("counts", [[0] * 57 + [1, 90, 400], range(3000, 3600, 10)], ids=["long tail", "thousands"])
def test_histogram_of_a_wide_range_includes_all_cells(counts):
    adata = sim.make_adata(np.array(counts)[:, None], np.full(60, 1e4))
    fit_models(adata, models="gamma")
    counts_ax, _ = scp.pl.model_fit(adata, 0, show=False)
    heights, edges, _ = counts_ax.patches[0].get_data()
    assert len(heights) <= 32
    assert heights @ np.diff(edges) == pytest.approx(60)
    g = scp.get.expression_model(adata, 0, "gamma")
    expected = np.diff(stats.nbinom.cdf(edges, 1 / g.cv() ** 2, 1 / (1 + 1e4 * g.mean() * g.cv() ** 2)))
    np.testing.assert_allclose(counts_ax.lines[1].get_ydata() * np.diff(edges), 60 * expected, rtol=0.01)
    assert "count" in render_texts(counts_ax.figure)


def test_model_support_draws_the_fractions_of_both_rules(fitted_adata):
    table = scp.get.model_comparison(fitted_adata).query("detection_rate >= 0.01")
    calibrated, paper = scp.pl.model_support(fitted_adata, min_ratio=2, show=False).containers
    passes_ratio = np.array([table[f"log_ratio_{model}"] >= np.log(2) for model in MODELS[1:]])
    is_significant = np.array([table[f"pval_{model}"] <= 0.01 for model in MODELS[1:]])
    np.testing.assert_allclose(paper.datavalues, passes_ratio.mean(axis=1))
    np.testing.assert_allclose(calibrated.datavalues, (passes_ratio & is_significant).mean(axis=1))
    list_figure = scp.pl.model_support([fitted_adata] * 2, return_fig=True)
    mapping_figure = scp.pl.model_support({"one": fitted_adata}, groupby="type", return_fig=True)
    assert {"data set 2", "Sarkar & Stephens: ratio ≥ 100"} <= render_texts(list_figure)
    assert "one: b" in render_texts(mapping_figure)


def test_zeros_draws_expected_and_observed_fractions(fitted_adata):
    x = fitted_adata.X.toarray()
    s = fitted_adata.obs["s"].to_numpy()
    points = scp.pl.zeros(fitted_adata, show=False)[0].collections[0].get_offsets()
    np.testing.assert_allclose(
        points[:, 0], stats.poisson.pmf(0, np.outer(s, fitted_adata.var["point_mean"])).mean(axis=0), rtol=1e-4
    )
    np.testing.assert_allclose(points[:, 1], (x == 0).mean(axis=0))


@pytest.mark.parametrize(
    ("plot", "column"), [(scp.pl.evidence, "log_ratio_unimodal"), (scp.pl.mean_dispersion, "gamma_dispersion")]
)
def test_scatter_plots_have_a_point_for_each_gene(fitted_adata, plot, column):
    table = scp.get.model_comparison(fitted_adata).dropna(subset="expression_model")
    ax = plot(fitted_adata, n_top=1, show=False)
    np.testing.assert_allclose(np.sort(ax.collections[0].get_offsets()[:, 1]), np.sort(table[column]))
    assert len(ax.texts) == 1
    assert len(plot(fitted_adata, groupby="type", show=False)) == 2


def test_residual_plots_show_the_tested_residuals(fitted_adata):
    scp.tl.goodness_of_fit(fitted_adata, model="point")
    scores = scp.pl.goodness_of_fit(fitted_adata, ["g5", "g0"], show=False)[1].collections[1].get_offsets()[:, 1]
    assert stats.kstest(np.asarray(scores), "norm").statistic == pytest.approx(
        fitted_adata.var.loc["g0", "gof_statistic"], abs=0.01
    )
    assert "g5" in render_texts(scp.pl.goodness_of_fit(fitted_adata, return_fig=True))


def test_measurement_dispersion_labels_several_datasets():
    controls = {
        name: sim.simulate_controls([0.5, 0.3, 0.2], np.full(15, 99), 0.1, 0, np.random.default_rng(0))
        for name in ("_a", "b")
    }
    for adata in controls.values():
        scp.tl.measurement_dispersion(adata)
    figure = scp.pl.measurement_dispersion(controls, return_fig=True)
    assert f"_a: θ ≤ {adata.uns['measurement_dispersion']['bound']:.2g}" in render_texts(figure)


def test_model_fit_draws_the_verdict_in_bold_and_omits_redundant_models(fitted_adata):
    assert fitted_adata.var["expression_model"]["g2"] == "gamma"
    figure = scp.pl.model_fit(fitted_adata, ["g2", "g5"], return_fig=True)
    widths = [line.get_linewidth() for line in figure.axes[0].lines]
    assert len(widths) == 3  # point, gamma, and point_expfam, which has no null model
    assert widths[1] > 2 * max(widths[0], widths[2])
    assert len(figure.findobj(Legend)) == 1
    assert len({(ax.get_xscale(), ax.get_yscale()) for ax in figure.axes[1::2]}) == 1


def test_excess_groups_are_subsampled_or_raise():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(25), 4)
    adata = sim.make_adata(rng.poisson(5 * 1.2**labels)[:, None], np.full(100, 1e4), type=labels)
    means = fit_models(adata, models="gamma", groupby="type").set_index("group")["point_mean"]
    _, cdf_ax = scp.pl.model_fit(adata, 0, groupby="type", show=False)
    displayed_groups = [text.get_text() for text in cdf_ax.get_legend().texts]
    assert displayed_groups == means.sort_values(ascending=False).index[::6].tolist()
    for plot, n_groups in ((partial(scp.pl.model_fit, genes=0, groups=range(13)), 13), (scp.pl.mean_dispersion, 25)):
        with raises_input_error("groups", Hint.SELECT_GROUPS, [n_groups]):
            plot(adata, groupby="type")
    axes = scp.pl.mean_dispersion(adata, groupby="type", groups=[7, 3], show=False)
    assert [ax.get_title() for ax in axes] == ["7", "3"]


def test_labels_are_not_parsed_as_mathtext(simulated_adata):
    adata = simulated_adata[:, [2, 3]].copy()
    adata.var_names = ["$\\bad{$", "b"]
    labels = ["_hidden", "$x^$/é"]
    adata.obs["type"] = np.resize(labels, adata.n_obs)
    for groupby in (None, "type"):
        fit_models(adata, models="point_gamma", groupby=groupby)
    assert set(labels) <= render_texts(scp.pl.model_fit(adata, 0, groupby="type", models="gamma", return_fig=True))
    assert "$\\bad{$" in render_texts(scp.pl.evidence(adata, "gamma", groupby="type", return_fig=True))
    assert {*labels, "$\\bad{$"} <= render_texts(scp.pl.overview(adata, [0], groupby="type", return_fig=True))


@compiled
def test_overview_selects_one_example_of_each_pattern():
    adata = sim.simulate_gene_panel(2000)
    fit_models(adata)
    gene_names = re.findall(r"\bg\d\b", " ".join(render_texts(scp.pl.overview(adata, return_fig=True))))
    patterns = adata.var["expression_pattern"][list(dict.fromkeys(gene_names))]
    assert sorted(patterns) == ["graded", "long_tail", "two_populations"]


@pytest.mark.parametrize(
    ("plot", "parameter", "hint", "values"),
    [
        (lambda adata: scp.pl.model_fit(adata, "g2", ax=plt.gca()), "ax", None, [1, 2]),
        (lambda adata: scp.pl.model_fit(adata, "g2", groupby="type", models=MODELS), "models", None, ["type"]),
        (lambda adata: scp.pl.model_fit(adata, "g2", groups="a"), "groupby", None, ["a"]),
        (
            lambda adata: scp.pl.model_fit(adata[adata.obs["type"] == "b"], "g2", groupby="type", groups="a"),
            "adata",
            None,
            ["'a'"],
        ),
        (lambda adata: scp.pl.model_support(adata, min_ratio=0.1), "min_ratio", None, [0.1]),
        (lambda adata: scp.pl.model_support([]), "adata", None, ["[]"]),
        (lambda adata: scp.pl.evidence(adata, "point"), "model", None, ["'gamma', 'point_gamma'", "point"]),
        (scp.pl.goodness_of_fit, None, Hint.RUN_TOOL, ["scp.tl.goodness_of_fit"]),
    ],
)
def test_invalid_input_raises(fitted_adata, plot, parameter, hint, values):
    with raises_input_error(parameter, hint, values):
        plot(fitted_adata)
