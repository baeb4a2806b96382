"""The steps that every tool shares, and the order of imports below them."""

import ast
import logging
from pathlib import Path

import pytest
from helpers import assert_input_error
from public import make_small_adata

import sc_poisson as scp
from sc_poisson import _anndata

IMPORT_ORDER = ["inputs", "storage", "results", "tool_context"]


@pytest.mark.parametrize("key", ["a/b", 1])
@pytest.mark.parametrize(
    ("function", "parameter"),
    [(scp.pp.thin, "key_added"), (scp.tl.posterior_mean, "key_added"), (scp.tl.posterior_mean, "key")],
)
def test_an_invalid_key_raises_with_its_parameter(function, parameter, key):
    assert_input_error(make_small_adata(), function, parameter=parameter, values=[key], **{parameter: key})


def test_the_log_lists_the_written_slots(caplog):
    with caplog.at_level(logging.INFO, "sc_poisson"):
        scp.pp.size_factors(make_small_adata(), key_added="k")
    assert caplog.messages[-1].endswith("obs['k_poisson_size_factor'], uns['k_poisson_size_factor']")


def test_subpackages_import_only_from_earlier_ones():
    root = Path(_anndata.__file__).parent
    imports = set()
    for path in root.rglob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                imports.add((parts[0], node.module.partition(".")[0]))
    assert imports
    assert [pair for pair in imports if IMPORT_ORDER.index(pair[0]) < IMPORT_ORDER.index(pair[1])] == []
