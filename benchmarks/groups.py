"""Discoveries and calibration of `compare_groups` beside edgeR-QL, on random splits of real donors.

Usage: python -m benchmarks.groups [discoveries] [null] [variability]
"""

import logging
import subprocess
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import Any

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

import sc_poisson as scp
from benchmarks.common import PEER_DIRECTORY, Row, print_requested_tables, read_dataset
from tests.splits import inject_effects, inject_fold_changes, split_donors

# For each data set, the query that selects its cells, and the number of donors per arm.
EVALUATION_DATASETS = {
    "kang_bcells": ("condition == 'stim'", 4),
    "kang_pbmc": ("condition == 'ctrl'", 4),
    "onek1k": ("cell_type == 'monoc'", 10),
    "vangalen_aml": ("condition == 'AML' and cell_type != 'Mono-like'", 5),
}
# The data set, the cell type and the number of paired donors of each real response.
INTERFERON_DESIGNS = (("kang_bcells", "B cells", 4), ("kang_pbmc", "CD14 Mono", 3), ("kang_pbmc", "CD4 Naive T", 4))
NULL_DESIGNS = ("Two groups", "Paired", "Partly paired", "Repeated samples", "Trend", "Interaction")
N_SPLITS = 10
MIN_CELLS_PER_DONOR = 20
MAX_CELLS_PER_DONOR = 300
MIN_CHANGED_MEAN = 0.05  # the mean count above which a gene can be halved
MIN_COMMON_MEAN = 0.2  # the mean count above which a gene can get an on/off switch
EFFECT_PROBABILITY = 0.1
LOG2FC_RANGE = (0.5, 2.0)
QVALUE_COLUMNS = ("qval_mean", "edger_qval", "edger_lenient_qval")


@cache
def read_donor_pool(name: str, query: str) -> ad.AnnData:
    """Return the cells that match `query` and their detected genes, with each gene's mean count in var["mean"]."""
    adata = read_dataset(name)
    adata = adata[adata.obs.eval(query)]
    donor_sizes = adata.obs["donor"].map(adata.obs["donor"].value_counts()).astype(int)
    adata = adata[donor_sizes >= MIN_CELLS_PER_DONOR]
    adata = adata[adata.obs.groupby("donor", observed=True).cumcount() < MAX_CELLS_PER_DONOR]
    adata = adata[:, adata.X.getnnz(axis=0) > 0].copy()
    adata.var["mean"] = np.ravel(adata.X.mean(axis=0))
    return adata


def iter_experiments(
    pool: ad.AnnData, n_donors: int, n_splits: int = N_SPLITS, **split_options: Any
) -> Iterator[tuple[ad.AnnData, np.random.Generator]]:
    """Yield null experiments, each with the generator that drew it."""
    for rng in map(np.random.default_rng, range(n_splits)):
        yield split_donors(pool, n_donors, rng, **split_options), rng


def add_effects(pool: ad.AnnData, experiment: ad.AnnData, rng: np.random.Generator) -> ad.AnnData:
    """Add fold changes to some genes, and on/off switches to others."""
    uniforms = rng.random(pool.n_vars)
    is_changed = (uniforms < EFFECT_PROBABILITY) & (pool.var["mean"] > MIN_CHANGED_MEAN)
    is_switched = (uniforms > 1 - EFFECT_PROBABILITY) & (pool.var["mean"] > MIN_COMMON_MEAN)
    return inject_effects(
        experiment, rng, halved_genes=np.flatnonzero(is_changed), switched_genes=np.flatnonzero(is_switched)
    )


def run_compare_groups(experiment: ad.AnnData, groupby: str = "arm", **options: Any) -> pd.DataFrame:
    """Return the result table, with the processor time in "seconds" and the true effects in "true_*"."""
    experiment = experiment.copy()
    if groupby == "arm":
        options["reference"] = "a"
    start = process_time()
    scp.tl.compare_groups(experiment, groupby, replicate_key="donor", n_jobs=1, **options)
    table = scp.get.group_comparison(experiment, groupby).assign(seconds=process_time() - start)
    return table.join(experiment.var.reset_index(drop=True).add_prefix("true_"))


def run_edger(experiments: Sequence[ad.AnnData]) -> list[pd.DataFrame]:
    """Return edgeR's table for each experiment, indexed by gene position, with the column prefix "edger_".

    The time is that of the aggregation and of the test with `min.count = 3`.
    """
    aggregation_seconds = []
    with TemporaryDirectory() as directory:
        for index, experiment in enumerate(experiments):
            start = process_time()
            codes, samples = pd.MultiIndex.from_frame(experiment.obs[["donor", "arm"]]).factorize()
            totals = (sparse.eye_array(len(samples), format="csr")[codes].T.tocsr() @ experiment.X).toarray()
            aggregation_seconds.append(process_time() - start)
            samples.to_frame(name=["donor", "arm"]).to_csv(Path(directory, f"{index}.samples.csv"), index=False)
            pd.DataFrame(totals.T.astype(int)).to_csv(Path(directory, f"{index}.totals.csv"), index=False)
        subprocess.run(["Rscript", PEER_DIRECTORY / "edger.R", directory], check=True)
        tables = [pd.read_csv(Path(directory, f"{index}.edger.csv")) for index in range(len(experiments))]
    return [
        table.assign(seconds=table["seconds"] + seconds).add_prefix("edger_")
        for table, seconds in zip(tables, aggregation_seconds, strict=True)
    ]


def iter_fold_change_experiments(pool: ad.AnnData, n_donors: int, scenario: str) -> Iterator[ad.AnnData]:
    """Yield experiments with fold changes in random genes. var["error"] is 1 for the other genes."""
    for experiment, rng in iter_experiments(pool, n_donors):
        signs = rng.choice([-1.0, 1.0], pool.n_vars) * (rng.random(pool.n_vars) < EFFECT_PROBABILITY)
        is_halved = pool.var["mean"].to_numpy() > MIN_CHANGED_MEAN
        log2fc = signs * (is_halved if scenario == "Halved" else rng.uniform(*LOG2FC_RANGE, pool.n_vars))
        changed = inject_fold_changes(experiment, log2fc, rng)
        changed.var["error"] = (log2fc == 0).astype(float)
        yield changed


def compute_response_signs(adata: ad.AnnData) -> np.ndarray:
    """Return the sign of each gene's pooled difference between the arms, after scaling by the median ratio."""
    reference, group = (np.ravel(adata.X[(adata.obs["arm"] == arm).to_numpy()].sum(axis=0)) for arm in "ab")
    is_abundant = reference + group > 40
    return np.sign(group - reference * np.median((group[is_abundant] + 0.5) / (reference[is_abundant] + 0.5)))


def iter_interferon_experiments(name: str, cell_type: str, n_donors: int) -> Iterator[ad.AnnData]:
    """Yield the real response in random donors.

    The other donors contradict the sign of half of the false discoveries, so var["error"] is 2 where they do.
    """
    adata = read_dataset(name)
    adata = adata[adata.obs["cell_type"] == cell_type]
    adata = adata[:, adata.X.getnnz(axis=0) > 0].copy()
    adata.obs["arm"] = np.where(adata.obs["condition"] == "stim", "b", "a")
    for rng in map(np.random.default_rng, range(N_SPLITS)):
        is_selected = adata.obs["donor"].isin(rng.permutation(np.unique(adata.obs["donor"]))[:n_donors])
        experiment = adata[is_selected].copy()
        errors = 1 - compute_response_signs(experiment) * compute_response_signs(adata[~is_selected])
        experiment.var = pd.DataFrame({"error": errors}, experiment.var_names)
        yield experiment


def compute_discovery_row(experiments: Sequence[ad.AnnData]) -> list[str]:
    table = pd.concat(
        run_compare_groups(experiment).join(edger_table)
        for experiment, edger_table in zip(experiments, run_edger(experiments), strict=True)
    )
    errors = [table.loc[table[column] < 0.05, "true_error"] for column in QVALUE_COLUMNS]
    row = [f"{(1 - values).sum() / len(experiments):.0f} ({100 * values.mean():.1f})" for values in errors]
    coverage = ""
    if "true_log2fc" in table:
        changed = table.query("true_log2fc != 0").dropna(subset="log2fc")
        coverage = (
            f"{100 * changed['true_log2fc'].between(changed['log2fc_lower'], changed['log2fc_upper']).mean():.1f}"
        )
    return [*row, coverage, f"{table['edger_seconds'].median() / table['seconds'].median():.1f}×"]


def iter_discovery_rows() -> Iterator[Row]:
    for scenario in ("Any gene", "Halved"):
        for name, (query, n_donors) in EVALUATION_DATASETS.items():
            experiments = list(iter_fold_change_experiments(read_donor_pool(name, query), n_donors, scenario))
            yield [scenario, f"`{name}`, {n_donors}", *compute_discovery_row(experiments)]
    for name, cell_type, n_donors in INTERFERON_DESIGNS:
        experiments = list(iter_interferon_experiments(name, cell_type, n_donors))
        yield ["Interferon", f"{cell_type}, {n_donors} pairs", *compute_discovery_row(experiments)]


def run_null_design(experiment: ad.AnnData, rng: np.random.Generator, design: str) -> pd.DataFrame:
    """Test `design`, with random labels for the donors and for the cells of each donor."""
    obs = experiment.obs
    donor_codes, donors = pd.factorize(obs["donor"])
    donor_ranks = rng.permutation(len(donors))[donor_codes]
    obs["visit"] = rng.choice(["first", "second"], len(obs))
    match design:
        case "Trend":
            obs["age"] = rng.uniform(20, 80, len(donors))[donor_codes]
            return run_compare_groups(experiment, "age")
        case "Interaction":
            return run_compare_groups(experiment, interaction="visit", interaction_reference="first")
        case "Repeated samples":
            return run_compare_groups(experiment, covariates="visit")
        case "Paired":
            obs["arm"] = np.where(obs["visit"] == "first", "a", "b")
            return run_compare_groups(experiment[donor_ranks < len(donors) // 2])
        case "Partly paired":
            obs["arm"] = obs["arm"].where(donor_ranks >= 2, np.where(obs["visit"] == "first", "a", "b"))
    return run_compare_groups(experiment)


def iter_null_rows() -> Iterator[Row]:
    for design in NULL_DESIGNS:
        rates = []
        has_discovery = []
        for name, (query, n_donors) in EVALUATION_DATASETS.items():
            splits = iter_experiments(read_donor_pool(name, query), n_donors)
            tables = [run_null_design(experiment, rng, design) for experiment, rng in splits]
            pvalues = pd.concat(tables)[["pval_mean", "pval_variability"]]
            rates.append(", ".join(f"{rate:.1f}" for rate in 100 * (pvalues < 0.05).sum() / pvalues.count()))
            has_discovery += [(table["qval_mean"] < 0.05).any() for table in tables]
        yield [design, *rates, f"{sum(has_discovery)} of {len(has_discovery)}"]


def iter_variability_rows() -> Iterator[Row]:
    for name, (query, n_donors) in EVALUATION_DATASETS.items():
        pool = read_donor_pool(name, query)
        table = pd.concat(run_compare_groups(add_effects(pool, *split)) for split in iter_experiments(pool, n_donors))
        is_switched = table["true_log2_spread"] != 0
        is_discovery = table["qval_variability"] < 0.05
        fractions = (
            is_discovery[is_switched],
            ~is_switched[is_discovery],
            table.loc[table["true_log2fc"] != 0, "pval_variability"].dropna() < 0.05,
        )
        yield [f"`{name}`, {n_donors}", *(f"{100 * values.mean():.1f}" for values in fractions)]


def main() -> None:
    logging.getLogger("sc_poisson").setLevel(logging.ERROR)
    data_header = "Data, donors an arm"
    discovery_header = ["Change", data_header, "Ours", "edgeR", "edgeR, `min.count = 3`", "Covered", "Speed-up"]
    null_header = ["Design", *(f"`{name}`" for name in EVALUATION_DATASETS), "Splits with a discovery"]
    variability_header = [data_header, "Switches found", "False discoveries", "Halved genes with p < 0.05"]
    print_requested_tables(
        {
            "discoveries": (iter_discovery_rows, discovery_header),
            "null": (iter_null_rows, null_header),
            "variability": (iter_variability_rows, variability_header),
        }
    )


if __name__ == "__main__":
    main()
