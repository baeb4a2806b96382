"""A stored result of `estimate_responders`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._core.arrays import to_string_array, to_string_list
from ..._core.types import Ints
from ..._inference.responders.estimate import REASONS, ResponderEstimate
from ..inputs.contrasts import Experiment
from ..storage.keys import ResultKey
from ..storage.records import StoredResult

ESTIMATE_RESPONDERS = "estimate_responders"
COLUMNS = (
    "fraction",
    "lower",
    "upper",
    "reason",
    "n_changed_genes",
    "pval_score",
    "n_cells_group",
    "n_cells_reference",
)


def pack_estimates(
    experiment: Experiment, estimates: Sequence[ResponderEstimate], n_changed_genes: Ints
) -> dict[str, Any]:
    """Return the fields of the record. `estimates` and `n_changed_genes` have an entry for each comparison."""
    contrasts = [comparison.contrast for comparison in experiment.comparisons]
    n_reference, n_group = np.transpose([contrast.sum_by_arm(contrast.n_cells) for contrast in contrasts])
    table = pd.DataFrame(estimates).assign(
        reason=pd.Categorical([estimate.reason for estimate in estimates], REASONS).codes,
        n_changed_genes=n_changed_genes,
        n_cells_group=n_group,
        n_cells_reference=n_reference,
    )
    return {
        "table": {name: table[name].to_numpy(np.float64) for name in COLUMNS},
        "group_parts": to_string_array([part for parts in experiment.labels.label_parts for part in parts]),
    }


class StoredResponders(StoredResult):
    """The table of fractions, which describes the cells from which it was computed."""

    def __init__(self, adata: AnnData, result_key: ResultKey) -> None:
        super().__init__(adata, ESTIMATE_RESPONDERS, result_key)
        self.check_fingerprints()
        self.reference = str(self.params["reference"])
        self.within = to_string_list(self.params["within"])

    @property
    def group_parts(self) -> list[list[str]]:
        """Each comparison's group, followed by its `within` labels."""
        parts = np.array(to_string_list(self.record["group_parts"]), object)
        return list(parts.reshape(-1, 1 + len(self.within)).tolist())

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each comparison."""
        table = pd.DataFrame({name: np.asarray(self.record["table"][name]) for name in COLUMNS})
        table = table.astype({name: np.int64 for name in COLUMNS if name.startswith("n_")})
        table["reason"] = pd.Categorical.from_codes(table["reason"].astype(np.int64), REASONS)
        names = ["group", *(f"group_{name}" if name in ("group", *COLUMNS) else name for name in self.within)]
        for index, (name, *labels) in enumerate(zip(names, *self.group_parts, strict=True)):
            table.insert(index, name, pd.Categorical(labels, list(dict.fromkeys(labels))))
        return table
