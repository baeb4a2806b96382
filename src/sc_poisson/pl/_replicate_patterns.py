"""Checks whether the replicates of a group show the pattern of its pooled cells, and draws them if they do not."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from scipy import sparse, stats

from .. import tl
from .._anndata.inputs.design import read_factor
from .._anndata.inputs.samples import DEMULTIPLEXING_PATTERN
from .._anndata.results.single_gene import SingleGeneFit
from .._anndata.storage.keys import ResultKey
from .._anndata.storage.records import is_record, load_lazy_arrays
from .._core.arrays import as_list, format_names, to_string_list
from .._core.log import logger
from .._core.types import Bools, Columns, Floats, Ints
from .._inference.single_gene.pattern import PATTERNS
from ._density import Density
from ._figure import make_marker_handle

# The patterns that differences between replicates can imitate, and those within replicates that confirm each.
CONFIRMING_PATTERNS = {
    "two_populations": {"two_populations"},
    "restricted": {"restricted", "two_populations"},
    "long_tail": {"long_tail", "restricted", "two_populations"},
}
# Without two populations, the high cells are those with this fraction of the expression.
HIGH_CELL_EXPRESSION_FRACTION = 2 / 3
# A replicate has high or low cells if their fraction is at least this multiple of their fraction in the group.
MIN_RELATIVE_FRACTION = 0.25
# A replicate's mean is adjusted only for the part of its deviation that exceeds this many standard errors.
DEVIATION_STANDARD_ERRORS = 2.0


@dataclass(frozen=True)
class ReplicateLabels:
    """The replicate of each cell. The code is -1 for cells that have none."""

    name: str
    codes: Ints

    @classmethod
    def read(cls, adata: AnnData, replicate_key: Columns, result_key: ResultKey, cell_mask: Bools) -> Self | None:
        """Read `replicate_key`, which defaults to that of a stored comparison. Return None if there is none."""
        names = _find_stored_replicate_key(adata, result_key) if replicate_key is None else as_list(replicate_key)
        if not names:
            return None
        factor = read_factor(adata, names, cell_mask, parameter="replicate_key")
        is_label_column = [name not in as_list(result_key.groupby) for name in names]  # "negative" can be a group
        is_replicate = [
            not any(map(DEMULTIPLEXING_PATTERN.search, np.array(parts, object)[is_label_column]))
            for parts in factor.label_parts
        ]
        return cls("+".join(names), np.where(np.array(is_replicate)[factor.codes], factor.codes, -1))


def _find_stored_replicate_key(adata: AnnData, result_key: ResultKey) -> list[str]:
    """Return the `replicate_key` of a stored `compare_groups` whose `groupby` is among that of `result_key`."""
    prefix = ResultKey(result_key.key).get_slot_name("compare_groups_by_")
    for slot_name, record in adata.uns.items():
        if not slot_name.startswith(prefix) or not is_record(record):
            continue
        params = load_lazy_arrays(record["params"])
        names = to_string_list(params["replicate_key"])
        if names and set(to_string_list(params["groupby"])) <= set(as_list(result_key.groupby)):
            if set(names) <= set(adata.obs.columns):
                return names
            logger.warning("obs no longer has the replicate_key %s, so replicates are pooled", format_names(names))
    return []


@dataclass(frozen=True)
class ReplicateDensities:
    """The densities of a group's replicates, which replace the density and the pattern of the pooled cells."""

    replicate_name: str
    label: str
    densities: list[Density]

    def draw(self, ax: Axes, bar_edges: Floats, max_bar_height: float, color: str) -> Line2D:
        """Draw a narrow bar and a thin curve for each replicate, and return the legend handle."""
        fractions = np.sort([density.undetected_fraction for density in self.densities])[::-1]
        edges = np.geomspace(bar_edges[0], bar_edges[1], len(fractions) + 1)
        widths = 0.8 * np.diff(edges)
        ax.bar(edges[:-1], max_bar_height * fractions, widths, align="edge", color=color, alpha=0.8, linewidth=0)
        marker_y = 0.15 * max_bar_height
        for density in self.densities:
            if len(density.levels):
                ax.plot(density.levels, density.heights, color=color, linewidth=0.6, alpha=0.8)
            elif density.is_mean_only:
                ax.plot(density.mean, marker_y, "v", color=color, markersize=3)
        return make_marker_handle(color, marker="_", markersize=7)


def find_unconfirmed_patterns(
    fit: SingleGeneFit, gene: int, groups: list[int], replicates: ReplicateLabels | None, n_jobs: int | None
) -> dict[int, ReplicateDensities]:
    """Return the replicates' densities for each of `groups` whose pattern is not confirmed within replicates."""
    patterns = {group: _get_pattern(fit, gene, group) for group in groups}
    patterns = {group: pattern for group, pattern in patterns.items() if pattern in CONFIRMING_PATTERNS}
    if replicates is None or not patterns:
        return {}
    counts = _read_gene_counts(fit, gene)
    results = {}
    for group, pattern in patterns.items():
        cells = np.flatnonzero(fit.cells.is_fitted & (fit.cells.group == group) & (replicates.codes >= 0))
        labels, codes = np.unique(replicates.codes[cells], return_inverse=True)
        if len(labels) < 2:
            continue
        x = counts[cells]
        s = fit.size_factors[cells]
        if x.any() and _are_replicates_mixed(x > s * _compute_high_threshold(fit, gene, group, x / s), codes):
            adjusted_fit = _fit_cells(x, s * _estimate_relative_means(x, s, codes)[codes], 0 * codes, fit, n_jobs)
            if _get_pattern(adjusted_fit, 0, 0) in CONFIRMING_PATTERNS[pattern]:
                continue
        replicate_fit = _fit_cells(x, s, codes, fit, n_jobs)
        indices = range(len(replicate_fit.groups))
        replicate_patterns = [_get_pattern(replicate_fit, 0, index) for index in indices]
        pattern_counts = Counter(name for name in replicate_patterns if name in CONFIRMING_PATTERNS)
        label = f"varies by {replicates.name}"
        if pattern_counts:
            ((name, count),) = pattern_counts.most_common(1)
            label = f"{name.replace('_', ' ')} in {count} of {len(labels)}"
        densities = [Density.from_fit(replicate_fit, 0, index) for index in indices]
        results[group] = ReplicateDensities(replicates.name, label, densities)
    return results


def _get_pattern(fit: SingleGeneFit, gene: int, group: int) -> str:
    return PATTERNS[int(fit.read_values("expression_pattern", gene, group))]


def _read_gene_counts(fit: SingleGeneFit, gene: int) -> Floats:
    counts = fit.fitted_counts
    x = np.zeros(fit.adata.n_obs)
    for tile in counts.make_tiles(np.array([gene])):
        x[tile.cells] = counts.read(tile).toarray()[:, 0]
    return x


def _compute_high_threshold(fit: SingleGeneFit, gene: int, group: int, rates: Floats) -> float:
    """Return the rate above which a cell is in the upper population, or among those with most of the expression."""
    if _get_pattern(fit, gene, group) == "two_populations":
        off_mean, on_mean = np.sort(fit.get_expression_model("two_gamma", gene, group).lower)
        # At the logarithmic mean, the Poisson likelihoods of both levels are equal.
        return float((on_mean - off_mean) / np.log(on_mean / off_mean)) if off_mean > 0 else 0.0
    min_rate = np.quantile(rates, 1 - HIGH_CELL_EXPRESSION_FRACTION, weights=rates, method="inverted_cdf")
    return float(0.999 * min_rate)  # includes ties, despite rounding


def _are_replicates_mixed(is_high: Bools, codes: Ints) -> bool:
    """Whether over half as many replicates have both high and low cells as would if cells were assigned at random."""
    n_cells = np.bincount(codes)
    n_high = np.bincount(codes, is_high)
    fraction = is_high.mean()
    min_high = np.maximum(np.ceil(MIN_RELATIVE_FRACTION * fraction * n_cells), 1)
    max_high = n_cells - np.maximum(np.ceil(MIN_RELATIVE_FRACTION * (1 - fraction) * n_cells), 1)
    probabilities = stats.binom.cdf(max_high, n_cells, fraction) - stats.binom.cdf(min_high - 1, n_cells, fraction)
    n_mixed = np.count_nonzero((min_high <= n_high) & (n_high <= max_high))
    return bool(2 * n_mixed > np.rint(probabilities.sum()))


def _estimate_relative_means(x: Floats, s: Floats, codes: Ints) -> Floats:
    """Return each replicate's mean over the pooled mean, shrunk towards 1 so that sampling noise adjusts nothing."""
    exposures = np.bincount(codes, s)
    totals = np.bincount(codes, x)
    rates = totals / exposures
    variances = np.maximum(np.bincount(codes, (x - rates[codes] * s) ** 2), totals + 1)
    margins = DEVIATION_STANDARD_ERRORS * np.sqrt(variances) / exposures
    pooled_rate = float(x.sum() / s.sum())
    return np.clip(np.ones(len(rates)), (rates - margins) / pooled_rate, (rates + margins) / pooled_rate)


def _fit_cells(x: Floats, s: Floats, codes: Ints, pooled_fit: SingleGeneFit, n_jobs: int | None) -> SingleGeneFit:
    """Fit the counts `x` of one gene in each group of `codes`, on the scale of `pooled_fit`."""
    obs = pd.DataFrame({"group": pd.Categorical(codes)}, index=np.arange(len(x)).astype(str))
    adata = AnnData(sparse.csr_matrix(x[:, None]), obs)
    tl.compare_models(
        adata,
        groupby="group",
        size_factors=s,
        measurement_dispersion=pooled_fit.theta,
        check_counts=False,
        n_jobs=n_jobs,
    )
    adata.uns["compare_models_by_group"]["median_size_factor"] = pooled_fit.target_sum
    return SingleGeneFit(adata, ResultKey(None, "group"))
