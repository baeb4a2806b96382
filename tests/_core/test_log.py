"""The logger and the progress bars."""

import io
import logging
import os
import subprocess
import sys

import pytest
from scverse_misc.logging import config

import sc_poisson as scp
from sc_poisson._core import log
from sc_poisson._core.log import create_progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(("stream", "is_displayed"), [(Terminal, True), (Notebook, True), (io.StringIO, False)])
def test_progress_bar_is_displayed_only_on_interactive_streams(monkeypatch, stream, is_displayed):
    monkeypatch.setattr("sc_poisson._core.log.PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", stream())
    create_progress_bar(None, 2).close()
    assert not sys.stderr.getvalue()
    create_progress_bar("fitting", 2).close()
    assert ("fitting" in sys.stderr.getvalue()) == is_displayed


def test_progress_bar_excludes_compilation_time(monkeypatch):
    monkeypatch.setattr(log, "is_interactive", lambda: True)
    with log.create_progress_bar("fitting", 2) as bar:
        bar.start_t = bar.last_print_t = bar.start_t - 100
        log.restart_progress_bars()
        assert bar.format_dict["elapsed"] < 50


def test_tqdm_disable_applies_on_a_terminal():
    script = (
        "import runpy, sys; sys.stderr.isatty = lambda: True\n"
        "print(bool(runpy.run_path(sys.argv[1])['create_progress_bar']('fitting', 2).disable))"
    )
    command = [sys.executable, "-c", script, log.__file__]
    assert subprocess.check_output(command, env={**os.environ, "TQDM_DISABLE": "1"}, text=True).strip() == "True"


@pytest.mark.parametrize(
    ("verbosity", "package_level", "is_logged"),
    [("warning", logging.NOTSET, False), ("info", logging.NOTSET, True), ("warning", logging.INFO, True)],
)
def test_messages_follow_the_scverse_verbosity(simulated_adata, monkeypatch, verbosity, package_level, is_logged):
    monkeypatch.setattr(config, "verbosity", verbosity)
    monkeypatch.setattr(logging.getLogger("scverse"), "handlers", [logging.StreamHandler(stream := io.StringIO())])
    logging.getLogger("sc_poisson").setLevel(package_level)
    try:
        scp.tl.compare_models(simulated_adata, models="point", size_factors="s")
    finally:
        logging.getLogger("sc_poisson").setLevel(logging.NOTSET)
    assert ("finished in" in stream.getvalue()) == is_logged
