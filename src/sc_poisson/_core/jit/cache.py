"""The cache of compiled kernels on disk."""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from numba.core import caching, serialize

from ..log import logger, restart_progress_bars


@cache
def _log_compilation_once() -> None:
    logger.warning(
        "sc_poisson is compiling its kernels. This takes some seconds, on first use only.",
        extra={"is_compilation_notice": True},
    )


class _NullCache(caching.NullCache):
    def load_overload(self, sig: Any, target_context: Any) -> None:
        _log_compilation_once()


class _ChecksumSerializer(caching.CompileResultCacheImpl):
    """Corrupt machine code can still unpickle, and would crash the process."""

    def reduce(self, cres: Any) -> tuple[bytes, bytes]:
        payload = serialize.dumps(super().reduce(cres))
        return hashlib.sha256(payload).digest(), payload

    def rebuild(self, target_context: Any, entry: tuple[bytes, bytes]) -> Any:
        digest, payload = entry
        is_intact = hashlib.sha256(payload).digest() == digest
        return super().rebuild(target_context, pickle.loads(payload)) if is_intact else None


class _DiskCache(caching.FunctionCache):
    """A cache whose failures cause a recompilation instead of an exception."""

    _impl_class = _ChecksumSerializer

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with suppress(Exception):  # a corrupt pickle can raise any exception
            result = super().load_overload(sig, target_context)
            # After a partial save, the index can point to the code for other types.
            if result is not None and result.signature.args == sig:
                return result
        _log_compilation_once()
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        restart_progress_bars()
        with suppress(OSError):
            try:
                super().save_overload(sig, data)
            except Exception:  # saving reads the index, which may be corrupt
                self.flush()
                super().save_overload(sig, data)


def create_cache(function: Callable[..., Any]) -> Any:
    """Return the equivalent of `cache=True` for a kernel; Numba has no public way to select the class."""
    try:
        return _DiskCache(function)
    except RuntimeError:  # no writable cache directory
        return _NullCache()
