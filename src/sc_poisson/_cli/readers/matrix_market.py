"""Reading a Matrix Market file, and the files that name its cells and genes."""

import gzip
import shutil
from io import BytesIO
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import io, sparse

from ..._anndata.inputs.genes import GENE_TYPES
from ..._core.errors import InputError
from ..._core.log import logger
from ..errors import add_error_context
from .columns import ID_HEADER, SYMBOL_HEADER, is_row_numbers, parse_columns
from .layouts import MatrixMarketFiles
from .text import is_header, read_name_rows

# In its USA mode, alevin-fry writes a block of columns for the spliced, the unspliced and the ambiguous molecules.
USA_SUFFIXES = ("-S", "-U", "-A")


class NoCellsError(InputError):
    """A matrix without cells, which Cell Ranger multi writes for a sample that had none assigned."""


def check_has_cells(cell_count: int) -> None:
    """Raise NoCellsError if `cell_count` is 0."""
    if not cell_count:
        raise NoCellsError("The matrix has no cells. Pass another sample.", parameter="input")


def read_matrix_market(files: MatrixMarketFiles) -> AnnData:
    """Read the matrix and its names. Scanpy's reader accepts only Cell Ranger's file names."""
    with add_error_context(files.matrix):
        matrix = io.mmread(_read_sanitized_mtx(files.matrix), spmatrix=False)
    if files.genes_in == "rows":
        matrix = matrix.T
    check_has_cells(matrix.shape[0])
    cells = _read_names(files.cells, matrix.shape)
    genes = _read_names(files.genes, matrix.shape)
    if matrix.shape != (len(cells), len(genes)) == matrix.shape[::-1]:
        matrix = matrix.T
    _check_name_count(cells, files.cells, files.matrix, matrix.shape[0], "cells")
    _check_name_count(genes, files.genes, files.matrix, matrix.shape[1], "genes")
    if files.symbols:
        symbols = _read_names(files.symbols, matrix.shape)
        _check_name_count(symbols, files.symbols, files.matrix, matrix.shape[1], "genes")
        genes = pd.concat([genes, symbols], axis=1, ignore_index=True)
    obs = parse_columns(cells.iloc[:, 1:].rename(columns=str)).set_axis(pd.Index(cells.iloc[:, 0].tolist()))
    adata = _sum_usa_columns(AnnData(sparse.csr_matrix(matrix, dtype="float32"), obs=obs, var=_build_var(genes)))
    adata.var_names_make_unique()
    return adata


def _read_sanitized_mtx(matrix_path: Path) -> BytesIO:
    """Buffer the file for SciPy's parser, which crashes the process on NUL bytes and some unterminated last lines."""
    buffer = BytesIO()
    with gzip.open(matrix_path) if matrix_path.suffix == ".gz" else matrix_path.open("rb") as file:
        shutil.copyfileobj(file, buffer)
    if (offset := buffer.getvalue().find(b"\0")) >= 0:
        raise InputError(
            t"The file has a NUL byte at offset {offset:,}, so it is corrupt or binary.", parameter="input"
        )
    buffer.write(b"\n")
    buffer.seek(0)
    return buffer


def _read_names(path: Path, matrix_shape: tuple[int, int]) -> pd.DataFrame:
    """Read a table of cells or genes as text. Without a header, its columns are numbered."""
    with add_error_context(path):
        rows = read_name_rows(path)
        # The line count alone is no evidence: a file of another matrix could have one name more.
        if len(rows) - 1 not in matrix_shape or not _has_header(rows):
            return pd.DataFrame(rows, dtype=str).fillna("")
        table = pd.DataFrame(rows[1:], columns=[""] * (len(rows[-1]) - len(rows[0])) + rows[0], dtype=str).fillna("")
    return table.iloc[:, 1:] if table.shape[1] > 1 and is_row_numbers(table.columns[0], table.iloc[:, 0]) else table


def _has_header(rows: list[list[str]]) -> bool:
    """Whether the first row is a usual header, the column numbers of pandas, or one field short as in R."""
    return is_header(rows[0]) or rows[0][0] == "0" or len(rows[0]) < len(rows[-1])


def _check_name_count(table: pd.DataFrame, path: Path, matrix_path: Path, expected: int, axis_name: str) -> None:
    if len(table) != expected:
        advice = " If the first line is a header, remove it." if len(table) == expected + 1 else ""
        with add_error_context(path):
            raise InputError(
                t"The file has {len(table):,} lines, but {matrix_path.name} has {expected:,} {axis_name}.{advice}",
                parameter="input",
            )


def _build_var(genes: pd.DataFrame) -> pd.DataFrame:
    """Index the genes by name. Unless a header says otherwise, the columns are the id, the name and the type."""
    headers = genes.columns.astype(str)
    is_type = genes.apply(lambda column: column.str.lower().isin(GENE_TYPES).any()).to_numpy()
    is_type = is_type | (genes.columns == 2)
    name_indices = np.flatnonzero(~is_type)
    id_index = [*np.flatnonzero(headers.str.fullmatch(ID_HEADER, case=False)), name_indices[0]][0]
    other_indices = [index for index in name_indices if index != id_index]
    symbol_indices = np.intersect1d(other_indices, np.flatnonzero(headers.str.fullmatch(SYMBOL_HEADER, case=False)))
    symbol_index = int([*symbol_indices, *other_indices, id_index][0])
    ids = genes.iloc[:, id_index]
    names = genes.iloc[:, symbol_index]
    columns = {} if symbol_index == id_index else {"gene_ids": ids}
    if is_type.any():
        columns["feature_types"] = genes.iloc[:, is_type.argmax()]
    is_other_column = ~is_type & ~np.isin(np.arange(len(headers)), [id_index, symbol_index])
    columns |= {name: fields for name, fields in genes.loc[:, is_other_column].items() if isinstance(name, str)}
    return pd.DataFrame(columns, index=genes.index).set_axis(pd.Index(names.mask(names == "", ids).tolist()))


def _sum_usa_columns(adata: AnnData) -> AnnData:
    """Sum the three columns of each gene, if the matrix has the blocks of `USA_SUFFIXES`."""
    gene_count, remainder = divmod(adata.n_vars, len(USA_SUFFIXES))
    if remainder or not gene_count:
        return adata
    names = adata.var_names[gene_count : 2 * gene_count].str.removesuffix(USA_SUFFIXES[1])
    spliced_names = adata.var_names[:gene_count]
    other_names = (names + USA_SUFFIXES[1]).append(names + USA_SUFFIXES[2])
    has_spliced_block = spliced_names.equals(names) or spliced_names.equals(names + USA_SUFFIXES[0])
    if not (has_spliced_block and adata.var_names[gene_count:].equals(other_names)):
        return adata
    logger.info("summing the spliced, unspliced and ambiguous counts of each gene")
    summation = sparse.vstack([sparse.eye(gene_count, dtype="float32")] * len(USA_SUFFIXES), format="csr")
    counts = (adata.X @ summation).sorted_indices()
    return AnnData(counts, obs=adata.obs, var=cast(pd.DataFrame, adata.var).iloc[:gene_count].set_axis(names))
