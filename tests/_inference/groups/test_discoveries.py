"""Weighted q-values and shrunken effects, on normal statistics with known effects."""

import numpy as np
import pytest
from scipy import stats

from sc_poisson._inference.groups.discoveries import compute_weighted_qvalues, shrink_effects


def simulate_estimates(n_genes):
    """Return true effects, their estimates and standard errors. Most genes have almost no power."""
    rng = np.random.default_rng(0)
    errors = np.geomspace(0.1, 20, n_genes)
    effects = rng.normal(0, 0.6, n_genes) * (rng.random(n_genes) < 0.1)
    return effects, rng.normal(effects, errors), errors


def compute_unweighted_qvalues(z):
    return stats.false_discovery_control(2 * stats.norm.sf(np.abs(z)))


def test_equal_errors_give_benjamini_hochberg_qvalues():
    z = np.linspace(-7, 7, 200) ** 3 / 49
    expected = compute_unweighted_qvalues(z)
    is_small = expected < 0.2
    np.testing.assert_allclose(compute_weighted_qvalues(z, np.full(200, 0.3))[is_small], expected[is_small], rtol=0.02)


def test_weighting_gains_discoveries_at_the_nominal_false_discovery_rate():
    effects, estimates, errors = simulate_estimates(200_000)
    z = estimates / errors
    qvalues = compute_weighted_qvalues(z, errors)
    assert 0.035 < (effects[qvalues < 0.05] == 0).mean() < 0.055
    assert (qvalues < 0.05).sum() > 1.1 * (compute_unweighted_qvalues(z) < 0.05).sum()
    assert (qvalues >= 2 * stats.norm.sf(np.abs(z)) - 1e-12).all()


def test_strong_evidence_is_significant_despite_a_large_expected_error():
    z = np.append(np.zeros(5000), 9)
    assert compute_weighted_qvalues(z, np.append(np.full(5000, 0.2), 4))[-1] < 0.01


def test_shrunken_effects_approach_the_posterior_mean_under_the_true_prior():
    effects, estimates, errors = simulate_estimates(20_000)
    odds = stats.norm.pdf(estimates, 0, np.hypot(errors, 0.6)) / stats.norm.pdf(estimates, 0, errors) / 9
    expected = estimates * odds / (1 + odds) * 0.36 / (0.36 + errors**2)
    assert np.std(shrink_effects(estimates, errors) - effects) == pytest.approx(np.std(expected - effects), rel=0.02)
