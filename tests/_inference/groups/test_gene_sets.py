"""The test of gene sets, against t tests and simulations with known effects."""

import numpy as np
import pandas as pd
import pytest
import simulate as sim
from helpers import compare_arms, compiled
from scipy import special, stats

import sc_poisson as scp
from sc_poisson._inference.groups.design import SampleDesign
from sc_poisson._inference.groups.gene_sets import run_score_test

SETS = {"changed": [f"g{index}" for index in range(20)], "unchanged": [f"g{index}" for index in range(20, 60)]}
SAMPLE_INDICES = np.arange(16)
# The arm and the donor of each sample.
LAYOUTS = {
    "unpaired": (SAMPLE_INDICES % 2, SAMPLE_INDICES),
    "paired": (SAMPLE_INDICES % 2, SAMPLE_INDICES // 2),
    "repeated": (SAMPLE_INDICES // 8, SAMPLE_INDICES // 2),
    "partly paired": (SAMPLE_INDICES % 2, np.where(SAMPLE_INDICES < 6, SAMPLE_INDICES // 2, SAMPLE_INDICES)),
    "paired and repeated": (SAMPLE_INDICES % 2, SAMPLE_INDICES // 4),
}


def compute_pvalues(layout, scores, sampling_variances=1.0):
    arm_codes, donors = LAYOUTS[layout]
    design = SampleDesign.from_two_groups(arm_codes, np.zeros((len(donors), 0)), donors)
    return 2 * special.ndtr(-np.abs(run_score_test(design, scores, np.broadcast_to(sampling_variances, scores.shape))))


def compare_sets(adata, groupby="arm", gene_sets=SETS, **options):
    compare_arms(adata, groupby, gene_sets=gene_sets, n_jobs=1, **options)
    return scp.get.gene_set_comparison(adata, groupby).set_index("gene_set")


@pytest.mark.parametrize("layout", ["unpaired", "paired", "repeated"])
def test_balanced_designs_match_the_t_test_of_donors(layout):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(16, 30)) + 5 * rng.normal(size=(16, 30))[LAYOUTS[layout][1]]
    if layout == "repeated":
        expected = stats.ttest_ind(*np.split((scores[::2] + scores[1::2]) / 2, 2))
    else:
        expected = (stats.ttest_rel if layout == "paired" else stats.ttest_ind)(scores[::2], scores[1::2])
    np.testing.assert_allclose(compute_pvalues(layout, scores), expected.pvalue, rtol=0.05)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_null_scores_are_calibrated_when_donors_differ_in_level_and_response(layout):
    rng = np.random.default_rng(0)
    arm_codes, donors = LAYOUTS[layout]
    sampling_variances = rng.lognormal(-1, 0.7, (16, 1))
    noise, levels, responses = rng.normal(size=(3, 16, 4000))
    scores = np.sqrt(sampling_variances) * noise + levels[donors] + (2 * arm_codes[:, None] - 1) * responses[donors]
    assert 0.025 < np.mean(compute_pvalues(layout, scores, sampling_variances) < 0.05) < 0.07


@compiled
def test_correlated_genes_do_not_inflate_significance():
    rng = np.random.default_rng(0)
    donor = np.repeat(np.arange(8), 15)
    size_factors = sim.draw_size_factors(len(donor), rng)
    bias = np.repeat(rng.lognormal(0, 0.4, (8, 150)), 10, axis=1)[donor]
    counts = sim.draw_counts(sim.gamma(0.3), np.full(1500, 3.0), 1500, size_factors, rng, bias=bias)
    adata = sim.make_adata(counts, size_factors, arm=np.where(donor < 4, "a", "b"), donor=donor)
    table = compare_sets(adata, gene_sets=dict(enumerate(adata.var_names.to_numpy().reshape(150, 10))))
    assert stats.kstest(table["pval"], "uniform").pvalue > 0.01
    np.testing.assert_allclose(table["qval"], stats.false_discovery_control(table["pval"]))


@compiled
@pytest.mark.parametrize("design", ["unpaired", "paired", "repeated", "trend", "interaction", "covariate"])
def test_each_design_recovers_the_fold_change(simulate_samples, design):
    arm_codes, donors = LAYOUTS.get(design, LAYOUTS["unpaired"])
    samples = pd.DataFrame({"arm": np.where(arm_codes, "b", "a"), "donor": donors, "dose": SAMPLE_INDICES / 10})
    samples["genotype"] = np.where(SAMPLE_INDICES < 8, "wt", "ko")
    samples["age"] = samples["dose"] + arm_codes
    effect, options = {
        "trend": (samples["dose"], {"groupby": "dose", "reference": None}),
        "interaction": (arm_codes * (SAMPLE_INDICES >= 8), {"interaction": "genotype", "interaction_reference": "wt"}),
        "covariate": (arm_codes + samples["age"], {"covariates": "age"}),
    }.get(design, (arm_codes, {}))
    table = compare_sets(simulate_samples(samples, -np.log(2) * effect), **options)
    np.testing.assert_allclose(table["log2fc"], [-1, 0], atol=0.15)
    assert table.loc["changed", "stat"] < -3
    assert table.loc["unchanged", "pval"] > 0.01


@compiled
def test_large_unchanged_set_is_not_biased_by_changes_in_one_direction(simulate_experiment):
    adata = simulate_experiment(1000, n_cells=(20,) * 12, fold=np.where(np.arange(1000) % 6, 1, 0.4))
    gene_sets = {"unchanged": adata.var_names[np.arange(1000) % 2 == 1]}
    assert compare_sets(adata, gene_sets=gene_sets).loc["unchanged", "pval"] > 0.05


@compiled
def test_random_sets_are_not_called_when_most_genes_change(simulate_experiment):
    rng = np.random.default_rng(0)
    adata = simulate_experiment(1000, n_cells=(20,) * 12, fold=np.exp(rng.exponential(0.7, 1000)))
    gene_sets = {index: rng.choice(adata.var_names, 100, replace=False) for index in range(100)}
    assert np.mean(compare_sets(adata, gene_sets=gene_sets)["stat"] > 2) < 0.25


@compiled
def test_global_change_is_retained_without_normalization(simulate_experiment):
    adata = simulate_experiment(60, n_cells=(20,) * 8, mean=np.full(60, 5.0), fold=2)
    np.testing.assert_allclose(compare_sets(adata, normalize=False)["log2fc"], 1, atol=0.15)


@compiled
def test_negative_weights_reverse_the_direction_of_their_genes(simulate_experiment):
    adata = simulate_experiment(100, mean=np.full(100, 5.0), fold=np.r_[[2] * 5, [0.5] * 5, [1] * 90])
    table = pd.DataFrame({"source": np.repeat(["signed", "unsigned"], 10), "target": np.tile(adata.var_names[:10], 2)})
    result = compare_sets(adata, gene_sets=table.assign(weight=np.r_[[3] * 5, [-3] * 5, [1] * 10]))
    np.testing.assert_allclose(result["log2fc"], [1, 0], atol=0.2)
    assert (result["pval"] < 0.001).tolist() == [True, False]
