"""Run one Python peer on a count matrix for approximately SECONDS. Needs only SciPy and that peer.

Usage: low_rank.py PEER COUNTS.mtx RANK SECONDS OUT.csv. Writes rows of seconds and full log likelihood.
"""

import sys
import warnings
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np
from scipy import io, stats

Curve = Iterator[tuple[float, float]]


def compute_loglik(counts: Any, means: np.ndarray) -> float:
    return stats.poisson.logpmf(counts.toarray(), means.astype(np.float64)).sum()


def run_sklearn(counts: Any, rank: int, timeout: float) -> Curve:
    """Multiplicative updates are stateless, so the fit can pause for an untimed evaluation and then resume."""
    from sklearn.decomposition import non_negative_factorization

    cell_factors = None
    gene_loadings = None
    init = "nndsvda"
    elapsed = 0.0
    n_iter = 5
    while elapsed < timeout:
        start = perf_counter()
        cell_factors, gene_loadings, _ = non_negative_factorization(
            counts,
            cell_factors,
            gene_loadings,
            rank,
            init=init,
            solver="mu",
            beta_loss=1,
            tol=0,
            max_iter=n_iter,
            random_state=0,
        )
        elapsed += perf_counter() - start
        init = "custom"
        n_iter = min(2 * n_iter, 40)
        yield elapsed, compute_loglik(counts, cell_factors @ gene_loadings)


def run_fastglmpca(counts: Any, rank: int, timeout: float) -> Curve:
    """Shift the package's trace, which omits constants, so that it ends at the log likelihood of the final fit."""
    from fastglmpca import poisson

    times = []

    def iter_until_timeout(iterations: range) -> Iterator[int]:
        for iteration in iterations:
            times.append(perf_counter() - start)
            if times[-1] > timeout:
                return
            yield iteration

    genes_by_cells = counts.T.toarray().astype(np.float32)
    start = perf_counter()
    model = poisson(
        genes_by_cells,
        rank,
        tol=0,
        device="cpu",
        progress_bar=False,
        return_model=True,
        custom_iterator=iter_until_timeout,
    )
    log_means = model.X @ model.B.T + model.W[:, :1] + model.Z[:, 1]
    trace = np.array(model.loglik_history_)
    yield from zip(times, trace - trace[-1] + compute_loglik(counts, np.exp(log_means.T)), strict=False)


def run_glmpca_fast(counts: Any, rank: int, timeout: float) -> Curve:
    """Set the number of iterations by a pilot run, and assume that they have equal duration.

    The package has no offsets, so it gets `rank + 1` factors, which nests the other peers' model.
    """
    from glmpca_fast import fit_poisson

    dense = counts.toarray().astype(np.float32)
    n_iter = 2
    for _ in ("pilot", "run"):
        start = perf_counter()
        fit = fit_poisson(dense, rank + 1, max_iter=n_iter, tol=0, penalty=0.0)
        elapsed = perf_counter() - start
        n_iter = max(2, int(timeout * n_iter / elapsed))
    logliks = compute_loglik(counts, dense) - fit["deviance"].astype(np.float64) / 2
    yield from zip(np.linspace(0, elapsed, len(logliks))[1:], logliks[1:], strict=True)


def main() -> None:
    warnings.simplefilter("ignore")
    peer, counts_path, rank, timeout, output_path = sys.argv[1:]
    run_peer = {"sklearn": run_sklearn, "fastglmpca": run_fastglmpca, "glmpca_fast": run_glmpca_fast}[peer]
    counts = io.mmread(counts_path).tocsr().astype(np.float64)
    np.savetxt(output_path, list(run_peer(counts, int(rank), float(timeout))), delimiter=",")


if __name__ == "__main__":
    main()
