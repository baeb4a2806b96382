import logging

import anndata as ad
import numpy as np
import pytest
from helpers import assert_input_error, raises_input_error
from oracles import zinb_logpmf
from planted import (
    MODELS,
    compute_min_r_squared,
    compute_prior_mean,
    compute_reference_loglik,
    get_parameters,
    parametrize_low_rank_models,
    simulate_low_rank,
)
from scipy import optimize

import sc_poisson as scp
from sc_poisson._core.hints import Hint

pytestmark = pytest.mark.usefixtures("allow_small_panels")


def fit_reference(model=MODELS["glmpca"], n_cells=30, n_genes=10, n_new=4, **options):
    """Return a fitted reference, and `n_new` other cells of the same simulation."""
    adata = simulate_low_rank(n_cells + n_new, n_genes, **model)
    reference = adata[:n_cells].copy()
    new = adata[n_cells:].copy()
    scp.tl.low_rank(reference, 2, **model, **{"size_factors": "size", "max_iter": 5, "rng": 0, **options})
    return reference, new


@pytest.mark.compiled
@parametrize_low_rank_models
def test_fitted_cells_are_projected_onto_themselves(model):
    reference, _ = fit_reference(model, 100, 40, max_iter=2000, tol=1e-11)
    projected = scp.tl.project(reference, reference, copy=True)
    np.testing.assert_allclose(compute_prior_mean(projected), compute_prior_mean(reference), rtol=0.01)


@pytest.mark.compiled
@parametrize_low_rank_models
def test_projection_recovers_the_factors_of_new_cells(model):
    reference, new = fit_reference(model, 200, 120, 100, max_iter=50)
    scp.tl.project(new, reference)
    assert compute_min_r_squared(new.obsm["truth"], new.obsm["X_low_rank"]) > 0.85
    assert new.uns["low_rank"]["loglik"] == pytest.approx(compute_reference_loglik(new), rel=1e-9)


def test_projection_maximizes_the_likelihood_of_the_shared_genes(caplog):
    reference, new = fit_reference(MODELS["nb_glmpca"], penalty=0)
    new = new[:, [8, 2, 5, 0, 9, 1, 3]].copy()
    new.var_names = [*new.var_names[:-1], "unknown"]
    with caplog.at_level(logging.WARNING, "sc_poisson"):
        scp.tl.project(new, reference)
    assert "4 of the 10 fitted genes are absent" in caplog.text
    assert new.var["low_rank_fitted"].tolist() == [True] * 6 + [False]
    shared = new[:, :6]
    loadings = reference[:, shared.var_names].varm["low_rank"]
    means, phi, _ = get_parameters(shared)
    np.testing.assert_array_equal(shared.varm["low_rank"], loadings)

    def compute_loss(step, x, mean):
        return -zinb_logpmf(x, mean * np.exp(loadings @ step), phi).sum()

    for x, mean in zip(shared.X.toarray(), means, strict=True):
        np.testing.assert_allclose(optimize.minimize(compute_loss, np.zeros(2), (x, mean)).x, 0, atol=1e-3)


def test_cells_outside_mask_obs_are_projected():
    reference, new = fit_reference()
    combined = ad.concat([reference, new])
    scp.tl.low_rank(combined, 2, noise=None, size_factors="size", mask_obs=np.arange(34) < 30, max_iter=5, rng=0)
    scp.tl.project(new, reference)
    expected = np.vstack([reference.obsm["X_low_rank"], new.obsm["X_low_rank"]])
    np.testing.assert_allclose(combined.obsm["X_low_rank"], expected, atol=1e-9)


def test_batches_are_matched_by_label_and_a_new_batch_gets_a_bias_term(caplog):
    reference, new = fit_reference(batch_key="batch", key_added="k")
    new.obs["batch"] = ["é$2", "0", "a/1", None]
    with caplog.at_level(logging.WARNING, "sc_poisson"):
        scp.tl.project(new, reference, key="k")
    design_by_batch = dict(zip(reference.obs["batch"], reference.obsm["k_low_rank_design"], strict=True))
    design = new.obsm["k_low_rank_design"]
    np.testing.assert_array_equal(design[[0, 2, 3], :2], [design_by_batch["é$2"], design_by_batch["a/1"], [0, 0]])
    assert design[:, 2].tolist() == [0, 1, 0, 0]
    assert "1 cells match no batch" in caplog.text


@pytest.mark.parametrize(
    ("names", "hint", "values"),
    [
        pytest.param(list("abcdefghij"), None, [0, 10], id="unmatched"),
        pytest.param(["gene0"] * 2 + list("abcdefgh"), Hint.MAKE_NAMES_UNIQUE, ["gene0"], id="duplicated"),
    ],
)
@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_unmatched_or_duplicated_gene_names_raise(names, hint, values):
    reference, new = fit_reference(max_iter=1)
    new.var_names = names
    assert_input_error(new, scp.tl.project, parameter="adata", hint=hint, values=values, reference=reference)


def test_reference_without_fitted_genes_raises():
    reference, new = fit_reference(max_iter=1, mask_var=np.arange(10) < 5)
    new = new[:, 5:].copy()
    assert_input_error(new, scp.tl.project, parameter="adata", reference=reference[:, 5:])
    with raises_input_error("adata") as caught:
        scp.tl.project(new, reference[:, 5:])
    n_matched, n_fitted = (value for value in caught.value.values if isinstance(value, int))
    assert n_matched == n_fitted == 0


def test_reference_with_custom_size_factors_requires_size_factors():
    reference, new = fit_reference(max_iter=1, size_factors=np.ones(30))
    assert_input_error(new, scp.tl.project, parameter="size_factors", reference=reference)
