"""Adding the columns of the `--obs` file to `obs`, matched by barcode or, for a sample sheet, by sample."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._anndata.inputs.labels import normalize_labels
from ..._core.arrays import format_names
from ..._core.errors import InputError, Parameter
from ..._core.log import logger
from ..._measurement.count_validation import BARCODE
from .columns import find_invalid_number, is_consecutive, is_numeric, is_row_numbers, parse_column, parse_labels
from .text import read_rows

# Substitutions (pattern, replacement) that are tried in order, each on both the input's and the file's barcodes.
BARCODE_NORMALIZATIONS = (
    ("^$", ""),  # unchanged
    (r"^X(?=\d)|[^\w]", "."),  # as R rewrites column names
    (r"(?<=[ACGT]{8})[-._]\d+$", ""),  # without Cell Ranger's "-1"
)
# Different samples have a few barcodes in common by chance.
MIN_MATCH_FRACTION = 0.5
MAX_KEY_COLUMNS = 3
KEY_SEPARATOR = "\x1f"


@dataclass(frozen=True)
class _Join:
    """The key of each cell and of each row of the file, and the indices of the file's columns that the keys are in."""

    cell_keys: pd.Index
    row_keys: pd.Index
    key_indices: tuple[int, ...]
    obs_columns: tuple[str, ...] = ()  # empty if the keys are barcodes

    def count_matches(self) -> int:
        return int(self.row_keys.dropna().unique().isin(self.cell_keys.dropna()).sum())

    def has_enough_matches(self, row_count: int) -> bool:
        return self.count_matches() > MIN_MATCH_FRACTION * min(self.cell_keys.nunique(), row_count)


def add_labels(
    adata: AnnData,
    path: Path,
    label_columns: Collection[str],
    missing_labels: Collection[str],
    covariate_columns: Collection[str] = (),
) -> str:
    """Add the columns of `path` to `adata.obs`, and return a line for the summary.

    The `label_columns` are categorical even if their values are numbers. The `missing_labels` become NaN. The
    `covariate_columns` may be either, so a few invalid numbers in one are an error.
    """
    header, *rows = read_rows(path)
    table = pd.DataFrame([[field.strip() for field in row] for row in rows]).drop_duplicates()
    join = _find_join(adata.obs, header, table)
    table = _select_new_columns(adata.obs, header, table, join)
    for label in missing_labels:
        if not (table == label).any(axis=None):
            logger.warning("%r of --no-label does not occur in %s.", label, path.name)
    table = table[join.row_keys.isin(join.cell_keys.dropna())]
    if not join.obs_columns:
        table = _deduplicate_rows(table, join.cell_keys)
    for name in table:
        fields = table[name].mask(table[name].isin(missing_labels)).reindex(join.cell_keys)
        values = parse_labels(fields) if name in label_columns else parse_column(fields)
        if name in covariate_columns and name not in label_columns:
            _check_covariate(name, values)
        _set_obs_column(adata, name, values)
    return _describe_join(join, path)


def _select_new_columns(obs: pd.DataFrame, header: list[str], table: pd.DataFrame, join: _Join) -> pd.DataFrame:
    """Return the named columns of `table`, indexed by its keys. A sample's key is kept if `obs` lacks that name."""
    key_header = header[join.key_indices[0]]
    if key_header in obs.index or re.search(BARCODE, key_header):
        raise InputError(
            t"The first row is that of the cell {key_header!r}. Add a header that names the columns.", parameter="obs"
        )
    redundant_indices = [index for index in join.key_indices if not join.obs_columns or header[index] in obs]
    column_indices = [index for index, name in enumerate(header) if name and index not in redundant_indices]
    if not column_indices:
        raise InputError(t"There is no named column besides {key_header!r}.", parameter="obs")
    column_names = pd.Index(header)[column_indices]
    if column_names.has_duplicates:
        duplicate_names = column_names[column_names.duplicated()].unique()
        raise InputError(t"Several columns are named {format_names(duplicate_names)}. Rename them.", parameter="obs")
    return table[column_indices].set_axis(column_names, axis=1).set_axis(join.row_keys)


def _check_covariate(name: str, values: pd.Categorical | np.ndarray) -> None:
    if isinstance(values, pd.Categorical) and (value := find_invalid_number(values)) is not None:
        raise InputError(
            t"The column {name!r} has mostly numbers, but {value!r} is not an unambiguous number. Correct it, or pass "
            t"{Parameter('no_label', value)} if it means missing. If the values are labels, prefix them with text.",
            parameter="obs",
        )


def _describe_join(join: _Join, path: Path) -> str:
    matched_count = join.cell_keys.isin(join.row_keys.dropna()).sum()
    description = f"Labels: {path.name} has {matched_count:,} of the {len(join.cell_keys):,} cells"
    if join.obs_columns:
        description += f", by {format_names(join.obs_columns)}"
    if unmatched_count := join.row_keys.nunique() - join.count_matches():
        description += f"; {unmatched_count:,} of its {'rows' if join.obs_columns else 'barcodes'} are not in the input"
    return f"{description}."


def _find_join(obs: pd.DataFrame, header: list[str], table: pd.DataFrame) -> _Join:
    """Return the first join that matches most of the cells or most of the rows."""
    searches = [_iter_barcode_joins(obs.index, header, table), _iter_sample_joins(obs, header, table)]
    if is_numeric(obs.index).all():
        searches.reverse()  # any column of integers, such as ages, would match some of the cells' names
    max_matches = 0
    for search in searches:
        for join in search:
            if join.has_enough_matches(len(table)):
                return join
            max_matches = max(max_matches, join.count_matches())
    raise InputError(
        t"{max_matches:,} of the {len(table):,} rows name a cell of the input: the file starts with {table[0][0]!r}, "
        t"and the input with {obs.index[0]!r}. Pass this sample's labels under the input's barcodes, or as "
        t"{Parameter('obs')} a sample sheet with one row per label of an input column: {format_names(obs.columns)}.",
        parameter="obs",
    )


def _iter_barcode_joins(obs_names: pd.Index, header: list[str], table: pd.DataFrame) -> Iterator[_Join]:
    """Yield the joins on each column that could contain the cells' names, the best first."""
    row_number_indices = [index for index in table if is_row_numbers(header[index], table[index])]
    indices = [index for index in table if index not in row_number_indices]
    indices += [index for index in row_number_indices if obs_names.isin(table[index]).all()]
    if "0" in obs_names:  # numbers from 1 would match all cells but this one, each to its neighbour's row
        indices = [index for index in indices if not is_consecutive(table[index], 1)]
    for pattern, replacement in BARCODE_NORMALIZATIONS:
        cell_keys = obs_names.str.replace(pattern, replacement, regex=True)
        joins = [
            _Join(cell_keys, pd.Index(table[index]).str.replace(pattern, replacement, regex=True), (index,))
            for index in indices
        ]
        yield from sorted(joins, key=_Join.count_matches, reverse=True)


def _iter_sample_joins(obs: pd.DataFrame, header: list[str], table: pd.DataFrame) -> Iterator[_Join]:
    """Yield the joins on columns of `obs` whose values identify the rows: the fewest columns of the same names first.

    Columns of different names are joined only on text, because numbers match by chance.
    """
    shared_pairs = [(index, name) for index, name in enumerate(header) if name in obs]
    keys = [key for size in range(1, MAX_KEY_COLUMNS + 1) for key in combinations(shared_pairs, size)]
    text_indices = [index for index in table if header[index] not in obs and not is_numeric(table[index]).any()]
    text_names = obs.select_dtypes(exclude=["number", "bool"]).columns
    keys += [((index, name),) for index in text_indices for name in text_names]
    for key in keys:
        indices, names = zip(*key, strict=True)
        if table.duplicated(list(indices)).any():
            continue
        row_keys = _build_keys(table[list(indices)])
        if row_keys.dropna().is_unique:
            yield _Join(_build_keys(obs[list(names)]), row_keys, indices, names)


def _build_keys(columns: pd.DataFrame) -> pd.Index:
    """Concatenate the values of each row as text, or return null if one is missing. The float 3.0 becomes "3"."""
    first, *others = (normalize_labels(values.convert_dtypes().astype("str")) for _, values in columns.items())
    for values in others:
        first = first + KEY_SEPARATOR + values
    return pd.Index(first)


def _deduplicate_rows(table: pd.DataFrame, cell_names: pd.Index) -> pd.DataFrame:
    """Drop repeated rows. Raise InputError unless the remaining rows match `cell_names` one to one."""
    advice = t"If they are from several samples, give each cell the same suffix in both files."
    ambiguous_barcodes = cell_names[cell_names.duplicated() & cell_names.isin(table.index)]
    if len(ambiguous_barcodes):
        raise InputError(
            t"The barcode {ambiguous_barcodes[0]!r} matches several cells of the input. {advice}", parameter="input"
        )
    table = table[~table.reset_index(allow_duplicates=True).duplicated().to_numpy()]
    conflicting_barcodes = table.index[table.index.duplicated()]
    if len(conflicting_barcodes):
        raise InputError(
            t"The barcode {conflicting_barcodes[0]!r} has several rows, which differ. Keep one. {advice}",
            parameter="obs",
        )
    return table


def _set_obs_column(adata: AnnData, name: str, values: pd.Categorical | np.ndarray) -> None:
    if name in adata.obs and list(map(str, adata.obs[name])) != list(map(str, values)):
        logger.warning("The column %r of --obs replaces the input's.", name)
    adata.obs[name] = values
