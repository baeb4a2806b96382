"""Inference and validation of size factors. By default, a cell's size factor is its total count over all genes."""

from string.templatelib import Template

import numpy as np
import pandas as pd

from .._core.errors import InputError, Parameter
from .._core.hints import Hint
from .._core.threads import Pool
from .._core.types import Bools, Floats
from .._counts.margins import Margins, compute_margins
from .._counts.recovery import UnrecoverableError, recover_matrix
from .._counts.source_names import format_source, parse_layer_name
from .._counts.store import Store
from .._counts.tiles import Counts
from .count_metadata import WHOLE_TRANSCRIPTOME_GENES, AnnotatedStore, CountMetadata
from .row_sums import detect_missing_genes, detect_non_gene_columns, detect_small_panel, detect_variable_gene_subset
from .stored_totals import (
    MAX_SELECTED_GENES,
    TotalsMismatch,
    exceeds_row_sums,
    find_mismatch,
    has_common_max_depth,
    has_dropped_genes,
    is_depth_capped,
    subtract_non_gene_counts,
)

MAX_SIZE_FACTOR_RATIO = 1e12
# These layers contain a subset of each gene's molecules, so totals over all molecules do not apply to them.
PARTIAL_LAYERS = ("spliced", "unspliced", "ambiguous", "mature", "nascent")


def validate_size_factors(size_factors: Floats, margins: Margins, cell_names: pd.Index) -> None:
    """Raise InputError unless `size_factors` are finite and positive. A cell without counts may have 0."""

    def check_cells(is_invalid: Bools, requirement: Template) -> None:
        if is_invalid.any():
            cell = int(np.argmax(is_invalid))
            raise InputError(
                t"{Parameter('size_factors')} must {requirement}, but cell {cell_names[cell]!r} has "
                t"{size_factors[cell]:g}. Pass positive size factors, not their logarithms, or omit them."
            )

    check_cells(~np.isfinite(size_factors), t"be finite")
    check_cells(size_factors < 0, t"not be negative")
    check_cells((size_factors == 0) & (margins.cell_totals > 0), t"not be zero for a cell with counts")
    check_cells(
        (size_factors > 0) & (size_factors * MAX_SIZE_FACTOR_RATIO < size_factors.max()),
        t"be at least {1 / MAX_SIZE_FACTOR_RATIO:g} of their maximum",
    )


def infer_size_factors(counts: Counts, metadata: CountMetadata, pool: Pool) -> tuple[Floats, str]:
    """Return the most complete totals that are consistent with `counts`, and a description of their source.

    The candidates are the stored totals, the row sums of `raw`, and the row sums of `counts`. Raises InputError if only
    row sums remain, and they are not totals over all genes. The description is stored in `params["size_factors"]`.
    """
    margins = counts.margins
    source = counts.source
    is_partial_layer = parse_layer_name(source) in PARTIAL_LAYERS
    raw = metadata.get_raw() if metadata.has_wider_raw and source != "raw" and not is_partial_layer else None
    if raw is not None and (raw_margins := _compute_raw_margins(raw.store, raw, counts, pool)):
        margins = raw_margins
        source = "raw"

    n_genes = margins.genes.is_counted.sum()
    is_large = n_genes > WHOLE_TRANSCRIPTOME_GENES
    subset_evidence = list(detect_variable_gene_subset(metadata)) if len(margins.genes) == len(metadata.is_gene) else []
    may_be_complete = is_large and not subset_evidence
    # Whether the matrix detects fewer features than `obs` counts for another reason than dropped genes.
    has_fewer_molecules = is_large and (
        is_partial_layer or counts.round_counts or has_common_max_depth(margins.cell_totals)
    )
    rejection_reasons: list[Template] = []
    for stored in [] if is_partial_layer else metadata.stored_totals:
        stored = subtract_non_gene_counts(stored, margins)
        if not exceeds_row_sums(stored, margins.cell_totals, round_counts=counts.round_counts):
            continue
        if is_depth_capped(stored, margins.cell_totals):
            has_fewer_molecules = True
            break
        mismatch = find_mismatch(stored, margins, counts.gene_totals, metadata, may_be_complete=may_be_complete)
        if mismatch is None:
            return stored.molecules, f"adata.obs[{stored.name!r}]"
        has_fewer_molecules |= mismatch is TotalsMismatch.DOWNSAMPLED
        if not may_be_complete or has_dropped_genes(stored, mismatch, margins):
            rejection_reasons.append(t"the totals in obs[{stored.name!r}] {mismatch}")

    if raw is not None and source != "raw":
        if raw_margins := _recover_raw_margins(raw, counts, metadata, pool):
            return raw_margins.cell_totals, "row sums of the counts behind adata.raw"
        if n_genes <= MAX_SELECTED_GENES:
            rejection_reasons.append(t"adata.raw has more genes ({metadata.n_raw_features:,}), but not these counts")

    rejection_reasons += detect_small_panel(margins)
    if not has_fewer_molecules:
        rejection_reasons += detect_missing_genes(margins, metadata)
    rejection_reasons += subset_evidence
    raw = metadata.get_raw() if source == "raw" else None
    rejection_reasons += detect_non_gene_columns((raw or counts).store, margins, (raw or metadata).feature_names)
    if rejection_reasons and margins.cell_totals.any():
        raise InputError(
            t"Cannot infer {Parameter('size_factors')} from {format_source(counts.source)}: {rejection_reasons[0]}.",
            hint=Hint.PASS_TOTALS,
        )
    return margins.cell_totals, f"row sums of {format_source(source)}"


def _compute_raw_margins(store: Store, raw: AnnotatedStore, counts: Counts, pool: Pool) -> Margins | None:
    """Return the margins of `store`, which has the columns of `raw`, if it contains `counts`."""
    margins = compute_margins(store, raw.is_gene, pool, round_counts=counts.round_counts)
    if not isinstance(margins, Margins):
        return None
    if raw.columns is None:  # the genes were renamed
        return margins if np.isin(counts.gene_totals, margins.genes.total).all() else None
    return margins if np.array_equal(margins.genes.total[raw.columns], counts.gene_totals) else None


def _recover_raw_margins(raw: AnnotatedStore, counts: Counts, metadata: CountMetadata, pool: Pool) -> Margins | None:
    """Return the margins of the counts recovered from a normalised `raw`, if they contain `counts`."""
    candidate_totals = [stored.molecules for stored in metadata.stored_totals]
    try:
        recovered = recover_matrix(raw.store, metadata.cell_names.to_numpy(), candidate_totals, pool)
        return _compute_raw_margins(Store(recovered), raw, counts, pool)
    except UnrecoverableError:
        return None
