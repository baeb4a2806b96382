"""Every representation of the same counts gives the same fit, or an InputError that identifies the cause."""

import logging

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import simulate as sim
from helpers import assert_input_error, assert_same_fit, compiled, fit_models, raises_input_error, to_dense
from scipy import sparse

import sc_poisson as scp
from sc_poisson._anndata.inputs import metadata
from sc_poisson._core import limits
from sc_poisson._core.hints import Hint
from sc_poisson._counts.values import ValueKind


def fit_gamma(adata, **options):
    return fit_models(adata, **{"size_factors": None, "models": "gamma", **options})


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    return sim.draw_counts(sim.gamma(0.5), np.geomspace(0.3, 5, 30), 30, sim.draw_size_factors(40, rng), rng)


@pytest.fixture(scope="module")
def expected_table(counts):
    return fit_gamma(ad.AnnData(sparse.csr_matrix(counts)))


@pytest.fixture
def adata(counts):
    return ad.AnnData(sparse.csr_matrix(counts.astype(np.float32)))


def make_noncanonical(counts, sparse_type):
    """Split every count into two duplicate entries, shuffle the entries of each row, and add explicit zeros."""
    n_rows, n_columns = counts.shape
    order = np.random.default_rng(0).permutation(2 * n_columns)
    halves = np.hstack([counts // 2, counts - counts // 2])[:, order]
    indices = np.tile(order % n_columns, n_rows)
    indptr = np.arange(n_rows + 1) * 2 * n_columns
    matrix = sparse_type((halves.ravel(), indices, indptr), shape=counts.shape)
    matrix.indptr = matrix.indptr.astype(np.int64)
    return matrix


def set_read_only(matrix):
    for array in (matrix.data, matrix.indices, matrix.indptr) if sparse.issparse(matrix) else (matrix,):
        array.flags.writeable = False
    return matrix


CONVERTERS = {
    **{dtype: lambda x, dtype=dtype: x.astype(dtype) for dtype in ("uint8", "int16", "uint64", "float16", "float32")},
    **{name: getattr(sparse, name) for name in ("csr_array", "csc_array", "csc_matrix")},
    "fortran": np.asfortranarray,
    "noncanonical csr": lambda x: make_noncanonical(x, sparse.csr_matrix),
    "noncanonical csc": lambda x: make_noncanonical(x.T, sparse.csr_array).T,
    "rounding errors": lambda x: x * (1 + 1e-9),
    "int32 csc": lambda x: sparse.csc_matrix(x.astype(np.int32)),
}


@pytest.mark.parametrize("array_type", CONVERTERS)
def test_every_array_type_gives_the_same_fit(counts, expected_table, array_type):
    adata = ad.AnnData(CONVERTERS[array_type](counts))
    set_read_only(adata.X)
    assert_same_fit(fit_gamma(adata), expected_table, atol=1e-9)
    scp.tl.posterior_mean(adata, model="gamma")
    np.testing.assert_allclose(to_dense(adata.X), counts)


def test_sums_are_exact_beyond_float32():
    adata = ad.AnnData(np.array([[2**19] * 32 + [1, 1, 1]], dtype=np.float32))
    scp.pp.size_factors(adata)
    assert adata.obs["poisson_size_factor"].iloc[0] == 2**24 + 3


@compiled
@pytest.mark.parametrize("source", ["layers/counts", "raw"])
def test_fit_is_unchanged_by_each_step_of_the_scanpy_workflow(adata, expected_table, source, caplog):
    caplog.set_level(logging.INFO, "sc_poisson")
    if source == "raw":
        adata.raw = adata.copy()
    else:
        adata.layers["counts"] = adata.X.copy()
    sc.pp.calculate_qc_metrics(adata, percent_top=None, out=False)
    steps = [
        sc.pp.normalize_total,
        sc.pp.log1p,
        lambda a: sc.pp.highly_variable_genes(a, n_top_genes=12, subset=True, n_bins=2),
        lambda a: sc.pp.regress_out(a, "total_counts"),
        sc.pp.scale,
        lambda a: sc.pp.pca(a, 3),
    ]
    for step in steps:
        step(adata)
        assert_same_fit(fit_gamma(adata), expected_table.iloc[adata.var_names.astype(int)], atol=1e-9)
    assert adata.uns["compare_models"]["params"]["counts"] == source
    assert "using the counts in adata." + source.split("/")[0] in caplog.text


@compiled
def test_a_fit_finds_its_counts_after_normalisation(adata):
    fit_gamma(adata)
    expected = scp.tl.posterior_mean(adata, model="gamma", copy=True).layers["posterior_mean"]
    adata.layers["counts"] = adata.X.copy()
    sc.pp.normalize_total(adata)
    scp.tl.posterior_mean(adata, model="gamma")
    np.testing.assert_array_equal(adata.layers["posterior_mean"], expected)


@pytest.mark.parametrize(
    ("steps", "kind", "hint"),
    [
        ([sc.pp.normalize_total], ValueKind.NORMALISED, Hint.RECOVER_COUNTS),
        ([sc.pp.normalize_total, sc.pp.log1p], ValueKind.LOG_NORMALISED, Hint.RECOVER_COUNTS),
        ([sc.pp.log1p], ValueKind.LOG_NORMALISED, Hint.RECOVER_COUNTS),
        ([sc.pp.log1p, sc.pp.scale], ValueKind.SCALED, Hint.LOAD_RAW_COUNTS),
        ([sc.pp.normalize_total, sc.pp.log1p, sc.pp.sqrt], ValueKind.TRANSFORMED, Hint.LOAD_RAW_COUNTS),
    ],
)
def test_transformed_values_raise(counts, steps, kind, hint):
    adata = ad.AnnData(counts.astype(np.float32))
    adata.layers["spliced"] = adata.X.copy()
    for step in steps:
        step(adata)
    adata.layers["counts"] = adata.X.copy()
    sources = ["adata.X", "adata.layers['counts']"]
    assert_input_error(adata, parameter="layer", hint=hint, values=[kind, *sources, "'spliced'"])
    assert_input_error(adata, parameter="layer", hint=hint, values=[kind], layer="counts", round_counts=True)


def test_fractional_estimates_require_round_counts(counts, expected_table):
    adata = ad.AnnData(counts + (counts > 0) * np.random.default_rng(0).uniform(-0.4, 0.4, counts.shape))
    assert_input_error(adata, hint=Hint.ROUND_COUNTS, values=[ValueKind.FRACTIONAL])
    assert_same_fit(fit_gamma(adata, round_counts=True), expected_table, atol=1e-9)


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (-1, ValueKind.NEGATIVE),
        (np.nan, ValueKind.NOT_FINITE),
        (np.inf, ValueKind.NOT_FINITE),
        (1e6 + 1, ValueKind.TOO_LARGE),
    ],
)
@pytest.mark.parametrize("array_type", [np.array, sparse.csc_matrix])
def test_error_identifies_the_first_invalid_value(counts, value, kind, array_type):
    values = counts.astype(float)
    values[[3, 9], [7, 2]] = value
    adata = ad.AnnData(array_type(values))
    adata.obs_names = "cell" + adata.obs_names
    adata.var_names = "gene" + adata.var_names
    assert_input_error(adata, parameter="layer", values=[kind, "cell3", "gene7"])


def test_totals_come_from_raw_and_ignore_masks(adata, expected_table):
    gene_mask = np.arange(30) % 7 == 0
    assert_same_fit(fit_gamma(adata.copy(), mask_var=gene_mask), expected_table[gene_mask], atol=0)
    adata.raw = adata
    assert_same_fit(fit_gamma(adata[:, gene_mask].copy()), expected_table[gene_mask], atol=0)
    shuffled = adata[:, [5, 1, 3]].copy()
    sc.pp.log1p(shuffled)
    assert_same_fit(fit_gamma(shuffled), expected_table.iloc[[5, 1, 3]], atol=0)
    shuffled.var_names = ["a", "b", "c"]
    assert_input_error(shuffled, hint=Hint.COPY_RAW_TO_LAYER)


@pytest.mark.parametrize(("source", "expected_widths"), [("X", [3]), ("raw", [3, 30])])
def test_feature_masks_are_computed_once_and_only_for_matrices_in_use(adata, monkeypatch, source, expected_widths):
    widths = []

    def mock_expression_mask(annotated):
        widths.append(annotated.n_vars)
        return np.ones(annotated.n_vars, dtype=bool)

    monkeypatch.setattr(metadata, "get_expression_mask", mock_expression_mask)
    adata.raw = adata
    subset = adata[:, :3].copy()
    if source == "raw":
        subset.X = -subset.X
    fit_gamma(subset, size_factors=np.ones(40) if source == "X" else None)
    assert widths == expected_widths


def test_antibodies_are_excluded(counts, expected_table):
    adata = ad.AnnData(np.hstack([counts, 50 * counts[:, -2:]]))
    adata.var["feature_types"] = ["Gene Expression"] * 30 + ["Antibody Capture"] * 2
    adata.obs["total_counts"] = adata.X.sum(axis=1)
    assert_same_fit(fit_gamma(adata), expected_table, atol=1e-9)
    assert adata.var["loglik_gamma"][30:].isna().all()
    with raises_input_error(values=["31"]):
        scp.get.expression_model(adata, 31)
    assert len(fit_gamma(adata, mask_var=np.ones(32, dtype=bool))) == 32


def test_empty_cells_are_excluded(counts, expected_table):
    adata = ad.AnnData(np.vstack([0 * counts[:3], counts]))
    adata.obs["kind"] = ["empty"] * 3 + ["cell"] * 40
    assert_same_fit(fit_gamma(adata), expected_table, atol=1e-9)
    assert set(fit_gamma(adata, groupby="kind")["group"]) == {"cell"}
    assert_input_error(adata[:3].copy(), hint=Hint.CHECK_CELL_SELECTION, values=[3])


def test_size_factors_may_have_any_scale_and_order(adata, counts):
    totals = pd.Series(counts.sum(axis=1), adata.obs_names)
    expected = fit_gamma(adata.copy(), size_factors=totals.to_numpy())
    for size_factors, scale in ((totals / 1e6, 1e6), (totals[::-1], 1), (adata.X.sum(axis=1), 1), (totals.tolist(), 1)):
        table = fit_gamma(adata, size_factors=size_factors)
        assert_same_fit(table, expected, atol=1e-6)
        np.testing.assert_allclose(table["gamma_mean"], scale * expected["gamma_mean"], rtol=1e-6)


@pytest.mark.parametrize(
    ("parameter", "argument", "values"),
    [
        ("size_factors", np.arange(40), [0.0]),
        ("size_factors", -np.ones(40), [-1.0]),
        ("size_factors", np.full(40, np.nan), ["nan"]),
        ("size_factors", np.geomspace(1e-13, 1, 40), [1e-13, 1e-12]),
        ("size_factors", np.ones(39), [40, "(39,)"]),
        ("size_factors", ["1"] * 40, ["str"]),
        ("size_factors", pd.Series(1.0, ["0"] * 40), ["'0', '1'"]),
        ("mask_var", np.arange(30), ["int64"]),
        ("mask_obs", np.zeros(40, dtype=bool), [40, "cells"]),
        ("layer", "spliced", ["spliced"]),
        ("models", ["zinb"], ["zinb"]),
        ("n_jobs", 0, [0]),
        ("key_added", "a/b", ["a/b"]),
    ],
)
def test_invalid_arguments_raise(adata, parameter, argument, values):
    assert_input_error(adata, parameter=parameter, values=values, **{parameter: argument})


@pytest.mark.parametrize("parameter", ["size_factors", "mask_obs", "groupby", "batch_key", "covariates"])
def test_missing_obs_column_error_has_the_parameter_that_named_it(adata, parameter):
    assert_input_error(adata, parameter=parameter, hint=Hint.ADD_OBS_COLUMN, values=["absent"], **{parameter: "absent"})


def test_input_without_a_count_matrix_raises(adata):
    assert_input_error(adata[:0].copy(), parameter="adata", values=["cells", "(0, 30)"])
    assert_input_error(adata[:, :0].copy(), parameter="adata", values=["genes", "(40, 0)"])
    assert_input_error(ad.AnnData(obs=adata.obs, var=adata.var), parameter="layer", values=["adata.X"])
    assert_input_error(ad.AnnData(np.array([["1"]])), parameter="layer", values=["adata.X", "U1"])
    with pytest.raises(TypeError, match="Expected an AnnData"):
        scp.tl.compare_models(adata.X)


def test_too_many_groups_or_terms_raise():
    n_cells = limits.MAX_GROUPS + 1
    indices = np.arange(n_cells)
    obs = pd.DataFrame({"id": indices, "many": indices % 400, "half": indices < n_cells / 2}, indices.astype(str))
    adata = ad.AnnData(np.ones((n_cells, 1)), obs=obs)
    assert_input_error(adata, parameter="groupby", hint=Hint.USE_CATEGORICAL_COLUMN, values=[10_000], groupby="id")
    assert_input_error(adata, values=[1_000], groupby="many", batch_key="half", size_factors=np.ones(n_cells))


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_genes_are_resolved_by_name_symbol_or_index(fitted_adata):
    fitted_adata.var["symbol"] = ["CD4", "CD8A", "CD8B", "MS4A1", "LYZ", "NKG7", "XIST"]
    fitted_adata.var_names = ["duplicate", "duplicate", *fitted_adata.var_names[2:]]
    assert (
        scp.get.expression_model(fitted_adata, "CD8A", gene_symbols="symbol").mean()
        == scp.get.expression_model(fitted_adata, 1).mean()
    )
    for gene, detail in (("duplicate", "[0, 1]"), ("LYZ", "symbol"), ("G2", "'g2'"), (7, fitted_adata.n_vars)):
        with raises_input_error(values=[gene, detail]):
            scp.get.expression_model(fitted_adata, gene)
    with raises_input_error("genes", values=["[]"]):
        scp.get.posterior(fitted_adata, [], model="gamma")
