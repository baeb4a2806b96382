"""Validation that a matrix of integers contains the UMI counts of cells. `check_counts=False` skips all of it."""

from string.templatelib import Template

import numpy as np
import pandas as pd

from .._core.errors import InputError
from .._core.hints import Hint
from .._core.types import Bools, Floats
from .._counts.margins import Margins
from .._counts.tiles import Counts
from .._counts.values import as_counts
from .count_metadata import SCT_TOTALS_COLUMN, WHOLE_TRANSCRIPTOME_GENES, CountMetadata
from .row_sums import MIN_GENES

# A singleton is a count of 1. In real data, three quarters or more of a rare gene's nonzeros are singletons.
MAX_RARE_DETECTION_RATE = 0.1
MIN_RARE_GENES = 40
MIN_RARE_NONZEROS = 200
MIN_SINGLETON_FRACTION = 0.5
MIN_SUBSET_SINGLETON_FRACTION = 0.3  # lower, as a subset of genes may be enriched for the markers of rare cell types
# Singletons also dominate in a cell that has many detected genes, but fewer than half of all genes.
MIN_DETECTED_GENES = 100
MIN_CELL_SINGLETON_FRACTION = 0.02
MAX_OUTLIER_CELL_FRACTION = 0.01

# The zeros of genes with a mean count in this range are tested. In real data, at most 0.1% of them have too few.
ZERO_TEST_MEAN_RANGE = (0.3, 2.5)
MIN_ZERO_TEST_GENES = 100
MIN_ZEROS_Z = -3.0
MAX_UNDERDISPERSED_FRACTION = 0.03
# Values that were normalised and then rounded have row sums that vary less than real depths. Only then are cells read.
MAX_NORMALISED_LOG_TOTAL_SD = 0.25
MIN_HISTOGRAM_GENES = 1000
HISTOGRAM_CELLS = 64
MAX_HISTOGRAM_VALUE = 12
MAX_HISTOGRAM_Z = 4.0
MAX_IRREGULAR_CELL_FRACTION = 0.1

BARCODE = r"[ACGT]{12}"
ENSEMBL_ID = r"ENS[A-Z]*G\d{6}"
# Names that only genes have, and of which any whole transcriptome has many.
GENE_NAME = (
    rf"(?i){ENSEMBL_ID}|(?:FBgn|WBGene|AT\dG|ERCC-|MT-N?[A-Z]{{1,3}})\d"
    r"|(?:M?RP[LS]\d+[A-Z]?|ACTB|GAPDH|MALAT1|B2M|EEF1A1|TMSB4X)$"
)
# The suffix of a column with a gene's unspliced molecules, as in the USA mode of alevin-fry.
UNSPLICED_NAME = r"(?:-[UI]|[-_.](?i:unspliced|introns?|nascent))$"
MIN_UNSPLICED_FRACTION = 0.15
MAX_CHECKED_NAMES = 1000
# The standard deviation of log totals is above this threshold across genes, and below it across cells.
LOG_TOTAL_SD_THRESHOLD = 0.9
MIN_SD_RATIO = 1.5  # for two such standard deviations to differ
# Orientation is tested only in a sparse matrix with enough columns.
MIN_ORIENTATION_COLUMNS = 50
MAX_ORIENTATION_DENSITY = 0.6

# Rows are mostly empty droplets if their median total is low, both in molecules and relative to the median that is
# weighted by molecules.
MAX_EMPTY_DROPLET_TOTAL = 500
MAX_EMPTY_DROPLET_FRACTION = 0.05


def validate_axis_names(metadata: CountMetadata) -> None:
    """Raise InputError if the column names are cell barcodes, or show that each gene has several columns."""
    names = metadata.feature_names
    if _get_match_fraction(names, BARCODE) > 0.5 > _get_match_fraction(metadata.cell_names, BARCODE):
        raise _create_orientation_error(t"its column names are barcodes, such as {names[0]!r}")
    if len(names) >= MIN_GENES and _get_match_fraction(names, UNSPLICED_NAME) > MIN_UNSPLICED_FRACTION:
        raise InputError(
            t"Spliced and unspliced counts are in separate columns, such as "
            t"{names[names.str.contains(UNSPLICED_NAME)][0]!r}, as in the USA mode of alevin-fry. Sum each gene's "
            t"columns, or keep only the spliced ones.",
            hint=Hint.SKIP_COUNT_CHECKS,
        )


def validate_umi_counts(counts: Counts, metadata: CountMetadata) -> None:
    """Raise InputError if `counts` appear to be read counts, or normalised or depth-corrected values."""
    margins = counts.margins
    _check_gene_singleton_fraction(margins)
    _check_cell_singleton_fraction(margins, metadata.cell_names)
    _check_depth_correction(margins.cell_totals, metadata)
    _check_zero_fractions(margins)
    _check_value_histograms(counts)


def validate_cell_totals(
    margins: Margins, metadata: CountMetadata, size_factors: Floats, cell_mask: Bools, *, are_inferred: bool
) -> None:
    """Raise InputError if the totals of the rows in `cell_mask` indicate genes or empty droplets.

    Size factors from the user may have any scale, and the row sums of a few genes are not totals. If neither is
    usable, nothing is checked.
    """
    row_sums = margins.cell_totals
    if are_inferred or np.array_equal(size_factors, row_sums):
        totals = size_factors[cell_mask]
    elif len(margins.genes) > WHOLE_TRANSCRIPTOME_GENES and row_sums[cell_mask].any():
        totals = row_sums[cell_mask & (row_sums > 0)]
    else:
        return
    sorted_totals = np.sort(totals)
    _check_orientation(margins, metadata, sorted_totals)
    _check_empty_droplets(sorted_totals)


def _get_match_fraction(names: pd.Index, pattern: str) -> float:
    """Return the fraction of `names` that contain `pattern`, estimated from a sample if there are many."""
    # Not a stride, which could be in phase with alternating names.
    indices = np.random.default_rng(0).choice(len(names), min(len(names), MAX_CHECKED_NAMES), replace=False)
    return float(np.mean(names[indices].astype(str).str.contains(pattern)))


def _has_oriented_names(metadata: CountMetadata) -> bool:
    """Return whether the names show that rows are cells and columns are genes."""
    rows_have_genes, columns_have_genes = (
        names.astype(str).str.match(GENE_NAME).any() for names in (metadata.cell_names, metadata.feature_names)
    )
    return not rows_have_genes and (columns_have_genes or _get_match_fraction(metadata.cell_names, BARCODE) > 0.5)


def _check_gene_singleton_fraction(margins: Margins) -> None:
    genes = margins.genes[margins.genes.is_counted > 0]
    rare_genes = genes[(genes.nonzeros > 0) & (genes.nonzeros <= MAX_RARE_DETECTION_RATE * len(margins.cells))]
    if len(rare_genes) < MIN_RARE_GENES or rare_genes.nonzeros.sum() < MIN_RARE_NONZEROS:
        return
    min_fraction = MIN_SINGLETON_FRACTION if len(genes) > WHOLE_TRANSCRIPTOME_GENES else MIN_SUBSET_SINGLETON_FRACTION
    singleton_fraction = np.median(rare_genes.singletons / rare_genes.nonzeros)
    if singleton_fraction < min_fraction:
        raise InputError(
            t"The values appear to be reads, or scaled or normalised values: only {singleton_fraction:.0%} of a rare "
            t"gene's nonzero counts are 1, and UMI counts have at least {min_fraction:.0%}. {Hint.LOAD_UMI_COUNTS}",
            hint=Hint.SKIP_COUNT_CHECKS,
        )


def _check_cell_singleton_fraction(margins: Margins, cell_names: pd.Index) -> None:
    cells = margins.cells
    n_genes = np.count_nonzero(margins.genes.is_counted)
    is_testable = (cells.nonzeros >= MIN_DETECTED_GENES) & (cells.nonzeros < n_genes / 2)
    is_outlier = is_testable & (cells.singletons < MIN_CELL_SINGLETON_FRACTION * cells.nonzeros)
    is_typical = is_testable & (cells.singletons > MIN_SINGLETON_FRACTION * cells.nonzeros)
    n_outliers = is_outlier.sum()
    are_others_typical = is_typical.sum() > (is_testable & ~is_outlier).sum() / 2
    if n_outliers > MAX_OUTLIER_CELL_FRACTION * len(cells) and are_others_typical:
        raise InputError(
            t"The values appear to be reads or normalised values in {n_outliers:,} cells, such as "
            t"{cell_names[is_outlier.argmax()]!r}, in which fewer than {MIN_CELL_SINGLETON_FRACTION:.0%} of the "
            t"nonzero counts are 1. {Hint.LOAD_UMI_COUNTS}",
            hint=Hint.SKIP_COUNT_CHECKS,
        )


def _check_depth_correction(row_sums: Floats, metadata: CountMetadata) -> None:
    """Raise InputError if `row_sums` are stored totals shrunk towards a common depth, from both sides."""
    for stored in metadata.stored_totals:
        has_counts = (stored.molecules > 0) & (row_sums > 0)
        original = stored.molecules[has_counts]
        current = row_sums[has_counts]
        if not has_counts.any() or (original != np.rint(original)).any():
            continue
        is_two_sided = np.mean(current > original) > 0.1 and np.mean(current < original) > 0.1
        if is_two_sided and np.log(current).std() < np.log(original).std() / MIN_SD_RATIO:
            raise _create_depth_correction_error(stored.name)
        matches_sct = metadata.sct_totals is not None and np.array_equal(metadata.sct_totals, row_sums)
        if matches_sct and (original != current).any():
            raise _create_depth_correction_error(SCT_TOTALS_COLUMN)


def _check_zero_fractions(margins: Margins) -> None:
    """Raise InputError if many genes have fewer zeros than Poisson measurement allows, as after scaling counts down.

    By Jensen's inequality, a gene with the mean count m is zero in at least exp(-m) of the cells.
    """
    n_cells = len(margins.cells)
    genes = margins.genes[margins.genes.is_counted > 0]
    means = genes.total / n_cells
    is_testable = (means > ZERO_TEST_MEAN_RANGE[0]) & (means < ZERO_TEST_MEAN_RANGE[1])
    n_rare_genes = np.count_nonzero((means > 0) & (means < MAX_RARE_DETECTION_RATE))
    if is_testable.sum() < MIN_ZERO_TEST_GENES or n_rare_genes < MIN_RARE_GENES:
        return
    means = means[is_testable]
    min_fractions = np.exp(-means)
    zero_fractions = 1 - genes.nonzeros[is_testable] / n_cells
    # The last term accounts for the estimation of the mean.
    variances = min_fractions * (1 - min_fractions - means * min_fractions) / n_cells
    underdispersed_fraction = np.mean((zero_fractions - min_fractions) / np.sqrt(variances) < MIN_ZEROS_Z)
    if underdispersed_fraction > MAX_UNDERDISPERSED_FRACTION:
        raise InputError(
            t"The values appear to be normalised and then rounded: {underdispersed_fraction:.0%} of the moderately "
            t"expressed genes have fewer zeros than UMI counts can. {Hint.LOAD_UMI_COUNTS}",
            hint=Hint.SKIP_COUNT_CHECKS,
        )


def _check_value_histograms(counts: Counts) -> None:
    """Raise InputError if the values of many cells have the peaks and gaps that scaling and rounding leave.

    Let h[k] be the number of a cell's genes with the count k. Under Poisson measurement of any expression, k! h[k] is
    log-convex in expectation, so h[k]^2 <= h[k - 1] h[k + 1] (k + 1) / k. Rounding maps unequal numbers of counts to
    neighbouring values, which violates this.
    """
    margins = counts.margins
    totals = margins.cell_totals
    genes = np.flatnonzero(margins.genes.is_counted)
    if len(genes) < MIN_HISTOGRAM_GENES or not totals.any():
        return
    lower, upper = np.log(np.quantile(totals[totals > 0], [0.16, 0.84]))
    is_dense = margins.genes.nonzeros[genes].min() > len(totals) / 2
    if (upper - lower) / 2 > MAX_NORMALISED_LOG_TOTAL_SD or is_dense:
        return
    store = counts.store
    entries = store.compute([store.read(slice(0, min(len(totals), HISTOGRAM_CELLS)), genes, as_counts)])[0].tocoo()
    is_low = entries.data <= MAX_HISTOGRAM_VALUE
    histograms = np.full((entries.shape[0], MAX_HISTOGRAM_VALUE), 0.5)
    np.add.at(histograms, (entries.row[is_low], entries.data[is_low] - 1), 1)
    values = np.arange(2, MAX_HISTOGRAM_VALUE)
    bounds = np.sqrt(histograms[:, :-2] * histograms[:, 2:] * (values + 1) / values)
    # The root of a Poisson count has the variance 1/4, and that of the bound about 1/8.
    z_scores = (np.sqrt(histograms[:, 1:-1]) - np.sqrt(bounds)) / np.sqrt(3 / 8)
    is_irregular = z_scores.max(axis=1) > MAX_HISTOGRAM_Z
    if is_irregular.sum() > max(MAX_IRREGULAR_CELL_FRACTION * len(is_irregular), 1):
        raise InputError(
            t"The values appear to be normalised to about {np.median(totals):,.0f} per cell and then rounded: in "
            t"{is_irregular.sum()} of the first {len(is_irregular)} cells, some values are more frequent than their "
            t"neighbours allow in UMI counts. {Hint.LOAD_UMI_COUNTS}",
            hint=Hint.SKIP_COUNT_CHECKS,
        )


def _check_orientation(margins: Margins, metadata: CountMetadata, row_totals: Floats) -> None:
    genes = margins.genes
    column_totals = genes.total[(genes.total > 0) & (genes.is_counted > 0)]
    is_sparse = genes.nonzeros.sum() < MAX_ORIENTATION_DENSITY * len(column_totals) * len(margins.cells)
    if len(column_totals) < MIN_ORIENTATION_COLUMNS or not is_sparse:
        return
    row_sd = np.log(row_totals).std()
    column_sd = np.log(column_totals).std()
    if (
        row_sd > LOG_TOTAL_SD_THRESHOLD > column_sd
        and row_sd > MIN_SD_RATIO * column_sd
        and not _has_oriented_names(metadata)
    ):
        raise _create_orientation_error(
            t"the standard deviation of log totals is {row_sd:.2f} across rows and {column_sd:.2f} across columns, "
            t"but it is usually above {LOG_TOTAL_SD_THRESHOLD} across genes and below it across cells"
        )


def _check_empty_droplets(sorted_totals: Floats) -> None:
    median = np.median(sorted_totals)
    weighted_median = sorted_totals[np.searchsorted(np.cumsum(sorted_totals), sorted_totals.sum() / 2)]
    if median < min(MAX_EMPTY_DROPLET_TOTAL, MAX_EMPTY_DROPLET_FRACTION * weighted_median):
        raise InputError(
            t"Most rows appear to be empty droplets: half have {median:,.0f} counts or fewer, while half of the "
            t"molecules are in droplets of {weighted_median:,.0f} or more. {Hint.FILTER_EMPTY_DROPLETS}",
            hint=Hint.SKIP_COUNT_CHECKS,
        )


def _create_depth_correction_error(column: str) -> InputError:
    return InputError(
        t"According to obs[{column!r}], the values are corrected for depth, as by SCTransform. "
        t"{Hint.LOAD_UNCORRECTED_COUNTS}",
        hint=Hint.SKIP_COUNT_CHECKS,
    )


def _create_orientation_error(evidence: Template) -> InputError:
    return InputError(
        t"The matrix appears to be genes x cells: {evidence}. {Hint.TRANSPOSE}", hint=Hint.SKIP_COUNT_CHECKS
    )
