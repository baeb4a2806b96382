"""The stored form of the design's coding."""

import anndata as ad
import numpy as np
import pytest
from helpers import round_trip

from sc_poisson._measurement.bias import Coding


@pytest.mark.parametrize("labels", [[], ["a", "b"]])
@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_coding_survives_a_round_trip_through_a_file(labels, suffix, tmp_path):
    centres = np.arange(len(labels) + 1.0)
    record = Coding(labels, centres, centres + 1).to_record()
    assert list(record) == ["batches", "centres", "scales"]
    adata = round_trip(ad.AnnData(np.ones((1, 1)), uns={"design": record}), tmp_path, suffix)
    coding = Coding.from_record(adata.uns["design"])
    assert coding.batch_labels == labels
    np.testing.assert_array_equal(coding.centres, centres)
    np.testing.assert_array_equal(coding.scales, centres + 1)
