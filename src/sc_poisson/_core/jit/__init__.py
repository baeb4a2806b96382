"""Numba compilation. Start with `decorators`, which sets every compiler option."""

from .decorators import allocator, inline, kernel, noinline, nonallocating, scalar, to_nonliteral

__all__ = ["allocator", "inline", "kernel", "noinline", "nonallocating", "scalar", "to_nonliteral"]
