import pytest
from helpers import raises_input_error
from matplotlib.figure import Figure

import sc_poisson as scp
from sc_poisson._cli import command, main
from sc_poisson._cli.errors import format_error


def read_directory_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def run_failing_command(tmp_path, capsys):
    """Run the command, check that it fails with one line and changes no file, and return the line."""

    def run_command(input_path, *options, out=tmp_path / "new" / "out"):
        files_before = read_directory_tree(tmp_path)
        capsys.readouterr()
        assert main([str(input_path), "-o", str(out), *map(str, options)]) == 1
        assert read_directory_tree(tmp_path) == files_before
        (message,) = capsys.readouterr().err.splitlines()
        return message

    return run_command


@pytest.fixture
def assert_command_error(run_failing_command, monkeypatch):
    """Like `run_failing_command`, and also match the command's error as `raises_input_error` does."""
    errors = []

    def store_error(error, options):
        errors.append(error)
        return format_error(error, options)

    def assert_error(input_path, *options, parameter=None, hint=None, values=(), **kwargs):
        message = run_failing_command(input_path, *options, **kwargs)
        with raises_input_error(parameter, hint, values):
            raise errors[-1]
        return message

    monkeypatch.setattr(command, "format_error", store_error)
    return assert_error


@pytest.fixture
def stub_figures(monkeypatch):
    """Replace the figures and the report, which take most of the time of a small run."""

    def create_figure(*_, **__):
        return Figure(figsize=(0.1, 0.1))

    monkeypatch.setattr(command, "write_report", lambda _, path, **__: path.touch())
    for name in ("model_fit", "model_support", "distribution", "group_comparison", "replicates"):
        monkeypatch.setattr(scp.pl, name, create_figure)
    monkeypatch.setattr("sc_poisson._cli.writers.figures._draw_responses", create_figure)
