"""The signals that stop a run, handled so that it removes its temporary files."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Ctrl-C, `kill` or a job scheduler, and a closed terminal. Windows has no SIGHUP.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class SignalInterrupt(KeyboardInterrupt):
    """One of `STOP_SIGNALS` was received."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def raise_interrupt(signal_number: int, _frame: object) -> None:
    """Handle a signal by raising SignalInterrupt."""
    raise SignalInterrupt(signal_number)


@contextmanager
def handle_stop_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    """Install `handler` for those of `STOP_SIGNALS` that are not ignored, as SIGHUP is under `nohup`."""
    previous_handlers = {
        number: signal.signal(number, handler) for number in STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)
