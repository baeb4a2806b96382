"""Evidence that row sums are not the cells' totals over all genes. Each detector yields the reasons that it finds."""

from collections.abc import Iterator
from string.templatelib import Template

import numpy as np
import pandas as pd

from .._counts.margins import Margins
from .._counts.store import Store
from .._counts.values import as_counts
from .count_metadata import AVERAGE_VARIABILITY_SCORES, DETECTED_GENES_COLUMN, WHOLE_TRANSCRIPTOME_GENES, CountMetadata

# Row sums are size factors only with `MIN_GENES` genes, and below `SMALL_PANEL_GENES` only with `MIN_MEDIAN_TOTAL`.
MIN_GENES = 30
SMALL_PANEL_GENES = 100
MIN_MEDIAN_TOTAL = 10

# Of the genes that a cell once had, the fraction that remains without, and with, a filter that removed every gene
# detected in under `RARE_DETECTION_RATE` of the cells.
MIN_DETECTED_FRACTION = 2 / 3
MIN_FILTERED_DETECTED_FRACTION = 1 / 2
RARE_DETECTION_RATE = 0.02

MIN_VARIABLE_FRACTION = 0.9  # of a selection of variable genes, to which some markers may have been added
# A panel is all "variable" too if it has fewer genes than were requested, but about half of its scores are below the
# average. The fraction is less precise in a small panel.
DEFAULT_VARIABLE_GENES = 2000
MIN_LOW_SCORE_FRACTION = 0.45
MIN_SMALL_PANEL_LOW_SCORE_FRACTION = 0.05

MAX_FEATURE_FRACTION = 0.6  # of all molecules; a spike-in can have 0.35
# Among this many genes, one that exceeds that fraction, as HBB does in red cells, is accepted if it varies like a gene.
MIN_GENES_WITH_DOMINANT_GENE = 1000
MIN_DEPTH_CORRELATION = 0.3
MIN_ROW_INDEX_LENGTH = 100


def detect_small_panel(margins: Margins) -> Iterator[Template]:
    """Yield evidence that the matrix has too few genes or molecules."""
    n_genes = margins.genes.is_counted.sum()
    median_total = np.median(margins.cell_totals)
    if n_genes < MIN_GENES or (n_genes < SMALL_PANEL_GENES and median_total < MIN_MEDIAN_TOTAL):
        yield t"it has only {n_genes} genes, with a median of {median_total:g} counts per cell"


def detect_missing_genes(margins: Margins, metadata: CountMetadata) -> Iterator[Template]:
    """Yield evidence that the cells had more detected genes than a filter for rare genes can have removed."""
    if metadata.detected_genes is None:
        return
    has_rare_genes = margins.genes.nonzeros.min() < RARE_DETECTION_RATE * len(margins.cells)
    min_fraction = MIN_DETECTED_FRACTION if has_rare_genes else MIN_FILTERED_DETECTED_FRACTION
    is_known = np.isfinite(metadata.detected_genes)
    if margins.cells.nonzeros[is_known].sum() < min_fraction * metadata.detected_genes[is_known].sum():
        yield t"it lacks many of the genes that obs[{DETECTED_GENES_COLUMN!r}] counts"


def detect_variable_gene_subset(metadata: CountMetadata) -> Iterator[Template]:
    """Yield evidence in `var` that only the highly variable genes were kept."""
    n_genes = len(metadata.feature_names)
    low_score_fractions = {
        name: np.mean(~(scores > AVERAGE_VARIABILITY_SCORES[name]))
        for name, scores in metadata.variability_scores.items()
    }
    columns = [name for name, fraction in low_score_fractions.items() if fraction == 0]
    min_fraction = MIN_LOW_SCORE_FRACTION if n_genes >= DEFAULT_VARIABLE_GENES else MIN_SMALL_PANEL_LOW_SCORE_FRACTION
    if low_score_fractions:
        lacks_low_scores = bool(min(low_score_fractions.values()) < min_fraction)
    else:
        lacks_low_scores = n_genes >= DEFAULT_VARIABLE_GENES
    for name, flags in metadata.variable_gene_flags.items():
        is_variable = flags == 1
        is_too_large_for_panel = is_variable.all() and n_genes >= WHOLE_TRANSCRIPTOME_GENES
        if is_too_large_for_panel or (lacks_low_scores and is_variable.mean() >= MIN_VARIABLE_FRACTION):
            columns.append(name)
    for name in columns:
        yield t"it has only the highly variable genes, according to var[{name!r}]"


def detect_non_gene_columns(store: Store, margins: Margins, feature_names: pd.Index) -> Iterator[Template]:
    """Yield evidence of columns that are not genes whatever their names, and would dominate the row sums."""
    genes = margins.genes
    n_cells = len(margins.cells)
    totals = genes.total * genes.is_counted
    for column in np.flatnonzero(totals > MAX_FEATURE_FRACTION * totals.sum()).tolist():
        if genes.is_counted.sum() < MIN_GENES_WITH_DOMINANT_GENE or not _is_gene_like(store, margins, column):
            yield t"{feature_names[column]!r} has more than {MAX_FEATURE_FRACTION:.0%} of the molecules"
    is_half_of_row_sums = (2 * totals == totals.sum()) & (2 * genes.max_count == margins.cells.total.max())
    for name in feature_names[is_half_of_row_sums & (np.count_nonzero(totals) > 2)]:
        yield t"{name!r} appears to be the sum of the other genes"
    is_sum_of_range = 2 * totals == n_cells * (2 * genes.max_count - n_cells + 1)
    is_dense = genes.nonzeros >= max(n_cells - 1, MIN_ROW_INDEX_LENGTH)
    for name in feature_names[is_sum_of_range & is_dense & (genes.singletons <= 1)]:
        yield t"{name!r} appears to be an index of the {n_cells:,} rows"


def _is_gene_like(store: Store, margins: Margins, column: int) -> bool:
    """Return whether `column` rises with depth, or is high in only some cells. Coordinates and ids do neither."""
    block = store.compute([store.read(slice(0, len(margins.cells)), np.array([column]), as_counts)])[0]
    values = block.toarray().ravel()
    if np.quantile(values, 0.1) < 0.02 * values.mean():
        return True
    log_values = np.log1p(values)
    log_depths = np.log1p(margins.cell_totals - values)
    covariance = np.mean((log_values - log_values.mean()) * log_depths)
    return bool(np.ptp(values) > 0 and covariance > MIN_DEPTH_CORRELATION * log_values.std() * log_depths.std())
