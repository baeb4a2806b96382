"""Whether the totals that other tools stored in `obs` are those of this matrix before genes were removed."""

from dataclasses import replace
from enum import StrEnum

import numpy as np

from .._core.types import Floats
from .._counts.margins import Margins
from .count_metadata import WHOLE_TRANSCRIPTOME_GENES, CountMetadata, StoredTotals

# A sum over fewer genes, or of fewer molecules, depends more on the cell's type than on its depth.
MIN_INFORMATIVE_GENES = 100
MIN_INFORMATIVE_MOLECULES = 50
MIN_CELLS_FOR_DOWNSAMPLING_TEST = 50
# A matrix that retains this fraction of the molecules is considered complete.
COMPLETE_FRACTION = 0.98
# An antibody has tens of times the molecules of an average gene, and no antibody panel has this many features.
MAX_FEATURE_MEAN_RATIO = 10.0
MAX_ANTIBODY_PANEL_SIZE = 250
MAX_SELECTED_GENES = 2 * WHOLE_TRANSCRIPTOME_GENES
MAX_UNDETECTED_FRACTION = 0.25
MIN_SLOPE = 0.5  # of log row sums on log totals, which is 1 if they are proportional
MAX_LOG_RATIO_SD = 0.1  # of row sums to totals
Z_THRESHOLD = 3.0  # in standard errors
MIN_FILTERED_FRACTION = 0.9  # of the molecules, that a filter for rare genes retains
MAX_FILTERED_DEPTH_RATIO = 3.0  # of the cells that a filter removes, to the average cell


class TotalsMismatch(StrEnum):
    """Why stored totals cannot be size factors. Each completes the sentence "the totals ..."."""

    BELOW_ROW_SUMS = "are missing, or below the row sums, in some cells"
    ABUNDANT_FEATURES = "include a few very abundant features, such as antibodies"
    DOWNSAMPLED = "appear to be from before downsampling"
    NOT_PROPORTIONAL = "are not proportional to the row sums"


def subtract_non_gene_counts(stored: StoredTotals, margins: Margins) -> StoredTotals:
    """Subtract the antibodies, peaks and guides that are still in the matrix, if `stored` includes them."""
    gene_molecules = stored.molecules - margins.cells.non_gene_total
    return replace(stored, molecules=gene_molecules) if (gene_molecules >= margins.cells.total).all() else stored


def exceeds_row_sums(stored: StoredTotals, row_sums: Floats, *, round_counts: bool) -> bool:
    """Return whether `stored` counts molecules that the matrix lacks. Sums of normalised values do not qualify."""
    is_finite = np.isfinite(stored.molecules)
    totals = stored.molecules[is_finite]
    matrix_total = row_sums[is_finite].sum()
    is_target_sum = len(totals) > 1 and np.ptp(totals) <= 1e-4 * totals.max()
    if is_target_sum:
        return False
    if round_counts:
        return bool(COMPLETE_FRACTION * totals.sum() > matrix_total)
    return np.array_equal(totals, np.rint(totals)) and bool(totals.sum() > matrix_total)


def is_depth_capped(stored: StoredTotals, row_sums: Floats) -> bool:
    """Return whether the matrix has all genes of `stored`, and was downsampled to a maximum depth."""
    max_depth = row_sums.max()
    is_repeated = max_depth > 1 and np.count_nonzero(row_sums == max_depth) > 1
    return bool(is_repeated) and np.array_equal(np.minimum(stored.molecules, max_depth), row_sums)


def has_common_max_depth(row_sums: Floats) -> bool:
    """Return whether many cells have exactly the maximum depth, as after downsampling to it."""
    return bool(np.count_nonzero(row_sums == row_sums.max()) > max(0.1 * len(row_sums), 1))


def find_mismatch(
    stored: StoredTotals, margins: Margins, gene_totals: Floats, metadata: CountMetadata, *, may_be_complete: bool
) -> TotalsMismatch | None:
    """Return why removed genes cannot explain the excess of `stored` over the row sums, or None if they can.

    `may_be_complete` means that nothing but `stored` indicates that the matrix is less than a whole transcriptome.
    """
    totals = stored.molecules
    row_sums = margins.cell_totals
    if not (totals >= row_sums).all():
        return TotalsMismatch.BELOW_ROW_SUMS
    # Of each cell's detected features.
    n_removed = None
    if stored.detected_features is not None:
        n_removed = np.maximum(stored.detected_features - margins.cells.nonzeros, 0)
    if n_removed is not None and n_removed.any():
        overall_mean = totals.sum() / (n_removed + margins.cells.nonzeros).sum()
        removed_mean = (totals - row_sums).sum() / n_removed.sum()
        if removed_mean > MAX_FEATURE_MEAN_RATIO * overall_mean:
            return TotalsMismatch.ABUNDANT_FEATURES
    if row_sums.sum() >= COMPLETE_FRACTION * totals.sum():
        return None
    if _are_cells_downsampled(stored, margins) or _are_genes_downsampled(gene_totals, metadata):
        return TotalsMismatch.DOWNSAMPLED
    return None if _are_proportional(totals, margins, n_removed, may_be_complete) else TotalsMismatch.NOT_PROPORTIONAL


def has_dropped_genes(stored: StoredTotals, mismatch: TotalsMismatch, margins: Margins) -> bool:
    """Return whether totals that have `mismatch` still show that a large matrix lacks some of the expressed genes."""
    if mismatch is TotalsMismatch.BELOW_ROW_SUMS:
        is_known = stored.molecules > 0
        totals = stored.molecules[is_known]
        row_sums = margins.cell_totals[is_known]
        return bool(np.mean(totals >= row_sums) > 0.9 and row_sums.sum() < MIN_FILTERED_FRACTION * totals.sum())
    if mismatch is TotalsMismatch.NOT_PROPORTIONAL:
        # The excess is in dropped genes or in antibodies. A selection of genes is small, and has no undetected ones.
        nonzeros = margins.genes.nonzeros[margins.genes.is_counted > 0]
        return len(nonzeros) <= MAX_SELECTED_GENES and bool(np.mean(nonzeros == 0) < MAX_UNDETECTED_FRACTION)
    return False


def _are_proportional(totals: Floats, margins: Margins, n_removed: Floats | None, may_be_complete: bool) -> bool:
    """Return whether the row sums are proportional to `totals`, or are too small to test."""
    row_sums = margins.cell_totals
    n_genes = margins.genes.is_counted.sum()
    has_counts = row_sums > 0
    log_totals = np.log(totals[has_counts])
    log_sums = np.log(row_sums[has_counts])
    if may_be_complete and (n_removed is None or n_removed.mean() < MAX_ANTIBODY_PANEL_SIZE):
        return bool(has_counts.any() and np.std(log_sums - log_totals) < MAX_LOG_RATIO_SD)
    if n_genes >= MIN_INFORMATIVE_GENES and np.median(row_sums) >= MIN_INFORMATIVE_MOLECULES and np.ptp(log_totals) > 0:
        coefficients, unscaled_covariance = np.polyfit(log_totals, log_sums, 1, cov="unscaled")
        residuals = log_sums - np.polyval(coefficients, log_totals)
        residual_variance = np.sum(residuals**2) / max(len(log_sums) - 2, 1)
        slope_se = np.sqrt(residual_variance * unscaled_covariance[0, 0])
        return not coefficients[0] + Z_THRESHOLD * slope_se < MIN_SLOPE
    return True


def _are_cells_downsampled(stored: StoredTotals, margins: Margins) -> bool:
    """Detect downsampling: many cells have the same depth, or the retained fraction has only binomial variance."""
    has_total = stored.molecules > 0
    totals = stored.molecules[has_total]
    row_sums = margins.cell_totals[has_total]
    if row_sums.mean() < MIN_INFORMATIVE_MOLECULES or len(row_sums) < MIN_CELLS_FOR_DOWNSAMPLING_TEST:
        return False
    if has_common_max_depth(row_sums):
        return True
    fraction = row_sums.sum() / totals.sum()
    # Downsampling retains a detected feature with at least the probability that it retains a molecule.
    detected_features = stored.detected_features
    if detected_features is not None and margins.cells.nonzeros.sum() < fraction * detected_features.sum():
        return False
    pearson_statistic = np.mean((row_sums - fraction * totals) ** 2 / (fraction * (1 - fraction) * totals))
    return bool(pearson_statistic < 1 + Z_THRESHOLD * np.sqrt(2 / len(row_sums)))


def _are_genes_downsampled(gene_totals: Floats, metadata: CountMetadata) -> bool:
    """Return whether genes lost more molecules since Scanpy's QC metrics than removed cells can account for."""
    qc_totals = metadata.qc_gene_totals
    qc_means = metadata.qc_gene_means
    if qc_totals is None or qc_means is None:
        return False
    is_informative = (qc_totals >= MIN_INFORMATIVE_MOLECULES) & (qc_means > 0)
    if not is_informative.any():
        return False
    n_cells = len(metadata.cell_names)
    original_n_cells = np.median(qc_totals[is_informative] / qc_means[is_informative])
    removed_cell_fraction = abs(1 - n_cells / original_n_cells)
    # A few genes may all be markers of the removed cells.
    if removed_cell_fraction * n_cells > 0.5 and is_informative.sum() < MIN_INFORMATIVE_GENES:
        return False
    retained_fraction = np.median(gene_totals[is_informative] / qc_totals[is_informative])
    return bool(retained_fraction < COMPLETE_FRACTION - MAX_FILTERED_DEPTH_RATIO * removed_cell_fraction)
