"""Each rule on size factors and UMI counts, on nearly minimal data, so that it also runs without the JIT."""

import anndata as ad
import numpy as np
import pytest
from helpers import assert_input_error, sum_rows, to_dense
from numpy.random import default_rng
from scipy import sparse

import sc_poisson as scp
from sc_poisson._core.hints import Hint
from sc_poisson._measurement import count_validation
from sc_poisson._measurement.count_metadata import WHOLE_TRANSCRIPTOME_GENES
from sc_poisson._measurement.row_sums import MAX_FEATURE_FRACTION
from sc_poisson._measurement.stored_totals import TotalsMismatch


def make_adata(counts, **obs):
    adata = ad.AnnData(sparse.csr_matrix(counts))
    adata.obs = adata.obs.assign(**obs)
    return adata


def compute_size_factors(adata, **options):
    return scp.pp.size_factors(adata, copy=True, **options).obs["poisson_size_factor"].to_numpy()


def assert_cannot_infer(adata, *values):
    assert_input_error(adata, scp.pp.size_factors, parameter="size_factors", hint=Hint.PASS_TOTALS, values=values)


def simulate_panel(n_cells=10, n_genes=32, mean=2):
    return default_rng(0).poisson(np.outer(np.linspace(0.5, 1.5, n_cells), np.full(n_genes, mean)))


def pad_to_whole_transcriptome(counts):
    return np.pad(counts, ((0, 0), (0, WHOLE_TRANSCRIPTOME_GENES)))


def test_largest_integer_totals_are_used():
    counts = simulate_panel()
    sums = counts.sum(axis=1)
    other_columns = {"total_counts": sums, "n_counts": 3 * sums, "sum": 9 * sums + 0.5, "library_size": 10_000}
    np.testing.assert_array_equal(
        compute_size_factors(make_adata(counts, nCount_RNA=5 * sums, **other_columns)), 5 * sums
    )


@pytest.mark.parametrize(("factor", "expected"), [(1.01, 1), (1.5, 1.5)])
def test_totals_of_estimates_must_clearly_exceed_the_rounded_sums(factor, expected):
    counts = simulate_panel()
    sums = counts.sum(axis=1)
    adata = make_adata(
        counts + (counts > 0) * default_rng(0).uniform(-0.4, 0.4, counts.shape), total_counts=factor * sums
    )
    np.testing.assert_array_equal(compute_size_factors(adata, round_counts=True), expected * sums)


def test_totals_from_before_capping_the_depth_are_ignored():
    totals = np.array([50, 70, 80, 120, 300])
    counts = default_rng(0).multinomial(np.minimum(totals, 80), np.full(30, 1 / 30))
    np.testing.assert_array_equal(compute_size_factors(make_adata(counts, total_counts=totals)), [50, 70, 80, 80, 80])


def test_totals_with_missing_values_or_abundant_features_raise():
    counts = simulate_panel()
    sums = counts.sum(axis=1)
    n_detected = (counts > 0).sum(axis=1)
    assert_cannot_infer(
        make_adata(counts, n_counts=np.where(np.arange(10) > 0, 2 * sums, np.nan)), TotalsMismatch.BELOW_ROW_SUMS
    )
    assert_cannot_infer(
        make_adata(counts, n_counts=sums + 5000, n_genes=n_detected + 1), TotalsMismatch.ABUNDANT_FEATURES
    )
    np.testing.assert_array_equal(
        compute_size_factors(make_adata(counts, n_counts=2 * sums, n_genes=2 * n_detected)), 2 * sums
    )


def test_totals_from_before_downsampling_raise():
    original = simulate_panel(50, 3, 100)
    totals = original.sum(axis=1)
    downsampled = default_rng(1).binomial(original, 0.5)
    assert_cannot_infer(make_adata(downsampled, n_counts=totals), TotalsMismatch.DOWNSAMPLED)
    assert_cannot_infer(
        make_adata(default_rng(0).multinomial(np.resize([60, 55], 50), [1 / 3] * 3), n_counts=totals),
        TotalsMismatch.DOWNSAMPLED,
    )
    # Downsampling cannot explain this many missing features.
    np.testing.assert_array_equal(compute_size_factors(make_adata(downsampled, n_counts=totals, n_genes=20)), totals)


def test_gene_metrics_detect_downsampling_unless_cells_were_removed():
    original = simulate_panel(10, 3, 100)
    adata = make_adata(original // 2, total_counts=original.sum(axis=1))
    adata.var = adata.var.assign(total_counts=original.sum(axis=0), mean_counts=original.mean(axis=0))
    assert_cannot_infer(adata, TotalsMismatch.DOWNSAMPLED)
    np.testing.assert_array_equal(compute_size_factors(adata[:9]), original[:9].sum(axis=1))


def test_totals_must_be_proportional_to_the_row_sums():
    counts = simulate_panel(8, 100, 1)
    sums = counts.sum(axis=1)
    assert_cannot_infer(make_adata(counts, n_counts=5 * sums[::-1]), TotalsMismatch.NOT_PROPORTIONAL)
    np.testing.assert_array_equal(compute_size_factors(make_adata(counts, n_counts=5 * sums)), 5 * sums)
    for totals, expected in ((5 * sums, 5 * sums), (5 * sums[::-1], sums)):
        np.testing.assert_array_equal(
            compute_size_factors(make_adata(pad_to_whole_transcriptome(counts), n_counts=totals)), expected
        )


def test_raw_provides_the_totals_only_if_it_contains_the_counts():
    counts = simulate_panel()
    adata = make_adata(counts)
    adata.raw = make_adata(np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True)))
    subset = adata[:, [5, 2]].copy()
    np.testing.assert_array_equal(compute_size_factors(subset), counts.sum(axis=1))
    subset.X = subset.X * 2
    assert_cannot_infer(subset, adata.raw.n_vars)
    adata.raw = make_adata(default_rng(0).normal(size=counts.shape))
    assert_cannot_infer(adata[:, :31].copy(), adata.raw.n_vars)
    adata.raw = make_adata(counts)
    renamed = adata[:, [5, 2]].copy()
    renamed.var_names = ["a", "b"]
    np.testing.assert_array_equal(compute_size_factors(renamed), counts.sum(axis=1))


def test_row_sums_of_a_gene_subset_raise():
    counts = simulate_panel()
    assert_cannot_infer(make_adata(counts[:, :29]), 29)
    assert_cannot_infer(make_adata(simulate_panel(mean=0.2)), 32)
    assert_cannot_infer(make_adata(counts, n_genes=100), "n_genes")
    assert_cannot_infer(make_adata(np.column_stack([counts, 2 * counts.sum(axis=1)])), "32", MAX_FEATURE_FRACTION)
    adata = make_adata(counts)
    adata.var["variances_norm"] = np.linspace(1.1, 3, 32)
    assert_cannot_infer(adata, "variances_norm")
    adata.var["variances_norm"] -= 0.2
    np.testing.assert_array_equal(compute_size_factors(adata), sum_rows(adata))


def make_rare_gene_counts():
    """Return 60 cells x 50 genes, where each gene has a count of 1 in 5 cells."""
    return (np.subtract.outer(np.arange(60), np.arange(50)) % 12 == 0).astype(int)


def make_reads_in_one_cell():
    counts = np.hstack([np.ones((3, 100), int), np.zeros((3, 150), int)])
    counts[1] *= 7
    adata = make_adata(counts)
    adata.obs_names = ["first", "second", "third"]
    return adata


def make_transposed():
    return make_adata(default_rng(0).poisson(np.outer(np.geomspace(0.05, 10, 20), np.ones(50))))


def make_empty_droplets():
    return make_adata(np.vstack([simulate_panel(3, mean=20), np.eye(9, 32, dtype=int)]))


def make_sctransform_output():
    counts = simulate_panel()
    sums = counts.sum(axis=1)
    return make_adata(counts, nCount_SCT=sums, nCount_RNA=sums + 1)


# By name: a factory of the AnnData, and the hint and values of its error.
NON_UMI_CASES = {
    "reads": (
        lambda: make_adata(7 * make_rare_gene_counts()),
        Hint.LOAD_UMI_COUNTS,
        [0.0, count_validation.MIN_SUBSET_SINGLETON_FRACTION],
    ),
    "reads in one cell": (make_reads_in_one_cell, Hint.LOAD_UMI_COUNTS, [1, "second"]),
    "depth correction": (
        lambda: make_adata(simulate_panel(), nUMI=np.rint(np.geomspace(8, 500, 10))),
        Hint.LOAD_UNCORRECTED_COUNTS,
        ["nUMI"],
    ),
    "SCTransform": (make_sctransform_output, Hint.LOAD_UNCORRECTED_COUNTS, ["nCount_SCT"]),
    "transposed": (make_transposed, Hint.TRANSPOSE, [count_validation.LOG_TOTAL_SD_THRESHOLD]),
    "empty droplets": (make_empty_droplets, Hint.FILTER_EMPTY_DROPLETS, [1]),
}


@pytest.mark.parametrize("case", NON_UMI_CASES)
def test_non_umi_integers_raise_unless_check_counts_is_false(case):
    make_input, hint, values = NON_UMI_CASES[case]
    adata = make_input()
    for expected_hint in (hint, Hint.SKIP_COUNT_CHECKS):
        assert_input_error(adata, hint=expected_hint, values=values, models="point", size_factors=sum_rows(adata))
    scp.tl.compare_models(adata, models="point", size_factors=sum_rows(adata), check_counts=False)
    np.testing.assert_allclose(adata.var["point_mean"], to_dense(adata.X).sum(axis=0) / adata.X.sum())


def test_empty_droplets_of_a_whole_transcriptome_raise_with_any_size_factors():
    adata = make_adata(pad_to_whole_transcriptome(to_dense(make_empty_droplets().X)))
    assert_input_error(adata, hint=Hint.FILTER_EMPTY_DROPLETS, size_factors=np.ones(adata.n_obs))


def test_singletons_of_rare_genes_and_barcodes_on_both_axes_are_valid():
    adata = make_adata(make_rare_gene_counts(), total_counts=np.arange(100, 160))
    adata.obs_names, adata.var_names = (names + "-ACGTACGTACGT" for names in (adata.obs_names, adata.var_names))
    np.testing.assert_array_equal(compute_size_factors(adata), np.arange(100, 160))
