"""Simulated counts with known ground truth. The benchmarks use these too.

`gamma` to `bimodal` return a sampler, `(rng, size) -> array`, of an expression distribution with mean 1.
"""

import anndata as ad
import numpy as np
from scipy import sparse


def draw_size_factors(n_cells, rng):
    """Draw size factors with the log-normal variation typical of droplet data."""
    return np.rint(rng.lognormal(np.log(2000), 0.45, n_cells))


def gamma(phi):
    return lambda rng, size: rng.gamma(1 / phi, phi, size) if phi else np.ones(size)


def point_gamma(pi, phi):
    return lambda rng, size: (rng.random(size) >= pi) * gamma(phi)(rng, size) / (1 - pi)


def log_normal(sigma):
    return lambda rng, size: rng.lognormal(-(sigma**2) / 2, sigma, size)


def uniform(half_width):
    return lambda rng, size: rng.uniform(1 - half_width, 1 + half_width, size)


def bimodal(high_fraction, fold_change, phi=0.02):
    low_mode = 1 / (1 + high_fraction * (fold_change - 1))
    high_mode = fold_change * low_mode
    return lambda rng, size: np.where(rng.random(size) < high_fraction, high_mode, low_mode) * gamma(phi)(rng, size)


def draw_counts(sampler, mean_count, n_genes, size_factors, rng, *, bias=1.0, theta=0.0):
    """Draw cells x genes of counts. `bias` multiplies the rates, and `theta` is the measurement dispersion."""
    shape = (len(size_factors), n_genes)
    relative_depths = (size_factors / size_factors.mean())[:, None]
    rates = sampler(rng, shape) * gamma(theta)(rng, shape) * mean_count * relative_depths * bias
    return rng.poisson(rates)


def make_adata(counts, size_factors, **obs):
    """Return a sparse AnnData with `size_factors` in obs["s"], and the columns `obs`."""
    adata = ad.AnnData(sparse.csr_matrix(np.asarray(counts).astype(np.int32)))
    adata.var_names = [f"g{k}" for k in range(adata.n_vars)]
    for name, values in {"s": size_factors, **obs}.items():
        adata.obs[name] = values
    return adata


def simulate_gene_panel(n_cells, seed=0):
    """Simulate seven genes: constant, rare, Gamma, point-Gamma, long-tailed, bimodal, and all-zero."""
    rng = np.random.default_rng(seed)
    size_factors = draw_size_factors(n_cells, rng)
    genes = [
        (gamma(0), 2),
        (gamma(1), 0.05),
        (gamma(0.5), 3),
        (point_gamma(0.5, 0.1), 4),
        (log_normal(1.2), 2),
        (bimodal(0.4, 10), 8),
        (gamma(0), 0),
    ]
    counts = np.hstack([draw_counts(sampler, mean_count, 1, size_factors, rng) for sampler, mean_count in genes])
    labels = {"type": rng.choice(["a", "b"], n_cells), "batch": rng.choice(["x", "y", "z"], n_cells)}
    return make_adata(counts, size_factors, z=rng.normal(size=n_cells), **labels)


def simulate_tissue(n_cells, n_genes, seed=0):
    """Simulate a droplet experiment with three cell types, in which most genes are rare."""
    rng = np.random.default_rng(seed)
    profiles = rng.lognormal(0, 1.7, n_genes) * rng.lognormal(0, 0.5, (3, n_genes))
    cell_types = rng.integers(3, size=n_cells)
    proportions = (profiles / profiles.sum(axis=1, keepdims=True))[cell_types]
    depths = draw_size_factors(n_cells, rng)[:, None] * n_genes / 4000
    counts = rng.poisson(depths * proportions * gamma(0.2)(rng, proportions.shape))
    adata = ad.AnnData(sparse.csr_matrix(counts, dtype=np.float32))
    adata.var_names = [f"g{k}" for k in range(n_genes)]
    return adata


def simulate_controls(profile, totals, theta, phi, rng):
    """Draw spike-ins with proportions `profile` in cells with expected `totals`.

    `theta` is the measurement dispersion, and `phi` is each spike-in's expression dispersion.
    """
    size = (len(totals), len(profile))
    phi = np.broadcast_to(phi, len(profile))
    expression = np.where(phi > 0, rng.gamma(1 / np.maximum(phi, 1e-12), np.maximum(phi, 1e-12), size), 1)
    adata = ad.AnnData(rng.poisson(np.outer(totals, profile) * expression * gamma(theta)(rng, size)))
    adata.var_names = [f"ERCC-{k:05}" for k in range(len(profile))]
    return adata
