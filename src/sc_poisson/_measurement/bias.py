"""Groups of cells, and the batches and covariates that bias their measurement."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from .._core.arrays import to_string_array, to_string_list
from .._core.errors import InputError, Parameter
from .._core.hints import Hint
from .._core.types import Bools, Columns, Floats, Ints

# A term is a linear combination of the others if its residual sum of squares is below this fraction of its total.
COLLINEARITY_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Factor:
    """A categorical variable with one label per cell."""

    codes: Ints  # -1 for an unlabelled cell
    labels: list[str]
    label_parts: list[list[str]]  # each label's value in each of the obs columns that it combines

    def drop_unused_labels(self, cell_mask: Bools) -> Factor:
        """Keep only the labels that occur in `cell_mask`. Cells with other labels become unlabelled."""
        used_codes = np.unique(self.codes[cell_mask])
        labels = [self.labels[code] for code in used_codes]
        label_parts = [self.label_parts[code] for code in used_codes]
        return Factor(pd.Index(used_codes).get_indexer(self.codes), labels, label_parts)


@dataclass(frozen=True)
class Design:
    """The terms z of the measurement bias exp(z'β)."""

    batch: Factor
    covariates: Floats  # cells x terms, not centred
    covariate_names: list[str]

    @property
    def is_empty(self) -> bool:
        """Whether there is no bias term to estimate."""
        return len(self.batch.labels) == 1 and not self.covariate_names


@dataclass(frozen=True)
class Coding:
    """The centring and scaling of the design matrix, such that a row of zeros is the average fitted cell.

    The matrix has one column per batch, if there are several batches, followed by one per covariate.
    """

    batch_labels: list[str]
    centres: Floats  # per column
    scales: Floats  # per column

    @classmethod
    def from_design(cls, design: Design, cell_mask: Bools) -> Self:
        """Estimate the centres and scales from the cells in `cell_mask`."""
        labels = design.batch.labels if len(design.batch.labels) > 1 else []
        n_batches = len(labels)
        batch_fractions = np.bincount(design.batch.codes[cell_mask], minlength=n_batches)[:n_batches] / cell_mask.sum()
        means = design.covariates[cell_mask].mean(axis=0)
        sds = design.covariates[cell_mask].std(axis=0)
        scales = np.append(np.ones(n_batches), np.where(sds > 0, sds, 1.0))
        return cls(labels, np.append(batch_fractions, means), scales)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Read the output of `to_record`, before or after a round trip through a file."""
        return cls(to_string_list(record["batches"]), record["centres"], record["scales"])

    def to_record(self) -> dict[str, Any]:
        """Return the entry for `uns`. Its keys are part of the stored format."""
        return {"batches": to_string_array(self.batch_labels), "centres": self.centres, "scales": self.scales}

    @property
    def covariate_scales(self) -> Floats:
        """The standard deviations of the covariates."""
        return self.scales[len(self.batch_labels) :]

    def get_batch_indices(self, design: Design) -> Ints:
        """Return the index of each cell's batch among the fitted batches, or -1 if it is not one of them."""
        label_indices = pd.Index(to_string_list(self.batch_labels), dtype=object).get_indexer(design.batch.labels)
        return np.append(label_indices, -1)[design.batch.codes]

    def compute_centred_covariates(self, design: Design) -> Floats:
        """Return cells x covariates minus their means. A missing value is replaced by the mean."""
        centred = design.covariates - self.centres[len(self.batch_labels) :]
        return np.where(np.isfinite(centred), centred, 0.0)

    def build_design_matrix(self, design: Design) -> Floats:
        """Return the design matrix, with a row for every cell. A batch that was not fitted is coded as the average."""
        batch = self.get_batch_indices(design)[:, None]
        n_batches = len(self.batch_labels)
        indicators = np.where(batch >= 0, (batch == np.arange(n_batches)) - self.centres[:n_batches], 0.0)
        return np.hstack([indicators, self.compute_centred_covariates(design)]) / self.scales


@dataclass(frozen=True)
class CellTerms:
    """The per-cell terms of the measurement model. A group or batch of -1 is unknown."""

    size_factors: Floats
    is_fitted: Bools
    group: Ints
    batch: Ints
    covariates: Floats  # centred

    def take(self, cells: slice | Ints | Bools) -> Self:
        """Return a subset of the cells."""
        return type(self)(*(getattr(self, field.name)[cells] for field in fields(self)))

    @cached_property
    def _log_size_factors(self) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(self.size_factors)[None]

    def compute_log_sizes(self, bias: Floats) -> Floats:
        """Return ln(s exp(z'β)) as genes x cells, or as one row if `bias` (β, genes x terms) has no terms."""
        if bias.shape[1] == 0:
            return self._log_size_factors
        n_batches = bias.shape[1] - self.covariates.shape[1]
        batch_effects = np.pad(bias[:, :n_batches], ((0, 0), (0, 1)))  # batch -1 gets the average effect, 0
        log_sizes = batch_effects.take(self.batch, axis=1, mode="wrap")
        log_sizes += self._log_size_factors
        if self.covariates.shape[1]:
            log_sizes += bias[:, n_batches:] @ self.covariates.T
        return log_sizes


def check_identifiable(
    design: Design, groups: Factor, cell_mask: Bools, *, batch_key: Columns, groupby: Columns = None
) -> None:
    """Raise InputError if a term of `design` is collinear with `groups` and the preceding terms."""
    term = None if design.is_empty else _find_collinear_term(design, groups, cell_mask)
    if term is None:
        return
    n_batches = len(design.batch.labels)
    batch_parameter = Parameter("batch_key", batch_key)
    group_parameter = Parameter("groupby", groupby)
    if term < n_batches:
        raise InputError(
            t"{batch_parameter} is confounded with {group_parameter}: the effect of batch "
            t"{design.batch.labels[term]!r} cannot be distinguished from a difference between groups.",
            hint=Hint.REMOVE_CONFOUNDED_TERM,
        )
    or_groups = t"{group_parameter} or " if len(groups.labels) > 1 else t""
    or_batches = t"{batch_parameter} or " if n_batches > 1 else t""
    raise InputError(
        t"The term {design.covariate_names[term - n_batches]!r} of {Parameter('covariates')} is constant, or is "
        t"confounded with {or_groups}{or_batches}the other covariates.",
        hint=Hint.REMOVE_CONFOUNDED_TERM,
    )


def _find_collinear_term(design: Design, groups: Factor, cell_mask: Bools) -> int | None:
    """Return the index of the first collinear term, counting the batches and then the covariates, or None."""
    group = groups.codes[cell_mask]
    batch = design.batch.codes[cell_mask]
    z = Coding.from_design(design, cell_mask).compute_centred_covariates(design)[cell_mask]
    n_groups = len(groups.labels)
    n_batches = len(design.batch.labels)
    group_sums = np.zeros((n_groups, n_batches + z.shape[1]))
    np.add.at(group_sums, (group, batch), 1.0)
    np.add.at(group_sums[:, n_batches:], group, z)
    batch_sums = np.zeros((n_batches, z.shape[1]))
    np.add.at(batch_sums, batch, z)
    gram = np.block([[np.diag(np.bincount(batch, minlength=n_batches)), batch_sums], [batch_sums.T, z.T @ z]])
    total_squares = np.diag(gram).copy()
    # Project out the group means, and then each term in turn. The first batch is the reference.
    group_sizes = np.maximum(np.bincount(group, minlength=n_groups), 1)
    gram = gram - group_sums.T @ (group_sums / group_sizes[:, None])
    for k in range(1, len(gram)):
        if not gram[k, k] > COLLINEARITY_TOLERANCE * total_squares[k]:
            return k
        gram -= np.outer(gram[k], gram[k] / gram[k, k])
    return None
