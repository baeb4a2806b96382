"""Inferred size factors are the cells' totals over all genes, or the call raises InputError."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import simulate as sim
from helpers import assert_input_error, compiled, sum_rows
from numpy.random import default_rng
from scipy import sparse

import sc_poisson as scp
from sc_poisson._core.hints import Hint
from sc_poisson._measurement.row_sums import MAX_FEATURE_FRACTION
from sc_poisson._measurement.stored_totals import TotalsMismatch

pytestmark = compiled


def assert_cannot_infer(adata, *values):
    assert_input_error(adata, parameter="size_factors", hint=Hint.PASS_TOTALS, values=values)


def compute_size_factors(adata, **options):
    return scp.pp.size_factors(adata, copy=True, **options).obs["poisson_size_factor"].to_numpy()


def add_qc_metrics(adata):
    sc.pp.calculate_qc_metrics(adata, percent_top=None, out=False)
    return adata


def thin_counts(adata, fraction):
    adata.X.data = default_rng(0).binomial(adata.X.data.astype(int), fraction).astype(adata.X.dtype)
    return adata


def normalise_and_log(adata):
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    return adata


def append_columns(adata, values, names):
    extended = ad.AnnData(sparse.hstack([adata.X, sparse.csr_matrix(values)], "csr", "float32"), obs=adata.obs)
    extended.var_names = [*adata.var_names, *names]
    return extended


def append_antibodies(adata, name_format="CD{}"):
    return append_columns(
        adata, default_rng(0).geometric(1 / 900, (adata.n_obs, 8)), [name_format.format(k) for k in range(8)]
    )


@pytest.fixture(scope="module")
def _panel():
    return sim.simulate_tissue(200, 900)


@pytest.fixture
def panel(_panel):
    return _panel.copy()


@pytest.fixture(scope="module")
def _whole_transcriptome():
    return sim.simulate_tissue(100, 6000)


@pytest.fixture
def whole_transcriptome(_whole_transcriptome):
    return _whole_transcriptome.copy()


@pytest.mark.parametrize("name", ["total_counts", "n_counts", "nCount_RNA", "nUMI", "sum", "initial_size", "raw_sum"])
@pytest.mark.parametrize("n_genes", [3, 200])
def test_gene_subset_uses_the_stored_totals_of_any_tool(panel, name, n_genes):
    expected = sum_rows(panel)
    panel.obs[name] = expected
    np.testing.assert_array_equal(compute_size_factors(panel[:, :n_genes]), expected)


def test_qc_metrics_of_a_subset_do_not_override_earlier_totals(panel):
    expected = sum_rows(panel)
    panel.obs["nCount_RNA"] = expected
    np.testing.assert_array_equal(compute_size_factors(add_qc_metrics(panel[:, :200].copy())), expected)


@pytest.mark.parametrize("transform_raw", [lambda a: a, normalise_and_log], ids=["counts", "log-normalised"])
def test_gene_subset_uses_the_totals_of_raw(panel, transform_raw):
    expected = sum_rows(panel)
    panel.raw = transform_raw(panel.copy())
    subset = panel[:, 300:100:-1].copy()
    np.testing.assert_array_equal(compute_size_factors(subset), expected)
    assert_cannot_infer(thin_counts(subset, 0.5), panel.raw.n_vars)


def test_raw_may_have_its_names_in_a_column(panel):
    expected = sum_rows(panel)
    names = pd.DataFrame({"_index": panel.var_names}, np.arange(900).astype(str))
    panel.raw = ad.AnnData(panel.X.copy(), var=names)
    subset = normalise_and_log(panel)[:, [7, 2]].copy()
    scp.tl.compare_models(subset, models="point")
    np.testing.assert_allclose(subset.var["point_mean"], np.ravel(panel.raw.X[:, [7, 2]].sum(axis=0)) / expected.sum())


def test_totals_from_before_downsampling_are_not_used(panel, whole_transcriptome):
    for adata in (panel.copy(), whole_transcriptome.copy()):
        sc.pp.downsample_counts(add_qc_metrics(adata), counts_per_cell=int(np.median(sum_rows(adata))))
        np.testing.assert_array_equal(compute_size_factors(adata), sum_rows(adata))
    np.testing.assert_array_equal(
        compute_size_factors(thin_counts(add_qc_metrics(whole_transcriptome), 0.5)), sum_rows(whole_transcriptome)
    )
    panel.obs["n_counts"] = sum_rows(panel)
    assert_cannot_infer(thin_counts(panel.copy(), 0.5), TotalsMismatch.DOWNSAMPLED)
    assert_cannot_infer(thin_counts(add_qc_metrics(panel)[:, :300].copy(), 0.5), TotalsMismatch.DOWNSAMPLED)


def test_totals_with_antibodies_are_not_used(panel, whole_transcriptome):
    np.testing.assert_array_equal(
        compute_size_factors(add_qc_metrics(append_antibodies(whole_transcriptome))[:, :-8]),
        sum_rows(whole_transcriptome),
    )
    genes_only = add_qc_metrics(append_antibodies(panel))[:, :-8].copy()
    assert_cannot_infer(genes_only, TotalsMismatch.ABUNDANT_FEATURES)
    del genes_only.obs["n_genes_by_counts"]
    assert_cannot_infer(genes_only, TotalsMismatch.NOT_PROPORTIONAL)


@pytest.mark.parametrize("column", ["feature_types", "feature_type"])
@pytest.mark.parametrize(
    ("gene_type", "non_gene_type"),
    [("Gene Expression", "Custom"), ("protein_coding", "Antibody Capture"), ("GEX", "ADT")],
)
def test_non_gene_features_are_detected_by_type(panel, column, gene_type, non_gene_type):
    multimodal = add_qc_metrics(append_antibodies(panel))
    multimodal.var[column] = [gene_type] * 900 + [non_gene_type] * 8
    np.testing.assert_array_equal(compute_size_factors(multimodal), sum_rows(panel))


@pytest.mark.parametrize("name_format", ["CD{}_TotalSeqB", "ADT-CD{}", "HTO{}", "chr1:{}00-900", "__not_aligned{}"])
def test_non_gene_features_are_detected_by_name(panel, name_format):
    np.testing.assert_array_equal(compute_size_factors(append_antibodies(panel, name_format)), sum_rows(panel))


def test_biotypes_are_all_genes(panel):
    panel.var["feature_type"] = np.resize(["protein_coding", "lncRNA", "gene", "mRNA"], 900)
    np.testing.assert_array_equal(compute_size_factors(panel), sum_rows(panel))


def test_velocity_layer_has_layer_specific_size_factors(panel):
    panel.layers["spliced"] = thin_counts(add_qc_metrics(panel).copy(), 0.7).X
    expected = np.ravel(panel.layers["spliced"].sum(axis=1))
    np.testing.assert_array_equal(compute_size_factors(panel, layer="spliced"), expected)
    panel.obs["initial_size_spliced"] = expected
    np.testing.assert_array_equal(compute_size_factors(panel[:, :5], layer="spliced"), expected)


def test_row_sums_that_are_not_cell_totals_raise(panel):
    assert_cannot_infer(panel[:, :12].copy(), 12)
    assert_cannot_infer(append_columns(panel, np.arange(200)[:, None], ["row_id"]), "row_id", panel.n_obs)
    assert_cannot_infer(append_columns(panel, np.full((200, 1), 9e3), ["constant"]), "constant", MAX_FEATURE_FRACTION)
    gene_table = sc.pp.highly_variable_genes(normalise_and_log(panel.copy()), n_top_genes=150, out=True)
    panel.var["dispersions_norm"] = gene_table["dispersions_norm"]
    np.testing.assert_array_equal(compute_size_factors(panel), sum_rows(panel))
    assert_cannot_infer(panel[:, gene_table["highly_variable"]].copy(), "dispersions_norm")
    sc.pp.filter_cells(panel, min_genes=1)
    assert_cannot_infer(panel[:, :200].copy(), "n_genes")
    panel.obs["n_counts"] = np.where(np.arange(200) < 100, sum_rows(panel), np.nan)
    assert_cannot_infer(panel[:, :600].copy(), TotalsMismatch.BELOW_ROW_SUMS)


@pytest.mark.parametrize(
    "transform", [lambda t: t + 0.5, lambda t: t // 9, lambda t: t * 0 + 1e4, lambda t: t.astype(str)]
)
def test_columns_without_additional_molecules_are_ignored(panel, transform):
    panel.obs["n_counts"] = transform(sum_rows(panel))
    np.testing.assert_array_equal(compute_size_factors(panel), sum_rows(panel))


@pytest.mark.parametrize("name", ["pbmc3k", "kang_bcells", "onek1k"])
def test_size_factors_of_real_data_are_unchanged_by_the_scanpy_workflow(load_dataset, name):
    adata = load_dataset(name)[:1000].copy()
    adata.X = adata.X.astype("float32")
    expected = sum_rows(adata)
    adata.layers["counts"] = add_qc_metrics(adata).X.copy()
    for step in (
        lambda a: sc.pp.filter_genes(a, min_cells=3),
        normalise_and_log,
        lambda a: sc.pp.highly_variable_genes(a, n_top_genes=500, subset=True),
        sc.pp.scale,
    ):
        step(adata)
        np.testing.assert_array_equal(compute_size_factors(adata), expected)
