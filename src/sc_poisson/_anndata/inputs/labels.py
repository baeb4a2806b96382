"""Which labels are missing values, and which are variant spellings of one label."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..._core.types import Bools

# R stores NA in an integer vector as the minimum of int32, and some converters keep that number.
R_INTEGER_NA = -(2**31)
# What R, pandas and spreadsheets write for a missing value. "none", "null", "Na" and "-" can name a treatment or a
# genotype, so they are labels.
MISSING_LABELS = frozenset(
    {"", "NA", "N/A", "n/a", "<NA>", "nan", "NaN", "NaT", "#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NAME?"}
    | {str(R_INTEGER_NA), str(float(R_INTEGER_NA))}
)


def is_missing_label(labels: pd.Series) -> Bools:
    """Return which of `labels`, of any dtype, are null or are another program's notation for a missing value."""
    if pd.api.types.is_numeric_dtype(labels):
        values = labels.to_numpy(np.float64, na_value=np.nan)
        return np.isnan(values) | (values == R_INTEGER_NA)
    codes, levels = pd.factorize(labels)
    return np.array([*(normalize_text(str(level)) in MISSING_LABELS for level in levels), True])[codes]


def normalize_labels(labels: pd.Series) -> pd.Series:
    """Return `labels` with missing values as null, and one spelling for labels that are displayed identically.

    Case is preserved, because it can distinguish labels, as in the genotypes "Aa" and "aa".
    """
    is_missing = is_missing_label(labels)
    if pd.api.types.is_numeric_dtype(labels):
        return labels.mask(is_missing) if is_missing.any() else labels
    return _map_levels(labels, normalize_text).mask(is_missing)


def normalize_text(text: str) -> str:
    """Compose accents, remove invisible characters and outer whitespace, and replace inner whitespace by one space."""
    if not text.isascii():
        visible = (character for character in text if unicodedata.category(character) != "Cf")
        text = unicodedata.normalize("NFC", "".join(visible))
    return " ".join(text.split())


def get_look_alike_key(label: str) -> str:
    """Return a key that is equal for labels that look alike: those that differ only in case or Unicode form."""
    return unicodedata.normalize("NFKC", normalize_text(label)).casefold()


def find_label(label: str, candidates: Sequence[str]) -> int | None:
    """Return the index of `label` in `candidates`, or else of the only candidate with its spelling or numeric value."""
    if label in candidates:
        return candidates.index(label)
    key = _get_lookup_key(label)
    matches = [index for index, candidate in enumerate(candidates) if _get_lookup_key(candidate) == key]
    return matches[0] if len(matches) == 1 else None


def _get_lookup_key(label: str) -> str:
    """Normalise `label`, and remove the ".0" of integers that were stored as floats."""
    return re.sub(r"(?<!\S)(-?\d+)\.0(?!\S)", r"\1", normalize_text(label))


def _map_levels(labels: pd.Series, function: Callable[[str], str]) -> pd.Series:
    """Apply `function` once to each distinct string. A categorical remains one, in the same order."""
    is_categorical = isinstance(labels.dtype, pd.CategoricalDtype)
    levels: Any = labels.cat.categories if is_categorical else labels.dropna().unique()
    mapping = {level: function(level) if isinstance(level, str) else level for level in levels}
    if list(mapping) == list(mapping.values()):
        return labels
    if not is_categorical:
        return labels.map(mapping)
    dtype = pd.CategoricalDtype(list(dict.fromkeys(mapping.values())), ordered=labels.cat.ordered)
    return labels.astype(object).map(mapping).astype(dtype)
