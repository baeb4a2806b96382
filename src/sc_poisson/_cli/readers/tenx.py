"""Reading the HDF5 files of 10x Genomics."""

from pathlib import Path
from typing import Any

import h5py
from anndata import AnnData

from ..._anndata.inputs.genes import get_expression_mask
from ..._core.arrays import format_names
from ..._core.errors import InputError, Parameter
from .matrix_market import check_has_cells


def read_10x_h5(path: Path, genome: str | None) -> AnnData:
    """Read Cell Ranger's HDF5 file, with all feature types."""
    from scanpy import io

    with h5py.File(path, "r") as file:
        group_names = list(file)
    # Before version 3, Cell Ranger wrote one group per genome.
    is_legacy_format = "matrix" not in group_names
    if is_legacy_format and not genome and len(group_names) > 1:
        raise InputError(
            t"The file has several genomes. Pass {Parameter('genome')}: one of {format_names(group_names)}."
        )
    adata = io.read_10x_h5(path, genome=genome if is_legacy_format else None, gex_only=False)
    check_has_cells(adata.n_obs)
    if genome is not None and not is_legacy_format:
        adata = _select_genome(adata, genome)
    adata.var_names_make_unique()
    return adata


def _select_genome(adata: AnnData, genome: str) -> AnnData:
    """Drop the genes of other genomes. Scanpy would also drop the antibodies and guides, which have no genome."""
    genomes = [name for name in dict.fromkeys(adata.var.get("genome", ())) if name]
    if genome not in genomes:
        raise InputError(t"{Parameter('genome', genome)} is not among the file's genomes: {format_names(genomes)}.")
    counts: Any = adata.X
    counts.check_format()  # slicing crashes the process if an index is out of range
    return adata[:, (adata.var["genome"] == genome).to_numpy() | ~get_expression_mask(adata)].copy()
