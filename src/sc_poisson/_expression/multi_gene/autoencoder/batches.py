"""Sparse minibatches of cells."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...._core.threads import partition_by_cost
from ...._core.types import Bools, Floats
from ...._counts.chunks import Chunk, Chunks

SHUFFLE_BUFFER_CHUNKS = 64  # shuffled together, so that minibatches are mixed even if the cells are sorted


@dataclass(frozen=True)
class NetworkInput:
    """The counts, size factors and design of the cells that a network reads."""

    chunks: Chunks
    size_factors: Floats
    design: Floats

    def iter_shuffled_batches(self, cell_mask: Bools, batch_size: int, rng: np.random.Generator) -> Iterator[Chunk]:
        """Yield the cells in `cell_mask` in random minibatches."""
        for group in self.chunks.iter_groups(rng.permutation(self.chunks.n_tiles)):
            order = rng.permutation(len(group))
            for partition in partition_by_cost(np.ones(len(group)), SHUFFLE_BUFFER_CHUNKS):
                buffer = Chunk.concatenate([group[k] for k in order[partition]])
                rows = rng.permutation(np.flatnonzero(cell_mask[buffer.rows]))
                yield from (buffer.take(rows[batch]) for batch in partition_by_cost(np.ones(len(rows)), batch_size))

    def iter_ordered_batches(self, cell_mask: Bools) -> Iterator[Chunk]:
        """Yield the cells in `cell_mask` in order, in minibatches of about the size of a chunk."""
        for group in self.chunks.iter_groups(np.arange(self.chunks.n_tiles)):
            subsets = [chunk.take(np.flatnonzero(cell_mask[chunk.rows])) for chunk in group]
            for partition in partition_by_cost([len(subset.rows) for subset in subsets], len(group[0].rows)):
                batch = Chunk.concatenate(subsets[partition])
                if len(batch.rows):
                    yield batch
