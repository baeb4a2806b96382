"""Deferring warnings to the end of a run, so that an error is the only line that a failed run prints."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from .._core.log import logger

# Cells and genes are identified by index, and the remedy that anndata suggests applies only in Python.
IGNORED_WARNING = r"(Observation|Variable) names are not unique"


@contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """Yield a list that collects the messages of logged warnings and, on exit, those of `warnings.warn`."""
    messages: list[str] = []

    def filter_record(record: logging.LogRecord) -> bool:
        # The compilation notice explains a delay, so it cannot wait until the end.
        if record.levelno < logging.WARNING or hasattr(record, "is_compilation_notice"):
            return True
        messages.append(record.getMessage())
        return False

    logger.addFilter(filter_record)
    try:
        with warnings.catch_warnings(record=True) as caught_warnings:
            warnings.filterwarnings("ignore", IGNORED_WARNING)
            yield messages
        messages += [str(warning.message) for warning in caught_warnings]
    finally:
        logger.removeFilter(filter_record)
