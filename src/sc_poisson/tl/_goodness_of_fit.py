"""Tests of a fitted model against the counts."""

import numpy as np
from anndata import AnnData

from .._anndata.inputs.accessors import accept_accessors
from .._anndata.inputs.masks import resolve_mask
from .._anndata.results.single_gene import SingleGeneFit
from .._anndata.storage.keys import ResultKey
from .._anndata.storage.writer import make_record
from .._anndata.tool_context import run_tool
from .._core.arrays import expand_rows
from .._core.docstrings import expand_docstring
from .._core.errors import InputError, Parameter
from .._core.hints import Hint
from .._core.types import Columns, Mask, Seed
from .._inference.single_gene.goodness import run_goodness_tests


@accept_accessors
@expand_docstring
def goodness_of_fit(
    adata: AnnData,
    *,
    model: str | None = None,
    groupby: Columns = None,
    key: str | None = None,
    layer: str | None = None,
    mask_var: Mask = None,
    key_added: str | None = None,
    n_jobs: int | None = None,
    rng: Seed = 0,
    copy: bool = False,
) -> AnnData | None:
    """Test whether a fitted model describes each gene's counts, and whether expression depends on depth.

    Under the model, randomised quantile residuals are uniform, which a Kolmogorov-Smirnov test checks. It is
    conservative, as the model was fitted to the same counts. Every family, the NPMLE included, assumes that λ
    is independent of the size factor s, and the second test checks that.

    Parameters
    ----------
    {fitted}
    model
        A model that :func:`compare_models` fitted. By default, each gene's verdict.
    groupby
        The grouping of the fit to read. Each gene gets one test, of all its groups' fits together.
    {key layer_read}
    mask_var
        The genes to test. By default, all that were fitted and have counts.
    {key_added_read n_jobs rng copy}

    Returns
    -------
    The copy, if `copy`. These slots are written, with ``_by_<columns>`` after their names if there is a `groupby`:

    ``var["gof_statistic"]``, ``var["gof_pval"]``, ``var["gof_qval"]``
        The Kolmogorov-Smirnov distance, its p-value, and the Benjamini-Hochberg q-value.
    ``var["depth_slope"]``, ``var["depth_pval"]``, ``var["depth_qval"]``
        A one-step estimate of α in E[λ | s] ∝ s^α, and the score test of α = 0.
    ``uns["goodness_of_fit"]``
        The settings.

    Examples
    --------
    >>> import sc_poisson as scp
    >>> adata = scp.datasets.pbmc_small()
    >>> scp.tl.compare_models(adata)
    >>> scp.tl.goodness_of_fit(adata, model="gamma")
    >>> bool(adata.var.loc["HLA-DRA", "gof_qval"] < 0.05)
    True
    """
    from scipy.stats import false_discovery_control

    seed = int(np.random.default_rng(rng).integers(2**63))
    with run_tool("testing goodness of fit", adata, key_added=key_added or None, copy=copy) as tool:
        fit = SingleGeneFit(adata, ResultKey(key, groupby), model, layer, n_jobs)
        genes = fit.fitted_genes
        if mask_var is not None:
            genes = genes[resolve_mask(adata, "var", mask_var)[genes]]
        genes = genes[(fit.read_values("detection_rate", genes) > 0).any(axis=1)]
        if len(genes) == 0:
            raise InputError(
                t"None of the genes that {Parameter('mask_var')} selects has counts in adata.uns[{fit.name!r}].",
                hint=Hint.CHECK_GENE_SELECTION,
            )
        counts = fit.load_counts()
        build_tile_model = fit.make_tile_model_factory(fit.get_priors(model, genes), genes)
        results = run_goodness_tests(build_tile_model, fit.get_fitted_cells(), genes, counts, seed, fit.pool)
        for test in ("gof", "depth"):
            results[f"{test}_qval"] = false_discovery_control(results[f"{test}_pval"])
        result_key = ResultKey(key_added or key, groupby)
        var = {
            result_key.get_slot_name(name): expand_rows(values, genes, adata.n_vars) for name, values in results.items()
        }
        params = {"model": model or "", "key": key or "", "layer": layer or "", "seed": seed}
        tool.write_record(
            result_key.get_slot_name("goodness_of_fit"), make_record(params, origin=fit.origin), counts, var=var
        )
    return tool.return_value
