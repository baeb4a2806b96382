"""The key of the kernel cache."""

import hashlib
from functools import cache
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[2]


@cache
def hash_sources() -> str:
    """Hash all sources of the package. Numba checks only a kernel's own file, not its callees or constants."""
    sources = (path.read_bytes() for path in sorted(PACKAGE_DIRECTORY.rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()[:12]
