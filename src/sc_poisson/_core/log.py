"""The package's logger and progress bars."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter
from weakref import WeakValueDictionary

from scverse_misc.logging import get_logger
from tqdm import tqdm

# The logger has the package's name, and inherits its level and handler from scverse's.
logger = logging.getLogger("sc_poisson")
logger.parent = get_logger("sc_poisson")

PROGRESS_DELAY_SECONDS = 2.0

_progress_bars: WeakValueDictionary[int, tqdm] = WeakValueDictionary()


def is_interactive() -> bool:
    """Return whether standard error is a terminal or a notebook, rather than a log file."""
    stream = sys.stderr
    return type(stream).__module__.startswith("ipykernel.") or (hasattr(stream, "isatty") and stream.isatty())


def create_progress_bar(description: str | None, total: int) -> tqdm:
    """Return a bar that appears after `PROGRESS_DELAY_SECONDS`, or never if `description` is None."""
    # Even `disable=False` would override TQDM_DISABLE.
    options = {} if description is not None and is_interactive() else {"disable": True}
    bar = tqdm(
        desc=description,
        total=total,
        delay=PROGRESS_DELAY_SECONDS,
        leave=False,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
        **options,
    )
    if not bar.disable:
        _progress_bars[id(bar)] = bar
    return bar


def restart_progress_bars() -> None:
    """Exclude a compilation from the elapsed and remaining times of all active bars."""
    for bar in list(_progress_bars.values()):
        bar.unpause()


@contextmanager
def log_task(description: str) -> Iterator[list[str]]:
    """Log the start and the duration of a task, with the slots that the caller appends to the yielded list."""
    logger.info(description)
    start = perf_counter()
    added_slots: list[str] = []
    yield added_slots
    logger.info("finished in %.1f s: added %s", perf_counter() - start, ", ".join(added_slots))
