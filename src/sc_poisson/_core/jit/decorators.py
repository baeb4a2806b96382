"""The decorators that compile functions, with all of Numba's options.

Python calls a `kernel`. Kernels call `nonallocating` and `scalar` functions, which need neither reference counts nor
Python wrappers: that halves both the compile time and the cost of a call.
"""

from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numba import njit, types
from numba.extending import lower_builtin, type_callable

from .source_hash import hash_sources

# The minor versions of Numba under which `tuned`, which overrides private parts of it, passes the tests.
TESTED_NUMBA_VERSIONS = {(0, 68)}

if tuple(map(int, numba.__version__.split(".")[:2])) in TESTED_NUMBA_VERSIONS:
    from . import tuned as backend
else:
    from . import stock as backend  # type: ignore[no-redef]

# Sums may be reordered, so that they vectorise; infinities and NaN keep their meaning.
_REORDERING_FLAGS = {"reassoc", "contract", "nsz", "arcp"}

# Numba compiles a callee once for a literal integer and again for any other, unless the literal is cast.
to_nonliteral = cast("Callable[[int], int]", np.int64)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a serial entry point that releases the GIL and is cached on disk."""
    function.__qualname__ += "_" + hash_sources()
    return backend.compile_cached(function, nogil=True, error_model="numpy", fastmath=_REORDERING_FLAGS)


def allocator[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only compiled code may call, and that may allocate."""
    return backend.compile_internal(function, allocates=True, error_model="numpy", fastmath=_REORDERING_FLAGS)


def nonallocating[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only compiled code may call, and that neither allocates nor returns arrays."""
    return backend.compile_internal(function, allocates=False, error_model="numpy", fastmath=_REORDERING_FLAGS)


def scalar[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a `nonallocating` function that LLVM always inlines and whose arithmetic is never reordered."""
    return backend.compile_internal(
        function, allocates=False, error_model="numpy", fastmath={"contract"}, forceinline=True
    )


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Inline a function into its only caller before LLVM runs, since LLVM optimises callees again at each level."""
    return cast("Function", njit(inline="always")(function))


def noinline() -> None:
    """Keep LLVM from inlining the calling function into each of its callers, which is slow to compile."""


@type_callable(noinline)
def _type_noinline(context: Any) -> Callable[[], Any]:
    return lambda: types.none


@lower_builtin(noinline)
def _emit_noinline(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    builder.function.attributes.add("noinline")
    return context.get_dummy_value()
