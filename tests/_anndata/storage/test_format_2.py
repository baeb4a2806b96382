"""A file saved in format 2 is read completely, and new results have every key of that format."""

from collections.abc import Mapping
from importlib.util import find_spec
from io import StringIO
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from formats.write_version_2 import AUTOENCODERS, fit_everything, read_everything, simulate_input
from helpers import compiled, round_trip

PATH = Path(__file__).parents[2] / "formats" / "version_2_every_kind.h5ad"

pytestmark = [compiled, pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")]


def list_keys(value, path=()):
    if isinstance(value, ad.AnnData):
        value = {name: getattr(value, name) for name in ("obs", "var", "obsm", "varm", "layers", "uns")}
    if not isinstance(value, Mapping | pd.DataFrame):
        return {path}
    return {path}.union(*(list_keys(value[key], (*path, str(key))) for key in value))


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_readers_return_the_saved_outputs(suffix, tmp_path):
    saved = ad.read_h5ad(PATH)
    expected = saved.uns.pop("expected")
    actual = read_everything(round_trip(saved, tmp_path, suffix))
    assert set(actual) >= set(expected)
    for name, saved_output in expected.items():
        if isinstance(saved_output, str):
            table, saved_table = (pd.read_csv(StringIO(text)) for text in (actual[name], saved_output))
            pd.testing.assert_frame_equal(table[saved_table.columns], saved_table, rtol=1e-5, obj=name)
        else:
            np.testing.assert_allclose(actual[name], saved_output, rtol=1e-3, atol=1e-6, err_msg=name)


def test_new_results_have_the_saved_keys(tmp_path):
    saved = ad.read_h5ad(PATH)
    del saved.uns["expected"]
    has_torch = find_spec("torch") is not None
    fit_everything(adata := simulate_input(), with_autoencoders=has_torch)
    skipped_prefixes = () if has_torch else tuple(AUTOENCODERS)
    expected = {path for path in list_keys(saved) if len(path) < 2 or not path[1].startswith(skipped_prefixes)}
    assert expected - list_keys(round_trip(adata, tmp_path, "h5ad")) == set()
