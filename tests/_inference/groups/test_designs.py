"""From `obs` to samples and design matrices: trends, interactions, covariates, and labels that are not replicates."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from helpers import assert_input_error, compare_arms, compiled

import sc_poisson as scp
from sc_poisson._anndata.inputs import contrasts
from sc_poisson._anndata.inputs.samples import DesignColumns, read_samples
from sc_poisson._anndata.results.group_comparison import GroupComparison
from sc_poisson._anndata.storage.keys import ResultKey
from sc_poisson._core import memory
from sc_poisson._core.hints import Hint

pytestmark = compiled
TEST_COLUMNS = ["log2fc", "log2fc_se", "pval_mean", "mean_group", "n_replicates_group"]


def make_samples(n_per_arm=4, **columns):
    donors = [f"d{index}" for index in range(2 * n_per_arm)]
    return pd.DataFrame({"donor": donors, "arm": np.repeat(["a", "b"], n_per_arm), **columns})


def assert_same_tests(table, expected):
    assert expected["pval_mean"].notna().any()
    np.testing.assert_allclose(table[TEST_COLUMNS], expected[TEST_COLUMNS], rtol=1e-5, atol=1e-9)


def assert_recovers_effect(table, log_fold_change):
    assert table["log2fc"][:20].median() == pytest.approx(log_fold_change / np.log(2), rel=0.15)
    assert (table["qval_mean"][:20] < 0.05).sum() >= 15
    assert (table["qval_mean"][20:] < 0.05).sum() <= 4


def test_trend_is_per_unit_and_its_test_does_not_depend_on_the_unit(simulate_samples):
    samples = make_samples(5, age=[21, 25, 33, 40, 44, 52, 60, 66, 71, 80])
    adata = simulate_samples(samples, 0.02 * samples["age"])
    table = compare_arms(adata, "age", reference=None, normalize=False)
    assert set(table["group"]) == {"age"}
    assert_recovers_effect(table, 0.02)
    adata.obs["seconds"] = 3e7 * adata.obs["age"] - 1e12
    rescaled = compare_arms(adata, "seconds", reference=None, normalize=False)
    effect_columns = table.filter(regex="^log2|_se").columns
    np.testing.assert_allclose(rescaled[effect_columns] * 3e7, table[effect_columns], rtol=1e-4, atol=1e-8)
    np.testing.assert_allclose(rescaled["qval_mean"], table["qval_mean"], rtol=1e-4)


def test_trend_within_donors_pairs_them(simulate_samples):
    samples = make_samples(2).merge(pd.DataFrame({"dose": [0, 1, 4]}), how="cross")
    table = compare_arms(simulate_samples(samples, 0.25 * samples["dose"]), "dose", reference=None, normalize=False)
    assert_recovers_effect(table, 0.25)
    assert table.loc[0, ["n_replicates_group", "n_replicates_reference", "n_pairs"]].tolist() == [4, 4, 4]


def test_interaction_compares_each_label_with_its_reference(simulate_samples):
    samples = pd.DataFrame({"donor": range(12), "genotype": np.repeat(["het", "ko", "wt"], 4)})
    samples = samples.merge(pd.DataFrame({"arm": ["a", "b"]}), how="cross")
    is_knockout = samples["genotype"] == "ko"
    adata = simulate_samples(samples, (samples["arm"] == "b") * np.where(is_knockout, -0.5, 0.7) + 0.5 * is_knockout)
    table = compare_arms(adata, interaction="genotype", interaction_reference="wt", normalize=False)
    assert table.columns[:3].tolist() == ["gene", "group", "genotype"]
    assert_recovers_effect(table[table["genotype"] == "ko"], -1.2)
    assert (table.loc[table["genotype"] == "het", "qval_mean"] < 0.05).sum() <= 1
    assert GroupComparison(adata, ResultKey(None, "arm")).describe_contrast(1) == "b vs a, ko vs wt"


@pytest.mark.parametrize(
    ("groupby", "reference", "formula", "term"),
    [("arm", "a", "arm * sex", "arm[T.b]:sex[T.m]"), ("age", None, "age * sex", "age:sex[T.m]")],
)
def test_design_matrix_has_the_effect_of_the_formula(simulate_samples, groupby, reference, formula, term):
    rng = np.random.default_rng(0)
    samples = make_samples(8, sex=["f", "m"] * 8, lane=np.resize([1, 2, 3], 16), age=rng.uniform(20, 80, 16))
    samples = samples.assign(bmi=rng.normal(25, 3, 16), y=rng.normal(size=16))
    adata = simulate_samples(samples, n_cells=2)
    columns = DesignColumns(groupby, reference, "donor", None, ["lane", "bmi"], "sex", "f")
    (comparison,) = contrasts.read_experiment(adata, columns, np.ones(adata.n_obs, bool)).comparisons
    contrast = comparison.contrast
    y = np.bincount(contrast.sample_codes, adata.obs["y"]) / contrast.n_cells
    effect = contrast.design.contrast_vector @ np.linalg.lstsq(contrast.design.matrix, y)[0]
    expected = smf.ols(f"y ~ {formula} + C(lane) + bmi", samples).fit().params[term]
    assert effect / contrast.terms.arm_distance == pytest.approx(expected)


def test_categorical_covariate_splits_a_donor_into_samples(simulate_samples):
    samples = pd.concat([make_samples(5, lane="x"), make_samples(5, lane="y").iloc[[0, 5, 6, 7]]])
    adata = simulate_samples(samples, 0.8 * (samples["arm"] == "b") + 2 * (samples["lane"] == "y"))
    table = compare_arms(adata, covariates="lane", normalize=False)
    assert_recovers_effect(table, 0.8)
    assert set(table["n_replicates_group"]) == {5}
    assert len(scp.get.replicates(adata, "arm")) == 14


def test_numeric_covariate_of_cells_is_averaged(simulate_samples):
    adata = simulate_samples(make_samples())
    adata.obs["mito"] = np.random.default_rng(0).uniform(0, 10, adata.n_obs)
    adata.obs["mean_mito"] = adata.obs.groupby("donor")["mito"].transform("mean")
    assert_same_tests(compare_arms(adata, covariates="mito"), compare_arms(adata, covariates="mean_mito"))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 1, 2] * 4, True),
        ([1.0, 2.0, 3.0, np.nan] * 3, True),
        ([20210301, 20210308, 20220115] * 4, True),
        ([1, 2, 3, 4, 5, 6] * 2, True),
        (list(range(12)), False),
        ([25, 35, 45, 55, 65, 75] * 2, False),
        ([0.5, 1, 2] * 4, False),
    ],
)
def test_few_shared_integers_are_categories(simulate_samples, values, expected):
    adata = simulate_samples(make_samples(6, x=values), n_cells=2)
    columns = DesignColumns("arm", "a", "donor", None, "x", None, None)
    assert read_samples(adata, columns, np.ones(adata.n_obs, bool)).covariates["x"].is_categorical == expected


@pytest.mark.parametrize("ages", [[30.5, np.nan], [30, -(2**31)], ["young", None]])
def test_donor_with_a_missing_covariate_is_excluded_and_named(simulate_samples, caplog, ages):
    other_ages = ["old", "young"] * 3 if ages[0] == "young" else [41, 52, 47, 63, 38, 70]
    adata = simulate_samples(make_samples(age=[*ages, *other_ages]))
    table = compare_arms(adata, covariates="age")
    assert "those of 'd1'" in caplog.text
    assert scp.get.replicates(adata, "arm").query("is_excluded")[["donor", "reason"]].to_numpy().tolist() == [
        ["d1", "missing_covariate"]
    ]
    assert_same_tests(table, compare_arms(adata, covariates="age", mask_obs=adata.obs["donor"] != "d1"))


@pytest.mark.parametrize("label", ["doublet", "Negative", "pool1_unassigned", "d0/d1"])
def test_demultiplexing_label_is_not_a_replicate(simulate_samples, label):
    adata = simulate_samples(make_samples(2))
    is_singlet = np.arange(adata.n_obs) % 5 > 0
    expected = compare_arms(adata, mask_obs=is_singlet)
    adata.obs["donor"] = adata.obs["donor"].astype(str).where(is_singlet, label)
    assert_same_tests(compare_arms(adata), expected)


def test_group_named_negative_can_be_part_of_the_replicate_key(simulate_samples):
    adata = simulate_samples(make_samples(2).replace({"arm": {"a": "negative"}}))
    table = compare_arms(adata, reference="negative", replicate_key=["arm", "donor"])
    assert set(table["n_replicates_reference"]) == {2}


@pytest.mark.parametrize(("cell_fraction", "count_fraction"), [(1, 1), (0.85, 1), (1, 0.6)])
def test_duplicated_sample_raises(simulate_samples, cell_fraction, count_fraction):
    rng = np.random.default_rng(0)
    adata = simulate_samples(make_samples(2), n_cells=40)
    adata.X = rng.binomial(adata.X.toarray().astype(int), 0.2)
    duplicate = adata[: int(40 * cell_fraction)].copy()
    duplicate.X = rng.binomial(duplicate.X, count_fraction)
    duplicate.obs["donor"] = "rerun"
    adata = ad.concat([adata, duplicate], index_unique="-")
    assert_input_error(adata, compare_arms, parameter="replicate_key", values=["'d0 = rerun'"])
    assert set(compare_arms(adata, check_counts=False)["n_replicates_reference"]) == {3}


def test_untestable_group_does_not_affect_the_others(simulate_samples):
    adata = simulate_samples(pd.concat([make_samples(2), pd.DataFrame({"donor": ["d9"], "arm": ["c"]})]))
    table = compare_arms(adata)
    assert set(table.loc[table["group"] == "c", "reason"]) == {"too_few_replicates"}
    assert scp.get.replicates(adata, "arm")["is_excluded"].tolist() == [False] * 4 + [True]
    assert_same_tests(table[table["group"] == "b"], compare_arms(adata, mask_obs=adata.obs["arm"] != "c"))


def test_pooled_reference_with_covariates_matches_relabelled_groups(simulate_samples):
    rng = np.random.default_rng(0)
    samples = make_samples(3).merge(pd.DataFrame({"type": list("pqr")}), how="cross")
    adata = simulate_samples(samples.assign(lane=rng.choice(["x", "y"], 18), rin=rng.normal(size=18)), n_cells=8)
    adata.obs["is_p"] = adata.obs["type"] == "p"
    expected = compare_arms(adata, "is_p", reference=False, covariates=["lane", "rin"])
    table = compare_arms(adata[::-1].copy(), "type", reference="rest", covariates=["lane", "rin"])
    assert_same_tests(table[table["group"] == "p"], expected)


def test_group_labelled_rest_is_the_reference(simulate_samples):
    adata = simulate_samples(make_samples(3, state=np.repeat(["rest", "run", "walk"], 2)))
    assert set(compare_arms(adata, "state", reference="rest")["n_cells_reference"]) == {40}
    assert GroupComparison(adata, ResultKey(None, "state")).describe_effect() == "differs from rest"
    compare_arms(adata, reference="rest")
    assert GroupComparison(adata, ResultKey(None, "arm")).describe_effect() == "differs from all other cells"


def test_memory_is_checked_before_the_cells_of_a_contrast_are_indexed(simulate_samples, monkeypatch):
    adata = simulate_samples(make_samples())
    monkeypatch.setattr(memory, "_iter_ulimit_bytes", lambda: [contrasts.BYTES_PER_CELL * adata.n_obs * 7])
    monkeypatch.delattr(contrasts.Experiment, "build_comparison")
    options = {"groupby": "donor", "reference": "rest", "replicate_key": None}
    assert_input_error(adata, compare_arms, hint=Hint.REDUCE_COMPARISON_COUNT, **options)


def test_covariate_with_many_labels_raises_and_names_replicate_key(simulate_samples):
    samples = pd.DataFrame({"donor": [f"d{index}" for index in range(60)] * 2, "arm": np.repeat(["a", "b"], 60)})
    adata = simulate_samples(samples.assign(library=range(120)), n_cells=1)
    with pytest.raises(ValueError, match="replicate_key"):
        compare_arms(adata, replicate_key="library", covariates="donor")


def get_warning_text(adata):
    return " ".join(GroupComparison(adata, ResultKey(None, "arm")).warning_messages)


def test_balanced_design_has_no_warning(simulate_samples):
    samples = make_samples(sex=["f", "m"] * 4, batch=list("xxyy") * 2, pool=range(8))
    adata = simulate_samples(samples.assign(treatment=samples["arm"]), samples["arm"] == "b")
    adata.var_names = [*adata.var_names[:-1], "XIST"]
    assert compare_arms(adata)["confounder"].isna().all()
    assert get_warning_text(adata) == ""


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"Sex": list("ffffffmmmmmf")}, {}, "The column 'Sex' is confounded"),
        ({"donor_age": np.arange(12.0) + 40}, {}, "The column 'donor_age' is confounded"),
        ({"bmi": np.repeat([20, 30], 6) + np.resize([0.5, 2, 1], 12)}, {"covariates": "bmi"}, "The covariate 'bmi'"),
        ({"study": ["x", "y"] * 6, "id": np.arange(12) // 2}, {"replicate_key": "id"}, "several labels of 'study'"),
        ({"patient_id": np.arange(12) // 3}, {}, "share a label of 'patient_id'"),
    ],
)
def test_confounder_is_logged_and_stored(simulate_samples, caplog, columns, options, expected):
    adata = simulate_samples(make_samples(6, **columns), n_cells=5)
    compare_arms(adata, **options)
    assert expected in get_warning_text(adata)
    assert expected in caplog.text


def test_genes_with_another_explanation_are_flagged(simulate_samples):
    samples = make_samples().merge(pd.DataFrame({"type": ["B", "mono"]}), how="cross")
    adata = simulate_samples(samples)
    rng = np.random.default_rng(0)
    in_b = (adata.obs["arm"] == "b").to_numpy()
    is_monocyte = (adata.obs["type"] == "mono").to_numpy()
    counts = adata.X.toarray()
    counts[:, 0] = rng.poisson(3 * in_b)
    counts[:, 1] = rng.poisson(3 * in_b)
    counts[:, 2] = rng.poisson(np.where(in_b, 50, 5) * np.where(is_monocyte, 1, 0.02))
    counts[:, 3] = rng.poisson(3 * (in_b | is_monocyte))  # measured in both groups
    adata.X = counts
    adata.var_names = ["Xist", "unmeasured", "leaking", "switched", *adata.var_names[4:]]
    table = compare_arms(adata, within="type")
    assert (table["qval_mean"][:7] < 0.05).all()
    assert table["confounder"].dropna().to_dict() == {
        **dict.fromkeys([0, 1], "sex"),
        **dict.fromkeys([2, 3], "absent_from_group"),
        4: "ambient",
    }
    assert all(name in get_warning_text(adata) for name in ("'Xist'", "'unmeasured'", "'leaking'"))


def test_outer_join_flags_every_changed_gene_that_one_group_lacks(simulate_samples):
    adata = simulate_samples(make_samples(), n_cells=12)
    in_a = adata.obs["arm"] == "a"
    table = compare_arms(ad.concat([adata[in_a, 20:], adata[~in_a]], join="outer")).set_index("gene")
    assert table["confounder"].dropna().to_dict() == dict.fromkeys(adata.var_names[:20], "absent_from_group")


def test_gene_at_the_level_of_the_stored_background_is_flagged(simulate_samples):
    samples = make_samples()
    adata = simulate_samples(samples, 1.5 * (samples["arm"] == "b"))
    scp.pp.background(adata, np.eye(adata.n_vars)[0], contamination=0.05, size_factors="s")
    assert compare_arms(adata)["confounder"].dropna().to_dict() == {0: "ambient"}


def test_outlier_replicate_is_a_label(simulate_samples):
    samples = make_samples(6).merge(pd.DataFrame({"type": ["B", "T"]}), how="cross")[2:]
    adata = simulate_samples(samples)
    counts = adata.X.toarray()
    counts[adata.obs["donor"] == "d8", 5] *= 300
    adata.X = counts
    assert compare_arms(adata, within="type")["outlier_replicate"][10:12].tolist() == ["d8", "d8"]
