"""A fitted distribution as a smoothed density of log expression."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .._anndata.results.single_gene import SingleGeneFit
from .._core.types import Floats
from .._expression.single_gene.priors import Priors
from .._expression.single_gene.registry import VERDICTS
from .._inference.single_gene.comparison import DECISIVE_COLUMNS
from .._inference.single_gene.influence import MAX_DECISIVE_CELLS
from .._inference.single_gene.pattern import PATTERNS
from .._observation.distribution import ExpressionModel

# In counts. At this level 90% of typical cells have a count of 0, so lower levels are indistinguishable from it.
DETECTION_LIMIT = 0.1
MIN_CELLS = 10  # to estimate a shape
GRID_STEP = 0.04  # in ln expression
# The bandwidth of the Gaussian smoothing kernel, in ln expression, combines MIN_BANDWIDTH with a fraction of the
# Poisson noise, so that no peak is sharper than the counts can resolve.
MIN_BANDWIDTH = 0.08
MAX_BANDWIDTH = 0.6
NOISE_BANDWIDTH_FACTOR = 0.2
# The unimodal density is piecewise constant, and on a log axis each piece is a spurious peak. Its bandwidth also
# includes this fraction of its standard deviation.
UNIMODAL_BANDWIDTH_FACTOR = 0.45
MAX_TAIL_MASS = 0.001  # the fraction of cells that may lie beyond the axis limit


@dataclass(frozen=True)
class Density:
    """The density of one gene in one group. Levels are expected counts in a cell of median depth."""

    undetected_fraction: float  # the fraction of cells below DETECTION_LIMIT
    levels: Floats
    heights: Floats  # the fraction of cells per doubling; empty if the counts do not determine a shape
    mean: float
    outlier_levels: Floats  # the levels of the cells that the curve excludes

    @classmethod
    def from_fit(cls, fit: SingleGeneFit, gene: int, group: int) -> Self:
        """Return the density of the model that corresponds to the gene's pattern in `group`."""
        unit = (gene, group)
        pattern = PATTERNS[int(fit.read_values("expression_pattern", *unit))]
        has_outliers = pattern != "two_populations" and fit.read_values("n_decisive_cells", *unit) > 0
        verdict_column = "model_without_outliers" if has_outliers else "expression_model"
        verdict = VERDICTS[int(np.nan_to_num(fit.read_values(verdict_column, *unit)))]
        model = _select_model(pattern, verdict)
        g = fit.get_expression_model(model, gene, group)
        outlier_levels = np.empty(0)
        if has_outliers:
            g, outlier_levels = _split_outliers(fit, gene, group)
        mean = g.mean() * fit.target_sum
        n_cells = fit.read_values("n_cells", *unit)
        is_nearly_undetected = round(fit.read_values("detection_rate", *unit) * n_cells) <= MAX_DECISIVE_CELLS
        lacks_shape = pattern in ("undetermined", "outliers") and (verdict == "point" or is_nearly_undetected)
        if n_cells < MIN_CELLS or lacks_shape:
            return cls(float(mean < DETECTION_LIMIT), np.empty(0), np.empty(0), mean, outlier_levels)
        return replace(cls.from_model(g, fit.target_sum), outlier_levels=outlier_levels)

    @classmethod
    def from_model(cls, g: ExpressionModel, target_sum: float) -> Self:
        """Discretize `g` on a logarithmic grid, and smooth it."""
        mean = g.mean() * target_sum
        grid_end = max(mean, 1) * 10 / MAX_TAIL_MASS  # by Markov's inequality, the mass beyond it is negligible
        edges = np.exp(np.arange(np.log(DETECTION_LIMIT), np.log(grid_end), GRID_STEP))
        cdf = g.cdf(edges / target_sum)
        levels = np.sqrt(edges[:-1] * edges[1:])
        masses = np.maximum(np.diff(cdf), 0)
        log_levels = np.log(levels)
        bandwidths = np.hypot(MIN_BANDWIDTH, NOISE_BANDWIDTH_FACTOR / np.sqrt(levels))
        if g.name == "unimodal" and masses.any():
            log_sd = np.sqrt(np.cov(log_levels, aweights=masses, ddof=0))
            bandwidths = np.hypot(bandwidths, UNIMODAL_BANDWIDTH_FACTOR * log_sd)
        heights = _smooth_masses(masses, log_levels, np.minimum(bandwidths, MAX_BANDWIDTH)) * np.log(2) / GRID_STEP
        return cls(float(cdf[0]), levels, heights, mean, np.empty(0))

    @property
    def is_mean_only(self) -> bool:
        """Whether there is neither a curve nor a bar to draw."""
        return not len(self.levels) and self.mean >= DETECTION_LIMIT

    @property
    def max_level(self) -> float:
        """The maximum level that the axis must include."""
        tail_masses = np.cumsum(self.heights[::-1])[::-1] * GRID_STEP / np.log(2)
        return max(self.levels[tail_masses > MAX_TAIL_MASS].max(initial=self.mean), self.outlier_levels.max(initial=0))


def _select_model(pattern: str, verdict: str) -> str:
    """Return the model to draw. It is never the NPMLE, whose atoms are arbitrary."""
    if pattern == "two_populations":
        return "two_gamma"
    return {"point": "gamma", "npmle": "unimodal"}.get(verdict, verdict)


def _split_outliers(fit: SingleGeneFit, gene: int, group: int) -> tuple[ExpressionModel, Floats]:
    """Return the Gamma distribution without the decisive cells, and the levels of those cells."""
    decisive = dict(zip(DECISIVE_COLUMNS, np.transpose(fit.record["decisive_cells"]), strict=True))
    in_unit = (decisive["gene"] == fit.original_gene_indices[gene]) & (decisive["group"] == group)
    fingerprints = fit.read_fingerprints("obs")
    assert fingerprints is not None  # every fit with patterns has fingerprints
    cell_indices = np.argsort(fingerprints.original_indices)[decisive["cell"][in_unit].astype(np.int64)]
    size_factors = fit.size_factors[cell_indices]
    mean = np.mean(decisive["expected_count"][in_unit] / size_factors)
    dispersion = (mean > 0) * fit.read_values("cv_without_outliers", gene, group) ** 2
    prior = Priors.from_sizes([1], np.array([[1, mean, mean, dispersion]]))
    return ExpressionModel("gamma", prior), decisive["count"][in_unit] / size_factors * fit.target_sum


def _smooth_masses(masses: Floats, log_levels: Floats, bandwidths: Floats) -> Floats:
    """Apply a Gaussian kernel, reflected at DETECTION_LIMIT to avoid a spurious peak at that boundary."""
    direct, reflected = (
        np.exp(-0.5 * ((targets[:, None] - log_levels) / bandwidths) ** 2)
        for targets in (log_levels, 2 * np.log(DETECTION_LIMIT) - log_levels)
    )
    weights = direct + reflected
    return weights @ (masses / weights.sum(axis=0))
