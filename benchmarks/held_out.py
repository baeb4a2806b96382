"""Log likelihood of held-out counts under each prior's posterior mean, by binomial thinning."""

import sys

import anndata as ad
import numpy as np
from scipy import special

import sc_poisson as scp
from benchmarks.common import Row, print_table, read_dataset

FAMILIES = ("point", "gamma", "point_gamma", "point_expfam", "unimodal", "npmle")
DATASETS = ("pbmc_facs", "pbmc3k", "celseq2_5lines", "kang_ifnb")
MIN_POISSON_MEAN = 1e-8


def read_thinned_dataset(name: str) -> ad.AnnData:
    """Split the counts in half, and keep the genes that layers["train"] detects in at least 1% of the cells."""
    adata = read_dataset(name)
    scp.pp.thin(adata, rng=0)
    return adata[:, adata.layers["train"].getnnz(axis=0) >= 0.01 * adata.n_obs].copy()


def score_test_counts(adata: ad.AnnData, expression: np.ndarray) -> float:
    """Return the Poisson log likelihood of layers["test"] per cell, without the log-factorial terms."""
    mean = np.maximum(expression * adata.obs["test_total_counts"].to_numpy()[:, None], MIN_POISSON_MEAN)
    return (special.xlogy(adata.layers["test"].toarray(), mean) - mean).sum() / adata.n_obs


def compute_posterior_mean(adata: ad.AnnData, model: str | None) -> np.ndarray:
    scp.tl.posterior_mean(adata, model=model, target_sum=1)
    return adata.layers["posterior_mean"]


def compute_row(name: str) -> Row:
    """Return each prior's gain in test log likelihood over the point mass."""
    adata = read_thinned_dataset(name)

    def score_model(model: str | None) -> float:
        return score_test_counts(adata, compute_posterior_mean(adata, model))

    scp.tl.compare_models(adata, models=FAMILIES, layer="train")
    point_score, *single_gene_scores, default_score = map(score_model, (*FAMILIES, "verdict", None))
    scp.tl.low_rank(adata, layer="train")
    gains = np.array([*single_gene_scores, score_model("low_rank"), default_score]) - point_score
    return [f"`{name}`", *(f"{gain:.1f}" for gain in gains)]


def main() -> None:
    header = ["Data", *(f"`{model}`" for model in (*FAMILIES[1:], "verdict", "low_rank")), "Default"]
    print_table(header, map(compute_row, sys.argv[1:] or DATASETS))


if __name__ == "__main__":
    main()
