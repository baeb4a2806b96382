"""The heat map of correlations."""

import numpy as np
import pytest
import simulate as sim
from helpers import raises_input_error

import sc_poisson as scp

MODULES = np.array([0, 1, 0, -1] * 15)  # -1 is independent


@pytest.fixture(scope="module")
def adata():
    """A large module with a correlation of 0.9, a smaller one with 0.7, and independent genes."""
    rng = np.random.default_rng(0)
    correlations = np.array([0.9, 0.7, 0.001])[MODULES]
    shared = rng.gamma([0.9, 0.7, 0.001], size=(400, 3))[:, MODULES]
    adata = sim.make_adata(rng.poisson(5 * (shared + rng.gamma(1 - correlations, size=shared.shape))), np.ones(400))
    adata.var_names = [f"$g_{index}^$" for index in range(len(MODULES))]  # invalid as mathtext
    scp.tl.correlate_genes(adata, size_factors="s")
    return adata


def get_drawn_genes(adata, ax):
    return adata.var_names.get_indexer([label.get_text().replace("\\", "") for label in ax.get_yticklabels()])


@pytest.mark.parametrize("value", ["shrunk", "unshrunk"])
def test_heat_map_has_the_stored_values_in_cluster_order(adata, value):
    ax = scp.pl.correlations(adata, [0, 1, 2, 5, 4, 9], value=value, show=False)
    ax.figure.draw_without_rendering()
    genes = get_drawn_genes(adata, ax)
    assert sorted(genes) == [0, 1, 2, 4, 5, 9]
    assert np.count_nonzero(np.diff(MODULES[genes])) == 1
    np.testing.assert_array_equal(ax.images[0].get_array(), scp.get.correlations(adata, genes, value=value))


def test_default_genes_represent_each_module(adata):
    genes = get_drawn_genes(adata, scp.pl.correlations(adata, n_top=16, show=False))
    assert sorted(MODULES[genes]) == [0] * 8 + [1] * 8


def test_single_gene_is_drawn_with_its_partners(adata):
    genes = get_drawn_genes(adata, scp.pl.correlations(adata, 5, n_top=6, show=False))
    assert 5 in genes
    assert MODULES[genes].tolist() == [1] * 6


def test_pvalues_cannot_be_drawn(adata):
    with raises_input_error("value"):
        scp.pl.correlations(adata, value="pval")
