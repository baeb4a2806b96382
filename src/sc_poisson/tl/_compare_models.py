"""Fitting and comparing single-gene expression models."""

from functools import partial
from typing import Any

from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.loader import CountOptions, Selection
from .._anndata.inputs.masks import resolve_mask
from .._anndata.results.offsets import read_offsets
from .._anndata.results.single_gene import write_single_gene_fit
from .._anndata.storage.keys import ResultKey
from .._anndata.tool_context import run_tool
from .._core.arrays import as_list, to_string_array
from .._core.docstrings import expand_docstring
from .._core.hints import Hint
from .._core.log import logger
from .._core.memory import check_memory
from .._core.types import Columns, Mask, SizeFactors
from .._core.validation import resolve_dispersion
from .._expression.single_gene.fitting import map_summaries
from .._expression.single_gene.registry import resolve_models
from .._inference.single_gene.adequacy import GammaAdequacy
from .._inference.single_gene.comparison import Comparison, compare_families

BYTES_PER_FIT = 2_000


@accept_accessors
@expand_docstring
def compare_models(
    adata: AnnData,
    *,
    models: Columns = None,
    given: str | None = None,
    groupby: Columns = None,
    batch_key: Columns = None,
    covariates: Columns = None,
    measurement_dispersion: float | None = None,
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
    """Fit models of each gene's expression by maximum likelihood, and report which one the counts support.

    A count is x ~ Poisson(s · exp(z′β) · λ), where s is the cell's size factor and its relative expression λ
    is drawn from the gene's distribution g. The models are families for g. Under the default size factors, a gene
    that has 5% of a group's molecules is measured there against the total of the other genes.

    Parameters
    ----------
    {adata}
    models
        By default ``"point"``, ``"gamma"``, ``"point_gamma"``, ``"unimodal"`` and ``"npmle"``; there is also
        ``"point_expfam"``. A model implies those against which it is tested. Patterns need the five defaults,
        which imply ``"two_gamma"``.
    given
        ``"low_rank"``, or ``"k_low_rank"`` for the fit of that key, compares the models for the residual noise
        around a stored fit of :func:`low_rank`. λ is then that noise times the gene's mean.
    {groupby batch_key covariates measurement_dispersion layer size_factors mask_var mask_obs round_counts check_counts}
    {key_added n_jobs copy}

    Returns
    -------
    The copy, if `copy`. These slots are written. With `groupby` there are no `var` columns: read the table with
    :func:`~sc_poisson.get.model_comparison`.

    ``var["expression_pattern"]``
        ``two_populations``, ``restricted``, ``long_tail``, ``graded``, ``steady``, ``outliers`` or ``undetermined``.
        It describes the cells other than the decisive ones. Read this first: :doc:`/on_off` has the meanings.
    ``var["on_fraction"]``, ``var["on_mean"]``, ``var["off_mean"]``
        For two populations, the fraction of cells in the upper one, and the mean of λ in each.
    ``var["n_decisive_cells"]``, ``obs["n_decided_genes"]``
        The minimum number of cells, up to three, whose removal overturns the verdict, or 0; and how many genes each
        cell decides. :func:`~sc_poisson.get.decisive_cells` lists them.
    ``var["model_without_outliers"]``, ``var["cv_without_outliers"]``
        The verdict and the coefficient of variation without those cells.
    ``var["expression_model"]``, ``var["multimodal"]``
        The verdict, and whether several modes fit clearly better than one. Both are missing where nothing
        was compared.
    ``var["expression_mean"]``, ``var["expression_var"]``, each also with ``_se``
        The moments of λ under the verdict's model, or under Gamma where the verdict is the point mass.
    ``var["expression_cv"]``, ``var["expression_cv_lower"]``, ``var["expression_cv_upper"]``
        The coefficient of variation over all cells, and its 95% interval. The estimate is missing where the counts
        show neither variation nor steadiness, or are in at most three cells.
    ``var["loglik_<model>"]``
        The log likelihood, constants included. With bias terms all models share Gamma's β, and
        ``loglik_point_gamma_regression`` is point-Gamma's maximum with a β of its own.
    ``var["pval_<model>"]``
        Gamma against the point mass, point-Gamma and unimodal against Gamma, the NPMLE against unimodal.
    ``var["point_mean"]``, ``var["gamma_mean"]``, ``var["gamma_dispersion"]``
        Parameters. The Gamma has the variance ``dispersion * mean**2``.
    ``var["point_gamma_pi"]``, ``var["point_gamma_mean"]``, ``var["point_gamma_dispersion"]``
        The mass at 0, and the parameters of the Gamma component.
    ``var["point_expfam_nonzero_fraction"]``, and likewise ``_nonzero_mean``, ``_cv`` and ``_gini``
        If that model was fitted.
    ``var["fit_gap"]``
        How far the unimodal or the NPMLE log likelihood can be below its true maximum; missing without them.
    ``varm["compare_models"]``, ``obsm["compare_models"]``, each also with ``_stamp``
        The table, and the cells' size factors and labels, which :mod:`sc_poisson.get` reads.
    ``varm["measurement_bias"]``, ``varm["bias_coefficients"]``
        With bias terms, β. Read them with :func:`~sc_poisson.get.coefficients`.
    ``varm["own_share"]``; ``obsm["given"]``, ``varm["given"]``
        If there are any, such dominant genes' fractions of the molecules; and the terms of the `given` fit's means.
    ``obs["poisson_size_factor"]``, ``uns["compare_models"]``
        The size factors; the settings and the distributions.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_models(adata)
    >>> adata.var.loc["NKG7", ["expression_pattern", "expression_model"]].tolist()
    ['two_populations', 'unimodal']
    """
    model_names = resolve_models(models)
    theta = resolve_dispersion(measurement_dispersion)
    options = CountOptions(layer, size_factors, round_counts, check_counts, n_jobs)
    with run_tool("comparing expression models", adata, key_added=key_added, copy=copy) as tool:
        data = tool.read_input(options, Selection(mask_var, mask_obs, batch_key, covariates, groupby))
        n_fits = len(data.gene_indices) * len(data.groups.labels)
        check_memory(BYTES_PER_FIT * n_fits, t"Storing {n_fits:,} fits", Hint.REDUCE_FIT_COUNT)
        offsets = read_offsets(adata, data, given, size_factors_are_totals=size_factors is None)
        fit_genes = partial(compare_families, model_names, theta)
        has_point_gamma = "point_gamma" in model_names
        parts = map_summaries(data, fit_genes, "fitting", offsets, theta=theta, with_point_gamma=has_point_gamma)
        name_lists = {"models": model_names, "groupby": groupby, "batch_key": batch_key, "covariates": covariates}
        params: dict[str, Any] = {name: to_string_array(as_list(value)) for name, value in name_lists.items()}
        params |= {"measurement_dispersion": theta, "given": given or ""}
        comparison = Comparison.concatenate(parts)
        is_selected = resolve_mask(adata, "obs", mask_obs)
        tool.write(write_single_gene_fit, data, offsets, comparison, ResultKey(key_added, groupby), params, is_selected)
        tool.write_size_factors(data)
        if "expression_pattern" in comparison.table:
            logger.info("%s", GammaAdequacy.from_columns(comparison).format_summary(is_grouped=bool(as_list(groupby))))
    return tool.return_value
