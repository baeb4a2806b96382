"""Writing HDF5 files while hiding write errors from the HDF5 library, which crashes the process after one."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from ..signals import SignalInterrupt, handle_stop_signals


class _DeferredErrorFile(io.FileIO):
    """A file that stores its first failure for `check_failure`, and buffers all later writes in memory."""

    def __init__(self, path: Path, mode: str) -> None:
        super().__init__(path, mode)
        self.failure: BaseException | None = None
        self._buffered_writes: list[tuple[int, bytes]] = []  # (file offset, data)

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        remaining = view
        try:
            while remaining and not self.failure:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self.failure = error
        if remaining:
            self._buffered_writes.append((self.tell(), bytes(remaining)))
        return len(view)

    def readinto(self, buffer: Any) -> int:
        """Read the file with the buffered writes applied, and zeros past its end: HDF5 follows the offsets it reads."""
        view = memoryview(buffer).cast("B")
        position = self.tell()
        n_read = super().readinto(view)
        view[n_read:] = bytes(len(view) - n_read)
        for offset, data in self._buffered_writes:
            overlap_start = max(position, offset)
            overlap_stop = min(position + len(view), offset + len(data))
            if overlap_start < overlap_stop:
                overlap = data[overlap_start - offset : overlap_stop - offset]
                view[overlap_start - position : overlap_stop - position] = overlap
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
            return 0

    def handle_interrupt(self, signal_number: int, _frame: object) -> None:
        self.failure = SignalInterrupt(signal_number)

    def check_failure(self) -> None:
        if self.failure:
            raise self.failure


@contextmanager
def open_for_writing(path: Path) -> Iterator[tuple[h5py.Group, Callable[[], None]]]:
    """Open or create `path`. Yield its root, and a function to poll that raises a write error or an interrupt."""
    file_mode, hdf5_mode = ("r+", "r+") if path.exists() else ("w+", "w")
    with _DeferredErrorFile(path, file_mode) as file:
        try:
            with handle_stop_signals(file.handle_interrupt), h5py.File(file, hdf5_mode) as hdf5_file:
                yield hdf5_file["/"], file.check_failure
        finally:
            file.check_failure()
