"""The steps of the responder model against independent oracles."""

import numpy as np
import pytest
from scipy import optimize, stats

from sc_poisson._inference.responders.folds import FoldDesign
from sc_poisson._inference.responders.likelihood import StrengthLikelihood
from sc_poisson._inference.responders.mixture import fit_mixture
from sc_poisson._inference.responders.signature import Signature, compute_score_pvalue


def make_design(arm_codes, replicate_codes, size_factors=1.0):
    n_cells = len(arm_codes)
    return FoldDesign(np.arange(n_cells), arm_codes, replicate_codes, np.ones(n_cells) * size_factors, True)


def test_likelihood_of_one_gene_is_poisson():
    x = np.array([1.0, 4, 9, 30])
    size_factors = np.array([0.5, 1, 2, 1.5])
    design = make_design(np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]), size_factors)
    signature = Signature(np.array([0]), np.array([3.0]), np.array([1.5]), np.array([0.7]))
    likelihood = StrengthLikelihood.from_scores(design, 0.7 * x, [signature] * 2)
    expected = stats.poisson.pmf(x[:, None], 3 * np.outer(size_factors, np.exp(likelihood.grid)))
    actual = likelihood.evaluate_cells(np.arange(4))
    np.testing.assert_allclose(actual, expected / expected.max(axis=1, keepdims=True), atol=0.01)


def test_score_test_is_a_paired_t_test_with_twice_the_variance():
    scores = np.random.default_rng(0).normal([[0], [1]], 1, (2, 6))
    design = make_design(np.repeat([0, 1], 6), np.tile(np.arange(6), 2))
    expected = stats.t.sf(stats.ttest_rel(scores[1], scores[0]).statistic / np.sqrt(2), 5)
    assert compute_score_pvalue(design, scores.ravel()) == pytest.approx(expected)


def test_weights_match_the_reference_to_the_replicates_of_the_group():
    n_cells = np.array([[4, 30, 10], [0, 5, 15]])
    design = make_design(np.repeat([0, 0, 0, 1, 1, 1], n_cells.ravel()), np.repeat([0, 1, 2] * 2, n_cells.ravel()))
    np.testing.assert_allclose(design.sum_by_sample(design.cell_weights), [[0, 11, 33], [0, 5, 15]])


def test_fraction_and_interval_match_those_of_a_known_normal_mixture():
    rng = np.random.default_rng(0)
    reference = rng.normal(0, 0.2, 2000)
    group = rng.normal(np.arange(400) < 120, 0.2)
    grid = np.linspace(-0.8, 1.8, 128)
    reference_likelihoods, group_likelihoods = (
        np.maximum(stats.norm.pdf(values[:, None], grid, 0.2), 1e-11).astype(np.float32)
        for values in (reference, group)
    )
    fit = fit_mixture(reference_likelihoods, np.ones(2000), group_likelihoods, grid)
    null, response = (stats.norm.pdf(group, mean, 0.2) for mean in (0, 1))
    expected = optimize.minimize_scalar(lambda p: -np.log((1 - p) * null + p * response).sum(), bounds=(0, 1)).x
    assert fit.fraction == pytest.approx(expected, abs=0.01)
    expected_interval = stats.binomtest(120, 400).proportion_ci()
    np.testing.assert_allclose(fit.compute_profile_interval(), expected_interval, atol=0.02)
    posteriors = expected * response / ((1 - expected) * null + expected * response)
    assert np.abs(fit.compute_probabilities(group_likelihoods) - posteriors).mean() < 0.01
