"""The command's outputs describe each design in its own terms."""

import re
from argparse import Namespace
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from helpers import compiled
from jinja2 import Environment, PackageLoader, StrictUndefined

import sc_poisson as scp
from sc_poisson._cli.report.comparison import build_comparison_section
from sc_poisson._cli.writers.figures import draw_comparison_figures
from sc_poisson._cli.writers.response_table import build_response_table
from sc_poisson._cli.writers.summary import summarize_comparison

OPTIONS = {"replicate_key": "donor", "size_factors": "s", "n_jobs": 1}


@pytest.fixture
def adata():
    """16 donors, of which those with the genotype "ko" double "g0" with every 100 of dose."""
    rng = np.random.default_rng(0)
    donor = np.repeat(np.arange(16), 15)
    obs = pd.DataFrame({"donor": donor, "dose": 100.0 * (donor // 2), "genotype": np.where(donor % 2, "ko", "wt")})
    obs = obs.assign(arm=np.where(donor < 8, "rest", "stim"), s=1.0).rename("cell{}".format)
    levels = np.tile(np.geomspace(1, 10, 30), (len(obs), 1))
    levels[:, 0] = np.where(donor % 2, 0.2 * 2 ** (donor / 2), 0.2)
    return ad.AnnData(rng.poisson(levels), obs, pd.DataFrame(index=[f"g{index}" for index in range(30)]))


def render_section(adata, column):
    """Return the text of the report's section on the stored comparison, without the table's data."""
    section = build_comparison_section(adata, column, build_response_table(adata, column, None), None)
    environment = Environment(
        loader=PackageLoader("sc_poisson._cli.report"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {"format_integer": str, "format_number": str}
    html = environment.get_template("comparison.html").render(comparison=section)
    return " ".join(re.sub(r"<script.*?</script>|<[^>]*>", "", html).split())


def draw_figures(adata, column):
    options = Namespace(compare=column, gene_symbols=None, n_jobs=1)
    figures = draw_comparison_figures(adata, options, [0], build_response_table(adata, column, None))
    return figures["comparison.png"].axes, figures["distributions.png"].axes


@compiled
@pytest.mark.parametrize(("column", "is_pooled"), [("arm", False), ("genotype", True)])
def test_reference_is_all_other_cells_only_if_no_group_is_labelled_rest(adata, stub_figures, column, is_pooled):
    scp.tl.compare_groups(adata, column, reference="rest", **OPTIONS)
    summary = summarize_comparison(adata, column, build_response_table(adata, column, None))[0]
    assert ("all other cells" in render_section(adata, column)) == ("all other cells" in summary) == is_pooled


@compiled
def test_report_shows_the_stored_warnings(adata, stub_figures):
    adata.obs["batch"] = adata.obs["arm"]
    scp.tl.compare_groups(adata, "arm", reference="rest", **OPTIONS)
    assert "The column &#39;batch&#39; is confounded" in render_section(adata, "arm")


@compiled
def test_trend_is_described_per_unit(adata):
    adata = adata[adata.obs["genotype"] == "ko"].copy()
    scp.tl.compare_groups(adata, "dose", **OPTIONS)
    table = build_response_table(adata, "dose", None)
    assert table.iloc[0][["gene", "response"]].tolist() == ["g0", "up"]
    assert table[["response_shape", "marker_score"]].isna().all(axis=None)
    (volcano, _), (distribution,) = draw_figures(adata, "dose")
    assert volcano.get_xlabel().endswith("per unit")
    assert volcano.get_xlim()[1] < 0.02  # the slope is 0.01
    assert distribution.get_title().startswith("g0 with dose: up\nlog₂FC/unit +0.0")
    text = render_section(adata, "dose")
    assert "per unit of dose" in text
    assert "reference" not in text.replace("_reference", "")


@compiled
def test_interaction_is_drawn_beside_its_reference_label(adata):
    adata.X[:, 0] = adata.X[:, 1] * np.where((adata.obs["arm"] == "stim") & (adata.obs["genotype"] == "ko"), 10, 1)
    scp.tl.compare_groups(adata, "arm", reference="rest", interaction="genotype", interaction_reference="wt", **OPTIONS)
    assert scp.get.group_comparison(adata, "arm")["response_shape"].isna().all()
    (volcano, _), distributions = draw_figures(adata, "arm")
    assert volcano.get_xlabel().startswith("Δ log₂")
    titles = {ax.get_ylabel(): ax.get_title().split("\n")[0] for ax in distributions}
    assert titles == {"wt": "g0", "ko": "g0 in stim: up relative to wt"}
    assert "differs between each label of genotype and wt" in render_section(adata, "arm")


@compiled
def test_result_of_format_2_keeps_its_numbers_and_is_drawn():
    adata = ad.read_h5ad(Path(__file__).parents[1] / "formats" / "version_2_every_kind.h5ad")
    columns = list(adata.uns["compare_groups_by_arm"]["columns"])
    stored = adata.varm["compare_groups_by_arm"].reshape(-1, len(columns))[:, columns.index("log2fc")]
    table = build_response_table(adata, "arm", None)
    np.testing.assert_array_equal(table["log2fc"].dropna().sort_index(), stored[np.isfinite(stored)])
    assert table["response_shape"].isna().all()
    assert "compared with the reference ctrl" in render_section(adata, "arm")  # which also draws the volcanoes
