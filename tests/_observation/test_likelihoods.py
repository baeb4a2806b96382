"""Four implementations of the negative binomial likelihood, with or without zero inflation, match SciPy's."""

import numpy as np
import pytest
from oracles import zinb_logpmf
from planted import get_parameters, simulate_low_rank

import sc_poisson as scp


def compute_single_gene_loglik(adata, noise):
    scp.tl.compare_models(adata, models=noise, size_factors="size")
    pi = np.asarray(adata.var.get(f"{noise}_pi", 0.0))
    means = np.outer(adata.obs["size"], adata.var[f"{noise}_mean"] * (1 - pi))
    return adata.var[f"loglik_{noise}"].sum(), (means, adata.var[f"{noise}_dispersion"].to_numpy(), pi)


def compute_expression_model_loglik(adata, noise):
    _, parameters = compute_single_gene_loglik(adata, noise)
    models = [scp.get.expression_model(adata, gene, noise) for gene in adata.var_names]
    loglik = sum(g.logpmf(x, adata.obs["size"]).sum() for g, x in zip(models, adata.X.toarray().T, strict=True))
    return loglik, parameters


def compute_low_rank_loglik(adata, noise):
    scp.tl.low_rank(adata, 1, noise=noise, penalty=0, max_iter=3, size_factors="size")
    return adata.uns["low_rank"]["trace"][-1], get_parameters(adata)


def compute_autoencoder_loglik(adata, noise):
    pytest.importorskip("torch")
    scp.tl.autoencoder(adata, 1, noise=noise, variational=False, n_hidden=4, max_epochs=2, size_factors="size")
    scp.tl.project(adata, adata, model="autoencoder")
    return adata.n_obs * adata.uns["autoencoder"]["held_out"], get_parameters(adata, "autoencoder")


@pytest.mark.parametrize("noise", ["gamma", "point_gamma"])
@pytest.mark.parametrize(
    ("compute_loglik", "rtol"),
    [
        (compute_single_gene_loglik, 1e-5),
        (compute_expression_model_loglik, 1e-9),
        (compute_low_rank_loglik, 1e-9),
        (compute_autoencoder_loglik, 1e-5),
    ],
)
def test_loglik_matches_scipy(compute_loglik, rtol, noise):
    adata = simulate_low_rank(60, 4, noise="point_gamma", depth=10)
    loglik, (means, phi, pi) = compute_loglik(adata, noise)
    assert phi.min() > 0
    assert (pi.max() > 0.01) == (noise == "point_gamma")
    assert loglik == pytest.approx(zinb_logpmf(adata.X.toarray(), means, phi, pi).sum(), rel=rtol)
