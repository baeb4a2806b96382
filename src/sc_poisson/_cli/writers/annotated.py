"""Writing annotated.h5ad, including the elements that anndata reads but does not write by default."""

import io
import shutil
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import anndata as ad
import h5py
import pandas as pd
import zarr
from anndata.abc import CSCDataset, CSRDataset
from anndata.experimental import write_dispatched

from .hdf5 import open_for_writing

ANNOTATION_ELEMENTS = ("obs", "var", "obsm", "varm", "uns")
MATRIX_MAPPINGS = ("layers", "obsp", "varp")
MATRIX_ELEMENTS = ("X", *MATRIX_MAPPINGS, "raw")
# Scanpy stores `anndata.acc` accessors in `uns`. `compat="0.14"` would also change the encoding of every mapping and
# data frame to one that older readers cannot open.
WRITE_FEATURES = ad.WriteCompat.DEFAULT.features | ad.WriteFeatures.ACCESSOR
RESERVED_KEYS = ("", ".", "_index")
COPY_CHUNK_ENTRIES = 2**23


def check_writable(adata: ad.AnnData) -> None:
    """Write the annotations to memory, so that an element that anndata cannot write is reported before the fit."""
    raw_var = None if adata.raw is None else adata.raw.var
    elements = {"obs": adata.obs, "var": adata.var, "uns": adata.uns, "raw_var": raw_var}
    with h5py.File(io.BytesIO(), "w") as file:
        _write_elements(file["/"], elements, check_failure=lambda: None)


def write_annotated(adata: ad.AnnData, streamed_h5ad: Path | None, path: Path) -> None:
    """Write `adata` to `path`. If it is backed by `streamed_h5ad`, copy that file and replace only the annotations."""
    element_names: tuple[str, ...] = ANNOTATION_ELEMENTS
    if streamed_h5ad is None:
        element_names += MATRIX_ELEMENTS
    else:
        shutil.copyfile(streamed_h5ad, path)
    with open_for_writing(path) as (root, check_failure):
        # Not `write_elem(root, "/", adata)`, which clears the copied file, adds a null `raw`, and rejects "/" in the
        # keys of `obsm` before they can be escaped.
        elements = {name: getattr(adata, name) for name in element_names}
        if streamed_h5ad is not None:
            elements |= _find_changed_mappings(adata, root)
        _write_elements(root, elements, check_failure)
        root.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})


def _find_changed_mappings(adata: ad.AnnData, root: h5py.Group) -> dict[str, dict[str, Any]]:
    """Return the `MATRIX_MAPPINGS` whose keys differ from those in the copied file, as after a refit drops a layer."""
    changed_mappings = {}
    for name in MATRIX_MAPPINGS:
        matrices = {key: matrix for key, matrix in getattr(adata, name).items() if key is not None}
        if set(matrices) != set(root.get(name, ())):
            changed_mappings[name] = {key: _open_copied_matrix(matrix, root) for key, matrix in matrices.items()}
    return changed_mappings


def _open_copied_matrix(matrix: Any, root: h5py.Group) -> Any:
    """Return the counterpart in `root` of a matrix that is backed by the input file, and any other one as it is."""
    if isinstance(matrix, CSRDataset | CSCDataset):
        return ad.io.sparse_dataset(root[matrix.group.name])
    return root[matrix.name] if isinstance(matrix, h5py.Dataset) else matrix


def _write_elements(root: h5py.Group, elements: Mapping[str, Any], check_failure: Callable[[], None]) -> None:
    """Write the `elements` that are not None."""
    callback = partial(_write_element, check_failure)
    with ad.settings.override(disallow_forward_slash_in_h5ad=False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Forward slashes", FutureWarning)
        for name, element in elements.items():
            if element is not None:
                writable = dict(element) if isinstance(element, Mapping) else element
                write_dispatched(root, name, writable, callback, compat=WRITE_FEATURES)


def _write_element(
    check_failure: Callable[[], None],
    write: Callable[..., None],
    group: h5py.Group,
    key: str,
    element: Any,
    **kwargs: Any,
) -> None:
    """Write one element, as the callback of `write_dispatched`, which calls it at every level of nesting."""
    check_failure()
    stored = element.group if isinstance(element, CSRDataset | CSCDataset) else element
    if isinstance(stored, h5py.HLObject):
        group[key] = stored  # it is already in this file, so a hard link suffices
    elif isinstance(element, CSRDataset | CSCDataset):
        matrix_group = group.create_group(key)
        matrix_group.attrs.update(element.group.attrs)
        for name in ("data", "indices", "indptr"):
            _copy_array(element.group[name], matrix_group, name, check_failure)
    elif isinstance(element, zarr.Array):
        _copy_array(element, group, key, check_failure)
    else:
        write(group, key, _escape_names(element), dataset_kwargs=kwargs["dataset_kwargs"])


def _escape_names(element: Any) -> Any:
    """Escape only the keys and column names that HDF5 cannot store. A column keeps its "/", as nested groups."""
    if isinstance(element, Mapping):
        # anndata lists X as the layer None.
        return {_escape_key(key): value for key, value in element.items() if key is not None}
    if not isinstance(element, pd.DataFrame):
        return element
    used_keys = {*RESERVED_KEYS, *element.columns}
    invalid_columns = [
        name for name in element if name in RESERVED_KEYS or ("/" in name and name.split("/")[0] in used_keys)
    ]
    frame = element.rename(columns={name: _escape_key(name) for name in invalid_columns})
    if frame.index.name in frame and not frame.index.to_series().equals(frame[frame.index.name]):
        frame = frame.rename_axis(index=None)
    return frame


def _escape_key(key: str) -> str:
    return f"{key}_" if key in RESERVED_KEYS else key.replace("/", "%2F")


def _copy_array(array: Any, group: h5py.Group, key: str, check_failure: Callable[[], None]) -> None:
    """Copy an array of a zarr store in chunks of rows.

    anndata would load a sparse matrix at once. Its chunked copy of a dense one cannot call `check_failure`, so after
    a full disk or Ctrl-C the remainder of the matrix would be buffered in memory.
    """
    dataset = group.create_dataset(key, array.shape, array.dtype)
    dataset.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
    rows_per_chunk = max(1, COPY_CHUNK_ENTRIES * array.shape[0] // max(1, array.size))
    for start in range(0, array.shape[0], rows_per_chunk):
        rows = slice(start, start + rows_per_chunk)
        dataset[rows] = array[rows]
        check_failure()
