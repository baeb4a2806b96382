"""Accuracy, coverage, calibration and speed of `estimate_responders`, on real cells with known responding fractions.

The method's constants were chosen on the B cells of `kang_bcells`. The cells of `kang_pbmc` are for evaluation only.
"""

import argparse
import logging
from collections.abc import Callable, Iterator
from functools import partial
from time import perf_counter, process_time
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.mixture import GaussianMixture

import sc_poisson as scp
from benchmarks.common import Row, print_table, read_dataset
from tests.splits import split_donors, thin_counts

type Simulator = Callable[[ad.AnnData, np.random.Generator], ad.AnnData]

CELL_TYPES = {"kang_bcells": None, "kang_pbmc": "CD14 Mono"}
FRACTIONS = (0.1, 0.3, 0.6, 0.9, 1.0)
NULL_SPLIT_FACTOR = 3  # a rate of 2% needs more splits than a mean error does
N_DONORS = 8
N_UNIFORM_GENES = 100
MIN_UNIFORM_MEAN = 0.2  # the mean count above which a gene can get a uniform change
N_SIGNATURE_GENES = 50  # of the Gaussian mixture's score
PROBABILITY_BINS = (0, 0.05, 0.3, 0.7, 0.95, 1)


def read_cells(name: str) -> ad.AnnData:
    adata = read_dataset(name)
    if CELL_TYPES[name]:
        adata = adata[adata.obs["cell_type"] == CELL_TYPES[name]]
    return adata[:, adata.X.getnnz(axis=0) > 0].copy()


def mix_controls(
    adata: ad.AnnData, rng: np.random.Generator, *, fraction: float, depth: float = 1.0, paired: bool = True
) -> ad.AnnData:
    """Build an arm "b" of which `fraction` is stimulated cells, and the rest is controls that "a" does not have."""
    is_stimulated = (adata.obs["condition"] == "stim").to_numpy()
    donors = adata.obs["donor"].astype(str).to_numpy()
    arms = np.full(adata.n_obs, "")
    for index, donor in enumerate(rng.permutation(np.unique(donors))):
        controls = rng.permutation(np.flatnonzero((donors == donor) & ~is_stimulated))
        stimulated = rng.permutation(np.flatnonzero((donors == donor) & is_stimulated))
        n_reference = len(controls) // 2 if paired else len(controls) * (index % 2)
        n_cells = min(len(controls) - n_reference, len(stimulated))
        n_responders = rng.binomial(n_cells, fraction)
        arms[controls[:n_reference]] = "a"
        arms[stimulated[:n_responders]] = "b"
        arms[controls[n_reference : n_reference + n_cells - n_responders]] = "b"
    obs = pd.DataFrame({"arm": arms, "donor": donors, "is_responder": is_stimulated}, adata.obs_names)[arms != ""]
    counts = thin_counts(adata.X[arms != ""], np.where(obs["arm"] == "b", depth, 1)[:, None], rng)
    return ad.AnnData(counts, obs, adata.var[[]])


def split_controls(adata: ad.AnnData, rng: np.random.Generator, *, paired: bool, depth: float = 1.0) -> ad.AnnData:
    controls = adata[adata.obs["condition"] == "ctrl"]
    split = split_donors(controls, N_DONORS if paired else N_DONORS // 2, rng, paired=paired, depth=depth)
    split.obs["is_responder"] = False
    return split


def simulate_uniform_response(adata: ad.AnnData, rng: np.random.Generator, *, fold_change: float) -> ad.AnnData:
    """Split the controls, and thin some genes in either arm, so that every cell of "b" changes by `fold_change`."""
    split = split_controls(adata, rng, paired=True)
    in_b = (split.obs["arm"] == "b").to_numpy()
    genes = rng.choice(
        np.flatnonzero(np.ravel(split.X.mean(axis=0)) > MIN_UNIFORM_MEAN), N_UNIFORM_GENES, replace=False
    )
    probability = np.ones(split.shape, np.float32)
    probability[:, genes] = np.where(in_b[:, None] == (rng.random(len(genes)) < 0.5), 1 / fold_change, 1)
    return ad.AnnData(thin_counts(split.X, probability, rng), split.obs.assign(is_responder=in_b), split.var)


SCENARIOS: dict[str, list[Simulator]] = {
    "controls mixed in": [partial(mix_controls, fraction=fraction) for fraction in FRACTIONS],
    "treated at 40% depth": [partial(mix_controls, fraction=0.4, depth=0.4)],
    "unpaired donors": [partial(mix_controls, fraction=0.4, paired=False)],
    "all cells, weakly": [
        partial(simulate_uniform_response, fold_change=fold_change) for fold_change in (1.15, 1.2, 1.5)
    ],
    "no response": [
        partial(split_controls, paired=True),
        partial(split_controls, paired=False),
        partial(split_controls, paired=True, depth=0.4),
        partial(split_controls, paired=False, depth=0.4),
    ],
}


def fit_two_gaussians(adata: ad.AnnData) -> float:
    """Return the group's weight in the upper of two Gaussians, fitted to a signature score of log-normalized counts."""
    in_b = (adata.obs["arm"] == "b").to_numpy()
    totals = np.ravel(adata.X.sum(axis=1))
    values = (sparse.diags_array(np.median(totals) / totals) @ adata.X).log1p()
    differences = np.ravel(values[in_b].mean(axis=0) - values[~in_b].mean(axis=0))
    genes = np.argsort(-np.abs(differences))[:N_SIGNATURE_GENES]
    scores = (values[:, genes] @ differences[genes])[:, None]
    mixture = GaussianMixture(2, random_state=0).fit(scores)
    return float(mixture.predict_proba(scores[in_b])[:, mixture.means_.argmax()].mean())


def run_experiment(adata: ad.AnnData) -> dict[str, Any]:
    scp.tl.estimate_responders(adata, "arm", reference="a", replicate_key="donor", n_jobs=1)
    cells = adata.obs[adata.obs["arm"] == "b"]
    truth = cells["is_responder"].mean()
    row = scp.get.responders(adata, "arm").iloc[0].to_dict()
    return row | {"truth": truth, "gaussians": fit_two_gaussians(adata) if truth else np.nan, "cells": cells}


def summarize_results(results: pd.DataFrame) -> Row:
    estimates = results.dropna(subset="fraction")
    if estimates.empty or not results["truth"].any():
        return [len(results), len(estimates), *[""] * 5]
    return [
        len(results),
        len(estimates),
        f"{(estimates['fraction'] - estimates['truth']).abs().mean():.3f}",
        estimates["truth"].between(estimates["lower"], estimates["upper"]).sum(),
        f"{estimates['upper'].min():.2f}",
        (estimates["reason"] == "undetermined").sum(),
        f"{(estimates['gaussians'] - estimates['truth']).abs().mean():.3f}",
    ]


def iter_calibration_rows(cells: pd.DataFrame) -> Iterator[Row]:
    probabilities = cells["response_probability_by_arm"]
    for interval, rows in cells.groupby(pd.cut(probabilities, PROBABILITY_BINS, include_lowest=True), observed=True):
        yield [interval, len(rows), f"{rows[probabilities.name].mean():.3f}", f"{rows['is_responder'].mean():.3f}"]


def print_results(name: str, results: pd.DataFrame) -> None:
    header = ["splits", "with a fraction", "mean error", "covered", "lowest upper", "undetermined", "two Gaussians"]
    rows = ([scenario, *summarize_results(rows)] for scenario, rows in results.groupby("scenario", sort=False))
    print_table([name, *header], rows)
    mixed_cells = results.loc[results["truth"].between(0, 1, inclusive="neither"), "cells"].tolist()
    if mixed_cells:
        cells = pd.concat(mixed_cells, ignore_index=True)
        print_table(["probability", "cells", "mean", "responders"], iter_calibration_rows(cells))


def measure_seconds(adata: ad.AnnData) -> Row:
    """Return the minimum CPU and wall times of a call on up to 1,000 cells, with compiled kernels."""
    subset = adata[np.sort(np.random.default_rng(0).permutation(adata.n_obs)[:1000])].copy()
    times = []
    for _ in range(4):
        start = np.array([process_time(), perf_counter()])
        scp.tl.estimate_responders(subset, "condition", reference="ctrl", replicate_key="donor", n_jobs=1, copy=True)
        times.append([process_time(), perf_counter()] - start)
    return [*subset.shape, *np.min(times, axis=0).round(2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="+", choices=CELL_TYPES, default=list(CELL_TYPES))
    parser.add_argument("--scenarios", nargs="*", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--splits", type=int, default=10, help="per fraction or design")
    arguments = parser.parse_args()
    logging.getLogger("sc_poisson").setLevel(logging.ERROR)
    for name in arguments.datasets:
        adata = read_cells(name)
        print_table([f"{name}: cells", "genes", "CPU seconds", "wall seconds"], [measure_seconds(adata)])
        results = pd.DataFrame(
            run_experiment(simulate(adata, np.random.default_rng([index, seed]))) | {"scenario": scenario}
            for scenario in arguments.scenarios
            for index, simulate in enumerate(SCENARIOS[scenario])
            for seed in range(arguments.splits * (NULL_SPLIT_FACTOR if scenario == "no response" else 1))
        )
        if not results.empty:
            print_results(name, results)


if __name__ == "__main__":
    main()
