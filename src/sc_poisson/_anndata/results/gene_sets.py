"""The table of gene sets that is stored with a result of `compare_groups`."""

from typing import Any

import numpy as np
import pandas as pd

from ..._core.arrays import to_string_array, to_string_list
from ..._core.errors import InputError, Parameter
from ..._core.types import Floats
from ..._inference.groups.gene_sets import SET_COLUMNS, SET_REASONS
from ..inputs.gene_sets import GeneSets
from .group_comparison import GroupComparison


def pack_gene_sets(gene_sets: GeneSets, tables: list[dict[str, Floats]]) -> dict[str, Any]:
    """Return the entry of the record. `tables` has the `SET_COLUMNS` of each contrast."""
    return {
        "names": to_string_array(gene_sets.names),
        "n_listed": gene_sets.n_listed,
        "match_summary": gene_sets.match_summary,
        **{name: np.column_stack([table[name] for table in tables]) for name in SET_COLUMNS},
    }


class StoredGeneSets:
    """The tests of gene sets in `comparison`, as they were when it was computed."""

    def __init__(self, comparison: GroupComparison) -> None:
        if "gene_sets" not in comparison.record:
            raise InputError(
                t"adata.uns[{comparison.name!r}] has no gene sets. Pass {Parameter('gene_sets')} to "
                t"{comparison.tool_call}."
            )
        self.comparison = comparison
        self._table = comparison.record["gene_sets"]
        self.names = to_string_list(self._table["names"])
        self.match_summary = str(self._table["match_summary"])

    def __getitem__(self, column: str) -> Floats:
        """Return one of `SET_COLUMNS`, as sets x contrasts."""
        return np.asarray(self._table[column])

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each contrast and set."""
        n_contrasts = len(self.comparison.groups)
        values: dict[str, Any] = {"n_listed": np.tile(self._table["n_listed"], n_contrasts).astype(np.int64)}
        values |= {name: self[name].T.ravel() for name in SET_COLUMNS}
        values["n_genes"] = values["n_genes"].astype(np.int64)
        values["reason"] = pd.Categorical.from_codes(np.nan_to_num(values["reason"], nan=-1).astype(int), SET_REASONS)
        columns: dict[str, Any] = {"gene_set": np.tile(np.array(self.names, object), n_contrasts)}
        contrast_codes = np.repeat(np.arange(n_contrasts), len(self.names))
        part_names = ["group", *self.comparison.part_names[1:]]
        for name, *labels in zip(part_names, *self.comparison.group_parts, strict=True):
            is_reserved = name in columns or name in values
            categorical = pd.Categorical(labels, list(dict.fromkeys(labels)))
            columns[f"group_{name}" if is_reserved else name] = categorical[contrast_codes]
        return pd.DataFrame(columns | values)
