"""Save every kind of result of format 1, with the readers' outputs: `python write_version_1.py FILE`."""

import sys
from pathlib import Path

import numpy as np

import sc_poisson as scp

FITS = {
    "low_rank": {
        "nmf": {"link": "identity", "noise": None},
        "hpf": {"link": "identity", "noise": None, "prior": "hierarchical"},
        "zinb": {"noise": "point_gamma", "batch_key": "batch", "covariates": "z", "mask_var": np.arange(7) > 0},
    },
    "autoencoder": {"dca": {"variational": False, "batch_key": "batch", "n_hidden": 4, "max_epochs": 2}},
}
GROUP_COLUMNS = ["type", "batch"]


def fit_everything(adata):
    common = {"size_factors": "s"}
    scp.pp.thin(adata, rng=0, **common)
    scp.pp.size_factors(adata, layer="test")
    scp.pp.highly_variable_genes(adata, n_top_genes=2, **common)
    scp.tl.compare_models(adata, layer="train", covariates="z", mask_var=np.arange(7) != 1, key_added="k")
    scp.tl.goodness_of_fit(adata, key="k", key_added="tests")
    scp.tl.compare_models(adata, models="gamma", groupby=GROUP_COLUMNS, mask_obs=np.arange(adata.n_obs) > 2, **common)
    scp.tl.goodness_of_fit(adata, groupby=GROUP_COLUMNS)
    scp.tl.fraction_expressing(adata, groupby="type", key_added="k", **common)
    for model, fits in FITS.items():
        for key, options in fits.items():
            getattr(scp.tl, model)(adata, 2, key_added=key, rng=0, **options, **common)
    scp.tl.project(adata, adata, key="nmf", key_added="projected")


def read_everything(adata, verdict=None):
    tables = {
        "comparison": scp.get.model_comparison(adata, key="k"),
        "grouped": scp.get.model_comparison(adata, GROUP_COLUMNS),
        "coefficients": scp.get.coefficients(adata, key="k"),
        "fractions": scp.get.fraction_expressing(adata, "type", key="k"),
        "posterior": scp.get.posterior(adata, [3, 2], model=verdict, key="k"),
    }
    outputs = {
        name: table.select_dtypes("number").filter(regex="(?<!_scaled)$").to_numpy(float)
        for name, table in tables.items()
    }
    priors = {"k": {"model": verdict, "key": "k"}, "groups": {"model": verdict, "groupby": GROUP_COLUMNS}}
    priors["projected"] = {"model": "low_rank", "key": "projected"}
    priors |= {key: {"model": model, "key": key} for model, fits in FITS.items() for key in fits}
    for name, options in priors.items():
        estimated = scp.tl.posterior_mean(adata, key_added="new", copy=True, **options)
        (outputs[name],) = (estimated.layers[layer] for layer in set(estimated.layers) - set(adata.layers))
    for key in FITS["low_rank"]:
        outputs[f"{key}_placed"] = scp.tl.project(adata[:5], adata, key=key, copy=True).obsm[f"{key}_X_low_rank"]
    ax = scp.pl.goodness_of_fit(adata, 3, groupby=GROUP_COLUMNS, show=False)
    return outputs | {"residuals": np.asarray(ax.collections[1].get_offsets())}


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import simulate

    fitted = simulate.simulate_gene_panel(30)
    fit_everything(fitted)
    fitted.uns["expected"] = read_everything(fitted)
    fitted.write_h5ad(sys.argv[1])
