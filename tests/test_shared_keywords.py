"""In every function that accepts it, a shared keyword is equivalent to the corresponding manual edit of the input."""

from functools import partial

import numpy as np
from helpers import assert_input_error, copy_contents, list_differences
from public import (
    N_CELLS,
    N_GENES,
    ON_DEMAND_PLOTS,
    REQUIRED_TOOLS,
    call_function,
    collect_written_arrays,
    compute_default_output,
    compute_output,
    has_parameter,
    make_input,
    make_small_adata,
    needs_stored_result,
    run_for_functions_with,
)

from sc_poisson._core.hints import Hint
from sc_poisson._core.threads import Pool

# The random draws of these depend on each entry's index, so a mask preserves them only if it selects a prefix.
INDEX_SEEDED_TOOLS = ("tl.goodness_of_fit", "tl.compare_low_rank")


def add_key_prefix(key, output):
    """Prefix the slot names in `output` with `key`. Tables and plots have no slots, and are returned unchanged."""
    if not all(path[0] in ("obs", "var", "obsm", "varm", "layers", "uns") for path in output):
        return output
    return {(attribute, f"{key}_{slot}", *subpath): values for (attribute, slot, *subpath), values in output.items()}


@run_for_functions_with("layer")
def test_layer_selects_the_counts(name):
    adata = make_input(name)
    adata.layers["moved"] = adata.X
    adata.X = make_small_adata(seed=1).X
    assert list_differences(compute_output(name, adata, layer="moved"), compute_default_output(name)) == []
    if needs_stored_result(name):
        assert_input_error(adata, partial(call_function, name), hint=Hint.RERUN_TOOL, values=["adata.X"])
    elif name != "pp.size_factors":
        assert list_differences(compute_output(name, adata), compute_default_output(name))
    assert_input_error(adata, partial(call_function, name), parameter="layer", values=["absent"], layer="absent")


# `measurement_dispersion` does not default to the stored totals, and `background` uses only their sum.
@run_for_functions_with("size_factors", where=lambda name: name not in ("tl.measurement_dispersion", "pp.background"))
def test_size_factors_override_the_stored_totals(name):
    adata = make_input(name)
    edited = make_input(name)
    size_factors = adata.obs["s"].to_numpy()[::-1].copy()
    adata.obs["custom"] = size_factors
    edited.obs["total_counts"] = size_factors
    expected = compute_output(name, edited)
    assert list_differences(expected, compute_default_output(name))
    for argument in ("custom", size_factors):
        assert list_differences(compute_output(name, adata, size_factors=argument), expected) == []


def assert_mask_matches_subset(name, axis):
    adata = make_input(name)
    # Dropping equally many of the shallowest and the deepest cells preserves the median size factor.
    mask = adata.obs["s"].rank().between(5, N_CELLS - 4).to_numpy() if axis == "obs" else np.arange(N_GENES) % 3 > 0
    mask = np.sort(mask)[::-1] if name in INDEX_SEEDED_TOOLS else mask
    getattr(adata, axis)["selected"] = mask
    expected = compute_output(name, (adata[mask] if axis == "obs" else adata[:, mask]).copy())
    for argument in ("selected", mask):
        output = compute_output(name, adata, **{f"mask_{axis}": argument})
        actual = {path: values[mask] if str(path[0]).startswith(axis) else values for path, values in output.items()}
        # The record of a fit has the mixture sizes of all genes, including the masked ones.
        assert {path[-1] for path in list_differences(actual, expected, rtol=1e-6)} <= {"sizes"}


@run_for_functions_with("mask_obs")
def test_mask_obs_matches_a_subset_of_cells(name):
    assert_mask_matches_subset(name, "obs")


# `compare_groups` pools information over all genes, regardless of `mask_var`.
@run_for_functions_with("mask_var", where=lambda name: name != "tl.compare_groups")
def test_mask_var_matches_a_subset_of_genes(name):
    assert_mask_matches_subset(name, "var")


def add_fractional_noise(adata):
    adata.X = adata.X.astype(float)
    adata.X.data += np.random.default_rng(0).uniform(-0.4, 0.4, adata.X.nnz)
    return adata


@run_for_functions_with("round_counts")
def test_round_counts_accepts_fractional_counts(name):
    adata = add_fractional_noise(make_input(name))
    assert_input_error(adata, partial(call_function, name), hint=Hint.ROUND_COUNTS)
    assert list_differences(compute_output(name, adata, round_counts=True), compute_default_output(name)) == []


@run_for_functions_with("layer", where=needs_stored_result)
def test_round_counts_is_inherited_from_the_stored_fit(name):
    adata = add_fractional_noise(make_small_adata())
    call_function(REQUIRED_TOOLS.get(name, ["tl.compare_models"])[0], adata, round_counts=True)
    assert list_differences(compute_output(name, adata), compute_default_output(name)) == []


@run_for_functions_with("check_counts")
def test_check_counts_false_skips_validation(name):
    adata = make_input(name)
    adata.var_names = adata.var_names + "-ACGTACGTACGTACGT"
    assert_input_error(adata, partial(call_function, name), hint=Hint.SKIP_COUNT_CHECKS)
    changed = list_differences(compute_output(name, adata, check_counts=False), compute_default_output(name))
    assert set(changed) <= {(0, "text")}  # plots display the gene names


@run_for_functions_with("key_added")
def test_key_added_prefixes_every_slot(name):
    assert (
        list_differences(
            compute_output(name, make_input(name), key_added="k"), add_key_prefix("k", compute_default_output(name))
        )
        == []
    )


@run_for_functions_with("key", where=lambda name: name in ON_DEMAND_PLOTS)
def test_key_selects_the_size_factors_of_an_on_demand_plot(name):
    adata = make_small_adata()
    assert_input_error(
        adata, partial(call_function, name), parameter="key", hint=Hint.RUN_TOOL, values=["key_added='k'"], key="k"
    )
    size_factors = adata.obs["s"].to_numpy()[::-1].copy()
    call_function("tl.compare_models", adata, size_factors=size_factors, batch_key=None, key_added="k")
    expected = compute_output(name, make_small_adata(), size_factors=size_factors)
    assert list_differences(compute_output(name, adata, key="k"), expected) == []
    assert list_differences(compute_output(name, adata), compute_default_output(name)) == []


@run_for_functions_with("key", where=lambda name: name not in ON_DEMAND_PLOTS)
def test_key_selects_the_fit_and_prefixes_derived_slots(name):
    adata = make_input(name, "k")
    assert (
        list_differences(compute_output(name, adata, key="k"), add_key_prefix("k", compute_default_output(name))) == []
    )
    if needs_stored_result(name):
        assert_input_error(adata, partial(call_function, name), hint=Hint.RUN_TOOL, values=["'k_"])


@run_for_functions_with("key", "key_added")
def test_key_added_overrides_key_as_the_prefix(name):
    actual = compute_output(name, make_input(name, "k"), key="k", key_added="other")
    assert list_differences(actual, add_key_prefix("other", compute_default_output(name))) == []


@run_for_functions_with("copy")
def test_copy_does_not_modify_the_input(name):
    adata = make_input(name)
    before = make_input(name)
    adata_copy = call_function(name, adata, copy=True)
    assert list_differences(copy_contents(adata), copy_contents(before)) == []
    assert call_function(name, adata) is None
    assert list_differences(copy_contents(adata_copy), copy_contents(adata)) == []
    assert collect_written_arrays(before, adata)


@run_for_functions_with("gene_symbols")
def test_gene_symbols_replace_var_names(name):
    adata = make_input(name)
    renamed = make_input(name)
    renamed.var_names = list("ABCDEF")
    adata.var["symbol"] = list("ABCDEF")
    genes = {keyword: "C" for keyword in ("gene", "genes") if has_parameter(name, keyword)}
    actual = compute_output(name, adata, gene_symbols="symbol", **genes)
    assert list_differences(actual, compute_output(name, renamed, **genes)) == []
    assert list_differences(actual, compute_default_output(name))


@run_for_functions_with("rng")
def test_rng_defaults_to_seed_zero(name):
    adata = make_input(name)
    seeded = compute_output(name, adata, rng=1)
    unseeded = compute_output(name, adata, rng=None)
    for options in ({}, {"rng": 0}):
        assert list_differences(compute_output(name, adata, **options), compute_default_output(name)) == []
    assert list_differences(compute_output(name, adata, rng=np.random.default_rng(1)), seeded) == []
    assert list_differences(seeded, compute_default_output(name))
    assert list_differences(unseeded, compute_default_output(name))


@run_for_functions_with("n_jobs")
def test_results_do_not_depend_on_n_jobs(name):
    rtol = 1e-3 if name == "tl.autoencoder" else 0  # PyTorch splits its float32 sums among the threads
    assert list_differences(*(compute_output(name, make_input(name), n_jobs=n_jobs) for n_jobs in (1, 3)), rtol) == []


@run_for_functions_with("n_jobs")
def test_n_jobs_limits_the_thread_count(name, monkeypatch):
    adata = make_input(name)
    thread_counts = []
    compute_default_output(name)  # caches the fits that the function reads, before the patch

    def stream_and_count_threads(pool, *arguments, original=Pool.stream, **options):
        thread_counts.append(pool.n_threads)
        return original(pool, *arguments, **options)

    monkeypatch.setattr(Pool, "stream", stream_and_count_threads)
    monkeypatch.setattr("joblib._parallel_backends.cpu_count", lambda: 5)
    for n_jobs, n_threads in ((1, 1), (-3, 3), (None, 5)):
        thread_counts.clear()
        call_function(name, adata.copy(), n_jobs=n_jobs)
        assert max(thread_counts) == n_threads
