"""A stored result of `compare_groups`."""

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._core.arrays import as_list, to_string_list
from ..._inference.groups.confounders import GENE_CONFOUNDERS
from ..._inference.groups.responses import add_response_columns
from ..._inference.groups.testing import REASONS
from ..inputs.contrasts import REST_LABEL
from ..inputs.design import format_group_label
from ..storage.keys import ResultKey
from ..storage.tables import StoredTable


class GroupComparison(StoredTable):
    """The table of tests. Each entry of `groups` labels a contrast: its group, `within` labels and interaction label.

    The group of a trend is the name of its column.
    """

    def __init__(self, adata: AnnData, result_key: ResultKey) -> None:
        super().__init__(adata, "compare_groups", result_key)
        self.reference = str(self.params["reference"])
        # Earlier versions did not store the following.
        self.is_trend = bool(self.params.get("is_trend", False))
        self.has_pooled_reference = bool(self.params.get("has_pooled_reference", self.reference == REST_LABEL))
        self.interaction = to_string_list(self.params.get("interaction", []))
        self.interaction_reference = str(self.params.get("interaction_reference", ""))
        self.warning_messages = to_string_list(self.record.get("warning_messages", []))

    @property
    def is_group_difference(self) -> bool:
        """Whether the effect is the difference between the two arms, rather than a trend or an interaction."""
        return not self.is_trend and not self.interaction

    @property
    def part_names(self) -> list[str]:
        """The names of the parts of a contrast's label: `groupby`, and the `within` and `interaction` columns."""
        return ["+".join(as_list(self.result_key.groupby)), *to_string_list(self.params["within"]), *self.interaction]

    def describe_contrast(self, index: int) -> str:
        """Return a title such as "B: stim vs ctrl", "trend in age", or "stim vs ctrl, ko vs wt"."""
        group, *parts = self.group_parts[index]
        n_within = len(parts) - len(self.interaction)
        title = f"trend in {group}" if self.is_trend else f"{group} vs {self.reference}"
        if self.interaction:
            title += f", {format_group_label(parts[n_within:])} vs {self.interaction_reference}"
        return f"{format_group_label(parts[:n_within])}: {title}" if n_within else title

    def describe_effect(self) -> str:
        """Complete the phrase "Genes whose mean ..."."""
        reference = "all other cells" if self.has_pooled_reference else self.reference
        change = f"changes with {self.part_names[0]}" if self.is_trend else f"changes from {reference}"
        if self.interaction:
            return f"{change} more, or less, than in {' and '.join(self.interaction)} {self.interaction_reference}"
        return change if self.is_trend else f"differs from {reference}"

    def to_frame(self, gene_symbols: str | None) -> pd.DataFrame:
        """Return a row for each selected gene and contrast."""
        table = super().to_frame(gene_symbols)
        if len(self.part_names) > 1:
            table["group"] = table.pop(table.columns[2])  # the first part of the label
        replicates = to_string_list(self.record.get("replicates", []))
        for name, labels in {
            "reason": REASONS,
            "confounder": GENE_CONFOUNDERS,
            "outlier_replicate": replicates,
        }.items():
            if name in self.columns:
                table[name] = pd.Categorical.from_codes(table[name].fillna(-1).astype(np.int64), labels)
        table = table.rename(columns={"response": "group_response"})  # only a `within` column can have that name
        table = add_response_columns(table, is_group_difference=self.is_group_difference)
        return table.astype({name: np.int64 for name in self.columns if name.startswith("n_")})
