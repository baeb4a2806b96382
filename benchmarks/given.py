"""Verdicts with `given="low_rank"`, and for a gene that contributes a large fraction of the total counts."""

from collections.abc import Iterator
from time import perf_counter

import numpy as np
from anndata import AnnData

import sc_poisson as scp
from benchmarks.common import MODELS_BEYOND_GAMMA, PATTERN_HEADER, Row, print_requested_tables, read_dataset
from tests import simulate

SEED = 2027
N_CELLS = 2000
N_GENES = 1000
N_ON_OFF_GENES = 50


def format_fraction_beyond_gamma(adata: AnnData, gene_mask: np.ndarray, prefix: str = "") -> str:
    verdicts = adata.var.loc[gene_mask, f"{prefix}expression_model"]
    return f"{verdicts.isin(MODELS_BEYOND_GAMMA).mean():.1%}"


def iter_simulated_rows() -> Iterator[Row]:
    """Simulate five normal factors and fit ten. On/off genes have a mean count of 5, and are off in 40% of cells."""
    rng = np.random.default_rng(SEED)
    is_on_off = np.arange(N_GENES) < N_ON_OFF_GENES
    for state_sd, phi in ((0.5, 0.1), (1, 0.1), (1, 0.5)):
        size_factors = simulate.draw_size_factors(N_CELLS, rng)
        mean_counts = np.where(is_on_off, 5, rng.lognormal(-0.5, 1.3, N_GENES))
        factors = rng.normal(size=(N_CELLS, 5))
        loadings = rng.normal(0, state_sd / np.sqrt(5), (5, N_GENES))
        state = np.exp(factors @ loadings)
        on_off_noise = simulate.point_gamma(0.4, phi)(rng, state.shape)
        gamma_noise = simulate.gamma(phi)(rng, state.shape)
        noise = np.where(is_on_off, on_off_noise, gamma_noise)
        counts = rng.poisson(state / state.mean(axis=0) * noise * np.outer(size_factors / 2000, mean_counts))
        adata = simulate.make_adata(counts, size_factors)
        scp.tl.low_rank(adata, 10, size_factors="s")
        scp.tl.compare_models(adata, size_factors="s", key_added="pooled")
        scp.tl.compare_models(adata, size_factors="s", given="low_rank")
        yield [
            state_sd,
            phi,
            format_fraction_beyond_gamma(adata, ~is_on_off, "pooled_"),
            format_fraction_beyond_gamma(adata, ~is_on_off),
            format_fraction_beyond_gamma(adata, is_on_off),
        ]


def iter_real_rows() -> Iterator[Row]:
    """Fit the genes detected in at least 5% of the cells, given the default low-rank fit of 2,000 variable genes."""
    for name in ("pbmc3k", "pbmc_facs", "kang_pbmc"):
        adata = read_dataset(name)
        gene_mask = adata.X.getnnz(axis=0) >= 0.05 * adata.n_obs
        scp.pp.highly_variable_genes(adata)
        scp.tl.low_rank(adata, mask_var="highly_variable")
        for given in (None, "low_rank"):
            start = perf_counter()
            scp.tl.compare_models(adata, given=given, mask_var=gene_mask)
            pattern_counts = adata.var["expression_pattern"].value_counts(sort=False)
            fraction = format_fraction_beyond_gamma(adata, gene_mask)
            yield [f"`{name}`", f"`{given}`", fraction, *pattern_counts, f"{perf_counter() - start:.1f} s"]


def iter_dominant_gene_rows() -> Iterator[Row]:
    """Fit one Gamma gene among 200 constant genes, in 24 data sets."""
    rng = np.random.default_rng(SEED)
    for fraction in (0.045, 0.09, 0.2, 0.4):
        false_positive_counts = np.zeros(2, int)
        for phi in np.repeat([0.1, 0.5, 1], 8):
            depths = simulate.draw_size_factors(N_CELLS, rng)
            dominant_gene = simulate.draw_counts(simulate.gamma(phi), 2000 * fraction / (1 - fraction), 1, depths, rng)
            constant_genes = simulate.draw_counts(simulate.gamma(0), 10, 200, depths, rng)
            counts = np.hstack([dominant_gene, constant_genes])
            adata = simulate.make_adata(counts, depths)
            for column, size_factors in enumerate((counts.sum(axis=1), None)):
                scp.tl.compare_models(adata, size_factors=size_factors, mask_var=np.arange(adata.n_vars) == 0)
                false_positive_counts[column] += adata.var["expression_model"].iloc[0] in MODELS_BEYOND_GAMMA
        yield [f"{fraction:.1%}", *(f"{count} of 24" for count in false_positive_counts)]


TABLES = {
    "simulated": (
        iter_simulated_rows,
        ["SD of the state", "φ", "Gamma noise, pooled", "Gamma noise, given", "On/off noise, given"],
    ),
    "real": (iter_real_rows, ["Data", "`given`", "Richer than Gamma", *PATTERN_HEADER, "Time"]),
    "dominant": (
        iter_dominant_gene_rows,
        ["Share of the gene", "Richer, with the totals as `size_factors`", "Richer, by default"],
    ),
}

if __name__ == "__main__":
    print_requested_tables(TABLES)
