"""The plots that compute their results on demand draw the correct values, and do not modify the AnnData."""

from functools import partial

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pytest
import simulate as sim
from helpers import assert_input_error, compare_arms, compiled, copy_contents, list_differences
from public import collect_plot_data
from scipy import signal, stats

import sc_poisson as scp
from sc_poisson._core.hints import Hint
from sc_poisson.pl._density_panel import MAX_BAR_HEIGHT, MIN_Y_SCALE
from sc_poisson.pl._dotplot import MAX_DOT_DIAMETER

N_CELLS = 1200
pytestmark = compiled


@pytest.fixture(scope="module")
def base_adata():
    """Genes g0 to g5 are graded, long-tailed, on/off, bimodal, graded with one outlier, and undetected."""
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(N_CELLS, rng)
    distributions_and_means = [
        (sim.gamma(0.5), 10),
        (sim.log_normal(1), 20),
        (sim.point_gamma(0.6, 0.1), 4),
        (sim.bimodal(0.3, 20, 0.1), 20),
        (sim.gamma(0.3), 3),
        (sim.gamma(0), 0),
    ]
    counts = np.hstack([sim.draw_counts(g, mean, 1, size_factors, rng) for g, mean in distributions_and_means])
    counts[0, 4] = 900
    cells = np.arange(N_CELLS)
    types = np.array(["_a", "$b$", "$b$", None])[cells % 4]
    return sim.make_adata(
        counts, size_factors, total_counts=size_factors, type=types, arm=np.where(cells % 3, "a", "b"), donor=cells % 5
    )


@pytest.fixture
def adata(base_adata):
    return base_adata.copy()


@pytest.fixture(scope="module")
def distribution_axes(base_adata):
    return scp.pl.distribution(base_adata, range(6), show=False)


def find_peak_levels(ax):
    levels, heights = ax.lines[0].get_data()
    return levels[signal.find_peaks(heights, prominence=0.03 * heights.max())[0]]


def get_bar_fraction(ax):
    return ax.patches[0].get_height() / MAX_BAR_HEIGHT / max(MIN_Y_SCALE, ax.lines[0].get_ydata().max())


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().texts]


def get_dot_fractions(ax):
    return np.array([dots.get_sizes() / MAX_DOT_DIAMETER**2 for dots in ax.collections])


def test_curve_matches_the_true_density(base_adata, distribution_axes):
    levels, heights = distribution_axes[0].lines[0].get_data()
    mean = 10 * base_adata.obs["s"].median() / base_adata.obs["s"].mean()
    np.testing.assert_allclose(heights, np.log(2) * levels * stats.gamma.pdf(levels, 2, scale=mean / 2), atol=0.03)


def test_only_the_bimodal_gene_has_two_peaks(distribution_axes):
    assert [len(find_peak_levels(ax)) for ax in distribution_axes[:4]] == [1, 1, 1, 2]
    np.testing.assert_allclose([get_bar_fraction(ax) for ax in distribution_axes[:4]], [0, 0, 0.6, 0], atol=0.03)
    assert np.divide(*find_peak_levels(distribution_axes[3])[::-1]) == pytest.approx(20, rel=0.15)
    assert [text.get_text() for text in distribution_axes[5].texts] == ["100%"]


def test_outlier_is_marked_and_excluded_from_the_curve(base_adata, distribution_axes):
    curve, outlier_marker, _ = distribution_axes[4].lines
    assert outlier_marker.get_xdata() == pytest.approx(900 * base_adata.obs["s"].median() / base_adata.obs["s"].iloc[0])
    log_sd = np.sqrt(np.cov(np.log(curve.get_xdata()), aweights=curve.get_ydata(), ddof=0))
    x = base_adata.X[1:, 4].toarray().ravel()
    s = base_adata.obs["s"].to_numpy()[1:]
    expected = s * x.sum() / s.sum()
    inlier_dispersion = np.sum((x - expected) ** 2 - expected) / np.sum(expected**2)
    assert log_sd == pytest.approx(stats.loggamma.std(1 / inlier_dispersion), rel=0.1)


def test_each_row_and_hue_describes_its_group(adata):
    adata.obs.loc[adata.obs_names[3:16:4], "type"] = "rare"
    before = copy_contents(adata)
    axes = scp.pl.distribution(adata, "g2", groupby="type", hue="arm", groups=["rare", "$b$"], show=False)
    assert list_differences(copy_contents(adata), before) == []
    assert [ax.get_ylabel() for ax in axes] == ["rare", r"\$b\$"]
    assert all(label.endswith(("few cells (n = 2)", "no counts (n = 2)")) for label in get_legend_labels(axes[0]))
    assert not axes[0].collections
    scp.tl.fraction_expressing(adata, groupby=["type", "arm"])
    table = scp.get.fraction_expressing(adata, ["type", "arm"]).query("gene == 'g2' and type == '$b$'")
    for label, row, n_cells in zip(get_legend_labels(axes[1]), table.itertuples(), (400, 200), strict=True):
        interval = f"{np.floor(100 * row.lower):.0f}–{np.ceil(100 * row.upper):.0f}%"
        assert label == f"{row.arm}: {interval} expressing, two populations (n = {n_cells})"


def test_dot_and_ring_areas_are_the_interval_bounds(adata):
    adata.var["ambient"] = [0, 0, 0, 0.004, 0, 0]
    ax = scp.pl.dotplot(adata, {"x": "g3", "y": ["g2", "g5"]}, "type", background="ambient", show=False)
    scp.tl.fraction_expressing(adata, groupby="type", background="ambient")
    table = scp.get.fraction_expressing(adata, "type").set_index("gene").loc[["g3", "g2", "g5"]]
    np.testing.assert_allclose(get_dot_fractions(ax), table[["lower", "upper"]].T, atol=1e-9)
    np.testing.assert_allclose(get_dot_fractions(ax).mean(axis=0), np.repeat([0.3, 0.4, 0], 2), atol=0.08)
    subsets = [adata[adata.obs["type"] == label] for label in ("$b$", "_a")]
    means = [(subset[:, 3].X.toarray().ravel() / subset.obs["s"]).mean() for subset in subsets]
    np.testing.assert_allclose(ax.collections[0].get_array()[:2], np.array(means) * adata.obs["s"].median(), rtol=0.02)
    assert [label.get_text() for label in ax.get_yticklabels()] == [r"\$b\$", "_a"]
    ax.figure.canvas.draw()


def test_stored_results_are_reused_only_for_the_same_cells_and_labels(adata):
    def plot_fractions(subset, **options):
        return get_dot_fractions(scp.pl.dotplot(subset, 0, "arm", show=False, **options))

    default_fractions = plot_fractions(adata)
    high_threshold_fractions = plot_fractions(adata, threshold=8)
    unfitted = adata.copy()
    assert not np.allclose(default_fractions, high_threshold_fractions)
    scp.tl.compare_models(adata, groupby="arm", models="gamma")
    scp.tl.fraction_expressing(adata, groupby="arm", threshold=8)
    np.testing.assert_allclose(plot_fractions(adata[:300]), plot_fractions(unfitted[:300]))
    without_counts = adata.copy()
    without_counts.X = adata.X / 7
    np.testing.assert_allclose(plot_fractions(without_counts), high_threshold_fractions)
    new_arms = np.where(np.arange(N_CELLS) % 2, "a", "b")
    adata.obs["arm"] = new_arms
    unfitted.obs["arm"] = new_arms
    np.testing.assert_allclose(plot_fractions(adata), plot_fractions(unfitted))


def test_gene_subset_uses_the_size_factors_of_the_stored_fit(adata, distribution_axes):
    del adata.obs["total_counts"]
    scp.tl.compare_models(adata, size_factors="s", models="point")
    ax = scp.pl.distribution(adata[:, [0]], 0, show=False)
    assert list_differences(collect_plot_data([ax]), collect_plot_data(distribution_axes[:1]), 1e-6) == []


def test_backed_and_in_memory_data_give_the_same_plot(adata, distribution_axes, tmp_path):
    adata.write_h5ad(tmp_path / "adata.h5ad")
    backed = ad.read_h5ad(tmp_path / "adata.h5ad", backed="r")
    ax = scp.pl.distribution(backed, 0, show=False)
    assert list_differences(collect_plot_data([ax]), collect_plot_data(distribution_axes[:1]), 1e-6) == []
    assert not backed.uns
    backed.file.close()


def test_group_comparison_matches_its_table():
    rng = np.random.default_rng(0)
    cells = np.arange(480)
    size_factors = sim.draw_size_factors(len(cells), rng)
    arm = np.where(cells % 2, "a", "b")
    counts = sim.draw_counts(sim.gamma(0.2), 5, 30, size_factors, rng)
    counts[arm == "b", 0] = sim.draw_counts(sim.gamma(0.2), 30, 1, size_factors, rng)[arm == "b", 0]
    counts[arm == "b", 1] = sim.draw_counts(sim.point_gamma(0.7, 0.2), 5, 1, size_factors, rng)[arm == "b", 0]
    adata = sim.make_adata(counts, size_factors, arm=arm, donor=cells // 2 % 6, type=np.where(cells < 2, "lone", "$t$"))
    design = {"reference": "a", "replicate_key": "donor", "within": "type", "size_factors": "s"}
    axes = scp.pl.group_comparison(adata, "arm", n_top=1, show=False, **design)
    volcano, spread = axes
    assert not adata.uns
    table = compare_arms(adata, **design).query("type == '$t$'")
    for ax, y in ((volcano, -np.log10(table["pval_mean"])), (spread, table["log2_spread"])):
        points = np.vstack([dots.get_offsets() for dots in ax.collections])
        np.testing.assert_allclose(sorted(points.tolist()), sorted(zip(table["log2fc"], y, strict=True)))
    assert [ax.texts[0].get_text() for ax in axes] == ["g0", "g1"]
    assert [ax.get_title() for ax in axes] == [f"\\$t\\$: b vs a\n{name}: 1 up, 0 down" for name in ("mean", "spread")]
    assert "not tested: 'b | lone'" in [text.get_text() for text in volcano.figure.legends[0].texts]
    stored_axes = scp.pl.group_comparison(adata, "arm", n_top=1, show=False)
    assert list_differences(collect_plot_data(stored_axes), collect_plot_data(axes)) == []
    scp.pl.group_comparison(adata, "arm", groups=["lone", "$t$"], show=False)  # so "lone" is a valid label
    assert_input_error(
        adata, scp.pl.group_comparison, parameter="groups", values=["b | lone"], groupby="arm", groups="lone"
    )


@pytest.mark.parametrize(
    ("plot", "parameter", "hint", "values"),
    [
        (partial(scp.pl.distribution, genes=0, groupby="s"), "groups", Hint.SELECT_GROUPS, [24]),
        (partial(scp.pl.distribution, genes=0, hue="s"), "hue", Hint.PLOT_FEWER, [6]),
        (partial(scp.pl.distribution, genes=[0] * 7, groupby="arm"), "genes", Hint.PLOT_FEWER, [7, 6]),
        (partial(scp.pl.distribution, genes=0, groupby="arm", groups="c"), "groups", None, ["'a', 'b'", "c"]),
        (partial(scp.pl.distribution, genes=0, groups="a"), "groupby", None, ["a"]),
        (partial(scp.pl.dotplot, genes=0, groupby="s"), "groups", Hint.SELECT_GROUPS, [60]),
        (partial(scp.pl.dotplot, genes={}, groupby="arm"), "genes", None, []),
        (partial(scp.pl.dotplot, genes=0, groupby=None), "groupby", None, [None]),
        (partial(scp.pl.group_comparison, groupby="arm"), "reference", Hint.RUN_TOOL, []),
        (partial(scp.pl.group_comparison, groupby="arm", reference="a"), "replicate_key", None, ["reference"]),
        (partial(scp.pl.group_comparison, groupby="arm", n_top=99), "n_top", Hint.PLOT_FEWER, [99]),
    ],
)
def test_invalid_input_raises_before_a_figure_is_created(adata, plot, parameter, hint, values):
    assert_input_error(adata, plot, parameter=parameter, hint=hint, values=values)
    assert not plt.get_fignums()


@pytest.mark.parametrize("change", ["counts", "labels", "batches"])
@pytest.mark.parametrize("refit", [False, True])
def test_dotplot_follows_changed_input(adata, change, refit):
    options = {"groupby": "arm", "batch_key": "donor"}
    scp.tl.compare_models(adata, models="gamma", **options)
    scp.tl.fraction_expressing(adata, threshold=15, **options)
    if change == "counts":
        adata.X.data[adata.X.indices == 1] *= 2  # the detection rates remain
    elif change == "labels":
        adata.obs["arm"] = np.where(adata.obs["arm"] == "a", "b", "a")
    else:
        adata.obs["donor"] = (adata.X[:, 1].toarray().ravel() > 20).astype(int)
    if refit:
        scp.tl.compare_models(adata, models="gamma", **options)
    ax = scp.pl.dotplot(adata, 1, "arm", show=False)
    scp.tl.compare_models(adata, models="gamma", **options)
    scp.tl.fraction_expressing(adata, **options)
    means = scp.get.model_comparison(adata, "arm").query("gene == 'g1'")["gamma_mean"] * adata.obs["s"].median()
    intervals = scp.get.fraction_expressing(adata, "arm").query("gene == 'g1'")[["lower", "upper"]]
    np.testing.assert_allclose(ax.collections[0].get_array(), means, rtol=1e-6)
    np.testing.assert_allclose(get_dot_fractions(ax), intervals.T, atol=1e-6)


@pytest.mark.parametrize("change", ["counts", "labels"])
def test_plots_of_stored_results_raise_after_the_input_changed(adata, change):
    scp.tl.compare_models(adata, models="gamma", groupby="arm")
    scp.tl.goodness_of_fit(adata, groupby="arm")
    compare_arms(adata)
    if change == "counts":
        adata.X.data[0] += 1
    else:
        adata.obs["arm"] = adata.obs["arm"].to_numpy()[::-1]
    for plot in (
        scp.pl.group_comparison,
        scp.pl.model_support,
        scp.pl.mean_dispersion,
        scp.pl.goodness_of_fit,
        scp.pl.zeros,
        partial(scp.pl.evidence, model="gamma"),
        partial(scp.pl.model_fit, genes=0),
    ):
        assert_input_error(adata, plot, hint=Hint.RERUN_TOOL, groupby="arm")
