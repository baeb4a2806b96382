"""Time and peak memory of every public function and of the command, with compiled kernels.

Each input gets a new process. The calls run in order, because later ones read the results of earlier ones.
"""

import argparse
import logging
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from io import BytesIO, StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import anndata as ad
import numpy as np
from matplotlib import pyplot

import sc_poisson as scp
from benchmarks.common import get_data_path, print_table, read_dataset
from benchmarks.large_data import write_simulated_file
from benchmarks.measure import ResourceUsage, measure_call, run_in_new_process
from sc_poisson._cli import main
from sc_poisson._cli.report import write_report

MODERN_N_CELLS = 10_000
MODERN_MEAN_DEPTH = 15_000
N_PLOTTED_GENES = 2
N_MULTI_GENE = 2000
N_CONTROLS = 90


def select_top_genes(adata: ad.AnnData, n_genes: int) -> np.ndarray:
    """Return the mask of the `n_genes` genes with the highest total counts."""
    return adata.var["rank"].to_numpy() < n_genes


def get_plotted_genes(adata: ad.AnnData) -> list[int]:
    return np.flatnonzero(select_top_genes(adata, N_PLOTTED_GENES)).tolist()


def render_plot(name: str, adata: ad.AnnData) -> None:
    plot_arguments = PLOT_ARGUMENTS[name](adata) if name in PLOT_ARGUMENTS else []
    figure = getattr(scp.pl, name)(adata, *plot_arguments, return_fig=True)
    figure.savefig(BytesIO(), dpi=100)
    pyplot.close("all")


def run_command(adata: ad.AnnData) -> None:
    with TemporaryDirectory() as output_directory, redirect_stdout(StringIO()):
        main([adata.uns["path"], "-o", output_directory])


PLOT_ARGUMENTS: dict[str, Callable[[ad.AnnData], list[Any]]] = {
    "model_fit": lambda adata: [get_plotted_genes(adata)],
    "distribution": lambda adata: [get_plotted_genes(adata)],
    "dotplot": lambda adata: [get_plotted_genes(adata), "fifth"],
    "gene_set_comparison": lambda _: ["half"],
    "group_comparison": lambda _: ["half"],
}
CALLS: dict[str, Callable[[ad.AnnData], Any]] = {
    "pp.size_factors": scp.pp.size_factors,
    "pp.recover_counts": partial(scp.pp.recover_counts, layer="log"),
    "pp.thin": scp.pp.thin,
    "pp.background": lambda adata: scp.pp.background(adata, adata.X.sum(axis=0), contamination=0.05),
    "pp.highly_variable_genes": scp.pp.highly_variable_genes,
    "tl.compare_models(groupby=)": partial(scp.tl.compare_models, groupby="fifth"),
    "tl.compare_models(batch_key=)": partial(scp.tl.compare_models, batch_key="fifth", key_added="batch"),
    "tl.compare_models(covariates=)": partial(scp.tl.compare_models, covariates="z"),
    "tl.compare_models(measurement_dispersion=)": partial(scp.tl.compare_models, measurement_dispersion=0.05),
    "tl.compare_models": scp.tl.compare_models,
    "tl.compare_groups": lambda adata: scp.tl.compare_groups(adata, "half", reference="0", replicate_key="fifth"),
    "tl.compare_groups(gene_sets=)": lambda adata: scp.tl.compare_groups(
        adata, "half", reference="0", replicate_key="fifth", gene_sets={"every tenth": adata.var_names[::10]}
    ),
    "tl.correlate_genes": scp.tl.correlate_genes,
    "tl.posterior_mean": scp.tl.posterior_mean,
    "tl.posterior_mean(model='verdict')": partial(scp.tl.posterior_mean, model="verdict"),
    "tl.fraction_expressing": scp.tl.fraction_expressing,
    "tl.goodness_of_fit": scp.tl.goodness_of_fit,
    "tl.measurement_dispersion": lambda adata: scp.tl.measurement_dispersion(
        adata, mask_var=select_top_genes(adata, N_CONTROLS)
    ),
    "tl.low_rank": lambda adata: scp.tl.low_rank(adata, mask_var=select_top_genes(adata, N_MULTI_GENE)),
    "tl.compare_models(given=)": lambda adata: scp.tl.compare_models(
        adata, given="low_rank", mask_var=select_top_genes(adata, N_MULTI_GENE), key_added="noise"
    ),
    "tl.project": lambda adata: scp.tl.project(adata, adata, key_added="new"),
    "tl.compare_low_rank": lambda adata: scp.tl.compare_low_rank(
        adata, [4, 8], models=["nmf", "glmpca"], n_splits=1, mask_var=select_top_genes(adata, N_MULTI_GENE // 4)
    ),
    "tl.autoencoder": lambda adata: scp.tl.autoencoder(
        adata, mask_var=select_top_genes(adata, N_MULTI_GENE // 4), max_epochs=10
    ),
    "get.model_comparison": scp.get.model_comparison,
    "get.correlations": scp.get.correlations,
    "get.decisive_cells": scp.get.decisive_cells,
    "get.expression_model": lambda adata: scp.get.expression_model(adata, get_plotted_genes(adata)[0]),
    "get.posterior": lambda adata: scp.get.posterior(adata, get_plotted_genes(adata)),
    "get.fraction_expressing": scp.get.fraction_expressing,
    "get.coefficients": partial(scp.get.coefficients, key="batch"),
    "get.gene_set_comparison": lambda adata: scp.get.gene_set_comparison(adata, "half"),
    "get.group_comparison": lambda adata: scp.get.group_comparison(adata, "half"),
    **{f"pl.{name}": partial(render_plot, name) for name in scp.pl.__all__},
    "datasets.pbmc_small": lambda _: scp.datasets.pbmc_small(),
    "datasets.ercc_controls": lambda _: scp.datasets.ercc_controls(path=get_data_path("data", "ercc_gemcode.h5ad")),
    "sc-poisson": run_command,
    "report.html": lambda adata: write_report(
        adata,
        Path(adata.uns["path"]).with_suffix(".html"),
        source="",
        groupby=None,
        condition_key=None,
        gene_symbols=None,
    ),
}


def compute_log_layer(counts: Any) -> Any:
    """Return log1p of the CSR matrix `counts`, normalised to 10,000 per cell."""
    layer = counts.astype(np.float32)
    cell_scales = 1e4 / np.ravel(layer.sum(axis=1))
    layer.data = np.log1p(layer.data * np.repeat(cell_scales, np.diff(layer.indptr)))
    return layer


def prepare_input(adata: ad.AnnData, path: Path) -> ad.AnnData:
    """Write `adata` to `path` for the command, and then add the annotations that `CALLS` use."""
    adata.X = adata.X.tocsr()
    adata.write_h5ad(path)
    cell_indices = np.arange(adata.n_obs)
    adata.obs = adata.obs.assign(
        fifth=(cell_indices % 5).astype(str),
        half=(cell_indices % 2).astype(str),
        z=np.random.default_rng(0).normal(size=adata.n_obs),
    )
    adata.var["rank"] = np.argsort(np.argsort(-np.ravel(adata.X.sum(axis=0))))
    adata.uns["path"] = str(path)
    adata.layers["log"] = compute_log_layer(adata.X)
    return adata


def simulate_modern_dataset(directory: Path) -> ad.AnnData:
    """Simulate a data set of the size and depth of a current droplet experiment."""
    path = directory / "modern.h5ad"
    write_simulated_file(path, MODERN_N_CELLS, MODERN_MEAN_DEPTH)
    return ad.read_h5ad(path)


# Each loader takes a temporary directory.
INPUT_LOADERS: dict[str, Callable[[Path], ad.AnnData]] = {
    "Small": lambda _: scp.datasets.pbmc_small(),
    "`celseq2_5lines`": lambda _: read_dataset("celseq2_5lines"),
    "`vangalen_aml`": lambda _: read_dataset("vangalen_aml"),
    "Modern": simulate_modern_dataset,
}


def measure_calls(input_name: str, call_names: list[str]) -> list[ResourceUsage]:
    """Measure the calls on one input, after a warm-up round on the small input that loads the kernels."""
    pyplot.switch_backend("agg")
    logging.getLogger("sc_poisson").setLevel(logging.ERROR)
    with TemporaryDirectory() as directory:
        for load_input in (INPUT_LOADERS["Small"], INPUT_LOADERS[input_name]):
            adata = prepare_input(load_input(Path(directory)), Path(directory, "input.h5ad"))
            usages = []
            for call_name in call_names:
                usages.append(measure_call(partial(CALLS[call_name], adata)))
                print(input_name, call_name, f"{usages[-1].seconds:.2f}", file=sys.stderr)
    return usages


def run_benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*", default=list(CALLS), help="calls to measure (default: all)")
    call_names = parser.parse_args().calls
    usages_by_input = [run_in_new_process(measure_calls, input_name, call_names) for input_name in INPUT_LOADERS]
    print_table(
        ["Call", *INPUT_LOADERS, "Modern, MB"],
        (
            [f"`{call_name}`", *(f"{usage.seconds:.2f}" for usage in usages), f"{usages[-1].added_megabytes:,.0f}"]
            for call_name, *usages in zip(call_names, *usages_by_input, strict=True)
        ),
    )


if __name__ == "__main__":
    run_benchmark()
