"""Drawing one gene's counts and fitted models in a pair of panels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .._anndata.inputs.genes import get_gene_names, resolve_gene_indices
from .._anndata.results.single_gene import SingleGeneFit
from .._core.arrays import format_names
from .._core.errors import InputError, Parameter
from .._core.types import Floats, Ints
from .._counts.tiles import Tile
from .._expression.single_gene.registry import FAMILIES, VERDICTS
from .._inference.single_gene.pattern import PATTERNS
from .._inference.single_gene.verdict import is_strong_evidence
from .._inference.thresholds import STRONG_PVALUE, STRONG_RATIO
from ._arguments import Genes
from ._figure import draw_legend
from ._histogram import CountBins, draw_cdfs
from ._labels import escape_mathtext, format_pattern
from ._style import BOLD_LINE_STYLE, FOREGROUND_COLOR, get_category_colors, get_model_style

N_DEFAULT_GROUPS = 5  # more lines would obscure each other
HISTOGRAM_COLOR = "#dddddd"


@dataclass(frozen=True)
class FittedGene:
    """One gene of a fit. The arrays have an element for each fitted cell."""

    fit: SingleGeneFit
    gene_index: int
    label: str
    counts: Ints
    size_factors: Floats  # including the bias and the offsets
    group_codes: Ints

    @property
    def distinct_models(self) -> list[str]:
        """The models whose curves differ visibly: the verdict, the two simplest, and those with strong evidence."""
        fit = self.fit
        unit = (self.gene_index, 0)

        def is_distinct(model: str) -> bool:
            if model == "two_gamma" and fit.has_patterns:
                return self._has_two_populations
            if model == "gamma" or not FAMILIES[model].null_model:
                return True
            return bool(
                is_strong_evidence(
                    fit.compute_log_ratio(model, self.gene_index)[0],
                    fit.read_values(f"pval_{model}", *unit),
                    STRONG_RATIO,
                    STRONG_PVALUE,
                )
            )

        return [model for model in fit.models if model == self._get_verdict(0) or is_distinct(model)]

    @property
    def _has_two_populations(self) -> bool:
        return (
            self.fit.has_patterns
            and PATTERNS[int(self.fit.read_values("expression_pattern", self.gene_index, 0))] == "two_populations"
        )

    def draw_models(self, counts_ax: Axes, cdf_ax: Axes, models: Sequence[str]) -> None:
        """Draw the pooled histogram with the expected frequencies under each of `models`, and their CDFs."""
        bins = CountBins.from_counts(self.counts)
        verdict = self._get_verdict(0)
        observed = bins.compute_observed(self.counts)
        counts_ax.stairs(observed, bins.edges - 0.5, fill=True, color=HISTOGRAM_COLOR)
        curves = [
            (self.fit.get_expression_model(model, self.gene_index, 0), get_model_style(model, is_bold=model == verdict))
            for model in models
        ]
        for g, style in curves:
            counts_ax.plot(bins.centers, bins.compute_expected(g, self.size_factors), **style)
        bins.configure_axes(counts_ax, observed)
        counts_ax.set_title(self._append_pattern(self.label, 0))
        draw_cdfs(cdf_ax, curves, self.fit.target_sum, len(self.counts))
        # Two populations on a log scale can be one mode with a long tail on a linear scale.
        suffix = " on a linear scale" if verdict == "unimodal" and self._has_two_populations else ""
        title = f"verdict: {FAMILIES[verdict].label}{suffix}" if verdict else "fitted expression"
        cdf_ax.set_title(title, fontsize="medium")

    def draw_groups(self, counts_ax: Axes, cdf_ax: Axes, model: str | None, groups: Sequence[int] | None) -> None:
        """Draw each group's observed frequencies as markers and its expected ones as a line, and its CDF.

        `model` defaults to each group's verdict, and `groups` to at most N_DEFAULT_GROUPS.
        """
        requested_groups = groups or range(len(self.fit.groups))
        nonempty_groups = [group for group in requested_groups if (self.group_codes == group).any()]
        if not nonempty_groups:
            labels = [self.fit.groups[group] for group in requested_groups]
            raise InputError(
                t"{Parameter('adata')} has no fitted cells in the {Parameter('groups')} {format_names(labels)}."
            )
        displayed_groups = nonempty_groups if groups else self._select_default_groups(nonempty_groups)
        bins = CountBins.from_counts(self.counts[np.isin(self.group_codes, displayed_groups)])
        curves = []
        handles = []
        histograms = []
        for group, color in zip(displayed_groups, get_category_colors(len(displayed_groups)), strict=True):
            in_group = self.group_codes == group
            g = self.fit.get_expression_model(model, self.gene_index, group)
            observed = bins.compute_observed(self.counts[in_group])
            style = {"color": color, "linewidth": 1.5}
            counts_ax.plot(bins.centers[observed > 0], observed[observed > 0], "o", markersize=3, **style)
            handles += counts_ax.plot(bins.centers, bins.compute_expected(g, self.size_factors[in_group]), **style)
            histograms.append(observed)
            curves.append((g, style))
        bins.configure_axes(counts_ax, np.concatenate(histograms))
        counts_ax.set_title(self.label)
        draw_cdfs(cdf_ax, curves, self.fit.target_sum, max(np.bincount(self.group_codes)[displayed_groups]))
        cdf_ax.set_title(f"{FAMILIES[model].label} fits" if model else "each group's verdict", fontsize="medium")
        labels = [self._append_pattern(self.fit.groups[group], group) for group in displayed_groups]
        title = None
        if displayed_groups != nonempty_groups:
            title = f"{len(displayed_groups)} of {len(nonempty_groups)} groups, from the\nhighest mean to the lowest"
        draw_legend(
            cdf_ax, handles, labels, loc="center left", bbox_to_anchor=(1, 0.5), title=title, title_fontsize="small"
        )

    def _select_default_groups(self, groups: list[int]) -> list[int]:
        """Return at most N_DEFAULT_GROUPS of `groups`, evenly spaced in the rank of the gene's mean."""
        if len(groups) <= N_DEFAULT_GROUPS:
            return groups
        order = np.argsort(-self.fit.read_values("point_mean", self.gene_index, groups), kind="stable")
        ranks = np.rint(np.linspace(0, len(groups) - 1, N_DEFAULT_GROUPS)).astype(int)
        return np.array(groups)[order[ranks]].tolist()

    def _get_verdict(self, group: int) -> str | None:
        code = np.nan if self.fit.fallback_model else self.fit.read_values("expression_model", self.gene_index, group)
        return None if np.isnan(code) else VERDICTS[int(code)]

    def _append_pattern(self, label: str, group: int) -> str:
        if self.fit.read_values("detection_rate", self.gene_index, group) == 0:
            return f"{label}: no counts"
        if not self.fit.has_patterns:
            return label
        return f"{label}: {format_pattern(self.fit.read_values('expression_pattern', self.gene_index, group))}"


def read_fitted_genes(fit: SingleGeneFit, genes: Genes, gene_symbols: str | None) -> list[FittedGene]:
    """Read the counts and size factors of `genes`, which are names or indices."""
    gene_indices = resolve_gene_indices(fit.adata, genes, gene_symbols)
    gene_names = get_gene_names(fit.adata, gene_symbols)
    fit.check_genes(gene_indices)
    fit.check_labels()
    counts = fit.load_counts().read(Tile(slice(0, fit.adata.n_obs), gene_indices))
    cells = fit.get_fitted_cells()
    counts = counts.tocsc()[fit.cells.is_fitted]
    offsets = fit.offsets.take(fit.cells.is_fitted, gene_indices)
    log_size_factors = offsets.add_to_log_sizes(
        cells.compute_log_sizes(fit.read_bias(gene_indices)), counts, slice(None)
    )
    size_factors = np.broadcast_to(np.exp(log_size_factors), (len(gene_indices), len(cells.group)))
    return [
        FittedGene(fit, gene, escape_mathtext(gene_names[gene]), x, s, cells.group)
        for gene, x, s in zip(gene_indices, counts.toarray().T, size_factors, strict=True)
    ]


def make_model_legend(genes: Sequence[FittedGene], models: Sequence[str] = ()) -> dict[str, Any]:
    """Return the legend handles of `draw_models` by label. `models` defaults to the distinct models of `genes`."""
    models = models or [model for model in FAMILIES if any(model in gene.distinct_models for gene in genes)]
    return {
        "observed": Patch(color=HISTOGRAM_COLOR),
        **{FAMILIES[model].label: Line2D([], [], **get_model_style(model)) for model in models},
        "bold: the verdict": Line2D([], [], color=FOREGROUND_COLOR, **BOLD_LINE_STYLE),
    }
