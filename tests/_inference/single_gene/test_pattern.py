"""Patterns and decisive cells, on simulated genes with known patterns."""

import anndata as ad
import dask.array as da
import numpy as np
import oracles
import pandas as pd
import pytest
import simulate as sim
from helpers import assert_input_error, compiled, fit_models, round_trip, sum_rows
from scipy import optimize, special, stats

import sc_poisson as scp
from sc_poisson._cli.report.write import write_report

N_CELLS = 300
OUTLIER_CELLS = {"one": [7], "two": [7, 100], "three": [7, 20, 250]}
# Evenly spaced quantiles, unlike random draws, give a long tail without isolated outliers.
LONG_TAIL_QUANTILES = stats.lognorm(2, scale=np.exp(-2)).ppf((np.arange(N_CELLS) + 0.5) / N_CELLS)
EXPECTED_PATTERNS = {
    "on_off": "two_populations",
    **dict.fromkeys(OUTLIER_CELLS, "outliers"),
    "flat": "steady",
    "spread": "graded",
    "rare": "undetermined",
    "tail": "long_tail",
}


def simulate_patterns():
    rng = np.random.default_rng(1)
    size_factors = sim.draw_size_factors(N_CELLS, rng)
    shapes_and_means = {
        "on_off": (sim.bimodal(0.3, 20, 0.1), 6),
        **dict.fromkeys(OUTLIER_CELLS, (sim.gamma(0), 0.5)),
        "flat": (sim.gamma(0), 8),
        "spread": (sim.gamma(0.5), 4),
        "rare": (sim.gamma(0), 0.03),
        "tail": (lambda rng, size: rng.permuted(LONG_TAIL_QUANTILES)[:, None], 20),
    }
    counts = pd.DataFrame(
        {
            name: sim.draw_counts(*shape_and_mean, 1, size_factors, rng)[:, 0]
            for name, shape_and_mean in shapes_and_means.items()
        }
    )
    for name, cells in OUTLIER_CELLS.items():
        counts.loc[cells, name] = 40
    adata = sim.make_adata(counts, size_factors, half=np.where(np.arange(N_CELLS) < 150, "first", "second"))
    adata.var_names = counts.columns
    adata.obs["z"] = rng.normal(size=N_CELLS)
    adata.obs["batch"] = rng.choice(["a", "b"], N_CELLS)
    return adata


@pytest.fixture(scope="module")
def _pattern_adata():
    adata = simulate_patterns()
    scp.tl.compare_models(adata, size_factors="s")
    return adata


@pytest.fixture
def pattern_adata(_pattern_adata):
    return _pattern_adata.copy()


def get_decisive_cells(adata, *args):
    return (
        scp.get.decisive_cells(adata, *args)
        .groupby("gene")["cell"]
        .agg(lambda cells: sorted(map(int, cells)))
        .to_dict()
    )


def test_patterns_match_the_simulation(pattern_adata):
    assert pattern_adata.var["expression_pattern"].to_dict() == EXPECTED_PATTERNS
    assert scp.get.model_comparison(pattern_adata).columns[1] == "expression_pattern"


def test_two_populations_have_the_simulated_fraction_and_means(pattern_adata):
    off_mean = 6 / pattern_adata.obs["s"].mean() / (1 + 0.3 * 19)
    estimates = pattern_adata.var[["on_fraction", "on_mean", "off_mean"]]
    assert estimates.loc["on_off"].tolist() == pytest.approx([0.3, 20 * off_mean, off_mean], rel=0.2)
    assert estimates.drop("on_off").isna().all(axis=None)
    row = scp.get.model_comparison(pattern_adata).iloc[0]
    assert row["on_mean_scaled"] == pytest.approx(row["on_mean"] * pattern_adata.obs["s"].median())


def test_simulated_outliers_are_the_decisive_cells(pattern_adata):
    assert get_decisive_cells(pattern_adata) == OUTLIER_CELLS
    assert pattern_adata.var["n_decisive_cells"].to_dict() == {
        name: len(OUTLIER_CELLS.get(name, [])) for name in EXPECTED_PATTERNS
    }
    n_decided_genes = pattern_adata.obs["n_decided_genes"]
    assert n_decided_genes[n_decided_genes > 0].to_dict() == {"7": 3, "20": 1, "100": 1, "250": 1}
    table = scp.get.decisive_cells(pattern_adata)
    assert (table["count"] == 40).all()
    for row in table.itertuples():
        x, s = (
            np.delete(values, OUTLIER_CELLS[row.gene])
            for values in (
                oracles.read_counts(pattern_adata, pattern_adata.var_names.get_loc(row.gene)),
                pattern_adata.obs["s"],
            )
        )
        assert row.expected_count == pytest.approx(pattern_adata.obs["s"][row.cell] * x.sum() / s.sum(), rel=0.03)


def test_cv_without_outliers_matches_a_fit_of_the_remaining_cells():
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(N_CELLS, rng)
    x = sim.draw_counts(sim.gamma(0.3), 5, 1, size_factors, rng)[:, 0]
    x[0] = 400
    row = fit_models(sim.make_adata(x[:, None], size_factors)).iloc[0]

    def compute_loss(parameters):
        return -oracles.zinb_logpmf(x[1:], size_factors[1:] * np.exp(parameters[0]), np.exp(parameters[1])).sum()

    phi = np.exp(optimize.minimize(compute_loss, [-6, -1], method="Nelder-Mead").x[1])
    assert (row["expression_pattern"], row["model_without_outliers"]) == ("graded", "gamma")
    assert row["cv_without_outliers"] == pytest.approx(np.sqrt(phi), rel=0.01)
    assert row["expression_cv"] > 3 * row["cv_without_outliers"]


@compiled
def test_single_zero_can_be_decisive():
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(N_CELLS, rng)
    x = sim.draw_counts(sim.gamma(0.02), 60, 1, size_factors, rng)
    x[size_factors.argmax()] = 0
    assert fit_models(adata := sim.make_adata(x, size_factors))["n_decisive_cells"][0] == 1
    assert get_decisive_cells(adata) == {"g0": [size_factors.argmax()]}


@compiled
@pytest.mark.parametrize("options", [{"batch_key": "batch"}, {"covariates": "z"}, {"measurement_dispersion": 0.01}])
def test_patterns_are_unchanged_by_irrelevant_terms(options):
    scp.tl.compare_models(adata := simulate_patterns(), size_factors="s", **options)
    assert adata.var["expression_pattern"].to_dict() == EXPECTED_PATTERNS
    assert get_decisive_cells(adata) == OUTLIER_CELLS


@compiled
def test_batch_effect_is_not_called_two_populations():
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(N_CELLS, rng)
    batch = np.arange(N_CELLS) % 2
    adata = sim.make_adata(
        sim.draw_counts(sim.gamma(0.2), 1, 1, size_factors, rng, bias=1 + 19 * batch[:, None]), size_factors, b=batch
    )
    assert fit_models(adata)["expression_pattern"][0] == "two_populations"
    assert fit_models(adata, batch_key="b")["expression_pattern"][0] == "graded"


@compiled
def test_decisive_cells_are_computed_per_group():
    table = fit_models(adata := simulate_patterns()[:, :-1].copy(), groupby="half").set_index(["gene", "group"])
    assert table.loc["three", "n_decisive_cells"].tolist() == [2, 1]
    assert table.loc["one", "n_decisive_cells"].tolist() == [1, 0]
    cells = scp.get.decisive_cells(adata, "half")
    assert get_decisive_cells(adata, "half") == OUTLIER_CELLS
    assert cells["group"].tolist() == adata.obs["half"][cells["cell"]].tolist()


@compiled
@pytest.mark.parametrize("matrix_format", ["backed", "dask"])
def test_streamed_counts_give_the_same_decisive_cells(matrix_format, tmp_path):
    adata = simulate_patterns()
    if matrix_format == "backed":
        adata.write_h5ad(tmp_path / "counts.h5ad")
        adata = ad.read_h5ad(tmp_path / "counts.h5ad", backed="r")
    else:
        adata.X = da.from_array(adata.X.toarray(), chunks=(64, 3))
    scp.tl.compare_models(adata, size_factors="s")
    assert adata.var["expression_pattern"].to_dict() == EXPECTED_PATTERNS
    assert get_decisive_cells(adata) == OUTLIER_CELLS


def test_decisive_cells_are_preserved_by_reordering_and_subsetting(pattern_adata, tmp_path):
    reversed_adata = round_trip(pattern_adata[::-1, ::-1].copy(), tmp_path, "h5ad")
    assert get_decisive_cells(reversed_adata) == OUTLIER_CELLS
    scp.tl.compare_models(single_gene := simulate_patterns()[:, 1:2].copy(), size_factors="s", key_added="k")
    single_gene.var["symbol"] = "ONE"
    assert scp.get.decisive_cells(single_gene, key="k", gene_symbols="symbol")["gene"].tolist() == ["ONE"]
    assert get_decisive_cells(pattern_adata[10:].copy()) == {"two": [100], "three": [20, 250]}
    assert get_decisive_cells(pattern_adata[:, ["flat", "two"]].copy()) == {"two": [7, 100]}


def test_subset_of_models_gives_no_patterns(pattern_adata):
    scp.tl.compare_models(pattern_adata, size_factors="s", models="gamma")
    assert "n_decided_genes" not in pattern_adata.obs
    assert "expression_pattern" not in pattern_adata.var
    assert_input_error(pattern_adata, scp.get.decisive_cells, parameter="models")


@compiled
def test_two_populations_call_is_sensitive_and_specific():
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(1000, rng)
    unimodal_shapes = [sim.gamma(3), sim.log_normal(1.5), sim.uniform(1), lambda rng, size: rng.pareto(2, size)]
    counts = [sim.draw_counts(shape, np.geomspace(0.1, 30, 200), 200, size_factors, rng) for shape in unimodal_shapes]
    counts.append(sim.draw_counts(sim.bimodal(0.3, 10, 0.1), np.geomspace(5, 30, 50), 50, size_factors, rng))
    is_called = fit_models(sim.make_adata(np.hstack(counts), size_factors))["expression_pattern"] == "two_populations"
    assert is_called[:800].mean() <= 0.01
    assert is_called[800:].mean() >= 0.9


def fit_simulated_genes(sampler, mean_count, n_genes=40, n_cells=1000, outlier_count=None):
    """Return the table of simulated genes. `outlier_count` replaces the counts of the first cell."""
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(n_cells, rng)
    counts = sim.draw_counts(sampler, mean_count, n_genes, size_factors, rng)
    if outlier_count is not None:
        counts[0] = outlier_count
    return fit_models(sim.make_adata(counts, size_factors), check_counts=False)


@compiled
@pytest.mark.parametrize(
    ("sampler", "mean_count", "expected"),
    [
        pytest.param(sim.point_gamma(0.9, 0), 0.1, {"restricted"}, id="low counts in a minority"),
        pytest.param(sim.bimodal(0.012, 500, 0.2), 7, {"restricted"}, id="rare cells above a background"),
        pytest.param(sim.gamma(5), 3, {"restricted"}, id="steep gradient"),
        pytest.param(sim.point_gamma(0.5, 0), 0.5, {"undetermined", "outliers", "restricted"}, id="half off"),
        pytest.param(sim.point_gamma(0.35, 0), 0.7, {"undetermined", "outliers"}, id="a third off"),
        pytest.param(sim.bimodal(0.1, 4, 0), 5, {"graded"}, id="two levels"),
        pytest.param(sim.uniform(0.9), 10, {"graded"}, id="light tail"),
        pytest.param(sim.gamma(0.25), 1.5, {"graded"}, id="gamma"),
        pytest.param(sim.log_normal(1.2), 10, {"long_tail"}, id="log-normal"),
    ],
)
def test_pattern_is_true_of_the_simulated_distribution(sampler, mean_count, expected):
    assert fit_simulated_genes(sampler, mean_count)["expression_pattern"].isin(expected).mean() >= 0.9


@compiled
@pytest.mark.parametrize(
    ("sampler", "mean_count", "expected"),
    [
        (sim.gamma(0), 8, "steady"),
        (sim.gamma(0.3), 5, "graded"),
        (sim.gamma(4), 0.5, "restricted"),
        (sim.gamma(0), 0.05, "outliers"),
    ],
)
def test_outlier_cell_is_flagged_beside_the_pattern_of_the_bulk(sampler, mean_count, expected):
    table = fit_simulated_genes(sampler, mean_count, n_genes=20, outlier_count=500)
    assert (table["n_decisive_cells"] > 0).mean() >= 0.9
    assert (table["expression_pattern"] == expected).mean() >= 0.9


@pytest.mark.parametrize("n_cells", [3, 200])
def test_gene_detected_in_up_to_three_cells_has_no_shape(n_cells):
    counts = np.zeros((n_cells, 4))
    counts[:3] = [[3, 2, 50, 900], [0, 2, 1, 900], [0, 3, 0, 900]]
    table = fit_models(sim.make_adata(counts, np.full(n_cells, 2000.0)), check_counts=False)
    assert set(table["expression_pattern"]) <= {"outliers", "undetermined"}
    assert table["expression_cv"].isna().all()


@compiled
@pytest.mark.parametrize(
    ("sampler", "true_cv"), [(sim.gamma(0.25), 0.5), (sim.gamma(4), 2), (sim.point_gamma(0.8, 0), 2)]
)
def test_cv_interval_covers_the_simulated_cv(sampler, true_cv):
    table = fit_simulated_genes(sampler, np.repeat([0.05, 0.5, 5], 60), n_genes=180, n_cells=400)
    is_covered = table["expression_cv_lower"].le(true_cv) & table["expression_cv_upper"].ge(true_cv)
    assert is_covered.to_numpy().reshape(3, -1).mean(axis=1).min() >= 0.9
    assert (table["expression_cv_upper"] / table["expression_cv_lower"])[-60:].median() < 2.5


def test_cv_is_missing_where_the_counts_cannot_estimate_it(pattern_adata):
    cv = pattern_adata.var.filter(like="expression_cv")
    assert cv.index[cv["expression_cv"].isna()].tolist() == ["rare"]
    assert cv.loc["rare", "expression_cv_lower"] == 0
    assert cv.loc["rare", "expression_cv_upper"] > 1
    assert cv.loc["flat", "expression_cv_upper"] < 0.25


def test_log_plot_and_report_state_the_fraction_beyond_gamma(caplog, tmp_path):
    with caplog.at_level("INFO", "sc_poisson"):
        scp.tl.compare_models(adata := simulate_patterns(), size_factors="s")
    # Of the eight genes, "on_off", "tail" and the three with outliers are not Gamma.
    expected = "62.5% need more than the negative binomial, and 25.0% without their outlier cells"
    assert expected in caplog.text
    assert expected in scp.pl.model_support(adata, show=False).get_title().replace("\n", " ")
    assert "62.5% (25.0%)" in [text.get_text() for text in scp.pl.model_support([adata] * 2, show=False)[-1].texts]
    write_report(
        adata, path := tmp_path / "report.html", source="", groupby=None, condition_key=None, gene_symbols=None
    )
    assert expected in path.read_text("utf-8")


def test_stored_pattern_codes_are_stable(pattern_adata):
    released = ["two_populations", "outliers", "long_tail", "steady", "graded", "undetermined"]
    assert pattern_adata.var["expression_pattern"].cat.categories[:6].tolist() == released


@compiled
def test_steady_call_is_calibrated_at_the_boundary():
    rng = np.random.default_rng(0)
    size_factors = sim.draw_size_factors(500, rng)
    table = fit_models(
        sim.make_adata(sim.draw_counts(sim.gamma(0.25**2), 3, 600, size_factors, rng), size_factors), check_counts=False
    )
    assert 0.02 < (table["expression_pattern"] == "steady").mean() < 0.08


def test_two_gamma_loglik_matches_scipy(pattern_adata):
    x = oracles.read_counts(pattern_adata, 0)
    s = pattern_adata.obs["s"].to_numpy()

    def compute_loss(parameters):
        off, on = (oracles.zinb_logpmf(x, s * np.exp(parameters[k]), np.exp(parameters[k + 1])) for k in (0, 2))
        return -np.logaddexp(off + special.log_expit(-parameters[4]), on + special.log_expit(parameters[4])).sum()

    bounds = [(None, None), (-12, np.log(0.5)), *[(None, None)] * 3]
    max_loglik = -optimize.minimize(compute_loss, [-8, -2, -5, -2, -1], bounds=bounds).fun
    g = scp.get.expression_model(pattern_adata, "on_off", "two_gamma")
    assert pattern_adata.var["loglik_two_gamma"]["on_off"] == pytest.approx(max_loglik, abs=0.02)
    assert oracles.loglik(g, x, s) == pytest.approx(max_loglik, abs=0.02)


def test_two_gamma_distribution_and_posterior_match_scipy(pattern_adata):
    g = scp.get.expression_model(pattern_adata, "on_off", "two_gamma")
    rng = np.random.default_rng(0)
    components = [stats.gamma(1 / phi, scale=mean * phi) for mean, phi in zip(g.lower, g.dispersions, strict=True)]
    grid = np.linspace(0, 2 * g.lower[1], 9)
    assert g.cdf(grid) == pytest.approx(g.weights @ [component.cdf(grid) for component in components])
    draws, other_draws = np.where(
        rng.random((2, 10**5)) < g.weights[0], *(component.rvs((2, 10**5), rng) for component in components)
    )
    assert g.gini() == pytest.approx(np.abs(draws - other_draws).mean() / (2 * draws.mean()), rel=0.02)
    scp.tl.posterior_mean(pattern_adata, model="two_gamma", target_sum=1)
    for x, s, posterior_mean in zip(
        oracles.read_counts(pattern_adata, 0)[:5],
        pattern_adata.obs["s"],
        pattern_adata.layers["posterior_mean"][:, 0],
        strict=False,
    ):
        mass, first_moment = (oracles.expect(g, function, x, s) for function in (np.ones_like, np.abs))
        assert posterior_mean == pytest.approx(first_moment / mass, rel=1e-3)


@compiled
def test_two_gamma_loglik_includes_measurement_dispersion():
    scp.tl.compare_models(adata := simulate_patterns()[:, :1].copy(), size_factors="s", measurement_dispersion=0.05)
    g = scp.get.expression_model(adata, 0, "two_gamma")
    expected = oracles.nb_measurement_loglik(g, oracles.read_counts(adata, 0), adata.obs["s"].to_numpy(), 0.05)
    assert adata.var["loglik_two_gamma"].iloc[0] == pytest.approx(expected, abs=0.02)


@compiled
def test_two_outliers_in_a_rare_gene_are_not_a_population(load_dataset):
    adata = load_dataset("pbmc3k")
    totals = sum_rows(adata)
    passes_qc = sum_rows(adata[:, adata.var_names.str.startswith("MT-")]) < 0.05 * totals
    gene = adata[passes_qc, ["RPUSD2"]].copy()  # its nonzero counts are 65 ones, 2, 39 and 48
    scp.tl.compare_models(gene, size_factors=totals[passes_qc])
    assert gene.var["expression_pattern"].tolist() == ["outliers"]
