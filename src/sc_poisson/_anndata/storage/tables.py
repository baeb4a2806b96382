"""Results for each gene and group, stored as a genes x (group, column) array in `varm`.

A table of a minority of the genes in several groups is *compact*: its rows are in the record, followed by one row of
NaN for all other genes, and the array in `varm` has only each gene's row index.

Group labels are values in `uns`, never keys, so that any label can be saved.
"""

from collections.abc import Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._core.arrays import as_list, format_names, to_string_array, to_string_list
from ..._core.errors import InputError, Parameter
from ..._core.types import Floats, Ints
from ..._measurement.bias import Factor
from ..inputs.design import format_group_label
from ..inputs.genes import get_gene_names
from .keys import ResultKey
from .records import StoredResult


def _is_compact(n_selected: int, n_vars: int, n_groups: int) -> bool:
    return n_groups > 1 and 2 * n_selected < n_vars


def assign_gene_rows(genes: Ints, n_vars: int, n_groups: int) -> Ints:
    """Return each gene's row in a table of the selected `genes`."""
    if not _is_compact(len(genes), n_vars, n_groups):
        return np.arange(n_vars)
    gene_rows = np.full(n_vars, len(genes))
    gene_rows[genes] = np.arange(len(genes))
    return gene_rows


def pack_table(
    columns: Mapping[str, Floats], groups: Factor, genes: Ints, n_vars: int, unit_rows: Ints | None = None
) -> tuple[Floats, dict[str, Any]]:
    """Return the array for `varm`, and its schema: the fields of the record that are needed to read it.

    A unit is one of `genes` in one of `groups`. `unit_rows` maps units to rows of `columns`; by default, one to one.
    """
    n_rows = next(iter(columns.values())).size
    n_groups = len(groups.labels)
    # An extra row of NaN serves all genes that were not selected.
    rows = np.empty((n_rows + 1, len(columns)))
    np.stack([values.ravel() for values in columns.values()], axis=1, out=rows[:n_rows])
    rows[n_rows] = np.nan
    gene_rows = assign_gene_rows(genes, n_vars, n_groups)
    row_indices = np.full((gene_rows.max() + 1, n_groups), n_rows)
    row_indices[gene_rows[genes]] = (np.arange(n_rows) if unit_rows is None else unit_rows).reshape(-1, n_groups)
    table = rows.take(row_indices, axis=0).reshape(len(row_indices), -1)
    schema = {
        "columns": to_string_array(list(columns)),
        "groups": to_string_array(groups.labels),
        "group_parts": to_string_array(list(chain(*groups.label_parts))),
    }
    if _is_compact(len(genes), n_vars, n_groups):
        return gene_rows[:, None].astype(np.float64), {**schema, "rows": table}
    return table, schema


class StoredTable(StoredResult):
    """A tool's table, for the AnnData's current genes."""

    def __init__(self, adata: AnnData, tool: str, result_key: ResultKey) -> None:
        super().__init__(adata, tool, result_key)
        self.check_fingerprints()
        self.columns = to_string_list(self.record["columns"])
        self.groups = to_string_list(self.record["groups"])
        self.is_grouped = bool(as_list(result_key.groupby))
        self.is_compact = "rows" in self.record

    @cached_property
    def _values(self) -> Floats:
        """The table as rows x groups x columns."""
        table = np.asarray(self.record["rows"] if self.is_compact else self.read_array("varm", self.name))
        return table.reshape(len(table), len(self.groups), len(self.columns))

    @cached_property
    def gene_rows(self) -> Ints:
        """Each gene's row in the table."""
        if self.is_compact:
            return np.asarray(self.read_array("varm", self.name))[:, 0].astype(np.int64)
        return np.arange(self.adata.n_vars)

    def __getitem__(self, column: str) -> Floats:
        """Return one column, as genes x groups. It has every gene, so prefer `read_values` for a selection."""
        values = self._values[:, :, self.columns.index(column)]
        return values[self.gene_rows] if self.is_compact else values

    def read_values(self, column: str, genes: int | Ints, groups: int | list[int] | Ints | slice = slice(None)) -> Any:
        """Return `self[column][genes, groups]`, without allocating the values of other genes."""
        return self._values[:, :, self.columns.index(column)][self.gene_rows[genes], groups]

    @cached_property
    def fitted_genes(self) -> Ints:
        """The indices of the selected genes."""
        return np.flatnonzero(~np.isnan(self._values[:, 0]).all(axis=1)[self.gene_rows])

    def get_group_index(self, group: Any) -> int:
        """Return the index of `group`, which is a label, or a tuple with a label for each `groupby` column."""
        if not self.is_grouped and group is None:
            return 0
        label = format_group_label(group, self.groups)
        if label not in self.groups or group is None:
            raise InputError(t"{Parameter('group')} must be one of {format_names(self.groups)}, not {group!r}.")
        return self.groups.index(label)

    @property
    def part_names(self) -> list[str]:
        """The names of the parts of a group's label."""
        return as_list(self.result_key.groupby)

    @property
    def group_parts(self) -> list[list[str]]:
        """The parts of each group's label, or only its complete label if no parts are stored."""
        parts = to_string_list(self.record["group_parts"]) if len(self.part_names) > 1 else []
        return np.array(parts or self.groups, object).reshape(len(self.groups), -1).tolist()

    def to_frame(self, gene_symbols: str | None) -> pd.DataFrame:
        """Return a DataFrame with a row for each selected gene and group."""
        genes = self.fitted_genes
        n_groups = len(self.groups)
        frame = pd.DataFrame(self._values[self.gene_rows[genes]].reshape(-1, len(self.columns)), columns=self.columns)
        group_codes = np.tile(range(n_groups), len(genes))
        group_parts = self.group_parts
        if len(group_parts[0]) > 1:
            for index, (name, *labels) in enumerate(zip(self.part_names, *group_parts, strict=False)):
                is_reserved = name in ("gene", "group", *frame.columns)
                frame.insert(index, f"group_{name}" if is_reserved else name, pd.Categorical(labels)[group_codes])
        if self.part_names:
            frame.insert(0, "group", pd.Categorical.from_codes(group_codes, self.groups))
        frame.insert(0, "gene", np.repeat(get_gene_names(self.adata, gene_symbols).to_numpy()[genes], n_groups))
        return frame
