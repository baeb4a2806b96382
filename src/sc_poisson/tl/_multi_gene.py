"""The steps that `tl.low_rank` and `tl.autoencoder` share."""

from typing import Any

import numpy as np
from anndata import AnnData

from .._anndata.inputs.loader import CountOptions, Selection
from .._anndata.results.multi_gene import write_multi_gene_fit
from .._anndata.tool_context import run_tool
from .._core.arrays import as_list, to_string_array
from .._core.types import Seed, SizeFactors
from .._expression.multi_gene.fitting import ModelSettings, fit_model


def get_size_factor_params(size_factors: SizeFactors) -> dict[str, Any]:
    """Return the `params` that record how `size_factors` was passed; `project` needs the same scale for new cells."""
    return {
        "size_factors_given": size_factors is not None,
        "size_factors_column": size_factors if isinstance(size_factors, str) else "",
    }


def fit_and_store(
    adata: AnnData,
    settings: ModelSettings,
    options: CountOptions,
    selection: Selection,
    key_added: str | None,
    rng: Seed,
    *,
    copy: bool,
) -> AnnData | None:
    """Read the counts, fit the model that `settings` describes, and write the fit."""
    generator = np.random.default_rng(rng)
    params = {
        "batch_key": to_string_array(as_list(selection.batch_key)),
        "covariates": to_string_array(as_list(selection.covariates)),
        **get_size_factor_params(options.size_factors),
    }
    with run_tool("fitting a multi-gene model", adata, key_added=key_added, copy=copy) as tool:
        data = tool.read_input(options, selection)
        fit = fit_model(data, settings, generator, params)
        tool.write(write_multi_gene_fit, fit, data.counts, key_added, data.cell_mask)
        tool.write_size_factors(data)
    return tool.return_value
