"""Comparison of multi-gene models."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.loader import CountOptions, Selection
from .._anndata.results.multi_gene import COMPARE_LOW_RANK
from .._anndata.storage.keys import add_key_prefix
from .._anndata.storage.writer import make_record
from .._anndata.tool_context import run_tool
from .._core.arrays import as_list
from .._core.docstrings import expand_docstring
from .._core.types import Columns, Mask, Seed, SizeFactors
from .._core.validation import check_fraction, check_positive_integer
from .._inference.multi_gene.held_out import build_candidates, compare_candidates


@accept_accessors
@expand_docstring
def compare_low_rank(
    adata: AnnData,
    n_comps: int | Sequence[int] = (2, 4, 8, 16),
    *,
    models: str | Sequence[str] | Mapping[str, Mapping[str, Any]] | None = None,
    n_splits: int = 3,
    fraction: float = 0.5,
    batch_key: Columns = None,
    covariates: Columns = None,
    layer: str | None = None,
    size_factors: SizeFactors = None,
    mask_var: Mask = None,
    mask_obs: Mask = None,
    round_counts: bool = False,
    check_counts: bool = True,
    key_added: str | None = None,
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Choose a multi-gene model and its rank by how well each predicts held-out molecules.

    The counts are split by binomial thinning, and every model is fitted to the same training counts. Its
    score is the mean, over all entries, of the Poisson log likelihood of the test counts at its posterior
    means, which for a model without noise are its fitted means. No entry is dropped: a mean below 1e-8 counts
    as 1e-8.

    Parameters
    ----------
    {adata}
    n_comps
        The ranks to try.
    models
        Names among ``"nmf"``, ``"hpf"``, ``"nbmf"``, ``"glmpca"``, ``"nb_glmpca"``, ``"zinb_glmpca"``,
        ``"autoencoder"`` and ``"vae"``. Or a dictionary from your own names to the model keywords of
        :func:`low_rank`, or of :func:`autoencoder` if they include `variational`. The default is ``"nmf"``,
        ``"glmpca"`` and ``"nb_glmpca"``, without the first if there are batches or covariates.
    n_splits
        The number of splits.
    fraction
        The fraction of molecules to train on.
    batch_key, covariates, layer, size_factors, mask_var, mask_obs, round_counts, check_counts, key_added, n_jobs, copy
        As in :func:`low_rank`. The selected genes' counts are held in memory, as sparse matrices.
    {rng}

    Returns
    -------
    The copy, if `copy`. No fit is kept. One slot is written:

    ``uns["compare_low_rank"]``
        ``scores``, a DataFrame with the columns ``model``, ``n_comps``, ``split``, ``loglik`` and
        ``converged``; ``best_model`` and ``best_n_comps``, which have the highest mean; and ``params``.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_low_rank(adata, [1, 8], models="glmpca", n_splits=1, rng=0)
    >>> adata.uns["compare_low_rank"]["best_n_comps"]
    8
    """
    generator = np.random.default_rng(rng)
    has_design = bool(as_list(batch_key) or as_list(covariates))
    if models is None:
        models = ["glmpca", "nb_glmpca"] if has_design else ["nmf", "glmpca", "nb_glmpca"]
    settings = build_candidates(models, n_comps, has_design=has_design)
    n_splits = check_positive_integer("n_splits", n_splits)
    fraction = check_fraction("fraction", fraction)
    options = CountOptions(layer, size_factors, round_counts, check_counts, n_jobs)
    with run_tool("comparing multi-gene models", adata, key_added=key_added, copy=copy) as tool:
        data = tool.read_input(options, Selection(mask_var, mask_obs, batch_key, covariates))
        scores = compare_candidates(data, settings, data.is_gene, fraction, n_splits, generator)
        best_model, best_rank = scores.groupby(["model", "n_comps"], sort=False)["loglik"].mean().idxmax()
        params = {"n_splits": n_splits, "fraction": fraction, **data.provenance}
        record = make_record(params, scores=scores, best_model=str(best_model), best_n_comps=int(best_rank))
        tool.write_record(add_key_prefix(COMPARE_LOW_RANK, key_added), record)
    return tool.return_value
