"""Fingerprints of each cell and gene, by which a stored result detects foreign cells or genes, and changed counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ..._core.types import Floats, Ints
from ..._counts.margins import ID_MASK, NO_HASH, AxisStatistics
from ..._counts.tiles import Counts

FIELD_COUNT = 4  # in `obsm`, the hashes of the labels follow


def pack_fingerprints(result_id: int, statistics: AxisStatistics, label_hashes: Sequence[Floats] = ()) -> Floats:
    """Return the array for `obsm` or `varm`. It is float64, which `anndata.concat` pads with NaN."""
    result_ids = np.full(len(statistics), result_id)
    fields = [result_ids, statistics.id, statistics.checksum, statistics.min_hash]
    return np.column_stack([*fields, *label_hashes]).astype(float)


def get_checksums(counts: Counts) -> list[Ints]:
    """Return the checksums of the cells and of the genes, which identify `counts`."""
    return [np.array(counts.margins.cells.checksum), counts.margins.genes.checksum[counts.columns]]


@dataclass(frozen=True)
class Fingerprints:
    """The stored fingerprints of an AnnData's current cells, or of its current genes."""

    original_indices: Ints  # the indices when the result was computed
    checksums: Ints
    min_hashes: Ints
    original_count: int  # the length of the axis when the result was computed

    @classmethod
    def from_array(cls, array: Floats, result_id: int, original_count: int) -> Self | None:
        """Unpack `array`, or return None if any row is missing or has another id than `result_id`."""
        result_ids, indices, checksums, min_hashes = array.T[:FIELD_COUNT]
        if not (result_ids == result_id).all():
            return None
        return cls(indices.astype(np.int64), checksums.astype(np.int64), min_hashes.astype(np.int64), original_count)

    @property
    def is_complete(self) -> bool:
        """Whether each original index occurs exactly once."""
        return bool((np.bincount(self.original_indices, minlength=self.original_count) == 1).all())

    def matches(self, statistics: AxisStatistics, other_axis: Fingerprints) -> bool:
        """Whether the `statistics` of a matrix agree with these fingerprints, allowing for a subset of `other_axis`."""
        if other_axis.is_complete:
            return np.array_equal(statistics.checksum, self.checksums)
        # A subset cannot lower a minimum hash, and leaves it unchanged if it retains the entry with that hash.
        is_retained = np.isin(self.min_hashes & ID_MASK, other_axis.original_indices) & (self.min_hashes < NO_HASH)
        min_hashes = statistics.min_hash
        return bool(np.where(is_retained, min_hashes == self.min_hashes, min_hashes >= self.min_hashes).all())


def matches_fingerprints(counts: Counts, cells: Fingerprints, genes: Fingerprints) -> bool:
    """Whether `counts` are those from which the fingerprints of `cells` and `genes` were computed."""
    return cells.matches(counts.margins.cells, genes) and genes.matches(counts.margins.genes[counts.columns], cells)
