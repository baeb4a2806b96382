"""Which files in the output directory a run wrote, and may therefore be replaced or deleted."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

MANIFEST_FILE = ".sc-poisson-outputs"
# annotated.h5ad can be too large to hash, so a fingerprint covers the size of a file and this many leading bytes.
HASHED_BYTES = 2**24


def find_written_files(directory: Path, file_names: Iterable[str]) -> list[Path]:
    """Return those of `file_names` in `directory` that a run wrote, and that have not been modified since."""
    paths = [directory / name for name in file_names if (directory / name).is_file()]
    manifest_path = directory / MANIFEST_FILE
    if not manifest_path.exists():
        return []
    fingerprints = manifest_path.read_text(encoding="utf-8", errors="replace").splitlines()
    return [path for path in paths if _compute_fingerprint(path) in fingerprints]


def write_manifest(directory: Path, paths: Iterable[Path]) -> None:
    """Write the fingerprints of `paths` to the manifest in `directory`."""
    lines = (f"{_compute_fingerprint(path)}\n" for path in paths)
    (directory / MANIFEST_FILE).write_text("".join(lines), encoding="utf-8")


def _compute_fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        digest = hashlib.sha256(file.read(HASHED_BYTES)).hexdigest()
    return f"{path.name} {path.stat().st_size} {digest}"
