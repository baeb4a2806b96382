"""The factors of the standardized residuals that exceed noise, debiased under the spiked covariance model."""

import numpy as np

from ..._core.types import Floats
from .moments import CrossProducts
from .outliers import MAX_OUTLIER_CELLS
from .pairs import Floats32

MAX_RANK = 50
N_SUBSPACE_ITERATIONS = 6
SPECTRAL_SHIFT = 0.5  # moves the eigenvalues of noise towards 0, which speeds up convergence
EDGE_MARGIN = 1.02
N_COMMUNALITY_ITERATIONS = 3


def estimate_factors(products: CrossProducts) -> tuple[Floats, Floats]:
    """Return factors x genes of unbiased loadings of the standardized residuals, and each factor's standard error."""
    n_genes = max(int(products.genes.has_counts.sum()), 1)
    eigenvalues, eigenvectors = _compute_leading_eigenpairs(products.products)
    # The ratio of genes to cells for which the Marchenko-Pastur law of equally variable cells has the same edge.
    aspect_ratio = (np.sqrt(_compute_noise_edge(products.cell_squared_norms, n_genes)) - 1) ** 2
    model = products.model
    aspect_ratio *= len(model.strata) / np.sum(model.stratum_sizes * (1 - 1 / model.stratum_batch_sizes))
    contributions = np.sort((products.extreme_residuals @ eigenvectors) ** 2, axis=0)
    trimmed_eigenvalues = eigenvalues - contributions[-MAX_OUTLIER_CELLS:].sum(axis=0)
    is_signal = trimmed_eigenvalues > EDGE_MARGIN * (1 + np.sqrt(aspect_ratio)) ** 2

    observed = eigenvalues[is_signal].astype(np.float64)
    shifted = observed + 1 - aspect_ratio
    spikes = (shifted + np.sqrt(shifted**2 - 4 * observed)) / 2 - 1
    squared_cosines = (1 - aspect_ratio / spikes**2) / (1 + aspect_ratio / spikes)
    directions = eigenvectors[:, is_signal].T
    # As in principal axis factoring, a gene's noise variance is not 1, but 1 minus its communality.
    squared_directions = directions**2 * squared_cosines[:, None]
    variances = spikes
    for _ in range(N_COMMUNALITY_ITERATIONS):
        variances = spikes + squared_directions @ np.minimum(variances @ squared_directions, 1)
    norms = np.sqrt(variances / squared_cosines)
    return directions * norms[:, None], norms * np.sqrt((1 - squared_cosines) / n_genes)


def _compute_leading_eigenpairs(matrix: Floats32) -> tuple[Floats32, Floats32]:
    """Approximate the `MAX_RANK` leading eigenpairs by subspace iteration."""
    basis = np.random.default_rng(0).standard_normal((len(matrix), min(MAX_RANK, len(matrix))), np.float32)
    for _ in range(N_SUBSPACE_ITERATIONS):
        basis = np.linalg.qr(matrix @ basis - SPECTRAL_SHIFT * basis).Q
    eigenvalues, rotation = np.linalg.eigh(basis.T @ matrix @ basis)
    return eigenvalues, basis @ rotation


def _compute_noise_edge(cell_squared_norms: Floats, n_genes: int) -> float:
    """Return the largest eigenvalue that independent genes reach, in cells of unequal variance."""
    from scipy.optimize import minimize_scalar

    if not cell_squared_norms.any():
        return np.inf
    fractions = cell_squared_norms / cell_squared_norms.sum()
    pole = 1 / (n_genes * fractions.max())

    def evaluate_bound(relative_argument: float) -> float:
        argument = relative_argument * pole
        return 1 / argument + np.sum(fractions / (1 - n_genes * fractions * argument))

    return float(minimize_scalar(evaluate_bound, bounds=(0, 1)).fun)
