"""Types and validation of the arguments that several plots accept."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from anndata import AnnData

from .._anndata.inputs.design import format_group_label
from .._core.arrays import format_names
from .._core.errors import InputError, Message, Parameter
from .._core.hints import Hint
from .._core.validation import check_limit

type Datasets = AnnData | Sequence[AnnData] | Mapping[str, AnnData]
type Genes = str | int | Sequence[str | int]
type Groups = Sequence[Any] | str | None


def check_page_limit(count: int, limit: int, description: Message, hint: Hint = Hint.PLOT_FEWER) -> None:
    """Raise InputError if the `count` of the items in `description` exceeds the `limit` that is legible on a page."""
    check_limit(count, limit, t"{description} on one page", hint)


def check_gene_limit(n_genes: int, limit: int) -> None:
    """Raise InputError if `genes` selects more than `limit` genes."""
    check_page_limit(n_genes, limit, t"{Parameter('genes')}")


def check_group_limit(n_groups: int, limit: int) -> None:
    """Raise InputError if `groups` selects more than `limit` groups."""
    check_page_limit(n_groups, limit, t"{Parameter('groups')}", Hint.SELECT_GROUPS)


def check_groups_have_groupby(groups: Groups, *, is_grouped: bool) -> None:
    """Raise InputError if `groups` is passed without `groupby`."""
    if groups is not None and not is_grouped:
        raise InputError(t"{Parameter('groups', groups)} requires {Parameter('groupby')}.", parameter="groupby")


def resolve_datasets(datasets: Datasets) -> dict[str, AnnData]:
    """Return one or several AnnData objects by display name. The name of a single one is empty."""
    if isinstance(datasets, AnnData):
        return {"": datasets}
    if len(datasets) == 0:
        raise InputError(t"{Parameter('adata', datasets)} contains no AnnData.")
    if isinstance(datasets, Mapping):
        return {str(name): adata for name, adata in datasets.items()}
    return {f"data set {number}": adata for number, adata in enumerate(datasets, 1)}


def resolve_group_indices(group_parts: Sequence[Sequence[str]], groups: Groups) -> list[int]:
    """Return the indices of `groups`, in their order and without duplicates.

    `group_parts` has each group's label in each `groupby` column. An element of `groups` matches a group's joined
    label, or its label in any one column.
    """
    if groups is None:
        return list(range(len(group_parts)))
    joined_labels = [format_group_label(list(parts)) for parts in group_parts]
    indices = []
    known_labels = list(dict.fromkeys([*joined_labels, *(part for parts in group_parts for part in parts)]))
    for group in [groups] if np.isscalar(groups) else list(groups):
        label = format_group_label(group, known_labels)
        matches = [index for index, parts in enumerate(group_parts) if label in (joined_labels[index], *parts)]
        if not matches:
            raise InputError(t"{Parameter('groups')} must be among {format_names(joined_labels)}, not {label!r}.")
        indices += matches
    if not indices:
        raise InputError(t"{Parameter('groups', groups)} is empty.")
    return list(dict.fromkeys(indices))
