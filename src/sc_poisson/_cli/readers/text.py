"""Reading the rows of a delimited text file."""

import csv
import gzip
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice, pairwise
from pathlib import Path
from statistics import median_high, mode

from ..._core.errors import InputError

TEXT_SUFFIXES = (".tsv", ".csv", ".txt")
# In order of preference: a spreadsheet quotes a comma only if the comma is its delimiter.
DELIMITERS = "\t;, "
# The delimiter and the header are inferred from this many non-empty lines.
SAMPLED_LINE_COUNT = 60
QUOTED_TEXT = r'"[^"]*"'
EXCEL_DELIMITER_LINE = r'"?sep=(.)"?\s*'
# The usual headers of a column of names, and the defaults of R and pandas.
NAME_HEADER = re.compile(
    r"(?:(?:cell|gene|feature|sample|donor|patient|barcode|ensembl|entrez|symbol|name|id|index|bc|wells?)s?[ ._]?)*"
    r"|x|v1|unnamed: 0",
    re.IGNORECASE,
)
MAX_DISPLAYED_NAME_LENGTH = 80


def is_text_table(path: Path) -> bool:
    """Whether `path` has the suffix of a delimited text file, gzipped or not."""
    return path.name.lower().removesuffix(".gz").endswith(TEXT_SUFFIXES)


def is_header(row: list[str]) -> bool:
    """Whether `row` starts with a header for a column of names, which may be empty."""
    return bool(NAME_HEADER.fullmatch(row[0].strip().removeprefix("#")))


def read_rows(path: Path) -> Iterator[list[str]]:
    """Yield the header and then the non-empty rows, which all have the same length. Lines above the header are skipped.

    `pandas.read_csv` would rename duplicate columns, pad short rows, and infer the delimiter from the first line.
    """
    with _open_lines(path) as lines:
        sample = list(islice(lines, SAMPLED_LINE_COUNT))
        if sample and (declaration := re.fullmatch(EXCEL_DELIMITER_LINE, sample[0])):
            delimiter = declaration[1]
            del sample[0]
        else:
            delimiter = _infer_delimiter(sample)
        sample_rows = [next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in sample]
        table_lines = chain(sample[_find_header_index(sample_rows) :], lines)
        rows = csv.reader(table_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        yield from _validate_row_lengths(rows, delimiter)


def read_name_rows(path: Path) -> list[list[str]]:
    """Read a list of cells or genes, which may have one column and no header. Its suffix gives the delimiter."""
    with _open_lines(path) as lines:
        return list(csv.reader(lines, delimiter="," if ".csv" in path.suffixes else "\t"))


@contextmanager
def _open_lines(path: Path) -> Iterator[Iterator[str]]:
    """Yield the non-empty lines, and convert the errors of decoding and parsing them to InputError."""
    open_file = gzip.open if path.suffix.lower() == ".gz" else open
    with open_file(path, "rt", encoding="utf-8-sig", newline="") as file:
        try:
            yield (line for line in file if line.strip(DELIMITERS + '"\r\n'))
        except UnicodeDecodeError as error:
            raise InputError(
                t'The file is not UTF-8 text ({error.reason}). In a spreadsheet, save it as "CSV UTF-8".'
            ) from error
        except csv.Error as error:
            raise InputError(
                t"The file is not a table delimited by commas, semicolons, tabs or spaces ({error})."
            ) from error


def _infer_delimiter(lines: list[str]) -> str:
    """Return the delimiter that splits the most lines alike. `csv.Sniffer` is misled by titles and by R's header."""
    unquoted_lines = [re.sub(QUOTED_TEXT, "", line) for line in lines]
    unquoted_lines = [line for line in unquoted_lines if not line.startswith("#")] or unquoted_lines
    scores = {}
    for delimiter in DELIMITERS:
        line_counts = Counter(line.count(delimiter) for line in unquoted_lines if delimiter in line)
        # R's header is one field short.
        score = max((line_counts[count] + line_counts[count - 1] for count in line_counts), default=0)
        scores[delimiter] = score / 2 if delimiter == " " else score  # labels often contain spaces
    if not any(scores.values()):
        raise csv.Error("no line contains a delimiter")
    return max(scores, key=scores.__getitem__)


def _find_header_index(rows: list[list[str]]) -> int:
    """Return the index of the first of `rows` that is neither a comment nor a title."""
    if not rows:
        raise csv.Error("the file is empty")
    body = rows[len(rows) // 2 :]
    row_length = mode(map(len, body))
    used_length = median_high(map(_get_used_length, body))
    for index, (row, next_row) in enumerate(pairwise(rows)):
        is_irregular = len(row) != row_length or "" in row[1:used_length]
        is_comment = row[0].startswith("#")
        precedes_header = is_header(next_row) or next_row[0].startswith("#") or len(next_row) < row_length
        is_r_header = len(row) + 1 == len(next_row) == row_length
        is_title = _get_used_length(row) <= used_length / 2 and not is_r_header
        # No single sign suffices: a header may start with "#", and R's is one field short.
        if not (is_title or is_irregular + is_comment + precedes_header >= 2):
            return index
    return len(rows) - 1


def _get_used_length(row: list[str]) -> int:
    """Return the length of `row` without its trailing empty fields, with which a spreadsheet pads a title."""
    return next((len(row) - index for index, field in enumerate(reversed(row)) if field.strip()), 0)


def _validate_row_lengths(rows: Iterator[list[str]], delimiter: str) -> Iterator[list[str]]:
    """Yield the header and the other `rows`, and raise InputError at the first row of another length."""
    header = [name.strip() for name in next(rows)]
    first_row = next(rows, None)
    if first_row is None:
        raise InputError(t"The file has a header of {len(header):,} fields and no other rows.")
    if len(first_row) == len(header) + 1:  # R writes no header field for the column of row names
        if header[-1] and not first_row[-1]:
            raise InputError(
                t"The header has {len(header):,} fields, and the next row has {len(first_row):,}, of which the last "
                t"is empty, so each name could belong to either of two columns. Add {delimiter!r} to the header, at "
                t"the end that lacks a name."
            )
        header.insert(0, "")
    yield header
    for row in chain([first_row], rows):
        if len(row) != len(header):
            raise InputError(
                t"The row of {row[0][:MAX_DISPLAYED_NAME_LENGTH]!r} has {len(row):,} fields, and the header has "
                t"{len(header):,}, with the delimiter {delimiter!r}."
            )
        yield row
