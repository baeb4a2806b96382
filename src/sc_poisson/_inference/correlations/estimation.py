"""The sequence of passes from counts to the correlations of each group."""

from dataclasses import dataclass, replace

import numpy as np

from ..._core.hints import Hint
from ..._core.memory import check_memory
from ..._core.threads import limit_blas_threads
from ..._core.types import Floats, Ints
from ..._measurement.fit_input import FitInput
from .factors import estimate_factors
from .moments import CrossProducts, PowerSums
from .outliers import MaxResiduals
from .pairs import count_pairs, sum_pair_products
from .pvalues import compute_scores
from .reader import MAX_CHUNK_CELLS, MAX_TILE_CELLS, MAX_TILES_PER_GRAPH, CellGroup, GroupReader
from .residuals import ResidualModel, assign_strata
from .screening import GeneSums, WeightedTotals
from .shrinkage import shrink_correlations

PAIR_STATISTICS = ("shrunk", "unshrunk", "score")
# Three significant digits exceed the precision of the estimates, and take 12 MB for 2,000 genes.
PAIR_DTYPE = np.float16
MIN_RESIDUAL_DF = 10  # cells minus batches
# Genes that have a smaller fraction of the molecules, in sum, cannot dominate the totals.
MIN_REWEIGHTED_FRACTION = 0.05
# The totals of few genes are noisy enough to bias the dispersions that weight them, so the two steps are repeated.
MAX_SMALL_PANEL_GENES = 1000
N_SMALL_PANEL_ITERATIONS = 3
WORKSPACE_BYTES_PER_PAIR = 64
BYTES_PER_STRATUM_AND_GENE = 128
BYTES_PER_BATCH_AND_GENE = 24


@dataclass(frozen=True)
class Correlations:
    """The estimates. A group with too few cells has NaN."""

    genes: Ints  # ascending indices in the AnnData
    dispersions: Floats  # genes x groups
    pair_statistics: dict[str, np.ndarray]  # groups x pairs, for each of `PAIR_STATISTICS`


def split_cells(data: FitInput, batch_codes: Ints) -> dict[int, CellGroup]:
    """Return the groups that have `MIN_RESIDUAL_DF`, by index, without cells that are alone in their batch."""
    groups = {}
    for index in range(len(data.groups.labels)):
        rows = np.flatnonzero(data.cell_mask & (data.groups.codes == index))
        rows = rows[np.bincount(batch_codes[rows])[batch_codes[rows]] > 1]
        used_codes, batches = np.unique(batch_codes[rows], return_inverse=True)
        if len(rows) - len(used_codes) >= MIN_RESIDUAL_DF:
            groups[index] = CellGroup(rows, data.size_factors[rows], batches)
    return groups


def estimate_correlations(
    data: FitInput, groups_by_index: dict[int, CellGroup], max_genes: int, *, has_default_size_factors: bool
) -> Correlations:
    """Correlate the `max_genes` most informative of the selected genes, within each of the groups."""
    groups = list(groups_by_index.values())
    row_sums = data.counts.margins.cell_totals
    are_totals = bool(
        (has_default_size_factors or np.array_equal(data.size_factors, row_sums))
        and data.counts.gene_totals[data.is_gene].sum() >= MIN_REWEIGHTED_FRACTION * data.size_factors.sum()
    )
    screened_genes = np.union1d(np.flatnonzero(data.is_gene & are_totals), data.gene_indices)
    n_genes = min(max_genes, len(data.gene_indices))
    _check_memory_for_passes(data, groups, n_genes, len(screened_genes))

    reader = GroupReader(data.counts, screened_genes, [group.rows for group in groups], data.pool)
    with limit_blas_threads():
        groups, selected, batch_totals = _select_genes(data, reader, groups, n_genes, are_totals=are_totals)
        reader = replace(reader, genes=screened_genes[selected])
        products = _accumulate_products(reader, groups, batch_totals, are_totals=are_totals)

    n_groups = len(data.groups.labels)
    dispersions = np.full((n_genes, n_groups), np.nan)
    statistics = {name: np.full((n_groups, count_pairs(n_genes)), np.nan, PAIR_DTYPE) for name in PAIR_STATISTICS}
    for index, group_products, values in zip(
        groups_by_index, products, data.pool.stream(_compute_pair_statistics, products, "shrinking"), strict=True
    ):
        dispersions[:, index] = group_products.genes.dispersions
        for name in PAIR_STATISTICS:
            statistics[name][index] = values[name]
    return Correlations(reader.genes, dispersions, statistics)


def _select_genes(
    data: FitInput, reader: GroupReader, groups: list[CellGroup], n_genes: int, *, are_totals: bool
) -> tuple[list[CellGroup], Ints, list[Floats]]:
    """Return the groups with their final size factors, `n_genes` indices into `reader.genes`, and their totals."""
    unweighted_size_factors = [group.size_factors for group in groups]
    is_small_panel = np.count_nonzero(data.is_gene) <= MAX_SMALL_PANEL_GENES
    for _ in range(N_SMALL_PANEL_ITERATIONS if are_totals and is_small_panel else 1):
        gene_sums = [GeneSums(group, len(reader.genes)) for group in groups]
        reader.accumulate(gene_sums, "screening genes")
        if are_totals:
            totals = [
                WeightedTotals(size_factors, sums, data.is_gene[reader.genes])
                for size_factors, sums in zip(unweighted_size_factors, gene_sums, strict=True)
            ]
            reader.accumulate(totals, "weighting size factors")
            groups = [replace(group, size_factors=new.size_factors) for group, new in zip(groups, totals, strict=True)]
    information = np.sum([sums.compute_information() for sums in gene_sums], axis=0)
    candidates = np.searchsorted(reader.genes, data.gene_indices)
    selected = np.sort(candidates[np.argsort(-information[candidates], kind="stable")[:n_genes]])
    return groups, selected, [sums.batch_totals[:, selected] for sums in gene_sums]


def _accumulate_products(
    reader: GroupReader, groups: list[CellGroup], batch_totals: list[Floats], *, are_totals: bool
) -> list[CrossProducts]:
    max_residuals = [MaxResiduals(group, totals) for group, totals in zip(groups, batch_totals, strict=True)]
    reader.accumulate(max_residuals, "finding outliers")
    power_sums = [
        PowerSums(ResidualModel(outliers.group, totals, outliers.compute_excess_counts(), are_totals=are_totals))
        for outliers, totals in zip(max_residuals, batch_totals, strict=True)
    ]
    reader.accumulate(power_sums, "estimating variances")
    products = [CrossProducts(sums.model, sums.estimate_moments()) for sums in power_sums]
    reader.accumulate(products, "estimating covariances")
    return products


def _compute_pair_statistics(products: CrossProducts) -> dict[str, np.ndarray]:
    """Return each of `PAIR_STATISTICS`. All are NaN for a gene without counts, and `unshrunk` also without variance."""
    genes = products.genes
    pairs = products.estimate_moments()
    inverse_deviations = 1 / np.sqrt(np.where(genes.has_counts & (genes.dispersions > 0), genes.dispersions, np.nan))
    missing_mask = sum_pair_products(np.where(genes.has_counts, 1.0, np.nan))
    return {
        "shrunk": shrink_correlations(genes, pairs, *estimate_factors(products)) * missing_mask,
        "unshrunk": np.clip(pairs.covariances * sum_pair_products(inverse_deviations), -1, 1),
        "score": compute_scores(pairs) * missing_mask,
    }


def _check_memory_for_passes(data: FitInput, groups: list[CellGroup], n_genes: int, n_screened_genes: int) -> None:
    n_cells = sum(len(group.rows) for group in groups)
    n_batches = sum(len(group.batch_sizes) for group in groups)
    n_strata = sum(int(assign_strata(group).max()) + 1 for group in groups)
    chunks_per_tile = len(groups) + min(n_cells, MAX_TILE_CELLS) // MAX_CHUNK_CELLS
    n_pending_chunks = chunks_per_tile * (MAX_TILES_PER_GRAPH if data.counts.store.is_dask else 1)
    n_dense_cells = min(n_cells, data.pool.n_threads * MAX_CHUNK_CELLS)
    result_bytes_per_pair = len(data.groups.labels) * len(PAIR_STATISTICS) * np.dtype(PAIR_DTYPE).itemsize
    byte_count = (
        np.dtype(np.float32).itemsize * n_genes * (n_genes * (len(groups) + n_pending_chunks) + n_dense_cells)
        + (WORKSPACE_BYTES_PER_PAIR + result_bytes_per_pair) * count_pairs(n_genes)
        + BYTES_PER_STRATUM_AND_GENE * n_strata * n_genes
        + BYTES_PER_BATCH_AND_GENE * n_batches * n_screened_genes
    )
    check_memory(byte_count, t"Correlating {n_genes:,} genes in {len(groups):,} groups", Hint.REDUCE_FIT_COUNT)
