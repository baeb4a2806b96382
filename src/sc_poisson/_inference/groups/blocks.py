"""Processing genes in blocks whose work arrays fit in the CPU cache."""

from collections.abc import Callable, Sequence

import numpy as np

from ..._core.threads import partition_by_cost
from ..._core.types import Ints

BLOCK_ENTRIES = 2**16  # samples x genes


def map_gene_blocks(
    function: Callable[[Ints], Sequence[np.ndarray]], gene_indices: Ints, n_samples: int
) -> list[np.ndarray]:
    """Apply `function` to blocks of `gene_indices`, and concatenate each of its outputs along the last axis."""
    blocks = partition_by_cost(np.full(len(gene_indices), n_samples), BLOCK_ENTRIES)
    results = [function(gene_indices[block]) for block in blocks]
    return [np.concatenate(outputs, axis=-1) for outputs in zip(*results, strict=True)]
