"""The output directory: a run replaces and removes only what a run wrote."""

import pytest
from helpers import raises_input_error

from sc_poisson._cli.writers.manifest import MANIFEST_FILE
from sc_poisson._cli.writers.outputs import LOCK_FILE, STAGING_PREFIX, stage_outputs


def write_files(directory, content_by_name):
    for name, content in content_by_name.items():
        (directory / name).write_text(content)


def write_outputs(directory, content_by_name):
    with stage_outputs(directory, list(content_by_name), []) as staging_directory:
        write_files(staging_directory, content_by_name)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if path.name != MANIFEST_FILE}


def test_modified_output_is_neither_deleted_nor_overwritten(tmp_path):
    write_outputs(tmp_path, {"genes.csv": "first", "comparison.csv": "first", "comparison.png": "first"})
    (tmp_path / "comparison.csv").write_text("notes")
    write_outputs(tmp_path, {"genes.csv": "second"})
    with raises_input_error("out", values=["comparison.csv"]), stage_outputs(tmp_path, ["comparison.csv"], []):
        pytest.fail("the run started")
    assert read_files(tmp_path) == {"genes.csv": "second", "comparison.csv": "notes"}


def test_file_that_is_created_during_the_run_is_not_overwritten(tmp_path):
    with raises_input_error("out", values=["genes.csv"]), stage_outputs(tmp_path, ["genes.csv"], []) as staging_path:
        write_files(staging_path, {"genes.csv": "result"})
        write_files(tmp_path, {"genes.csv": "notes"})
    assert read_files(tmp_path) == {"genes.csv": "notes"}


def test_files_in_a_directory_without_a_manifest_are_kept(tmp_path):
    write_files(tmp_path, {"comparison.csv": "other results"})
    write_outputs(tmp_path, {"genes.csv": "new"})
    assert read_files(tmp_path) == {"genes.csv": "new", "comparison.csv": "other results"}


def test_only_the_staging_directories_of_killed_runs_are_removed(tmp_path):
    with stage_outputs(tmp_path, [], []) as live_directory:
        for name in (f"{STAGING_PREFIX}killed", "tmp_notes"):
            (tmp_path / name).mkdir()
            write_files(tmp_path / name, {LOCK_FILE: "", "genes.csv": ""})
        write_outputs(tmp_path, {"genes.csv": "second run"})
        assert {path.name for path in tmp_path.glob("*/")} == {live_directory.name, "tmp_notes"}
