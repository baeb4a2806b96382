"""Integers that are not the UMI counts of cells raise InputError, and real counts never do."""

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
import simulate as sim
from helpers import assert_input_error, compiled, raises_input_error, sum_rows
from numpy.random import default_rng
from scipy import sparse

import sc_poisson as scp
from sc_poisson._core.hints import Hint
from sc_poisson._counts.values import ValueKind
from sc_poisson._measurement import count_validation

pytestmark = compiled


@pytest.fixture(scope="module")
def _tissue():
    return sim.simulate_tissue(1200, 900)


@pytest.fixture
def tissue(_tissue):
    return _tissue.copy()


def simulate_reads(adata):
    adata.X.data += default_rng(0).negative_binomial(adata.X.data, 0.1)
    return adata


def normalise_to_cpm(adata):
    sc.pp.normalize_total(adata, target_sum=1e6)
    return adata


def round_values(adata):
    adata.X.data = np.rint(adata.X.data)
    return adata


def apply_to_last_cells(transform):
    return lambda adata: ad.concat([adata[:1100], transform(adata[1100:].copy())])


def correct_for_depth(adata):
    totals = sum_rows(adata)
    adata.obs["nCount_RNA"] = totals
    adata.X = sparse.csr_matrix(default_rng(0).poisson(adata.X.toarray() * (np.median(totals) / totals)[:, None]))
    return adata


def append_empty_droplets(adata):
    profile = np.ravel(adata.X.sum(axis=0, dtype=float))
    empty = default_rng(0).multinomial(default_rng(0).geometric(0.2, 3000), profile / profile.sum())
    return ad.AnnData(sparse.vstack([adata.X, sparse.csr_matrix(empty)], "csr"))


def set_barcode_var_names(adata):
    adata.var_names = ["".join(letters) + "-1" for letters in default_rng(0).choice(list("ACGT"), (adata.n_vars, 16))]
    return adata


def round_cpm(adata):
    return round_values(normalise_to_cpm(adata))


# By name: a transform of valid counts, and the hint and values of its error.
NON_UMI_CASES = {
    "reads": (simulate_reads, Hint.LOAD_UMI_COUNTS, []),
    "rounded CPM": (round_cpm, Hint.LOAD_UMI_COUNTS, [count_validation.MIN_SUBSET_SINGLETON_FRACTION]),
    "reads in some cells": (
        apply_to_last_cells(round_cpm),
        Hint.LOAD_UMI_COUNTS,
        ["11", count_validation.MIN_CELL_SINGLETON_FRACTION],
    ),
    "depth correction": (correct_for_depth, Hint.LOAD_UNCORRECTED_COUNTS, ["nCount_RNA"]),
    "transposed": (lambda a: ad.AnnData(a.X.T.tocsr()), Hint.TRANSPOSE, [count_validation.LOG_TOTAL_SD_THRESHOLD]),
    "barcodes": (set_barcode_var_names, Hint.TRANSPOSE, ["-1"]),
    "empty droplets": (append_empty_droplets, Hint.FILTER_EMPTY_DROPLETS, []),
}


@pytest.mark.parametrize("case", NON_UMI_CASES)
def test_non_umi_integers_raise_unless_check_counts_is_false(tissue, case):
    transform, hint, values = NON_UMI_CASES[case]
    adata = transform(tissue)
    for expected_hint in (hint, Hint.SKIP_COUNT_CHECKS):
        assert_input_error(adata, hint=expected_hint, values=values)
    scp.tl.compare_models(adata, models="point", size_factors=sum_rows(adata), check_counts=False)
    np.testing.assert_allclose(adata.var["point_mean"], np.ravel(adata.X.sum(axis=0)) / adata.X.sum(), rtol=1e-5)


def test_counts_layer_is_used_if_x_contains_reads(tissue):
    expected = sum_rows(tissue)
    tissue.layers["counts"] = tissue.X.copy()
    scp.pp.size_factors(simulate_reads(tissue))
    np.testing.assert_array_equal(tissue.obs["poisson_size_factor"], expected)


def test_mask_obs_selects_the_cells_among_droplets(tissue):
    droplets = append_empty_droplets(tissue)
    scp.tl.compare_models(droplets, models="point", mask_obs=np.arange(droplets.n_obs) < tissue.n_obs)
    np.testing.assert_allclose(droplets.var["point_mean"], np.ravel(tissue.X.sum(axis=0)) / tissue.X.sum(), rtol=1e-5)


def normalise_to_tpm(adata):
    adata.X = adata.X.multiply(default_rng(0).lognormal(0, 0.7, adata.n_vars)).tocsr()
    return normalise_to_cpm(adata)[:, ::2].copy()


def normalise_and_log(adata):
    sc.pp.normalize_total(adata)
    return apply_log1p(adata)


def apply_log1p(adata):
    sc.pp.log1p(adata)
    return adata


def scale_without_centring(adata):
    sc.pp.scale(adata, zero_center=False)
    return adata


@pytest.mark.parametrize(
    ("transform", "kind"),
    [
        (normalise_to_tpm, ValueKind.TRANSFORMED),
        (lambda a: apply_log1p(normalise_to_tpm(a)), ValueKind.TRANSFORMED),
        (lambda a: scale_without_centring(normalise_and_log(a)), ValueKind.PARTLY_NORMALISED),
        (apply_to_last_cells(normalise_to_cpm), ValueKind.PARTLY_NORMALISED),
        (apply_to_last_cells(normalise_and_log), ValueKind.PARTLY_NORMALISED),
        (
            lambda a: ad.AnnData(sparse.csc_matrix(apply_to_last_cells(normalise_and_log)(a).to_df())),
            ValueKind.PARTLY_NORMALISED,
        ),
    ],
    ids=["TPM", "log TPM", "scaled", "partly CPM", "partly log", "partly log, CSC"],
)
def test_normalised_values_raise_despite_round_counts(tissue, transform, kind):
    assert_input_error(transform(tissue), hint=Hint.LOAD_RAW_COUNTS, values=[kind], round_counts=True)


@pytest.mark.parametrize(
    "offsets", [(0, 0, 0, 1 / 3, -0.4), np.linspace(-0.45, 0, 10_000)], ids=["multimapped", "ambient"]
)
def test_estimates_are_rounded(tissue, offsets):
    expected = sum_rows(tissue)
    tissue.X.data += default_rng(0).choice(offsets, tissue.X.nnz)
    scp.pp.size_factors(tissue, round_counts=True)
    np.testing.assert_array_equal(tissue.obs["poisson_size_factor"], expected)


@pytest.mark.parametrize("sparse_type", [sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("index", [-1, 10**6])
def test_out_of_bounds_sparse_indices_raise(tissue, sparse_type, index):
    tissue.X = sparse_type(tissue.X)
    tissue.X.indices[-1] = index
    for tool in (scp.tl.compare_models, scp.pp.recover_counts):
        with raises_input_error(values=[index]):
            tool(tissue)


def test_real_matrices_and_their_top_genes_are_valid(data_directory):
    paths = sorted(data_directory.glob("data/*.h5ad"))
    assert paths
    for adata in map(ad.read_h5ad, paths):
        expected = np.asarray(adata.obs.get("total_counts", sum_rows(adata)))
        scp.pp.size_factors(adata)
        np.testing.assert_array_equal(adata.obs["poisson_size_factor"], expected)
        top_genes = adata[:, np.argsort(-np.ravel(adata.X.sum(axis=0)))[:200]]
        for n_genes in (1, 20, 200):
            scp.tl.compare_models(top_genes[:, :n_genes].copy(), models="point", size_factors=expected)
