"""`pl.replicates` draws each sample of each design, against means computed from the counts."""

import numpy as np
import pandas as pd
import pytest
import simulate as sim
from helpers import compiled, raises_input_error
from matplotlib.collections import LineCollection, PathCollection

import sc_poisson as scp
from sc_poisson._core.hints import Hint

pytestmark = compiled
N_DONORS = 6
OPTIONS = {"size_factors": "s", "normalize": False, "n_jobs": 1}


@pytest.fixture
def adata():
    """Each donor has 10 cells for each arm, cell type and batch. "g0" is four times as high in the arm "a"."""
    levels = {"donor": [f"d{index}" for index in range(N_DONORS)], "arm": ["a", "z"], "type": ["B", "$T$"]}
    obs = pd.MultiIndex.from_product([*levels.values(), ["x", "y"], range(10)], names=[*levels, "batch", "cell"])
    obs = obs.to_frame(index=False)
    rates = np.full((len(obs), 12), 5.0)
    rates[obs["arm"] == "a", 0] *= 4
    rates[(obs["donor"] == "d4") & (obs["arm"] == "a") & (obs["type"] == "B"), 1] *= 300
    donor_numbers = obs["donor"].str[1].astype(int)
    obs = obs.assign(age=20.0 + 7 * donor_numbers, genotype=np.where(donor_numbers % 2, "ko", "wt"))
    rates[:, 2] *= 2 ** (obs["age"] / 14 - 2)
    columns = {name: obs[name].to_numpy() for name in obs}
    return sim.make_adata(np.random.default_rng(0).poisson(rates), np.ones(len(obs)), **columns)


def draw_panels(adata, genes=0, groupby="arm", groups=None, **design):
    scp.tl.compare_groups(adata, groupby, **{"reference": "z", "replicate_key": "donor"} | OPTIONS | design)
    return scp.pl.replicates(adata, genes, groupby, groups=groups, return_fig=True).axes


def get_dots(ax):
    """Return the coordinates of the included samples, and of the excluded ones if there are any."""
    return [np.asarray(dots.get_offsets()) for dots in ax.collections if isinstance(dots, PathCollection)]


def get_replicate_lines(ax):
    collections = [lines for lines in ax.collections if isinstance(lines, LineCollection) and lines.zorder == 1]
    return [segment for lines in collections for segment in lines.get_segments()]


def get_grouped_counts(adata, keys, gene=0):
    return adata.obs.assign(x=adata.X[:, gene].toarray().ravel()).groupby(keys, observed=True)["x"]


def test_paired_samples_are_joined_with_the_reference_first(adata):
    axes = draw_panels(adata, [0, 3], within="type")
    assert [ax.get_title().split("\n")[0] for ax in axes] == [r"g0 in \$T\$", "g0 in B", r"g3 in \$T\$", "g3 in B"]
    assert axes[0].get_ylim() == axes[1].get_ylim() != axes[2].get_ylim()
    ax = axes[1]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["z", "a"]
    counts = get_grouped_counts(adata[adata.obs["type"] == "B"], ["arm", "donor"])
    np.testing.assert_allclose(get_dots(ax)[0][:, 1], counts.mean())
    error_bars = np.array(ax.collections[0].get_segments())[:, :, 1]
    np.testing.assert_allclose(np.ptp(error_bars, axis=1) / 2, counts.sem())
    np.testing.assert_allclose(np.array(get_replicate_lines(ax))[:, :, 1], counts.mean().unstack(0)[["z", "a"]])
    row = scp.get.group_comparison(adata, "arm").query("gene == 'g0' and type == 'B'").iloc[0]
    assert ax.get_title().endswith(f"{row['log2fc']:+.2g}, q = {row['qval_mean']:.2g}")


def test_unpaired_samples_are_not_joined(adata):
    (ax,) = draw_panels(adata, replicate_key=["donor", "arm"])
    assert len(get_dots(ax)[0]) == 2 * N_DONORS
    assert not get_replicate_lines(ax)


def test_repeated_samples_are_joined_through_their_mean(adata):
    (ax,) = draw_panels(adata, covariates="batch")
    assert len(get_dots(ax)[0]) == 4 * N_DONORS
    lines = np.array(get_replicate_lines(ax))
    is_vertical = lines[:, 0, 0] == lines[:, 1, 0]
    assert is_vertical.sum() == 2 * N_DONORS
    np.testing.assert_allclose(
        lines[~is_vertical, :, 1], get_grouped_counts(adata, ["donor", "arm"]).mean().unstack()[["z", "a"]]
    )


def test_trend_has_a_numeric_axis_and_the_fitted_curve(adata):
    (ax,) = draw_panels(adata, 2, "age", reference=None)
    np.testing.assert_allclose(get_dots(ax)[0], get_grouped_counts(adata, "age", 2).mean().reset_index())
    age, level = ax.lines[0].get_data()
    np.testing.assert_allclose(level, 5 * 2 ** (age / 14 - 2), rtol=0.1)


def test_interaction_has_a_block_for_each_label(adata):
    (ax,) = draw_panels(adata, interaction="genotype", interaction_reference="wt")
    assert [label.get_text() for label in ax.get_xticklabels()] == ["z\nwt", "a\nwt", "z\nko", "a\nko"]
    x, means = get_dots(ax)[0].T
    expected = get_grouped_counts(adata, ["genotype", "arm", "donor"]).mean().loc[["wt", "ko"], ["z", "a"]]
    np.testing.assert_allclose(means[np.argsort(x)], expected)
    assert len(get_replicate_lines(ax)) == N_DONORS


def test_excluded_samples_are_separate_and_not_joined(adata):
    adata.obs["donor"] = adata.obs["donor"].replace("d0", "doublet")
    (ax,) = draw_panels(adata)
    _, excluded = get_dots(ax)
    np.testing.assert_allclose(excluded[:, 1], get_grouped_counts(adata, ["donor", "arm"]).mean()["doublet"])
    assert len(get_replicate_lines(ax)) == N_DONORS - 1


def test_outlier_replicate_is_named_only_in_its_panel(adata):
    other_ax, ax = draw_panels(adata, 1, within="type", groups=["$T$", "B"])
    assert not other_ax.texts
    (label,) = ax.texts
    assert label.get_text() == "d4"
    assert label.xy[1] == pytest.approx(1500, rel=0.05)


def test_subset_has_panels_only_for_complete_samples(adata):
    scp.tl.compare_groups(adata, "arm", reference="z", replicate_key="donor", within="type", **OPTIONS)
    assert scp.pl.replicates(adata[adata.obs["type"] == "B"], 0, "arm", show=False).get_title().startswith("g0 in B")
    with raises_input_error(hint=Hint.RERUN_TOOL):
        scp.pl.replicates(adata[adata.obs["cell"] > 0], 0, "arm")
