import numpy as np
import pytest
from scipy import linalg, optimize, sparse, stats

from sc_poisson._core.threads import Pool
from sc_poisson._expression.multi_gene.low_rank import hierarchical
from sc_poisson._expression.multi_gene.low_rank.ascent import FactorState, StoppingRule, SweepResult, maximize_objective
from sc_poisson._expression.multi_gene.low_rank.newton import JITTER, compute_newton_steps, pack_outer_products
from sc_poisson._expression.multi_gene.noise import Noise
from sc_poisson._expression.multi_gene.regression import GeneRegression


@pytest.mark.parametrize("bound", [-np.inf, -0.05])
def test_newton_steps_match_bounded_least_squares(bound):
    rng = np.random.default_rng(0)
    predictors = rng.normal(size=(12, 4))
    weights = rng.gamma(1.0, size=(70, 12))
    gradients = rng.normal(size=(70, 4))
    ridge = rng.uniform(size=4)
    curvatures = weights.astype(np.float32) @ pack_outer_products(predictors)
    steps = compute_newton_steps(gradients, curvatures, ridge, np.full((70, 4), bound))
    for step, gradient, weight in zip(steps, gradients, weights, strict=True):
        hessian = predictors.T * weight @ predictors
        root = linalg.cholesky(hessian + np.diag(JITTER * np.diag(hessian) + ridge))
        expected = optimize.lsq_linear(root, linalg.solve(root.T, gradient), (bound, np.inf), method="bvls")
        np.testing.assert_allclose(step, expected.x, atol=1e-5)


def test_regression_with_subsampled_curvature_fits_a_cell_type_of_five_cells():
    rng = np.random.default_rng(0)
    n_cells = 2000
    is_rare = np.isin(np.arange(n_cells), [3, 500, 900, 1400, 1800])
    predictors = np.column_stack([rng.normal(size=n_cells), is_rare, np.ones(n_cells)])
    x = rng.poisson(np.exp(predictors @ [0.5, 3, 0]) * rng.gamma(4, 0.25, n_cells))
    regression = GeneRegression(predictors, np.zeros(n_cells), np.zeros(3))
    assert np.count_nonzero(regression._sampling_weights) < n_cells / 4
    (estimate,), (phi,) = regression.fit(sparse.csc_array(x[:, None]), np.zeros((1, 3)), Pool())

    def compute_loss(coefficients):
        return -stats.nbinom.logpmf(x, 1 / phi, 1 / (1 + phi * np.exp(predictors @ coefficients))).sum()

    assert compute_loss(estimate) < optimize.minimize(compute_loss, [0.5, 3, 0]).fun + 0.05


def test_hierarchical_kl_divergence_matches_monte_carlo():
    rng = np.random.default_rng(0)
    hyper_rate = 0.7
    n_draws = 100_000
    shapes = np.array([0.8, 4.0, 2.0])
    rates = np.array([2.0, 0.5, 3.0])
    theta_posterior = stats.gamma(shapes, scale=1 / rates)
    xi_posterior = stats.gamma(1 + 3 * hierarchical.PRIOR_SHAPE, scale=1 / (hyper_rate + theta_posterior.mean().sum()))
    theta = theta_posterior.rvs((n_draws, 3), rng)
    xi = xi_posterior.rvs(n_draws, rng)
    log_prior = stats.gamma.logpdf(theta, hierarchical.PRIOR_SHAPE, scale=1 / xi[:, None]).sum(axis=1)
    draws = (
        log_prior
        + stats.expon.logpdf(xi, scale=1 / hyper_rate)
        - theta_posterior.logpdf(theta).sum(axis=1)
        - xi_posterior.logpdf(xi)
    )
    negative_kl = hierarchical._compute_negative_kl(hierarchical.pack_posteriors(shapes[None], rates[None]), hyper_rate)
    assert negative_kl == pytest.approx(draws.mean(), abs=4 * stats.sem(draws))


class OvershootingSolver:
    """Maximizes −(g − 1)² by steps that are five times too long."""

    def run_sweep(self, state, *, monotone):
        proposal = FactorState(state.cells, state.genes + 5 * (1 - state.genes), state.noise)
        return SweepResult(-1 - float(((state.genes - 1) ** 2).sum()), state, proposal)

    def extrapolate(self, previous, state, momentum):
        return state.interpolate(previous, -momentum)


def test_ascent_backtracks_from_steps_that_lower_the_objective():
    solver = OvershootingSolver()
    start = FactorState(np.zeros((1, 1)), np.zeros((1, 1)), Noise.initialize(None, 1))
    truncated = [maximize_objective(solver, start, StoppingRule(max_iter, tol=1e-9)) for max_iter in range(1, 16)]
    complete = maximize_objective(solver, start, StoppingRule(200, tol=1e-9))
    objectives = [solver.run_sweep(ascent.state, monotone=True).objective for ascent in truncated]
    assert (np.diff(objectives) >= 0).all()
    np.testing.assert_array_equal(complete.trace[:15], objectives)
    assert complete.converged
    assert complete.state.genes.item() == pytest.approx(1, abs=1e-3)
