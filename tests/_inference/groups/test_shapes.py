"""`response_shape` and the detection rates, on counts with known true expression."""

import numpy as np
import pytest
import simulate as sim
from helpers import compare_arms, compiled
from scipy import sparse, stats

from sc_poisson._inference.groups import expressing

N_DONORS = 5
N_CELLS_PER_SAMPLE = 120
N_GENES_PER_SCENARIO = 10
# The expected shape, its minimum recall, and each arm's expression from a uniform draw `u` and the donor of each cell.
SCENARIOS = {
    "low_uniform": ("uniform", 0, lambda u, donor: (0.3, 1.5)),
    "high_uniform": ("uniform", 0.8, lambda u, donor: (30, 10)),
    "uniform_in_a_subset": ("uniform", 0, lambda u, donor: (2 * (u < 0.3), 6 * (u < 0.3))),
    "switch_in_one_donor": ("uniform", 0, lambda u, donor: (15, 5 * np.where(donor == 0, u < 0.1, 1))),
    "switch_on": ("more_cells", 0.8, lambda u, donor: (10 * (u < 0.2), 10 * (u < 0.8))),
    "switch_off": ("fewer_cells", 0.8, lambda u, donor: (5 * (u < 0.9), 5 * (u < 0.4))),
    "subset_rises": ("some_cells", 0.8, lambda u, donor: (2, 2 + 30 * (u < 0.3))),
    "subset_falls_and_stays_on": ("some_cells", 0.8, lambda u, donor: (100, 100 - 90 * (u < 0.6))),
}


def simulate_scenarios(depth_ratio):
    """Return the genes of `SCENARIOS`, followed by unchanged genes. Arm "b" has `depth_ratio` times the depth."""
    rng = np.random.default_rng(0)
    sample = np.repeat(np.arange(2 * N_DONORS), N_CELLS_PER_SAMPLE)
    in_b = sample >= N_DONORS
    donor = sample % N_DONORS
    size_factors = rng.lognormal(0, 0.4, len(sample)) * np.where(in_b, depth_ratio, 1)
    gene_levels = []
    for *_, compute_levels in SCENARIOS.values():
        for _ in range(N_GENES_PER_SCENARIO):
            levels_a, levels_b = compute_levels(rng.random(len(sample)), donor)
            gene_levels.append(np.where(in_b, levels_b, levels_a))
    levels = np.column_stack([*gene_levels, np.tile(np.geomspace(0.5, 20, 120), (len(sample), 1))])
    levels *= rng.gamma(4, 0.25, levels.shape) * rng.lognormal(0, 0.1, (2 * N_DONORS, levels.shape[1]))[sample]
    counts = rng.poisson(levels * size_factors[:, None])
    return sim.make_adata(counts, size_factors, arm=np.where(in_b, "b", "a"), donor=donor)


@compiled
@pytest.mark.parametrize("depth_ratio", [1, 0.5])
def test_shapes_match_the_simulated_responses(depth_ratio):
    shapes = compare_arms(simulate_scenarios(depth_ratio), normalize=False)["response_shape"]
    for index, (name, (expected, min_recall, _)) in enumerate(SCENARIOS.items()):
        actual = shapes[index * N_GENES_PER_SCENARIO :][:N_GENES_PER_SCENARIO]
        assert set(actual.dropna()) <= {expected}, name
        assert (actual == expected).mean() >= min_recall, name


def test_detection_rates_ignore_stored_zeros(simulate_experiment):
    adata = simulate_experiment(20, n_cells=(5, 9, 7, 12))
    adata.X = sparse.csr_matrix(adata.X)
    adata.X.data[::3] = 0
    table = compare_arms(adata)
    expected = (adata.to_df() > 0).groupby(adata.obs["arm"]).mean()
    np.testing.assert_allclose(table[["detected_reference", "detected_group"]].T, expected)


@pytest.mark.parametrize("mean_count", [0.5, 2.0, 8.0])
def test_dispersion_is_recovered_from_the_zeros_at_any_depth(mean_count):
    dispersions = np.array([[0.5, 2.0, 20.0]])
    depths = stats.lognorm(0.5, scale=np.exp(-0.125)).ppf((np.arange(1000) + 0.5) / 1000)[:, None]
    zero_fractions = stats.nbinom.pmf(0, 1 / dispersions, 1 / (1 + dispersions * mean_count * depths)).mean(axis=0)
    actual = expressing._fit_dispersions(np.full((1, 3), mean_count), zero_fractions, np.exp([[0.25]]))
    np.testing.assert_allclose(actual, dispersions, rtol=0.02)


def test_one_replicate_cannot_move_both_ends_of_the_range():
    fractions = np.array([[0.9], [0.9], [0.1], [0.1]])
    minimum, maximum = expressing.compute_leave_one_out_range(
        fractions, np.array([50, 50, 25, 25]), np.array([0, 1, 2, 2])
    )
    np.testing.assert_allclose([minimum[0], maximum[0]], [0.5, 0.9])
