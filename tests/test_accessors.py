"""`anndata.acc` accessors give the same results as names, in every public function."""

import anndata as ad
import numpy as np
import pytest
from anndata.acc import A
from helpers import assert_input_error, fit_models, list_differences, round_trip
from public import DEFAULT_ARGUMENTS, FUNCTIONS, MARKS, compute_output, has_parameter, make_input

import sc_poisson as scp
from sc_poisson._core.hints import Hint

# For each parameter: the accessor's container, and the name within it.
REFERENCES = {
    "layer": (A.layers, "copy"),
    "size_factors": (A.obs, "s"),
    "mask_obs": (A.obs, "is_selected"),
    "mask_var": (A.var, "is_selected"),
    "gene_symbols": (A.var, "symbol"),
    "background": (A.var, "ambient"),
    "droplets": (A.var, "ambient"),
    "hue": (A.obs, "donor"),
}
DESIGN_PARAMETERS = ("groupby", "batch_key", "replicate_key")


def list_references(name):
    references = {parameter: value for parameter, value in REFERENCES.items() if has_parameter(name, parameter)}
    defaults = DEFAULT_ARGUMENTS.get(name, {})
    return references | {key: (A.obs, defaults[key]) for key in DESIGN_PARAMETERS if key in defaults}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=MARKS.get(name, ())) for name in FUNCTIONS if list_references(name)]
)
def test_accessors_are_equivalent_to_names(name):
    adata = make_input(name)
    adata.layers["copy"] = adata.X.copy()
    if name == "pp.recover_counts":
        adata.layers["copy"] = adata.X.multiply(1e4 / adata.obs[["s"]].to_numpy()).tocsr()
    adata.obs["is_selected"] = np.arange(adata.n_obs) > 0
    adata.var = adata.var.assign(is_selected=np.arange(adata.n_vars) > 0, symbol=adata.var_names + "s", ambient=1e-4)
    references = list_references(name)
    expected = compute_output(name, adata, **{key: column for key, (_, column) in references.items()})
    actual = compute_output(name, adata, **{key: container[column] for key, (container, column) in references.items()})
    assert expected
    assert list_differences(actual, expected) == []


@pytest.mark.parametrize("reference", [A.obs["z"], A.obsm["terms"][:, 1], A.layers["terms"][:, "g1"], "obsm.terms.1"])
def test_any_vector_along_obs_can_be_a_covariate(simulated_adata, reference, tmp_path):
    adata = simulated_adata
    terms = np.zeros(adata.shape)
    terms[:, 1] = adata.obs["z"]
    adata.obsm["terms"] = adata.layers["terms"] = terms
    expected = fit_models(adata.copy(), models="gamma", groupby="type", covariates="z")
    scp.tl.compare_models(adata, models="gamma", size_factors="s", groupby=[A.obs["type"]], covariates=[reference])
    actual = scp.get.model_comparison(round_trip(adata, tmp_path, "h5ad"), A.obs["type"])
    np.testing.assert_array_equal(actual["loglik_gamma"], expected["loglik_gamma"])


def test_accessors_work_on_lazy_input(simulated_adata, tmp_path):
    simulated_adata.write_zarr(tmp_path / "input.zarr")
    lazy = ad.experimental.read_lazy(tmp_path / "input.zarr")
    actual = fit_models(lazy, models="gamma", layer=A.X, size_factors=A.obs["s"])
    np.testing.assert_allclose(actual["loglik_gamma"], fit_models(simulated_adata, models="gamma")["loglik_gamma"])
    assert scp.get.model_comparison(lazy, gene_symbols=A.var.index).equals(actual)


def test_x_accessor_does_not_fall_back_to_the_counts_layer(simulated_adata):
    simulated_adata.layers["counts"] = simulated_adata.X.copy()
    simulated_adata.X = -simulated_adata.X
    assert_input_error(simulated_adata, layer=A.X, size_factors="s", parameter="layer", values=["adata.X"])


@pytest.mark.parametrize(
    ("parameter", "accessor"),
    [("groupby", A.var["type"]), ("mask_var", A.obs["type"]), ("covariates", A.obsm["pca"]), ("layer", A.obs["s"])],
)
def test_accessor_of_another_axis_or_shape_raises(simulated_adata, parameter, accessor):
    assert_input_error(simulated_adata, parameter=parameter, **{parameter: accessor})


@pytest.mark.parametrize("accessor", [A.obs["absent"], A.obsm["absent"][:, 0], A.X[:, "absent"]])
def test_accessor_of_a_missing_vector_raises(simulated_adata, accessor):
    assert_input_error(simulated_adata, covariates=accessor, parameter="covariates", hint=Hint.ADD_OBS_COLUMN)
