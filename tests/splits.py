"""Experiments with known effects, built from the real cells of one condition. The benchmarks use these too."""

import anndata as ad
import numpy as np
import pandas as pd
from scipy import sparse

FOLD_CHANGE = 2.0
ON_FRACTION = 0.6


def thin_counts(counts, probability, rng):
    """Retain each molecule with a `probability` that broadcasts to cells x genes."""
    entries = counts.tocoo()
    entry_probabilities = np.broadcast_to(probability, counts.shape)[entries.row, entries.col]
    thinned = rng.binomial(entries.data.astype(int), entry_probabilities)
    is_nonzero = thinned > 0
    return sparse.csr_matrix((thinned[is_nonzero], (entries.row[is_nonzero], entries.col[is_nonzero])), counts.shape)


def split_donors(adata, n_donors, rng, *, depth=1.0, cell_fraction=1.0, paired=False):
    """Assign `n_donors` at random to each of the arms "a" and "b". If `paired`, assign each donor's cells instead.

    Arm "b" retains the fraction `depth` of its molecules, and `cell_fraction` of its cells.
    """
    donors = adata.obs["donor"].astype(str).to_numpy()
    selected_donors = rng.permutation(np.unique(donors))[: n_donors * (1 if paired else 2)]
    in_b = rng.random(adata.n_obs) < 0.5 if paired else np.isin(donors, selected_donors[n_donors:])
    cell_mask = np.isin(donors, selected_donors) & (~in_b | (rng.random(adata.n_obs) < cell_fraction))
    in_b = in_b[cell_mask]
    counts = sparse.csr_matrix(adata.X[cell_mask])
    if depth < 1:
        counts = thin_counts(counts, np.where(in_b, depth, 1)[:, None], rng)
    obs = pd.DataFrame({"donor": donors[cell_mask], "arm": np.where(in_b, "b", "a")}, adata.obs_names[cell_mask])
    return ad.AnnData(counts, obs, pd.DataFrame(index=adata.var_names))


def inject_effects(adata, rng, *, halved_genes=(), switched_genes=()):
    """Return thinned counts, with the true effects in `var`.

    Each of `halved_genes` has its mean halved in one arm. Each of `switched_genes` is off in 40% of one arm's cells,
    with equal means in both arms.
    """
    in_b = (adata.obs["arm"] == "b").to_numpy()
    probability = np.ones(adata.shape, np.float32)
    log2fc, log2_spread = np.zeros((2, adata.n_vars))
    for gene in halved_genes:
        log2fc[gene] = rng.choice([-1, 1]) * np.log2(FOLD_CHANGE)
        probability[in_b == (log2fc[gene] < 0), gene] = 1 / FOLD_CHANGE
    for gene in switched_genes:
        log2_spread[gene] = rng.choice([-1, 1]) * -np.log2(ON_FRACTION)
        is_on = rng.random(len(in_b)) < ON_FRACTION
        probability[:, gene] = np.where(in_b == (log2_spread[gene] > 0), is_on, ON_FRACTION)
    true_effects = pd.DataFrame({"log2fc": log2fc, "log2_spread": log2_spread}, adata.var_names)
    return ad.AnnData(thin_counts(adata.X, probability, rng), adata.obs, true_effects)


def inject_fold_changes(adata, log2fc, rng):
    """Return thinned counts in which each gene differs by `log2fc` between the arms, with the true effects in `var`."""
    signs = np.where(adata.obs["arm"] == "b", 1, -1).astype(np.float32)
    probability = np.exp2(np.minimum(np.outer(signs, log2fc.astype(np.float32)), 0))
    true_effects = pd.DataFrame({"log2fc": log2fc}, adata.var_names)
    return ad.AnnData(thin_counts(adata.X, probability, rng), adata.obs, true_effects)
