"""`--gene-sets`, from the GMT file to gene_sets.csv."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import compiled

from sc_poisson._cli import main

OPTIONS = ["--compare", "arm", "--reference", "a", "--replicate-key", "donor", "--size-factors", "s", "--n-jobs", "1"]


@pytest.fixture
def input_path(tmp_path):
    """Eight donors, in which G0 to G2 differ threefold between the arms."""
    donor = np.repeat(np.arange(8), 8)
    obs = pd.DataFrame({"donor": donor, "arm": np.where(donor < 4, "a", "b"), "s": 1.0}).rename("cell{}".format)
    levels = np.tile(np.geomspace(3, 10, 20), (len(obs), 1))
    levels[donor >= 4, :3] *= 3
    var = pd.DataFrame(index=[f"G{index}" for index in range(20)])
    ad.AnnData(np.random.default_rng(0).poisson(levels), obs, var).write_h5ad(tmp_path / "in.h5ad")
    return tmp_path / "in.h5ad"


@compiled
def test_table_starts_with_the_changed_set(input_path, tmp_path, stub_figures, capsys):
    gmt_path = tmp_path / "sets.gmt"
    gmt_path.write_text("flat\tna\tG5\tG6\tG7\n=up\tna\tG0\tG1\tG2\tABSENT\n")
    arguments = [input_path, "-o", tmp_path / "out", *OPTIONS, "--models", "gamma", "--gene-sets", gmt_path]
    assert main(list(map(str, arguments))) == 0
    table = pd.read_csv(tmp_path / "out" / "gene_sets.csv")
    assert table["gene_set"].tolist() == ["'=up", "flat"]
    np.testing.assert_allclose(table["log2fc"], [np.log2(3), 0], atol=0.25)
    summary = capsys.readouterr().out
    assert "6 of the 7 genes" in summary
    assert "1 of 2 tested gene sets" in summary


def test_missing_file_names_the_option(input_path, tmp_path, assert_command_error):
    message = assert_command_error(input_path, *OPTIONS, "--gene-sets", tmp_path / "absent.gmt", parameter="gene_sets")
    assert "--gene-sets" in message
