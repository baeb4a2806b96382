"""Rendering any error as one line that names its file and the command's options."""

import shlex
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from .._core.errors import InputError, Parameter
from .._core.hints import Hint

# The command's text for each hint that it can reach and whose library text applies only in Python.
HINT_TEXTS = {
    Hint.RECOVER_COUNTS: "Pass --recover-counts to recover the counts.",
    Hint.ROUND_COUNTS: "If they come from alevin, kallisto or ambient correction, pass --round-counts.",
    Hint.SKIP_COUNT_CHECKS: "If they are UMI counts of cells, pass --no-check-counts.",
    Hint.TRANSPOSE: "Pass it as a table of counts, and set its orientation with --genes-in.",
    Hint.FILTER_EMPTY_DROPLETS: "Use the filtered matrix, or label only the cells, with --obs and --groupby.",
    Hint.COPY_RAW_TO_LAYER: "Pass a file of the raw counts.",
    Hint.KEEP_EXISTING_COUNTS: "Omit --recover-counts to use the existing counts.",
    Hint.CHECK_CELL_SELECTION: "Check the input and --layer.",
    Hint.CHECK_GENE_SELECTION: "Check the input and --layer.",
    Hint.PASS_TOTALS: "Pass each cell's total count over all genes as --size-factors, or use the complete matrix.",
    Hint.STORE_TOTALS: "Pass the cells' original totals in --obs, as the column total_counts.",
    Hint.PASS_EDITED_SIZE_FACTORS: "Pass that column as --size-factors to use it.",
    Hint.ADD_OBS_COLUMN: "Check the name, or add the column with --obs FILE.",
    Hint.EXCLUDE_INCOMPLETE_CELLS: "Give every cell a value with --obs.",
    Hint.FIT_GROUPS_SEPARATELY: "Choose a --groupby with fewer labels.",
    Hint.REDUCE_FIT_COUNT: "Choose a --groupby with fewer labels.",
    Hint.REDUCE_COMPARISON_COUNT: "Choose a --compare or a --groupby with fewer labels.",
}


@dataclass(frozen=True)
class _ErrorContext:
    """The prefix of a message. `option_names` maps the parameters whose options have another name."""

    subject: object
    option_names: Mapping[str, str]

    def __str__(self) -> str:
        return str(self.subject)


@contextmanager
def add_error_context(subject: object, option_names: Mapping[str, str] | None = None) -> Iterator[None]:
    """Re-raise any exception as an InputError prefixed with `subject`, usually a path. The innermost context wins."""
    context = _ErrorContext(subject, option_names or {})
    try:
        yield
    except InputError as error:
        if _find_context(error):
            raise
        raise InputError(t"{context}: {error}", parameter=error.parameter) from error
    except Exception as error:  # file readers and codecs raise every exception type
        type_prefix = "" if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: "
        cause = " ".join([f"{type_prefix}{error}", *getattr(error, "__notes__", [])])
        raise InputError(t"{context}: {cause}") from error


def _find_context(error: InputError) -> _ErrorContext | None:
    return next((value for value in error.values if isinstance(value, _ErrorContext)), None)


def format_error(error: InputError, options: Namespace) -> str:
    """Render `error` on one line. A parameter that is not among `options` keeps the library's spelling."""
    context = _find_context(error)
    option_names = context.option_names if context else {}

    def format_parameter(parameter: Parameter) -> str:
        name = option_names.get(parameter.name, parameter.name)
        return format_option(name, parameter.value) if name in options else str(parameter)

    return " ".join(error.render(format_parameter, get_hint_text).split())


def get_hint_text(hint: Hint) -> str:
    """Return the command's text for `hint`."""
    return HINT_TEXTS.get(hint, hint.value)


def format_option(name: str, value: object = ...) -> str:
    """Format the parameter `name`, and optionally its `value`, as it is typed in a shell."""
    option = ("--no-" if value is False else "--") + name.replace("_", "-")
    if value is ... or value is None or isinstance(value, bool):
        return option
    arguments = value if isinstance(value, list | tuple) else [value]
    return shlex.join([option, *map(str, arguments)])
