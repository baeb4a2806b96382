"""`--compare`, from the input files to the table and the figures."""

import re

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import compiled

import sc_poisson as scp
from sc_poisson._cli import command, main
from sc_poisson._cli.options import parse_options
from sc_poisson._cli.writers.figures import draw_comparison_figures
from sc_poisson._cli.writers.response_table import build_response_table
from sc_poisson._cli.writers.summary import summarize_comparison

DESIGN_OPTIONS = ["--compare", "condition", "--reference", "007", "--replicate-key", "donor"]
INTERVAL_COLUMNS = ["log2fc_lower", "log2fc_upper"]
# Each gene's expression in the reference and in the stimulated condition, from a uniform draw `u` per cell.
SIMULATED_RESPONSES = {
    "uniform": lambda u: (5, 20),
    "switched_on": lambda u: (0.01, 5),
    "switched_off": lambda u: (5, 0.01),
    "more_cells": lambda u: (8 * (u < 0.2), 8),
    "fewer_cells": lambda u: (8, 8 * (u < 0.2)),
    "some_cells": lambda u: (2, 2 + 60 * (u < 0.3)),
    "variability_only": lambda u: (4, 8 * (u < 0.5)),
    "low_counts": lambda u: (0.03, 0.4),
    "not_tested": lambda u: (0, 0),
}


def simulate_experiment(n_cells_per_sample, n_null_genes, cell_types=("=T", "$B$")):
    """Simulate one gene per response or shape, with that name as its symbol. Only the first cell type responds."""
    rng = np.random.default_rng(0)
    labels = {"type": cell_types, "condition": ["007", "stim"], "donor": list("abcd")}
    samples = pd.MultiIndex.from_product(labels.values(), names=list(labels))
    obs = samples.repeat(n_cells_per_sample).to_frame(index=False)
    is_responding = ((obs["type"] == cell_types[0]) & (obs["condition"] == "stim")).to_numpy()
    gene_levels = []
    for compute_levels in SIMULATED_RESPONSES.values():
        reference_levels, stimulated_levels = compute_levels(rng.random(len(obs)))
        gene_levels.append(np.where(is_responding, stimulated_levels, reference_levels))
    null_levels = np.tile(np.geomspace(1, 8, n_null_genes), (len(obs), 1))
    levels = np.column_stack([*gene_levels, null_levels])
    symbols = [*SIMULATED_RESPONSES, *(f"null{index}" for index in range(n_null_genes))]
    var = pd.DataFrame({"symbol": symbols}).rename("id{}".format)
    counts = rng.poisson(levels * rng.gamma(10, 0.1, levels.shape))
    return ad.AnnData(counts, obs.assign(s=1.0).rename("cell{}".format), var)


@pytest.fixture
def input_path(tmp_path):
    """A small experiment, with further columns that make a design invalid."""
    adata = simulate_experiment(3, 25)
    adata.obs = adata.obs.assign(lane=adata.obs["condition"], noise=np.arange(adata.n_obs), constant="x")
    adata.obs["incomplete"] = adata.obs["noise"].where(adata.obs["noise"] > 0)
    adata.write_h5ad(tmp_path / "in.h5ad")
    return tmp_path / "in.h5ad"


@compiled
def test_simulated_responses_are_classified_and_sorted_first():
    adata = simulate_experiment(60, 60)
    scp.tl.compare_groups(adata, "condition", reference="007", replicate_key="donor", within="type", size_factors="s")
    table = build_response_table(adata, "condition", "symbol")
    responding_rows = table[(table["type"] == "=T") & table["gene"].isin(SIMULATED_RESPONSES)]
    labels = responding_rows["response_shape"].astype(object).fillna(responding_rows["response"].astype(object))
    labels = dict(zip(responding_rows["gene"], labels, strict=True))
    assert labels.pop("low_counts") in ("up", "switched_on")  # about tenfold, with too few counts for a shape
    assert list(labels.values()) == list(labels)
    assert set(table.drop(responding_rows.index)["response"]) == {"no_change_found", "not_tested"}
    assert set(table["gene"][:7]) == set(SIMULATED_RESPONSES) - {"variability_only", "not_tested"}
    assert set(table["gene"][:2]) == {"switched_on", "switched_off"}  # 500-fold, though not the smallest p-values
    assert table["gene_id"].map(adata.var["symbol"]).tolist() == table["gene"].tolist()
    assert table["log2fc_shrunk"][:7].abs().is_monotonic_decreasing
    volcano, spread = scp.pl.group_comparison(
        adata, "condition", groups="=T", n_top=4, gene_symbols="symbol", show=False
    )
    assert {text.get_text() for text in volcano.texts} == set(table["gene"][:4])
    intervals = [line.get_xdata() for line in volcano.lines]
    np.testing.assert_allclose(sorted(map(list, intervals)), sorted(table[INTERVAL_COLUMNS][:4].to_numpy().tolist()))
    assert {"more cells", "fewer cells", "some cells"} < {text.get_text() for text in spread.figure.legends[0].texts}
    summary = summarize_comparison(adata, "condition", table)
    assert ", ".join(table["gene"][:3]) in summary[-1]


@compiled
def test_responses_injected_into_real_counts_are_never_misclassified(load_dataset):
    adata = load_dataset("kang_pbmc")
    adata = adata[(adata.obs["cell_type"] == "CD14 Mono") & (adata.obs["condition"] == "ctrl")]
    rng = np.random.default_rng(0)
    counts = adata.X.toarray().astype(int)
    obs = adata.obs.assign(s=counts.sum(axis=1), arm=rng.random(adata.n_obs) < 0.5)
    counts = counts[:, counts.mean(axis=0) > 0.5]
    is_treated = obs["arm"].to_numpy()
    counts[is_treated, 0::6] = rng.binomial(counts[is_treated, 0::6], 1 / 3)
    counts[is_treated, 1::6] *= rng.random(counts[is_treated, 1::6].shape) < 1 / 3
    adata = ad.AnnData(counts, obs)
    scp.tl.compare_groups(adata, "arm", reference=False, replicate_key="donor", size_factors="s")
    shapes = scp.get.group_comparison(adata, "arm")["response_shape"]
    for actual, expected, min_recall in ((shapes[0::6], "uniform", 0.2), (shapes[1::6], "fewer_cells", 0.4)):
        assert (actual == expected).mean() > min_recall
        assert set(actual.dropna()) == {expected}


@compiled
def test_comparison_from_a_count_table_and_a_label_file_matches_the_library(tmp_path, monkeypatch, capsys, request):
    adata = simulate_experiment(12, 25)
    output_directory = tmp_path / "out"
    counts_path = tmp_path / "counts.tsv.gz"
    labels_path = tmp_path / "labels.csv"
    adata.var.join(adata.to_df().T).rename(columns={"symbol": "alias"}).to_csv(counts_path, sep="\t")
    adata.obs[:0:-1].to_csv(labels_path, sep=";")
    arguments = [str(counts_path), "-o", str(output_directory), "--genes-in", "rows", "--models", "point"]
    options = ["--obs", str(labels_path), "--groupby", "type", "--gene-symbols", "alias", *DESIGN_OPTIONS]
    figures = {}

    def capture_figures(*args):
        figures.update(draw_comparison_figures(*args))
        return figures

    monkeypatch.setattr(command, "draw_comparison_figures", capture_figures)
    monkeypatch.setattr(command, "DPI", 20)
    # The report must reuse the tables of the CSV files.
    for name in ("build_gene_table", "build_response_table"):
        monkeypatch.delattr(f"sc_poisson._cli.report.write.{name}")
    assert main([*arguments, *options, "--genes", "switched_on"]) == 0
    captured = capsys.readouterr()
    # Several tools log this warning, and the command prints it once.
    assert len(re.findall(r"^sc-poisson: warning: .*no label in type are .*: 1$", captured.err, re.MULTILINE)) == 1
    assert "191 of the 192 cells" in captured.out

    adata = adata[1:].copy()
    scp.tl.compare_groups(adata, "condition", reference="007", replicate_key="donor", within="type")
    expected = scp.get.group_comparison(adata, "condition").set_index(["gene", "type"])
    table = pd.read_csv(output_directory / "comparison.csv")
    assert set(table["type"]) == {"'=T", "$B$"}
    expected = expected.loc[list(zip(table["gene_id"], table["type"].str.lstrip("'"), strict=True))]
    columns = ["log2fc", "qval_mean", "log2_spread", "n_pairs"]
    np.testing.assert_allclose(table[columns], expected[columns], rtol=1e-9)
    panel_titles = {ax.get_ylabel(): ax.get_title() for ax in figures["distributions.png"].axes}
    assert panel_titles["=T"].startswith("switched_on in stim: switched on\nlog₂FC +")
    assert panel_titles[r"\$B\$"] == "switched_on in stim: not tested"
    assert figures["replicates.png"].axes[0].get_title().startswith("switched_on in =T\nlog₂FC +")

    # A second run removes the stale outputs, and no other file.
    (output_directory / "notes.txt").touch()
    request.getfixturevalue("stub_figures")
    assert main(arguments) == 0
    expected_files = {"annotated.h5ad", "genes.csv", "model_fit.png", "report.html", "notes.txt"}
    assert {path.name for path in output_directory.glob("[!.]*")} == expected_files


@compiled
@pytest.mark.usefixtures("stub_figures")
@pytest.mark.parametrize(
    ("options", "design"),
    [
        ("--trend dose", {"groupby": "dose"}),
        ("--compare dose --trend --covariates rin", {"groupby": "dose", "covariates": "rin"}),
        (
            "--compare condition --reference 007 --interaction type --interaction-reference $B$",
            {"groupby": "condition", "reference": "007", "interaction": "type", "interaction_reference": "$B$"},
        ),
    ],
)
def test_trend_and_interaction_match_the_library(tmp_path, options, design):
    adata = simulate_experiment(8, 25, cell_types=("T", "$B$"))
    adata.obs["dose"] = np.where(adata.obs["condition"] == "stim", 2.5, 0)
    adata.obs["rin"] = np.arange(adata.n_obs) // 8 % 5 / 2
    ad.AnnData(adata.X, adata.obs[[]], adata.var).write_h5ad(tmp_path / "in.h5ad")
    adata.obs.to_csv(tmp_path / "labels.csv")
    arguments = [tmp_path / "in.h5ad", "--obs", tmp_path / "labels.csv", "-o", tmp_path / "out", "--models", "point"]
    assert main([*map(str, arguments), "--replicate-key", "donor", *options.split()]) == 0
    scp.tl.compare_groups(adata, replicate_key="donor", **design)
    expected = scp.get.group_comparison(adata, design["groupby"]).set_index("gene")
    table = pd.read_csv(tmp_path / "out" / "comparison.csv", index_col="gene").loc[expected.index]
    np.testing.assert_allclose(table[["log2fc", "qval_mean"]], expected[["log2fc", "qval_mean"]], rtol=1e-6)
    columns = ["n_cells", "depth"]
    expected_samples = scp.get.replicates(adata, design["groupby"])[columns].sort_values(columns)
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "out" / "replicates.csv")[columns].sort_values(columns), expected_samples
    )


@pytest.mark.parametrize(
    ("options", "expected_parts"),
    [
        ("--groupby kind", ["cells have no column 'kind' for --groupby. They have: 'type'", "--obs FILE"]),
        ("--gene-symbols name", ["genes have no column 'name' for --gene-symbols. They have: 'symbol'"]),
        ("--genes uniform", ["'uniform'", "'id0'", "--gene-symbols symbol"]),
        ("--genes-in rows", ["--genes-in rows applies only to a text table"]),
        ("--covariates incomplete", ["--covariates", "incomplete", "Give every cell a value with --obs"]),
        ("--compare condition --no-replicates", ["needs --reference: one of '007', 'stim', or 'rest'"]),
        ("--compare constant --reference x --no-replicates", ["--compare constant", "two groups"]),
        ("--compare condition --reference 007 --no-replicates --adjust-for lane", ["--adjust-for", "--replicate-key"]),
        ("DESIGN --reference 7", ["--reference must be 'rest' or one of '007', 'stim', not '7'"]),
        ("DESIGN --covariates none", ["no column 'none' for --covariates"]),
        ("DESIGN --groupby condition", ["--groupby must not include the column of --compare condition"]),
        ("DESIGN --groupby lane", ["--groupby lane", "replicates", "confounded"]),
        ("DESIGN --adjust-for lane", ["confounded with --adjust-for lane"]),
        ("DESIGN --batch-key lane", ["confounded with --batch-key lane"]),
        ("DESIGN --interaction type", ["--interaction-reference must be one of"]),
        ("--trend lane --replicate-key donor", ["--trend lane must be a numeric column"]),
        ("--trend noise --replicate-key donor", ["--trend noise", "single cells"]),
        ("DESIGN --replicate-key constant", ["1 and 1 replicates"]),
    ],
)
def test_invalid_design_fails_in_terms_of_options_before_counts_are_read(
    input_path, run_failing_command, monkeypatch, options, expected_parts
):
    monkeypatch.delattr("sc_poisson._anndata.inputs.loader.find_counts")
    message = run_failing_command(input_path, *options.replace("DESIGN", " ".join(DESIGN_OPTIONS)).split())
    message = message.replace(str(input_path), "")
    for part in expected_parts:
        assert part in message
    assert not re.search(r"\w=|mask_|adata|scp\.", message)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (DESIGN_OPTIONS[:4], "--compare needs --replicate-key"),
        (DESIGN_OPTIONS[2:], "needs --compare"),
        (["--no-label", "NA"], "--obs"),
        (["--trend", "age"], "--trend needs --replicate-key"),
        (["--trend"], "one column"),
        (["--trend", "age", *DESIGN_OPTIONS], "one column"),
        (["--trend", *DESIGN_OPTIONS], "cannot be combined with --reference"),
        ([*DESIGN_OPTIONS, "--interaction-reference", "wt"], "needs --interaction"),
    ],
)
def test_option_without_its_dependency_is_a_usage_error(capsys, options, expected):
    with pytest.raises(SystemExit, match="2"):
        parse_options(["-o", "out", *options])
    assert expected in capsys.readouterr().err.splitlines()[-1]


def test_label_file_is_named_in_its_error_and_never_overwritten(input_path, tmp_path, assert_command_error):
    labels_path = tmp_path / "genes.csv"
    labels_path.write_text("Barcode,Cluster\nother,1\n")
    message = assert_command_error(input_path, "--obs", labels_path, parameter="obs", values=[0, "other", "cell0"])
    assert message.startswith(f"sc-poisson: {labels_path}: 0 of the")
    message = assert_command_error(
        input_path, "--obs", labels_path, out=tmp_path, parameter="out", values=["genes.csv"]
    )
    assert "overwrite" in message
