"""The regressions and both tests on general sample designs, compared with statsmodels and with simulated effects."""

from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import linalg, optimize, stats

from sc_poisson._inference.groups.design import SampleDesign
from sc_poisson._inference.groups.mean import CountModel, compute_shape_loglik, fit_negative_binomial, run_mean_test
from sc_poisson._inference.groups.regression import SampleRegression, compute_reml_terms
from sc_poisson._inference.groups.spread import SampleSpreads, run_variability_test

N_SAMPLES = 24
SAMPLES = np.arange(N_SAMPLES)


def make_designs():
    rng = np.random.default_rng(0)
    intercept = np.ones(N_SAMPLES)
    arm = SAMPLES // 12
    covariates = rng.normal(size=(N_SAMPLES, 10))
    trend = np.column_stack([intercept, rng.uniform(0, 4, N_SAMPLES), covariates[:, 0]])
    cell_means = np.eye(4)[2 * arm + SAMPLES % 2]  # arm x sex
    interaction = np.array([1.0, -1.0, -1.0, 1.0])
    # The donor-level covariate is collinear with the replicate effects, and the time points with the intercept.
    time_points = np.column_stack([intercept, np.eye(3)[SAMPLES // 8], covariates[SAMPLES % 8, 0]])
    unequal_codes = rng.permutation(np.repeat([3, 10, 11, 20, 21, 40], [2, 2, 3, 4, 6, 7]))
    return {
        "unpaired": SampleDesign.from_two_groups(arm, covariates[:, :2], SAMPLES),
        "paired": SampleDesign.from_two_groups(arm, covariates[:, :2], SAMPLES % 12),
        "many_terms": SampleDesign.from_two_groups(arm, covariates, SAMPLES),
        "trend": SampleDesign(trend, np.array([0, 2.0, 0]), SAMPLES),
        "intercept_only": SampleDesign(intercept[:, None], np.ones(1), SAMPLES),
        "proportional_terms": SampleDesign(trend[:, [0, 1, 1]] * [1, 1, 3], np.array([0, 1.0, 3.0]), SAMPLES),
        "interaction": SampleDesign(cell_means, interaction, SAMPLES),
        "paired_interaction": SampleDesign(cell_means, interaction, SAMPLES % 12),
        "trend_in_triples": SampleDesign(trend, np.array([0, 1.0, 0]), SAMPLES % 8),
        "time_points_in_triples": SampleDesign(time_points, np.array([0, -1.0, 0, 1.0, 0]), SAMPLES % 8),
        "unequal_replicates": SampleDesign(trend, np.array([0, 1.0, -0.5]), unequal_codes),
        "paired_many_terms": SampleDesign.from_two_groups(arm, covariates, SAMPLES % 12),
        "single_pair": SampleDesign.from_two_groups(arm, covariates[:, :0], SAMPLES % 23),
        "unpaired_in_one_arm": SampleDesign.from_two_groups(SAMPLES >= 4, covariates[:, :0], SAMPLES % 20),
        "repeated_visits": SampleDesign.from_two_groups(arm, np.eye(3)[SAMPLES % 3], SAMPLES // 3),
    }


DESIGNS = make_designs()
every_design = pytest.mark.parametrize("design", DESIGNS.values(), ids=DESIGNS)
N_CELLS = np.full(N_SAMPLES, 50)
# The oracles use the pseudo-inverse for collinear terms.
pytestmark = pytest.mark.filterwarnings("ignore:.*rank.deficient")


def build_indicators(design):
    """Return samples x replicates of indicators, with no columns unless a replicate has several samples."""
    indicators = (design.replicate_codes[:, None] == np.unique(design.replicate_codes)).astype(float)
    return indicators if indicators.shape[1] < len(indicators) else indicators[:, :0]


@every_design
def test_generalized_least_squares_matches_statsmodels(design):
    y, weights = np.random.default_rng(1).gamma(3, size=(2, N_SAMPLES, 3))
    replicate_variances = np.array([0.01, 0.5, 7])
    indicators = build_indicators(design)
    regression = SampleRegression(design, weights, replicate_variances)
    fit = regression.fit(y)
    null_fit = SampleRegression(design, weights, replicate_variances, is_null=True).fit(y)
    sum_of_squares, log_determinant = compute_reml_terms(design, weights, y, replicate_variances)
    residual_basis = linalg.null_space(design.matrix.T)
    loglik_errors = []
    for gene, variance in enumerate(replicate_variances):
        shared = variance * indicators @ indicators.T
        covariance = np.diag(1 / weights[:, gene]) + shared
        expected = sm.GLS(y[:, gene], design.matrix, covariance).fit()
        gain = expected.normalized_cov_params @ design.contrast_vector
        expected_effect = design.contrast_vector @ expected.params
        expected_variance = design.contrast_vector @ gain
        null_params = expected.params - gain * expected_effect / expected_variance
        for result, params in ((fit, expected.params), (null_fit, null_params)):
            fixed = design.matrix @ params
            predicted = fixed + shared @ np.linalg.solve(covariance, y[:, gene] - fixed)
            np.testing.assert_allclose(result.fitted[:, gene], predicted, atol=1e-9)
        np.testing.assert_allclose(fit.effect[gene], expected_effect)
        np.testing.assert_allclose(regression.effect_variance[gene], expected_variance)
        influence = np.linalg.solve(covariance, design.matrix @ gain)
        slopes = regression.compute_variance_slopes()[:, gene]
        np.testing.assert_allclose(
            slopes @ [1, variance * indicators.any()], influence @ (influence + shared @ influence)
        )
        # The restricted likelihood is the density of the residual contrasts.
        row = min(gene, len(sum_of_squares) - 1)
        loglik = (np.log(weights[:, gene]).sum() - sum_of_squares[row, gene] - log_determinant[row, gene]) / 2
        density = stats.multivariate_normal(cov=residual_basis.T @ covariance @ residual_basis)
        loglik_errors.append(loglik - density.logpdf(y[:, gene] @ residual_basis))
        assert design.residual_df == expected.df_resid
    assert np.ptp(loglik_errors) < 1e-8


@every_design
def test_negative_binomial_regression_maximizes_the_penalized_likelihood(design):
    rng = np.random.default_rng(1)
    matrix = np.hstack([design.matrix, build_indicators(design)])
    penalty = (np.arange(matrix.shape[1]) >= design.matrix.shape[1]) / 0.2
    size_factors = rng.lognormal(0, 0.3, N_SAMPLES)
    means = 200 * size_factors * np.exp(matrix @ rng.normal(0, 0.3, matrix.shape[1]))
    y = rng.poisson(means * rng.gamma(10, 0.1, means.shape)).astype(float)
    family = sm.families.NegativeBinomial(alpha=0.1)

    def compute_deviance(params):
        return family.deviance(y, size_factors * np.exp(matrix @ params)) + penalty @ params**2

    initial = np.linalg.solve(matrix.T @ matrix + np.diag(penalty + 1e-6), matrix.T @ np.log(y / size_factors))
    expected = optimize.minimize(compute_deviance, initial, tol=1e-3)
    fit = fit_negative_binomial(
        design, y[:, None], size_factors[:, None], np.full((N_SAMPLES, 1), 0.1), np.array([0.2])
    )
    assert fit.effect[0] == pytest.approx(design.contrast_vector @ expected.x[: design.matrix.shape[1]], abs=1e-3)
    assert fit.deviance[0] == pytest.approx(expected.fun, abs=1e-3)


def test_shape_loglik_matches_scipy():
    y = np.array([[0], [1], [2], [40], [3000]])
    means = np.array([[0.2], [3], [1], [55], [2500]])
    shape = np.geomspace(0.1, 2000, 12)
    errors = compute_shape_loglik(y, means, shape) - stats.nbinom.logpmf(y, shape, shape / (shape + means)).sum(axis=0)
    assert np.ptp(errors) < 0.025 * len(y)


def simulate_predictor(design, true_effect, rng, replicate_sd=0.25):
    """Return samples x genes of the linear predictor. Both variances differ between genes."""
    vector = design.contrast_vector
    coefficients = rng.normal(0, 0.3, (len(vector), len(true_effect)))
    coefficients += np.outer(vector, (true_effect - vector @ coefficients) / (vector @ vector))
    noise, replicate_effects = rng.normal(size=(2, design.n_samples, len(true_effect)))
    scales = rng.lognormal(0, 0.3, (2, len(true_effect)))
    shared = replicate_sd * scales[1] * replicate_effects[design.replicate_indices]
    return design.matrix @ coefficients + 0.15 * scales[0] * noise + shared


def simulate_model(design, true_effect, rng, **options):
    size_factors = rng.lognormal(0, 0.3, design.n_samples)
    rates = np.geomspace(50, 2000, len(true_effect)) * np.exp(simulate_predictor(design, true_effect, rng, **options))
    totals = rng.poisson(size_factors[:, None] * rates).astype(float)
    return CountModel(design, totals, size_factors, np.zeros(totals.shape))


def assert_calibrated_and_powerful(result, true_effect):
    is_null = true_effect == 0
    assert 0.03 < (result.pvalue[is_null] < 0.05).mean() < 0.07
    assert (result.pvalue[~is_null] < 0.05).mean() > 0.9
    assert 0.93 < (np.abs(result.effect - true_effect) < 1.96 * result.standard_error).mean() < 0.97
    assert 0.93 < ((result.lower < true_effect) & (true_effect < result.upper)).mean() < 0.97
    np.testing.assert_array_equal(result.lower * result.upper > 0, result.pvalue < 0.05)


@pytest.mark.parametrize(
    "name", ["trend", "paired_interaction", "trend_in_triples", "single_pair", "unpaired_in_one_arm", "repeated_visits"]
)
def test_mean_test_recovers_simulated_effects(name):
    true_effect = np.resize([0, 0, 0, 1.0], 2000)
    model = simulate_model(DESIGNS[name], true_effect, np.random.default_rng(0))
    assert_calibrated_and_powerful(run_mean_test(model, N_CELLS).test, true_effect)


@pytest.mark.parametrize("name", ["trend", "paired_interaction", "trend_in_triples", "repeated_visits"])
def test_variability_test_recovers_simulated_effects(name):
    rng = np.random.default_rng(0)
    true_effect = np.resize([0, 0, 0, 1.0], 2000)
    variances = rng.uniform(0.002, 0.02, (N_SAMPLES, 2000))
    log_spreads = rng.normal(simulate_predictor(DESIGNS[name], true_effect, rng), np.sqrt(variances))
    totals = rng.poisson(np.geomspace(50, 2000, 2000), variances.shape).astype(float)
    spreads = SampleSpreads(log_spreads, log_spreads, variances)
    assert_calibrated_and_powerful(run_variability_test(DESIGNS[name], N_CELLS, totals, spreads), true_effect)


def make_two_groups(arm_codes, replicate_codes):
    return SampleDesign.from_two_groups(np.array(arm_codes), np.empty((len(arm_codes), 0)), np.array(replicate_codes))


def test_reused_replicate_codes_cost_no_power():
    true_effect = np.resize([0, 0, 0, 0.5], 2000)
    arm_codes = [0, 0, 0, 1, 1, 1]
    model = simulate_model(make_two_groups(arm_codes, range(6)), true_effect, np.random.default_rng(0))
    unique, reused = (
        run_mean_test(replace(model, design=design), N_CELLS[:6]).test.pvalue < 0.05
        for design in (model.design, make_two_groups(arm_codes, [0, 1, 2, 0, 1, 2]))
    )
    assert reused[true_effect != 0].sum() > 0.95 * unique[true_effect != 0].sum()
    assert reused[true_effect == 0].mean() < 0.07


@pytest.mark.parametrize("n_per_arm", [3, 10, 50])
def test_one_outlying_replicate_is_identified_and_not_significant(n_per_arm):
    design = make_two_groups(np.repeat([0, 1], n_per_arm), range(2 * n_per_arm))
    true_effect = np.resize([0, np.log(300)], 300) * (np.arange(300) >= 280)
    model = simulate_model(design, true_effect, np.random.default_rng(0))
    model.totals[-2, :20] *= 300
    test, outlier_samples, _ = run_mean_test(model, np.full(2 * n_per_arm, 50))
    np.testing.assert_array_equal(outlier_samples, np.where(np.arange(300) < 20, 2 * n_per_arm - 2, np.nan))
    assert test.pvalue[:20].min() > 0.01
    assert test.pvalue[true_effect > 0].max() < 0.001


def test_null_residuals_reproduce_small_effects():
    design = DESIGNS["paired"]
    model = simulate_model(design, np.zeros(200), np.random.default_rng(0))
    test, _, variances = run_mean_test(model, N_CELLS)
    residuals, weights = model.compute_null_residuals(np.arange(200), variances)
    effect = SampleRegression(design, weights, variances[1]).fit(residuals).effect
    assert np.median(np.abs(effect - test.effect) / test.standard_error) < 0.1


def test_variability_test_is_invariant_to_the_order_of_covariates_without_information():
    rng = np.random.default_rng(0)
    covariates = np.eye(8)[SAMPLES % 8]
    log_spreads = rng.normal(size=(N_SAMPLES, 200))
    spreads = SampleSpreads(log_spreads, log_spreads, np.where(rng.random(log_spreads.shape) < 0.4, 1e9, 0.01))
    first, second = (
        run_variability_test(
            SampleDesign.from_two_groups(SAMPLES // 12, terms, SAMPLES), N_CELLS, log_spreads**2, spreads
        )
        for terms in (covariates, covariates[:, ::-1])
    )
    np.testing.assert_allclose(first.effect, second.effect, atol=1e-6)


@pytest.mark.parametrize(
    ("arm_codes", "replicate_codes", "is_testable", "n_pairs"),
    [
        ([0, 0, 1, 1], [0, 1, 2, 3], True, 0),
        ([0, 0, 1, 1], [0, 1, 0, 1], True, 2),
        ([0, 0, 1, 1], [0, 1, 1, 2], True, 1),
        ([0, 0, 0, 1, 1, 1], [0, 0, 1, 2, 3, 3], True, 0),
        ([0, 1, 1, 1], [0, 1, 2, 3], False, 0),
        ([0, 0, 1, 1, 1], [0, 0, 1, 2, 3], False, 0),
        ([0, 0, 1, 1], [0, 0, 0, 0], False, 0),
        ([], [], False, 0),
    ],
)
def test_each_arm_needs_two_replicates(arm_codes, replicate_codes, is_testable, n_pairs):
    design = make_two_groups(arm_codes, replicate_codes)
    assert (design.is_testable, design.n_pairs) == (is_testable, n_pairs)


def test_repeated_samples_do_not_replace_degrees_of_freedom_between_replicates():
    replicate_codes = SAMPLES // 6
    covariates = np.random.default_rng(0).normal(size=(4, 2))[replicate_codes]
    assert SampleDesign.from_two_groups(SAMPLES // 12, covariates[:, :1], replicate_codes).is_testable
    design = SampleDesign.from_two_groups(SAMPLES // 12, covariates, replicate_codes)
    assert not design.is_confounded
    assert not design.is_testable


def test_a_contrast_that_is_not_estimable_is_confounded():
    design = SampleDesign(DESIGNS["time_points_in_triples"].matrix, np.array([0, 1.0, 0, 0, 0]), SAMPLES)
    assert design.is_confounded
    assert not design.is_testable
