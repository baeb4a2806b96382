"""An example gene for each pattern, plotted from the stored fit without reading the counts."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from ..._anndata.results.single_gene import SingleGeneFit
from ..._inference.single_gene.comparison import DECISIVE_COLUMNS
from ...pl._density import DETECTION_LIMIT, Density
from ...pl._figure import despine_axes
from ...pl._style import FOREGROUND_COLOR, PALETTE
from .images import to_data_url

THUMBNAIL_INCHES = (3.3, 1.6)
DPI = 180
# The bar for levels below the plotted range spans one doubling, so that its area is a fraction of cells, like the
# area under the curve.
BAR_EDGES = (DETECTION_LIMIT / 3.2, DETECTION_LIMIT / 1.6)
MIN_AXIS_LIMIT = 30.0
MARKER_HEIGHT = 0.08  # in axes coordinates
N_CANDIDATES = 20
GRADED_EXAMPLE_CV = 0.7  # visibly wider than "steady", and still with one mode


def read_decisive_cells(fit: SingleGeneFit) -> pd.DataFrame:
    """Return the decisive cells of a fit that was not subset, with genes, groups and cells as indices."""
    table = pd.DataFrame(fit.record["decisive_cells"], columns=DECISIVE_COLUMNS)
    return table.astype(dict.fromkeys(DECISIVE_COLUMNS[:-1], np.int64))


def build_pattern_examples(fit: SingleGeneFit, gene_table: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """For each pattern in `gene_table`, return an example row with its decisive cells and its thumbnail."""
    if not fit.has_patterns:
        return {}
    decisive_cells = read_decisive_cells(fit)
    examples = {}
    for pattern, rows in gene_table[gene_table["detection_rate"] > 0].groupby("expression_pattern", observed=True):
        row_index = _select_example_row(pattern, rows)
        fitted_gene_index, group_index = divmod(row_index, len(fit.groups))
        gene_index = int(fit.fitted_genes[fitted_gene_index])
        density = Density.from_fit(fit, gene_index, group_index)
        is_in_example = (decisive_cells["gene"] == gene_index) & (decisive_cells["group"] == group_index)
        examples[pattern] = rows.loc[row_index].to_dict() | {
            "decisive_cells": decisive_cells[is_in_example].to_dict("records"),
            "bulk_cv": _get_bulk_cv(rows)[row_index],
            "max_level": density.max_level,
            "is_mean_only": density.is_mean_only,
            "image_url": to_data_url(_draw_thumbnail(density), DPI),
        }
    return examples


def _get_bulk_cv(rows: pd.DataFrame) -> pd.Series:
    """Return the CV of the cells that the pattern describes."""
    return rows["cv_without_outliers"].fillna(rows["expression_cv"])


def _select_example_row(pattern: str, rows: pd.DataFrame) -> int:
    """Return the index of a typical row. `rows` start with the most expressed genes, whose fits are most precise."""
    has_no_outliers = rows["n_decisive_cells"] == 0
    candidates = (rows[has_no_outliers] if has_no_outliers.any() else rows).head(N_CANDIDATES)
    scores = {
        "two_populations": candidates["loglik_two_gamma"] - candidates["loglik_gamma"],
        "restricted": candidates["expression_cv_lower"],
        "long_tail": candidates["loglik_unimodal"] - candidates["loglik_gamma"],
        "graded": -(_get_bulk_cv(candidates) - GRADED_EXAMPLE_CV).abs(),
        "steady": candidates["expression_mean"],
        "outliers": candidates["loglik_npmle"] - candidates["loglik_gamma"],
    }
    return int(scores[pattern].idxmax() if pattern in scores else rows.index[len(rows) // 2])


def _draw_thumbnail(density: Density) -> Figure:
    figure = Figure(THUMBNAIL_INCHES)
    ax = despine_axes(figure.add_axes((0.02, 0.26, 0.92, 0.72)))
    x_max = max(MIN_AXIS_LIMIT, 1.5 * density.max_level)
    ticks = 10.0 ** np.arange(np.log10(x_max))
    bar_center = np.sqrt(np.prod(BAR_EDGES))
    ax.set(xscale="log", xlim=(BAR_EDGES[0] / 1.5, x_max), yticks=[])
    ax.set_ylim(0, 1.2 * max(density.undetected_fraction, density.heights.max(initial=0)) or 1)
    ax.set_xticks([bar_center, *ticks], ["too low", *map("{:,.0f}".format, ticks)], fontsize="small")
    ax.set_xlabel("true expression", fontsize="small", labelpad=1)
    ax.xaxis.set_minor_locator(NullLocator())
    ax.spines["left"].set_visible(False)
    ax.fill_between(BAR_EDGES, density.undetected_fraction, color=PALETTE[0], linewidth=0)
    ax.fill_between(density.levels, density.heights, color=PALETTE[0], alpha=0.25, linewidth=0)
    ax.plot(density.levels, density.heights, color=PALETTE[0])
    mean_levels = [density.mean] if density.is_mean_only else []
    for levels, marker in ((density.outlier_levels, "x"), (mean_levels, "v")):
        ax.plot(
            levels,
            np.full(len(levels), MARKER_HEIGHT),
            marker,
            color=FOREGROUND_COLOR,
            transform=ax.get_xaxis_transform(),
        )
    return figure
