"""A stored result of `correlate_genes`.

The record has groups x pairs of each statistic. The table in `varm` has each gene's index in those pairs, so it
follows the genes through subsetting and reordering.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from anndata import AnnData

from ..._core.arrays import as_list, format_names, to_string_list
from ..._core.errors import InputError, Parameter
from ..._core.types import Columns, Floats, Ints
from ..._inference.correlations.estimation import MIN_RESIDUAL_DF
from ..._inference.correlations.pairs import get_pair_indices
from ..._inference.correlations.pvalues import compute_pvalues, compute_qvalues
from ..inputs.design import format_group_label
from ..inputs.genes import get_gene_names, resolve_gene_indices
from ..storage.keys import ResultKey
from ..storage.records import is_record, load_lazy_arrays
from ..storage.tables import StoredTable

TOOL = "correlate_genes"
ESTIMATES = ("shrunk", "unshrunk")
VALUES = (*ESTIMATES, "pval", "qval")


class StoredCorrelations(StoredTable):
    """The correlations of one group. Without `groupby`, the result that has `group` is looked up."""

    def __init__(self, adata: AnnData, key: str | None, groupby: Columns, group: Any) -> None:
        super().__init__(adata, TOOL, ResultKey(key, as_list(groupby) or _find_groupby(adata, key, group)))
        if group is not None and not self.is_grouped:
            raise InputError(
                t"{Parameter('group', group)} needs correlations within groups. Pass {Parameter('groupby')} to "
                t"scp.tl.correlate_genes."
            )
        self.group_index = self.get_group_index(group)
        if self.record["n_cells"][self.group_index] == 0:
            raise InputError(
                t"{Parameter('group', group)} has no correlations, which need {MIN_RESIDUAL_DF} more cells "
                t"than batches."
            )

    def resolve_genes(self, genes: str | int | Sequence[str | int] | None, gene_symbols: str | None) -> Ints:
        """Return the indices of `genes` in the AnnData, or for None those of all genes that were correlated."""
        indices = (
            np.arange(self.adata.n_vars) if genes is None else resolve_gene_indices(self.adata, genes, gene_symbols)
        )
        is_missing = ~np.isin(indices, self.fitted_genes)
        if is_missing.all() or (genes is not None and is_missing.any()):
            names = format_names(get_gene_names(self.adata, gene_symbols)[indices[is_missing]])
            raise InputError(
                t"These {Parameter('genes')} are not among the {self.record['n_genes']:,} that {self.tool_call} "
                t"correlated: {names}. Select them with its {Parameter('mask_var')}, or raise its "
                t"{Parameter('n_top_genes')}."
            )
        return indices[~is_missing]

    def read_matrix(self, genes: Ints, value: str) -> Floats:
        """Return `genes` x `genes` of one of `VALUES`. The diagonal is 1 for estimates, and NaN for tests."""
        matrix_indices = self["matrix_index"][genes, 0].astype(np.int64)
        pair_indices = get_pair_indices(matrix_indices, int(self.record["n_genes"]))
        pair_values = np.asarray(self.record[value if value in ESTIMATES else "score"][self.group_index])
        if value == "qval":
            pair_values = compute_qvalues(pair_values)
        matrix = pair_values[pair_indices].astype(np.float64)
        matrix[pair_indices < 0] = 1 if value in ESTIMATES else np.nan
        return compute_pvalues(matrix) if value == "pval" else matrix


def _find_groupby(adata: AnnData, key: str | None, group: Any) -> Columns:
    """Return the grouping of the result under `key` that has `group`, or else of any result, for its error."""
    ungrouped_name = ResultKey(key).get_slot_name(TOOL)
    if group is None and ungrouped_name in adata.uns:
        return None
    records = {
        name: entry
        for name, entry in adata.uns.items()
        if is_record(entry) and name.startswith(f"{ungrouped_name}_by_")
    }
    label = format_group_label(group)
    matches = [name for name, record in records.items() if label in to_string_list(load_lazy_arrays(record["groups"]))]
    if len(matches) > 1:
        raise InputError(
            t"Pass {Parameter('groupby')}, because several results have {Parameter('group', group)}: "
            t"{format_names(matches)}."
        )
    name = next(iter(matches or records), None)
    return None if name is None else to_string_list(load_lazy_arrays(records[name]["params"]["groupby"]))
