"""Groups share a prior unless their counts differ."""

import numpy as np
import pytest
import simulate as sim
from helpers import compiled, fit_models

import sc_poisson as scp
from sc_poisson._expression.single_gene.priors import Priors
from sc_poisson._inference.single_gene.shared_priors import find_group_clusters, merge_cluster_priors


def test_clusters_recover_the_true_levels_even_of_a_small_group():
    rng = np.random.default_rng(0)
    group_sizes = np.array([300, 300, 200, 200, 15])
    counts = [rng.poisson(mean, (500, size)) for mean, size in zip([0.2, 1, 0.2, 1, 6], group_sizes, strict=True)]
    means = np.column_stack([x.mean(axis=1) for x in counts])
    errors = np.column_stack([x.std(axis=1) for x in counts]) / np.sqrt(group_sizes)
    clusters = find_group_clusters([(means, errors)], group_sizes.astype(float)).reshape(means.shape)
    assert np.mean((clusters - clusters[:, :1] == [0, 1, 0, 1, 2]).all(axis=1)) > 0.98


def test_a_pooled_prior_has_the_moments_of_its_mixture():
    components = np.array([[1, 2, 2, 0.5], [1, 0, 0, 0], [0.5, 0, 0, 0], [0.5, 1, 3, 0], [1, 7, 7, 1]])
    pooled = merge_cluster_priors(
        Priors.from_sizes([1, 1, 2, 1], components), np.array([0, 0, 0, 1]), np.array([2, 1, 1, 5])
    )
    mean = 0.5 * 2 + 0.125 * 2
    second_moment = 0.5 * 6 + 0.125 * 13 / 3
    np.testing.assert_allclose(pooled.compute_moments(), [[mean] * 3 + [7], [second_moment - mean**2] * 3 + [49]])


@compiled
def test_groups_with_equal_means_and_different_shapes_keep_their_priors():
    rng = np.random.default_rng(0)
    is_switch = np.arange(1000) % 2 == 0
    counts = rng.poisson(np.where(is_switch, 10 * (np.arange(1000) % 10 == 0), 2))
    adata = sim.make_adata(counts[:, None], np.ones(1000), group=is_switch)
    fit_models(adata, groupby="group")
    means = scp.get.posterior(adata, 0, model="verdict", groupby="group")["mean"]
    assert means[(counts == 0) & is_switch].mean() < 0.05
    assert means[(counts == 0) & ~is_switch].mean() == pytest.approx(2, abs=0.3)
