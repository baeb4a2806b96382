"""Row sums are refused as size factors at any gene count if genes were dropped, and accepted for real counts."""

import anndata as ad
import numpy as np
import pytest
import simulate as sim
from helpers import assert_input_error, compiled, sum_rows, to_dense
from numpy.random import default_rng
from scipy import sparse, stats

import sc_poisson as scp
from sc_poisson._core.hints import Hint
from sc_poisson._measurement import count_validation
from sc_poisson._measurement.stored_totals import TotalsMismatch

pytestmark = compiled


@pytest.fixture(scope="module")
def _tissue():
    adata = sim.simulate_tissue(150, 12_000)
    adata.var["dispersions_norm"] = default_rng(0).normal(size=adata.n_vars)
    return adata


@pytest.fixture
def tissue(_tissue):
    return _tissue.copy()


def assert_size_factors(adata, expected, **options):
    np.testing.assert_array_equal(scp.pp.size_factors(adata, copy=True, **options).obs["poisson_size_factor"], expected)


def assert_cannot_infer(adata, *values):
    assert_input_error(adata, scp.pp.size_factors, hint=Hint.PASS_TOTALS, values=values)


def append_column(adata, values):
    return sim.make_adata(np.column_stack([to_dense(adata.X), values]), 1)


@pytest.mark.parametrize("n_genes", [4000, 7000, 11_000])
def test_variable_genes_need_totals(tissue, n_genes):
    counts = to_dense(tissue.X)
    tissue.var["highly_variable"] = stats.rankdata(counts.mean(axis=0) - counts.var(axis=0), "ordinal") <= n_genes
    assert_size_factors(tissue, sum_rows(tissue))
    subset = tissue[:, tissue.var["highly_variable"]].copy()
    del subset.var["dispersions_norm"]
    assert_cannot_infer(subset, "highly_variable")
    subset.obs["n.umi"] = sum_rows(tissue)
    assert_size_factors(subset, sum_rows(tissue))


def test_panel_in_which_every_gene_is_variable_is_complete(tissue):
    panel = tissue[:, :3000].copy()
    panel.var["highly_variable"] = True
    assert_size_factors(panel, sum_rows(panel))
    panel.var["dispersions_norm"] += 1
    assert_cannot_infer(panel, "highly_variable")


def test_large_subset_raises_and_a_filter_for_rare_genes_does_not(tissue):
    n_detected = tissue.X.getnnz(axis=1)
    totals = np.append(np.nan, sum_rows(tissue)[1:])
    for name, values, evidence in [
        ("n_counts", totals, TotalsMismatch.BELOW_ROW_SUMS),
        ("n_genes", n_detected, "n_genes"),
    ]:
        adata = tissue.copy()
        adata.obs[name] = values
        assert_cannot_infer(adata[:, :6500].copy(), evidence)
        filtered = adata[:, adata.X.getnnz(axis=0) >= 10].copy()
        assert_size_factors(filtered, sum_rows(filtered))


def test_downsampling_explains_fewer_detected_genes(tissue):
    counts = to_dense(tissue.X).astype(int)
    rng = default_rng(0)
    downsampled = [rng.multivariate_hypergeometric(row, 500) for row in counts]
    assert_size_factors(sim.make_adata(downsampled, 1, n_genes=np.count_nonzero(counts, axis=1)), 500)


def test_large_subset_with_disproportionate_totals_raises(tissue):
    subset = tissue[:, :6000].copy()
    subset.obs["n_counts"] = sum_rows(subset) * np.resize([2, 4], subset.n_obs)
    assert_cannot_infer(subset, TotalsMismatch.NOT_PROPORTIONAL)


def test_dominant_column_is_accepted_only_if_it_varies_like_a_gene(tissue):
    adata = tissue[:, :2000].copy()
    totals = sum_rows(adata)
    rng = default_rng(0)
    for means in (3 * totals, 9 * totals * (np.arange(adata.n_obs) % 2)):
        red_cells = append_column(adata, rng.poisson(means))
        assert_size_factors(red_cells, sum_rows(red_cells))
    assert_cannot_infer(append_column(adata, rng.uniform(0, 9000, adata.n_obs)), "g2000")
    assert_cannot_infer(append_column(adata, totals), "g2000")


def test_rounded_normalised_values_raise_and_equal_depths_do_not():
    rng = default_rng(0)
    profile = rng.lognormal(0, 1.7, 4000)
    counts = rng.multinomial(8000, profile / profile.sum(), 200)
    assert_size_factors(ad.AnnData(counts), 8000)
    for scale, values in [(0.55, []), (1.3, [count_validation.HISTOGRAM_CELLS])]:
        rounded = ad.AnnData(np.rint(scale * counts))
        assert_input_error(rounded, scp.pp.size_factors, hint=Hint.LOAD_UMI_COUNTS, values=values)


@pytest.mark.parametrize(("axis", "name_format"), [("var", "ENSG{:011}"), ("obs", "ACGTACGTACGT-{}")])
def test_names_take_precedence_over_totals_for_the_orientation(axis, name_format):
    adata = ad.AnnData(default_rng(0).poisson(np.outer(np.geomspace(0.05, 10, 20), np.ones(50))))
    assert_input_error(adata, scp.pp.size_factors, hint=Hint.TRANSPOSE)
    frame = getattr(adata, axis)
    setattr(adata, f"{axis}_names", [name_format.format(index) for index in range(len(frame))])
    assert_size_factors(adata, sum_rows(adata))


@pytest.mark.parametrize("suffixes", [("", "-U", "-A"), ("_spliced", "_unspliced")])
def test_separate_columns_of_unspliced_counts_raise(tissue, suffixes):
    adata = tissue[:, :6000].copy()
    adata.var_names = [f"g{gene}{suffix}" for gene in range(6000 // len(suffixes)) for suffix in suffixes]
    assert_input_error(adata, scp.pp.size_factors, hint=Hint.SKIP_COUNT_CHECKS, values=[f"g0{suffixes[1]}"])


@pytest.mark.parametrize("n_genes", [30, 2000])
def test_molecule_shared_by_many_genes_is_an_estimate(tissue, n_genes):
    values = to_dense(tissue.X)[:20, :3000].astype(float)
    values[3, 300:] = 0
    expected = values.sum(axis=1)
    values[3, -n_genes:] = 1 / n_genes
    assert_size_factors(ad.AnnData(sparse.csr_matrix(values)), expected, round_counts=True)
