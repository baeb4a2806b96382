"""Single-gene results remain correct after saving and subsetting, and other slots do not change."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import pytest
import simulate as sim
from helpers import (
    LOGLIKS,
    MODELS,
    assert_input_error,
    compiled,
    copy_contents,
    fit_models,
    list_differences,
    round_trip,
)

import sc_poisson as scp
from sc_poisson._core.hints import Hint


def compute_posterior_means(adata):
    for model in MODELS:
        scp.tl.posterior_mean(adata, model=model, key_added=model)
    return np.array([adata.layers[f"{model}_posterior_mean"] for model in MODELS])


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_results_survive_saving(fitted_adata, tmp_path, suffix):
    fit_models(
        fitted_adata,
        batch_key="batch",
        covariates="z",
        models="gamma",
        mask_var=fitted_adata.var_names != "g0",
        key_added="k",
    )
    scp.tl.goodness_of_fit(fitted_adata, model="gamma")
    loaded = round_trip(fitted_adata, tmp_path, suffix)
    for options in ({}, {"groupby": "type"}, {"key": "k"}):
        pd.testing.assert_frame_equal(*(scp.get.model_comparison(adata, **options) for adata in (loaded, fitted_adata)))
    pd.testing.assert_frame_equal(*(scp.get.coefficients(adata, key="k") for adata in (loaded, fitted_adata)))
    np.testing.assert_array_equal(
        compute_posterior_means(loaded[:20].copy()), compute_posterior_means(fitted_adata[:20].copy())
    )
    assert scp.pl.goodness_of_fit(loaded, "g2", show=False).collections
    fit_models(loaded, models="gamma")
    assert "loglik_npmle" not in loaded.var


def test_a_subset_contains_its_part_of_the_fit(fitted_adata):
    genes = [5, 1, 3]
    cells = np.arange(fitted_adata.n_obs)[::-3]
    subset = fitted_adata[cells][:, genes].copy()
    pd.testing.assert_frame_equal(
        scp.get.model_comparison(subset), scp.get.model_comparison(fitted_adata).iloc[genes].reset_index(drop=True)
    )
    np.testing.assert_allclose(
        compute_posterior_means(subset), compute_posterior_means(fitted_adata)[:, cells][..., genes], rtol=1e-4
    )


def test_a_second_call_leaves_no_stale_slots(fitted_adata, simulated_adata):
    fit_models(fitted_adata, models="gamma", key_added="k")
    fit_models(fitted_adata, models="point")
    fit_models(simulated_adata, models="point")
    for attribute in ("var", "varm"):
        names = {name for name in getattr(fitted_adata, attribute) if not name.startswith("k_") and "_by_" not in name}
        assert names == set(getattr(simulated_adata, attribute))
    assert "loglik_gamma" not in fitted_adata.var
    assert "k_loglik_gamma" in fitted_adata.var
    assert "loglik_npmle" in scp.get.model_comparison(fitted_adata, "type")


@pytest.mark.filterwarnings("ignore::anndata.ImplicitModificationWarning")
@pytest.mark.parametrize(
    "tool",
    [
        scp.tl.compare_models,
        partial(scp.tl.posterior_mean, model="gamma"),
        scp.tl.goodness_of_fit,
        partial(scp.tl.fraction_expressing, threshold=1),
        scp.pp.size_factors,
        scp.pp.highly_variable_genes,
    ],
)
def test_the_parent_of_a_view_and_the_source_of_a_copy_never_change(fitted_adata, tool):
    fitted_adata.obs["total_counts"] = fitted_adata.obs["s"]
    before = copy_contents(fitted_adata)
    view = fitted_adata[:30, :3]
    source = fitted_adata[:, :3]
    assert list_differences(copy_contents(tool(source, copy=True)), copy_contents(source))
    assert source.is_view
    tool(view)
    assert not view.is_view
    assert list_differences(copy_contents(fitted_adata), before) == []


def test_an_interrupt_writes_nothing(simulated_adata, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("sc_poisson._inference.single_gene.comparison.select_verdicts", raise_interrupt)
    monkeypatch.setattr("sc_poisson._expression.single_gene.fitting.TASK_COST", 10)
    before = repr(simulated_adata)
    with pytest.raises(KeyboardInterrupt):
        fit_models(simulated_adata, models="gamma", n_jobs=2)
    assert repr(simulated_adata) == before


@compiled
def test_results_do_not_depend_on_threads_or_on_other_genes():
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(1000, rng)
    adata = sim.make_adata(
        sim.draw_counts(sim.gamma(1), rng.lognormal(0, 1, 800), 800, size_factors, rng), size_factors
    )
    with ThreadPoolExecutor(4) as executor:
        first, *others = executor.map(lambda n_jobs: fit_models(adata.copy(), n_jobs=n_jobs), [1, 2, 256, -1])
    for other in others:
        pd.testing.assert_frame_equal(other, first, check_exact=True)
    np.testing.assert_array_equal(fit_models(adata[:, 5::7].copy())[LOGLIKS], first[LOGLIKS][5::7])


def test_missing_incomplete_and_newer_results_raise(fitted_adata):
    options = {"function": scp.tl.posterior_mean, "model": "gamma"}
    values = ["key_added='k'", "'compare_models_by_type'"]
    assert_input_error(fitted_adata, parameter="key", hint=Hint.RUN_TOOL, values=values, key="k", **options)
    del fitted_adata.obsm["compare_models"]
    assert_input_error(fitted_adata, hint=Hint.RERUN_TOOL, values=["adata.obsm['compare_models']"], **options)
    fitted_adata.uns["compare_models"]["format_version"] += 1
    assert_input_error(fitted_adata, scp.get.model_comparison, hint=Hint.UPGRADE_PACKAGE)
