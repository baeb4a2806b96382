"""Simulated low-rank counts, and a SciPy reference implementation of the models that reads the documented slots."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from oracles import zinb_logpmf
from scipy import sparse

MODELS = {
    "nmf": {"link": "identity", "noise": None},
    "hpf": {"link": "identity", "noise": None, "prior": "hierarchical"},
    "nbmf": {"link": "identity", "noise": "gamma"},
    "glmpca": {"link": "log", "noise": None},
    "nb_glmpca": {"link": "log", "noise": "gamma"},
    "zinb_glmpca": {"link": "log", "noise": "point_gamma"},
}
parametrize_low_rank_models = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


def simulate_low_rank(n_cells=30, n_genes=10, rank=2, *, link="log", noise=None, prior=None, bias=0.0, depth=5, seed=0):
    """Draw counts with a mean of about `depth`. The true parameters are in `layers`, `obsm`, `varm` and `var`.

    `prior` is ignored, so that any value of `MODELS` can be passed as keywords.
    """
    rng = np.random.default_rng(seed)
    if link == "log":
        factors = rng.normal(size=(n_cells, rank))
        loadings = rng.normal(scale=0.5, size=(n_genes, rank))
        expression = np.exp(factors @ loadings.T + rng.normal(scale=0.4, size=n_genes))
    else:
        factors, loadings = (rng.gamma(0.3, size=(n, rank)) + 0.01 for n in (n_cells, n_genes))
        factors /= factors.sum(axis=1, keepdims=True)
        expression = factors @ loadings.T
    expression *= depth / 1000 / expression.mean()
    phi = rng.uniform(0.1, 0.6, n_genes)
    pi = rng.uniform(0.05, 0.4, n_genes) * (noise == "point_gamma")
    u = rng.gamma(1 / phi, phi, expression.shape) if noise else 1.0
    u = u * (rng.random(expression.shape) >= pi) / (1 - pi)
    obs = pd.DataFrame(
        {
            "size": rng.lognormal(np.log(1000), 0.3, n_cells),
            "batch": pd.Categorical(rng.choice(["a/1", "é$2"], n_cells)),
            "age": rng.normal(50, 10, n_cells),
        },
        index=[f"cell{i}" for i in range(n_cells)],
    )
    effects = rng.normal(scale=bias, size=(n_genes, 2))
    terms = np.column_stack([obs["batch"].cat.codes - 0.5, (obs["age"] - 50) / 10])
    counts = rng.poisson(obs[["size"]].to_numpy() * expression * u * np.exp(terms @ effects.T))
    return ad.AnnData(
        sparse.csr_matrix(counts),
        obs=obs,
        var=pd.DataFrame({"phi": phi, "pi": pi}, index=[f"gene{j}" for j in range(n_genes)]),
        obsm={"truth": factors},
        varm={"truth": loadings, "effects": effects},
        layers={"structure": expression, "expression": expression * u},
    )


def compute_prior_mean(adata, model="low_rank", *, biased=True):
    """Return the expected count divided by the size factor, including the measurement bias if `biased`."""
    factors = adata.obsm[f"X_{model}"]
    record = adata.uns[model]
    design = adata.obsm.get(f"{model}_design", np.empty((adata.n_obs, 0)))
    if model == "autoencoder":
        weights = record["shared"]["network"]
        factors = np.maximum(np.hstack([factors, design]) @ weights["decoder"] + weights["decoder_offset"], 0)
    eta = factors @ adata.varm[model].T
    if record["params"].get("link") == "identity":
        return eta
    if biased and design.size:
        eta += design @ adata.varm[f"{model}_bias"].T
    return np.exp(eta + adata.var[f"{model}_intercept"].to_numpy())


def get_parameters(adata, model="low_rank"):
    """Return the expected counts, φ and π."""
    means = compute_prior_mean(adata, model) * adata.obs[[f"{model}_size_factor"]].to_numpy()
    pi = np.asarray(adata.var.get(f"{model}_pi", np.zeros(adata.n_vars)))
    return means, adata.var[f"{model}_dispersion"].to_numpy(), pi


def compute_reference_loglik(adata, model="low_rank"):
    """Return the log likelihood of the fitted genes."""
    fitted = adata[:, adata.var[f"{model}_fitted"].to_numpy()]
    return zinb_logpmf(fitted.X.toarray(), *get_parameters(fitted, model)).sum()


def compute_min_r_squared(truth, embedding):
    """Return the minimum R² over the regressions of each column of `truth` on `embedding`."""
    terms = np.column_stack([embedding, np.ones(len(embedding))])
    residuals = truth - terms @ np.linalg.lstsq(terms, truth)[0]
    return (1 - residuals.var(axis=0) / truth.var(axis=0)).min()
