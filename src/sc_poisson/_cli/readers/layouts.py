"""The files that each pipeline writes, and finding them in a directory."""

import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from natsort import natsorted

from ..._core.errors import InputError
from .text import TEXT_SUFFIXES


@dataclass(frozen=True)
class FileLayout:
    """The files of one matrix. Any of them may be gzipped."""

    matrix_pattern: str  # matches the file name; its groups are substituted into the stems
    genes_in: str
    cell_stems: tuple[str, ...] = ()  # alternatives, each with any of `TEXT_SUFFIXES`
    gene_stems: tuple[str, ...] = ()
    symbol_stems: tuple[str, ...] = ()  # an optional file of names, beside a file of gene ids
    matches_any_mtx: bool = False  # such a match is ignored beside a matrix with a specific name


SPLICING_CATEGORY = "mature|nascent|ambiguous|cell|nucleus"
LAYOUTS = (
    # Cell Ranger, Xenium, STARsolo and BD Rhapsody, also with the prefix or suffix of a sample in GEO
    FileLayout(r"(.*)matrix(.*)\.mtx", "rows", ("{0}barcodes{1}",), ("{0}features{1}", "{0}genes{1}")),
    FileLayout(r".*(?:feature_bc|cell_feature)_matrix\.h5", "rows"),
    # Parse
    FileLayout(r"(.*)(?:count_matrix|DGE)\.mtx", "columns", ("{0}cell_metadata",), ("{0}all_genes", "{0}genes")),
    # alevin-fry
    FileLayout(r"(.*quants_mat)\.mtx", "columns", ("{0}_rows",), ("{0}_cols",)),
    # bustools
    FileLayout(
        rf"(.+?)(?:\.(?:total|{SPLICING_CATEGORY}))?\.mtx",
        "columns",
        ("{0}.barcodes",),
        ("{0}.genes",),
        ("{0}.genes.names",),
        matches_any_mtx=True,
    ),
    # GEO, with another name for the matrix
    FileLayout(r"(.*[_.-]|).*\.mtx", "rows", ("{0}barcodes",), ("{0}features", "{0}genes"), matches_any_mtx=True),
    # BD Rhapsody
    FileLayout(r".*MolsPerCell(?:_Unfiltered)?\.csv", "columns"),
    # CosMx
    FileLayout(r".*exprMat_file\.csv", "columns"),
)
PIPELINE_NAMES = "Cell Ranger, Xenium, STARsolo, GEO, Parse, BD Rhapsody, CosMx, bustools or alevin-fry"
MAX_SEARCH_DEPTH = 5
# The directory of Cell Ranger multi that has one subdirectory per sample.
SAMPLE_DIRECTORY = "per_sample_outs"
# Substitutions (pattern, replacement) from the path of a matrix to that of a preferable version of it.
PREFERRED_VERSIONS = (
    (r"(?<![a-z])(?:raw|unfiltered)(?![a-z])", "filtered"),
    (r"_Unfiltered", ""),
    (rf"\.(?:{SPLICING_CATEGORY})\.mtx$", ".total.mtx"),
)


@dataclass(frozen=True)
class MatrixMarketFiles:
    """A matrix, and the files that name its rows and columns."""

    matrix: Path
    genes_in: str
    cells: Path
    genes: Path
    symbols: Path | None


def find_matrix_files(directory: Path) -> dict[str | None, Path]:
    """Return the matrix of each sample of a Cell Ranger multi run, or else the only matrix under the key None."""
    for parent in (directory, directory / SAMPLE_DIRECTORY, directory / "outs" / SAMPLE_DIRECTORY):
        if parent.name == SAMPLE_DIRECTORY and parent.is_dir():
            return {path.name: _find_matrix_file(path) for path in natsorted(parent.glob("[!.]*/"))}
    return {None: _find_matrix_file(directory)}


def get_table_orientation(path: Path) -> str | None:
    """Return the axis of the genes in the table at `path`, if its name is that of a pipeline's output."""
    return next((layout.genes_in for layout, _ in _match_layouts(path)), None)


def find_matrix_market_files(matrix_path: Path) -> MatrixMarketFiles:
    """Return the files of the first layout that is complete beside `matrix_path`."""
    missing_stems = []
    for layout, name_parts in _match_layouts(matrix_path):
        cell_stems, gene_stems, symbol_stems = (
            [stem.format(*name_parts) for stem in stems]
            for stems in (layout.cell_stems, layout.gene_stems, layout.symbol_stems)
        )
        cells, genes, symbols = (
            _find_text_file(matrix_path.parent, stems) for stems in (cell_stems, gene_stems, symbol_stems)
        )
        if cells and genes:
            return MatrixMarketFiles(matrix_path, layout.genes_in, cells, genes, symbols)
        missing_stems += gene_stems if cells else cell_stems
    raise InputError(
        t"{matrix_path.name} needs the names of its cells and genes in its directory, which has none of "
        t"{', '.join(f'{stem}.*' for stem in dict.fromkeys(missing_stems))}.",
        parameter="input",
    )


def _match_layouts(path: Path) -> list[tuple[FileLayout, tuple[str, ...]]]:
    name = path.name.removesuffix(".gz")
    return [(layout, match.groups()) for layout in LAYOUTS if (match := re.fullmatch(layout.matrix_pattern, name))]


def _find_text_file(directory: Path, stems: list[str]) -> Path | None:
    paths = (directory / "".join(parts) for parts in product(stems, TEXT_SUFFIXES, ("", ".gz")))
    return next(filter(Path.is_file, paths), None)


def _find_matrix_file(directory: Path) -> Path:
    """Return the only matrix in `directory` or, if there is none, in its subdirectories."""
    paths = _list_matrix_files(directory, range(1)) or _list_matrix_files(directory, range(1, MAX_SEARCH_DEPTH + 1))
    if not paths:
        raise InputError(
            t"The directory is not a zarr store, and has no matrix from {PIPELINE_NAMES}.", parameter="input"
        )
    if len(paths) > 1:
        file_names = ", ".join(str(path.relative_to(directory)) for path in paths)
        raise InputError(
            t"The directory has several matrices. Pass one of them as the input: {file_names}.", parameter="input"
        )
    return paths[0]


def _list_matrix_files(directory: Path, depths: range) -> list[Path]:
    """List the matrices at `depths` below `directory`: each in one format, and only in its `PREFERRED_VERSIONS`."""
    paths = sorted(path for depth in depths for path in directory.glob("/".join(["[!.]*"] * (depth + 1))))
    specific_paths = [path for path in paths if any(not layout.matches_any_mtx for layout, _ in _match_layouts(path))]
    specific_parents = {path.parent for path in specific_paths}
    paths = [path for path in paths if path in specific_paths or path.parent not in specific_parents]
    path_by_key: dict[str, Path] = {}
    for path in filter(_match_layouts, paths):
        key = re.sub(r"(/matrix\.mtx|\.h5)?(\.gz)?$", "", path.relative_to(directory).as_posix())
        path_by_key.setdefault(key, path)
    return [
        path
        for key, path in path_by_key.items()
        if not ({re.sub(*substitution, key) for substitution in PREFERRED_VERSIONS} - {key}) & path_by_key.keys()
    ]
