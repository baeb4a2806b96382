"""Reading a text table of counts, with the genes in rows or in columns."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique
from scipy import sparse

from ..._anndata.inputs.genes import is_metadata_name
from ..._anndata.inputs.labels import is_missing_label
from ..._core.arrays import build_indptr
from ..._core.errors import InputError, Parameter
from ..._core.types import Bools
from ..._measurement.count_validation import BARCODE, ENSEMBL_ID, GENE_NAME
from .columns import ID_HEADER, SYMBOL_HEADER, is_numeric, is_row_numbers, parse_columns
from .table_metadata import extract_metadata
from .text import is_header, read_rows

GENE_AXES = ("rows", "columns")
# Headers of numeric columns that annotate genes. If the genes are in columns, the `HEADER_LIKE_GENES` are counts.
NUMERIC_ANNOTATION_HEADER = rf"{ID_HEADER}|chr|chromosome|start|end|(?:gene[ ._]?)?length"
HEADER_LIKE_GENES = ("IDS", "Ids", "ids")
MIN_GENE_NAME_MATCHES = 3
# A column with more repeated values does not name the rows.
MAX_DUPLICATE_NAME_FRACTION = 0.25
# Numeric ids exceed the counts of any other column by this factor.
MIN_ID_MAGNITUDE_RATIO = 10
THOUSANDS_WITH_POINT = re.compile(r"[1-9]\d{0,2}\.\d{3}")


def read_count_table(path: Path, genes_in: str | None) -> AnnData:
    """Read the table row by row into a sparse matrix. Columns of text or of metadata become annotations of the rows."""
    rows = read_rows(path)
    header = pd.Index(next(rows))
    first_row = next(rows)
    # Whether these columns contain counts depends on the orientation, so they are first read as text.
    is_gene_annotation = np.array(header.str.fullmatch(NUMERIC_ANNOTATION_HEADER, case=False))
    is_cell_annotation = is_metadata_name(header)
    if is_cell_annotation.mean() > 1 / 2 and genes_in != "columns":  # more likely the names of cells
        is_cell_annotation[:] = False
    is_parsed = is_numeric(first_row) & ~is_gene_annotation & ~is_cell_annotation
    is_parsed[0] = False
    _check_header(header, is_parsed)
    counts, text = _parse_rows(chain([first_row], rows), header[is_parsed], is_parsed)
    if not is_parsed.any():
        raise InputError(
            t"None of the {len(header):,} columns contains counts: the first row below the header has text in each. "
            t"Keep one header row, and replace any decimal commas with points.",
            parameter="input",
        )

    # A mostly numeric column contains counts even if its first value is missing, which is then reported.
    is_count_column = is_parsed.copy()
    is_count_column[~is_parsed] = [is_numeric(text[index]).mean() > 1 / 2 for index in text]
    if is_gene_annotation[0] or is_cell_annotation[0] or _are_numeric_names(header[0], text[0], counts):
        is_count_column[0] = False
    if (text.loc[:, ~is_count_column[~is_parsed]] == "").all(axis=None):
        raise _create_missing_names_error("column")
    genes_in = genes_in or _infer_gene_axis(text, header[is_parsed])
    if genes_in == "rows":
        is_count_column &= ~is_gene_annotation
    else:
        is_count_column &= ~is_cell_annotation & ~(is_gene_annotation & ~header.isin(HEADER_LIKE_GENES))
    annotations = _clean_annotations(text.loc[:, ~is_count_column[~is_parsed]], header[~is_count_column])
    if (is_count_column != is_parsed).any():
        count_fields = text.loc[:, is_count_column[~is_parsed]].set_axis(annotations.iloc[:, 0])
        counts = _insert_columns(counts, count_fields, header[is_count_column], ~is_parsed[is_count_column])

    column_names = pd.DataFrame(index=header[is_count_column])
    if genes_in == "rows":
        adata = AnnData(counts.T.tocsr(), obs=column_names, var=_build_var(annotations))
    else:
        adata = AnnData(counts, obs=_build_obs(annotations), var=column_names)
    adata.var_names_make_unique()
    return extract_metadata(adata)


def _check_header(header: pd.Index, is_count_column: Bools) -> None:
    if is_numeric(header[1:]).mean() > 1 / 2 and _has_many_duplicates(header[1:]):
        raise _create_missing_names_error("row")
    if "" in (names := header[is_count_column]):
        raise InputError(
            t"A column of counts has no name: column {names.tolist().index('') + 1} of the counts. "
            t"Check that each name in the header is above its column.",
            parameter="input",
        )


def _insert_columns(
    counts: sparse.csr_matrix, fields: pd.DataFrame, column_names: pd.Index, is_inserted: Bools
) -> sparse.csr_matrix:
    """Return a matrix of `column_names`, whose columns are parsed from `fields` where `is_inserted`."""
    rows = map(list, fields.itertuples(name=None))  # each starts with the row's name
    inserted_counts, _ = _parse_rows(rows, column_names[is_inserted], np.arange(fields.shape[1] + 1) > 0)
    column_order = np.argsort(np.argsort(is_inserted, kind="stable"))
    return sparse.hstack([counts, inserted_counts], format="csr")[:, column_order].sorted_indices()


def _has_many_duplicates(names: pd.Index | pd.Series) -> bool:
    return bool(names.duplicated().mean() > MAX_DUPLICATE_NAME_FRACTION)


def _are_numeric_names(header: str, fields: pd.Series, counts: sparse.csr_matrix) -> bool:
    """Whether a numeric first column contains ids or row numbers, and not counts like the other columns."""
    if _has_many_duplicates(fields):
        return False
    numbers = pd.to_numeric(fields, errors="coerce")
    is_large = numbers.sum() > MIN_ID_MAGNITUDE_RATIO * counts.sum(axis=0).max()
    return is_header([header]) or (numbers.is_unique and numbers.is_monotonic_increasing) or bool(is_large)


def _create_missing_names_error(axis_name: str) -> InputError:
    return InputError(
        t"The first {axis_name} contains counts. The first row and the first column must contain names.",
        parameter="input",
    )


def _parse_rows(
    rows: Iterator[list[str]], column_names: pd.Index, is_count_column: Bools
) -> tuple[sparse.csr_matrix, pd.DataFrame]:
    """Return the counts, whose columns are `column_names`, and the other columns as text."""
    annotation_rows = []
    indices_by_row = []
    values_by_row = []
    ambiguous_fields: list[str] | None = []  # None once a field shows that the point is a decimal point
    for row in rows:
        fields = np.array(row, dtype=object)
        count_fields = fields[is_count_column]
        annotation_rows.append([field.strip() for field in fields[~is_count_column]])
        indices = np.flatnonzero(count_fields != "0")  # much faster than parsing the zeros
        if ambiguous_fields is not None and "." in "".join(count_fields[indices]):
            ambiguous_fields += [field for field in count_fields[indices] if "." in field]
            if not all(map(THOUSANDS_WITH_POINT.fullmatch, ambiguous_fields[-len(indices) :])):
                ambiguous_fields = None
        try:
            values = count_fields[indices].astype(np.float32)
        except ValueError:
            invalid_index = is_numeric(count_fields.tolist()).argmin()
            raise _create_invalid_count_error(
                count_fields[invalid_index], row[0], column_names[invalid_index]
            ) from None
        indices_by_row.append(indices[values != 0].astype(np.int32))
        values_by_row.append(values[values != 0])
    if ambiguous_fields:
        raise InputError(
            t"Every value with a point may have a thousands separator, such as {ambiguous_fields[0]!r}. "
            t"Save the table without thousands separators.",
            parameter="input",
        )
    indptr = build_indptr([len(values) for values in values_by_row])
    shape = (len(annotation_rows), len(column_names))
    counts = sparse.csr_matrix((np.concatenate(values_by_row), np.concatenate(indices_by_row), indptr), shape)
    return counts, pd.DataFrame(annotation_rows)


def _create_invalid_count_error(field: str, row_name: str, column_name: str) -> InputError:
    return InputError(
        t"Row {row_name!r} has {field!r} in column {column_name!r}, which is not a count. Correct or remove it.",
        parameter="input",
    )


def _clean_annotations(annotations: pd.DataFrame, headers: pd.Index) -> pd.DataFrame:
    """Name the text columns by `headers`, and drop those that are empty or contain only row numbers."""
    has_values = (annotations != "").any().to_numpy()
    annotations = annotations.loc[:, has_values]
    headers = headers[has_values]
    unique_headers = make_index_unique(pd.Index([header or "label" for header in headers]))
    annotations = annotations.set_axis(unique_headers, axis=1)
    has_row_numbers = len(headers) > 1 and is_row_numbers(headers[0], annotations.iloc[:, 0])
    return annotations.iloc[:, 1:] if has_row_numbers else annotations


def _infer_gene_axis(annotations: pd.DataFrame, column_names: pd.Index) -> str:
    """Infer from the names whether genes are in "rows" or "columns". Either axis can be the longer one."""
    row_name_candidates = [pd.Index(fields) for _, fields in annotations.items()]
    has_genes_in_rows = any(map(_are_gene_names, row_name_candidates)) or _are_barcodes(column_names)
    has_genes_in_columns = _are_gene_names(column_names) or any(map(_are_barcodes, row_name_candidates))
    if has_genes_in_rows == has_genes_in_columns:
        raise InputError(
            t"Cannot infer the orientation from the names: the first row is {row_name_candidates[0][0]!r}, and the "
            t"first column is {column_names[0]!r}. "
            t"Pass {Parameter('genes_in', 'rows')} or {Parameter('genes_in', 'columns')}."
        )
    return "rows" if has_genes_in_rows else "columns"


def _are_gene_names(names: pd.Index) -> bool:
    return bool(names.unique().str.match(GENE_NAME).sum() >= MIN_GENE_NAME_MATCHES)


def _are_barcodes(names: pd.Index) -> bool:
    return bool(names.str.contains(BARCODE).mean() > 1 / 2)


def _build_obs(annotations: pd.DataFrame) -> pd.DataFrame:
    """Index the cells by a column of distinct text, or else by the leading columns that together identify them."""
    for name, fields in annotations.items():
        if not _has_many_duplicates(fields) and not is_numeric(fields).all():
            return parse_columns(annotations.drop(columns=name)).set_axis(pd.Index(fields.tolist()))
    cell_names = annotations.iloc[:, 0]
    for _, fields in annotations.iloc[:, 1:].items():
        if cell_names.is_unique:
            break
        cell_names = cell_names + "_" + fields
    return parse_columns(annotations).set_axis(pd.Index(cell_names.tolist()))


def _build_var(annotations: pd.DataFrame) -> pd.DataFrame:
    """Index the genes as for a 10x directory: by symbol, with the ids in the column `gene_ids`."""
    headers = annotations.columns
    id_columns = [header for header in headers if annotations[header].str.match(ENSEMBL_ID).any()]
    id_columns += list(headers[headers.str.fullmatch(ID_HEADER, case=False)])
    symbol_columns = [
        header for header in headers[headers.str.fullmatch(SYMBOL_HEADER, case=False)] if header not in id_columns
    ]
    gene_names = annotations[id_columns[0]] if id_columns and symbol_columns else annotations.iloc[:, 0]
    if symbol_columns:
        symbols = annotations[symbol_columns[0]]
        gene_names = symbols.mask(is_missing_label(symbols), gene_names)
    if len(headers) == 1:
        var = annotations.iloc[:, :0]
    else:
        var = annotations.assign(gene_ids=annotations[id_columns[0]]) if id_columns else annotations
    return var.set_axis(pd.Index(gene_names.tolist()))
