"""Reference likelihoods and posteriors, computed with SciPy alone over all cells. The benchmarks use these too.

`g` is an `ExpressionModel`, `x` are counts, `s` are size factors, and `theta` is the measurement dispersion.
"""

from functools import partial

import numpy as np
from scipy import integrate, optimize, special, stats


def read_counts(adata, gene):
    return adata.X[:, [gene]].toarray().ravel().astype(float)


def iter_components(g):
    return zip(g.weights, g.lower, g.upper, g.dispersions, strict=True)


def uniform_pmf(x, s, lower, upper):
    """Return the Poisson pmf averaged over a uniform on [`lower`, `upper`]."""
    x, min_mean, max_mean = np.broadcast_arrays(x, s * lower, s * upper)
    mass = np.empty(x.shape)
    # Each tail uses the incomplete gamma function that is small there, to avoid cancellation.
    above = min_mean > x
    below = ~above
    mass[above] = special.gammaincc(x[above] + 1, min_mean[above]) - special.gammaincc(x[above] + 1, max_mean[above])
    mass[below] = special.gammainc(x[below] + 1, max_mean[below]) - special.gammainc(x[below] + 1, min_mean[below])
    return mass / (max_mean - min_mean)


def component_pmf(x, s, lower, upper, phi):
    if phi > 0:
        return stats.nbinom.pmf(x, 1 / phi, 1 / (1 + s * lower * phi))
    if upper - lower <= 1e-7 * upper:
        return stats.poisson.pmf(x, s * (lower + upper) / 2)
    return uniform_pmf(x, s, lower, upper)


def pmf(g, x, s):
    return sum(weight * component_pmf(x, s, *parameters) for weight, *parameters in iter_components(g))


def loglik(g, x, s):
    if len(g.weights) == 1 and g.lower[0] == g.upper[0]:  # on the log scale, because the pmf can underflow
        mean = s * g.lower[0]
        phi = g.dispersions[0]
        return (stats.nbinom.logpmf(x, 1 / phi, 1 / (1 + mean * phi)) if phi else stats.poisson.logpmf(x, mean)).sum()
    # Each pair (x, s) is encoded as a complex number, so that np.unique can deduplicate it.
    pairs, multiplicities = np.unique(x + 1j * np.asarray(s), return_counts=True)
    return multiplicities @ np.log(pmf(g, pairs.real, pairs.imag))


def expect(g, function, x, s, theta=0.0, upper_limit=np.inf):
    """Integrate function(λ) p(x | sλ) over `g` for λ ≤ `upper_limit`, by adaptive quadrature."""

    # The densities are written out, because a call of scipy.stats is a hundred times slower.
    log_constant = -np.log(x + 1 / theta) - special.betaln(1 / theta, x + 1) if theta else -special.gammaln(x + 1)

    def integrand(lam):
        mean = s * lam
        if theta:
            log_kernel = special.xlogy(x, mean * theta) - (x + 1 / theta) * np.log1p(mean * theta)
        else:
            log_kernel = special.xlogy(x, mean) - mean
        return function(lam) * np.exp(log_constant + log_kernel)

    def evaluate_gamma_integrand(shape, log_scale, log_lam):
        log_density = shape * (log_lam - log_scale) - np.exp(log_lam - log_scale) - special.gammaln(shape)
        return integrand(np.exp(log_lam)) * np.exp(log_density)

    def integrate_interval(f, a, b, breakpoints):
        points = np.clip(breakpoints, a, b)
        return integrate.quad(f, a, b, points=points, epsabs=0, epsrel=1e-8, limit=200)[0] if b > a else 0

    total = 0.0
    for weight, lower, upper, phi in iter_components(g):
        if phi > 0:
            # Integrate over ln λ, where the density has no pole.
            shape = 1 / phi
            log_scale = np.log(lower * phi)
            density = stats.loggamma(shape, loc=log_scale)
            log_lower = density.ppf(1e-14)
            log_upper = min(max(density.isf(1e-14), np.log((9 * x + 50) / s)), np.log(upper_limit))
            breakpoints = np.log([lower, (x + 0.5) / s, (x + 0.5) / s / 1e4])
            gamma_integrand = partial(evaluate_gamma_integrand, shape, log_scale)
            total += weight * integrate_interval(gamma_integrand, log_lower, log_upper, breakpoints)
        elif upper > lower:
            total += weight * integrate_interval(integrand, lower, min(upper, upper_limit), [x / s]) / (upper - lower)
        elif lower <= upper_limit:
            total += weight * integrand(lower)
    return total


def nb_measurement_loglik(g, x, s, theta):
    """Return the log likelihood under negative binomial measurement, by a fine grid over the log Gamma bias."""
    bias = stats.loggamma(1 / theta, loc=np.log(theta))
    limits = bias.ppf(1e-30), bias.isf(1e-30)
    grid = np.linspace(*limits, max(100, int(20 * np.ptp(limits))))
    return np.log(pmf(g, x[:, None], s[:, None] * np.exp(grid)) @ bias.pdf(grid) * (grid[1] - grid[0])).sum()


def maximize_mixture(likelihoods, max_iter=100):
    """Return the maximum log likelihood over mixture weights, by sequential non-negative least squares.

    `likelihoods` is cells x components.
    """
    likelihoods = likelihoods[:, likelihoods.any(axis=0)]
    weights = np.full(likelihoods.shape[1], 1 / likelihoods.shape[1])
    with np.errstate(divide="ignore"):
        objective = np.log(likelihoods @ weights).sum()
        for _ in range(max_iter if np.isfinite(objective) else 0):
            scaled = likelihoods / (likelihoods @ weights)[:, None]
            target = optimize.nnls(
                np.vstack([scaled - 2, np.ones(len(weights))]),
                np.eye(1, len(scaled) + 1, len(scaled))[0],
                maxiter=10**5,
            )[0]
            candidates = [weights + step * (target / target.sum() - weights) for step in (1, 0.9, 0.5, 0.1, 0)]
            objectives = [np.log(likelihoods @ candidate).sum() for candidate in candidates]
            gain = max(objectives) - objective
            objective = max(objectives)
            weights = candidates[np.argmax(objectives)]
            if gain < 1e-6:
                break
    return objective


def make_grid(x, s, grid_size):
    return np.linspace(0, np.sqrt(((x + 3 * np.sqrt(x)) / s).max()), grid_size) ** 2


def maximize_npmle(x, s, grid_size=600):
    return maximize_mixture(stats.poisson.pmf(x[:, None], s[:, None] * make_grid(x, s, grid_size)))


def maximize_unimodal(x, s, modes, grid_size=200):
    def maximize_at_mode(mode):
        endpoints = np.setdiff1d(make_grid(x, s, grid_size), [mode])
        likelihoods = uniform_pmf(x[:, None], s[:, None], np.minimum(endpoints, mode), np.maximum(endpoints, mode))
        return maximize_mixture(np.column_stack([likelihoods, stats.poisson.pmf(x, s * mode)]))

    return max(map(maximize_at_mode, modes))


def is_unimodal(g):
    """Return whether all components have a common endpoint, from which the density then decreases on both sides."""
    return any(((g.lower == mode) | (g.upper == mode)).all() for mode in (g.lower[0], g.upper[0]))


def zinb_logpmf(x, mean, phi=0.0, pi=0.0):
    """Return the log pmf of counts with overall `mean`, from a Gamma of dispersion `phi` and a mass `pi` at 0."""
    if not np.any(phi):
        return stats.poisson.logpmf(x, mean)
    gamma_logpmf = np.log1p(-pi) + stats.nbinom.logpmf(x, 1 / phi, 1 / (1 + phi * mean / (1 - pi)))
    with np.errstate(divide="ignore"):
        return np.where(x == 0, np.logaddexp(np.log(pi), gamma_logpmf), gamma_logpmf)


def maximize_gamma(x, s, *, inflated):
    """Maximise the likelihood of a Gamma, or of a point-Gamma if `inflated`, with a generic optimiser."""

    def compute_loss(parameters):
        mean, phi = np.exp(parameters[:2])
        return -zinb_logpmf(x, s * mean, phi, parameters[2] * inflated).sum()

    starts = [(np.log(x.sum() / s.sum()), log_phi, pi) for log_phi, pi in ((0, 0.01), (-3, 0.5))]
    bounds = [(-20, 0), (-12, 6), (0, 0.99)]
    return -min(optimize.minimize(compute_loss, start, bounds=bounds).fun for start in starts)
