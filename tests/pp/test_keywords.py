"""The effects of the preprocessing functions' parameters."""

import anndata as ad
import numpy as np
import pytest
from helpers import sum_rows, to_dense
from scipy import stats

import sc_poisson as scp


@pytest.fixture
def adata():
    rng = np.random.default_rng(0)
    return ad.AnnData(rng.poisson(4, (8, 30)), layers={"other": rng.poisson(2, (8, 30))})


def test_size_factors_are_the_totals_of_the_layer(adata):
    scp.pp.size_factors(adata)
    scp.pp.size_factors(adata, layer="other", key_added="k")
    np.testing.assert_array_equal(adata.obs["poisson_size_factor"], sum_rows(adata))
    np.testing.assert_array_equal(adata.obs["k_poisson_size_factor"], adata.layers["other"].sum(axis=1))
    assert adata.uns["k_poisson_size_factor"]["params"]["size_factors"] == "row sums of adata.layers['other']"


@pytest.mark.parametrize(("arguments", "fraction"), [((), 0.5), ((0.9,), 0.9)])
def test_the_training_layer_has_the_requested_fraction(adata, arguments, fraction):
    scp.pp.thin(adata, *arguments)
    assert stats.binomtest(int(adata.layers["train"].sum()), int(adata.X.sum()), fraction).pvalue > 0.01


def test_counts_are_recovered_from_the_layer(adata):
    counts = adata.layers["other"]
    adata.layers["other"] = np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True))
    scp.pp.recover_counts(adata, layer="other")
    np.testing.assert_array_equal(to_dense(adata.layers["counts"]), counts)


def test_counts_from_raw_follow_the_order_of_the_genes(adata):
    counts = adata.X
    adata.raw = ad.AnnData(np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True)))
    adata = adata[:, [20, 3, 11]].copy()
    adata.X = stats.zscore(adata.X)
    scp.pp.recover_counts(adata)
    np.testing.assert_array_equal(to_dense(adata.layers["counts"]), counts[:, [20, 3, 11]])
