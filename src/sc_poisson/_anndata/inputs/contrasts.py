"""The contrasts of `compare_groups`, built from its samples and validated."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from string.templatelib import Template
from typing import NamedTuple

import numpy as np
from anndata import AnnData

from ..._core.arrays import as_list, format_names
from ..._core.errors import InputError, Parameter
from ..._core.hints import Hint
from ..._core.limits import MAX_GROUPS
from ..._core.memory import check_memory
from ..._core.types import Bools, Floats, Ints
from ..._core.validation import check_limit
from ..._inference.groups.contrast import Contrast, SampleTerms
from ..._inference.groups.design import MIN_REPLICATES
from ..._measurement.bias import Factor
from .design import LABEL_SEPARATOR, format_group_label
from .samples import DesignColumns, Samples, build_averaging_matrix, find_distinct_rows, read_samples

REST_LABEL = "rest"
MAX_COVARIATE_TERMS = 50
# The arrays that a contrast and its sums have per cell.
BYTES_PER_CELL = 48


class ContrastKey(NamedTuple):
    """The codes of a contrast's labels."""

    subset: int | None  # None pools all labels of `within`
    modifier: int
    group: int


@dataclass(frozen=True)
class Comparison:
    """A contrast, and its relation to the call's `Samples`, several of which it merges if the reference is pooled."""

    key: ContrastKey
    contrast: Contrast
    members: Ints  # indices into `Samples`
    member_codes: Ints  # the contrast's sample of each member

    def compute_member_means(self, samples: Samples, values: Floats) -> Floats:
        """Reduce `values`, with a row for each of `samples`, to the contrast's samples, weighting cells equally."""
        return build_averaging_matrix(self.member_codes, samples.n_cells[self.members]) @ values[self.members]

    @property
    def first_members(self) -> Ints:
        """For each of the contrast's samples, the index of its first member in `Samples`."""
        return self.members[np.unique(self.member_codes, return_index=True)[1]]


@dataclass(frozen=True)
class Experiment:
    """The samples of one call, and the contrasts between them."""

    columns: DesignColumns
    samples: Samples
    # None for a trend, and where each group is compared with all other cells.
    reference_code: int | None
    modifier_reference_code: int | None  # None without an interaction

    @property
    def has_pooled_reference(self) -> bool:
        """Whether each group is compared with all other cells."""
        return self.reference_code is None and not self.columns.is_trend

    @cached_property
    def keys(self) -> list[ContrastKey]:
        """The keys of all contrasts, among the labels that have an included sample."""
        samples = self.samples

        def list_codes(factor: Factor, reference_code: int | None) -> list[int]:
            return [code for code in np.unique(factor.codes[samples.is_included]).tolist() if code != reference_code]

        subsets = list_codes(samples.subsets, None)
        modifiers = list_codes(samples.modifiers, self.modifier_reference_code)
        groups = list_codes(samples.groups, self.reference_code)
        n_contrasts = len(subsets) * len(modifiers) * len(groups)
        check_limit(n_contrasts, MAX_GROUPS, "comparisons", Hint.REDUCE_COMPARISON_COUNT)
        return [ContrastKey(*codes) for codes in product(subsets, modifiers, groups)]

    @cached_property
    def labels(self) -> Factor:
        """The label of each contrast: its group, its `within` labels, and its `interaction` label."""
        samples = self.samples
        label_parts = [
            [
                samples.groups.labels[key.group],
                *samples.subsets.label_parts[key.subset or 0],
                *samples.modifiers.label_parts[key.modifier],
            ]
            for key in self.keys
        ]
        return Factor(np.empty(0, np.int64), [LABEL_SEPARATOR.join(parts) for parts in label_parts], label_parts)

    @cached_property
    def covariate_terms(self) -> dict[str, Floats]:
        """Samples x terms of each covariate: one term if it is numeric, and otherwise one per label."""
        terms = {}
        n_terms = 0
        for name, covariate in self.samples.covariates.items():
            labels = np.unique(covariate.values[self.samples.is_included])
            n_terms += len(labels) if covariate.is_categorical else 1
            if n_terms > MAX_COVARIATE_TERMS:
                raise InputError(
                    t"{Parameter('covariates', name)} raises the number of covariates and their labels to {n_terms}, "
                    t"above the limit of {MAX_COVARIATE_TERMS}. If its labels are donors, pass it as "
                    t"{Parameter('replicate_key')}, which pairs their samples.",
                    hint=Hint.MERGE_LABELS,
                )
            values = covariate.values[:, None]
            terms[name] = (values == labels if covariate.is_categorical else values).astype(np.float64)
        return terms

    @cached_property
    def comparisons(self) -> list[Comparison]:
        """A comparison for each of `keys`."""
        n_cells = sum(int(self.samples.n_cells[self._select_members(key)].sum()) for key in self.keys)
        description = f"Indexing the cells of {len(self.keys):,} comparisons"
        check_memory(BYTES_PER_CELL * n_cells, description, Hint.REDUCE_COMPARISON_COUNT)
        return [self.build_comparison(key) for key in self.keys]

    def _select_members(self, key: ContrastKey) -> Ints:
        samples = self.samples
        is_member = samples.is_included
        if key.subset is not None:
            is_member &= samples.subsets.codes == key.subset
        for codes, code, reference_code in (
            (samples.groups.codes, key.group, self.reference_code),
            (samples.modifiers.codes, key.modifier, self.modifier_reference_code),
        ):
            if reference_code is not None:
                is_member &= (codes == code) | (codes == reference_code)
        return np.flatnonzero(is_member)

    def build_comparison(self, key: ContrastKey) -> Comparison:
        """Merge the samples of `key` that differ in no term of its design, and index their cells."""
        samples = self.samples
        members = self._select_members(key)
        all_values = samples.groups.codes == key.group if samples.trend_values is None else samples.trend_values
        values = all_values[members].astype(np.float64)
        replicate_codes = np.unique(samples.replicates.codes[members], return_inverse=True)[1]
        modifier_codes = (samples.modifiers.codes[members] == key.modifier).astype(np.int64)
        batch_codes = [
            covariate.values[members] for covariate in samples.covariates.values() if covariate.is_categorical
        ]
        member_codes, first = find_distinct_rows([values, replicate_codes, modifier_codes, *batch_codes])
        covariates = np.hstack([np.empty((len(members), 0)), *(t[members] for t in self.covariate_terms.values())])
        terms = SampleTerms(
            values[first],
            None if self.modifier_reference_code is None else modifier_codes[first],
            build_averaging_matrix(member_codes, samples.n_cells[members]) @ covariates,
            replicate_codes[first] if as_list(self.columns.replicate_key) else None,
        )
        # The extra entry serves the unselected cells, whose code is -1.
        codes_by_sample = np.full(len(samples.n_cells) + 1, -1)
        codes_by_sample[members] = member_codes
        cell_codes = codes_by_sample[samples.cell_codes]
        cell_indices = np.flatnonzero(cell_codes >= 0)
        return Comparison(
            key, Contrast.from_terms(cell_indices, cell_codes[cell_indices], terms), members, member_codes
        )


def read_experiment(adata: AnnData, columns: DesignColumns, cell_mask: Bools) -> Experiment:
    """Read the design among `cell_mask`. Raise InputError unless at least one contrast can be tested."""
    _check_arguments(columns)
    samples = read_samples(adata, columns, cell_mask)
    reference_code = None
    modifier_reference_code = None
    if columns.is_trend:
        _check_trend_values(columns, samples)
    else:
        reference_code = _resolve_reference(samples.groups, "groupby", "reference", columns, REST_LABEL)
    if as_list(columns.interaction):
        modifier_reference_code = _resolve_reference(samples.modifiers, "interaction", "interaction_reference", columns)
    experiment = Experiment(columns, samples, reference_code, modifier_reference_code)
    if not any(comparison.contrast.is_testable for comparison in experiment.comparisons):
        message = _describe_untestable_design(experiment)
        for sentence in samples.describe_exclusions():
            message += t" {sentence}"
        raise InputError(message)
    return experiment


def _check_arguments(columns: DesignColumns) -> None:
    names = columns.names_by_parameter
    if not names["groupby"]:
        raise InputError(
            t"{Parameter('groupby')} must name the obs column of the groups to compare, not {columns.groupby!r}."
        )
    if names["covariates"] and not names["replicate_key"]:
        raise InputError(
            t"{Parameter('covariates', columns.covariates)} describes replicates, "
            t"so it needs {Parameter('replicate_key')}."
        )
    if columns.interaction_reference is not None and not names["interaction"]:
        raise InputError(
            t"{Parameter('interaction_reference', columns.interaction_reference)} needs {Parameter('interaction')}."
        )
    for parameter in ("groupby", "within"):
        if set(names["interaction"]) & set(names[parameter]):
            raise InputError(
                t"{Parameter('interaction', columns.interaction)} must not include a column of {Parameter(parameter)}."
            )


def _check_trend_values(columns: DesignColumns, samples: Samples) -> None:
    """Raise InputError unless the trend's column has several values, which describe samples and not single cells."""
    column = Parameter("groupby", columns.groupby)
    values = np.unique(np.asarray(samples.trend_values)[samples.groups.codes >= 0])
    if len(values) < 2:
        raise InputError(t"A trend in {column} needs two values or more, but it has {format_names(values.tolist())}.")
    n_replicates = len(find_distinct_rows([samples.replicates.codes, samples.subsets.codes])[1])
    if np.median(samples.n_cells) == 1 and len(values) > n_replicates:
        raise InputError(
            t"{column} has {len(values):,} values, which differ between single cells. A trend compares samples, so "
            t"round the column to a few values."
        )


def _resolve_reference(
    factor: Factor, parameter: str, reference_parameter: str, columns: DesignColumns, pooled_label: str | None = None
) -> int | None:
    """Return the code of the reference in `factor`, or None for `pooled_label` unless `factor` has that label."""
    reference = getattr(columns, reference_parameter)
    if len(factor.labels) < 2:
        raise InputError(
            t"{Parameter(parameter, getattr(columns, parameter))} needs two groups or more, "
            t"but has {format_names(factor.labels)}."
        )
    label = format_group_label(reference, factor.labels)
    if reference is not None and label in factor.labels:
        return factor.labels.index(label)
    if label == pooled_label:
        return None
    alternative = "" if pooled_label is None else f"{pooled_label!r} or "
    raise InputError(
        t"{Parameter(reference_parameter)} must be {alternative}one of {format_names(factor.labels)}, "
        t"not {reference!r}."
    )


def _describe_untestable_design(experiment: Experiment) -> Template:
    """Explain why the first contrast cannot be tested, from its version that pools all labels of `within`."""
    columns = experiment.columns
    groupby = Parameter("groupby", columns.groupby)
    if not experiment.keys:
        return t"No two groups of {groupby} have cells with a value in every column of the design."
    key = experiment.keys[0]._replace(subset=None)
    pooled = experiment.build_comparison(key).contrast
    if columns.is_trend:
        prefix = t"The higher values of {groupby} cannot be compared with the lower"
    else:
        prefix = t"{experiment.samples.groups.labels[key.group]!r} cannot be compared with {columns.reference!r}"
    replicate_key = Parameter("replicate_key", columns.replicate_key)
    covariates = Parameter("covariates", columns.covariates)
    if pooled.has_too_few_replicates:
        n_reference, n_group = pooled.min_replicates
        unit = t"replicates in {replicate_key}" if pooled.design.has_replicates else t"cells in {groupby}"
        if as_list(columns.interaction):
            unit += t" for a label of {Parameter('interaction', columns.interaction)}"
        return (
            t"{prefix}: they have {n_group} and {n_reference} {unit}, and each needs {MIN_REPLICATES}. "
            t"With fewer, a difference between groups cannot be distinguished from one between replicates."
        )
    if pooled.is_testable:
        return (
            t"{prefix}: no label of {Parameter('within', columns.within)} has enough replicates of both, "
            t"so the groups are confounded with it."
        )
    if not as_list(columns.covariates):
        return t"{prefix}: {replicate_key} has too few replicates for this design, with {pooled.n_samples} samples."
    if pooled.design.is_confounded:
        cause = t"the groups are confounded with {covariates}. {Hint.REMOVE_CONFOUNDED_TERM}"
    else:
        cause = t"there are too few replicates for {covariates}, with {pooled.n_samples} samples. Remove a covariate."
    for name, covariate in experiment.samples.covariates.items():
        if covariate.is_integer_coded:
            cause += t" The integers of {name!r} are read as categories; to fit a slope, standardize them."
    return t"{prefix}: {cause}"
