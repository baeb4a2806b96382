import numpy as np
import pytest
import scanpy as sc

import sc_poisson as scp


@pytest.mark.parametrize("preset", sc.Preset)
def test_counts_reproduce_scanpys_normalized_values_under_each_preset(preset):
    expected = sc.datasets.pbmc68k_reduced()
    with sc.settings.override(preset=preset):
        adata = scp.datasets.pbmc_small()
    normalized = np.log1p(1e4 * adata.X.toarray() / adata.obs[["n_counts"]].to_numpy())
    np.testing.assert_allclose(normalized, expected.raw.X.toarray(), atol=2e-3)
    np.testing.assert_array_equal(adata.obsm["X_umap"], expected.obsm["X_umap"])
