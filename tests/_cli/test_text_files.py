"""Tables of counts and of labels, as GEO, R, Cell Ranger and spreadsheets write them."""

import csv
import gzip
from itertools import product

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import raises_input_error

from sc_poisson._cli.readers.count_table import read_count_table
from sc_poisson._cli.readers.labels import add_labels

BARCODES = ["AAACCTGAGA" + "".join(suffix) for suffix in product("ACGT", "ACG")]
GENES = ["ACTB", "GAPDH", "MALAT1", "NA", "007", "MARCH1", "1-Mar"]
COUNTS = pd.DataFrame(np.random.default_rng(0).poisson(1.5, (len(GENES), len(BARCODES))), GENES, BARCODES)
LABELS = pd.DataFrame({"type, fine": ["T; naive", 'B "é"', "NA", "007"] * 3, "age": np.arange(12) / 2}, BARCODES)

# A function that serializes a data frame, by the name of the file that it is written to.
DIALECTS = {
    "default.csv": pd.DataFrame.to_csv,
    "tabs.tsv": lambda frame: frame.to_csv(sep="\t", index_label="name"),
    "compressed.txt.gz": lambda frame: frame.to_csv(sep="\t"),
    "semicolons.csv": lambda frame: frame.to_csv(sep=";"),
    "byte_order_mark.csv": lambda frame: "\ufeff" + frame.to_csv(),
    "windows.CSV": lambda frame: frame.to_csv().replace("\n", "\r\n"),
    "quoted.csv": lambda frame: frame.to_csv(quoting=csv.QUOTE_ALL),
    "empty_rows.csv": lambda frame: "\n,,\n" + frame.to_csv().replace("\n", "\n\n,,\n"),
    "empty_column.csv": lambda frame: frame.to_csv().replace("\n", ",\n"),
    "reversed.csv": lambda frame: frame[::-1].to_csv(),
    "r_write_table.txt": lambda frame: frame.to_csv(sep=" ", index_label=False, quoting=csv.QUOTE_NONNUMERIC),
    "row_numbers.csv": lambda frame: frame.reset_index(names="name").to_csv(),
    "excel_sep_line.csv": lambda frame: "sep=;\r\n" + frame.to_csv(sep=";"),
    "title.csv": lambda frame: "Experiment 3\n" + frame.to_csv(),
    "padded_title.csv": lambda frame: "Experiment 3, day 2;;\n;;\nby Ana;;\n" + frame.to_csv(sep=";"),
    "comments.tsv": lambda frame: '####\n# made by "a, b, c\n#\n' + frame.to_csv(sep="\t", index_label="#name"),
    "comments_above_r_header.txt": lambda frame: (
        "# a b\n# made by a long command line\n"
        + frame.to_csv(sep=" ", quoting=csv.QUOTE_NONNUMERIC, index_label=False)
    ),
    "merged_cells_above_header.csv": lambda frame: "Names,Values" + "," * (frame.shape[1] - 1) + "\n" + frame.to_csv(),
    "names_last.csv": lambda frame: frame.assign(name=frame.index).to_csv(index=False),
    "combined.csv": lambda frame: (
        "\ufeff;;\r\n" + frame[::-1].to_csv(sep=";", lineterminator="\r\n\r\n", quoting=csv.QUOTE_ALL)
    ),
}


@pytest.fixture
def write_file(tmp_path):
    """Write text or bytes to a file, gzipped if its name ends in .gz, and return the path."""

    def write_content(content, file_name="table.csv"):
        data = content if isinstance(content, bytes) else content.encode()
        path = tmp_path / file_name
        path.write_bytes(gzip.compress(data) if file_name.endswith(".gz") else data)
        return path

    return write_content


def read_labels(path, obs_names=BARCODES, **columns):
    """Return the `obs` of cells named `obs_names` after adding the columns of `path`."""
    adata = ad.AnnData(obs=pd.DataFrame(columns, index=obs_names))
    add_labels(adata, path, label_columns=(), missing_labels=())
    return adata.obs


@pytest.mark.parametrize("file_name", DIALECTS)
def test_every_dialect_gives_the_same_result(write_file, file_name):
    serialize = DIALECTS[file_name]
    for table in (COUNTS, COUNTS.T):
        adata = read_count_table(write_file(serialize(table), file_name), None)
        assert adata.shape == COUNTS.T.shape
        np.testing.assert_array_equal(adata[BARCODES, GENES].X.toarray(), COUNTS.T)
    obs = read_labels(write_file(serialize(LABELS), file_name))
    assert obs.to_dict("list") == LABELS.to_dict("list")


def test_three_decimals_are_fractions_if_any_value_is_below_one(write_file):
    table = COUNTS.astype(str)
    table.iloc[[1, 3], 2] = ["1.250", "0.500"]
    assert read_count_table(write_file(table.to_csv()), None).X[2, [1, 3]].toarray().tolist() == [[1.25, 0.5]]


def test_only_nonzero_counts_are_stored(write_file):
    adata = read_count_table(write_file(COUNTS.astype(float).to_csv()), None)
    assert (adata.X.format, adata.X.dtype, adata.X.nnz) == ("csr", np.float32, np.count_nonzero(COUNTS))


def test_orientation_is_inferred_from_gene_names_or_barcodes_and_otherwise_required(write_file):
    cell_names = [f"c{index}" for index in range(12)]
    gene_names = [f"g{index}" for index in range(7)]
    for table in (COUNTS.set_axis(cell_names, axis=1), COUNTS.set_axis(gene_names)):
        assert [read_count_table(write_file(frame.to_csv()), None).n_obs for frame in (table, table.T)] == [12, 12]
    path = write_file(COUNTS.set_axis(cell_names, axis=1).set_axis(gene_names).to_csv())
    with raises_input_error("genes_in", values=["g0", "c0", "rows", "columns"]):
        read_count_table(path, None)
    assert [read_count_table(path, genes_in).n_obs for genes_in in ("rows", "columns")] == [12, 7]


@pytest.mark.parametrize(
    "gene_ids", [[f"ENSG{index:011}" for index in range(7)], [str(number) for number in range(100, 107)]]
)
@pytest.mark.parametrize("column_order", [["GeneID", "Symbol"], ["Symbol", "GeneID"]], ids=["id first", "symbol first"])
@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_genes_are_indexed_by_symbol_with_ids_in_var(write_file, gene_ids, column_order):
    annotations = pd.DataFrame({"GeneID": gene_ids, "Symbol": ["A", "B", "A", "", "C", "D", "E"]}, GENES)[column_order]
    adata = read_count_table(write_file(annotations.assign(Length=900).join(COUNTS).to_csv(index=False)), None)
    assert adata.var_names.tolist() == ["A", "B", "A-1", gene_ids[3], "C", "D", "E"]
    assert adata.var["gene_ids"].tolist() == gene_ids
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS.T)


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
def test_text_columns_become_obs_and_duplicate_genes_are_made_unique(write_file):
    table = pd.concat([LABELS.iloc[:, :1], COUNTS.T.rename(columns={"1-Mar": "ACTB"})], axis=1)
    adata = read_count_table(write_file(table.to_csv()), None)
    assert adata.var_names.tolist() == [*GENES[:-1], "ACTB-1"]
    assert adata.obs["type, fine"].tolist() == LABELS["type, fine"].tolist()


def replace_count(row_index, field):
    """Return `COUNTS` as CSV, with `field` in the third column of one row."""
    table = COUNTS.astype(str)
    table.iloc[row_index, 2] = field
    return table.to_csv()


@pytest.mark.parametrize(
    ("content", "values"),
    [
        pytest.param("", ["delimiter"], id="empty"),
        pytest.param(",a,b\n", [3], id="only a header"),
        pytest.param(COUNTS.to_csv()[:-6], ["1-Mar", 11, 13, ","], id="short row"),
        pytest.param(COUNTS.to_csv().replace("NA", '"NA'), ["unexpected end of data"], id="unclosed quote"),
        pytest.param(COUNTS.to_csv().encode("utf-16"), ["invalid start byte"], id="UTF-16"),
        pytest.param(COUNTS.to_csv(header=False), ["row"], id="no column names"),
        pytest.param(COUNTS.T.to_csv(index=False), ["column"], id="no row names"),
        pytest.param((COUNTS + 0.5).to_csv(sep=";", decimal=","), [13], id="decimal commas"),
        pytest.param("gene,a,b\nACTB,1,2,\n", [3, 4, ","], id="ambiguous header"),
        pytest.param("a,b,\nACTB,1,2\n", [2], id="unnamed column"),
        pytest.param(replace_count(0, "NA"), ["ACTB", "NA", BARCODES[2]], id="NA in the first row"),
        pytest.param(replace_count(1, ""), ["GAPDH", "", BARCODES[2]], id="empty field"),
        pytest.param(replace_count(1, "1.000"), ["1.000"], id="thousands separator"),
    ],
)
def test_invalid_count_table_raises(write_file, content, values):
    with raises_input_error(values=values) as caught:
        read_count_table(write_file(content), None)
    assert len(caught.value.values) == len(values)


@pytest.mark.parametrize(
    ("input_suffix", "file_suffix"), [("-1", ""), ("", "-1"), (".1", "-1"), ("-1", "-3"), ("-1", "_1")]
)
def test_barcode_suffixes_of_one_sample_are_ignored(write_file, input_suffix, file_suffix):
    path = write_file(LABELS.rename(lambda barcode: barcode + file_suffix)[::-1].to_csv())
    obs = read_labels(path, [barcode + input_suffix for barcode in BARCODES])
    assert obs["age"].tolist() == LABELS["age"].tolist()


def test_barcode_suffixes_distinguish_samples(write_file):
    suffixed_barcodes = [f"{barcode}-{sample}" for sample in (1, 2) for barcode in BARCODES]
    second_sample = suffixed_barcodes[12:]
    path = write_file(pd.DataFrame({"k": range(24)}, suffixed_barcodes).to_csv())
    for obs_names in (second_sample, [name.replace("-", ".") for name in second_sample]):
        assert read_labels(path, obs_names)["k"].tolist() == list(range(12, 24))
    with raises_input_error("obs", values=[BARCODES[0]]):  # one cell has several rows
        read_labels(path)
    with raises_input_error("input", values=[BARCODES[0]]):  # one row has several cells
        read_labels(write_file(LABELS.to_csv()), suffixed_barcodes)


def test_unlabelled_cells_are_missing_and_unmatched_rows_are_counted(write_file, caplog):
    clusters = pd.Series(["10", "2", "", "NA", "doublet", "02", "2", "2", "1"], [*BARCODES[:7], BARCODES[6], "other"])
    path = write_file(clusters.rename("Cluster").to_csv(index_label="Barcode"))
    adata = ad.AnnData(obs=pd.DataFrame(index=BARCODES))
    summary_line = add_labels(adata, path, label_columns=["Cluster"], missing_labels=["doublet"])
    assert adata.obs["Cluster"].cat.categories.tolist() == ["02", "2", "10", "NA"]
    assert adata.obs["Cluster"].cat.codes.tolist() == [2, 1, -1, 3, -1, 0, 1, *[-1] * 5]
    assert summary_line == "Labels: table.csv has 7 of the 12 cells; 1 of its barcodes are not in the input."
    assert not caplog.messages
    add_labels(adata, path, label_columns=["Cluster"], missing_labels=["doublet", "dublet"])
    assert caplog.messages == ["'dublet' of --no-label does not occur in table.csv."]


def test_other_columns_are_numeric_only_if_the_conversion_is_lossless(write_file):
    obs = read_labels(write_file(f"a,b,Barcode\n1.5,007,{BARCODES[0]}\nNA,7,{BARCODES[1]}\n"), BARCODES[:2])
    np.testing.assert_array_equal(obs["a"], [1.5, np.nan])
    assert obs["b"].tolist() == ["007", "7"]


def test_existing_column_is_replaced_with_a_warning_if_it_differs(write_file, caplog):
    adata = ad.AnnData(obs=LABELS.assign(age=1.0))
    add_labels(adata, write_file(LABELS.to_csv()), (), ())
    assert adata.obs["age"].tolist() == LABELS["age"].tolist()
    assert caplog.messages == ["The column 'age' of --obs replaces the input's."]


@pytest.mark.parametrize(
    ("content", "values"),
    [
        pytest.param(LABELS.rename(str.lower).to_csv(), [0, 12, BARCODES[0].lower(), BARCODES[0]], id="other names"),
        pytest.param(
            LABELS.rename(dict(zip(BARCODES[2:], "abcdefghij", strict=True))).to_csv(), [2, 12], id="other sample"
        ),
        pytest.param(LABELS[["age"]].to_csv(header=False), [BARCODES[0]], id="no header"),
        pytest.param(LABELS.set_axis(["a", "a"], axis=1).to_csv(), ["'a'"], id="duplicate names"),
        pytest.param(LABELS.assign(k=BARCODES).to_csv(header=["", "", "k"], index=False), ["k"], id="no names"),
    ],
)
def test_invalid_label_table_raises(write_file, content, values):
    with raises_input_error("obs", values=values):
        read_labels(write_file(content))


def assert_has_only_counts(adata):
    assert (adata.obs_names.tolist(), adata.var_names.tolist()) == (BARCODES, GENES)
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS.T)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_metadata_becomes_obs_and_totals_are_not_counts(write_file, is_transposed):
    table = COUNTS.T.assign(cluster=np.arange(12) % 3, diameter=np.arange(12) + 0.5, everything=COUNTS.sum())
    table.loc["all cells"] = table.sum()
    adata = read_count_table(write_file((table.T if is_transposed else table).to_csv()), None)
    assert_has_only_counts(adata)
    assert adata.obs.to_dict("list") == table.iloc[:-1, len(GENES) :].to_dict("list")


def test_metadata_may_have_missing_values_and_large_ids(write_file):
    metadata = pd.DataFrame({"cell_id": np.arange(12) + 10**9, "area": [3.5, *["NA"] * 11]}, BARCODES)
    adata = read_count_table(write_file(metadata.join(COUNTS.T).to_csv()), None)
    assert_has_only_counts(adata)
    assert adata.obs["cell_id"].tolist() == metadata["cell_id"].tolist()


def test_names_like_annotations_are_counts_on_the_other_axis(write_file):
    table = COUNTS.rename(index={"NA": "Ids"}, columns={BARCODES[3]: "sample"})
    for frame in (table, table.T):
        adata = read_count_table(write_file(frame.to_csv()), None)
        pd.testing.assert_frame_equal(adata.to_df(), table.T, check_dtype=False)


def test_first_column_of_distinct_counts_is_a_cell_but_one_of_ids_is_not(write_file):
    table = COUNTS.copy()
    table.iloc[:, 0] = [3, 0, 1, 6, 2, 5, 4]
    adata = read_count_table(write_file(table.assign(gene=GENES).to_csv(index=False)), None)
    np.testing.assert_array_equal(adata.X.toarray(), table.T)
    table = COUNTS.assign(gene=GENES).set_axis([60, 2597, 378938, 5, 81, 55016, 9])
    adata = read_count_table(write_file(table.to_csv(index_label="locus")), None)
    np.testing.assert_array_equal(adata.X.toarray(), COUNTS.T)


@pytest.mark.parametrize("title", ["", "Cell labels\n", "# labels, by hand\n"])
@pytest.mark.parametrize("index_label", [False, "barcode", ""])
def test_one_column_of_labels_is_distinguished_from_a_title(write_file, title, index_label):
    path = write_file(title + LABELS[["age"]].to_csv(index_label=index_label))
    assert read_labels(path).to_dict("list") == LABELS[["age"]].to_dict("list")


@pytest.mark.parametrize("first_row_number", [0, 1])
def test_row_numbers_are_not_matched_with_numeric_cell_names(write_file, first_row_number):
    cell_names = list(map(str, range(12)))
    table = LABELS[["age"]].assign(cell=cell_names)[::-1].set_axis(np.arange(12) + first_row_number)
    assert read_labels(write_file(table.to_csv()), cell_names)["age"].tolist() == LABELS["age"].tolist()


def test_row_numbers_alone_match_only_if_they_are_the_cell_names(write_file):
    cell_names = list(map(str, range(12)))
    table = LABELS[["age"]].set_axis(cell_names)
    assert read_labels(write_file(table.to_csv()), cell_names)["age"].tolist() == LABELS["age"].tolist()
    with raises_input_error("obs", values=[0, 12]):
        read_labels(write_file(table.set_axis(range(1, 13)).to_csv()), cell_names)


@pytest.mark.parametrize("obs_names", [BARCODES, list(map(str, range(12)))], ids=["barcodes", "numbers"])
@pytest.mark.parametrize("key_header", ["donor", "Patient ID"])
def test_sample_sheet_is_joined_on_a_column_of_the_input(write_file, obs_names, key_header):
    path = write_file(f'"",age,{key_header}\n1,7,b\n2,5,a\n3,9,unused\n')
    obs = read_labels(path, obs_names, donor=pd.Categorical(["a", "b", "c", None] * 3))
    np.testing.assert_array_equal(obs["age"], [5, 7, np.nan, np.nan] * 3)


def test_sample_sheet_is_joined_on_several_columns_if_one_is_ambiguous(write_file):
    path = write_file("donor,day,dose\n1,0,10\n1,7,11\n2,0,20\n2,7,21\n")
    obs = read_labels(path, donor=[2.0, 1.0] * 6, day=[0] * 6 + [7] * 6)
    assert obs["dose"].tolist() == [20, 10] * 3 + [21, 11] * 3
    with raises_input_error("obs", values=["'donor'"]):
        read_labels(path, donor=[2, 1] * 6)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [(["50.5", "n/a", "#N/A", "7"], [50.5, np.nan, np.nan, 7]), (["50,5", "", "1,250", "7"], [50.5, np.nan, 1.25, 7])],
)
def test_missing_values_and_decimal_commas_are_numbers(write_file, fields, expected):
    path = write_file(pd.DataFrame({"age": fields * 3}, BARCODES).to_csv(sep=";"))
    np.testing.assert_array_equal(read_labels(path)["age"], expected * 3)


@pytest.mark.parametrize("invalid_field", ["90+", "1,250"])
def test_covariate_with_an_invalid_number_raises(write_file, invalid_field):
    path = write_file(pd.DataFrame({"age": [*range(50, 61), invalid_field]}, BARCODES).to_csv())
    adata = ad.AnnData(obs=pd.DataFrame(index=BARCODES))
    with raises_input_error("obs", values=["age", invalid_field]):
        add_labels(adata, path, (), (), covariate_columns=["age"])
    add_labels(adata, path, (), [invalid_field], covariate_columns=["age"])
    np.testing.assert_array_equal(adata.obs["age"], [*range(50, 61), np.nan])


def test_labels_that_are_displayed_identically_are_merged(write_file):
    variants = ["trait\u00e9 a", "traite\u0301 a", "trait\u00e9\u00a0a"]
    obs = read_labels(write_file(pd.DataFrame({"dose": variants * 4}, BARCODES).to_csv()))
    assert obs["dose"].cat.categories.tolist() == variants[:1]
