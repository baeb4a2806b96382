"""The table of samples that is stored with a result of `compare_groups`, and the genes' means in those samples."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from ..._core.arrays import to_string_array, to_string_list
from ..._core.errors import InputError
from ..._core.hints import Hint
from ..._core.log import logger
from ..._core.threads import Pool
from ..._core.types import Floats, Ints
from ..._measurement.fit_input import FitInput
from ..inputs.contrasts import Experiment
from ..inputs.samples import EXCLUSION_REASONS, INCLUDED
from ..storage.size_factor_column import check_size_factor_edit
from .counts import find_result_counts
from .group_comparison import GroupComparison

# The stored code is an index into this tuple, so the order is fixed.
SAMPLE_REASONS = (*EXCLUSION_REASONS, "too_few_replicates", "confounded")
RESERVED_COLUMNS = ("gene", "n_cells", "depth", "normalization_factor", "is_excluded", "reason", "mean", "mean_se")


def pack_samples(
    experiment: Experiment, data: FitInput, normalization_factors: dict[int, Floats]
) -> tuple[Floats, dict[str, Any]]:
    """Return the array for `obsm`, with each cell's sample and size factor, and the table for the record.

    `normalization_factors` has, by the index of each tested contrast, the factor of each of its samples.
    """
    samples = experiment.samples
    reason_codes = np.where(samples.is_included, SAMPLE_REASONS.index("too_few_replicates"), samples.reason_codes)
    log_factor_sums = np.zeros(len(reason_codes))
    n_contrasts = np.zeros(len(reason_codes))
    for index, comparison in enumerate(experiment.comparisons):
        if index not in normalization_factors:
            reason_codes[comparison.members] = SAMPLE_REASONS.index(comparison.contrast.untestable_reason)
    for index, factors in normalization_factors.items():
        comparison = experiment.comparisons[index]
        reason_codes[comparison.members] = INCLUDED
        # A pooled reference merges samples, so its factors do not apply to them.
        is_unmerged = (comparison.contrast.arm_codes[comparison.member_codes] == 1) | (
            not experiment.has_pooled_reference
        )
        log_factor_sums[comparison.members] += is_unmerged * np.log(factors[comparison.member_codes])
        n_contrasts[comparison.members] += is_unmerged
    numbers = samples.obs.select_dtypes("number")
    labels = samples.obs.drop(columns=numbers.columns)
    table = {
        "columns": to_string_array(list(samples.obs.columns)),
        "numeric_columns": to_string_array(list(numbers.columns)),
        "numbers": numbers.to_numpy(np.float64).ravel(),
        "labels": to_string_array(labels.fillna("").to_numpy().ravel().tolist()),
        "n_cells": samples.n_cells,
        "depth": samples.compute_means(data.size_factors),
        "normalization_factor": np.exp(log_factor_sums / np.maximum(n_contrasts, 1)),
        "reason": reason_codes,
        "target_sum": data.median_size_factor,
    }
    return np.column_stack([samples.cell_codes, data.size_factors]), table


class StoredSamples:
    """The samples of `comparison`, as they were when it was computed."""

    def __init__(self, comparison: GroupComparison) -> None:
        if "samples" not in comparison.record:
            raise InputError(
                t"adata.uns[{comparison.name!r}] has no samples, as an earlier version of {comparison.tool_call} "
                t"wrote it.",
                hint=Hint.RERUN_TOOL,
            )
        self._comparison = comparison
        self._table = comparison.record["samples"]

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each sample."""
        table = self._table
        n_samples = len(table["n_cells"])
        names = to_string_list(table["columns"])
        numeric_names = to_string_list(table["numeric_columns"])
        label_names = [name for name in names if name not in numeric_names]
        columns: dict[str, Any] = dict(zip(numeric_names, np.reshape(table["numbers"], (n_samples, -1)).T, strict=True))
        label_table = np.array(to_string_list(table["labels"]), object).reshape(n_samples, -1)
        for name, labels in zip(label_names, label_table.T, strict=True):
            columns[name] = pd.Categorical(
                np.where(labels == "", np.array(None), labels), pd.unique(labels[labels != ""])
            )
        frame = pd.DataFrame({f"group_{name}" if name in RESERVED_COLUMNS else name: columns[name] for name in names})
        return frame.assign(
            **{name: table[name] for name in ("n_cells", "depth", "normalization_factor")},
            is_excluded=table["reason"] != INCLUDED,
            reason=pd.Categorical.from_codes(table["reason"], SAMPLE_REASONS),
        )

    @cached_property
    def _cells(self) -> tuple[Ints, Floats]:
        """The sample code and the size factor of each current cell."""
        codes, size_factors = np.asarray(self._comparison.read_array("obsm", self._comparison.name)).T
        return codes.astype(np.int64), size_factors

    def compute_means(self, gene_indices: Ints, layer: str | None, pool: Pool) -> tuple[Floats, Floats]:
        """Return genes x samples of the means and their standard errors, with NaN for samples that lack cells now."""
        table = self._table
        codes, size_factors = self._cells
        check_size_factor_edit(self._comparison.adata, size_factors, self._comparison.result_key.key)
        counts = find_result_counts(self._comparison, pool, layer)
        n_cells = table["n_cells"]
        cells = np.flatnonzero(codes >= 0)
        membership = sparse.csc_array((np.ones(len(cells)), (codes[cells], cells)), shape=(len(n_cells), len(codes)))
        weighted_membership = membership @ sparse.diags_array(size_factors)
        genes, gene_order = np.unique(gene_indices, return_inverse=True)
        totals, squares, cross_products = np.zeros((3, len(n_cells), len(genes)))
        tiles = counts.make_tiles(genes)
        for tile, block in zip(tiles, pool.stream(counts.read, tiles, "summing"), strict=True):
            x = block.astype(np.float64)
            columns = np.searchsorted(genes, tile.genes)
            totals[:, columns] += (membership[:, tile.cells] @ x).toarray()
            squares[:, columns] += (membership[:, tile.cells] @ x.power(2)).toarray()
            cross_products[:, columns] += (weighted_membership[:, tile.cells] @ x).toarray()
        is_complete = membership.sum(axis=1) == n_cells
        if n_incomplete := np.count_nonzero(~is_complete):
            logger.warning("%d samples have lost cells since the comparison, so their means are missing", n_incomplete)
        exposures = np.where(is_complete, n_cells * table["depth"], np.nan)[:, None]
        rates = totals / exposures
        # The variance of a ratio estimator: the sum over cells of (x - rate · s)², over the squared exposure.
        residual_squares = squares - 2 * rates * cross_products + rates**2 * (membership @ size_factors**2)[:, None]
        corrections = n_cells / np.where(n_cells > 1, n_cells - 1, np.nan)
        standard_errors = np.sqrt(np.maximum(residual_squares, 0) * corrections[:, None]) / exposures
        scales = table["target_sum"] / table["normalization_factor"]
        return rates.T[gene_order] * scales, standard_errors.T[gene_order] * scales
