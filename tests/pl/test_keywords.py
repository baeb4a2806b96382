"""The effects of the plots' keyword arguments, and of Scanpy's settings."""

import matplotlib.pyplot as plt
import numpy as np
import oracles
import pytest
import scanpy as sc
from helpers import fit_models, list_differences
from public import (
    call_function,
    collect_plot_data,
    compute_default_output,
    make_input,
    make_small_adata,
    run_for_functions_with,
)
from scipy import stats

import sc_poisson as scp
from sc_poisson._inference.single_gene.goodness import N_BINS


@pytest.fixture
def show_calls(monkeypatch):
    """Replace `pyplot.show`, and return a list with an element for each call."""
    calls = []
    monkeypatch.setattr(plt, "show", lambda: calls.append(True))
    return calls


def get_gene_labels(ax):
    return {text.get_text() for text in ax.texts}


def get_sorted_points(ax):
    points = np.vstack([collection.get_offsets() for collection in ax.collections])
    return points[np.argsort(points[:, 0])]


def compute_histogram(adata, gene):
    return np.bincount(oracles.read_counts(adata, gene).astype(int))


@run_for_functions_with("show", "return_fig")
def test_plot_is_shown_or_returned(name, show_calls):
    adata = make_input(name)
    axes = np.ravel(call_function(name, adata, show=False))
    assert list_differences(collect_plot_data(axes), compute_default_output(name)) == []
    assert not show_calls
    assert call_function(name, adata) is None
    assert show_calls == [True]


@run_for_functions_with("ax")
def test_plot_is_drawn_on_the_passed_axes(name, show_calls):
    n_panels = len({panel for panel, _ in compute_default_output(name)})
    figure, axes = plt.subplots(1, n_panels)
    assert call_function(name, make_input(name), ax=axes, show=True) is None
    assert show_calls == [True]
    assert plt.get_fignums() == [figure.number]
    assert list_differences(collect_plot_data(np.ravel(axes)), compute_default_output(name)) == []


def test_axes_argument_disables_showing_by_default(fitted_adata, show_calls):
    _, ax = plt.subplots()
    assert scp.pl.model_support(fitted_adata, ax=ax) is ax
    assert not show_calls
    assert scp.pl.model_support(fitted_adata) is None
    assert show_calls


def test_return_fig_and_disabled_autoshow_prevent_showing(show_calls):
    adata = make_input("pl.zeros")
    assert isinstance(scp.pl.zeros(adata, show=True, return_fig=True), plt.Figure)
    with sc.settings.override(autoshow=False):
        assert len(scp.pl.zeros(adata)) == 2
    assert not show_calls


@run_for_functions_with("show", "return_fig")
def test_plot_is_unchanged_under_the_scanpy_v2_preset(name, show_calls, monkeypatch):
    expected = compute_default_output(name)
    adata = make_input(name)
    monkeypatch.setattr(sc.settings, "preset", sc.Preset.ScanpyV2Preview)
    with sc.settings.override(autoshow=False):
        assert list_differences(collect_plot_data(np.ravel(call_function(name, adata))), expected) == []
    assert not show_calls
    assert call_function(name, adata) is None
    assert show_calls == [True]


@pytest.mark.parametrize(
    ("plot", "options", "y_column", "score_column"),
    [
        (scp.pl.evidence, {"model": "point_gamma"}, "log_ratio_point_gamma", "log_ratio_point_gamma"),
        (scp.pl.mean_dispersion, {}, "gamma_dispersion", "log_ratio_gamma"),
    ],
)
def test_each_panel_has_the_points_and_top_genes_of_its_group(fitted_adata, plot, options, y_column, score_column):
    table = scp.get.model_comparison(fitted_adata, "type").query("detection_rate > 0")
    axes = plot(fitted_adata, groupby="type", n_top=2, show=False, **options)
    target_sum = fitted_adata.obs["s"].median()
    for ax, (_, rows) in zip(axes, table.groupby("group", observed=True), strict=True):
        expected = rows.sort_values("expression_mean")[["expression_mean", y_column]] * [target_sum, 1]
        np.testing.assert_allclose(get_sorted_points(ax), expected)
        assert get_gene_labels(ax) == set(rows.nlargest(2, score_column)["gene"])


def test_zeros_pools_the_groups_of_the_selected_model(simulated_adata):
    adata = simulated_adata[:, 2:6].copy()
    cell_mask = np.arange(adata.n_obs) % 4 > 0
    table = fit_models(adata, models="gamma", groupby="type", mask_obs=cell_mask).set_index(["group", "gene"])
    cells = adata[cell_mask]
    mean, phi = (table[name].unstack().loc[cells.obs["type"]].to_numpy() for name in ("gamma_mean", "gamma_dispersion"))
    expected = np.exp(oracles.zinb_logpmf(0, cells.obs[["s"]].to_numpy() * mean, phi)).mean(axis=0)
    observed = (cells.X.toarray() == 0).mean(axis=0)
    ax = scp.pl.zeros(adata, models="gamma", groupby="type", n_top=2, show=False)
    np.testing.assert_allclose(
        get_sorted_points(ax), np.column_stack([expected, observed])[np.argsort(expected)], rtol=1e-4
    )
    assert get_gene_labels(ax) == set(adata.var_names[np.argsort(-np.abs(observed - expected))[:2]])


def test_model_fit_draws_the_selected_group_with_its_bias(simulated_adata):
    adata = simulated_adata[:, [2]].copy()
    fit_models(adata, models="gamma", groupby="type", covariates="z")
    coefficient = scp.get.coefficients(adata, "type")["gamma_coef"][0]
    size_factors = adata.obs["s"] * np.exp(coefficient * adata.obs["z"])
    in_group = (adata.obs["type"] == "b").to_numpy()
    s = (size_factors * adata.obs["s"].sum() / size_factors.sum()).to_numpy()[in_group]
    counts_ax, _ = scp.pl.model_fit(adata, 0, models="point", groupby="type", groups="b", show=False)
    markers, line = counts_ax.lines
    observed = np.unique(oracles.read_counts(adata[in_group], 0), return_counts=True)
    np.testing.assert_array_equal(markers.get_xydata().T, observed)
    expected = stats.poisson.pmf(line.get_xdata()[:, None], s * adata[in_group].X.sum() / s.sum()).sum(axis=1)
    np.testing.assert_allclose(line.get_ydata(), expected, rtol=0.01)


@pytest.mark.parametrize("options", [{"alpha": 1e-12}, {"min_ratio": 1e12}, {"min_detection": 0.7}], ids=str)
def test_model_support_applies_each_threshold(fitted_adata, options):
    def compute_expected_fractions(min_ratio=100, alpha=0.01, min_detection=0.01):
        table = scp.get.model_comparison(fitted_adata)
        table = table[table["detection_rate"] >= min_detection]
        passes_ratio = table.filter(like="log_ratio_").to_numpy() >= np.log(min_ratio)
        return np.array([passes_ratio & (table.filter(like="pval_").to_numpy() <= alpha), passes_ratio]).mean(axis=1)

    containers = scp.pl.model_support(fitted_adata, show=False, **options).containers
    np.testing.assert_allclose(
        [container.datavalues for container in containers], compute_expected_fractions(**options)
    )
    assert not np.allclose(compute_expected_fractions(**options), compute_expected_fractions())


@pytest.mark.compiled
def test_overview_draws_the_selected_genes_and_groups(fitted_adata):
    figure = scp.pl.overview(fitted_adata, ["g3", "g2"], groupby="type", return_fig=True)
    arrays = collect_plot_data(figure.axes).values()
    group_histogram = np.unique(
        oracles.read_counts(fitted_adata[fitted_adata.obs["type"] == "b"], 3), return_counts=True
    )
    for expected in (
        compute_histogram(fitted_adata, 3),
        compute_histogram(fitted_adata, 2),
        np.transpose(group_histogram),
    ):
        assert any(np.array_equal(array, expected) for array in arrays)


def test_goodness_of_fit_draws_the_pvalues_of_a_grouped_fit_under_a_key(simulated_adata):
    adata = simulated_adata[:, [0, 2, 3, 4, 5]].copy()
    fit_models(adata, models="point", groupby="type", key_added="k")
    scp.tl.goodness_of_fit(adata, model="point", groupby="type", key="k")
    axes = scp.pl.goodness_of_fit(adata, groupby="type", key="k", n_top=2, show=False)
    for ax, test in zip(axes, ("gof", "depth"), strict=True):
        pvalues = adata.var[f"k_{test}_pval_by_type"].sort_values(ascending=False)
        np.testing.assert_allclose(10 ** -get_sorted_points(ax), np.column_stack([[0.9, 0.7, 0.5, 0.3, 0.1], pvalues]))
        assert get_gene_labels(ax) == set(pvalues.index[stats.false_discovery_control(pvalues) <= 0.05][-2:])


def test_goodness_of_fit_finds_its_fit_under_a_different_key(simulated_adata):
    adata = simulated_adata[:, [1]].copy()  # mostly zeros, so that the residuals depend on the random draws
    fit_models(adata, models="point", key_added="k")
    fit_models(adata, models="gamma")
    scp.tl.goodness_of_fit(adata, model="point", key="k", key_added="tests", rng=3)
    scores = scp.pl.goodness_of_fit(adata, 0, key="tests", show=False).collections[1].get_offsets()[:, 1]
    expected = adata.var["tests_gof_statistic"].iloc[0]
    assert stats.kstest(np.asarray(scores), "norm").statistic == pytest.approx(expected, abs=1 / N_BINS)


def test_factor_genes_follows_the_order_of_factors_and_ncols():
    adata = make_small_adata()
    scp.tl.low_rank(adata, 3, penalty=1, max_iter=2)
    axes = scp.pl.factor_genes(adata, [2, 0, 1], ncols=2, show=False)
    assert [ax.get_subplotspec().get_geometry()[:3] for ax in axes] == [(2, 2, 0), (2, 2, 1), (2, 2, 2)]
    for ax, loadings in zip(axes, adata.varm["low_rank"].T[[2, 0, 1]], strict=True):
        np.testing.assert_array_equal(ax.containers[0].datavalues, np.sort(loadings))


def test_convergence_draws_the_trace_of_the_selected_model():
    pytest.importorskip("torch")
    adata = make_input("pl.convergence")
    call_function("tl.autoencoder", adata, max_epochs=3)
    line = scp.pl.convergence(adata, "autoencoder", show=False)[0].lines[0]
    np.testing.assert_array_equal(line.get_xydata().T, [[1, 2, 3], adata.uns["autoencoder"]["trace"]])


@pytest.mark.compiled
def test_profile_crosses_the_threshold_at_the_likelihood_ratio_bound():
    adata = make_input("pl.measurement_dispersion")
    record = adata.uns["measurement_dispersion"]
    profile, marker, threshold_line = scp.pl.measurement_dispersion(adata, show=False).lines
    assert np.interp(record["bound_lr"], *profile.get_data()) == pytest.approx(-1, abs=0.02)
    assert threshold_line.get_ydata()[0] == -1
    assert marker.get_xdata()[0] == record["bound"]
