"""The command renders errors and warnings in terms of its options."""

import re
import warnings

import pytest

import sc_poisson as scp
from sc_poisson._cli.errors import format_error
from sc_poisson._cli.options import parse_options
from sc_poisson._cli.warning_capture import capture_warnings
from sc_poisson._core.errors import InputError, Parameter
from sc_poisson._core.hints import Hint
from sc_poisson._core.log import logger

# Only functions that the command does not call raise these, or they concern results that it has just written.
LIBRARY_ONLY_HINTS = {
    Hint.MAKE_NAMES_UNIQUE,
    Hint.RUN_TOOL,
    Hint.RERUN_TOOL,
    Hint.USE_VERDICT_PRIOR,
    Hint.USE_LAZY_LAYER,
    Hint.SELECT_GROUPS,
}
PYTHON_SYNTAX = r"\w=|\w_\w|adata|scp\.|\w[(\[]|\bcall\b"


@pytest.fixture
def input_path(simulated_adata, tmp_path):
    path = tmp_path / "groupby.h5ad"  # a parameter's name in a path must not become an option
    simulated_adata.write_h5ad(path)
    return path


def patch_to_raise(monkeypatch, tool_name, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr(scp.tl, tool_name, raise_error)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            t"Pass {Parameter('round_counts', True)},\nor choose with {Parameter('layer')}: {'n_jobs'!r}.",
            "Pass --round-counts, or choose with --layer: 'n_jobs'.",
        ),
        (
            t"{Parameter('batch_key', 'a')} fails. Pass {Parameter('size_factors')}.",
            "--batch-key a fails. Pass --size-factors.",
        ),
        (t"{Parameter('groupby', ['a', 'cell type'])} fails.", "--groupby a 'cell type' fails."),
        (
            t"{Parameter('layer', 'a')} is normalised. {Hint.RECOVER_COUNTS}",
            "--layer a is normalised. Pass --recover-counts to recover the counts.",
        ),
        (
            t"The cell's label {'my n_jobs'!r} fails with {Parameter('n_jobs')}.",
            "The cell's label 'my n_jobs' fails with --n-jobs.",
        ),
        (t"Pass {Parameter('check_counts', False)}.", "Pass --no-check-counts."),
        (t"Pass that name, or {Parameter('gene_symbols', 'id')}.", "Pass that name, or --gene-symbols id."),
        (t"{Hint.PASS_CATEGORIES_AS_BATCHES}", "Pass categories as --batch-key."),
        (t"{Parameter('mask_obs')} has no option.", "mask_obs has no option."),
    ],
)
def test_parameters_and_hints_render_as_options(input_path, monkeypatch, run_failing_command, message, expected):
    patch_to_raise(monkeypatch, "compare_models", InputError(message))
    assert run_failing_command(input_path) == f"sc-poisson: {input_path}: {expected}"


def test_parameters_of_compare_groups_render_as_the_comparison_options(input_path, monkeypatch, run_failing_command):
    message = t"{Parameter('groupby')}, {Parameter('within', ['a'])}, {Parameter('covariates')}, {Parameter('layer')}"
    patch_to_raise(monkeypatch, "compare_groups", InputError(message))
    line = run_failing_command(input_path, "--compare", "type", "--reference", "a", "--no-replicates")
    assert line == f"sc-poisson: {input_path}: --compare, --groupby a, --adjust-for, --layer"


@pytest.mark.parametrize(
    ("error", "expected"), [(ValueError("two\nlines"), "two lines"), (KeyError("key"), "KeyError: 'key'")]
)
def test_other_exceptions_render_on_one_line(input_path, monkeypatch, run_failing_command, error, expected):
    patch_to_raise(monkeypatch, "compare_models", error)
    assert run_failing_command(input_path) == f"sc-poisson: {input_path}: {expected}"


@pytest.mark.parametrize("hint", [hint for hint in Hint if hint not in LIBRARY_ONLY_HINTS], ids=lambda hint: hint.name)
def test_reachable_hints_name_only_existing_options_and_no_python(hint):
    options = parse_options(["-o", "out"])
    text = format_error(InputError("", hint=hint), options)
    assert not re.search(PYTHON_SYNTAX, re.sub("sc_poisson|total_counts", "", text))  # the package, and an --obs column
    for option in re.findall(r"--(?:no-)?([\w-]+)", text):
        assert option.replace("-", "_") in options


def test_warnings_are_deferred_except_for_the_compilation_notice(caplog):
    with capture_warnings() as messages:
        logger.warning("logged")
        logger.warning("compiling", extra={"is_compilation_notice": True})
        warnings.warn("issued", stacklevel=1)
    logger.warning("afterwards")
    assert messages == ["logged", "issued"]
    assert caplog.messages == ["compiling", "afterwards"]
