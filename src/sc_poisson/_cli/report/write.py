"""Rendering the report's templates."""

from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData
from jinja2 import Environment, PackageLoader, StrictUndefined

from ... import __version__
from ..._anndata.results.single_gene import SingleGeneFit
from ..._anndata.storage.keys import ResultKey
from ..writers.gene_table import build_gene_table
from ..writers.response_table import build_response_table
from .columns import CSV_ONLY_COLUMNS
from .comparison import build_comparison_section
from .depth import find_depth_dependent_genes
from .examples import build_pattern_examples
from .sections import summarize_decisive_cells, summarize_input, summarize_patterns
from .tables import serialize_gene_table


def write_report(
    adata: AnnData,
    path: Path,
    *,
    source: str,
    groupby: list[str] | None,
    condition_key: str | None,
    gene_symbols: str | None,
    gene_table: pd.DataFrame | None = None,
    response_table: pd.DataFrame | None = None,
) -> None:
    """Write the report on the stored fit, and on the comparison by the column `condition_key` if it is not None.

    `source` is the input's display name. `gene_table` and `response_table` are built unless the caller already has
    them. No argument is modified.
    """
    fit = SingleGeneFit(adata, ResultKey(None, groupby))
    if gene_table is None:
        gene_table = build_gene_table(adata, groupby, gene_symbols)
    comparison = None
    if condition_key is not None:
        if response_table is None:
            response_table = build_response_table(adata, condition_key, gene_symbols)
        comparison = build_comparison_section(adata, condition_key, response_table, gene_symbols)
    environment = Environment(loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"format_integer": "{:,.0f}".format, "format_number": _format_number}
    html = environment.get_template("report.html").render(
        version=__version__,
        source=source,
        input=summarize_input(fit),
        patterns=summarize_patterns(fit, gene_table),
        examples=build_pattern_examples(fit, gene_table),
        gene_table=serialize_gene_table(gene_table),
        csv_only_columns=CSV_ONLY_COLUMNS,
        decisive_cells=summarize_decisive_cells(fit, gene_symbols),
        depth=find_depth_dependent_genes(fit, gene_symbols),
        comparison=comparison,
    )
    path.write_text(html, encoding="utf-8")


def _format_number(value: float) -> str:
    """Format `value` for prose: as an integer from 10 up, and otherwise to two significant digits."""
    return f"{value:,.0f}" if value >= 10 else np.format_float_positional(value, 2, fractional=False, trim="-")
