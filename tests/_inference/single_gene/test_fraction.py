"""Profile likelihood intervals for the fraction of expressing cells."""

import numpy as np
import oracles
import pytest
import simulate as sim
from helpers import assert_input_error, assert_profile_falls_at, compiled, round_trip

import sc_poisson as scp


def compute_intervals(adata, **options):
    scp.tl.fraction_expressing(adata, size_factors="s", **options)
    return scp.get.fraction_expressing(adata, options.get("groupby"))


@pytest.mark.parametrize("gene", [2, 3, 5])
def test_endpoints_match_the_profile_likelihood(simulated_adata, gene):
    x = oracles.read_counts(simulated_adata, gene)
    s = simulated_adata.obs["s"].to_numpy()
    assert_profile_falls_at(
        compute_intervals(simulated_adata[:, [gene]].copy(), threshold=2).iloc[0], x, s, 2 / np.median(s)
    )


@compiled
@pytest.mark.parametrize(
    ("shape", "mean", "threshold"),
    [
        (sim.point_gamma(0.6, 0.1), 4, 1),
        (sim.gamma(1), 0.2, 0.3),
        (sim.gamma(0.5), 20, 20),
        (sim.bimodal(0.02, 100), 1, 5),
        (sim.point_gamma(0.5, 0.5), 0.3, 0),
    ],
)
def test_intervals_cover_the_true_fraction(shape, mean, threshold):
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(1000, rng)
    true_fraction = (shape(rng, 10**6) * mean > threshold).mean()
    table = compute_intervals(
        sim.make_adata(sim.draw_counts(shape, mean, 300, size_factors, rng), size_factors),
        threshold=threshold,
        target_sum=size_factors.mean(),
    )
    assert ((table["lower"] <= true_fraction) & (true_fraction <= table["upper"])).mean() >= 0.9


@compiled
def test_interval_is_narrow_for_high_counts_and_wide_for_low_counts():
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(2000, rng)
    counts = np.hstack([sim.draw_counts(sim.point_gamma(0.5, 0.1), mean, 50, size_factors, rng) for mean in (5, 0.1)])
    adata = sim.make_adata(counts, size_factors)
    assert compute_intervals(adata, threshold=1)[:50].eval("upper - lower").max() < 0.1
    assert compute_intervals(adata, threshold=0.05)[50:].eval("upper - lower").min() > 0.5


def test_groups_storage_and_invalid_arguments(simulated_adata, tmp_path):
    adata = simulated_adata[:, [3, 6]].copy()
    grouped = compute_intervals(adata, threshold=1, groupby="type", target_sum=2000)
    single_group = compute_intervals(adata[adata.obs["type"] == "a"].copy(), threshold=1, target_sum=2000)
    np.testing.assert_allclose(
        grouped.query("group == 'a'")[["lower", "upper"]], single_group[["lower", "upper"]], atol=0.005
    )
    assert single_group["lower"][1] == 0 < single_group["upper"][1] < 0.1
    assert scp.get.fraction_expressing(round_trip(adata, tmp_path, "h5ad"), "type").equals(grouped)
    assert compute_intervals(adata, threshold=1)["upper"].tolist() == adata.var["fraction_expressing_upper"].tolist()
    assert_input_error(adata, scp.tl.fraction_expressing, parameter="threshold", values=[-1], threshold=-1)
    assert_input_error(adata, scp.tl.fraction_expressing, parameter="level", values=[95], threshold=1, level=95)
