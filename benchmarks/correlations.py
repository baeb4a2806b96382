"""Correlations of true expression, against CS-CORE and Pearson's correlation of log-normalised counts.

Name tables on the command line to print only those: null, bias, confounding, replication, speed.
"""

import logging
import time
from collections.abc import Callable, Iterator
from functools import partial

import anndata as ad
import numpy as np
from scipy import sparse, special, stats
from threadpoolctl import threadpool_limits

import sc_poisson as scp
from benchmarks.common import Row, print_requested_tables, read_labelled_cells, read_real_depths

N_CELLS = 2000
N_NULL_GENES = 1000
NOMINAL_LEVEL = 0.001
N_PAIRS = 200
REPLICATION_GENE_COUNTS = (500, 2000)
N_TIMINGS = 3
CSCORE_MAX_ITERATIONS = 11
CSCORE_TOLERANCE = 0.05

type Sampler = Callable[[np.random.Generator, tuple[int, int]], np.ndarray]

# The distribution of relative expression, and the range of mean counts.
NULL_CASES: dict[str, tuple[Sampler, tuple[float, float]]] = {
    "Gamma": (lambda rng, shape: rng.gamma(2, 0.5, shape), (0.05, 10)),
    "Mean counts 0.01 to 0.1": (lambda rng, shape: rng.gamma(2, 0.5, shape), (0.01, 0.1)),
    "Log-normal": (lambda rng, shape: rng.lognormal(-(1.2**2) / 2, 1.2, shape), (0.05, 10)),
    "30-fold in 1% of cells": (lambda rng, shape: np.where(rng.random(shape) < 0.01, 30, 1) / 1.29, (0.05, 10)),
}
REPLICATION_DATASETS = ("pbmc3k", "pbmc_facs", "kang_pbmc", "pbmc4k_soup", "celseq2_5lines")


def fit_cscore(counts: np.ndarray, depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the correlations and p-values of CS-CORE (Su et al. 2023), from its formulas.

    Means and variances come from iteratively reweighted least squares, with weights from the median dispersion.
    """
    s = depths[:, None]
    rates = depths @ counts / np.sum(depths**2)
    means = s * rates
    variances = depths**2 @ ((counts - means) ** 2 - means) / np.sum(depths**4)
    for _ in range(CSCORE_MAX_ITERATIONS):
        previous_dispersions = variances / rates**2
        dispersion = np.median(previous_dispersions[previous_dispersions > 0])
        weights = 1 / (means + dispersion * means**2)
        rates = depths @ (weights * counts) / (depths**2 @ weights)
        means = s * rates
        weights = 1 / (means + dispersion * means**2) ** 2
        variances = depths**2 @ (weights * ((counts - means) ** 2 - means)) / (depths**4 @ weights)
        is_positive = (variances > 0) & (previous_dispersions > 0)
        changes = np.log((variances / rates**2)[is_positive] / previous_dispersions[is_positive])
        if np.abs(changes).max() <= CSCORE_TOLERANCE:
            break
    weights = 1 / (means + np.median((variances / rates**2)[variances > 0]) * means**2)
    residuals = s * weights * (counts - means)
    products = residuals.T @ residuals
    regressors = s**2 * weights
    null_terms = regressors * weights * (means + s**2 * np.maximum(variances, 0))
    deviations = np.sqrt(np.where(variances > 0, variances, np.nan))
    estimates = products / (regressors.T @ regressors) / np.outer(deviations, deviations)
    return np.clip(estimates, -1, 1), 2 * special.ndtr(-np.abs(products) / np.sqrt(null_terms.T @ null_terms))


def compute_log_pearson(counts: np.ndarray, depths: np.ndarray) -> np.ndarray:
    """Return the correlations of counts after `normalize_total` and `log1p`."""
    return np.corrcoef(np.log1p(counts * (np.median(depths) / depths[:, None])), rowvar=False)


def compute_pearson_pvalues(correlations: np.ndarray) -> np.ndarray:
    shape = N_CELLS / 2 - 1
    return 2 * stats.beta.sf(np.abs(correlations), shape, shape, loc=-1, scale=2)


def estimate_with_peers(counts: np.ndarray, depths: np.ndarray) -> list[np.ndarray]:
    return [fit_cscore(counts, depths)[0], compute_log_pearson(counts, depths)]


def correlate_counts(counts: np.ndarray, values: list[str], **options: object) -> list[np.ndarray]:
    adata = ad.AnnData(sparse.csr_matrix(counts))
    scp.tl.correlate_genes(adata, check_counts=False, **options)
    return [scp.get.correlations(adata, value=value).to_numpy() for value in values]


def get_pairs(matrix: np.ndarray) -> np.ndarray:
    return matrix[np.triu_indices(len(matrix), 1)]


def draw_counts(mean_counts: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return counts around cells x genes of `mean_counts`, and their real depths."""
    depths = rng.choice(read_real_depths(), len(mean_counts))
    return rng.poisson(mean_counts * (depths / depths.mean())[:, None]).astype(float), depths


def iter_null_rows() -> Iterator[Row]:
    for seed, (name, (sampler, mean_range)) in enumerate(NULL_CASES.items()):
        rng = np.random.default_rng(seed)
        counts, depths = draw_counts(
            sampler(rng, (N_CELLS, N_NULL_GENES)) * np.geomspace(*mean_range, N_NULL_GENES), rng
        )
        pvalues = [
            *correlate_counts(counts, ["pval"]),
            *correlate_counts(counts, ["pval"], size_factors=depths),
            fit_cscore(counts, depths)[1],
            compute_pearson_pvalues(compute_log_pearson(counts, depths)),
        ]
        yield [name, *(f"{np.mean(get_pairs(matrix) < NOMINAL_LEVEL) / NOMINAL_LEVEL:.2f}" for matrix in pvalues)]


def draw_correlated_pairs(correlation: float, rng: np.random.Generator) -> np.ndarray:
    """Return exponential expression, in which the genes j and j + `N_PAIRS` have `correlation`."""
    shared = rng.gamma(correlation, size=(N_CELLS, N_PAIRS))
    return np.tile(shared, 2) + rng.gamma(1 - correlation, size=(N_CELLS, 2 * N_PAIRS))


def iter_bias_rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    for mean_count in (0.1, 0.3, 1):
        for correlation in (0.3, 0.6, 0.9):
            background = rng.gamma(5, 0.6, (N_CELLS, 2 * N_PAIRS))
            counts, _ = draw_counts(np.hstack([mean_count * draw_correlated_pairs(correlation, rng), background]), rng)
            estimates = correlate_counts(counts, ["unshrunk", "shrunk"])
            estimates += estimate_with_peers(counts, counts.sum(axis=1))
            medians = [np.nanmedian(np.diagonal(matrix, N_PAIRS)[:N_PAIRS]) for matrix in estimates]
            yield [mean_count, correlation, *(f"{median:.2f}" for median in medians)]


def iter_confounding_rows() -> Iterator[Row]:
    rng = np.random.default_rng(0)
    expression = rng.gamma(5, 0.4, (N_CELLS, N_NULL_GENES))
    dominated = expression.copy()
    dominated[:, 0] = rng.exponential(0.3 / 0.7 * expression.sum(axis=1).mean(), N_CELLS)
    with_outliers = expression.copy()
    with_outliers[:3, :20] *= 100
    cases = {
        "A gene with 30% of the molecules, and the others": (dominated, np.s_[0, 1:]),
        "Those others": (dominated, np.s_[1:500, 500:]),
        "Genes that are 100-fold in the same three cells": (with_outliers, np.s_[:10, 10:20]),
    }
    for name, (mean_counts, pairs) in cases.items():
        counts, _ = draw_counts(mean_counts, rng)
        estimates = correlate_counts(counts, ["unshrunk", "shrunk"])
        estimates += estimate_with_peers(counts, counts.sum(axis=1))
        yield [name, *(f"{np.nanmedian(matrix[pairs]):.2f}" for matrix in estimates)]


def estimate_with_each_method(counts: sparse.csr_matrix, gene_mask: np.ndarray) -> list[np.ndarray]:
    """Return the pairs of the shrunk, unshrunk, CS-CORE and log Pearson estimates."""
    dense_counts = counts[:, gene_mask].toarray().astype(float)
    depths = np.ravel(counts.sum(axis=1)).astype(float)
    estimates = correlate_counts(counts, ["shrunk", "unshrunk"], mask_var=gene_mask)
    estimates += estimate_with_peers(dense_counts, depths)
    return [np.nan_to_num(get_pairs(matrix)) for matrix in estimates]


def iter_replication_rows() -> Iterator[Row]:
    """Estimate from one third of the cells, and compare with the unshrunk estimates a and b of the other thirds.

    The mean of (r − a)(r − b) is the squared error of r, free of the independent noise of a and b. The genes are the
    most informative ones, as by default. In the last column, a and b are CS-CORE's estimates.
    """
    for name in REPLICATION_DATASETS:
        adata = read_labelled_cells(name)
        thirds = np.random.default_rng(0).permutation(adata.n_obs) % 3
        is_detected = np.all([np.ravel(adata.X[thirds == third].sum(axis=0)) > 0 for third in range(3)], axis=0)
        for n_genes in REPLICATION_GENE_COUNTS:
            scp.tl.correlate_genes(adata, mask_var=is_detected, n_top_genes=n_genes)
            gene_mask = adata.var_names.isin(scp.get.correlations(adata).index)
            estimates, first, second = (
                estimate_with_each_method(sparse.csr_matrix(adata.X[thirds == third]), gene_mask) for third in range(3)
            )
            errors = np.array(
                [[np.mean((r - first[index]) * (r - second[index])) for r in estimates] for index in (1, 2)]
            )
            ratios = errors[:, :-1] / errors[:, -1:]
            yield [f"`{name}`", n_genes, *(f"{ratio:.2f}" for ratio in (*ratios[0], ratios[1, 0]))]


def measure_seconds(function: Callable[[], object]) -> np.ndarray:
    """Return the minimum CPU time and wall time of `function`."""
    timings = []
    for _ in range(N_TIMINGS):
        start = np.array([time.process_time(), time.perf_counter()])
        function()
        timings.append([time.process_time(), time.perf_counter()] - start)
    return np.min(timings, axis=0)


def iter_speed_rows(thread_counts: tuple[int | None, ...] = (1, None)) -> Iterator[Row]:
    """Time 10,000 cells of `vangalen_aml`, and its 2,000 most abundant genes."""
    source = read_labelled_cells("vangalen_aml").X.tocsr()
    genes = np.sort(np.argsort(-np.ravel(source.sum(axis=0)))[:2000])
    adata = ad.AnnData(source[:10_000, genes])
    counts = adata.X.toarray().astype(float)
    for n_threads in thread_counts:
        calls = {
            "`tl.correlate_genes`": partial(scp.tl.correlate_genes, adata, n_jobs=n_threads),
            "CS-CORE in NumPy": partial(fit_cscore, counts, counts.sum(axis=1)),
        }
        with threadpool_limits(n_threads):
            for name, call in calls.items():
                yield [name, n_threads or "all", *(f"{seconds:.2f}" for seconds in measure_seconds(call))]


PEERS = ["CS-CORE", "Log Pearson"]
TABLES = {
    "null": (iter_null_rows, ["Rate of p < 0.001 over nominal", "Default", "Known depths", *PEERS]),
    "bias": (iter_bias_rows, ["Mean count", "True correlation", "Unshrunk", "Shrunk", *PEERS]),
    "confounding": (iter_confounding_rows, ["Independent genes", "Unshrunk", "Shrunk", *PEERS]),
    "replication": (
        iter_replication_rows,
        ["Squared error over log Pearson's", "Genes", "Shrunk", "Unshrunk", "CS-CORE", "Shrunk, against CS-CORE"],
    ),
    "speed": (iter_speed_rows, ["10,000 cells x 2,000 genes", "Threads", "CPU seconds", "Wall seconds"]),
}

if __name__ == "__main__":
    logging.getLogger("sc_poisson").setLevel(logging.ERROR)
    print_requested_tables(TABLES)
