"""The command's figures. If the groups or genes exceed a figure's capacity, it shows the most informative ones."""

from argparse import Namespace
from collections import defaultdict
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ... import pl
from ..._anndata.inputs.genes import get_gene_names
from ..._anndata.results.group_comparison import GroupComparison
from ..._anndata.results.single_gene import SingleGeneFit
from ..._anndata.storage.keys import ResultKey
from ..._core.log import logger
from ..._inference.groups.responses import MEAN_CHANGE_RESPONSES, compute_effect_sizes
from ...pl._distribution import MAX_GENES_BY_GROUP, MAX_HUES
from ...pl._figure import MAX_PANELS
from ...pl._fitting import make_shallow_copy
from ...pl._labels import escape_mathtext
from ...pl._model_support import MAX_ROWS
from ...pl._overview import select_example_genes
from .outputs import (
    COMPARISON_FIGURE_FILE,
    DISTRIBUTIONS_FILE,
    MODEL_FIT_FILE,
    MODEL_SUPPORT_FILE,
    REPLICATE_FIGURE_FILE,
)
from .response_table import get_contrast_labels, get_row_gene_indices

MAX_RESPONDING_GENES = 4
MAX_OVERLAID_ROWS = 6
MAX_SEPARATE_ROWS = 12
N_TREND_BINS = 3
TITLE_LINE_INCHES = 0.2
INTERVAL_COLUMNS = ("log2fc", "log2fc_lower", "log2fc_upper")


def draw_fit_figures(adata: AnnData, options: Namespace, gene_indices: list[int]) -> dict[str, Any]:
    """Return the figures of the fitted models, by file name."""
    fit = SingleGeneFit(adata, ResultKey(None, options.groupby))
    gene_indices = gene_indices or select_example_genes(fit)
    figures = {}
    figures[MODEL_FIT_FILE] = pl.model_fit(
        adata,
        _truncate_items(gene_indices, MAX_PANELS // 2, MODEL_FIT_FILE, "--genes"),
        groupby=options.groupby,
        gene_symbols=options.gene_symbols,
        return_fig=True,
    )
    if any(name.startswith("pval_") for name in fit.columns):
        figures[MODEL_SUPPORT_FILE] = pl.model_support(
            adata, groupby=options.groupby, groups=_select_groups(fit, MAX_ROWS, MODEL_SUPPORT_FILE), return_fig=True
        )
    if fit.has_patterns and options.compare is None:
        figures[DISTRIBUTIONS_FILE] = _draw_distributions(
            adata,
            options,
            _truncate_items(gene_indices, MAX_GENES_BY_GROUP, DISTRIBUTIONS_FILE, "--genes"),
            groupby=options.groupby,
            groups=_select_groups(fit, MAX_PANELS, DISTRIBUTIONS_FILE),
        )
    return figures


def draw_comparison_figures(
    adata: AnnData, options: Namespace, gene_indices: list[int], response_table: pd.DataFrame
) -> dict[str, Any]:
    """Return the figures of the comparison, by file name."""
    max_mean = response_table[["mean_group", "mean_reference"]].max(axis=1)
    responses = response_table[["gene", "group", "response", "response_shape", *INTERVAL_COLUMNS]].assign(
        contrast=get_contrast_labels(response_table),
        gene_index=get_row_gene_indices(adata, options.compare)[response_table.index],
        has_mean_change=response_table["response"].isin(MEAN_CHANGE_RESPONSES),
        # Weighted by expression, because a distribution's shape can be estimated only from enough counts.
        score=compute_effect_sizes(response_table) * np.log1p(max_mean),
    )
    tested_responses = responses[responses["response"] != "not_tested"]
    if tested_responses.empty:
        logger.warning("No gene has enough counts to be compared, so the comparison is not plotted.")
        return {}
    change_counts = tested_responses.groupby("contrast", observed=True)["has_mean_change"].sum()
    ranked_contrasts = list(change_counts.sort_values(ascending=False, kind="stable").index)
    figures = {}
    figures[COMPARISON_FIGURE_FILE] = pl.group_comparison(
        adata,
        options.compare,
        groups=_truncate_items(ranked_contrasts, MAX_PANELS, COMPARISON_FIGURE_FILE, "comparisons, by their responses"),
        gene_symbols=options.gene_symbols,
        return_fig=True,
    )
    if gene_indices:
        gene_indices = _truncate_items(gene_indices, MAX_GENES_BY_GROUP, DISTRIBUTIONS_FILE, "--genes")
    else:
        is_top_contrast = tested_responses["contrast"].isin(ranked_contrasts[:MAX_OVERLAID_ROWS])
        gene_indices = _select_responding_genes(tested_responses[is_top_contrast])
    if gene_indices:
        figures[DISTRIBUTIONS_FILE] = _draw_responses(adata, options, gene_indices, ranked_contrasts, responses)
        figures[REPLICATE_FIGURE_FILE] = _draw_replicates(adata, options, gene_indices, tested_responses)
    return figures


def _truncate_items[Item](items: list[Item], max_items: int, file_name: str, description: str) -> list[Item]:
    """Return the first `max_items`, and warn if the figure `file_name` omits any."""
    if len(items) > max_items:
        logger.warning("%s has only the first %d of the %d %s.", file_name, max_items, len(items), description)
    return items[:max_items]


def _select_groups(fit: SingleGeneFit, max_groups: int, file_name: str) -> list[str] | None:
    """Return the `max_groups` groups with the most cells, or None for all groups."""
    if len(fit.groups) <= max_groups:
        return None
    size_order = np.argsort(-fit["n_cells"][fit.fitted_genes[0]], kind="stable").tolist()
    group_indices = _truncate_items(size_order, max_groups, file_name, "groups, by size")
    return [fit.groups[index] for index in sorted(group_indices)]


def _select_responding_genes(responses: pd.DataFrame) -> list[int]:
    """Return the top gene of each response shape, and then the next genes, by `score` summed over the contrasts."""
    changes = responses[responses["has_mean_change"]]
    scores = changes.groupby(["response_shape", "gene_index"], observed=True, dropna=False)["score"].sum()
    ranking = scores.sort_values(ascending=False, kind="stable").reset_index()
    top_by_shape = ranking.dropna().drop_duplicates("response_shape")
    return list(dict.fromkeys([*top_by_shape["gene_index"], *ranking["gene_index"]]))[:MAX_RESPONDING_GENES]


def _draw_responses(
    adata: AnnData, options: Namespace, gene_indices: list[int], ranked_contrasts: list[str], responses: pd.DataFrame
) -> Any:
    """Overlay the distributions of the compared groups, and title each panel with its `responses`."""
    comparison = GroupComparison(adata, ResultKey(None, options.compare))
    # A contrast's stratum is its `--groupby` label, followed by its `--interaction` label.
    stratum_keys = comparison.part_names[1:]
    stratum_by_contrast = {
        label: tuple(parts[1:]) for label, parts in zip(comparison.groups, comparison.group_parts, strict=True)
    }
    if adata.obs[options.compare].nunique() > MAX_HUES:
        if not comparison.is_trend:  # too many to overlay, so each gets a row, below that of the reference
            top_contrasts = ranked_contrasts[:MAX_SEPARATE_ROWS]
            groups: list[Any] = [label for label in comparison.groups if label in top_contrasts]
            if not comparison.has_pooled_reference:
                groups.insert(0, [comparison.reference, *stratum_by_contrast[ranked_contrasts[0]]])
            return _draw_distributions(adata, options, gene_indices, groupby=comparison.part_names, groups=groups)
        adata = _copy_with_trend_bins(adata, options.compare)

    strata = [stratum_by_contrast[label] for label in ranked_contrasts]
    if comparison.interaction:
        strata = [row for stratum in strata for row in ((*stratum[:-1], comparison.interaction_reference), stratum)]
    strata = list(dict.fromkeys(strata))[:MAX_OVERLAID_ROWS]
    grouping = {"groupby": stratum_keys, "groups": list(map(list, strata))} if stratum_keys else {}
    figure = _draw_distributions(adata, options, gene_indices, hue=options.compare, **grouping)
    title_lines: dict[tuple[tuple[str, ...], int], list[str]] = defaultdict(list)
    for row in responses[responses["gene_index"].isin(gene_indices)].sort_index().itertuples():
        title_lines[stratum_by_contrast[row.contrast], row.gene_index] += _format_response(row, comparison)
    gene_names = get_gene_names(adata, options.gene_symbols)
    for ax, (stratum, gene_index) in zip(figure.axes, product(strata, gene_indices), strict=True):
        lines = title_lines[stratum, gene_index] or [gene_names[gene_index]]
        ax.set_title(escape_mathtext("\n".join(lines)), fontsize="medium")
    max_lines = max(map(len, title_lines.values()))
    figure.set_figheight(figure.get_figheight() + TITLE_LINE_INCHES * len(strata) * max_lines)
    return figure


def _draw_replicates(adata: AnnData, options: Namespace, gene_indices: list[int], responses: pd.DataFrame) -> Any:
    """Draw the samples of the `--groupby` label in which the genes change most. More panels would take seconds."""
    comparison = GroupComparison(adata, ResultKey(None, options.compare))
    is_selected = responses["gene_index"].isin(gene_indices)
    scores = responses["score"].where(is_selected & responses["has_mean_change"], 0)
    top_contrast = scores.groupby(responses["contrast"], observed=True).sum().idxmax()
    within = slice(1, len(comparison.part_names) - len(comparison.interaction))
    subsets = {label: parts[within] for label, parts in zip(comparison.groups, comparison.group_parts, strict=True)}
    return pl.replicates(
        adata,
        gene_indices,
        options.compare,
        groups=[label for label, subset in subsets.items() if subset == subsets[top_contrast]],
        gene_symbols=options.gene_symbols,
        n_jobs=options.n_jobs,
        return_fig=True,
    )


def _copy_with_trend_bins(adata: AnnData, column: str) -> AnnData:
    """Return a shallow copy of `adata` in which `column` has up to `N_TREND_BINS` labels, each a range of values."""
    binned = make_shallow_copy(adata)
    values = pd.Series(adata.obs[column], dtype=np.float64)
    bins = pd.cut(values.rank(method="dense"), N_TREND_BINS)
    ranges = values.groupby(bins, observed=False).agg(["min", "max"])
    binned.obs[column] = bins.cat.rename_categories([f"{low:g} to {high:g}" for low, high in ranges.to_numpy()])
    return binned


def _draw_distributions(adata: AnnData, options: Namespace, gene_indices: list[int], **grouping: Any) -> Any:
    return pl.distribution(
        adata, gene_indices, gene_symbols=options.gene_symbols, n_jobs=options.n_jobs, return_fig=True, **grouping
    )


def _format_response(row: Any, comparison: GroupComparison) -> list[str]:
    """Return the lines of a panel's title that describe one row of the responses."""
    labels = ", ".join(label for label in (row.response, row.response_shape) if pd.notna(label)).replace("_", " ")
    heading = f"{row.gene} {'with' if comparison.is_trend else 'in'} {row.group}: {labels}"
    if not row.has_mean_change:
        return [heading]
    if comparison.interaction:
        heading += f" relative to {comparison.interaction_reference}"
    effect = f"{'Δ ' if comparison.interaction else ''}log₂FC{'/unit' if comparison.is_trend else ''}"
    return [heading, f"{effect} {row.log2fc:+.2g} ({row.log2fc_lower:+.2g} to {row.log2fc_upper:+.2g})"]
