"""The entry point of the input layer: from an AnnData and public arguments to a validated `FitInput`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from anndata import AnnData

from ..._core.arrays import format_names
from ..._core.errors import InputError
from ..._core.hints import Hint
from ..._core.log import logger
from ..._core.threads import Pool
from ..._core.types import Columns, Mask, SizeFactors
from ..._counts.source_names import format_source
from ..._counts.tiles import Counts
from ..._measurement.bias import check_identifiable
from ..._measurement.count_validation import validate_axis_names, validate_cell_totals, validate_umi_counts
from ..._measurement.fit_input import FitInput
from .counts import find_counts
from .design import build_design, read_factor
from .masks import resolve_mask
from .metadata import read_count_metadata
from .size_factors import resolve_size_factors
from .sources import list_candidate_sources


class CountOptions(NamedTuple):
    """The public arguments that control how counts and size factors are read."""

    layer: str | None = None
    size_factors: SizeFactors = None
    round_counts: bool = False
    check_counts: bool = True
    n_jobs: int | None = None


class Selection(NamedTuple):
    """The public arguments that select genes and cells, and name the `obs` columns of the design."""

    mask_var: Mask = None
    mask_obs: Mask = None
    batch_key: Columns = None
    covariates: Columns = None
    groupby: Columns = None


def load_fit_input(adata: AnnData, options: CountOptions, selection: Selection) -> FitInput:
    """Validate the arguments and the counts, and resolve the size factors. `adata` is not modified."""
    # All validation that does not read the matrix comes first.
    sources = list_candidate_sources(adata, options.layer)
    metadata = read_count_metadata(adata)
    if options.check_counts:
        validate_axis_names(metadata)
    if not metadata.is_gene.all():
        logger.info("features that are not genes: %s", format_names(metadata.feature_names[~metadata.is_gene]))
    pool = Pool.from_n_jobs(options.n_jobs)
    gene_mask = metadata.is_gene if selection.mask_var is None else resolve_mask(adata, "var", selection.mask_var)
    cell_mask = resolve_mask(adata, "obs", selection.mask_obs)
    groups = read_factor(adata, selection.groupby, cell_mask, parameter="groupby")
    cell_mask &= groups.codes >= 0
    design = build_design(adata, selection.batch_key, selection.covariates, cell_mask)
    cell_mask &= design.batch.codes >= 0
    check_identifiable(design, groups, cell_mask, batch_key=selection.batch_key, groupby=selection.groupby)

    def validate_counts(counts: Counts) -> None:
        if options.check_counts:
            validate_umi_counts(counts, metadata)

    counts = find_counts(
        adata, pool, sources, round_counts=options.round_counts, validator=validate_counts, metadata=metadata
    )
    size_factors, size_factor_source = resolve_size_factors(adata, counts, metadata, options.size_factors, pool)
    logger.info("size factors are %s", size_factor_source)
    if n_empty_cells := int((cell_mask & (size_factors == 0)).sum()):
        logger.info("%d cells have no counts and are excluded", n_empty_cells)
    cell_mask &= size_factors > 0
    if not cell_mask.any():
        raise InputError(
            t"None of the {n_empty_cells:,} selected cells has any counts in {format_source(counts.source)}.",
            hint=Hint.CHECK_CELL_SELECTION,
        )
    if options.check_counts:
        validate_cell_totals(
            counts.margins, metadata, size_factors, cell_mask, are_inferred=options.size_factors is None
        )
    if n_empty_cells:
        groups = groups.drop_unused_labels(cell_mask)
        design = replace(design, batch=design.batch.drop_unused_labels(cell_mask))
        check_identifiable(design, groups, cell_mask, batch_key=selection.batch_key, groupby=selection.groupby)
    gene_indices = np.flatnonzero(gene_mask)
    return FitInput(
        counts, size_factors, size_factor_source, cell_mask, gene_indices, metadata.is_gene, groups, design, pool
    )
