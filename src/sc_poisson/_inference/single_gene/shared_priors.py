"""One prior for the groups whose distributions of a gene do not differ significantly.

Separate fits always differ by sampling error, and every cell of a group would inherit that error. A rank test on the
posterior means would then distinguish random halves of one cell type.
"""

from collections.abc import Sequence

import numpy as np
from scipy import special

from ..._core.arrays import build_indptr, divide_or_zero
from ..._core.types import Bools, Floats, Ints
from ..._expression.single_gene.priors import DISPERSION, LOWER, UPPER, WEIGHT, Priors

MAX_SPLIT_PVALUE = 1e-3
# In standard errors. A cut through a continuum of groups would separate groups that differ only by chance.
MIN_GAP = 2.0
# A group with a smaller fraction of its cluster's cells contributes only its moments, which bounds the mixture's size.
MIN_COMPONENT_FRACTION = 0.1


def find_group_clusters(statistics: Sequence[tuple[Floats, Floats]], group_sizes: Floats) -> Ints:
    """Return each unit's cluster: a set of one gene's groups that differ in none of the `statistics`.

    Each statistic is a pair of genes x groups arrays: non-negative estimates, and their standard errors.
    """
    n_genes, n_groups = statistics[0][0].shape
    clusters = np.repeat(np.arange(n_genes), n_groups)
    cell_counts = np.tile(group_sizes, n_genes)
    for estimates, standard_errors in statistics:
        order = np.lexsort((estimates.ravel(), clusters))
        clusters[order] = _split_clusters(
            clusters[order], estimates.ravel()[order], standard_errors.ravel()[order], cell_counts[order]
        )
    return clusters


def _split_clusters(clusters: Ints, estimates: Floats, standard_errors: Floats, cell_counts: Floats) -> Ints:
    """Split each heterogeneous cluster at its widest gap, recursively. Units are sorted by cluster and estimate."""
    is_start = np.diff(clusters, prepend=-1) > 0
    # On this scale, a gap between equal groups has the variance `dispersion`.
    gaps = 2 * np.diff(np.sqrt(estimates), prepend=0) / np.sqrt(1 / cell_counts + 1 / np.roll(cell_counts, 1))
    totals = cell_counts * estimates
    total_variances = (cell_counts * standard_errors) ** 2
    active = np.arange(len(clusters))
    while len(active):
        codes = np.cumsum(is_start[active]) - 1
        cluster_totals = np.bincount(codes, totals[active])
        dispersion = divide_or_zero(np.bincount(codes, total_variances[active]), cluster_totals)
        # The quasi-Poisson deviance also suits groups with few molecules.
        expected = cell_counts[active] * (cluster_totals / np.bincount(codes, cell_counts[active]))[codes]
        deviance = divide_or_zero(2 * np.bincount(codes, special.kl_div(totals[active], expected)), dispersion)
        pvalues = special.chdtrc(np.maximum(np.bincount(codes) - 1, 1), np.maximum(deviance, 0))
        inner_gaps = np.where(is_start[active], 0.0, gaps[active])
        widest_gaps = np.maximum.reduceat(inner_gaps, np.flatnonzero(is_start[active]))
        is_split = ((pvalues < MAX_SPLIT_PVALUE) & (widest_gaps > MIN_GAP * np.sqrt(dispersion)))[codes]
        is_start[active[is_split & (inner_gaps == widest_gaps[codes])]] = True
        active = active[is_split]
    return np.cumsum(is_start) - 1


def find_differing_genes(
    totals: Floats, size_factors: Floats, means: Floats, variances: Floats, group_fractions: Floats
) -> Bools:
    """Whether each gene's `totals`, in cells with `size_factors`, contradict the mixture of the groups' priors.

    `means` and `variances` are those of the priors, as genes x groups.
    """
    mean = means @ group_fractions
    variance = (variances + (means - mean[:, None]) ** 2) @ group_fractions
    expected = mean * size_factors.sum()
    dispersion = 1 + divide_or_zero(variance * (size_factors @ size_factors), expected)
    return 2 * special.kl_div(totals, expected) / dispersion > special.chdtri(1, MAX_SPLIT_PVALUE)


def merge_cluster_priors(priors: Priors, clusters: Ints, cell_counts: Floats) -> Priors:
    """Give each unit the mixture of its cluster's `priors`, in which Gammas are merged by their moments."""
    fractions = cell_counts / np.bincount(clusters, cell_counts)[clusters]
    is_kept = (fractions == 1) | ((priors.sizes > 1) & (fractions >= MIN_COMPONENT_FRACTION))
    merged_fractions = np.where(is_kept | (priors.sizes == 0), 0, fractions)
    means, variances = np.nan_to_num(priors.compute_moments())
    weight = np.bincount(clusters, merged_fractions)
    mean = divide_or_zero(np.bincount(clusters, merged_fractions * means), weight)
    squared_deviations = variances + (means - mean[clusters]) ** 2
    gammas = np.empty((len(weight), priors.components.shape[1]))
    gammas[:, WEIGHT] = weight
    gammas[:, [LOWER, UPPER]] = mean[:, None]
    gammas[:, DISPERSION] = divide_or_zero(
        np.bincount(clusters, merged_fractions * squared_deviations), weight * mean**2
    )
    kept_components = priors.components.copy()
    kept_components[:, WEIGHT] *= (is_kept * fractions)[priors.unit_of_component]
    components = np.vstack([kept_components, gammas])
    component_clusters = np.append(clusters[priors.unit_of_component], np.arange(len(weight)))
    used = np.flatnonzero(components[:, WEIGHT] > 0)
    order = used[np.argsort(component_clusters[used], kind="stable")]
    sizes = np.bincount(component_clusters[used], minlength=len(weight))
    return Priors(build_indptr(sizes), components[order]).take(clusters)
