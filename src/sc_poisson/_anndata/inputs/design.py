"""Groups, batches and covariates from `obs`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._core.arrays import as_list, format_names
from ..._core.errors import InputError, Parameter
from ..._core.hints import Hint
from ..._core.limits import MAX_GROUPS, MAX_TERMS
from ..._core.log import logger
from ..._core.types import Bools, Columns, Floats
from ..._core.validation import check_limit
from ..._measurement.bias import Design, Factor
from .columns import read_column
from .labels import find_label, get_look_alike_key, is_missing_label, normalize_text

LABEL_SEPARATOR = " | "


def read_factor(adata: AnnData, columns: Columns, cell_mask: Bools, *, parameter: str | None = None) -> Factor:
    """Label cells by one or several `obs` columns, using only the labels that occur in `cell_mask`.

    `parameter` is the public parameter that named `columns`, for errors.
    """
    names = as_list(columns)
    if not names:
        return Factor(np.zeros(adata.n_obs, dtype=np.int64), [""], [[]])
    subject = t"{columns!r}" if parameter is None else t"{Parameter(parameter, columns)}"
    categoricals = [_read_labels(adata, name, cell_mask, parameter) for name in names]
    code_table = np.column_stack([categorical.codes for categorical in categoricals]).astype(np.int64)
    has_label = (code_table >= 0).all(axis=1)
    if not (has_label & cell_mask).any():
        raise InputError(t"None of the {cell_mask.sum():,} selected cells has a label in {subject}.")
    if n_unlabelled := int((cell_mask & ~has_label).sum()):
        logger.warning("cells with no label in %s are excluded: %d", " and ".join(names), n_unlabelled)

    joint_codes = pd.MultiIndex.from_arrays(code_table.T)
    levels = joint_codes[has_label & cell_mask].unique().sort_values()
    check_limit(len(levels), MAX_GROUPS, t"labels in {subject}", Hint.USE_CATEGORICAL_COLUMN)
    label_parts = [
        [str(categorical.categories[code]) for categorical, code in zip(categoricals, level, strict=True)]
        for level in levels
    ]
    labels = [LABEL_SEPARATOR.join(parts) for parts in label_parts]
    if duplicates := [label for label, count in Counter(labels).items() if count > 1]:
        raise InputError(
            t"Different labels in {subject} are identical as strings: {format_names(duplicates)}. Rename them."
        )
    return Factor(levels.get_indexer(joint_codes).astype(np.int64), labels, label_parts)


def _read_labels(adata: AnnData, name: str, cell_mask: Bools, parameter: str | None) -> pd.Categorical:
    """Read the column `name`, with missing values as null. Labels that are displayed identically are merged."""
    labels = pd.Categorical(read_column(adata, "obs", name, parameter=parameter))
    categories = labels.categories.tolist()
    cell_counts = np.bincount(labels.codes[cell_mask & (labels.codes >= 0)], minlength=len(categories))
    is_missing = is_missing_label(pd.Series(labels.categories))
    # "NA" is also an abbreviation. Its cells are valid as a group or batch either way, but not as one replicate.
    if parameter != "replicate_key":
        is_missing &= labels.categories != "NA"
    if notations := [str(categories[code]) for code in np.flatnonzero(is_missing & (cell_counts > 0))]:
        logger.warning("%s in %s means a missing value; rename it if it is a label", format_names(notations), name)

    # The last element maps the code -1. The most frequent spelling represents its variants.
    new_codes = np.full(len(categories) + 1, -1)
    code_by_text: dict[str, int] = {}
    for code in np.argsort(-cell_counts, kind="stable").tolist():
        if not is_missing[code]:
            is_text = isinstance(categories[code], str)
            new_codes[code] = code_by_text.setdefault(normalize_text(categories[code]), code) if is_text else code
    is_variant = (new_codes[:-1] != np.arange(len(categories))) & ~is_missing & (cell_counts > 0)
    if variants := [categories[code] for code in np.flatnonzero(is_variant)]:
        logger.warning("labels in %s are merged with those that look the same: %s", name, format_names(variants))
    if not labels.ordered:
        used_labels = [categories[code] for code in code_by_text.values() if cell_counts[code]]
        _check_distinct_labels(used_labels, name, parameter)
    return pd.Categorical.from_codes(new_codes[labels.codes], dtype=labels.dtype)


def _check_distinct_labels(labels: list[str], name: str, parameter: str | None) -> None:
    """Raise InputError if `labels` look alike. They may be a typing error, or distinct like genotypes."""
    label_by_key: dict[str, str] = {}
    for label in labels:
        if (other := label_by_key.setdefault(get_look_alike_key(label), label)) != label:
            raise InputError(
                t"The labels {other!r} and {label!r} in the column {name!r} differ only in case or Unicode form. "
                t"If they are the same, use one spelling. If not, rename one or use an ordered categorical.",
                parameter=parameter,
            )


def build_design(adata: AnnData, batch_key: Columns, covariates: Columns, cell_mask: Bools) -> Design:
    """Read the bias terms. Cells without a batch label have the code -1, and callers exclude them."""
    batch = read_factor(adata, batch_key, cell_mask, parameter="batch_key")
    names = as_list(covariates)
    columns = [_read_numeric_covariate(adata, name, cell_mask) for name in names]
    matrix = np.column_stack([np.empty((adata.n_obs, 0)), *columns])
    check_limit(len(batch.labels) + len(names), MAX_TERMS, "batches and covariates", Hint.MERGE_BATCHES)
    return Design(batch, matrix, names)


def read_covariate(adata: AnnData, name: str, cell_mask: Bools) -> tuple[np.ndarray, bool]:
    """Return the values of a numeric column and True, or the label codes of any other column and False."""
    column = read_column(adata, "obs", name, parameter="covariates")
    is_missing = is_missing_label(column) | column.isin([np.inf, -np.inf]).to_numpy()
    if n_missing := np.count_nonzero(is_missing[cell_mask]):
        raise InputError(
            t"The column {name!r} in {Parameter('covariates')} has missing values in {n_missing:,} cells.",
            hint=Hint.EXCLUDE_INCOMPLETE_CELLS,
        )
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan), True
    return read_factor(adata, name, cell_mask, parameter="covariates").codes, False


def _read_numeric_covariate(adata: AnnData, name: str, cell_mask: Bools) -> Floats:
    values, is_numeric = read_covariate(adata, name, cell_mask)
    if not is_numeric:
        raise InputError(
            t"The column {name!r} in {Parameter('covariates')} is not numeric.", hint=Hint.PASS_CATEGORIES_AS_BATCHES
        )
    return values


def format_group_label(group: Any, labels: Sequence[str] = ()) -> str:
    """Format the label of `group`, or its labels in several columns, as it is stored.

    If it is one of `labels` in another notation, as 0 is "0.0", that label is returned.
    """
    label = LABEL_SEPARATOR.join(map(str, group)) if isinstance(group, tuple | list) else str(group)
    index = find_label(label, labels)
    return label if index is None else labels[index]
