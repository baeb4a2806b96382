"""The command, end to end, on the file formats that users have."""

import gzip
import signal
import subprocess
import sys
from pathlib import Path

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata.acc import A
from helpers import assert_same_fit, compiled, fit_models, raises_input_error, to_dense
from scipy import io, sparse

import sc_poisson as scp
from sc_poisson._cli import main
from sc_poisson._cli.writers import hdf5
from sc_poisson._cli.writers.manifest import MANIFEST_FILE
from sc_poisson._core.hints import Hint

OUTPUT_FILES = {"annotated.h5ad", "genes.csv", "model_fit.png", "model_support.png", "distributions.png", "report.html"}
MTX_HEADER = b"%%MatrixMarket matrix coordinate integer general"
EXECUTABLE = Path(sys.executable).with_name("sc-poisson")


def run_command(input_path, output_directory, *options):
    return main([str(input_path), "-o", str(output_directory), *options])


def run_point_fit(input_path, output_directory, *options):
    return run_command(input_path, output_directory, "--size-factors", "s", "--models", "point", *options)


def read_gene_table(output_directory, adata, groups=("",)):
    """Read genes.csv in the library's row order."""
    table = pd.read_csv(output_directory / "genes.csv", keep_default_na=False, dtype={"gene": str})
    keys = [table["gene"].str.removeprefix("'"), table.get("group", pd.Series("", table.index))]
    return table.set_index(keys).loc[pd.MultiIndex.from_product([adata.var_names, groups])].reset_index(drop=True)


def list_file_names(directory):
    return {path.name for path in directory.iterdir()} - {MANIFEST_FILE}


@pytest.fixture
def input_path(tmp_path):
    return tmp_path / "in.h5ad"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture(params=[False, True], ids=["loaded", "streamed"])
def is_streamed(request, monkeypatch):
    monkeypatch.setattr("sc_poisson._cli.readers.files.STREAM_ABOVE", 0 if request.param else 1e9)
    return request.param


def write_10x_mtx(directory, prefix="", feature_stem="features", suffix=""):
    """Write 20 cells and 40 genes, whose names are all "NA", and return the counts."""
    counts = np.random.default_rng(0).poisson(np.random.default_rng(1).gamma(1, 3, 40), (20, 40))
    open_file = gzip.open if suffix else open
    type_field = "\tGene Expression" if feature_stem == "features" else ""
    with open_file(directory / f"{prefix}matrix.mtx{suffix}", "wb") as file:
        io.mmwrite(file, sparse.coo_array(counts.T))
    with open_file(directory / f"{prefix}barcodes.tsv{suffix}", "wt") as file:
        file.writelines(f"cell{index}\n" for index in range(20))
    with open_file(directory / f"{prefix}{feature_stem}.tsv{suffix}", "wt") as file:
        file.writelines(f"id{index}\tNA{type_field}\n" for index in range(40))
    return counts


def write_legacy_10x_h5(path, genomes):
    """Write 8 cells and 30 genes for each of `genomes`, and return the counts by genome."""
    rng = np.random.default_rng(0)
    counts = {genome: sparse.csr_array(rng.poisson(2, (8, 30)).astype(np.int32)) for genome in genomes}
    with h5py.File(path, "w") as file:
        for genome, matrix in counts.items():
            names = np.array([f"{genome}{index}" for index in range(30)], dtype=bytes)
            datasets = {name: getattr(matrix, name) for name in ("data", "indices", "indptr")}
            datasets |= {"shape": [30, 8], "barcodes": np.arange(8).astype(bytes), "genes": names, "gene_names": names}
            file.create_group(genome).update(datasets)
    return counts


@compiled
def test_second_process_runs_the_default_analysis_without_compiling(tmp_path, output_directory):
    assert main(["-o", str(tmp_path / "first")]) == 0
    process = subprocess.run([EXECUTABLE, "-o", output_directory], capture_output=True, text=True, check=True)
    assert "700 of 700 cells" in process.stdout
    assert "compiling" not in process.stderr
    assert list_file_names(output_directory) == OUTPUT_FILES


@compiled
def test_without_a_writable_cache_kernels_compile_and_log_a_notice():
    script = (
        "from numba.core import caching; caching.CacheImpl._locator_classes = []\n"
        "import numpy as np; from sc_poisson._observation.single_gene.interpolation import scatter_columns\n"
        "out = np.zeros((1, 1)); scatter_columns(np.ones((1, 1)), np.zeros(1, int), 3.0, 0, out); print(out)"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert process.stdout.strip() == "[[3.]]"
    assert "sc_poisson is compiling" in process.stderr


def test_outputs_match_the_library(simulated_adata, input_path, output_directory, is_streamed, capsys, request):
    if not is_streamed:  # the figures and the report are more likely to fail on matrices that are on disk
        request.getfixturevalue("stub_figures")
    adata = simulated_adata
    adata.var_names = ["=1+1", "MARCH1", "NA", *adata.var_names[3:]]
    adata.layers["counts"] = adata.X.copy()
    adata.raw = adata
    adata.obsp["graph"] = np.eye(adata.n_obs)
    adata.X = np.log1p(to_dense(adata.X))
    adata.write_h5ad(input_path)
    input_bytes = input_path.read_bytes()
    assert (
        run_command(input_path, output_directory, "--size-factors", "s", "--models", "gamma", "--groupby", "type") == 0
    )
    assert input_path.read_bytes() == input_bytes
    assert "adata.layers['counts']" in capsys.readouterr().out
    expected = fit_models(adata, models="gamma", groupby="type")
    annotated = ad.read_h5ad(output_directory / "annotated.h5ad")
    table = read_gene_table(output_directory, adata, expected["group"].unique().tolist())
    for actual in (table, scp.get.model_comparison(annotated, "type")):
        assert_same_fit(actual, expected, atol=1e-9)
    assert table["gene"].unique()[:3].tolist() == ["'=1+1", "MARCH1", "NA"]
    assert annotated.raw.shape == adata.shape
    assert "graph" in annotated.obsp


@pytest.mark.parametrize(
    ("options", "parameters"),
    [
        (["--batch-key", "batch", "type"], {"batch_key": ["batch", "type"]}),
        (["--covariates", "z"], {"covariates": "z"}),
        (["--measurement-dispersion", "0.2"], {"measurement_dispersion": 0.2}),
        (["--layer", "estimates", "--round-counts"], {"layer": "estimates", "round_counts": True}),
    ],
    ids=["batches", "covariates", "dispersion", "layer"],
)
def test_options_are_passed_to_compare_models(
    simulated_adata, input_path, output_directory, stub_figures, options, parameters
):
    adata = simulated_adata[:40, 2:4].copy()
    adata.layers["estimates"] = to_dense(adata.X) + np.random.default_rng(0).uniform(1, 2, adata.shape)
    adata.write_h5ad(input_path)
    assert run_point_fit(input_path, output_directory, *options) == 0
    table = read_gene_table(output_directory, adata)
    assert_same_fit(table, fit_models(adata, models="point", **parameters), atol=1e-9)
    default_logliks = fit_models(adata, models="point")["loglik_point"].to_numpy()
    assert np.abs(table["loglik_point"] - default_logliks).max() > 0.1


def test_check_counts_and_n_jobs_are_passed_to_the_library(
    simulated_adata, input_path, output_directory, stub_figures, assert_command_error
):
    simulated_adata.var_names += "-ACGTACGTACGT"
    simulated_adata.write_h5ad(input_path)
    assert "pass --no-check-counts" in assert_command_error(input_path, hint=Hint.SKIP_COUNT_CHECKS)
    assert "--n-jobs" in assert_command_error(
        input_path, "--no-check-counts", "--n-jobs", "0", parameter="n_jobs", values=[0]
    )
    assert run_point_fit(input_path, output_directory, "--no-check-counts") == 0


def test_10x_h5_with_several_genomes_needs_genome(tmp_path, output_directory, stub_figures, assert_command_error):
    path = tmp_path / "in.h5"
    counts = write_legacy_10x_h5(path, ["human", "mouse"])
    assert "Pass --genome" in assert_command_error(path, parameter="genome", values=["human", "mouse"])
    assert run_command(path, output_directory, "--models", "point", "--genome", "mouse") == 0
    annotated = ad.read_h5ad(output_directory / "annotated.h5ad")
    np.testing.assert_array_equal(to_dense(annotated.X), to_dense(counts["mouse"]))


def test_zarr_store_is_fitted_and_copied(
    simulated_adata, tmp_path, output_directory, monkeypatch, is_streamed, stub_figures
):
    monkeypatch.setattr("sc_poisson._cli.writers.annotated.COPY_CHUNK_ENTRIES", 200)
    adata = simulated_adata
    counts = to_dense(adata.X)
    adata.layers["dense"] = counts
    adata.layers["csc"] = sparse.csc_matrix(counts)
    adata.raw = adata
    adata.obsp["graph"] = sparse.eye(adata.n_obs, format="csr")
    adata.write_zarr(tmp_path / "store")
    if is_streamed:
        monkeypatch.delattr(ad, "read_zarr")
    assert run_point_fit(tmp_path / "store", output_directory) == 0
    annotated = ad.read_h5ad(output_directory / "annotated.h5ad")
    for matrix in (annotated.X, annotated.layers["dense"], annotated.layers["csc"], annotated.raw.X):
        np.testing.assert_array_equal(to_dense(matrix), counts)
    assert annotated.obsp["graph"].nnz == adata.n_obs
    assert_same_fit(annotated.var, fit_models(adata, models="point"), atol=1e-9)


@pytest.mark.parametrize(
    ("prefix", "feature_stem", "suffix"), [("", "genes", ""), ("", "features", ""), ("GSM1_a_", "genes", ".gz")]
)
def test_10x_directory_is_read(tmp_path, output_directory, stub_figures, prefix, feature_stem, suffix):
    counts = write_10x_mtx(tmp_path, prefix, feature_stem, suffix)
    assert run_command(tmp_path, output_directory, "--models", "point", "--genes", "NA-2", "7") == 0
    annotated = ad.read_h5ad(output_directory / "annotated.h5ad")
    np.testing.assert_array_equal(to_dense(annotated.X), counts)
    assert annotated.obs_names[1] == "cell1"
    assert annotated.var_names[1] == "NA-1"
    assert annotated.var["gene_ids"].iloc[1] == "id1"
    assert ("feature_types" in annotated.var) == (feature_stem == "features")


def test_10x_directory_with_several_samples_needs_a_file(
    tmp_path, output_directory, assert_command_error, stub_figures
):
    for prefix in ("a_", "b_"):
        write_10x_mtx(tmp_path, prefix, suffix=".gz")
    assert_command_error(tmp_path, parameter="input", values=["a_matrix.mtx.gz, b_matrix.mtx.gz"])
    assert run_command(tmp_path / "b_matrix.mtx.gz", output_directory, "--models", "point") == 0


@pytest.mark.parametrize(
    ("file_name", "corrupt_content", "parameter", "values"),
    [
        ("features.tsv.gz", lambda _: gzip.compress(b"ACTB\n" * 41), "input", [41, 40, "header"]),
        ("barcodes.tsv.gz", lambda _: gzip.compress(b"a\nb\n"), "input", [2, "matrix.mtx.gz", 20]),
        ("barcodes.tsv.gz", lambda _: b"text", None, ["Not a gzipped file"]),
        ("matrix.mtx.gz", lambda content: content[:-100], None, ["ended before"]),
        ("matrix.mtx.gz", lambda content: gzip.compress(gzip.decompress(content)[:-1] + bytes(9)), "input", []),
        ("matrix.mtx.gz", lambda _: gzip.compress(MTX_HEADER + b"\r\n2 2 3\r\n1 1 1\r"), None, ["Truncated"]),
        ("features.tsv.gz", None, "input", ["features.*, genes.*"]),
    ],
    ids=["extra line", "row count", "not gzip", "truncated gzip", "NUL bytes", "unterminated line", "missing file"],
)
def test_corrupt_10x_file_is_named_in_the_error(
    tmp_path, assert_command_error, file_name, corrupt_content, parameter, values
):
    write_10x_mtx(tmp_path, suffix=".gz")
    path = tmp_path / file_name
    if corrupt_content is None:
        path.unlink()
    else:
        path.write_bytes(corrupt_content(path.read_bytes()))
    message = assert_command_error(tmp_path, parameter=parameter, values=values)
    assert ("matrix.mtx.gz" if corrupt_content is None else file_name) in message


@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
def test_elements_that_anndata_does_not_write_by_default_are_preserved(
    simulated_adata, input_path, output_directory, is_streamed, stub_figures
):
    adata = simulated_adata
    adata.raw = adata
    adata.write_h5ad(input_path)
    notes = pd.array(["a", None] * (adata.n_obs // 2), dtype="string")
    with h5py.File(input_path, "r+") as file:
        ad.io.write_elem(file["obs"], "notes", notes)
        file["obs"].move("z", "CD4/CD8")
        file["obs"].attrs["column-order"] = ["s", "notes", "CD4/CD8"]
        del file["raw/var"]
        file.create_dataset("raw/var/_index", data=list(adata.var_names), dtype=h5py.string_dtype())
    assert run_point_fit(input_path, output_directory) == 0
    annotated = ad.read_h5ad(output_directory / "annotated.h5ad")
    assert annotated.obs["notes"].isna().tolist() == notes.isna().tolist()
    assert annotated.obs["CD4/CD8"].tolist() == adata.obs["z"].tolist()
    assert annotated.raw.var.iloc[:, 0].tolist() == adata.var_names.tolist()
    assert "loglik_point" in annotated.var


def test_keys_that_hdf5_cannot_store_are_escaped(
    simulated_adata, input_path, output_directory, is_streamed, stub_figures
):
    simulated_adata.obsm["a/b"] = np.ones((simulated_adata.n_obs, 2))
    simulated_adata.uns["outer"] = {"a/b": {".": 1}}
    simulated_adata.write_h5ad(input_path, compat="0.14")
    assert run_point_fit(input_path, output_directory) == 0
    annotated = ad.read_h5ad(output_directory / "annotated.h5ad")
    assert "a%2Fb" in annotated.obsm
    assert annotated.uns["outer"] == {"a%2Fb": {"._": 1}}


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_accessors_in_uns_are_preserved(simulated_adata, tmp_path, output_directory, is_streamed, file_format, request):
    if (file_format, is_streamed) != ("h5ad", True):  # one run with the figures and the report suffices
        request.getfixturevalue("stub_figures")
    params = {"groupby": A.obs["type"], "use": A.layers["counts"]}
    simulated_adata.uns["scanpy_tool"] = {"params": params}
    simulated_adata.uns["accessor"] = A.X
    path = tmp_path / f"in.{file_format}"
    getattr(simulated_adata, f"write_{file_format}")(path, compat="0.14")
    assert run_point_fit(path, output_directory) == 0
    annotated = ad.read_h5ad(output_directory / "annotated.h5ad")
    assert annotated.uns["scanpy_tool"]["params"] == params
    assert annotated.uns["accessor"] == A.X
    assert "loglik_point" in annotated.var
    with h5py.File(output_directory / "annotated.h5ad") as file:
        assert "column-order" in file["var"].attrs  # the encoding that readers before anndata 0.14 can open


@compiled
@pytest.mark.parametrize("input_kind", ["embedded", "10x_h5"])
def test_command_runs_under_the_scanpy_v2_preset(tmp_path, output_directory, monkeypatch, input_kind):
    monkeypatch.setattr("sc_poisson._cli.command.DPI", 20)
    arguments = ["--groupby", "phase", "--compare", "bulk_labels", "--reference", "rest", "--no-replicates"]
    if input_kind == "10x_h5":
        write_legacy_10x_h5(tmp_path / "in.h5", ["human"])
        arguments = [str(tmp_path / "in.h5")]
    with sc.settings.override(preset=sc.Preset.ScanpyV2Preview):
        assert main([*arguments, "-o", str(output_directory)]) == 0
    assert list_file_names(output_directory) >= OUTPUT_FILES


@compiled
def test_command_runs_with_the_scanpy_v2_preset_in_the_environment(tmp_path, output_directory, monkeypatch):
    monkeypatch.setenv("SCANPY_PRESET", sc.Preset.ScanpyV2Preview.value)
    write_legacy_10x_h5(tmp_path / "in.h5", ["human"])  # Scanpy reads this format
    script = (
        "import sys, scanpy; from sc_poisson._cli import main\n"
        "assert scanpy.settings.preset is scanpy.Preset.ScanpyV2Preview\n"
        "sys.exit(main())"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "in.h5", "-o", output_directory], check=True)
    assert list_file_names(output_directory) == OUTPUT_FILES


def test_recover_counts_hint_resolves_the_error(
    input_path, output_directory, is_streamed, stub_figures, assert_command_error
):
    counts = np.random.default_rng(0).poisson(np.geomspace(0.3, 5, 60), (20, 60))
    values = np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True))
    ad.AnnData(sparse.csr_matrix(values)).write_h5ad(input_path)
    assert "Pass --recover-counts to" in assert_command_error(input_path, hint=Hint.RECOVER_COUNTS)
    assert run_command(input_path, output_directory, "--recover-counts", "--models", "point") == 0
    annotated = ad.read_h5ad(output_directory / "annotated.h5ad")
    np.testing.assert_array_equal(to_dense(annotated.layers["counts"]), counts)


def test_unwritable_element_fails_before_the_fit(simulated_adata, input_path, monkeypatch, assert_command_error):
    simulated_adata.write_h5ad(input_path)
    simulated_adata.uns["opaque_object"] = object()
    monkeypatch.setattr(ad, "read_h5ad", lambda _: simulated_adata)
    assert_command_error(input_path, "--size-factors", "s", "--models", "point", values=["opaque_object"])
    assert "loglik_point" not in simulated_adata.var


@pytest.mark.parametrize(
    ("name", "parameter", "cause"),
    [
        ("none.h5ad", "input", "does not exist"),
        ("notes.pdf", "input", "is not an .h5ad file"),
        ("text.h5ad", None, "file signature not found"),
        ("other.h5", None, "missing"),
        ("other.h5ad", "input", "contains no AnnData"),
        ("directory", "input", "has no matrix from Cell Ranger"),
    ],
)
def test_error_for_an_unreadable_input_names_the_path_and_the_cause(
    tmp_path, assert_command_error, name, parameter, cause
):
    for text_name in ("notes.pdf", "text.h5ad"):
        (tmp_path / text_name).write_text("text")
    for hdf5_name in ("other.h5", "other.h5ad"):
        with h5py.File(tmp_path / hdf5_name, "w") as file:
            file["x/a"] = [1]
    (tmp_path / "directory/genes.csv").mkdir(parents=True)
    message = assert_command_error(tmp_path / name, parameter=parameter, values=[name])
    prefix = f"sc-poisson: {tmp_path / name}: "
    assert message.startswith(prefix)
    assert cause in message.removeprefix(prefix)


def test_invalid_output_directory_is_rejected(simulated_adata, tmp_path, assert_command_error):
    input_path = tmp_path / "annotated.h5ad"
    simulated_adata.write_h5ad(input_path)
    (tmp_path / "occupied/genes.csv").mkdir(parents=True)
    assert "would overwrite the input" in assert_command_error(input_path, out=tmp_path, parameter="out")
    assert "is a file" in assert_command_error(input_path, out=input_path, parameter="out")
    assert "genes.csv is a directory" in assert_command_error(input_path, out=tmp_path / "occupied", parameter="out")


def test_only_the_outputs_that_the_options_select_are_protected_before_the_fit(
    simulated_adata, tmp_path, input_path, stub_figures, assert_command_error, monkeypatch
):
    simulated_adata.write_h5ad(input_path)
    (tmp_path / "comparison.csv").write_text("from DESeq2")
    assert run_point_fit(input_path, tmp_path) == 0
    assert (tmp_path / "comparison.csv").read_text() == "from DESeq2"
    monkeypatch.delattr(scp.tl, "compare_groups")
    options = ["--compare", "type", "--reference", "a", "--no-replicates"]
    assert_command_error(input_path, *options, out=tmp_path, parameter="out", values=["comparison.csv"])


@pytest.mark.parametrize("write_options", [{}, {"compat": "0.14"}])
def test_streamed_output_drops_only_the_layers_of_a_replaced_fit(
    simulated_adata, input_path, output_directory, stub_figures, monkeypatch, write_options
):
    monkeypatch.setattr("sc_poisson._cli.readers.files.STREAM_ABOVE", 0)
    counts = to_dense(simulated_adata.X)
    simulated_adata.layers.update(dense=counts, sparse=sparse.csr_matrix(counts))
    scp.tl.compare_models(simulated_adata, models="gamma", size_factors="s")
    scp.tl.posterior_mean(simulated_adata, model="gamma")
    simulated_adata.write_h5ad(input_path, **write_options)
    assert run_point_fit(input_path, output_directory, "--batch-key", "batch") == 0
    annotated = ad.read_h5ad(output_directory / "annotated.h5ad")
    assert "posterior_mean" not in annotated.layers
    for name in ("dense", "sparse"):
        np.testing.assert_array_equal(to_dense(annotated.layers[name]), counts)


def test_unknown_gene_is_rejected(simulated_adata, input_path, assert_command_error):
    simulated_adata.write_h5ad(input_path)
    assert_command_error(input_path, "--genes", "CD4", parameter="genes", values=["CD4"])


@pytest.mark.parametrize("size_fraction", [0.1, 0.6, 0.999])
def test_full_disk_leaves_earlier_outputs_unchanged(
    simulated_adata, input_path, output_directory, is_streamed, stub_figures, run_failing_command, size_fraction
):
    resource = pytest.importorskip("resource")
    simulated_adata.write_h5ad(input_path)
    assert run_point_fit(input_path, output_directory) == 0
    annotated_path = output_directory / "annotated.h5ad"
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(size_fraction * annotated_path.stat().st_size), hard_limit))
    try:
        message = run_failing_command(input_path, "--size-factors", "s", "--models", "point", out=output_directory)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    assert f"writing {annotated_path}: [Errno 27] File too large" in message


def test_writes_buffered_after_a_failure_are_read_back(tmp_path):
    buffer = bytearray(b"??????")
    with hdf5._DeferredErrorFile(tmp_path / "file", "w+") as file:
        file.write(b"abcd")
        file.handle_interrupt(signal.SIGINT, None)
        file.seek(3)
        file.write(b"XY")
        file.seek(1)
        file.readinto(buffer)
    assert buffer == b"bcXY\0\0"


@pytest.mark.parametrize(("signal_number", "expected_status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
@pytest.mark.parametrize(("owner", "name"), [(hdf5._DeferredErrorFile, "write"), (scp.tl, "compare_models")])
def test_signal_leaves_no_output(
    simulated_adata,
    tmp_path,
    input_path,
    output_directory,
    monkeypatch,
    stub_figures,
    signal_number,
    expected_status,
    owner,
    name,
):
    original_function = getattr(owner, name)

    def interrupt_and_call(*arguments, **options):
        signal.raise_signal(signal_number)
        return original_function(*arguments, **options)

    def fail_on_signal(*_):
        pytest.fail("the command installed no handler")

    simulated_adata.write_h5ad(input_path)
    monkeypatch.setattr(owner, name, interrupt_and_call)
    original_handler = signal.signal(signal_number, fail_on_signal)  # a shell's background job ignores SIGINT
    try:
        assert run_point_fit(input_path, output_directory) == expected_status
    finally:
        assert signal.signal(signal_number, original_handler) is fail_on_signal
    assert list(tmp_path.iterdir()) == [input_path]


@pytest.mark.parametrize(
    ("models", "has_verdicts", "expected_gap_lines"),
    [
        ("point", False, []),
        ("point point_expfam", False, []),
        ("gamma", True, []),
        ("unimodal", True, ["Every unimodal fit"]),
        ("npmle", True, ["Every unimodal and NPMLE fit"]),
    ],
)
def test_summary_describes_only_the_fitted_models(
    simulated_adata, input_path, output_directory, capsys, stub_figures, models, has_verdicts, expected_gap_lines
):
    simulated_adata[:40, :3].copy().write_h5ad(input_path)
    assert run_command(input_path, output_directory, "--size-factors", "s", "--models", *models.split()) == 0
    lines = capsys.readouterr().out.splitlines()
    assert bool({"Verdicts:", "Patterns:"} & set(lines)) == has_verdicts
    assert (output_directory / "model_support.png").exists() == has_verdicts
    assert [line.partition(" is within")[0] for line in lines if "within" in line] == expected_gap_lines


@compiled
@pytest.mark.parametrize(
    "name",
    [
        "10x_mtx_v2",
        "10x_mtx_v3_antibody",
        "10x_v2_small.h5",
        "10x_v3_small.h5",
        "smfish.h5ad",
        "zheng_gemcode_control.h5ad",
    ],
)
@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
def test_real_count_files_match_the_library(data_directory, tmp_path, stub_figures, name):
    path = data_directory / "data" / "forms" / name
    read_file = {".h5ad": ad.read_h5ad, ".h5": sc.io.read_10x_h5, "": sc.io.read_10x_mtx}[path.suffix]
    adata = read_file(path)
    scp.tl.compare_models(adata)
    assert run_command(path, tmp_path) == 0
    annotated = ad.read_h5ad(tmp_path / "annotated.h5ad")
    assert_same_fit(scp.get.model_comparison(annotated), adata.var, atol=1e-9)


@compiled
@pytest.mark.parametrize(
    ("name", "hint", "values"),
    [("fractional_counts.h5ad", Hint.ROUND_COUNTS, []), ("scaled.h5ad", Hint.RECOVER_COUNTS, ["scaled values"])],
)
@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
def test_real_files_without_counts_fail_until_the_hint_is_followed(
    data_directory, tmp_path, assert_command_error, stub_figures, name, hint, values
):
    path = data_directory / "data" / "forms" / name
    adata = ad.read_h5ad(path)
    with raises_input_error(hint=hint, values=values):
        scp.tl.compare_models(adata)
    assert "not counts" in assert_command_error(path, hint=hint, values=values)
    if hint is Hint.RECOVER_COUNTS:
        scp.pp.recover_counts(adata)
        assert run_command(path, tmp_path, "--recover-counts", "--models", "point") == 0
    scp.tl.compare_models(adata, round_counts=True, mask_var=np.arange(adata.n_vars) < 200)
    assert adata.var["fit_gap"].max() <= 0.05
