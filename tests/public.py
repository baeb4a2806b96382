"""Helpers that call any public function on one small data set, and collect its output."""

import inspect
from functools import cache
from importlib.util import find_spec

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import simulate as sim
from helpers import compiled, copy_contents, list_differences
from matplotlib.patches import StepPatch

import sc_poisson as scp

FUNCTIONS = {
    f"{module}.{name}": member
    for module in scp.__all__
    for name, member in inspect.getmembers(getattr(scp, module), inspect.isfunction)
    if member is not scp.get.decisive_cells  # the small data have none, so the tests of patterns cover its keywords
}
# Required arguments besides the AnnData, and options that make a call fast. Other functions use their defaults.
DEFAULT_ARGUMENTS = {
    "pp.background": {"droplets": np.arange(6), "contamination": 0.1},
    "pp.highly_variable_genes": {"n_top_genes": 2},
    "tl.compare_groups": {"groupby": "batch", "reference": 0, "replicate_key": "donor"},
    "get.gene_set_comparison": {"groupby": "batch"},
    "pl.gene_set_comparison": {"groupby": "batch"},
    "get.group_comparison": {"groupby": "batch"},
    "get.replicates": {"groupby": "batch", "genes": [3, 1]},
    "tl.estimate_responders": {"groupby": "batch", "reference": 0, "replicate_key": "donor"},
    "get.responders": {"groupby": "batch"},
    "pl.responders": {"groupby": "batch"},
    "tl.compare_models": {"models": "gamma", "batch_key": "batch"},
    "tl.fraction_expressing": {"threshold": 5, "target_sum": 2000},
    "tl.posterior_mean": {"model": "gamma"},
    "tl.low_rank": {"n_comps": 2, "link": "identity", "max_iter": 2},
    "tl.autoencoder": {"n_comps": 2, "n_hidden": 4, "max_epochs": 1},
    "tl.compare_low_rank": {"n_comps": 1, "models": {"m": {"noise": None, "max_iter": 2}}, "n_splits": 1},
    "get.expression_model": {"gene": 3, "model": "gamma"},
    "get.posterior": {"genes": [3, 1], "model": "gamma", "threshold": 5},
    "pl.distribution": {"genes": 3},
    "pl.dotplot": {"genes": [3, 1], "groupby": "batch", "threshold": 5},
    "pl.group_comparison": {"groupby": "batch", "genes": 3},
    "pl.evidence": {"model": "gamma"},
    "pl.goodness_of_fit": {"genes": 3},
    "pl.model_fit": {"genes": 3},
    "pl.overview": {"genes": 3},
    "pl.replicates": {"genes": [3, 1], "groupby": "batch"},
}
# The tools whose results a function with a `key` reads. Other functions read those of `compare_models`.
REQUIRED_TOOLS = {
    "tl.project": ["tl.low_rank"],
    "get.correlations": ["tl.correlate_genes"],
    "get.fraction_expressing": ["tl.fraction_expressing"],
    "get.gene_set_comparison": ["tl.compare_groups"],
    "get.group_comparison": ["tl.compare_groups"],
    "get.replicates": ["tl.compare_groups"],
    "get.responders": ["tl.estimate_responders"],
    "pl.responders": ["tl.estimate_responders"],
    "pl.compare_low_rank": ["tl.compare_low_rank"],
    "pl.convergence": ["tl.low_rank"],
    "pl.correlations": ["tl.correlate_genes"],
    "pl.factor_genes": ["tl.low_rank"],
    "pl.gene_set_comparison": ["tl.compare_groups"],
    "pl.goodness_of_fit": ["tl.compare_models", "tl.goodness_of_fit"],
    "pl.group_comparison": ["tl.compare_groups"],
    "pl.measurement_dispersion": ["tl.measurement_dispersion"],
    "pl.replicates": ["tl.compare_groups"],
}
# Plots that compute any result that is not stored. Only the test of `key` gives them a stored fit.
ON_DEMAND_PLOTS = ("pl.distribution", "pl.dotplot")
MARKS = {
    "tl.autoencoder": pytest.mark.skipif(find_spec("torch") is None, reason="needs torch"),
    **dict.fromkeys(["get.posterior", *ON_DEMAND_PLOTS], compiled),
    **dict.fromkeys(["tl.fraction_expressing", "tl.measurement_dispersion", "pl.measurement_dispersion"], compiled),
}
METADATA_KEYS = {"params", "slots", "origin", "id", "n_obs", "n_var"}
N_CELLS = 24
N_GENES = 6


def has_parameter(name, parameter):
    return parameter in inspect.signature(FUNCTIONS[name]).parameters


def run_for_functions_with(*parameters, where=lambda name: True):
    """Parametrize a test by the `name` of each function that has all `parameters` and satisfies `where`."""
    names = [
        name for name in FUNCTIONS if all(has_parameter(name, parameter) for parameter in parameters) and where(name)
    ]
    assert names
    return pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in names])


def needs_stored_result(name):
    """Return whether a function requires a stored result in the AnnData that it is called on."""
    return has_parameter(name, "key") and name not in ("tl.project", *ON_DEMAND_PLOTS)


def make_small_adata(seed=0):
    """Simulate spike-in counts. The cells' totals are stored, so that any subset has the same size factors."""
    rng = np.random.default_rng(seed)
    size_factors = sim.draw_size_factors(N_CELLS, np.random.default_rng(0))
    counts = sim.draw_counts(sim.gamma(0.5), np.geomspace(3, 12, N_GENES), N_GENES, size_factors, rng)
    cells = np.arange(N_CELLS)
    adata = sim.make_adata(counts, size_factors, total_counts=size_factors, batch=cells % 2, donor=cells % 3)
    adata.var_names = [f"ERCC-{index}" for index in range(N_GENES)]
    return adata


@cache
def _run_tools(tools, key):
    adata = make_small_adata()
    for tool in tools:
        options = {"gene_sets": {"first": adata.var_names[:3]}} if has_parameter(tool, "gene_sets") else {}
        call_function(tool, adata, **options, **{"key" if has_parameter(tool, "key") else "key_added": key})
    return adata


def make_fitted_adata(name, key=None):
    """Return the small data set, with the results that function `name` reads stored under `key`."""
    return _run_tools(tuple(REQUIRED_TOOLS.get(name, ["tl.compare_models"])), key).copy()


def make_input(name, key=None):
    """Return the small data set, with stored results if function `name` requires them."""
    return make_fitted_adata(name, key) if needs_stored_result(name) else make_small_adata()


def call_function(name, adata, **options):
    """Call function `name` with `options`, which override its DEFAULT_ARGUMENTS."""
    arguments = dict(DEFAULT_ARGUMENTS.get(name, {}))
    if name == "tl.project":
        arguments["reference"] = make_fitted_adata(name, options.get("key"))
        arguments["reference"].var_names = adata.var_names
    return FUNCTIONS[name](adata, **arguments | options)


def collect_written_arrays(before, after):
    """Return the arrays that are new or changed in the AnnData `after`, without metadata and fingerprints."""
    old = copy_contents(before)
    new = copy_contents(after)
    paths = [path for path in list_differences(old, new) if path in new and not METADATA_KEYS & set(path)]
    return {path: new[path] for path in paths if not path[-1].endswith("_stamp")}


def collect_plot_data(axes):
    """Return the coordinates, dot sizes and text of the artists in `axes`, by (panel index, array index or "text")."""
    plot_data = {}
    for panel, ax in enumerate(axes):
        arrays = [line.get_xydata() for line in ax.lines]
        arrays += [dots.get_offsets() for dots in ax.collections]
        arrays += [bar.get_data().values if isinstance(bar, StepPatch) else bar.get_bbox().bounds for bar in ax.patches]
        arrays += [dots.get_sizes() for dots in ax.collections if dots.get_array() is not None]
        arrays += [image.get_array() for image in ax.images]
        plot_data |= {(panel, index): np.array(array, dtype=float) for index, array in enumerate(arrays)}
        labels = [ax.title, *ax.texts, *(ax.get_yticklabels() if ax.containers else ())]
        labels += ax.get_xticklabels() if ax.child_axes else []  # the gene names of a dot plot
        plot_data[panel, "text"] = np.array([label.get_text() for label in labels])
    return plot_data


def compute_output(name, adata, **options):
    """Return what function `name` writes, draws or returns, as a dictionary of arrays. `adata` is not modified."""
    if has_parameter(name, "return_fig"):
        figure = call_function(name, adata, return_fig=True, **options)
        plt.close(figure)
        return collect_plot_data(figure.axes)
    adata_copy = adata.copy()
    result = call_function(name, adata_copy, **options)
    if isinstance(result, pd.DataFrame):
        return {column: result[column].to_numpy() for column in result}
    if isinstance(result, scp.get.ExpressionModel):
        return {field: getattr(result, field) for field in ("weights", "lower", "upper", "dispersions")}
    return collect_written_arrays(adata, result if isinstance(result, ad.AnnData) else adata_copy)


@cache
def compute_default_output(name):
    """Return the output of function `name` on its default input, with only its DEFAULT_ARGUMENTS."""
    output = compute_output(name, make_input(name))
    assert output
    return output
