"""Conversion between symmetric matrices and vectors of pairs, in the condensed order of SciPy."""

import numpy as np
from numpy.typing import NDArray

from ..._core.types import Ints

type Floats32 = NDArray[np.float32]


def count_pairs(n_genes: int) -> int:
    """Return the number of pairs of distinct genes."""
    return n_genes * (n_genes - 1) // 2


def extract_pairs(matrix: Floats32) -> Floats32:
    """Return the entries above the diagonal. Unlike `squareform`, this does not copy or validate `matrix`."""
    return np.concatenate([row[index + 1 :] for index, row in enumerate(matrix)])


def sum_pair_products(rows: NDArray[np.floating]) -> Floats32:
    """Return Σᵢ aᵢⱼ aᵢₖ for each pair (j, k) of the columns of `rows`."""
    matrix = np.atleast_2d(rows).astype(np.float32)
    # With two distinct operands, NumPy does not mirror a triangle, which costs more than the product of few rows.
    return extract_pairs(matrix.T @ matrix.copy())


def get_pair_indices(genes: Ints, n_genes: int) -> Ints:
    """Return the square array of the indices of the pairs of `genes`. A gene paired with itself has -1."""
    first = np.minimum.outer(genes, genes)
    second = np.maximum.outer(genes, genes)
    return np.where(first == second, -1, first * (2 * n_genes - first - 3) // 2 + second - 1)
