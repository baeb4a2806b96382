"""The samples of `compare_groups`: the sets of cells that agree in every categorical column of the design."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from ..._core.arrays import as_list, format_names
from ..._core.errors import InputError, Parameter
from ..._core.types import Bools, Columns, Floats, Ints
from ..._measurement.bias import Factor
from .columns import read_column
from .design import read_covariate, read_factor
from .labels import is_missing_label

# Why a sample is excluded before any contrast is built. The stored code is an index, so the order is fixed.
EXCLUSION_REASONS = ("missing_label", "not_a_replicate", "missing_covariate")
INCLUDED = -1
# What demultiplexing tools write for a droplet without a single donor. Some words can also be part of a donor's label.
DEMULTIPLEXING_PATTERN = re.compile(
    r"(?<![a-z])(doublets?|multiplets?|unassigned|ambiguous)(?![a-z])"
    r"|^(negatives?|blanks?|unknown|undetermined|not[ _]assigned|dbl|amb|ambs)$",
    re.IGNORECASE,
)
DONOR_SEPARATOR_PATTERN = re.compile(r"\s*[/+,|]\s*")  # as in souporcell's "0/1"
# A numeric covariate is categorical if its values are integers that several replicates share, and are either few or
# numbered from 0 or 1.
MIN_REPLICATES_PER_CODE = 1.5
MAX_ARBITRARY_CODES = 5
MAX_CONSECUTIVE_CODES = 30


@dataclass(frozen=True)
class DesignColumns:
    """The arguments of `compare_groups` that name `obs` columns and labels."""

    groupby: Columns
    reference: Any
    replicate_key: Columns
    within: Columns
    covariates: Columns
    interaction: Columns
    interaction_reference: Any

    @property
    def is_trend(self) -> bool:
        """Whether `groupby` is a numeric column whose slope is tested."""
        return self.reference is None

    @property
    def names_by_parameter(self) -> dict[str, list[str]]:
        """The `obs` columns of each parameter."""
        parameters = ("groupby", "replicate_key", "within", "interaction", "covariates")
        return {parameter: as_list(getattr(self, parameter)) for parameter in parameters}


@dataclass(frozen=True)
class Covariate:
    """A covariate's value in each sample: a code if it is categorical, and otherwise the mean over the cells."""

    values: np.ndarray
    is_categorical: bool
    is_integer_coded: bool = False  # whether the categories were inferred from a numeric column


@dataclass(frozen=True)
class Samples:
    """All samples of the selected cells, including the excluded ones. Each `Factor` has a code per sample."""

    cell_codes: Ints  # the sample of each row of the AnnData; -1 if it is not selected
    groups: Factor
    replicates: Factor
    subsets: Factor  # the labels of `within`
    modifiers: Factor  # the labels of `interaction`
    trend_values: Floats | None
    covariates: dict[str, Covariate]
    reason_codes: Ints  # into `EXCLUSION_REASONS`, or `INCLUDED`
    obs: pd.DataFrame  # each column of the design, as strings or floats

    @cached_property
    def n_cells(self) -> Ints:
        """The number of cells in each sample."""
        return np.bincount(self.cell_codes[self.cell_codes >= 0])

    @property
    def is_included(self) -> Bools:
        """Which samples can take part in a contrast."""
        return self.reason_codes == INCLUDED

    def compute_means(self, values: Any) -> Any:
        """Reduce cells x terms to the mean of each sample."""
        return build_averaging_matrix(self.cell_codes, np.ones(len(self.cell_codes))) @ values

    def describe_exclusions(self) -> list[str]:
        """Return a sentence that names the excluded replicates, for each reason other than a missing label."""
        causes = {
            "not_a_replicate": "whose label marks doublets or unassigned droplets",
            "missing_covariate": f"that have a missing value in the covariates {format_names(list(self.covariates))}",
        }
        sentences = []
        for reason, cause in causes.items():
            has_reason = self.reason_codes == EXCLUSION_REASONS.index(reason)
            if has_reason.any():
                labels = format_names(self.replicates.drop_unused_labels(has_reason).labels)
                sentences.append(f"{self.n_cells[has_reason].sum():,} cells {cause} are excluded: those of {labels}.")
        return sentences


def build_averaging_matrix(codes: Ints, weights: Floats | Ints) -> sparse.csr_array:
    """Return the matrix that reduces rows to the weighted mean of each code. Rows with the code -1 are ignored."""
    rows = np.flatnonzero(codes >= 0)
    totals = np.bincount(codes[rows], weights[rows])
    fractions = weights[rows] / totals[codes[rows]]
    return sparse.csr_array((fractions, (codes[rows], rows)), shape=(len(totals), len(codes)))


def find_distinct_rows(keys: list[np.ndarray]) -> tuple[Ints, Ints]:
    """Return each row's rank among the distinct combinations of `keys`, and the first row of each combination."""
    frame = pd.DataFrame(dict(enumerate(keys)))
    codes = frame.groupby(list(frame.columns)).ngroup().to_numpy(np.int64)
    return codes, np.unique(codes, return_index=True)[1]


def read_samples(adata: AnnData, columns: DesignColumns, cell_mask: Bools) -> Samples:
    """Assign the cells of `cell_mask` to samples."""
    names = columns.names_by_parameter
    covariate_names = names.pop("covariates")
    trend_values = _read_trend_values(adata, names.pop("groupby"), cell_mask) if columns.is_trend else None
    factors = {
        parameter: read_factor(adata, getattr(columns, parameter), cell_mask, parameter=parameter)
        for parameter in names
    }
    if trend_values is not None:
        factors["groupby"] = Factor(np.where(np.isnan(trend_values), -1, 0), as_list(columns.groupby), [[]])
    replicates = factors["replicate_key"]
    has_covariate = {
        name: _has_value(read_column(adata, "obs", name, parameter="covariates")) for name in covariate_names
    }
    reason_codes = np.select(
        [
            np.any([factor.codes < 0 for factor in factors.values()], axis=0),
            _find_demultiplexing_labels(replicates, columns)[replicates.codes],
            ~np.all([cell_mask, *has_covariate.values()], axis=0),
        ],
        range(len(EXCLUSION_REASONS)),
        INCLUDED,
    )
    is_included = cell_mask & (reason_codes == INCLUDED)
    cell_covariates = {
        name: _read_cell_covariate(adata, name, cell_mask & mask, is_included, replicates.codes)
        for name, mask in has_covariate.items()
    }
    keys = [
        factors["within"].codes,
        factors["interaction"].codes,
        factors["groupby"].codes,
        *([] if trend_values is None else [np.nan_to_num(trend_values)]),
        replicates.codes,
        *(covariate.values for covariate in cell_covariates.values() if covariate.is_categorical),
        reason_codes,
    ]
    cells = np.flatnonzero(cell_mask)
    cell_codes = np.full(adata.n_obs, -1)
    cell_codes[cells], first_rows = find_distinct_rows([key[cells] for key in keys])
    first_cells = cells[first_rows]
    factors = {
        parameter: Factor(factor.codes[first_cells], factor.labels, factor.label_parts)
        for parameter, factor in factors.items()
    }
    obs: dict[str, Any] = {} if trend_values is None else {as_list(columns.groupby)[0]: trend_values[first_cells]}
    for parameter, column_names in names.items():
        label_parts = np.array([*factors[parameter].label_parts, [None] * len(column_names)], object)
        obs |= zip(column_names, label_parts[factors[parameter].codes].T, strict=True)
    averaging_matrix = build_averaging_matrix(cell_codes, np.ones(adata.n_obs))
    covariates = {}
    for name, covariate in cell_covariates.items():
        if covariate.is_categorical:
            values = covariate.values[first_cells]
            labels = read_column(adata, "obs", name).iloc[first_cells].astype(str).to_numpy(object)
            obs.setdefault(name, np.where(values >= 0, labels, np.array(None)))
        else:
            # Averaging the deviations keeps a value that is constant in its sample exact.
            values = covariate.values[first_cells]
            values = values + averaging_matrix @ (covariate.values - values[cell_codes])
            obs.setdefault(name, values)
        covariates[name] = replace(covariate, values=values)
    return Samples(
        cell_codes,
        groups=factors["groupby"],
        replicates=factors["replicate_key"],
        subsets=factors["within"],
        modifiers=factors["interaction"],
        trend_values=None if trend_values is None else trend_values[first_cells],
        covariates=covariates,
        reason_codes=reason_codes[first_cells],
        obs=pd.DataFrame(obs),
    )


def is_numeric_column(column: pd.Series) -> bool:
    """Whether `column` contains numbers, even as categories. Booleans are not numbers."""
    dtype = column.cat.categories.dtype if isinstance(column.dtype, pd.CategoricalDtype) else column.dtype
    return bool(pd.api.types.is_any_real_numeric_dtype(dtype))


def _has_value(column: pd.Series) -> Bools:
    return ~is_missing_label(column) & ~column.isin([np.inf, -np.inf]).to_numpy()


def _read_trend_values(adata: AnnData, names: list[str], cell_mask: Bools) -> Floats:
    """Return the numeric `groupby` column, with NaN for missing values."""
    column = read_column(adata, "obs", names[0], parameter="groupby")
    if len(names) > 1 or not is_numeric_column(column):
        labels = read_factor(adata, names, cell_mask, parameter="groupby").labels
        raise InputError(
            t"{Parameter('groupby')} needs {Parameter('reference')}: one of {format_names(labels)}, or 'rest' for all "
            t"other cells. Without it a trend is tested, but {format_names(names)} is not one numeric column.",
            parameter="reference",
        )
    values = column.astype("Float64").to_numpy(np.float64, na_value=np.nan)
    return np.where(_has_value(pd.Series(values)), values, np.nan)


def _find_demultiplexing_labels(replicates: Factor, columns: DesignColumns) -> Bools:
    """Return which labels of `replicates` mark doublets or unassigned droplets."""
    is_marked = np.zeros(len(replicates.labels), bool)
    for name, parts in zip(as_list(columns.replicate_key), zip(*replicates.label_parts, strict=True), strict=True):
        if name in (*as_list(columns.groupby), *as_list(columns.interaction)):
            continue  # "negative" can be a condition
        known_labels = set(parts)
        for index, label in enumerate(parts):
            donors = set(DONOR_SEPARATOR_PATTERN.split(label))
            is_combination = len(donors) > 1 and donors <= known_labels
            is_marked[index] |= is_combination or DEMULTIPLEXING_PATTERN.search(label) is not None
    return is_marked


def _read_cell_covariate(
    adata: AnnData, name: str, has_value: Bools, is_included: Bools, replicate_codes: Ints
) -> Covariate:
    """Return a covariate with a value per cell. Outside `has_value`, codes are -1 and numbers are NaN."""
    if not has_value.any():
        raise InputError(t"None of the selected cells has a value in {Parameter('covariates', name)}.")
    values, is_numeric = read_covariate(adata, name, has_value)
    if not is_numeric:
        return Covariate(np.where(has_value, values, -1), is_categorical=True)
    values = np.where(has_value, values, np.nan)
    if _are_integer_codes(values[is_included], replicate_codes[is_included]):
        return Covariate(pd.factorize(values, sort=True)[0], is_categorical=True, is_integer_coded=True)
    return Covariate(values, is_categorical=False)


def _are_integer_codes(values: Floats, replicate_codes: Ints) -> bool:
    """Whether `values` can be the codes of categories. Categories also fit a slope, so they are valid either way."""
    levels = pd.unique(values)
    if not 0 < len(levels) <= MAX_CONSECUTIVE_CODES or (levels % 1).any():
        return False
    is_numbering = -1 <= levels.min() <= 1 and levels.max() <= 2 * len(levels)
    n_occurrences = len(find_distinct_rows([values, replicate_codes])[1])
    is_shared = n_occurrences >= MIN_REPLICATES_PER_CODE * len(levels)
    return is_shared and (is_numbering or len(levels) <= MAX_ARBITRARY_CODES)
