"""Counts are recovered exactly from normalised values, or the call raises InputError."""

import anndata as ad
import dask.array as da
import numpy as np
import pytest
import scanpy as sc
import simulate as sim
from helpers import assert_input_error, to_dense
from scipy import sparse

import sc_poisson as scp
from sc_poisson._core.hints import Hint
from sc_poisson._counts.recovery import RecoveryFailure


@pytest.fixture(scope="module")
def counts():
    rng = np.random.default_rng(0)
    counts = sim.draw_counts(sim.gamma(1), np.geomspace(0.1, 300, 60), 60, sim.draw_size_factors(50, rng), rng)
    counts[0] = 0
    counts[1, counts[1] == 1] = 2
    return counts


def make_normalised_adata(counts, target_sum=1e4, log_base=np.e, convert=sparse.csr_matrix):
    values = counts * (1 if target_sum is None else target_sum / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    return ad.AnnData(convert((values if log_base is None else np.log1p(values) / np.log(log_base)).astype(np.float32)))


def assert_recovery_error(adata, *values, hint=None):
    assert_input_error(adata, scp.pp.recover_counts, hint=hint, values=values)


@pytest.mark.parametrize(
    "convert", [np.array, sparse.csc_matrix, lambda x: da.from_array(x, (20, 25))], ids=["dense", "csc", "dask"]
)
@pytest.mark.parametrize(
    ("target_sum", "log_base"), [(1e4, None), (1e4, np.e), (1e6, 2), (1, None), (None, np.e), (None, None), (500, 10)]
)
def test_counts_are_recovered_exactly(counts, target_sum, log_base, convert):
    adata = make_normalised_adata(counts, target_sum, log_base, convert)
    scp.pp.recover_counts(adata)
    np.testing.assert_array_equal(to_dense(adata.layers["counts"]), counts)


def test_raw_provides_the_counts_and_the_totals_over_all_genes(counts):
    adata = make_normalised_adata(counts)
    adata.raw = adata
    adata = adata[:, ::3].copy()
    sc.pp.scale(adata)
    scp.pp.recover_counts(adata)
    scp.pp.size_factors(adata)
    np.testing.assert_array_equal(to_dense(adata.layers["counts"]), counts[:, ::3])
    np.testing.assert_array_equal(adata.obs["poisson_size_factor"], counts.sum(axis=1))


def test_cell_with_few_values_requires_its_total(counts):
    counts = counts.copy()
    counts[2] = 6 * (np.arange(60) < 2)
    adata = make_normalised_adata(counts)
    assert_recovery_error(adata, "2", RecoveryFailure.TOO_FEW_VALUES, hint=Hint.STORE_TOTALS)
    adata.obs["total_counts"] = counts.sum(axis=1)
    scp.pp.recover_counts(adata)
    np.testing.assert_array_equal(to_dense(adata.layers["counts"]), counts)


def test_unrecoverable_values_raise(counts):
    adata = make_normalised_adata(counts, convert=np.array)
    for zero_center, failure in ((True, RecoveryFailure.NOT_POSITIVE), (False, RecoveryFailure.NOT_INTEGER)):
        scaled = adata.copy()
        sc.pp.scale(scaled, zero_center=zero_center)
        assert_recovery_error(scaled, failure)
    adata.X[30] **= 1.1
    assert_recovery_error(adata, "30", RecoveryFailure.NOT_INTEGER)


def test_existing_counts_are_not_overwritten(counts):
    adata = make_normalised_adata(counts)
    adata.layers["counts"] = counts + 1
    assert_recovery_error(adata, hint=Hint.KEEP_EXISTING_COUNTS)
    for _ in range(2):
        scp.pp.recover_counts(adata, key_added="new")
    np.testing.assert_array_equal(to_dense(adata.layers["new_counts"]), counts)


@pytest.mark.parametrize("log_base", [None, np.e])
@pytest.mark.parametrize(
    "round_values",
    [*(lambda v, d=d: v.round(d) for d in (0, 1, 2, 3)), np.float16, np.vectorize(lambda v: float(f"{v:.4g}"))],
    ids=["integers", "1 decimal", "2 decimals", "3 decimals", "float16", "4 digits"],
)
def test_rounded_values_give_the_exact_counts_or_raise(counts, log_base, round_values):
    are_exact = []
    for matrix in (np.minimum(counts, 12), counts):
        for cells in np.split(matrix[2:], 8):
            adata = make_normalised_adata(
                cells, log_base=log_base, convert=lambda values: round_values(values).astype(np.float32)
            )
            try:
                scp.pp.recover_counts(adata)
            except ValueError:
                continue
            are_exact.append(np.array_equal(to_dense(adata.layers["counts"]), cells) or (adata.X == 1).any())
    assert all(are_exact)
    assert len(are_exact) >= (1 if log_base is None else 0)


def test_three_decimals_of_a_logarithm_determine_low_counts(counts):
    low_counts = np.minimum(counts, 60)
    adata = make_normalised_adata(low_counts, convert=lambda values: values.round(3))
    scp.pp.recover_counts(adata)
    np.testing.assert_array_equal(to_dense(adata.layers["counts"]), low_counts)


def test_counts_in_raw_are_not_shadowed_and_estimates_are_not_overwritten(counts):
    adata = make_normalised_adata(counts, convert=np.array)
    adata.raw = ad.AnnData(counts)
    adata.X[:, :10] = 0
    assert_recovery_error(adata, "adata.raw", hint=Hint.KEEP_EXISTING_COUNTS)
    adata = make_normalised_adata(counts)
    adata.layers["counts"] = counts * np.random.default_rng(0).uniform(0.9, 1, counts.shape)
    assert_recovery_error(adata, hint=Hint.KEEP_EXISTING_COUNTS)


def test_pbmc_small_equals_the_recovered_counts():
    reduced = sc.datasets.pbmc68k_reduced()
    small = scp.datasets.pbmc_small()
    adata = ad.AnnData(reduced.raw.X, obs=reduced.obs)
    scp.pp.recover_counts(adata)
    np.testing.assert_array_equal(to_dense(adata.layers["counts"]), to_dense(small.X))
    assert 0.15 < small.X.sum() / small.obs["n_counts"].sum() < 0.25
