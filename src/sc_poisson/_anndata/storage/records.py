"""Reading a record and its arrays, with checks that they belong to the AnnData's current cells and genes."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
from anndata import AnnData

from ..._core.arrays import format_names, to_string_list
from ..._core.errors import InputError, Message, Parameter
from ..._core.hints import Hint
from ..._core.types import Ints
from ..._counts.tiles import Counts
from ..inputs.columns import Axis, has_column
from .fingerprints import FIELD_COUNT, Fingerprints, matches_fingerprints
from .keys import ResultKey, get_fingerprint_slot_name
from .labels import hash_labels
from .migration import ArraysBySlot, MismatchError, migrate_version_1_arrays, migrate_version_1_record

FORMAT_VERSION = 3


def is_record(entry: Any) -> bool:
    """Whether an `entry` of `uns` is one of this package's records."""
    return isinstance(entry, Mapping) and "format_version" in entry


def upgrade_record(name: str, record: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of `record` with the fields of the current format."""
    return migrate_version_1_record(name, record) if np.array_equal(record["format_version"], 1) else dict(record)


def load_lazy_arrays(value: Any) -> Any:
    """Load the arrays in `value` that `read_lazy` left on disk."""
    if isinstance(value, Mapping):
        return {name: load_lazy_arrays(item) for name, item in value.items()}
    return value.compute() if hasattr(value, "compute") else value


class StoredResult:
    """The record that `tool` wrote under `result_key`, and its arrays."""

    def __init__(self, adata: AnnData, tool: str, result_key: ResultKey) -> None:
        self.adata = adata
        self.result_key = result_key
        self.name = result_key.get_slot_name(tool)
        self.tool_call = result_key.format_call(tool)
        self.record = self._load_record()
        self._migrated_arrays: ArraysBySlot = {}
        try:
            self.id = int(self.record["id"])
            self.params = self.record["params"]
            if self.record["format_version"] == 1:
                self._migrated_arrays = migrate_version_1_arrays(self.name, self.record, self.read_array)
        except (KeyError, MismatchError) as error:
            raise self.make_mismatch_error("combines parts of several results") from error

    def _load_record(self) -> dict[str, Any]:
        uns = self.adata.uns
        if not is_record(uns.get(self.name)):
            message = t"There is no adata.uns[{self.name!r}], which {self.tool_call} writes. {Hint.RUN_TOOL}"
            if stored_names := [name for name, entry in uns.items() if is_record(entry)]:
                message += (
                    t" Or pass the {Parameter('key')} and {Parameter('groupby')} of a stored result: "
                    t"{format_names(stored_names)}."
                )
            raise InputError(message)
        record = upgrade_record(self.name, load_lazy_arrays(uns[self.name]))
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(
                t"adata.uns[{self.name!r}] has format version {record['format_version']}, so a newer sc_poisson "
                t"wrote it.",
                hint=Hint.UPGRADE_PACKAGE,
            )
        return record

    @property
    def origin(self) -> dict[str, Any]:
        """The reference to this result that derived results store."""
        return {"name": self.name, "id": self.id}

    def make_mismatch_error(self, reason: Message) -> InputError:
        """Make the error for a result that does not match the AnnData. `reason` completes "adata.uns[name] ..."."""
        return InputError(
            t"adata.uns[{self.name!r}] {reason}, as happens after anndata.concat. It was written by {self.tool_call}.",
            hint=Hint.RERUN_TOOL,
        )

    def has_slot(self, attribute: str, name: str) -> bool:
        """Whether the record lists the slot `name` of the AnnData's `attribute`."""
        return name in to_string_list(self.record["slots"][attribute])

    def read_array(self, attribute: str, name: str) -> Any:
        """Load the array `name` of the `attribute` "obsm" or "varm"."""
        if (attribute, name) in self._migrated_arrays:
            return self._migrated_arrays[attribute, name]
        arrays = getattr(self.adata, attribute)
        if name not in arrays:
            slot = f"adata.{attribute}[{name!r}]"
            raise InputError(
                t"{slot} is missing, so the result of {self.tool_call} is incomplete.", hint=Hint.RERUN_TOOL
            )
        return load_lazy_arrays(arrays[name])

    def read_fingerprints(self, axis: Axis) -> Fingerprints | None:
        """Return the fingerprints along `axis`, or None for format 1. Raise InputError unless all are this result's."""
        if self.record["format_version"] == 1:
            return None
        array = np.asarray(self.read_array(f"{axis}m", get_fingerprint_slot_name(self.name)))
        original_count = self.record.get(f"n_{axis}")
        fingerprints = None if original_count is None else Fingerprints.from_array(array, self.id, int(original_count))
        if fingerprints is None:
            items = "cells" if axis == "obs" else "genes"
            raise self.make_mismatch_error(t"was not computed from all the {items} of this AnnData")
        return fingerprints

    def check_fingerprints(self) -> None:
        """Raise InputError if the AnnData has cells or genes that the result was not computed from."""
        self.read_fingerprints("obs")
        self.read_fingerprints("var")

    def matches_counts(self, counts: Counts) -> bool:
        """Whether the result was computed from `counts`. Format 1 has no fingerprints, and matches any."""
        cells = self.read_fingerprints("obs")
        genes = self.read_fingerprints("var")
        return cells is None or genes is None or matches_fingerprints(counts, cells, genes)

    def list_changed_labels(self) -> list[str]:
        """Return the `obs` columns that the result was computed from, and that now have other values."""
        names = to_string_list(self.record.get("label_columns", []))
        if not names:
            return []
        stored_hashes = np.asarray(self.read_array("obsm", get_fingerprint_slot_name(self.name))).T[FIELD_COUNT:]
        return [
            name
            for name, hashes in zip(names, stored_hashes, strict=False)
            if has_column(self.adata, "obs", name) and not np.array_equal(hash_labels(self.adata, name), hashes)
        ]

    def check_labels(self) -> None:
        """Raise InputError if an `obs` column that the result was computed from has changed."""
        if names := self.list_changed_labels():
            raise InputError(
                t"The values of {format_names(names)} in adata.obs have changed since {self.tool_call} wrote "
                t"adata.uns[{self.name!r}].",
                hint=Hint.RERUN_TOOL,
            )

    @cached_property
    def original_gene_indices(self) -> Ints:
        """Each gene's index when the result was computed, or for format 1 its current index."""
        fingerprints = self.read_fingerprints("var")
        return np.arange(self.adata.n_vars) if fingerprints is None else fingerprints.original_indices
