"""Save every kind of result of format 2, with the readers' outputs: `python write_version_2.py FILE`."""

import sys
from pathlib import Path

import numpy as np

import sc_poisson as scp

CELL_COUNT = 48
AUTOENCODERS = {"dca": {"variational": False, "batch_key": "batch"}, "vae": {"variational": True}}
LOW_RANK_FITS = {
    "nmf": {"link": "identity", "noise": None},
    "hpf": {"link": "identity", "noise": None, "prior": "hierarchical"},
    "zinb": {"noise": "point_gamma", "batch_key": "batch", "covariates": "z", "mask_var": np.arange(7) > 0},
    "glm": {},
}
GROUP_COLUMNS = ["type", "batch"]
ALL_MODELS = ["point", "gamma", "point_gamma", "unimodal", "npmle", "point_expfam"]


def simulate_input():
    from simulate import simulate_gene_panel

    adata = simulate_gene_panel(CELL_COUNT)
    counts = adata.X.toarray()
    counts[0, 0] = 60  # an outlier cell
    counts[:, 5] *= 25  # a dominant gene
    adata.X = type(adata.X)(counts)
    adata.obs["total_counts"] = adata.obs["s"] + counts.sum(axis=1)
    adata.obs["donor"] = np.repeat(list("pqrs"), CELL_COUNT // 4)
    adata.obs["arm"] = np.tile(["ctrl", "stim"], CELL_COUNT // 2)
    adata.obs["tissue"] = "blood"
    adata.layers["normalized"] = adata.X.multiply(1e4 / adata.obs[["total_counts"]].to_numpy()).tocsr().log1p()
    return adata


def fit_everything(adata, *, with_autoencoders=True):
    common = {"size_factors": "s"}
    scp.pp.recover_counts(adata, layer="normalized", key_added="recovered")
    scp.pp.thin(adata, rng=0, **common)
    scp.pp.size_factors(adata, layer="test", key_added="test")
    scp.pp.highly_variable_genes(adata, n_top_genes=2, **common)
    scp.pp.background(adata, np.arange(7), contamination=0.02, **common)
    scp.tl.compare_models(adata, models=ALL_MODELS, key_added="totals")
    scp.tl.compare_models(adata, layer="train", covariates="z", mask_var=np.arange(7) != 1, key_added="k")
    scp.tl.goodness_of_fit(adata, key="k", key_added="tests")
    scp.tl.compare_models(adata, groupby=GROUP_COLUMNS, mask_obs=np.arange(adata.n_obs) > 2, **common)
    scp.tl.goodness_of_fit(adata, groupby=GROUP_COLUMNS)
    scp.tl.fraction_expressing(adata, background="background", **common)
    scp.tl.fraction_expressing(adata, groupby="type", key_added="k", **common)
    scp.tl.measurement_dispersion(adata, mask_var=np.arange(7) < 3, **common)
    scp.tl.compare_groups(adata, "arm", reference="ctrl", replicate_key="donor", within="tissue", **common)
    scp.tl.compare_groups(adata, "type", reference="rest", replicate_key="donor", key_added="k", **common)
    scp.tl.compare_low_rank(adata, [1, 2], n_splits=1, **common)
    for key, options in LOW_RANK_FITS.items():
        scp.tl.low_rank(adata, 2, key_added=key, **options, **common)
    for key, options in AUTOENCODERS.items() if with_autoencoders else ():
        scp.tl.autoencoder(adata, 2, n_hidden=4, max_epochs=2, device="cpu", key_added=key, **options, **common)
    scp.tl.project(adata, adata, key="nmf", key_added="projected")
    scp.tl.compare_models(adata, models="gamma", given="glm_low_rank", key_added="given", **common)
    scp.tl.posterior_mean(adata, sd=True, key="totals", key_added="default")
    scp.tl.posterior_mean(adata, model="verdict", key="totals")


def read_everything(adata):
    tables = {
        **{key: scp.get.model_comparison(adata, key=key) for key in ("k", "totals", "given")},
        "grouped": scp.get.model_comparison(adata, GROUP_COLUMNS),
        "decisive_cells": scp.get.decisive_cells(adata, key="totals"),
        "coefficients": scp.get.coefficients(adata, key="k"),
        "fractions": scp.get.fraction_expressing(adata),
        "grouped_fractions": scp.get.fraction_expressing(adata, "type", key="k"),
        "conditions": scp.get.group_comparison(adata, "arm"),
        "markers": scp.get.group_comparison(adata, "type", key="k"),
        "posterior": scp.get.posterior(adata, [3, 2], model="verdict", key="k"),
        "default_posterior": scp.get.posterior(adata, [3, 2], key="totals"),
    }
    outputs = {name: table.to_csv() for name, table in tables.items()}
    priors = {key: {"model": "verdict", "key": key} for key in ("k", "totals")}
    priors["groups"] = {"model": "verdict", "groupby": GROUP_COLUMNS}
    priors |= {key: {"model": "low_rank", "key": key} for key in [*LOW_RANK_FITS, "projected"]}
    priors |= {key: {"model": "autoencoder", "key": key} for key in AUTOENCODERS}
    for name, options in priors.items():
        estimated = scp.tl.posterior_mean(adata, key_added="new", copy=True, **options)
        (outputs[f"{name}_layer"],) = (estimated.layers[layer] for layer in set(estimated.layers) - set(adata.layers))
    for key in LOW_RANK_FITS:
        outputs[f"{key}_projection"] = scp.tl.project(adata[:5], adata, key=key, copy=True).obsm[f"{key}_X_low_rank"]
    return outputs


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    fitted = simulate_input()
    fit_everything(fitted)
    fitted.uns["expected"] = read_everything(fitted)
    fitted.write_h5ad(sys.argv[1])
