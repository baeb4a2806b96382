"""Groups, batches and covariates."""

import warnings

import numpy as np
import oracles
import pandas as pd
import pytest
import simulate as sim
import statsmodels.api as sm
from helpers import (
    LOGLIKS,
    VERDICT,
    assert_finite,
    assert_input_error,
    assert_same_fit,
    compiled,
    fit_models,
    raises_input_error,
    round_trip,
    to_dense,
)

import sc_poisson as scp
from sc_poisson._core.hints import Hint


def test_group_fit_matches_subset_fit(fitted_adata):
    table = scp.get.model_comparison(fitted_adata, "type")
    subset = fitted_adata[fitted_adata.obs["type"] == "b"].copy()
    assert_same_fit(table[table["group"] == "b"], fit_models(subset))
    scp.tl.posterior_mean(fitted_adata, groupby="type", model="gamma", target_sum=1)
    scp.tl.posterior_mean(subset, model="gamma", target_sum=1)
    np.testing.assert_allclose(
        fitted_adata[subset.obs_names].layers["posterior_mean_by_type"], subset.layers["posterior_mean"], rtol=1e-4
    )
    g = scp.get.expression_model(fitted_adata, "g2", "gamma", "b")
    assert g.mean() == pytest.approx(subset.var.loc["g2", "gamma_mean"], rel=1e-4)


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize(
    "labels",
    [["a/b", "$5 or $6", "é_", None], [1, 2, 10, np.nan], [True, False, True, False]],
    ids=["strings", "numbers", "booleans"],
)
def test_group_labels_round_trip(simulated_adata, tmp_path, labels, suffix, caplog):
    cell_labels = np.resize(np.array(labels, dtype=object), simulated_adata.n_obs)
    values = pd.Series(cell_labels, simulated_adata.obs_names).infer_objects()
    simulated_adata.obs["label"] = pd.Categorical(values).add_categories("unused") if None in labels else values
    table = fit_models(simulated_adata, groupby="label", models="gamma")
    assert set(table["group"]) == set(values.dropna().astype(str))
    warns_of_unlabelled_cells = any(record.args == ("label", 30) for record in caplog.records)
    assert warns_of_unlabelled_cells == values.isna().any()
    loaded = round_trip(simulated_adata, tmp_path, suffix)
    pd.testing.assert_frame_equal(scp.get.model_comparison(loaded, "label"), table)
    assert scp.get.expression_model(loaded, "g2", group=values.iloc[0]).mean() > 0


def test_unlabelled_cells_use_pooled_prior(simulated_adata):
    simulated_adata.obs.loc[simulated_adata.obs_names[:3], "type"] = None
    fit_models(simulated_adata, groupby="type", models="gamma")
    scp.tl.posterior_mean(simulated_adata, model="gamma", groupby="type", target_sum=1)
    x = oracles.read_counts(simulated_adata, 2)[:3]
    s = simulated_adata.obs["s"].to_numpy()[:3]
    group_sizes = simulated_adata.obs["type"].value_counts()

    def pooled_pmf(x):
        return sum(
            group_size * oracles.pmf(scp.get.expression_model(simulated_adata, 2, "gamma", group), x, s)
            for group, group_size in group_sizes.items()
        )

    expected = (x + 1) * pooled_pmf(x + 1) / (s * pooled_pmf(x))  # Robbins' formula
    np.testing.assert_allclose(simulated_adata.layers["posterior_mean_by_type"][:3, 2], expected, rtol=1e-5)


def test_groupby_supports_multiple_columns_and_singleton_groups(simulated_adata):
    simulated_adata.obs["donor"] = ["singleton", *["majority"] * (simulated_adata.n_obs - 1)]
    table = fit_models(simulated_adata, groupby=["donor", "type"], models="point_gamma")
    assert_finite(table)
    assert table["n_cells"].min() == 1
    assert (table["donor"].astype(str) + " | " + table["type"].astype(str) == table["group"]).all()
    assert scp.get.expression_model(simulated_adata, 0, group=("majority", "a")).mean() > 0
    for column in ("type", "batch"):
        simulated_adata.obs[column] = simulated_adata.obs["donor"]
        fit_models(simulated_adata, groupby=column, models="gamma")
    with raises_input_error("groupby", values=["majority", "type", "batch"]):
        scp.get.expression_model(simulated_adata, 0, group="majority")
    with raises_input_error("group", values=["other", "'singleton'"]):
        scp.get.expression_model(simulated_adata, 0, group="other")
    with raises_input_error("group", values=["'singleton'", None]):
        scp.get.expression_model(simulated_adata, 0, groupby="type")


@pytest.fixture(scope="module")
def biased_adata():
    rng = np.random.default_rng(3)
    sizes = sim.draw_size_factors(300, rng)
    batch = rng.integers(3, size=300)
    z = rng.normal(50, 10, 300)
    bias = (np.array([1, 3, 0.5])[batch] * np.exp(0.03 * (z - 50)))[:, None]
    counts = [
        sim.draw_counts(shape, 4, 1, sizes, rng, bias=bias) for shape in (sim.gamma(0.5), sim.point_gamma(0.3, 0.3))
    ]
    return sim.make_adata(np.hstack(counts), sizes, batch=batch, z=z, type=rng.choice(["a", "b"], 300))


@pytest.mark.parametrize(
    "design", [{"batch_key": "batch"}, {"covariates": ["z"]}, {"batch_key": "batch", "covariates": "z"}], ids=str
)
def test_regressions_match_statsmodels(biased_adata, design):
    adata = biased_adata.copy()
    table = fit_models(adata, **design)
    coefficients = scp.get.coefficients(adata)
    terms = []
    if "batch_key" in design:
        terms += [adata.obs["batch"] == batch for batch in (1, 2)]
    if "covariates" in design:
        terms.append(adata.obs["z"] - 50)
    matrix = np.column_stack([np.ones(adata.n_obs), *terms]).astype(float)
    offset = np.log(adata.obs["s"].to_numpy() / 2000)
    for gene, model, column, oracle_class in (
        (0, "gamma", "loglik_gamma", sm.NegativeBinomial),
        (1, "point_gamma", "loglik_point_gamma_regression", sm.ZeroInflatedNegativeBinomialP),
    ):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            oracle = oracle_class(oracles.read_counts(adata, gene), matrix, offset=offset)
            result = oracle.fit(maxiter=500, disp=0)
            covariance = np.linalg.inv(-sm.tools.numdiff.approx_hess(result.params, oracle.loglike))
        gene_coefficients = coefficients[coefficients["gene"] == f"g{gene}"]
        slopes = slice(gene + 1, -1)
        assert table[column][gene] == pytest.approx(result.llf, abs=0.005)
        np.testing.assert_allclose(gene_coefficients[f"{model}_coef"], result.params[slopes], atol=1e-3)
        np.testing.assert_allclose(gene_coefficients[f"{model}_se"], np.sqrt(np.diag(covariance))[slopes], rtol=0.01)


@pytest.mark.parametrize("groupby", [None, "type"])
def test_all_families_use_same_centered_bias(biased_adata, groupby):
    adata = biased_adata.copy()
    table = fit_models(adata, batch_key="batch", covariates="z", groupby=groupby).query("gene == 'g1'")
    beta = scp.get.coefficients(adata, groupby).query("gene == 'g1'")["gamma_coef"].to_numpy()
    sizes = adata.obs["s"] * np.exp(np.append(0, beta[:2])[adata.obs["batch"]] + beta[2] * adata.obs["z"])
    centered_sizes = sizes * adata.obs["s"].sum() / sizes.sum()
    offset_adata = adata[:, ["g1"]].copy()
    assert_same_fit(table, fit_models(offset_adata, size_factors=centered_sizes, groupby=groupby))
    layer = "posterior_mean_by_type" if groupby else "posterior_mean"
    for target in (adata, offset_adata):
        scp.tl.posterior_mean(target, model="point_gamma", groupby=groupby, target_sum=1)
    np.testing.assert_allclose(adata.layers[layer][:, [1]], offset_adata.layers[layer], rtol=1e-3)


@pytest.mark.parametrize("design", [{"batch_key": "batch"}, {"covariates": "z"}], ids=str)
def test_absent_and_separated_genes_have_finite_results(simulated_adata, design):
    counts = to_dense(simulated_adata.X)[:, [2, 2, 6]]
    counts[simulated_adata.obs["batch"] == "x", 0] = 0
    counts[:, 1] = simulated_adata.obs["z"] == simulated_adata.obs["z"].max()
    adata = sim.make_adata(
        counts,
        simulated_adata.obs["s"].to_numpy(),
        batch=simulated_adata.obs["batch"].to_numpy(),
        z=simulated_adata.obs["z"].to_numpy(),
    )
    table = fit_models(adata, **design)
    scp.tl.posterior_mean(adata, model=VERDICT)
    assert_finite(table)
    for values in (scp.get.coefficients(adata).select_dtypes("number"), adata.layers["posterior_mean"]):
        assert np.isfinite(np.asarray(values)).all()
    if "batch_key" in design:
        assert_same_fit(table[:1], fit_models(adata[adata.obs["batch"] != "x", [0]].copy(), **design))


def test_cells_without_batch_are_excluded(simulated_adata):
    adata = simulated_adata[:, [2, 3]].copy()
    has_batch = np.arange(adata.n_obs) % 5 > 0
    adata.obs["batch"] = adata.obs["batch"].where(has_batch)
    subset = adata[has_batch].copy()
    options = {"models": "gamma", "batch_key": "batch", "groupby": "type"}
    table = fit_models(adata, **options)
    assert_same_fit(table, fit_models(subset, **options), atol=1e-9)
    np.testing.assert_array_equal(scp.get.coefficients(adata, "type")["term"], ["batch[y]", "batch[z]"] * 2)
    assert table["n_cells"].sum() == 2 * has_batch.sum()


@pytest.mark.parametrize(
    ("options", "parameter", "hint", "values"),
    [
        ({"batch_key": "plate", "groupby": "type"}, "batch_key", Hint.REMOVE_CONFOUNDED_TERM, ["plate", "type"]),
        ({"covariates": ["z", "doubled_z"]}, "covariates", Hint.REMOVE_CONFOUNDED_TERM, ["doubled_z"]),
        ({"covariates": "type"}, "covariates", Hint.PASS_CATEGORIES_AS_BATCHES, ["type"]),
        ({"covariates": "incomplete"}, "covariates", Hint.EXCLUDE_INCOMPLETE_CELLS, ["incomplete"]),
        ({"groupby": "all_missing"}, "groupby", None, ["all_missing", 120]),  # the number of selected cells
        ({"groupby": "mixed_types"}, "groupby", None, ["mixed_types", "'1'"]),  # the ambiguous label
        ({"groupby": "donor"}, "groupby", Hint.ADD_OBS_COLUMN, ["donor"]),
    ],
    ids=[
        "confounded batch",
        "collinear covariates",
        "non-numeric covariate",
        "missing covariate values",
        "no labels",
        "labels equal as strings",
        "missing column",
    ],
)
def test_invalid_design_raises(simulated_adata, options, parameter, hint, values):
    obs = simulated_adata.obs
    simulated_adata.obs = obs.assign(
        plate=obs["type"] + "1",
        doubled_z=2 * obs["z"],
        incomplete=obs["z"].where(obs["z"] > 0),
        all_missing=np.nan,
        mixed_types=np.resize(np.array([1, "1"], dtype=object), len(obs)),
    )
    assert_input_error(simulated_adata, parameter=parameter, hint=hint, values=values, **options)


def test_coefficients_without_bias_terms_raise(fitted_adata):
    assert_input_error(fitted_adata, scp.get.coefficients, parameter="batch_key")


@compiled
def test_batch_key_removes_spurious_non_gamma_verdicts():
    rng = np.random.default_rng(0)
    sizes = sim.draw_size_factors(1000, rng)
    batch = np.arange(1000) % 2
    counts = sim.draw_counts(sim.gamma(0.1), 8, 300, sizes, rng, bias=1 + 2 * batch[:, None])
    adata = sim.make_adata(counts, sizes, batch=batch)
    assert (fit_models(adata)["expression_model"] != "gamma").mean() > 0.9
    assert (fit_models(adata, batch_key="batch")["expression_model"] != "gamma").mean() <= 0.03
    scp.tl.posterior_mean(adata, model=VERDICT)
    means = adata.layers["posterior_mean"]
    assert means[batch == 1].mean() == pytest.approx(means[batch == 0].mean(), rel=0.01)


@compiled
@pytest.mark.parametrize(
    ("shape", "variance"),
    [(sim.gamma(0.5), 0.5), (sim.point_gamma(0.5, 0.2), 1.4), (sim.log_normal(0.6), np.expm1(0.36))],
)
@pytest.mark.parametrize("mean", [0.3, 5])
def test_standard_errors_are_calibrated(shape, variance, mean):
    rng = np.random.default_rng(0)
    sizes = sim.draw_size_factors(1000, rng)
    table = fit_models(sim.make_adata(sim.draw_counts(shape, mean, 400, sizes, rng), sizes))
    true_mean = mean / sizes.mean()
    for column, expected in (("expression_mean", true_mean), ("expression_var", variance * true_mean**2)):
        assert (np.abs(table[column] - expected) <= 1.96 * table[f"{column}_se"]).mean() >= 0.9
        assert table[f"{column}_se"].median() < 1.5 * table[column].std()


@compiled
@pytest.mark.parametrize("design", [{"batch_key": "batch"}, {"covariates": "batch"}], ids=str)
def test_standard_errors_increase_with_near_confounded_bias(design):
    rng = np.random.default_rng(0)
    sizes = sim.draw_size_factors(600, rng)
    group = np.arange(600) % 2
    batch = np.where(np.arange(600) < 24, 1 - group, group)
    adata = sim.make_adata(sim.draw_counts(sim.gamma(0.5), 10, 200, sizes, rng), sizes, type=group, batch=batch)
    table = fit_models(adata, models="gamma", groupby="type", **design)
    true_mean = 10 / sizes.mean()
    empirical_sd = table["expression_mean"].std()
    assert empirical_sd > 1.5 * fit_models(adata, models="gamma", groupby="type")["expression_mean"].std()
    assert table["expression_mean_se"].median() == pytest.approx(empirical_sd, rel=0.15)
    for column, expected in (("expression_mean", true_mean), ("expression_var", 0.5 * true_mean**2)):
        assert (np.abs(table[column] - expected) <= 1.96 * table[f"{column}_se"]).mean() >= 0.9


@compiled
def test_sex_genes_separate_cell_lines(load_dataset):
    adata = load_dataset("celseq2_5lines")
    scp.tl.compare_models(adata, groupby="cell_line_demuxlet", mask_var=adata.var_names.isin(["RPS4Y1", "XIST"]))
    table = scp.get.model_comparison(adata, "cell_line_demuxlet")
    assert np.isfinite(table[LOGLIKS]).all(axis=None)
    for gene, cell_line in (("RPS4Y1", "A549"), ("XIST", "HCC827")):
        means = table[table["gene"] == gene].set_index("group")["expression_mean"]
        assert means[cell_line] > 10 * means.drop(cell_line).median()
        assert means.idxmax() == cell_line
