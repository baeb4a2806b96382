"""The directories and archives that pipelines write."""

import gzip
import shutil

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from helpers import raises_input_error, to_dense
from scipy import io, sparse

from sc_poisson._cli.readers.files import open_input

# The matrix is square, so that only the layout gives its orientation.
COUNTS = np.random.default_rng(0).poisson(2, (6, 6))
CELLS = [f"c{index}" for index in range(6)]
GENES = ["A", "B", "HLA-A", "D", "E", "F"]
IDS = [f"ENSG{index:011}" for index in range(6)]
TENX_FILES = {"matrix.mtx.gz": COUNTS.T, "barcodes.tsv.gz": CELLS, "features.tsv.gz": GENES}


def join_columns(delimiter, *columns):
    return [delimiter.join(map(str, fields)) for fields in zip(*columns, strict=True)]


def add_prefix(prefix, files):
    return {prefix + name: content for name, content in files.items()}


DIRECTORIES = {
    "one column of genes": TENX_FILES,
    "headers": TENX_FILES
    | {"barcodes.tsv.gz": ["x", *CELLS], "features.tsv.gz": ["symbol\tid", *join_columns("\t", GENES, IDS)]},
    "STARsolo": TENX_FILES | {"UniqueAndMult-EM.mtx": COUNTS + 1},
    "GEO matrix name": {"GSE1_counts.mtx": COUNTS.T, "GSE1_barcodes.tsv": CELLS, "GSE1_genes.tsv": GENES},
    "GEO suffix": {
        "GSE1_matrix_a.mtx": COUNTS.T,
        "GSE1_barcodes_a.txt": CELLS,
        "GSE1_genes_a.csv": ['"","x"', *join_columns(",", range(1, 7), GENES)],
    },
    "Cell Ranger": add_prefix("outs/filtered_feature_bc_matrix/", TENX_FILES)
    | add_prefix("outs/raw_feature_bc_matrix/", TENX_FILES | {"matrix.mtx.gz": COUNTS + 1})
    | {"outs/filtered_feature_bc_matrix.h5": [], "outs/raw_feature_bc_matrix.h5": []},
    "Xenium": add_prefix("cell_feature_matrix/", TENX_FILES) | {"cells.csv.gz": []},
    "Parse": {
        "count_matrix.mtx": COUNTS,
        "all_genes.csv": ["gene_id,gene_name,genome", *join_columns(",", IDS, GENES, ["hg38"] * 6)],
        "cell_metadata.csv": ["bc_wells,sample", *join_columns(",", CELLS, "aaabbb")],
    },
    "bustools": {
        "x.total.mtx": COUNTS,
        "x.mature.mtx": COUNTS // 2,
        "x.barcodes.txt": CELLS,
        "x.genes.txt": IDS,
        "x.genes.names.txt": GENES,
    },
    "alevin-fry USA": {
        "alevin/quants_mat.mtx": np.hstack([COUNTS // 2, COUNTS // 3, COUNTS - COUNTS // 2 - COUNTS // 3]),
        "alevin/quants_mat_rows.txt": CELLS,
        "alevin/quants_mat_cols.txt": [gene + suffix for suffix in ("", "-U", "-A") for gene in GENES],
    },
    "BD Rhapsody": {
        "a_RSEC_MolsPerCell.csv": ["####", "## Sample: a", *pd.DataFrame(COUNTS, CELLS, GENES).to_csv().split()],
        "a_RSEC_MolsPerCell_Unfiltered.csv.gz": [],
    },
}


def write_files(directory, files):
    """Write each array as a Matrix Market file, and each list as lines."""
    for name, content in files.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with (gzip.open if name.endswith(".gz") else open)(path, "wb") as file:
            if isinstance(content, list):
                file.write("".join(f"{line}\n" for line in content).encode())
            else:
                io.mmwrite(file, sparse.coo_array(content))
    return directory


def read_input(path, genome=None, genes_in=None):
    with open_input(path, genome=genome, genes_in=genes_in, allow_streaming=False) as (adata, _):
        return adata


@pytest.mark.parametrize("name", DIRECTORIES)
def test_every_layout_gives_the_same_matrix(tmp_path, name):
    adata = read_input(write_files(tmp_path, DIRECTORIES[name]))
    pd.testing.assert_frame_equal(adata.to_df(), pd.DataFrame(COUNTS, CELLS, GENES), check_dtype=False)


def test_annotations_of_parse_are_kept(tmp_path):
    adata = read_input(write_files(tmp_path, DIRECTORIES["Parse"]))
    assert adata.obs["sample"].tolist() == list("aaabbb")
    assert adata.var.to_dict("list") == {"gene_ids": IDS, "genome": ["hg38"] * 6}


def test_transposed_matrix_is_oriented_by_the_numbers_of_names(tmp_path):
    files = TENX_FILES | {"matrix.mtx.gz": COUNTS[:4], "barcodes.tsv.gz": CELLS[:4]}
    np.testing.assert_array_equal(to_dense(read_input(write_files(tmp_path, files)).X), COUNTS[:4])


def test_cosmx_cells_are_named_by_field_and_exclude_unassigned_transcripts(tmp_path):
    table = pd.DataFrame({"fov": [1, 1, 1, 2, 2, 2], "cell_ID": [0, 1, 2] * 2}).join(pd.DataFrame(COUNTS, None, GENES))
    table.to_csv(tmp_path / "a_exprMat_file.csv", index=False)
    adata = read_input(tmp_path)
    assert adata.obs_names.tolist() == ["1_1", "1_2", "2_1", "2_2"]
    np.testing.assert_array_equal(to_dense(adata.X), COUNTS[[1, 2, 4, 5]])


def test_samples_of_cell_ranger_multi_are_concatenated_unless_empty(tmp_path, caplog):
    directory = tmp_path / "outs/per_sample_outs"
    for sample, cells in {"a": slice(2), "b": slice(0), "c": slice(2, 6)}.items():
        files = TENX_FILES | {"matrix.mtx.gz": COUNTS[cells].T, "barcodes.tsv.gz": CELLS[cells]}
        write_files(directory / sample / "count/sample_filtered_feature_bc_matrix", files)
    adata = read_input(tmp_path)
    pd.testing.assert_frame_equal(adata.to_df(), pd.DataFrame(COUNTS, CELLS, GENES), check_dtype=False)
    assert adata.obs["sample"].tolist() == list("aacccc")
    assert "'b' has no cells" in caplog.text
    with raises_input_error("input") as caught:
        read_input(directory / "b")
    assert "no cells" in str(caught.value)


def test_unfiltered_matrix_of_another_sample_is_not_ignored(tmp_path):
    write_files(tmp_path, add_prefix("a/raw/", TENX_FILES) | add_prefix("b/filtered/", TENX_FILES))
    with raises_input_error("input", values=["a/raw/matrix.mtx.gz, b/filtered/matrix.mtx.gz"]):
        read_input(tmp_path)


@pytest.mark.parametrize(("parameter", "value"), [("genome", "GRCh38"), ("genes_in", "rows")])
@pytest.mark.parametrize("name", ["in.h5ad", "directory", None])
def test_option_of_another_format_raises(tmp_path, name, parameter, value):
    (tmp_path / "in.h5ad").touch()
    write_files(tmp_path / "directory", TENX_FILES)
    with raises_input_error(parameter, values=[value]):
        read_input(name and tmp_path / name, **{parameter: value})


def test_genome_keeps_the_antibodies(tmp_path):
    matrix = sparse.csr_array(COUNTS)
    features = {
        "name": GENES,
        "id": IDS,
        "genome": ["human", "human", "mouse", "mouse", "", ""],
        "feature_type": ["Gene Expression"] * 4 + ["Antibody Capture"] * 2,
    }
    with h5py.File(tmp_path / "in.h5", "w") as file:
        group = file.create_group("matrix")
        group.update({name: getattr(matrix, name) for name in ("data", "indices", "indptr", "shape")})
        group["barcodes"] = np.array(CELLS, bytes)
        group.update({f"features/{name}": np.array(values, bytes) for name, values in features.items()})
    np.testing.assert_array_equal(to_dense(read_input(tmp_path / "in.h5", "human").X), COUNTS[:, [0, 1, 4, 5]])
    with raises_input_error("genome", values=["rat", "'human', 'mouse'"]):
        read_input(tmp_path / "in.h5", "rat")


@pytest.mark.parametrize("name", ["in.h5ad", "in.zarr", "flat.zarr.zip", "nested.zarr.zip"])
def test_streaming_depends_on_the_uncompressed_size(tmp_path, monkeypatch, name):
    adata = ad.AnnData(np.ones((500, 500), np.float32))
    adata.write_h5ad(tmp_path / "in.h5ad", compression="gzip")
    adata.write_zarr(tmp_path / "in.zarr")
    shutil.make_archive(tmp_path / "flat.zarr", "zip", tmp_path / "in.zarr")
    shutil.make_archive(tmp_path / "nested.zarr", "zip", tmp_path, "in.zarr")
    for threshold in (adata.X.nbytes - 1, adata.X.nbytes):
        monkeypatch.setattr("sc_poisson._cli.readers.files.STREAM_ABOVE", threshold)
        with open_input(tmp_path / name, genome=None, genes_in=None, allow_streaming=True) as (actual, _):
            assert isinstance(actual.X, np.ndarray) == (threshold == adata.X.nbytes)
            np.testing.assert_array_equal(actual.X[:], adata.X)
