"""Compare the variability test with memento's three modes, on simulated on/off switches. Needs `memento-de`.

memento is slow, so it tests a few genes of each split, and its time is extrapolated to all genes that pass its filter.
"""

import argparse
import logging
import warnings
from time import perf_counter

import anndata as ad
import memento
import numpy as np
import pandas as pd

from benchmarks.common import Row, print_table
from benchmarks.groups import (
    EVALUATION_DATASETS,
    MIN_COMMON_MEAN,
    add_effects,
    iter_experiments,
    read_donor_pool,
    run_compare_groups,
)

# memento's `label_columns` and `resample_rep` in each mode.
MODES = {"donors": (["arm", "donor"], False), "pooled": (["arm"], False), "resampled": (["arm", "donor"], True)}
N_SWITCHED_GENES = 12
N_NULL_GENES = 4
CAPTURE_RATE = 0.1


def run_memento(experiment: ad.AnnData, genes: pd.Index, mode: str) -> pd.DataFrame:
    """Return the p-values of `genes` in the column `mode`, and the extrapolated time in `seconds_{mode}`."""
    label_columns, resample_replicates = MODES[mode]
    adata = experiment.copy()
    adata.X = adata.X.astype(float)
    adata.obs["rate"] = CAPTURE_RATE
    adata.obs["arm"] = (adata.obs["arm"] == "b").astype(int)
    memento.setup_memento(adata, q_column="rate")
    memento.create_groups(adata, label_columns=label_columns)
    memento.compute_1d_moments(adata, min_perc_group=0.7)
    treatments_by_gene = {gene: ["arm"] for gene in genes if gene in adata.var_names}
    start = perf_counter()
    treatment = memento.get_groups(adata)[["arm"]]
    memento.ht_1d_moments(
        adata, treatment, treatment_for_gene=treatments_by_gene, verbose=0, resample_rep=resample_replicates
    )
    seconds = (perf_counter() - start) * adata.n_vars / max(len(treatments_by_gene), 1)
    table = memento.get_1d_ht_result(adata).set_index("gene")
    return pd.DataFrame({mode: table["dv_pval"], f"seconds_{mode}": seconds})


def evaluate_split(pool: ad.AnnData, experiment: ad.AnnData, rng: np.random.Generator) -> pd.DataFrame:
    """Return the results of all methods on a sample of switched genes and null genes."""
    experiment = add_effects(pool, experiment, rng)
    table = run_compare_groups(experiment).set_index("gene")
    is_switched = table["true_log2_spread"] != 0
    is_null = (table["true_log2fc"] == 0) & (pool.var["mean"] > MIN_COMMON_MEAN) & ~is_switched
    switched_genes = rng.permutation(table.index[is_switched])[:N_SWITCHED_GENES]
    null_genes = rng.permutation(table.index[is_null])[:N_NULL_GENES]
    genes = pd.Index(np.concatenate([switched_genes, null_genes]))
    return table.loc[genes].join([run_memento(experiment, genes, mode) for mode in MODES])


def compute_row(name: str, n_splits: int) -> Row:
    query, n_donors = EVALUATION_DATASETS[name]
    pool = read_donor_pool(name, query)
    splits = iter_experiments(pool, n_donors, n_splits)
    table = pd.concat(evaluate_split(pool, experiment, rng) for experiment, rng in splits)
    # A gene that any memento mode drops is excluded for all methods. One that sc_poisson skips is a false negative.
    table = table.dropna(subset=list(MODES))
    methods = ["pval_variability", *MODES]
    is_switched = table["true_log2_spread"] != 0
    power = (table.loc[is_switched, methods] < 0.05).mean()
    false_positive_rate = (table.loc[~is_switched, methods] < 0.05).mean()
    return [
        f"`{name}`, {n_donors}",
        f"{is_switched.sum()}, {(~is_switched).sum()}",
        *(f"{100 * power[method]:.0f} ({100 * false_positive_rate[method]:.0f})" for method in methods),
        f"{power.iloc[0] / power.iloc[1:].max():.2f}",
        f"{table.filter(like='seconds_').median().min() / table['seconds'].median():,.0f}×",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--splits", type=int, default=20, help="number of random splits per data set")
    options = parser.parse_args()
    logging.getLogger("sc_poisson").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    header = ["Data, donors an arm", "Genes", "Ours", *(f"memento, {mode}" for mode in MODES), "Ratio", "Speed-up"]
    print_table(header, (compute_row(name, options.splits) for name in EVALUATION_DATASETS))


if __name__ == "__main__":
    main()
