"""Opening the command's input in any supported format."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, cast
from zipfile import ZipFile

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import zarr
from anndata.experimental import read_dispatched
from zarr.storage import ZipStore

from ..._core.errors import InputError, Parameter
from ..._core.log import logger
from ...datasets import pbmc_small
from .count_table import read_count_table
from .layouts import PIPELINE_NAMES, find_matrix_files, find_matrix_market_files, get_table_orientation
from .matrix_market import NoCellsError, read_matrix_market
from .tenx import read_10x_h5
from .text import TEXT_SUFFIXES, is_text_table

INPUT_FORMATS = (
    f"an .h5ad file, a zarr store (zipped or not), a 10x .h5 file, a directory or .mtx file from {PIPELINE_NAMES}, "
    f"or a table of counts ({', '.join(TEXT_SUFFIXES)}, gzipped or not)"
)
STREAM_ABOVE = 200e6  # bytes of the matrices, uncompressed
MATRIX_ELEMENT_PATH = re.compile(r"/?(X|raw/X|(layers|obsp|varp)/[^/]+)")
ZARR_GROUP_FILES = ("zarr.json", ".zgroup")


@contextmanager
def open_input(
    path: Path | None, *, genome: str | None, genes_in: str | None, allow_streaming: bool
) -> Iterator[tuple[ad.AnnData, Path | None]]:
    """Yield the AnnData at `path`, or the embedded data for None, and `path` if it is a streamed .h5ad file."""
    if path is None:
        _check_options_apply(None, genome, genes_in)
        yield pbmc_small(), None
        return
    if not path.exists():
        raise InputError("The path does not exist.", parameter="input")
    if path.is_dir() and not _is_zarr_directory(path):
        yield _read_directory(path, genome, genes_in), None
        return
    _check_options_apply(path, genome, genes_in)
    if path.is_dir() or path.suffix.lower() == ".zip":
        with _open_zarr_root(path) as root:
            _check_is_anndata(root)
            yield _open_backed(root) if allow_streaming and _should_stream(root) else ad.read_zarr(root), None
    elif path.suffix.lower() == ".h5ad":
        with h5py.File(path, "r") as file:
            _check_is_anndata(file)
            if allow_streaming and _should_stream(file):
                yield _open_backed(file), path
            else:
                yield ad.read_h5ad(path), None
    else:
        yield _read_matrix_file(path, genome, genes_in), None


def _check_options_apply(path: Path | None, genome: str | None, genes_in: str | None) -> None:
    if genes_in is not None and not (path and is_text_table(path)):
        raise InputError(t"{Parameter('genes_in', genes_in)} applies only to a text table of counts. Omit it.")
    if genome is not None and not (path and path.suffix.lower() == ".h5"):
        raise InputError(t"{Parameter('genome', genome)} applies only to a 10x .h5 file. Omit it.")


def _read_directory(directory: Path, genome: str | None, genes_in: str | None) -> ad.AnnData:
    """Read the only matrix in `directory`, or all samples of a Cell Ranger multi run, labelled in `obs["sample"]`."""
    samples = {}
    for name, path in find_matrix_files(directory).items():
        _check_options_apply(path, genome, genes_in)
        logger.info("reading %s", path)
        if name is None:
            return _read_matrix_file(path, genome, genes_in)
        try:
            samples[name] = _read_matrix_file(path, genome, genes_in)
        except NoCellsError:
            logger.warning("The sample %r has no cells.", name)
    if not samples:
        raise InputError("Every sample has no cells.", parameter="input")
    barcodes = pd.Index(np.concatenate([sample.obs_names for sample in samples.values()]))
    index_separator = "-" if barcodes.has_duplicates else None
    return ad.concat(samples, label="sample", merge="same", index_unique=index_separator)


def _read_matrix_file(path: Path, genome: str | None, genes_in: str | None) -> ad.AnnData:
    if is_text_table(path):
        return read_count_table(path, genes_in or get_table_orientation(path))
    if path.suffix.lower() == ".h5":
        return read_10x_h5(path, genome)
    if path.name.removesuffix(".gz").endswith(".mtx"):
        return read_matrix_market(find_matrix_market_files(path))
    raise InputError(t"The file is not {INPUT_FORMATS}.", parameter="input")


def _is_zarr_directory(path: Path) -> bool:
    return path.suffix == ".zarr" or any((path / name).exists() for name in ZARR_GROUP_FILES)


@contextmanager
def _open_zarr_root(path: Path) -> Iterator[zarr.Group]:
    """Open a directory or a zip archive, which contains either the store's files or its directory."""
    if path.is_dir():
        yield zarr.open_group(path, mode="r")
        return
    with ZipFile(path) as archive:
        members = list(map(PurePosixPath, archive.namelist()))
    group_paths = [member.parent.parts for member in members if member.name in ZARR_GROUP_FILES]
    if not group_paths:
        raise InputError("The archive contains no zarr store. Extract it, and pass its directory.", parameter="input")
    root_parts = min(group_paths, key=len)
    with ZipStore(path, mode="r") as store:
        yield zarr.open_group(store, path="/".join(root_parts), mode="r")


def _check_is_anndata(root: h5py.Group | zarr.Group) -> None:
    for name in ("obs", "var"):
        if name not in root:
            raise InputError(t"The input contains no AnnData: {name} is missing.", parameter="input")


def _should_stream(root: h5py.Group | zarr.Group) -> bool:
    """Whether a stored AnnData is large, and in a format whose matrices can stay on disk."""
    byte_count = sum(_count_bytes(root[name]) for name in ("X", "raw", "layers", "obsp", "varp") if name in root)
    return byte_count > STREAM_ABOVE and "encoding-type" in root.attrs


def _count_bytes(element: Any) -> int:
    """Return the uncompressed size of an array, or of all arrays in a group."""
    if isinstance(element, h5py.Group | zarr.Group):
        return sum(_count_bytes(element[name]) for name in element)
    return int(math.prod(element.shape) * element.dtype.itemsize) if element.shape else 0


def _open_backed(root: Any) -> ad.AnnData:
    """Read `root`, but leave matrices on disk. `backed="r"` would load all but X, and `read_lazy` needs dask."""

    def read_element(read: Callable[[Any], Any], name: str, element: Any, iospec: Any) -> Any:
        if MATRIX_ELEMENT_PATH.fullmatch(name.removeprefix(root.name)):
            if iospec.encoding_type in ("csr_matrix", "csc_matrix"):
                return ad.io.sparse_dataset(element)
            if getattr(element, "ndim", 0) == 2:
                return element
        return read(element)

    return cast(ad.AnnData, read_dispatched(root, read_element))
