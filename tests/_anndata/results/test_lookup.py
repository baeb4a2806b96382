"""A stored result is reusable only for the cells, labels, genes and models that it was computed for."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import compiled, fit_models

import sc_poisson as scp
from sc_poisson._anndata.results.lookup import are_fractions_reusable, is_fit_reusable
from sc_poisson._anndata.results.single_gene import SingleGeneFit
from sc_poisson._anndata.storage.keys import ResultKey
from sc_poisson._anndata.storage.tables import StoredTable
from sc_poisson._measurement.bias import Factor

RESULT_KEY = ResultKey(None, "type")
FITTED_GENES = np.array([1, 2])
OTHER_GENES = np.array([1, 3])
OPTIONS = {"groupby": "type", "mask_var": np.isin(np.arange(7), FITTED_GENES), "size_factors": "s"}


@pytest.fixture
def fit(simulated_adata):
    fit_models(simulated_adata, models="gamma", **OPTIONS)
    return SingleGeneFit(simulated_adata, RESULT_KEY)


@pytest.fixture
def groups(fit):
    return Factor(fit.cells.group, fit.groups, [[label] for label in fit.groups])


def test_a_fit_is_reusable_only_for_its_selection_and_models(fit, groups):
    assert is_fit_reusable(fit, RESULT_KEY, FITTED_GENES, groups, needs_patterns=False)
    assert not is_fit_reusable(fit, RESULT_KEY, FITTED_GENES, groups, needs_patterns=True)
    assert not is_fit_reusable(fit, RESULT_KEY, OTHER_GENES, groups, needs_patterns=False)
    assert not is_fit_reusable(fit, ResultKey(), FITTED_GENES, groups, needs_patterns=False)
    relabeled = replace(groups, codes=1 - groups.codes)
    assert not is_fit_reusable(fit, RESULT_KEY, FITTED_GENES, relabeled, needs_patterns=False)
    subset_fit = SingleGeneFit(fit.adata[1:].copy(), RESULT_KEY)
    subset_groups = replace(groups, codes=groups.codes[1:])
    assert not is_fit_reusable(subset_fit, RESULT_KEY, FITTED_GENES, subset_groups, needs_patterns=False)


@compiled
@pytest.mark.parametrize(
    ("options", "genes", "expected"),
    [
        ({}, FITTED_GENES, True),
        ({}, OTHER_GENES, False),
        ({"size_factors": np.ones(120)}, FITTED_GENES, False),
        ({"layer": "halved"}, FITTED_GENES, False),
        ({"mask_obs": np.arange(120) >= 30}, FITTED_GENES, False),
    ],
)
def test_fractions_are_reusable_only_for_the_input_of_the_fit(fit, groups, options, genes, expected):
    fit.adata.layers["halved"] = (fit.adata.X / 2).floor()
    scp.tl.fraction_expressing(fit.adata, threshold=1, **OPTIONS | options)
    fractions = StoredTable(fit.adata, "fraction_expressing", RESULT_KEY)
    assert are_fractions_reusable(fractions, fit, genes, groups) == expected
