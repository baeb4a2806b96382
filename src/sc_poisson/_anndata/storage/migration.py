"""Reading format version 1 as version 2, without modifying the AnnData. Version 3 only adds optional fields.

Version 1 has no fingerprints, so the only possible check is that its arrays are consistent with each other.
"""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import numpy as np
from scipy import sparse

from ..._core.types import Floats

type ArraysBySlot = dict[tuple[str, str], Any]  # by AnnData attribute and name
type ArrayReader = Callable[[str, str], Any]

COMPONENT_FIELD_COUNT = 4  # the first field is the weight


class MismatchError(ValueError):
    """The arrays of a result are not all from one call."""


def migrate_version_1_record(name: str, record: Mapping[str, Any]) -> dict[str, Any]:
    """Return `record` with an `id` and, if `goodness_of_fit` wrote it, with the tested fit as its `origin`."""
    migrated = {**record, "id": 0}
    _, tool, groupby_suffix = name.rpartition("goodness_of_fit")
    if tool and "seed" in record.get("params", {}):
        key = str(record["params"]["key"])
        prefix = f"{key}_" if key else ""
        migrated["origin"] = {"name": f"{prefix}compare_models{groupby_suffix}", "id": 0}
    return migrated


def migrate_version_1_arrays(name: str, record: dict[str, Any], read_array: ArrayReader) -> ArraysBySlot:
    """Return the arrays that differ in version 2, and add the group parts and the priors to `record`."""
    if "columns" not in record:
        return {}
    table = np.asarray(read_array("varm", name))
    n_groups = len(record["groups"])
    if table.shape[1:] != (n_groups, len(record["columns"])):
        raise MismatchError
    arrays: ArraysBySlot = {("varm", name): table.reshape(len(table), -1)}
    label_parts = [str(label).split(" | ") for label in record["groups"]]
    record["group_parts"] = list(chain(*label_parts)) if len(set(map(len, label_parts))) == 1 else []
    if "models" not in record["params"]:
        return arrays
    _, is_fitted, group_codes, _ = np.asarray(read_array("obsm", name)).T[:4]
    group_sizes = np.bincount(group_codes[is_fitted == 1].astype(np.int64), minlength=n_groups)
    if np.isnan(is_fitted).any() or len(group_sizes) > n_groups:
        raise MismatchError
    prefix, _, groupby_suffix = name.rpartition("compare_models")
    record["priors"] = {
        str(model): _unpack_components(read_array("varm", f"{prefix}{model}_components{groupby_suffix}"), n_groups)
        for model in record["params"]["models"]
    }
    coefficients_name = f"{prefix}bias_coefficients{groupby_suffix}"
    if coefficients_name in list(record["slots"]["varm"]):
        arrays["varm", coefficients_name] = np.asarray(read_array("varm", coefficients_name)).reshape(len(table), -1)
    return arrays


def _unpack_components(matrix: Any, n_groups: int) -> dict[str, Floats]:
    """Convert a sparse genes x (group, component, field) `matrix` to a ragged array of mixture components."""
    entries = sparse.csr_array(matrix).sorted_indices().tocoo()
    max_components, remainder = divmod(matrix.shape[1], n_groups * COMPONENT_FIELD_COUNT)
    if remainder:
        raise MismatchError
    padded_indices = entries.row.astype(np.int64) * n_groups * max_components + entries.col // COMPONENT_FIELD_COUNT
    is_first_field = np.diff(padded_indices, prepend=-1) > 0
    components = np.zeros((is_first_field.sum(), COMPONENT_FIELD_COUNT))
    components[np.cumsum(is_first_field) - 1, entries.col % COMPONENT_FIELD_COUNT] = entries.data
    mixture_indices = padded_indices[is_first_field] // max_components
    n_mixtures = matrix.shape[0] * n_groups
    sizes = np.bincount(mixture_indices, minlength=n_mixtures)
    total_weights = np.bincount(mixture_indices, components[:, 0], n_mixtures)
    if not np.allclose(total_weights, sizes > 0, atol=1e-6):
        raise MismatchError
    return {"sizes": sizes, "components": components}
