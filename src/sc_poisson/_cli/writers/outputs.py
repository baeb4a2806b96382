"""The output directory, its file names, and its CSV format."""

import csv
import shutil
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from filelock import FileLock

from ..._core.errors import InputError, Parameter
from .manifest import MANIFEST_FILE, find_written_files, write_manifest

REPORT_FILE = "report.html"
RESPONSE_TABLE_FILE = "comparison.csv"
REPLICATE_TABLE_FILE = "replicates.csv"
GENE_SET_TABLE_FILE = "gene_sets.csv"
COMPARISON_FIGURE_FILE = "comparison.png"
REPLICATE_FIGURE_FILE = "replicates.png"
DISTRIBUTIONS_FILE = "distributions.png"
GENE_TABLE_FILE = "genes.csv"
MODEL_SUPPORT_FILE = "model_support.png"
MODEL_FIT_FILE = "model_fit.png"
ANNOTATED_FILE = "annotated.h5ad"
# Each output, and the option without which it is not written.
OUTPUT_FILES = {
    REPORT_FILE: None,
    RESPONSE_TABLE_FILE: "compare",
    REPLICATE_TABLE_FILE: "compare",
    GENE_SET_TABLE_FILE: "gene_sets",
    COMPARISON_FIGURE_FILE: "compare",
    REPLICATE_FIGURE_FILE: "compare",
    DISTRIBUTIONS_FILE: None,
    GENE_TABLE_FILE: None,
    MODEL_SUPPORT_FILE: None,
    MODEL_FIT_FILE: None,
    ANNOTATED_FILE: None,
}
STAGING_PREFIX = "tmp-sc-poisson-"
LOCK_FILE = "lock"
# A spreadsheet evaluates a field that starts with one of these as a formula.
FORMULA_PREFIXES = tuple("=+-@\t\r")


def list_output_files(options: Namespace) -> list[str]:
    """Return the names of the files that a run with `options` may write."""
    return [name for name, option in OUTPUT_FILES.items() if option is None or getattr(options, option) is not None]


@contextmanager
def stage_outputs(output_directory: Path, file_names: list[str], input_paths: list[Path]) -> Iterator[Path]:
    """Yield a temporary directory for `file_names`, which on success replace the outputs of an earlier run.

    On failure, earlier outputs are unchanged, and the directories that were created are removed.
    """
    _check_output_directory(output_directory, input_paths)
    _find_earlier_outputs(output_directory, file_names)
    new_directories = [path for path in (output_directory, *output_directory.parents) if not path.exists()]
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_staging_directories(output_directory)
        with (
            TemporaryDirectory(prefix=STAGING_PREFIX, dir=output_directory) as staging_directory,
            FileLock(Path(staging_directory, LOCK_FILE)),
        ):
            yield Path(staging_directory)
            _replace_outputs(Path(staging_directory), output_directory)
    except BaseException:
        for directory in new_directories:
            with suppress(OSError):
                directory.rmdir()
        raise


def _check_output_directory(output_directory: Path, input_paths: list[Path]) -> None:
    option = Parameter("out")
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(t"The path is a file. Pass a directory as {option}.")
    for file_name in OUTPUT_FILES:
        path = output_directory / file_name
        if path.exists() and any(input_path.exists() and path.samefile(input_path) for input_path in input_paths):
            raise InputError(t"Writing {file_name} would overwrite the input. Choose another {option}.")


def _find_earlier_outputs(output_directory: Path, file_names: list[str]) -> list[Path]:
    """Return the outputs of earlier runs. Raise InputError if writing `file_names` would overwrite anything else."""
    earlier_outputs = find_written_files(output_directory, OUTPUT_FILES)
    for file_name in file_names:
        path = output_directory / file_name
        if path.is_dir():
            raise InputError(t"{file_name} is a directory. Choose another {Parameter('out')}.")
        if path.exists(follow_symlinks=False) and path not in earlier_outputs:
            raise InputError(
                t"{file_name} would be overwritten, but sc-poisson did not write it, or it was modified afterwards. "
                t"Move it, or choose another {Parameter('out')}."
            )
    return earlier_outputs


def _remove_abandoned_staging_directories(output_directory: Path) -> None:
    """Remove the staging directories of killed runs, whose locks the operating system has released."""
    for lock_path in list(output_directory.glob(f"{STAGING_PREFIX}*/{LOCK_FILE}")):
        with suppress(OSError):  # a live run's lock raises TimeoutError, and another user's PermissionError
            lock = FileLock(lock_path, blocking=False)
            lock.acquire()
            lock.release()
            shutil.rmtree(lock_path.parent)


def _replace_outputs(staging_directory: Path, output_directory: Path) -> None:
    staged_paths = [staging_directory / name for name in OUTPUT_FILES if (staging_directory / name).exists()]
    staged_names = [path.name for path in staged_paths]
    earlier_outputs = _find_earlier_outputs(output_directory, staged_names)  # the directory may have changed
    # The manifest lists both versions and is moved first, so it is valid if the run is killed at any step.
    write_manifest(staging_directory, earlier_outputs + staged_paths)
    for path in (staging_directory / MANIFEST_FILE, *staged_paths):
        path.replace(output_directory / path.name)
    for path in earlier_outputs:
        if path.name not in staged_names:
            path.unlink()


def write_table(table: pd.DataFrame, path: Path) -> None:
    """Write a CSV file whose labels a spreadsheet reads as text."""
    labels = table.select_dtypes(exclude=["number", "bool", "boolean"]).astype("category")
    table = table.assign(**{name: labels[name].map(_escape_formula, na_action="ignore") for name in labels})
    table = table.rename(columns=_escape_formula)
    table.to_csv(path, index=False, quoting=csv.QUOTE_NONNUMERIC)


def _escape_formula(label: object) -> str:
    text = str(label)
    return f"'{text}" if text.startswith(FORMULA_PREFIXES) else text
