"""Compilation through Numba's public interface, for versions that `tuned` was not tested with."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compile_cached(function: Callable[..., Any], **options: Any) -> Any:
    """Compile an entry point, with a cache on disk if a cache directory is writable."""
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:
        return njit(**options)(function)


def compile_internal(function: Callable[..., Any], *, allocates: bool, **options: Any) -> Any:
    """Compile a function that only compiled code calls. No public option uses `allocates`."""
    return njit(**options)(function)
