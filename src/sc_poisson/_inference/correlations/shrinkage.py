"""Empirical Bayes shrinkage of correlations towards the values that the shared factors predict."""

from collections.abc import Sequence

import numpy as np

from ..._core.arrays import divide_or_zero
from ..._core.types import Floats
from .moments import GeneMoments, PairMoments
from .pairs import Floats32, sum_pair_products

# The standard deviations of the components of the priors, on the scale of a correlation.
LOADING_SCALES = (0.01, 0.03, 0.06, 0.12, 0.25, 0.5, 1.0)
REMAINDER_SCALES = (0.003, 0.03, 0.1, 0.4)
MIN_WIDEST_WEIGHT = 1e-5  # so that an isolated, strong correlation is retained
INITIAL_WIDEST_WEIGHT = 1e-3  # so that uninformative values are shrunk to 0
MAX_PRIOR_SAMPLE_SIZE = 50_000
N_EM_ITERATIONS = 100
CHUNK_SIZE = 2**15  # values, so that temporary arrays stay in the CPU cache
ERROR_RANGE = (1e-4, 1e4)
MAX_EXPONENT = 50  # prevents underflow in float32

DISPERSION_GRID = np.geomspace(0.005, 100, 50)
MIN_RELATIVE_DISPERSION_ERROR = 0.1  # half the spacing of the grid
MIN_UNEXPLAINED_FRACTION = 0.05
N_DISPERSION_ITERATIONS = 20


def shrink_correlations(genes: GeneMoments, pairs: PairMoments, loadings: Floats, loading_errors: Floats) -> Floats32:
    """Return the posterior mean correlations, given the output of `estimate_factors`."""
    initial_dispersions = _shrink_dispersions(genes)
    scales = np.sqrt(
        genes.total_variances / initial_dispersions
    )  # from standardized residuals to standardized expression
    shrunk_loadings = np.zeros(loadings.shape)
    for factor, error in enumerate(loading_errors):
        shrunk_loadings[factor] = _shrink_normal_means(loadings[factor] * scales, error * scales, LOADING_SCALES)
    # A gene's dispersion is the part that the factors explain, plus a positive part of its own.
    shrunk_loadings *= np.sqrt(np.nan_to_num(initial_dispersions, posinf=0))
    dispersions = _shrink_dispersions(genes, np.sum(shrunk_loadings**2, axis=0))
    predicted = sum_pair_products(shrunk_loadings / np.sqrt(dispersions))
    # The cells that inflate a dispersion also inflate the gene's covariances, so remainders do not use a lowered one.
    inverse_deviations = 1 / np.sqrt(np.maximum(dispersions, genes.dispersions))
    normalizers = sum_pair_products(inverse_deviations)
    remainders = pairs.covariances * normalizers - sum_pair_products(shrunk_loadings * inverse_deviations)
    errors = np.clip(pairs.errors * normalizers, *ERROR_RANGE)
    # Under a skewed null, a large positive remainder is more probable than under a normal one.
    errors = np.sqrt(errors * (errors + pairs.skewness * np.maximum(remainders, 0) / 3))
    errors[normalizers == 0] = np.inf
    return np.clip(predicted + _shrink_normal_means(remainders, errors, REMAINDER_SCALES), -1, 1)


def _shrink_dispersions(genes: GeneMoments, explained: Floats | float = 0.0) -> Floats:
    """Return the posterior mean dispersions, under a nonparametric prior on their excess over `explained`."""
    errors = np.hypot(genes.dispersion_errors, MIN_RELATIVE_DISPERSION_ERROR * genes.dispersions)
    # The sampling error of the factors is common to the dispersion and `explained`, and cancels in the excess.
    errors *= np.maximum(1 - divide_or_zero(explained, genes.total_variances), MIN_UNEXPLAINED_FRACTION)
    excess = genes.dispersions - explained
    exponents = ((excess - DISPERSION_GRID[:, None]) / errors) ** 2 / 2
    likelihoods = np.exp(exponents.min(axis=0) - exponents)
    posteriors = likelihoods * _fit_mixture_weights(likelihoods, N_DISPERSION_ITERATIONS)[:, None]
    means = DISPERSION_GRID @ posteriors / posteriors.sum(axis=0)
    # The grid must not truncate the dispersion of a gene that only a few cells express.
    dispersions = explained + np.where(excess > DISPERSION_GRID[-1], excess, means)
    # A dispersion below its standard error would inflate the gene's correlations.
    return np.maximum(dispersions, genes.dispersion_errors)


def _fit_mixture_weights(likelihoods: np.ndarray, n_iterations: int, initial_ratio: float = 1.0) -> np.ndarray:
    """Fit the weights of a mixture by EM, to components x observations of `likelihoods`.

    The initial weights are geometric, and `initial_ratio` is the last over the first.
    """
    n_components, n_observations = likelihoods.shape
    weights = np.geomspace(1, initial_ratio, n_components, dtype=likelihoods.dtype)
    for _ in range(n_iterations):
        weights = np.maximum(weights * (likelihoods @ (1 / (weights @ likelihoods))) / n_observations, 1e-8)
    return weights


def _shrink_normal_means(values: np.ndarray, errors: np.ndarray, scales: Sequence[float]) -> Floats32:
    """Return posterior means under a fitted mixture of centred normals with standard deviations `scales`."""
    values = values.astype(np.float32, copy=False)
    error_variances = np.square(np.clip(errors, *ERROR_RANGE), dtype=np.float32)
    prior_variances = np.square(scales, dtype=np.float32)[:, None]

    def compute_likelihoods(indices: slice) -> tuple[Floats32, Floats32]:
        precisions = 1 / (error_variances[indices] + prior_variances)
        exponents = np.square(values[indices]) / 2 * precisions
        # The widest component has the smallest exponent.
        return np.exp(np.maximum(exponents[-1] - exponents, -MAX_EXPONENT)) * np.sqrt(precisions), precisions

    sample = slice(None, None, len(values) // MAX_PRIOR_SAMPLE_SIZE + 1)
    weights = _fit_mixture_weights(compute_likelihoods(sample)[0], N_EM_ITERATIONS, INITIAL_WIDEST_WEIGHT)
    weights[-1] = max(weights[-1], MIN_WIDEST_WEIGHT)
    means = np.empty_like(values)
    for start in range(0, len(values), CHUNK_SIZE):
        chunk = slice(start, start + CHUNK_SIZE)
        likelihoods, precisions = compute_likelihoods(chunk)
        shrinkage = (weights * prior_variances[:, 0]) @ (likelihoods * precisions) / (weights @ likelihoods)
        means[chunk] = values[chunk] * shrinkage
    return means
