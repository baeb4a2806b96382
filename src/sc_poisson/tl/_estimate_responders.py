"""The fraction of cells that respond to a treatment."""

from typing import Any

import numpy as np
from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.contrasts import Experiment
from .._anndata.inputs.loader import CountOptions
from .._anndata.inputs.samples import DesignColumns
from .._anndata.results.confounders import describe_confounders
from .._anndata.results.responders import ESTIMATE_RESPONDERS, pack_estimates
from .._anndata.storage.keys import ResultKey
from .._anndata.storage.writer import make_record
from .._anndata.tool_context import run_tool
from .._core.arrays import to_string_array
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._core.log import logger
from .._core.types import Columns, Floats, Ints, Mask, SizeFactors
from .._inference.responders.estimate import ResponderEstimate, estimate_contrasts
from .._inference.responders.folds import FoldDesign
from .._inference.thresholds import FALSE_DISCOVERY_RATE
from .._measurement.fit_input import FitInput
from ._group_tests import collect_params, describe_omissions, read_experiment_input, run_contrasts, sum_counts


@accept_accessors
@expand_docstring
def estimate_responders(
    adata: AnnData,
    groupby: Columns,
    *,
    reference: Any,
    replicate_key: Columns,
    within: Columns = None,
    layer: str | None = None,
    size_factors: SizeFactors = None,
    mask_var: Mask = None,
    mask_obs: Mask = None,
    round_counts: bool = False,
    check_counts: bool = True,
    key_added: str | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Estimate the fraction of each group's cells that respond, and each cell's probability of responding.

    The genes that respond are learned from other replicates than the cell's own. A group is then fitted as a mixture
    of cells like those of the reference, and cells that are shifted along those genes. No earlier fit is needed.
    :doc:`/responders` says what this cannot identify.

    Parameters
    ----------
    {adata}
    groupby
        The `obs` column of the groups, such as conditions.
    reference
        The untreated group, with which each of the others is compared.
    replicate_key
        The `obs` column of the replicates, which may be paired. Each group needs two. ``None`` makes cells the
        replicates, which is valid only if the groups share one sample, as in a pooled screen.
    within
        `obs` columns, such as cell types. Each label gets its own fraction, from its own genes.
    {layer size_factors}
    mask_var
        The genes that can define the response, such as those of one pathway. By default, all.
    {mask_obs round_counts check_counts key_added n_jobs copy}

    Returns
    -------
    The copy, if `copy`. These slots are written:

    ``obs["response_probability_by_<groupby>"]``
        The probability that a cell responds, given the estimated fraction. It is missing in the reference, and
        wherever there is no fraction.
    ``uns["estimate_responders_by_<groupby>"]``
        The table that :func:`sc_poisson.get.responders` reads, the settings, and the logged ``warning_messages``.
    ``obs["poisson_size_factor"]``
        The size factors.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.estimate_responders(adata, "bulk_labels", reference="CD19+ B", replicate_key=None)
    >>> probabilities = adata.obs.groupby("bulk_labels")["response_probability_by_bulk_labels"].median()
    >>> bool(probabilities["CD14+ Monocyte"] > 0.9)
    True
    """
    if reference is None:
        raise InputError(t"{Parameter('reference')} must be the label of the untreated group, not None.")
    design = DesignColumns(groupby, reference, replicate_key, within, None, None, None)
    with run_tool("estimating responders", adata, key_added=key_added, copy=copy) as tool:
        count_options = CountOptions(layer, size_factors, round_counts, check_counts, n_jobs)
        experiment, data = read_experiment_input(tool, design, count_options, mask_var, mask_obs)
        sums, summed_genes = sum_counts(experiment, data, count_options)
        columns, *_ = run_contrasts(experiment, data, sums, summed_genes, gene_sets=None, normalize=True)
        n_changed_genes = np.count_nonzero(columns["qval_mean"] < FALSE_DISCOVERY_RATE, axis=0)
        estimates, probabilities = _estimate_comparisons(experiment, data, n_changed_genes)
        warning_messages = [*describe_omissions(experiment), *describe_confounders(adata, experiment)]
        for message in warning_messages:
            logger.warning("%s", message)
        record = make_record(
            {**collect_params(experiment), **data.provenance},
            **pack_estimates(experiment, estimates, n_changed_genes),
            warning_messages=to_string_array(warning_messages),
        )
        result_key = ResultKey(key_added, groupby)
        obs = {result_key.get_slot_name("response_probability"): probabilities}
        tool.write_record(result_key.get_slot_name(ESTIMATE_RESPONDERS), record, data.counts, obs=obs)
        tool.write_size_factors(data)
    return tool.return_value


def _estimate_comparisons(
    experiment: Experiment, data: FitInput, n_changed_genes: Ints
) -> tuple[list[ResponderEstimate], Floats]:
    """Return the estimate of each comparison, and the probability of each cell of the AnnData."""
    contrasts = [comparison.contrast for comparison in experiment.comparisons]
    testable = [index for index, contrast in enumerate(contrasts) if contrast.is_testable]
    designs = [FoldDesign.from_contrast(contrasts[index], data.size_factors) for index in testable]
    results = estimate_contrasts(designs, n_changed_genes[testable] > 0, data.counts, data.gene_indices, data.pool)
    estimates = [ResponderEstimate(contrast.untestable_reason) for contrast in contrasts]
    probabilities = np.full(data.counts.n_cells, np.nan)
    for index, design, estimate in zip(testable, designs, results, strict=True):
        estimates[index] = estimate
        if estimate.probabilities is not None:
            probabilities[design.cell_indices[design.arm_codes == 1]] = estimate.probabilities
    return estimates, probabilities
