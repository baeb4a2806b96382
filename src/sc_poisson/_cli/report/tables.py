"""Serializing the tables that data_table.js displays, truncated to a byte limit."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from jinja2.utils import htmlsafe_json_dumps

from ..._inference.single_gene.pattern import PATTERN_ORDER
from .columns import GENE_COLUMNS, Column

NO_COUNTS = "no_counts"
# With the comparison table and the images, the report stays under 5 MB.
MAX_GENE_TABLE_BYTES = 2_600_000
MIN_BYTES_PER_ROW = 40
# Each retry targets this fraction of the limit, because rows differ in size.
TARGET_SIZE_FRACTION = 0.97


def get_patterns(gene_table: pd.DataFrame) -> pd.Series:
    """Return each row's pattern, with categories in `PATTERN_ORDER`, and `NO_COUNTS` for undetected genes."""
    patterns = gene_table["expression_pattern"].cat.set_categories([*PATTERN_ORDER, NO_COUNTS])
    return patterns.where(gene_table["detection_rate"] > 0, NO_COUNTS)


def format_categories(values: pd.Series) -> pd.Series:
    """Replace the underscores in the package's category names with spaces."""
    return values.cat.rename_categories(lambda name: name.replace("_", " "))


def serialize_gene_table(gene_table: pd.DataFrame) -> dict[str, Any]:
    """Serialize `gene_table`, with patterns in words."""
    if "expression_pattern" in gene_table:
        patterns = get_patterns(gene_table)
        is_informative = ~patterns.isin(["undetermined", NO_COUNTS])
        gene_table = gene_table.assign(expression_pattern=format_categories(patterns))
    else:
        is_informative = gene_table["expression_model"].cat.codes > 0  # the point mass was rejected
    return serialize_table(gene_table, GENE_COLUMNS, MAX_GENE_TABLE_BYTES, is_informative.sum())


def serialize_table(
    table: pd.DataFrame, columns: Mapping[str, Column], max_bytes: int, n_informative: int
) -> dict[str, Any]:
    """Return the non-empty `columns`, and the JSON of as many leading rows as fit in `max_bytes`.

    The first `n_informative` rows of `table` are the informative ones.
    """
    displayed_columns = {
        name: column for name, column in columns.items() if name in table and table[name].notna().any()
    }
    n_rows = min(len(table), max_bytes // MIN_BYTES_PER_ROW)
    while True:
        encoded_columns = [
            _encode_column(table[name].iloc[:n_rows], column) for name, column in displayed_columns.items()
        ]
        json_text = htmlsafe_json_dumps(encoded_columns, separators=(",", ":"))
        if len(json_text) <= max_bytes:
            break
        n_rows = int(TARGET_SIZE_FRACTION * n_rows * max_bytes / len(json_text))
    return {
        "columns": displayed_columns,
        "json": json_text,
        "n_displayed_rows": n_rows,
        "n_rows": len(table),
        "n_omitted_informative_rows": max(n_informative - n_rows, 0),
    }


def _encode_column(values: pd.Series, column: Column) -> dict[str, Any]:
    """Join a column's numbers, or the codes of its labels, with commas. A missing value is an empty field."""
    if column.kind in ("name", "category"):
        codes, labels = pd.factorize(values, sort=column.kind == "category")
        fields = ["" if code < 0 else str(code) for code in codes.tolist()]
        return {"kind": column.kind, "labels": labels.tolist(), "csv": ",".join(fields)}
    fields = [f"{value:.3g}" for value in values.tolist()]
    return {"kind": column.kind, "csv": ",".join(fields).replace("nan", "")}
