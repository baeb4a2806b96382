"""Ambient RNA, and the thresholds that allow for it."""

import anndata as ad
import numpy as np
import oracles
import pandas as pd
import pytest
import simulate as sim
from helpers import assert_input_error, assert_profile_falls_at, compiled, sum_rows
from scipy import sparse

import sc_poisson as scp
from sc_poisson._core.hints import Hint

N_GENES = 600


def simulate_contamination(contamination, n_cells=600):
    """Three cell types with ten markers each, and empty droplets that contain a mixture of their RNA."""
    rng = np.random.default_rng(0)
    profiles = np.tile(rng.lognormal(0, 1, N_GENES), (3, 1))
    profiles[:, :30] = 40 * (np.arange(30) // 10 == np.arange(3)[:, None])
    profiles /= profiles.sum(axis=1, keepdims=True)
    ambient = np.array([0.5, 0.3, 0.2]) @ profiles
    endogenous = profiles[np.arange(n_cells) % 3] * sim.gamma(0.1)(rng, (n_cells, N_GENES))
    rates = sim.draw_size_factors(n_cells, rng)[:, None] * ((1 - contamination) * endogenous + contamination * ambient)
    cells = ad.AnnData(sparse.csr_matrix(rng.poisson(rates)))
    droplets = ad.AnnData(sparse.csr_matrix(rng.poisson(np.tile(40 * ambient, (2000, 1)))))
    return cells, droplets, ambient


@pytest.fixture(scope="module")
def _small_sample():
    return simulate_contamination(0.05, 30)


@pytest.fixture
def small_sample(_small_sample):
    return _small_sample[0].copy(), _small_sample[1][:50].copy()


@compiled
def test_every_form_of_droplets_gives_their_profile_times_the_contamination(small_sample):
    adata, droplets = small_sample
    gene_totals = pd.Series(np.ravel(droplets.X.sum(axis=0)), droplets.var_names)
    adata.var["empty"] = gene_totals
    unfiltered = ad.concat([adata, droplets], index_unique="-")
    for argument in (
        droplets,
        droplets[:, ::-1].copy(),
        unfiltered,
        gene_totals[::-1],
        gene_totals.to_numpy(),
        "empty",
    ):
        scp.pp.background(adata, argument, contamination=0.04)
        assert adata.var["background"].to_numpy() == pytest.approx(0.04 * gene_totals / gene_totals.sum())


def test_a_subset_of_genes_keeps_its_background(small_sample):
    adata, droplets = small_sample
    adata.obs["total_counts"] = np.ravel(adata.X.sum(axis=1))
    scp.pp.background(adata, droplets, contamination=0.04)
    subset = adata[:, :5].copy()
    scp.pp.background(subset, droplets, contamination=0.04, key_added="subset")
    assert subset.var["subset_background"].to_numpy() == pytest.approx(subset.var["background"])


def test_the_background_is_per_unit_of_explicit_size_factors(small_sample):
    adata, droplets = small_sample
    scp.pp.background(adata, droplets, contamination=0.04)
    scp.pp.background(adata, droplets, contamination=0.04, size_factors=sum_rows(adata) / 50, key_added="scaled")
    assert adata.var["scaled_background"].to_numpy() == pytest.approx(50 * adata.var["background"])


def test_invalid_droplets_contamination_and_background_raise(small_sample):
    adata, droplets = small_sample
    renamed = droplets.copy()
    renamed.var_names = "x" + renamed.var_names
    max_empty_depth = np.median(sum_rows(adata)) / 4
    assert_input_error(
        adata, scp.pp.background, parameter="contamination", values=[5], droplets=droplets, contamination=5
    )
    for invalid_droplets, expected in (
        (renamed, {"values": ["'0', '1'"]}),
        (adata, {"values": [max_empty_depth]}),
        (-np.ones(N_GENES), {"values": [-1]}),
        (np.zeros(N_GENES), {"values": [N_GENES]}),
        (pd.Series(1, [*adata.var_names, "0"]), {"hint": Hint.MAKE_NAMES_UNIQUE, "values": ["'0'"]}),
    ):
        options = {"droplets": invalid_droplets, "contamination": 0.1}
        assert_input_error(adata, scp.pp.background, parameter="droplets", **expected, **options)
    assert_input_error(adata, scp.tl.fraction_expressing, parameter="background", background=-np.ones(N_GENES))


@compiled
@pytest.mark.parametrize("contamination", [0.02, 0.1])
def test_contamination_is_estimated_from_cells_that_lack_the_markers(contamination):
    adata, droplets, ambient = simulate_contamination(contamination)
    scp.pp.background(adata, droplets)
    assert adata.uns["background"]["contamination"] == pytest.approx(contamination, rel=0.12)
    assert set(adata.uns["background"]["markers"]) <= set(adata.var_names[:30])
    assert adata.var["background"][:30].to_numpy() == pytest.approx(contamination * ambient[:30], rel=0.25)
    assert_input_error(adata[::3].copy(), scp.pp.background, parameter="contamination", droplets=droplets)


@compiled
def test_ambient_counts_do_not_count_as_expression():
    adata, droplets, _ = simulate_contamination(0.15)
    scp.pp.background(adata, droplets, contamination=0.15)
    markers = np.arange(N_GENES) < 10
    scp.tl.fraction_expressing(adata, mask_var=markers)
    assert (scp.get.fraction_expressing(adata)["lower"] > 0.5).all()
    scp.tl.fraction_expressing(adata, mask_var=markers, background="background")
    table = scp.get.fraction_expressing(adata)
    assert table.eval("0.25 < lower < 1 / 3 < upper").all()


@compiled
def test_the_background_is_added_to_the_threshold(simulated_adata):
    size_factors = simulated_adata.obs["s"].to_numpy()
    options = {"size_factors": "s", "mask_var": np.arange(7) == 2, "target_sum": 1000}
    scp.tl.fraction_expressing(simulated_adata, threshold=1, background=np.arange(7) * 4e-4, **options)
    row = scp.get.fraction_expressing(simulated_adata).iloc[0]
    x = oracles.read_counts(simulated_adata, 2)
    assert (row["threshold"], row["detection_rate"]) == pytest.approx((1, (x > 0).mean()))
    assert_profile_falls_at(row, x, size_factors, 1e-3 + 8e-4)


@compiled
def test_the_default_threshold_adapts_to_low_expression():
    """A quarter of the cells have 0.2 molecules of one gene and 20 of another. The other cells have none."""
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(8000, rng)
    is_on = np.arange(8000) % 4 == 0
    counts = rng.poisson(np.outer(is_on * size_factors / np.median(size_factors), [0.2, 20]))
    scp.tl.fraction_expressing(adata := sim.make_adata(counts, size_factors, on=is_on), size_factors="s", groupby="on")
    table = scp.get.fraction_expressing(adata, "on").set_index(["group", "gene"])
    assert table.loc["True", "threshold"].tolist() == pytest.approx([0.1, 1], rel=0.3)
    assert table.loc["False", "threshold"].tolist() == table.loc["True", "threshold"].tolist()
    assert (table.loc["True", "upper"] > 0.95).all()
    assert (table.loc["False", "upper"] < 0.01).all()


@compiled
def test_a_stored_background_follows_the_scale_of_other_size_factors(small_sample):
    adata, droplets = small_sample
    scp.pp.thin(adata, rng=0)
    scp.pp.background(adata, droplets, contamination=0.3)
    scp.pp.background(adata, droplets, contamination=0.3, size_factors=sum_rows(adata) / 500, key_added="scaled")
    unstored_rates = adata.var["background"].to_numpy() * (1 + 1e-12)
    adata = adata[5:].copy()
    for layer in (None, "train"):
        options = {"mask_var": np.arange(N_GENES) < 3, "layer": layer}
        scp.tl.compare_models(adata, models="gamma", **options)
        results = []
        for background in (unstored_rates, "scaled_background", adata.var["scaled_background"]):
            scp.tl.fraction_expressing(adata, background=background, **options)
            posterior = scp.get.posterior(adata, 0, model="gamma", background=background)
            results.append([*scp.get.fraction_expressing(adata)["lower"], *posterior["prob_above"]])
        np.testing.assert_allclose(results[1:], [results[0]] * 2, atol=0.01)
