"""The inputs, the stored table and the plot of gene sets."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import assert_input_error, compare_arms, compiled, raises_input_error, round_trip
from matplotlib.colors import to_hex

import sc_poisson as scp
from sc_poisson._cli.options import parse_options
from sc_poisson.pl._gene_set_comparison import COLORS

SETS = {
    "up/$x$": ["G0", "G1", "G2", "G3", "G3", "ABSENT"],
    "flat": ["G10", "G11", "G12", "G13"],
    "small": ["G20", "ABSENT"],
}
TABLE = pd.Series(SETS, name="target").explode().rename_axis("source").reset_index()
pytestmark = compiled


@pytest.fixture
def adata():
    """Six paired donors. G0 to G3 triple in the type "x", and the type "z" has one donor."""
    rng = np.random.default_rng(0)
    labels = {"type": list("xyz"), "arm": list("ab"), "donor": list("pqrstu")}
    obs = pd.MultiIndex.from_product(labels.values(), names=list(labels)).repeat(8).to_frame(index=False)
    obs = obs.query("type != 'z' or donor == 'p'").assign(s=1.0).rename("cell{}".format)
    levels = rng.gamma(5, np.geomspace(0.5, 2, 30), (len(obs), 30))
    levels[obs.eval("type == 'x' and arm == 'b'"), :4] *= 3
    return ad.AnnData(rng.poisson(levels), obs, pd.DataFrame(index=[f"G{index}" for index in range(30)]))


def compare_sets(adata, gene_sets=SETS, **options):
    compare_arms(adata, gene_sets=gene_sets, n_jobs=1, **options)
    return scp.get.gene_set_comparison(adata, "arm")


def write_gmt(path):
    lines = ["\t".join([name, "", *genes, ""]) for name, genes in SETS.items()]
    path.write_bytes("\r\n".join([*lines, "", ""]).encode("utf-8-sig"))
    return path


def test_all_forms_of_input_give_the_same_table(adata, tmp_path):
    expected = compare_sets(adata)
    assert expected[["n_listed", "n_genes"]].to_numpy().tolist() == [[5, 4], [4, 4], [2, 1]]
    for gene_sets in (TABLE, TABLE.astype("category").assign(weight=2), write_gmt(tmp_path / "sets.gmt")):
        pd.testing.assert_frame_equal(compare_sets(adata, gene_sets), expected)
    pd.testing.assert_frame_equal(compare_sets(adata, mask_var=np.arange(30) > 15), expected)


@pytest.mark.parametrize("is_lower_case", [False, True])
def test_genes_are_matched_by_a_column_of_symbols(adata, is_lower_case):
    expected = compare_sets(adata.copy())
    adata.var["name"] = pd.Categorical(adata.var_names.str.lower() if is_lower_case else adata.var_names)
    adata.var_names = [f"ENSG{index:011}" for index in range(30)]
    pd.testing.assert_frame_equal(compare_sets(adata), expected)
    record = adata.uns["compare_groups_by_arm"]
    summary = record["gene_sets"]["match_summary"]
    assert summary.startswith("9 of the 10 genes of the gene sets match the column 'name'")
    assert (summary in record["warning_messages"]) == is_lower_case


@pytest.mark.parametrize(
    "gene_sets",
    [
        {},
        {"a": "G1"},
        {"a": {"G0": 1, "G1": -1, "G2": 1}},
        {"a": ["X", "Y", "Z"]},
        {1: SETS["flat"], "1": SETS["flat"]},
        SETS["flat"],
        "absent.gmt",
        __file__,
        TABLE.rename(columns={"source": "set"}),
        TABLE.assign(source=None),
        TABLE.assign(weight=np.nan),
        TABLE.assign(weight=np.arange(len(TABLE))),
    ],
    ids=range(12),
)
def test_invalid_gene_sets_raise(adata, gene_sets):
    assert_input_error(adata, compare_sets, parameter="gene_sets", gene_sets=gene_sets)


def test_gene_sets_require_replicates(adata):
    assert_input_error(adata, compare_sets, parameter="replicate_key", replicate_key=None)
    with pytest.raises(SystemExit, match="2"):
        parse_options(["-o", "out", "--compare", "arm", "--no-replicates", "--gene-sets", "sets.gmt"])


def test_a_call_without_gene_sets_removes_the_stored_ones(adata):
    compare_sets(adata)
    compare_arms(adata)
    with raises_input_error("gene_sets"):
        scp.get.gene_set_comparison(adata, "arm")


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_within_matches_separate_calls_and_survives_a_round_trip(adata, tmp_path, suffix):
    expected = compare_sets(adata[adata.obs["type"] == "y"].copy())
    table = compare_sets(adata, within="type")
    np.testing.assert_allclose(table.query("type == 'y'")["pval"], expected["pval"])
    assert table["reason"].dropna().tolist() == ["too_few_genes"] * 2 + ["too_few_replicates"] * 3
    restored = round_trip(adata, tmp_path, suffix)
    pd.testing.assert_frame_equal(scp.get.gene_set_comparison(restored[::2, 5:], "arm"), table)


def test_lazy_input_gives_the_same_table(adata, tmp_path):
    adata.var = pd.DataFrame({"symbol": adata.var_names, "length": 1}).rename("id{}".format)
    adata.write_zarr(tmp_path / "input.zarr")
    lazy = ad.experimental.read_lazy(tmp_path / "input.zarr")
    pd.testing.assert_frame_equal(compare_sets(lazy), compare_sets(adata))


def test_plot_draws_the_fold_changes_and_colors_the_significant_ones(adata):
    table = compare_sets(adata, within="type").dropna(subset="pval")
    axes = scp.pl.gene_set_comparison(adata, "arm", show=False)
    np.testing.assert_allclose([ax.containers[0].datavalues for ax in axes], table["log2fc"].to_numpy().reshape(2, 2))
    assert [label.get_text() for label in axes[0].get_yticklabels()] == [r"up/\$x\$", "flat"]
    assert [to_hex(bar.get_facecolor()) for bar in axes[0].patches] == [COLORS["up"].lower(), COLORS["no clear change"]]
    with raises_input_error("gene_sets", values=["absent"]):
        scp.pl.gene_set_comparison(adata, "arm", gene_sets="absent")
    with raises_input_error("groups", values=["z"]):
        scp.pl.gene_set_comparison(adata, "arm", groups="z")
