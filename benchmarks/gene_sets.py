"""Calibration, power and cost of the test of gene sets, beside limma's fry and decoupler's ULM, on real donors.

Usage: python -m benchmarks.gene_sets [peers] [designs] [cost]
"""

import logging
import subprocess
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse, stats
from threadpoolctl import threadpool_limits

import sc_poisson as scp
from benchmarks.common import PEER_DIRECTORY, Row, print_requested_tables, read_dataset
from benchmarks.groups import EVALUATION_DATASETS, MIN_CHANGED_MEAN, NULL_DESIGNS, iter_experiments, read_donor_pool
from tests.splits import inject_fold_changes, split_donors

type GeneSets = dict[str, list[str]]

METHODS = ("ours", "fry", "ULM")
N_SPLITS = 20
N_DESIGN_SPLITS = 10
N_AXES = 3
AXIS_SET_SIZE = 50
N_PLANTED_SETS = 10
PLANTED_SET_SIZE = 30
PLANTED_LOG2FC = 0.15
N_UNCHANGED_SETS = 10
UNCHANGED_SET_FRACTION = 0.1
HALVED_FRACTION = 0.1
N_TIMED_SETS = 5000
RIBOSOMAL_PATTERN = r"RP(?:[LS]\d+[AXL]?|LP\d|SA)"
INTERFERON_PATTERN = r"ISG\d+|IFIT\d|IFITM\d|IFI\d+L?|IFIH1|MX\d|OAS[123L]|RSAD2|IRF7|STAT[12]|XAF1|LY6E|BST2|GBP\d"


def sum_samples(adata: ad.AnnData, columns: list[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the distinct rows of the obs `columns`, and samples x genes of total counts."""
    codes, samples = pd.MultiIndex.from_frame(adata.obs[columns].astype(str)).factorize()
    totals = sparse.eye_array(len(samples), format="csr")[codes].T @ adata.X
    return samples.to_frame(index=False, name=columns), totals.toarray()


def get_expressed_genes(pool: ad.AnnData) -> pd.Index:
    return pool.var_names[pool.var["mean"] > MIN_CHANGED_MEAN]


@cache
def build_correlated_sets(name: str) -> GeneSets:
    """Return the ribosomal and interferon genes, and the genes at both ends of the donors' principal axes."""
    pool = read_donor_pool(name, EVALUATION_DATASETS[name][0])
    genes = get_expressed_genes(pool)
    totals = sum_samples(pool[:, genes], ["donor"])[1] + 0.5
    log_rates = stats.zscore(np.log(totals / totals.sum(axis=1, keepdims=True)))
    sets = {
        "ribosomal/0": list(pool.var_names[pool.var_names.str.fullmatch(RIBOSOMAL_PATTERN)]),
        "interferon/0": list(pool.var_names[pool.var_names.str.fullmatch(INTERFERON_PATTERN)]),
    }
    for index, axis in enumerate(np.linalg.svd(log_rates, full_matrices=False)[2][:N_AXES]):
        for sign in (-1, 1):
            sets[f"donor axes/{index}{sign:+}"] = list(genes[np.argsort(sign * axis)[:AXIS_SET_SIZE]])
    return sets


def inject_set_changes(
    pool: ad.AnnData, experiment: ad.AnnData, rng: np.random.Generator
) -> tuple[ad.AnnData, GeneSets]:
    """Change disjoint random sets by `PLANTED_LOG2FC`, in alternating directions."""
    members = rng.choice(get_expressed_genes(pool), (N_PLANTED_SETS, PLANTED_SET_SIZE), replace=False)
    log2fc = pd.Series(0.0, pool.var_names)
    for index, genes in enumerate(members):
        log2fc[genes] = PLANTED_LOG2FC * (-1) ** index
    sets = {f"planted/{index}": list(genes) for index, genes in enumerate(members)}
    return inject_fold_changes(experiment, log2fc.to_numpy(), rng), sets


def inject_other_changes(
    pool: ad.AnnData, experiment: ad.AnnData, rng: np.random.Generator
) -> tuple[ad.AnnData, GeneSets]:
    """Halve `HALVED_FRACTION` of the genes in one arm, and draw large sets from the others."""
    is_halved = rng.random(pool.n_vars) < HALVED_FRACTION
    genes = get_expressed_genes(pool).difference(pool.var_names[is_halved])
    size = int(UNCHANGED_SET_FRACTION * len(genes))
    sets = {f"unchanged/{index}": list(rng.choice(genes, size, replace=False)) for index in range(N_UNCHANGED_SETS)}
    return inject_fold_changes(experiment, -1.0 * is_halved, rng), sets


def run_ours_and_ulm(experiment: ad.AnnData, sets: GeneSets, groupby: str = "arm", **options: str) -> pd.DataFrame:
    """Return the p-values by set. ULM is the t test of the regression of each gene's statistic on its membership."""
    experiment = experiment.copy()
    reference = "a" if groupby == "arm" else None
    scp.tl.compare_groups(
        experiment, groupby, reference=reference, replicate_key="donor", gene_sets=sets, n_jobs=1, **options
    )
    table = scp.get.gene_set_comparison(experiment, groupby).set_index("gene_set")
    statistics = scp.get.group_comparison(experiment, groupby).set_index("gene")["stat_mean"].dropna()
    tested_names = table.index[table["pval"].notna()]
    ulm = {name: stats.linregress(statistics.index.isin(sets[name]), statistics).pvalue for name in tested_names}
    return pd.DataFrame({"ours": table["pval"], "ULM": pd.Series(ulm)})


def run_fry(cases: Sequence[tuple[ad.AnnData, GeneSets]]) -> list[pd.Series]:
    """Return fry's p-values by set, for each experiment and its sets."""
    with TemporaryDirectory() as directory:
        for index, (experiment, sets) in enumerate(cases):
            samples, totals = sum_samples(experiment, ["donor", "arm"])
            samples.to_csv(Path(directory, f"{index}.samples.csv"), index=False)
            pd.DataFrame(totals.T.astype(int), experiment.var_names).to_csv(Path(directory, f"{index}.totals.csv"))
            entries = pd.Series(sets, name="target").explode().dropna().rename_axis("source")
            entries.to_csv(Path(directory, f"{index}.sets.csv"))
        subprocess.run(["Rscript", PEER_DIRECTORY / "fry.R", directory], check=True)
        paths = [Path(directory, f"{index}.fry.csv") for index in range(len(cases))]
        return [pd.read_csv(path, index_col=0)["PValue"] for path in paths]


def run_peers(name: str) -> pd.DataFrame:
    """Return the p-values of all methods in all scenarios of one data set."""
    query, n_donors = EVALUATION_DATASETS[name]
    pool = read_donor_pool(name, query)
    cases = []
    for index, (experiment, rng) in enumerate(iter_experiments(pool, n_donors, N_SPLITS)):
        cases.append((experiment, build_correlated_sets(name)))
        if index < N_SPLITS // 2:
            cases += [inject_other_changes(pool, experiment, rng), inject_set_changes(pool, experiment, rng)]
    for experiment, rng in iter_experiments(pool, n_donors, N_SPLITS // 4, paired=True):
        changed, sets = inject_set_changes(pool, experiment, rng)
        cases.append((changed, {f"paired, {set_name}": genes for set_name, genes in sets.items()}))
    tables = [run_ours_and_ulm(*case).assign(fry=fry) for case, fry in zip(cases, run_fry(cases), strict=True)]
    return pd.concat(tables).dropna(subset="ours").assign(dataset=name)


def format_rate(pvalues: pd.Series) -> str:
    return f"{100 * (pvalues.dropna() < 0.05).mean():.1f}" if pvalues.count() else ""


def iter_peer_rows() -> Iterator[Row]:
    table = pd.concat(map(run_peers, EVALUATION_DATASETS))
    for scenario, rows in table.groupby(table.index.str.split("/").str[0], sort=False):
        yield [
            scenario,
            len(rows),
            *(
                " / ".join(format_rate(subset[method]) for method in METHODS)
                for subset in (rows, *(rows[rows["dataset"] == name] for name in EVALUATION_DATASETS))
            ),
        ]


def run_null_design(name: str, design: str, rng: np.random.Generator) -> pd.Series:
    """Return our p-values of the correlated sets, with random labels for the donors and for the cells of each."""
    query, n_donors = EVALUATION_DATASETS[name]
    experiment = split_donors(
        read_donor_pool(name, query),
        n_donors,
        rng,
        paired=design.startswith("Paired"),
        depth=0.4 if design.endswith("40% depth") else 1.0,
    )
    obs = experiment.obs
    donor_codes, donors = pd.factorize(obs["donor"])
    obs["visit"] = rng.choice(["a", "b"], len(obs))
    obs["age"] = rng.uniform(20, 80, len(donors))[donor_codes]
    if design == "Partly paired":
        obs["arm"] = obs["arm"].where(rng.permutation(len(donors))[donor_codes] >= 2, obs["visit"])
    options = {
        "Trend": {"groupby": "age"},
        "Interaction": {"interaction": "visit", "interaction_reference": "a"},
        "Repeated samples": {"covariates": "visit"},
        "Covariate": {"covariates": "age"},
    }
    return run_ours_and_ulm(experiment, build_correlated_sets(name), **options.get(design, {}))["ours"]


def iter_design_rows() -> Iterator[Row]:
    for design in (*NULL_DESIGNS[1:], "Covariate", "Two groups, 40% depth", "Paired, 40% depth"):
        pvalues = [
            pd.concat(run_null_design(name, design, np.random.default_rng(seed)) for seed in range(N_DESIGN_SPLITS))
            for name in EVALUATION_DATASETS
        ]
        yield [design, pd.concat(pvalues).count(), *map(format_rate, (pd.concat(pvalues), *pvalues))]


def measure_cpu_seconds(adata: ad.AnnData, **options: object) -> float:
    """Return the minimum over three calls, on one thread."""
    seconds = []
    for _ in range(3):
        start = process_time()
        scp.tl.compare_groups(adata, "condition", reference="ctrl", replicate_key="donor", n_jobs=1, **options)
        seconds.append(process_time() - start)
    return min(seconds)


def iter_cost_rows() -> Iterator[Row]:
    """Time sets of 15 to 500 genes, which are the usual limits for MSigDB."""
    rng = np.random.default_rng(0)
    for name, within in (("kang_bcells", None), ("kang_pbmc", None), ("kang_pbmc", "cell_type")):
        adata = read_dataset(name)
        genes = adata.var_names.to_numpy(object)
        sizes = np.geomspace(15, 500, N_TIMED_SETS).astype(int)
        sets = {f"set {index}": list(rng.choice(genes, size, replace=False)) for index, size in enumerate(sizes)}
        baseline = measure_cpu_seconds(adata, within=within)
        seconds = measure_cpu_seconds(adata, within=within, gene_sets=sets)
        yield [f"`{name}`", within or "", f"{baseline:.2f}", f"{seconds:.2f}", f"{seconds / baseline:.2f}"]


def main() -> None:
    logging.getLogger("sc_poisson").setLevel(logging.ERROR)
    rate_header = ["Tests", "All", *(f"`{name}`" for name in EVALUATION_DATASETS)]
    with threadpool_limits(1):
        print_requested_tables(
            {
                "peers": (iter_peer_rows, [f"% with p < 0.05: {' / '.join(METHODS)}", *rate_header]),
                "designs": (iter_design_rows, ["% of null p < 0.05", *rate_header]),
                "cost": (iter_cost_rows, ["Data", "Within", "CPU seconds", f"With {N_TIMED_SETS:,} sets", "Ratio"]),
            }
        )


if __name__ == "__main__":
    main()
