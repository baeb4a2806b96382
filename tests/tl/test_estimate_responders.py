"""`estimate_responders`, with its table and its plot, on simulated cells whose responses are known."""

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from helpers import assert_input_error, compiled, raises_input_error, round_trip
from scipy import sparse

import sc_poisson as scp
from sc_poisson._core.hints import Hint

pytestmark = compiled

N_GENES = 80
N_RESPONSE_GENES = 16
PROBABILITY = "response_probability_by_arm"
INTERVAL = ["fraction", "lower", "upper"]


def simulate_arm(arm, fraction, *, donors=range(4), fold_change=6.0, depth=1.0, n_cells=50, cell_type="T", seed=0):
    """Simulate `n_cells` of each donor. In `fraction` of them, some genes rise or fall by `fold_change`."""
    rng = np.random.default_rng([seed, *f"{arm}{cell_type}".encode()])
    obs = pd.DataFrame({"donor": np.repeat(donors, n_cells), "arm": arm, "type": cell_type})
    obs["is_responder"] = rng.permutation(len(obs)) < fraction * len(obs)
    obs["s"] = 2000 * depth * rng.lognormal(0, 0.3, len(obs))
    donor_effects = np.random.default_rng(seed).lognormal(0, 0.1, (10, N_GENES))
    rates = np.tile([5e-4, 1e-3, 2e-3, 1e-3], N_GENES // 4) * donor_effects[obs["donor"]]
    rates[obs["is_responder"], :N_RESPONSE_GENES] *= fold_change ** np.resize([1, 1, -1], N_RESPONSE_GENES)
    counts = rng.poisson(obs[["s"]].to_numpy() * rates * rng.gamma(10, 0.1, rates.shape))
    return ad.AnnData(sparse.csr_matrix(counts), obs.rename(index=str))


def combine_arms(*arms):
    return ad.concat(arms, keys=range(len(arms)), index_unique="-")


def estimate_fractions(adata, **options):
    defaults = {"reference": "a", "replicate_key": "donor", "size_factors": "s", "n_jobs": 1}
    scp.tl.estimate_responders(adata, "arm", **defaults | options)
    return scp.get.responders(adata, "arm")


@pytest.fixture(scope="module")
def fitted_screen():
    """Two treatments in two cell types, of which one has no response to "b", and a single donor of "$c$"."""
    adata = combine_arms(
        simulate_arm("a", 0),
        simulate_arm("b", 0.3),
        simulate_arm("$c$", 0.8),
        simulate_arm("a", 0, cell_type="B"),
        simulate_arm("b", 0, cell_type="B"),
        simulate_arm("$c$", 1, cell_type="B", donors=[0]),
    )
    estimate_fractions(adata, within="type")
    return adata


def test_each_comparison_has_its_fraction_or_its_reason(fitted_screen):
    table = scp.get.responders(fitted_screen, "arm").set_index(["type", "group"])
    np.testing.assert_allclose(table.loc["T"].loc[["b", "$c$"], "fraction"], [0.3, 0.8], atol=0.02)
    assert table.loc["T", "reason"].isna().all()
    assert table.loc["B", "reason"].to_dict() == {"b": "no_response_found", "$c$": "too_few_replicates"}
    assert table.loc["B", INTERVAL].isna().all(axis=None)
    assert table.loc[("B", "$c$"), ["n_cells_group", "n_cells_reference"]].tolist() == [50, 200]


def test_only_cells_with_a_fraction_have_probabilities(fitted_screen):
    obs = fitted_screen.obs
    has_fraction = (obs["type"] == "T") & (obs["arm"] != "a")
    assert obs[PROBABILITY].notna().equals(has_fraction)
    assert (obs[PROBABILITY] - obs["is_responder"]).abs().mean() < 0.02


def test_changed_genes_are_those_of_compare_groups(fitted_screen):
    adata = fitted_screen.copy()
    scp.tl.compare_groups(adata, "arm", reference="a", replicate_key="donor", within="type", size_factors="s")
    expected = scp.get.group_comparison(adata, "arm").query("qval_mean < 0.05").value_counts(["type", "group"])
    actual = scp.get.responders(adata, "arm").set_index(["type", "group"])["n_changed_genes"]
    assert actual[actual > 0].to_dict() == expected[expected > 0].to_dict()


@pytest.mark.parametrize(
    ("simulation", "options"),
    [
        ({"depth": 0.4}, {}),
        ({"donors": range(4, 8)}, {}),
        ({"donors": range(1, 6)}, {}),
        ({}, {"replicate_key": None}),
    ],
    ids=["shallow", "unpaired", "partly_paired", "no_replicates"],
)
def test_fraction_does_not_depend_on_the_design(simulation, options):
    adata = combine_arms(simulate_arm("a", 0), simulate_arm("b", 0.4, **simulation))
    row = estimate_fractions(adata, **options).iloc[0]
    assert row["fraction"] == pytest.approx(0.4, abs=0.03)
    assert 0.2 < row["lower"] < 0.4 < row["upper"] < 0.6


def test_weak_response_in_all_cells_is_not_a_subset():
    adata = combine_arms(simulate_arm("a", 0), simulate_arm("b", 1, fold_change=1.3))
    assert estimate_fractions(adata)["upper"].item() > 0.9


def test_donors_that_disagree_are_undetermined():
    arms = [simulate_arm("b", fraction, donors=[donor]) for donor, fraction in enumerate([0.2, 0.9, 0.4, 0.8, 0.3])]
    row = estimate_fractions(combine_arms(simulate_arm("a", 0, donors=range(5)), *arms)).iloc[0]
    assert row["reason"] == "undetermined"
    assert row["upper"] - row["lower"] > 0.5


def test_unequal_responses_of_two_donors_are_not_confirmed():
    arms = [simulate_arm("b", fraction, donors=[donor]) for donor, fraction in enumerate([1, 0.7])]
    row = estimate_fractions(combine_arms(simulate_arm("a", 0, donors=range(2)), *arms)).iloc[0]
    assert row["n_changed_genes"] > 0
    assert row["reason"] == "response_not_confirmed"
    assert row[INTERVAL].isna().all()


def test_mask_var_excludes_a_response():
    adata = combine_arms(simulate_arm("a", 0), simulate_arm("b", 0.5))
    table = estimate_fractions(adata, mask_var=np.arange(N_GENES) >= N_RESPONSE_GENES)
    assert table["reason"].item() == "no_response_found"


def test_subsampled_fit_gives_every_cell_a_probability(monkeypatch):
    monkeypatch.setattr("sc_poisson._inference.responders.estimate.MAX_BLOCK_CELLS", 90)
    adata = combine_arms(simulate_arm("a", 0), simulate_arm("b", 0.3))
    assert estimate_fractions(adata)["fraction"].item() == pytest.approx(0.3, abs=0.03)
    cells = adata.obs.query("arm == 'b'")
    assert (cells[PROBABILITY] - cells["is_responder"]).abs().mean(skipna=False) < 0.02


@pytest.mark.parametrize("storage", ["csc", "backed", "dask"])
def test_streamed_tiles_match_one_tile(storage, monkeypatch, tmp_path):
    adata = combine_arms(simulate_arm("a", 0), simulate_arm("b", 0.5, fold_change=2.0))
    options = {"replicate_key": None, "mask_var": np.arange(N_GENES) % 5 > 0}
    streamed = adata.copy()
    if storage == "backed":
        adata.write_h5ad(tmp_path / "input.h5ad")
        streamed = ad.read_h5ad(tmp_path / "input.h5ad", backed="r")
    else:
        streamed.X = adata.X.tocsc() if storage == "csc" else da.from_array(adata.X.toarray(), (150, N_GENES))
    expected = estimate_fractions(adata, **options)
    monkeypatch.setattr("sc_poisson._counts.tiles.TILE_NONZEROS", 6000)
    monkeypatch.setattr("sc_poisson._inference.responders.streaming.MAX_BATCH_BYTES", 70_000)
    pd.testing.assert_frame_equal(estimate_fractions(streamed, **options), expected, rtol=1e-4)
    assert expected["fraction"].notna().all()
    np.testing.assert_allclose(streamed.obs[PROBABILITY], adata.obs[PROBABILITY], atol=1e-4)


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_table_survives_subsetting_and_a_round_trip(fitted_screen, suffix, tmp_path):
    saved = round_trip(fitted_screen[::-3, 5:].copy(), tmp_path, suffix)
    pd.testing.assert_frame_equal(scp.get.responders(saved, "arm"), scp.get.responders(fitted_screen, "arm"))


def test_table_raises_for_other_cells(fitted_screen):
    merged = ad.concat([fitted_screen, simulate_arm("b", 0)], join="outer", merge="first", uns_merge="first")
    with raises_input_error(hint=Hint.RERUN_TOOL):
        scp.get.responders(merged, "arm")


@pytest.mark.parametrize("reference", [None, "absent"])
def test_invalid_reference_raises(fitted_screen, reference):
    assert_input_error(fitted_screen, estimate_fractions, parameter="reference", reference=reference)


def test_plot_draws_intervals_and_reasons(fitted_screen):
    table = scp.get.responders(fitted_screen, "arm").query("group == 'b' and type == 'T'")
    ax = scp.pl.responders(fitted_screen, "arm", groups="b", show=False)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["B", "T"]
    assert [text.get_text() for text in ax.texts] == ["no response found", "30% of 200 cells"]
    interval, marker = ax.lines
    np.testing.assert_array_equal([*marker.get_xdata(), *interval.get_xdata()], table[INTERVAL].iloc[0])
    assert scp.pl.responders(fitted_screen, "arm", groups="$c$", show=False).get_title() == r"\$c\$ vs a"
