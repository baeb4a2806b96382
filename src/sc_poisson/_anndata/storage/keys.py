"""The names of slots."""

from dataclasses import dataclass
from typing import Any

from ..._core.arrays import as_list
from ..._core.errors import InputError, Parameter
from ..._core.types import Columns


def check_key(parameter: str, key: Any) -> None:
    """Raise InputError unless `key`, the value of `parameter`, is None or a valid prefix of slot names."""
    if key is not None and (not isinstance(key, str) or not key or "/" in key):
        raise InputError(t"{Parameter(parameter)} must be a non-empty string with no '/', not {key!r}.")


def add_key_prefix(name: str, key: str | None) -> str:
    """Prefix the slot `name` with a validated `key`."""
    return name if key is None else f"{key}_{name}"


def get_fingerprint_slot_name(record_name: str) -> str:
    """Return the name of a result's fingerprints in `obsm` and `varm`."""
    return f"{record_name}_stamp"


@dataclass(frozen=True)
class ResultKey:
    """The `key` and `groupby` that identify one result of a tool."""

    key: str | None = None
    groupby: Columns = None

    def __post_init__(self) -> None:
        check_key("key", self.key)

    def get_slot_name(self, base_name: str) -> str:
        """Return `<key>_<base_name>_by_<groupby>`, without the parts that are not set."""
        grouping = "+".join(as_list(self.groupby)).replace("/", "%2F")  # h5ad and zarr cannot store "/" in a name
        return add_key_prefix(f"{base_name}_by_{grouping}" if grouping else base_name, self.key)

    def format_call(self, tool: str) -> str:
        """Format the call of `tool` that writes this result, for a message."""
        keywords = {"groupby": self.groupby, "key_added": self.key}
        arguments = ["adata", *(f"{name}={value!r}" for name, value in keywords.items() if value)]
        return f"scp.tl.{tool}({', '.join(arguments)})"
