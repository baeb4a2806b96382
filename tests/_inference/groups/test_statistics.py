"""Calibration and power of the tests of the mean and of variability, on known effects."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import simulate as sim
from helpers import compare_arms, compiled
from splits import inject_effects, split_donors, thin_counts


def compute_false_positive_rate(pvalues):
    assert pvalues.notna().sum() > 100
    return (pvalues.dropna() < 0.05).mean()


@compiled
@pytest.mark.parametrize(
    "design",
    [{}, {"paired": True}, {"n_cells": (200, 100, 300, 20, 10, 30)}, {"n_cells": (25,) * 40}, {"replicate_sd": 0.7}],
    ids=["unpaired", "paired", "unequal", "many", "noisy"],
)
def test_both_tests_are_calibrated(simulate_experiment, design):
    table = compare_arms(simulate_experiment(1500, **design))
    assert 0.03 < compute_false_positive_rate(table["pval_mean"]) < 0.07
    assert 0.015 < compute_false_positive_rate(table["pval_variability"]) < 0.07
    assert (table["qval_mean"] < 0.05).sum() <= 1


@compiled
def test_cells_as_replicates_are_calibrated_and_find_markers(simulate_experiment):
    fold = np.where(np.arange(1000) % 20 == 0, 3, 1)
    table = compare_arms(simulate_experiment(1000, n_cells=(600, 60), replicate_sd=0, fold=fold), replicate_key=None)
    assert 0.03 < compute_false_positive_rate(table.loc[fold == 1, "pval_mean"]) < 0.07
    assert compute_false_positive_rate(table["pval_variability"]) < 0.07
    assert (table.loc[fold > 1, "qval_mean"] < 0.05).mean() > 0.9


@compiled
@pytest.mark.parametrize("retained_fraction", [0.5, 0.1])
def test_variability_test_is_invariant_to_the_mean_for_non_gamma_expression(retained_fraction):
    """The φ of a Gamma fitted to on and off cells depends on the depth, which 4,000 cells would detect."""
    rng = np.random.default_rng(0)
    donor = np.arange(4000) % 20
    size_factors = sim.draw_size_factors(4000, rng)
    adata = sim.make_adata(
        sim.draw_counts(sim.point_gamma(0.5, 0.1), 8, 800, size_factors, rng), size_factors, donor=donor
    )
    adata.obs["arm"] = np.where(donor < 10, "a", "b")
    adata.X = thin_counts(adata.X, np.where(donor < 10, 1, retained_fraction)[:, None], rng)
    table = compare_arms(adata, normalize=False)
    assert compute_false_positive_rate(table["pval_variability"]) < 0.08
    assert table["log2fc"].mean() == pytest.approx(np.log2(retained_fraction), abs=0.01)


@pytest.mark.parametrize("paired", [False, pytest.param(True, marks=compiled)])
def test_intervals_cover_the_fold_change(simulate_experiment, paired):
    fold = np.resize([1, 4, 1, 1 / 4, 1], 400)
    table = compare_arms(simulate_experiment(400, n_cells=(30,) * 8, fold=fold, paired=paired))
    errors = (table["log2fc"] - np.log2(fold)) / table["log2fc_se"]
    assert 0.92 < (errors.abs() < 1.96).mean() < 0.99
    assert 0.92 < ((table["log2fc_lower"] < np.log2(fold)) & (np.log2(fold) < table["log2fc_upper"])).mean() < 0.99
    assert (table.query("qval_mean < 0.05").eval("log2fc_lower * log2fc_upper") > 0).all()
    assert (table["log2fc_shrunk"] - np.log2(fold)).std() < (table["log2fc"] - np.log2(fold)).std()
    assert (table.loc[fold != 1, "qval_mean"] < 0.05).mean() > 0.75
    assert (np.sign(table["stat_mean"]) == np.sign(table["log2fc"])).all()


@compiled
@pytest.mark.parametrize("mean", [0.5, 30])
def test_the_spread_of_gammas_is_recovered(simulate_experiment, mean):
    table = compare_arms(simulate_experiment(200, n_cells=(300,) * 8, mean=mean, shape=sim.gamma(1.5)))
    estimates = table[["cv_reference", "cv_group", "log2_spread", "mean_group"]].mean()
    np.testing.assert_allclose(estimates, [0.3**0.5, 1.5**0.5, np.log2(2.5 / 1.3), mean * 0.91], rtol=0.04)
    assert ((table["log2_spread"] - np.log2(2.5 / 1.3)).abs() < 1.96 * table["log2_spread_se"]).mean() > 0.9
    assert (table["qval_variability"] < 0.05).mean() > 0.9


@compiled
def test_one_outlying_cell_does_not_change_variability(simulate_experiment):
    adata = simulate_experiment(300, n_cells=(100,) * 40, mean=0.08)
    counts = adata.X.toarray()
    counts[-1, :15] = 40
    table = compare_arms(
        sim.make_adata(counts, adata.obs["s"].to_numpy(), **adata.obs[["arm", "donor"]].to_dict("list"))
    )
    assert table["pval_variability"][:15].min() > 0.001
    assert table["log2_spread"][:15].max() < 2


@compiled
def test_dominant_genes_do_not_bias_other_genes(simulate_experiment):
    adata = simulate_experiment(1000, n_cells=(150,) * 8)
    rng = np.random.default_rng(1)
    counts = adata.X.toarray()
    in_b = (adata.obs["arm"] == "b").to_numpy()
    counts[in_b, :3] = rng.poisson(adata.obs["s"].to_numpy()[in_b, None] * rng.gamma(0.5, 1.5, (in_b.sum(), 3)))
    table = compare_arms(ad.AnnData(counts, adata.obs[["arm", "donor"]]))
    assert (table["qval_mean"][:3] < 1e-3).all()
    for test in ("mean", "variability"):
        assert compute_false_positive_rate(table[f"pval_{test}"][3:]) < 0.07


@compiled
def test_subset_of_changed_genes_retains_its_fold_change(simulate_experiment):
    is_up = np.arange(400) % 10 == 0
    adata = simulate_experiment(400, fold=np.where(is_up, 4, 1))
    unmasked = compare_arms(adata)
    masked = compare_arms(adata, mask_var=is_up)
    subset = compare_arms(adata[:, is_up].copy())
    pd.testing.assert_series_equal(masked["pval_mean"], unmasked.loc[is_up, "pval_mean"], check_index=False)
    assert subset["log2fc"].median() == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("kind", ["numeric", "categorical"])
def test_covariate_effect_is_removed(simulate_experiment, kind):
    adata = simulate_experiment(150, n_cells=(20,) * 12, mean=8, replicate_sd=0.05)
    rng = np.random.default_rng(0)
    is_old = np.isin(adata.obs["donor"], [0, 1, 6, 7, 8, 9, 10])
    adata.X = thin_counts(adata.X, np.where(is_old, 0.2, 1)[:, None], rng)
    adata.obs["age"] = 30.0 + 40 * is_old if kind == "numeric" else np.where(is_old, "old", "young")
    assert compare_arms(adata)["log2fc"].mean() < -0.8
    assert compare_arms(adata, covariates="age")["log2fc"].mean() == pytest.approx(0, abs=0.05)


@compiled
def test_partly_paired_design_uses_all_donors(simulate_experiment):
    adata = simulate_experiment(1200, n_cells=(40,) * 24, paired=True, replicate_sd=0.4)
    donor = adata.obs["donor"]
    in_b = adata.obs["arm"] == "b"
    partly_paired = compare_arms(adata, mask_obs=(donor < 2) | (in_b == (donor % 2 == 0)))
    pairs_only = compare_arms(adata, mask_obs=donor < 2)
    assert partly_paired.loc[0, ["n_pairs", "n_replicates_group"]].tolist() == [2, 7]
    assert partly_paired["log2fc"].std() < 0.9 * pairs_only["log2fc"].std()
    assert 0.03 < compute_false_positive_rate(partly_paired["pval_mean"]) < 0.07


@compiled
def test_means_of_a_partly_paired_design_agree_with_log2fc(simulate_experiment):
    adata = simulate_experiment(100, n_cells=(30,) * 16, mean=5, paired=True)
    table = compare_arms(adata, mask_obs=(adata.obs["donor"] < 2) | (adata.obs["arm"] == "b"))
    assert (np.log2(table["mean_group"] / table["mean_reference"]) - table["log2fc"]).std() < 0.1


@compiled
def test_real_donors_are_calibrated_and_simulated_effects_are_detected(load_dataset):
    adata = load_dataset("kang_bcells")
    rng = np.random.default_rng(0)
    tables = []
    adata = adata[adata.obs["condition"] == "stim", adata.X.getnnz(axis=0) > 0.1 * adata.n_obs].copy()
    for _ in range(5):
        experiment = inject_effects(
            split_donors(adata, 4, rng), rng, halved_genes=range(0, 1000, 20), switched_genes=range(1, 1000, 20)
        )
        tables.append(compare_arms(experiment).join(experiment.var.reset_index(drop=True).add_suffix("_true")))
    table = pd.concat(tables)
    for test, effect, min_power in (("mean", "log2fc", 0.8), ("variability", "log2_spread", 0.25)):
        is_null = table[f"{effect}_true"] == 0
        assert compute_false_positive_rate(table.loc[is_null, f"pval_{test}"]) < 0.07
        assert (table.loc[~is_null, f"pval_{test}"] < 0.05).mean() > min_power


@compiled
def test_interferon_genes_respond_in_every_cell_type(load_dataset):
    table = compare_arms(load_dataset("kang_pbmc"), "condition", reference="ctrl", within="cell_type").set_index("gene")
    common = table[table["n_cells_reference"] > 50].loc[["ISG15", "IFI6", "ISG20", "MX1"]]
    assert common["cell_type"].nunique() >= 6
    assert (common["log2fc"] > 1).all()
    assert (common["qval_mean"] < 0.05).all()
