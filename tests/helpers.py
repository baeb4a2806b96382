"""Assertions and utilities shared by the tests."""

from collections.abc import Mapping
from contextlib import contextmanager

import anndata as ad
import numpy as np
import oracles
import pandas as pd
import pytest
from scipy import sparse, stats

import sc_poisson as scp
from sc_poisson._core.errors import InputError, Parameter
from sc_poisson._core.hints import Hint

MODELS = ["point", "gamma", "point_gamma", "unimodal", "npmle"]
LOGLIKS = [f"loglik_{model}" for model in MODELS]
# The value of `model` that uses each gene's verdict as its prior.
VERDICT = "verdict"
compiled = pytest.mark.compiled


def fit_models(adata, **options):
    """Fit with the size factors in obs["s"], and return the table."""
    scp.tl.compare_models(adata, **{"size_factors": "s", **options})
    return scp.get.model_comparison(adata, options.get("groupby"), key=options.get("key_added"))


def assert_same_fit(table, expected, atol=0.01):
    columns = [name for name in LOGLIKS if name in table]
    assert columns
    np.testing.assert_allclose(table[columns], expected[columns], atol=atol, rtol=0)


def assert_finite(table):
    """Check that the columns common to all fits of Gamma and more complex models are finite."""
    moments = [f"expression_{name}{se}" for name in ("mean", "var") for se in ("", "_se")]
    columns = [*moments, "n_cells", "detection_rate", "point_mean", "gamma_mean", "gamma_dispersion"]
    columns += table.filter(regex="^(loglik_|log_ratio_|pval_|point_gamma_)").columns.tolist()
    assert np.isfinite(table[columns + ["fit_gap"] * ("loglik_unimodal" in table)]).all(axis=None)


def assert_profile_falls_at(row, x, s, threshold, level=0.95, theta=0.0):
    """Check the profile likelihood at both limits of the interval in `row` for the fraction above `threshold`."""
    grid = oracles.make_grid(x, s, 70)
    below, above = (
        np.exp(oracles.zinb_logpmf(x[:, None], s[:, None] * np.append(support, threshold), theta))
        for support in (grid[grid < threshold], grid[grid > threshold])
    )
    critical_loglik = oracles.maximize_mixture(np.hstack([below, above])) - stats.chi2.ppf(level, 1) / 2
    assert row["lower"] < row["upper"]
    for fraction in (row["lower"], row["upper"]):
        # A mixture with `fraction` above the threshold is a mixture of two-point distributions with that fraction.
        pair_likelihoods = (1 - fraction) * below[:, :, None] + fraction * above[:, None]
        profile = oracles.maximize_mixture(pair_likelihoods.reshape(len(x), -1))
        assert profile == pytest.approx(critical_loglik, abs=0.12) or (fraction in (0, 1) and profile > critical_loglik)


def to_dense(matrix):
    matrix = matrix.compute() if hasattr(matrix, "compute") else matrix
    return matrix.toarray() if sparse.issparse(matrix) else np.asarray(matrix)


def sum_rows(adata):
    return np.ravel(adata.X.sum(axis=1, dtype=float))


def copy_contents(adata):
    """Return copies of the elements of `adata` as arrays, keyed by their paths."""
    arrays = {}

    def add_element(path, value):
        if isinstance(value, Mapping | pd.DataFrame):
            for name in value:
                add_element((*path, name), value[name])
        elif value is not None:
            arrays[path] = np.array(to_dense(value))

    for attribute in ("X", "obs", "var", "obsm", "varm", "layers", "uns"):
        add_element((attribute,), getattr(adata, attribute))
    return {path: values for path, values in arrays.items() if path != ("layers", None)}


def list_differences(left, right, rtol=0.0):
    """List the keys whose arrays differ between `left` and `right`, or that only one of them has."""

    def are_equal(a, b):
        if a.shape != b.shape or a.dtype.kind != "f" or b.dtype.kind != "f":
            return a.shape == b.shape and np.array_equal(a.astype(str), b.astype(str))
        return np.allclose(a, b, rtol=rtol, atol=rtol * 1e-3, equal_nan=True)

    return [key for key in left | right if not (key in left and key in right and are_equal(left[key], right[key]))]


@contextmanager
def raises_input_error(parameter=None, hint=None, values=()):
    """Expect an InputError with this `parameter`, and whose message contains this `hint` and interpolates `values`.

    An expected string may be part of an interpolated one, such as a name in a list of names.
    """
    assert parameter or hint or values
    with pytest.raises(InputError) as caught:
        yield caught
    error = caught.value
    assert parameter in (None, error.parameter), error
    assert hint is None or any(value is hint for value in error.values), error
    actual = [value.value if isinstance(value, Parameter) else value for value in error.values]
    for expected in values:
        assert any(_matches_value(value, expected) for value in actual), (expected, actual)


def _matches_value(actual, expected):
    if isinstance(expected, str):
        return not isinstance(actual, Hint) and expected in str(actual)
    return np.ndim(actual) == 0 and actual == expected


def assert_input_error(adata, function=scp.tl.compare_models, *, parameter=None, hint=None, values=(), **options):
    """Check the error of `function(adata, **options)` as `raises_input_error` does, and that `adata` is unchanged."""
    before = adata.copy()
    with raises_input_error(parameter, hint, values):
        function(adata, **options)
    pd.testing.assert_frame_equal(adata.obs, before.obs)
    pd.testing.assert_frame_equal(adata.var, before.var)
    for name in ("uns", "layers", "obsm", "varm"):
        assert list(getattr(adata, name)) == list(getattr(before, name))
    np.testing.assert_array_equal(to_dense(adata.X), to_dense(before.X))


def round_trip(adata, directory, suffix):
    path = directory / f"saved.{suffix}"
    getattr(adata, f"write_{suffix}")(path)
    return getattr(ad, f"read_{suffix}")(path)


def compute_posterior_layers(adata, model, **options):
    """Return the layers that `posterior_mean` writes, without their prefix."""
    scp.tl.posterior_mean(adata, model=model, key_added="scratch", **options)
    names = [name for name in ("posterior_mean", "posterior_sd") if f"scratch_{name}" in adata.layers]
    del adata.uns["scratch_posterior_mean"]
    return {name: adata.layers.pop(f"scratch_{name}") for name in names}


def compare_arms(adata, groupby="arm", **options):
    """Compare groups with the size factors in obs["s"], and return the table."""
    defaults = {"reference": "a", "replicate_key": "donor", "size_factors": "s" if "s" in adata.obs else None}
    scp.tl.compare_groups(adata, groupby, **defaults | options)
    return scp.get.group_comparison(adata, groupby)
