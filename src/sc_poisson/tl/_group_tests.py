"""The steps that `compare_groups` and `estimate_responders` share."""

from typing import Any

import numpy as np

from .._anndata.inputs.contrasts import REST_LABEL, Experiment, read_experiment
from .._anndata.inputs.gene_sets import GeneSets
from .._anndata.inputs.loader import CountOptions, Selection
from .._anndata.inputs.masks import resolve_mask
from .._anndata.inputs.samples import DesignColumns
from .._anndata.tool_context import ToolContext
from .._core.arrays import as_list, format_names, to_string_array
from .._core.errors import InputError, Parameter
from .._core.hints import Hint
from .._core.memory import check_memory
from .._core.types import Floats, Ints, Mask
from .._inference.groups.contrast import Contrast
from .._inference.groups.duplicates import find_duplicated_samples
from .._inference.groups.gene_sets import build_tested_set_rows, build_untested_set_rows
from .._inference.groups.normalization import normalize_size_factors
from .._inference.groups.sums import SAMPLE_SUMS_DTYPE, ContrastSums, accumulate_sums
from .._inference.groups.table import COLUMNS, build_tested_rows, build_untested_rows
from .._measurement.fit_input import FitInput

# A smaller subset of the transcriptome may have been selected for differential expression, so it is not normalized.
MIN_SUBSET_GENES = 200
WORKSPACE_BYTES_PER_SAMPLE = 100
BYTES_PER_ROW = 1_000


def read_experiment_input(
    tool: ToolContext, design: DesignColumns, options: CountOptions, mask_var: Mask, mask_obs: Mask
) -> tuple[Experiment, FitInput]:
    """Read the design and the counts. An invalid design raises before any counts are read."""
    cell_mask = resolve_mask(tool.adata, "obs", mask_obs)
    experiment = read_experiment(tool.adata, design, cell_mask)
    data = tool.read_input(options, Selection(mask_var, cell_mask))
    if not np.array_equal(data.cell_mask, cell_mask):
        experiment = read_experiment(tool.adata, design, data.cell_mask)
    return experiment, data


def collect_params(experiment: Experiment) -> dict[str, Any]:
    """Return the design's arguments, for the record."""
    samples = experiment.samples
    reference_code = experiment.reference_code
    default_reference = REST_LABEL if experiment.has_pooled_reference else ""
    modifier_code = experiment.modifier_reference_code
    return {
        **{name: to_string_array(keys) for name, keys in experiment.columns.names_by_parameter.items()},
        "reference": default_reference if reference_code is None else samples.groups.labels[reference_code],
        "interaction_reference": "" if modifier_code is None else samples.modifiers.labels[modifier_code],
        "is_trend": experiment.columns.is_trend,
        "has_pooled_reference": experiment.has_pooled_reference,
    }


def describe_omissions(experiment: Experiment) -> list[str]:
    """Return sentences that name the excluded replicates and the untestable contrasts."""
    sentences = experiment.samples.describe_exclusions()
    labelled = zip(experiment.labels.labels, experiment.comparisons, strict=True)
    if labels := [label for label, comparison in labelled if not comparison.contrast.is_testable]:
        sentences.append(f"{format_names(labels)} cannot be tested; see the column 'reason'.")
    return sentences


def _has_row_sum_size_factors(data: FitInput) -> bool:
    return np.array_equal(data.size_factors, data.counts.margins.cell_totals)


def sum_counts(experiment: Experiment, data: FitInput, options: CountOptions) -> tuple[dict[int, ContrastSums], Ints]:
    """Return the sums of each testable contrast by its index, and the indices of the summed genes.

    Unselected genes are summed too, because they inform the tests.
    """
    contrasts = [comparison.contrast for comparison in experiment.comparisons]
    summed_genes = np.union1d(np.flatnonzero(data.is_gene & (data.counts.gene_totals > 0)), data.gene_indices)
    _check_memory_for_sums(contrasts, len(summed_genes), len(data.gene_indices))
    is_in_size_factors = data.is_gene[summed_genes] & (options.size_factors is None or _has_row_sum_size_factors(data))
    sums = {
        index: ContrastSums(contrast, data.size_factors, is_in_size_factors)
        for index, contrast in enumerate(contrasts)
        if contrast.is_testable
    }
    accumulate_sums(list(sums.values()), data.counts, summed_genes, data.pool)
    if options.check_counts:
        _check_duplicates(experiment, sums)
    return sums, summed_genes


def _check_duplicates(experiment: Experiment, sums: dict[int, ContrastSums]) -> None:
    """Raise InputError if two replicates of a contrast have the same molecules."""
    if not as_list(experiment.columns.replicate_key):
        return
    replicates = experiment.samples.replicates
    for index, contrast_sums in sums.items():
        codes = replicates.codes[experiment.comparisons[index].first_members]
        pairs = np.unique(codes[find_duplicated_samples(contrast_sums.sample_sums["total"], codes)], axis=0)
        if len(pairs):
            names = format_names([" = ".join(replicates.labels[code] for code in pair) for pair in pairs])
            raise InputError(
                t"{Parameter('replicate_key', experiment.columns.replicate_key)} has duplicated samples, whose counts "
                t"differ by less than their Poisson noise: {names}. Keep one copy of each, or give both the same "
                t"label. If they are independent, pass {Parameter('check_counts', False)}."
            )


def run_contrasts(
    experiment: Experiment,
    data: FitInput,
    sums: dict[int, ContrastSums],
    summed_genes: Ints,
    gene_sets: GeneSets | None,
    *,
    normalize: bool,
) -> tuple[dict[str, Floats], list[dict[str, Floats]], dict[int, Floats]]:
    """Return selected genes x contrasts of `COLUMNS`, each contrast's rows of sets, and the normalization factors.

    `sums` is emptied, to free the sums of each contrast as soon as it is tested.
    """
    min_normalization_genes = (0 if _has_row_sum_size_factors(data) else MIN_SUBSET_GENES) if normalize else np.inf
    reported_genes = np.searchsorted(summed_genes, data.gene_indices)
    n_sets = 0 if gene_sets is None else len(gene_sets.names)
    set_tables = [build_untested_set_rows(comparison.contrast, n_sets) for comparison in experiment.comparisons]
    normalization_factors = {}

    def build_rows(index: int) -> dict[str, Floats]:
        comparison = experiment.comparisons[index]
        if index not in sums:
            return build_untested_rows(comparison.contrast, len(reported_genes))
        contrast_sums = sums.pop(index)
        raw_size_factors = contrast_sums.sample_size_factors
        size_factors = normalize_size_factors(
            comparison.contrast, contrast_sums.sample_sums["total"], raw_size_factors, min_normalization_genes
        )
        normalization_factors[index] = size_factors / raw_size_factors
        rows, mean_fit = build_tested_rows(contrast_sums, reported_genes, size_factors, data.median_size_factor)
        if gene_sets is not None and mean_fit is not None:
            membership = gene_sets.membership[:, summed_genes[mean_fit.gene_indices]]
            is_normalized = not np.array_equal(size_factors, raw_size_factors)
            set_tables[index] = build_tested_set_rows(
                comparison.contrast, mean_fit, membership, is_normalized=is_normalized
            )
        if "outlier_replicate" in rows:  # from the contrast's sample index to the replicate's code
            replicate_codes = np.append(experiment.samples.replicates.codes[comparison.first_members], np.nan)
            rows["outlier_replicate"] = replicate_codes[np.nan_to_num(rows["outlier_replicate"], nan=-1).astype(int)]
        return rows

    tables = data.pool.map(build_rows, range(len(experiment.comparisons)), "testing")
    columns = {name: np.column_stack([table[name] for table in tables]) for name in COLUMNS}
    return columns, set_tables, dict(sorted(normalization_factors.items()))


def _check_memory_for_sums(contrasts: list[Contrast], n_genes: int, n_reported: int) -> None:
    n_samples = [contrast.n_samples for contrast in contrasts]
    bytes_per_gene = SAMPLE_SUMS_DTYPE.itemsize * sum(n_samples) + WORKSPACE_BYTES_PER_SAMPLE * max(n_samples)
    byte_count = bytes_per_gene * n_genes + BYTES_PER_ROW * len(contrasts) * n_reported
    check_memory(byte_count, f"Summing {sum(n_samples):,} samples", Hint.REDUCE_COMPARISON_COUNT)
