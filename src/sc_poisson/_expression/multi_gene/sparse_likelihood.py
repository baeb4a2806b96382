"""The Poisson likelihood under the identity link, which needs only the nonzero counts."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._core.arrays import take_ragged
from ..._core.jit import kernel
from ..._core.jit.simd import LANES, allocate_aligned, broadcast, load, store, sum_lanes
from ..._core.numerics.elementary import log
from ..._core.types import Floats, Ints
from ..._counts.chunks import Chunk

type Float32s = NDArray[np.float32]
MAX_TERM = 1e30  # scores and weights are float32


@dataclass(frozen=True)
class ChunkMatrix:
    """A cells x genes matrix: `values` in the sparsity pattern of `chunk`, plus `constant` in every entry."""

    chunk: Chunk
    values: Float32s
    constant: float = 0.0
    is_transposed: bool = False

    @property
    def T(self) -> ChunkMatrix:
        """The genes x cells matrix."""
        return replace(self, is_transposed=not self.is_transposed)

    def __setitem__(self, rows: Ints, other: ChunkMatrix) -> None:
        self.values[take_ragged(self.chunk.indptr, rows)[1]] = other.values

    def __matmul__(self, dense: Float32s) -> NDArray[Any]:
        """Multiply by a dense matrix from `pad_rows`."""
        chunk = self.chunk
        product = allocate_aligned(chunk.n_genes if self.is_transposed else len(chunk.rows), dense.shape[1], np.float32)
        _multiply_sparse_dense(chunk.indptr, chunk.indices, self.values, dense, self.is_transposed, product)
        if self.constant:
            product += np.full(len(dense), self.constant, np.float32) @ dense
        return product


@kernel
def _multiply_sparse_dense(
    indptr: Ints, indices: Ints, values: NDArray[Any], dense: NDArray[Any], is_transposed: bool, out: NDArray[Any]
) -> None:
    width = dense.shape[1]
    for cell in range(len(indptr) - 1):
        for entry in range(indptr[cell], indptr[cell + 1]):
            gene = int(indices[entry])
            target, source = (gene * width, cell * width) if is_transposed else (cell * width, gene * width)
            for k in range(0, width, 2 * LANES):
                store(out, target + k, load(out, target + k) + values[entry] * load(dense, source + k))


def compute_nonzero_terms(chunk: Chunk, factors: Floats, loadings: Floats) -> tuple[Floats, ChunkMatrix, ChunkMatrix]:
    """Return each cell's Σ x log m, and x/m and x/m², where m = `factors` · `loadings`′, both from `pad_rows`."""
    logliks = np.empty(len(chunk.rows))
    ratios, weights = np.empty((2, len(chunk.counts)), np.float32)
    _write_nonzero_terms((chunk.indptr, chunk.indices, chunk.counts), factors, loadings, logliks, ratios, weights)
    return logliks, ChunkMatrix(chunk, ratios), ChunkMatrix(chunk, weights)


@kernel
def _write_nonzero_terms(
    csr: tuple[Ints, ...], factors: Floats, loadings: Floats, logliks: Floats, ratios: Float32s, weights: Float32s
) -> None:
    indptr, indices, counts = csr
    means = np.empty(len(loadings))
    width = loadings.shape[1]
    for cell in range(len(logliks)):
        start = indptr[cell]
        stop = indptr[cell + 1]
        genes = indices[start:stop]
        x = counts[start:stop]
        ratio = ratios[start:stop]
        weight = weights[start:stop]
        for k in range(len(x)):
            products = broadcast(0.0)
            for lane in range(0, width, LANES):
                products = products + load(factors, cell * width + lane) * load(loadings, int(genes[k]) * width + lane)
            means[k] = sum_lanes(products)
        loglik = 0.0
        for k in range(len(x)):
            loglik += x[k] * log(means[k])
            inverse_mean = 1.0 / means[k]
            ratio[k] = min(x[k] * inverse_mean, MAX_TERM)
            weight[k] = min(x[k] * inverse_mean * inverse_mean, MAX_TERM)
        logliks[cell] = loglik
