"""All panels of Sarkar & Stephens' Figure 1."""

import math
from string import ascii_lowercase
from typing import Any

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.results.single_gene import SingleGeneFit
from .._anndata.storage.keys import ResultKey
from .._core.docstrings import expand_docstring
from .._core.types import Columns, Floats
from .._expression.single_gene.registry import FAMILIES, VERDICTS
from .._inference.single_gene.adequacy import MIN_DETECTION
from .._inference.single_gene.pattern import PATTERNS
from ._arguments import Genes, check_gene_limit
from ._figure import PlotResult, despine_axes, show_or_return
from ._fitted_gene import make_model_legend, read_fitted_genes
from ._labels import ORDERED_PATTERN_CODES, format_pattern
from ._style import PATTERN_COLORS
from ._support_bars import (
    compute_support_table,
    draw_pooled_support,
    draw_support_by_label,
    make_support_legend,
)

# In inches.
FIGURE_WIDTH = 12.0
ROW_HEIGHT = 2.5
LEGEND_HEIGHT = 0.8

N_DEFAULT_EXAMPLES = 3
MAX_EXAMPLES = 8
MAX_EXAMPLES_PER_ROW = 4
MAX_GROUPS = 12
# The example of each of these patterns maximizes the likelihood ratio of this model over Gamma.
PATTERN_MODELS = {"two_populations": "two_gamma", "outliers": "unimodal", "long_tail": "unimodal"}


def select_example_genes(fit: SingleGeneFit, n_examples: int = N_DEFAULT_EXAMPLES) -> list[int]:
    """Return the top-scoring gene of each of the first `n_examples` patterns that occur.

    A fit without patterns uses its verdicts instead, from the most to the least complex.
    """
    scores_by_code: dict[int, Floats] = {}
    if fit.has_patterns:
        codes = fit["expression_pattern"]
        for code in ORDERED_PATTERN_CODES:
            model = PATTERN_MODELS.get(PATTERNS[code])
            scores_by_code[code] = fit[f"loglik_{model}"] - fit["loglik_gamma"] if model else fit["expression_mean"]
    else:
        codes = fit["expression_model"]
        for code, verdict in reversed(list(enumerate(VERDICTS))):
            if verdict in fit.models:
                scores_by_code[code] = (
                    fit.compute_log_ratio(verdict) if FAMILIES[verdict].null_model else fit["expression_mean"]
                )
    genes = [
        int(np.argmax(np.where(codes == code, scores, -np.inf).max(axis=1)))
        for code, scores in scores_by_code.items()
        if (codes == code).any()
    ]
    return list(dict.fromkeys(genes))[:n_examples] or [int(fit.fitted_genes[0])]


@accept_accessors
@expand_docstring
def overview(
    adata: AnnData,
    genes: Genes | None = None,
    *,
    groupby: Columns = None,
    key: str | None = None,
    layer: str | None = None,
    gene_symbols: str | None = None,
    show: bool | None = None,
    return_fig: bool = False,
) -> PlotResult:
    """Lay out Sarkar & Stephens' Figure 1 for a data set: patterns, the support for each model, and example genes.

    Parameters
    ----------
    adata
        An AnnData that holds a pooled fit.
    genes
        Up to eight examples. By default, the gene with the most evidence for each of the first three patterns.
    groupby
        The grouping of a second fit, which adds the support in the twelve largest groups, and the first example by
        group.
    {key layer_read gene_symbols show return_fig}

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_models(adata)
    >>> figure = scp.pl.overview(adata, return_fig=True)
    """
    from matplotlib import pyplot

    fit = SingleGeneFit(adata, ResultKey(key), layer=layer)
    grouped_fit = SingleGeneFit(adata, ResultKey(key, groupby), layer=layer) if groupby else None
    examples = read_fitted_genes(fit, select_example_genes(fit) if genes is None else genes, gene_symbols)
    check_gene_limit(len(examples), MAX_EXAMPLES)
    example_rows = np.array_split(np.arange(len(examples)), math.ceil(len(examples) / MAX_EXAMPLES_PER_ROW))
    pooled_table = compute_support_table({"": fit})
    # From the top: the summary, the examples, the legend, and with `groupby` the support and an example by group.
    heights = [1.1 * ROW_HEIGHT, *[2 * ROW_HEIGHT] * len(example_rows), LEGEND_HEIGHT]
    if grouped_fit:
        top_groups = np.argsort(-np.asarray(grouped_fit.record["group_sizes"]), kind="stable")[:MAX_GROUPS]
        group_table = compute_support_table({"": grouped_fit.select_fitted_genes()})
        group_table = group_table[group_table["label"].isin([grouped_fit.groups[group] for group in top_groups])]
        (grouped_example,) = read_fitted_genes(grouped_fit, examples[0].gene_index, gene_symbols)
        heights += [1.1 + 0.26 * len(top_groups), ROW_HEIGHT]

    figure = pyplot.figure(figsize=(FIGURE_WIDTH, sum(heights)), layout="constrained")
    subfigures: list[Any] = list(figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0])
    legend_subfigure = subfigures.pop(1 + len(example_rows))
    handles = make_support_legend(pooled_table) | make_model_legend(examples)
    legend_subfigure.legend(handles.values(), handles, loc="center", ncols=4, frameon=False)
    summary_axes = subfigures[0].subplots(1, 1 + fit.has_patterns, squeeze=False)[0]
    if fit.has_patterns:
        _draw_pattern_counts(summary_axes[0], fit)
    draw_pooled_support(summary_axes[-1], pooled_table)
    for subfigure, indices in zip(subfigures[1:], example_rows, strict=False):
        axes_pairs = subfigure.subplots(2, len(indices), squeeze=False).T
        for index, (counts_ax, cdf_ax) in zip(indices, axes_pairs, strict=True):
            examples[index].draw_models(counts_ax, cdf_ax, examples[index].distinct_models)
    if grouped_fit:
        support_subfigure, example_subfigure = subfigures[-2:]
        support_axes = support_subfigure.subplots(1, group_table["model"].nunique(), squeeze=False)[0]
        draw_support_by_label(list(support_axes), group_table)
        if len(top_groups) < (n_groups := len(grouped_fit.groups)):
            support_subfigure.supylabel(f"the {len(top_groups)} largest of {n_groups} groups", fontsize="small")
        counts_ax, cdf_ax = example_subfigure.subplots(1, 2)
        grouped_example.draw_groups(counts_ax, cdf_ax, model=None, groups=None)
    for subfigure, letter in zip(subfigures, ascii_lowercase, strict=False):
        subfigure.suptitle(letter, x=0.01, fontweight="bold")
    return show_or_return([despine_axes(ax) for ax in figure.axes], ax=None, show=show, return_fig=return_fig)


def _draw_pattern_counts(ax: Axes, fit: SingleGeneFit) -> None:
    """Draw the number of genes with each pattern, among the genes that the support table counts."""
    codes = fit["expression_pattern"][fit["detection_rate"] >= MIN_DETECTION].astype(int)
    labels = [format_pattern(code) for code in ORDERED_PATTERN_CODES]
    colors = [PATTERN_COLORS[PATTERNS[code]] for code in ORDERED_PATTERN_CODES]
    bars = ax.barh(labels, np.bincount(codes, minlength=len(PATTERNS))[ORDERED_PATTERN_CODES], color=colors)
    ax.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize="x-small")
    ax.set(xlabel="genes", title="patterns", ylim=(len(PATTERNS) - 0.4, -0.6), xmargin=0.2)
