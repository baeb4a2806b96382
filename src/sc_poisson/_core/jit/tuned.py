"""Compilation through private parts of Numba, which halves the compile time and survives a corrupt cache."""

from collections.abc import Callable
from typing import Any

from numba import njit

from .cache import create_cache
from .pipeline import InternalCompiler, KernelCompiler


def compile_cached(function: Callable[..., Any], **options: Any) -> Any:
    """Compile an entry point, with a cache on disk if a cache directory is writable."""
    options |= {"no_cfunc_wrapper": True}
    dispatcher: Any = njit(pipeline_class=KernelCompiler, **options)(function)
    dispatcher._cache = create_cache(function)
    return dispatcher


def compile_internal(function: Callable[..., Any], *, allocates: bool, **options: Any) -> Any:
    """Compile a function that only compiled code calls, without reference counts unless it `allocates`."""
    options |= {"no_cfunc_wrapper": True, "no_cpython_wrapper": True, "_nrt": allocates}
    return njit(pipeline_class=InternalCompiler, **options)(function)
