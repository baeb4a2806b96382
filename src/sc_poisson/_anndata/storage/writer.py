"""Writing a record and its slots, and removing the results that it replaces."""

from collections.abc import Mapping
from typing import Any

import joblib
import numpy as np
from anndata import AnnData

from ..._core.arrays import to_string_array, to_string_list
from ..._counts.tiles import Counts
from .fingerprints import get_checksums, pack_fingerprints
from .keys import get_fingerprint_slot_name
from .labels import hash_labels, list_label_columns
from .records import FORMAT_VERSION, is_record, upgrade_record

type Slots = Mapping[str, Mapping[str, Any]]  # values by AnnData attribute, and then by name

ID_HEX_DIGITS = 13  # as many as a float64 represents exactly


def make_record(params: Mapping[str, Any], **results: Any) -> dict[str, Any]:
    """Make a record for `uns`. All values must be writable to h5ad and zarr."""
    return {"format_version": FORMAT_VERSION, "params": dict(params), **results}


def write_record(
    adata: AnnData,
    name: str,
    record: dict[str, Any],
    counts: Counts | None = None,
    inputs: Any = None,
    **slots: Mapping[str, Any],
) -> list[str]:
    """Replace `uns[name]` and its slots, remove the results derived from the old record, and list the new slots.

    With `counts`, the fingerprints of the cells and genes are stored too. The id hashes the record, its slots except
    layers, and any `inputs` that are needed to distinguish it from other results.
    """
    record = {**record, "n_obs": adata.n_obs, "n_var": adata.n_vars}
    if counts is None:
        record["id"] = _compute_id(record, slots, inputs)
    else:
        label_columns = list_label_columns(adata, record["params"])
        label_hashes = [hash_labels(adata, column) for column in label_columns]
        record["label_columns"] = to_string_array(label_columns)
        record["id"] = _compute_id(record, slots, [inputs, get_checksums(counts), label_hashes])
        fingerprints = {
            "obsm": pack_fingerprints(record["id"], counts.margins.cells, label_hashes),
            "varm": pack_fingerprints(record["id"], counts.margins.genes[counts.columns]),
        }
        for attribute, array in fingerprints.items():
            slots[attribute] = {**slots.get(attribute, {}), get_fingerprint_slot_name(name): array}
    record["slots"] = {attribute: to_string_array(list(values)) for attribute, values in slots.items()}
    old_records = {key: upgrade_record(key, entry) for key, entry in adata.uns.items() if is_record(entry)}
    # Assigning first turns a view into a copy, so that the deletions below cannot affect its parent.
    adata.uns[name] = record
    for old_name, old_record in old_records.items():
        origin = old_record.get("origin", {})
        if old_name == name:
            _remove_slots(adata, old_record, exclude=slots)
        elif str(origin.get("name")) == name and not np.array_equal(origin.get("id"), record["id"]):
            _remove_slots(adata, old_record, exclude={})
            del adata.uns[old_name]
    return [*assign_slots(adata, slots), f"uns[{name!r}]"]


def assign_slots(adata: AnnData, slots: Slots) -> list[str]:
    """Assign the values of `slots`, and list them for the log."""
    added_slots = []
    for attribute, values in slots.items():
        for name, value in values.items():
            getattr(adata, attribute)[name] = value
            added_slots.append(f"{attribute}[{name!r}]")
    return added_slots


def _compute_id(record: Mapping[str, Any], slots: Slots, inputs: Any) -> int:
    # Layers and priors are large, and the remaining values determine them.
    fields = {name: value for name, value in record.items() if name != "priors"}
    arrays = {attribute: list(values.values()) for attribute, values in slots.items() if attribute != "layers"}
    digest = joblib.hash([fields, arrays, inputs], hash_name="sha1")
    return int(digest[:ID_HEX_DIGITS], 16)


def _remove_slots(adata: AnnData, record: Mapping[str, Any], exclude: Slots) -> None:
    """Remove the slots that `record` lists, except those in `exclude`."""
    for attribute, names in record.get("slots", {}).items():
        container = getattr(adata, attribute)
        stale_names = set(to_string_list(names)).intersection(container).difference(exclude.get(attribute, ()))
        if stale_names and attribute in ("obs", "var"):  # a lazy frame cannot delete a column
            setattr(adata, attribute, container[[name for name in container if name not in stale_names]].copy())
            continue
        for name in stale_names:
            del container[name]
