"""The id of a result changes with the result, and only then."""

from functools import partial

import numpy as np
import pytest
from helpers import fit_models

import sc_poisson as scp
from sc_poisson._anndata.storage.writer import make_record, write_record


def test_the_last_entry_of_a_wide_table_changes_the_id(simulated_adata):
    ids = []
    for last_value in (0, 0, 1):
        table = np.zeros((simulated_adata.n_vars, 500))
        table[-1, -1] = last_value
        write_record(simulated_adata, "result", make_record({}), varm={"result": table})
        ids.append(simulated_adata.uns["result"]["id"])
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize(
    ("name", "tool", "parameter", "values"),
    [
        (
            "background",
            partial(scp.pp.background, contamination=0.1, size_factors="s"),
            "droplets",
            [np.ones(7), np.arange(7)],
        ),
        ("goodness_of_fit", scp.tl.goodness_of_fit, "mask_var", [np.arange(7) == 1, np.arange(7) == 2]),
    ],
)
def test_arguments_that_are_not_stored_change_the_id(simulated_adata, name, tool, parameter, values):
    fit_models(simulated_adata, models="gamma")
    first, second = (tool(simulated_adata, copy=True, **{parameter: value}).uns[name]["id"] for value in values)
    assert first != second


def test_posteriors_of_different_cells_have_different_ids(simulated_adata):
    fit_models(simulated_adata, models="gamma")
    first, second = (scp.tl.posterior_mean(simulated_adata[start::2], model="gamma", copy=True) for start in range(2))
    assert first.uns["posterior_mean"]["id"] != second.uns["posterior_mean"]["id"]


@pytest.mark.usefixtures("allow_small_panels")
def test_a_record_without_slots_has_the_id_of_its_input(simulated_adata):
    first, second = (scp.pp.size_factors(simulated_adata[start::2], copy=True) for start in range(2))
    assert first.uns["poisson_size_factor"]["id"] != second.uns["poisson_size_factor"]["id"]
