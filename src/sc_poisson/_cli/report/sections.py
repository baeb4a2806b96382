"""The template variables of the report's sections on the input, the patterns and the decisive cells."""

from typing import Any

import numpy as np
import pandas as pd

from ..._anndata.inputs.genes import get_gene_names, get_spike_in_mask
from ..._anndata.results.single_gene import SingleGeneFit
from ..._core.arrays import to_string_list
from ..._counts.source_names import parse_layer_name
from ..._inference.single_gene import pattern
from ..._inference.single_gene.adequacy import GammaAdequacy
from .examples import read_decisive_cells
from .tables import NO_COUNTS, get_patterns

MAX_LISTED_CELLS = 10
MAX_LISTED_GENES = 5
MIN_CELLS_FOR_TWO_POPULATIONS = 2 * pattern.MIN_POPULATION_CELLS


def summarize_input(fit: SingleGeneFit) -> dict[str, Any]:
    """Describe the input and the parameters of `fit`."""
    depths = fit.size_factors[fit.cells.is_fitted]
    group_sizes = dict(zip(fit.groups, np.asarray(fit.record["group_sizes"]), strict=True))
    count_source = str(fit.params["counts"])
    return {
        "n_cells": len(depths),
        "n_input_cells": fit.adata.n_obs,
        "n_genes": len(fit.fitted_genes),
        "n_features": fit.adata.n_vars,
        "n_spike_ins": get_spike_in_mask(fit.adata).sum(),
        "count_source": count_source,
        "layer": parse_layer_name(count_source),
        "is_rounded": bool(fit.params["round_counts"]),
        "depth_source": str(fit.params["size_factors"]),
        "depth_quantiles": np.quantile(depths, [0.05, 0.5, 0.95]),
        "groupby": to_string_list(fit.params["groupby"]),
        "group_sizes": group_sizes,
        "min_cells_for_two_populations": MIN_CELLS_FOR_TWO_POPULATIONS,
        "small_groups": [label for label, size in group_sizes.items() if size < MIN_CELLS_FOR_TWO_POPULATIONS],
        "bias_columns": to_string_list(fit.params["batch_key"]) + to_string_list(fit.params["covariates"]),
        "theta": fit.theta,
        "models": fit.models,
    }


def summarize_patterns(fit: SingleGeneFit, gene_table: pd.DataFrame) -> dict[str, Any] | None:
    """Count the genes of each pattern in each group, and add the thresholds that define the patterns."""
    if not fit.has_patterns:
        return None
    row_patterns = get_patterns(gene_table)
    n_groups = len(fit.groups)
    group_indices = gene_table.index % n_groups
    counts_by_pattern = {
        name: np.bincount(group_indices[row_patterns == name], minlength=n_groups)
        for name in row_patterns.cat.categories
    }
    n_detected = int((row_patterns != NO_COUNTS).sum())
    return {
        "group_counts": counts_by_pattern,
        "totals": {name: int(counts.sum()) for name, counts in counts_by_pattern.items()},
        "n_detected": n_detected,
        "n_determined": n_detected - int((row_patterns == "undetermined").sum()),
        "min_fold_change": pattern.MIN_POPULATION_FOLD,
        "steady_cv": pattern.STEADY_CV,
        "graded_max_off_fraction": pattern.GRADED_MAX_OFF_FRACTION,
        "adequacy": GammaAdequacy.from_columns(fit).format_summary(is_grouped=fit.is_grouped),
    }


def summarize_decisive_cells(fit: SingleGeneFit, gene_symbols: str | None) -> dict[str, Any] | None:
    """List the cells that decide the most verdicts, each with its decided genes of highest count."""
    if not fit.has_patterns:
        return None
    adata = fit.adata
    median_depth = np.median(fit.size_factors[fit.cells.is_fitted])
    n_decided_genes = adata.obs[fit.result_key.get_slot_name("n_decided_genes")].to_numpy()
    top_cells = np.argsort(-n_decided_genes, kind="stable")[:MAX_LISTED_CELLS]
    # `get.decisive_cells` identifies cells by name, and several samples can have the same barcode.
    decisions = read_decisive_cells(fit)
    decisions["name"] = get_gene_names(adata, gene_symbols)[decisions["gene"]]
    cells = [
        {
            "name": adata.obs_names[cell],
            "group": fit.groups[fit.cells.group[cell]],
            "n_genes": n_decided_genes[cell],
            "relative_depth": fit.size_factors[cell] / median_depth,
            "genes": decisions[decisions["cell"] == cell].nlargest(MAX_LISTED_GENES, "count").to_dict("records"),
        }
        for cell in top_cells[n_decided_genes[top_cells] > 0]
    ]
    return {
        "cells": cells,
        "n_cells": np.count_nonzero(n_decided_genes),
        "n_verdicts": (fit["n_decisive_cells"] > 0).sum(),
    }
