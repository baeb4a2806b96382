"""What the text columns of a table contain: names, row numbers, numbers or labels."""

import re

import numpy as np
import pandas as pd
from natsort import natsorted, ns

from ..._anndata.inputs.labels import is_missing_label, normalize_labels
from ..._core.types import Bools

# Headers of the columns that name genes.
SYMBOL_HEADER = (
    r"(?:gene|hgnc|mgi)?[ ._]?symbols?|(?:external_)?(?:gene|feature)(?:[ ._]short)?[ ._]?names?|names?|genes?"
)
ID_HEADER = r"(?:(?:entrez|ensembl)?[ ._]?(?:gene|feature)?[ ._]?ids?|entrez|ensembl)"
# What R, readr and pandas call a column that had no name.
UNNAMED_HEADER = r"|X|V1|\.\.\.1|Unnamed: 0|index|row"
# As in the batches "1", "2", "3" and "3b".
MAX_NUMERIC_LABELS = 3
LEADING_ZERO = r"0\d"
DECIMAL_COMMA_NUMBER = r"[-+]?\d+(?:,\d+)?(?:[eE][-+]?\d+)?"
# "1,234" could have a decimal comma or a thousands separator.
GROUPED_INTEGER = r"[-+]?(?:\d+|[1-9]\d{0,2}(?:,\d{3})+)"


def is_numeric(fields: list[str] | pd.Index | pd.Series) -> Bools:
    """Return which of `fields` are numbers."""
    return np.array(pd.to_numeric(pd.Series(fields, dtype=object), errors="coerce").notna())


def is_consecutive(fields: pd.Series, start: int) -> bool:
    """Whether `fields` are the integers from `start`, in any order."""
    return set(fields) == set(map(str, range(start, start + len(fields))))


def is_row_numbers(header: str, fields: pd.Series) -> bool:
    """Whether a column is the row numbers that R or pandas writes."""
    return bool(re.fullmatch(UNNAMED_HEADER, header)) and (is_consecutive(fields, 0) or is_consecutive(fields, 1))


def parse_labels(fields: pd.Series) -> pd.Categorical:
    """Return the labels in natural order: "Cluster 2" before "Cluster 10". PRESORT orders "02" and "2"."""
    # "NA" is kept as written, so that the tool that treats it as missing can report it.
    labels = normalize_labels(fields).fillna(fields).mask(fields == "")
    return pd.Categorical(labels, natsorted(set(labels.dropna()), alg=ns.PRESORT))


def parse_column(fields: pd.Series) -> pd.Categorical | np.ndarray:
    """Return numbers if the conversion is lossless and unambiguous, and otherwise labels."""
    labels = pd.Categorical(normalize_labels(fields))
    levels = labels.categories.astype(str)
    if levels.str.fullmatch(DECIMAL_COMMA_NUMBER).all() and not levels.str.fullmatch(GROUPED_INTEGER).all():
        levels = levels.str.replace(",", ".")
    if not is_numeric(levels).all() or levels.str.match(LEADING_ZERO).any():
        return parse_labels(fields)
    return pd.api.extensions.take(pd.to_numeric(levels.to_numpy(object)), labels.codes, allow_fill=True)


def find_invalid_number(labels: pd.Categorical) -> str | None:
    """Return a value that prevented `parse_column` from converting a column of mostly numbers, if it is one."""
    levels = labels.categories[~is_missing_label(pd.Series(labels.categories))]
    is_invalid = ~is_numeric(levels)
    number_count = np.count_nonzero(~is_invalid | levels.str.fullmatch(DECIMAL_COMMA_NUMBER))
    is_mostly_numeric = number_count > max(MAX_NUMERIC_LABELS, len(levels) / 2)
    return str(levels[is_invalid][0]) if is_mostly_numeric and is_invalid.any() else None


def parse_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Apply `parse_column` to each column of `table`."""
    return pd.DataFrame({name: parse_column(fields) for name, fields in table.items()}, index=table.index)
