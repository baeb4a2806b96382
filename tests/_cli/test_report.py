"""report.html describes the counts correctly, stays small, and works in a browser without a network."""

import html
import json
import os
import re
import shutil
from fnmatch import fnmatch

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import simulate
from helpers import compiled, fit_models, to_dense
from scipy import sparse

import sc_poisson as scp
from sc_poisson._anndata.results.single_gene import SingleGeneFit
from sc_poisson._anndata.storage.keys import ResultKey
from sc_poisson._cli.readers.files import open_input
from sc_poisson._cli.report import columns, comparison, depth, tables, write_report
from sc_poisson._cli.writers.gene_table import build_gene_table

# Labels that HTML, TeX or a spreadsheet would interpret unless they are escaped.
BOLD = "<b>x</b>"
SCRIPT = "</script>"
DOLLARS = "$x$"
FORMULA = "=1+1"
COMMENT = "<!--<script>"
SPECIAL_LABELS = [BOLD, SCRIPT, DOLLARS, FORMULA, COMMENT]
N_CELLS = 160
N_NULL_GENES = 16
OUTLIER_CELL = 7
BROWSER_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
]


def render_report(adata, path, *, source="in.h5ad", groupby=None, condition_key=None):
    write_report(adata, path, source=source, groupby=groupby, condition_key=condition_key, gene_symbols=None)
    return path.read_text("utf-8")


def extract_section_text(page, section_id):
    """Return the visible text of a section, with whitespace collapsed."""
    markup = re.search(f'<section id="{section_id}">(.*?)</section>', page, re.DOTALL)[1]
    without_inline_tags = re.sub(r"</?(?:q|b|em)\b[^>]*>", "", markup)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", without_inline_tags)).split())


@pytest.fixture(scope="module")
def experiment():
    """Two cell types, two conditions and four donors, labelled with the `SPECIAL_LABELS`."""
    rng = np.random.default_rng(0)
    cells = np.arange(N_CELLS)
    size_factors = simulate.draw_size_factors(N_CELLS, rng)
    is_treated = cells // 2 % 2 == 1
    is_outlier = (cells == OUTLIER_CELL)[:, None]

    def draw_gene(distribution, mean, bias=1.0):
        return simulate.draw_counts(distribution, mean, 1, size_factors, rng, bias=np.reshape(bias, (-1, 1)))

    counts_by_gene = {
        BOLD: draw_gene(simulate.bimodal(0.4, 30), 10),
        SCRIPT: draw_gene(simulate.gamma(0), 2, bias=1 + 3 * is_treated),
        DOLLARS: draw_gene(simulate.gamma(0), 0.5) + 40 * is_outlier,
        FORMULA: draw_gene(simulate.gamma(0), 0.5) + 30 * is_outlier,
        COMMENT: draw_gene(simulate.gamma(0), 0),
        "deep": draw_gene(simulate.gamma(0), 5, bias=size_factors / size_factors.mean()),
    } | {f"g{index}": draw_gene(simulate.gamma(0), 0.4 + index / 10) for index in range(N_NULL_GENES, 0, -1)}
    labels = {BOLD: np.where(cells % 2, SCRIPT, DOLLARS), "arm": np.where(is_treated, FORMULA, BOLD)}
    adata = simulate.make_adata(np.hstack(list(counts_by_gene.values())), size_factors, donor=cells // 4 % 4, **labels)
    adata.var_names = list(counts_by_gene)
    adata.obs_names = [f"<i>{index}</i>" for index in cells]
    adata.var["gene_ids"] = [f"ENSG{index:03}" for index in range(adata.n_vars)]
    return adata


@pytest.fixture(scope="module")
def report_path(experiment, tmp_path_factory):
    adata = experiment.copy()
    path = tmp_path_factory.mktemp("report") / "report.html"
    fit_models(adata, groupby=BOLD)
    scp.tl.compare_groups(adata, "arm", reference=BOLD, replicate_key="donor", within=BOLD, size_factors="s")
    render_report(adata, path, source=SCRIPT, groupby=[BOLD], condition_key="arm")
    return path


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    """Start the browser on PATH. If SC_POISSON_BROWSER names one, as in CI, a missing dependency fails the test."""
    required_browser = os.environ.get("SC_POISSON_BROWSER")
    fail_or_skip = pytest.fail if required_browser else pytest.skip
    browser_name = required_browser or "chromium"
    browser_path = shutil.which(browser_name)
    driver_path = shutil.which("chromedriver")
    if not (browser_path and driver_path):
        fail_or_skip(f"{browser_name} and chromedriver are not both on PATH")
    try:
        from selenium import webdriver
    except ModuleNotFoundError:
        fail_or_skip("Selenium is missing: install the dependency group 'test'")
    options = webdriver.ChromeOptions()
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*BROWSER_FLAGS, *["--no-sandbox"] * is_root, f"--user-data-dir={tmp_path_factory.mktemp('profile')}"]:
        options.add_argument(flag)
    options.binary_location = browser_path
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    # Given both paths, Selenium downloads nothing.
    with webdriver.Chrome(options, webdriver.ChromeService(driver_path)) as driver:
        driver.get("about:blank")
        driver.get_log("performance")  # discards the requests of the browser's start page
        yield driver


@pytest.fixture
def report_tab(browser, report_path):
    """Open the report, and check afterwards that it logged nothing and requested no other URL."""
    browser.get(report_path.as_uri())
    yield browser
    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    urls = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert {url for url in urls if not url.startswith("data:")} == {report_path.as_uri()}


def find_element(tab, selector):
    return tab.find_element("css selector", selector)


def read_table(tab, section_id):
    """Return the rows that the table of a section currently displays."""
    script = "return [...arguments[0].rows].map(row => [...row.cells].map(cell => cell.innerText))"
    header, *rows = tab.execute_script(script, find_element(tab, f"#{section_id} .data-table table"))
    return pd.DataFrame(rows, columns=header)


@compiled
def test_gene_table_supports_pagination_search_and_sorting_in_a_browser(report_tab, experiment):
    tab = report_tab
    first_page = read_table(tab, "genes")
    assert len(first_page) == 20 < 2 * experiment.n_vars
    assert first_page.loc[0, ["Gene", "Id", "Pattern"]].tolist() == [BOLD, "ENSG000", "two populations"]
    find_element(tab, "#genes .next").click()
    assert find_element(tab, "#genes output").text == "Rows 21 to 40 of 44"
    assert len(pd.concat([first_page, read_table(tab, "genes")]).drop_duplicates(["Gene", "Group"])) == 40

    search_box = find_element(tab, "#genes input")
    search_box.send_keys("G1")
    assert read_table(tab, "genes")["Gene"].unique().tolist()[0] == "g1"  # before g10 to g16, whose means are higher
    assert set(read_table(tab, "genes")["Gene"]) == {"g1", *(f"g{index}" for index in range(10, 17))}
    search_box.send_keys("x")
    assert find_element(tab, "#genes output").text == "No row matches."
    search_box.send_keys(", ensg002 =1+1")
    find_element(tab, "#genes select option:last-child").click()
    filtered_rows = read_table(tab, "genes")[["Gene", "Group"]].to_numpy().tolist()
    assert sorted(filtered_rows) == [[DOLLARS, SCRIPT], [FORMULA, SCRIPT]]

    tab.refresh()
    detection_rates = experiment.to_df().gt(0).groupby(experiment.obs[BOLD], observed=True).mean()
    percentages = np.sort(100 * detection_rates, axis=None)
    detected_header = find_element(tab, "#genes th.fraction")
    for expected in (percentages[::-1], percentages):
        detected_header.click()
        actual = read_table(tab, "genes")["Detected"].str[:-1].astype(float).tolist()
        assert actual == pytest.approx(expected[:20], abs=0.06)
    for _ in "descending", "ascending":  # missing values come last in both
        find_element(tab, "#genes th.fraction + th.fraction").click()
        assert read_table(tab, "genes")["Gene"].tolist()[:2] == [BOLD, BOLD]
    find_element(tab, "#genes th").click()
    assert read_table(tab, "genes")["Gene"].unique().tolist()[-4:] == ["g1", "g2", "g3", "g4"]


@compiled
def test_labels_are_escaped_and_images_load_in_a_browser(report_tab):
    tab = report_tab
    assert find_element(tab, "h1").text.endswith(SCRIPT)
    assert read_table(tab, "comparison").loc[0, "Gene"] == SCRIPT
    assert set(read_table(tab, "comparison")["Comparison"]) == {f"{FORMULA} | {SCRIPT}", f"{FORMULA} | {DOLLARS}"}
    find_element(tab, "#genes input").send_keys(" ".join(SPECIAL_LABELS))
    assert set(read_table(tab, "genes")["Gene"]) == set(SPECIAL_LABELS)
    assert tab.find_elements("xpath", "//i | //b[text()='x']") == []
    image_widths = tab.execute_script("return [...document.images].map(image => image.naturalWidth)")
    assert len(image_widths) >= 5
    assert min(image_widths) > 0


@compiled
def test_report_describes_the_simulated_effects(report_path, experiment):
    page = report_path.read_text("utf-8")
    assert not any(label in page for label in (BOLD, COMMENT, "<i>"))
    assert page.count(SCRIPT) == page.count("<script") == 3
    input_text = re.sub(r"(?<=\() | (?=\))", "", extract_section_text(page, "input"))
    assert f"(adata.obs['s']). The median is {experiment.obs['s'].median():,.0f}," in input_text
    pattern_text = extract_section_text(page, "patterns")
    assert re.search(rf"{BOLD} in \S+ is near 2\d in [34]\d% of the cells", pattern_text)
    assert f"{DOLLARS} in {SCRIPT} has {experiment.X[OUTLIER_CELL, 2]} counts in one cell" in pattern_text
    assert "Another 2 cases had no counts" in pattern_text
    assert f"(counts) <i>{OUTLIER_CELL}</i> {SCRIPT} 2 " in extract_section_text(page, "cells")
    check_text = extract_section_text(page, "checks")
    assert re.search(r"1 clearly differs 1.5-fold .* Rising most with depth: deep\. For", check_text)
    assert f"{FORMULA} | {DOLLARS} 40 vs 40 4 vs 4 21 1 0 0 {SCRIPT}" in extract_section_text(page, "comparison")
    assert "only in genes.csv" not in " ".join(page.split())


def test_every_column_of_the_gene_table_has_a_description(fitted_adata):
    described_columns = [*columns.GENE_COLUMNS, *", ".join(columns.CSV_ONLY_COLUMNS).split(", ")]
    globs = [re.sub("MODEL|…", "*", name) for name in described_columns]
    table = build_gene_table(fitted_adata, None, None)
    assert [name for name in table if not any(fnmatch(name, glob) for glob in globs)] == []


def test_oversized_table_is_truncated_and_counts_the_omitted_rows(fitted_adata, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_GENE_TABLE_BYTES", 700)
    monkeypatch.setattr(tables, "MIN_BYTES_PER_ROW", 1)
    page = render_report(fitted_adata, tmp_path / "report.html", groupby=["type"])
    (json_text,) = re.findall('<script type="application/json">(.*?)</script>', page)
    n_rows = json.loads(json_text)[0]["csv"].count(",") + 1
    n_informative = (scp.get.model_comparison(fitted_adata, "type")["expression_pattern"] != "undetermined").sum()
    n_omitted = n_informative - n_rows
    assert len(json_text) <= 700
    assert n_omitted > 0
    expected = f"first {n_rows} of 14 rows. The others are only in genes.csv; {n_omitted} of them"
    assert expected in extract_section_text(page, "genes")


@compiled
def test_30000_genes_fit_in_five_megabytes_without_truncation(fitted_adata, report_path):
    n_genes = 30_000
    table = build_gene_table(fitted_adata, None, None).iloc[np.arange(n_genes) % 7]
    table = table.assign(
        gene=[f"GENE{index}" for index in range(n_genes)], gene_id=[f"ENSG{index:011}" for index in range(n_genes)]
    )
    assert tables.serialize_gene_table(table)["n_displayed_rows"] == n_genes
    other_bytes = 2 * report_path.stat().st_size  # the images of real data are larger
    assert tables.MAX_GENE_TABLE_BYTES + comparison.MAX_COMPARISON_TABLE_BYTES + other_bytes < 5e6


@pytest.mark.parametrize("case", ["no counts", "few cells", "constant depth"])
def test_report_states_which_analyses_were_skipped(simulated_adata, tmp_path, case):
    subsets = {
        "no counts": simulated_adata[:, -1],
        "few cells": simulated_adata[:20],
        "constant depth": simulated_adata,
    }
    adata = subsets[case].copy()
    fit_models(adata, models="point", size_factors=np.ones(adata.n_obs) if case == "constant depth" else "s")
    page = render_report(adata, tmp_path / "report.html")
    assert "this run fitted only point" in extract_section_text(page, "patterns")
    assert "That cannot be checked here" in extract_section_text(page, "checks")


@pytest.mark.parametrize("to_matrix", [sparse.csr_matrix, sparse.csc_matrix, np.asarray], ids=["csr", "csc", "dense"])
def test_depth_check_samples_counts_from_raw_on_disk(experiment, tmp_path, monkeypatch, to_matrix):
    monkeypatch.setattr("sc_poisson._cli.readers.files.STREAM_ABOVE", 0)
    monkeypatch.setattr(depth, "N_CELL_BLOCKS", 4)
    monkeypatch.setattr(depth, "CELLS_PER_BLOCK", 15)
    monkeypatch.setattr(depth, "MAX_CHECKED_GENES", 3)
    raw = ad.AnnData(to_matrix(to_dense(experiment.X)), obs=experiment.obs[["s"]], var=experiment.var)
    adata = raw[:, ["g16", "deep", "g1", SCRIPT]].copy()
    adata.raw = raw
    adata.X = np.log1p(to_dense(adata.X))
    adata.write_h5ad(tmp_path / "in.h5ad")
    with open_input(tmp_path / "in.h5ad", genome=None, genes_in=None, allow_streaming=True) as (adata, _):
        fit_models(adata, models="gamma")
        result = depth.find_depth_dependent_genes(SingleGeneFit(adata, ResultKey()), "gene_ids")
    assert result["n_cells"] == 60
    assert result["n_checked"] == 3
    assert result["increasing_genes"] == ["ENSG005"]
    assert result["decreasing_genes"] == []
