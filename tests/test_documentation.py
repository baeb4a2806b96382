"""Every example in the docstrings, the README and the manual runs."""

import doctest
import inspect
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import simulate as sim
from helpers import compiled
from public import FUNCTIONS
from scverse_misc.logging import config

from sc_poisson._cli import main
from sc_poisson._expression.single_gene.registry import FAMILIES

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if re.search("```(python|sh)\n", page.read_text("utf-8"))
]

pytestmark = pytest.mark.filterwarnings("ignore:FigureCanvasAgg is non-interactive")


@pytest.fixture
def short_training(monkeypatch):
    """Let an autoencoder stop as soon as an epoch gains nothing."""
    if find_spec("torch"):
        monkeypatch.setattr("sc_poisson._expression.multi_gene.autoencoder.training.MAX_STALLED_STEPS", 1)


@pytest.fixture(scope="module")
def experiment():
    """A small substitute for the reader's file, in which two genes respond."""
    rng = np.random.default_rng(0)
    labels = {"cell_type": ["CD14 Mono"], "condition": ["ctrl", "stim"], "donor": list("abc")}
    obs = pd.MultiIndex.from_product(labels.values(), names=list(labels)).repeat(20).to_frame(index=False)
    levels = rng.gamma(5, np.geomspace(0.2, 4, 60), (len(obs), 60))
    levels[obs["condition"] == "stim", :2] *= 10
    genes = pd.DataFrame(index=["ISG15", "CXCL10", "IFIT1", *(f"gene{k}" for k in range(57))])
    return ad.AnnData(rng.poisson(levels), obs.rename(index=str), genes)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_and_keyword_is_documented(name):
    text = inspect.getdoc(FUNCTIONS[name])
    documented = {word.lstrip("*") for line in text.splitlines() for word in line.split(", ")}
    assert set(inspect.signature(FUNCTIONS[name]).parameters) <= documented
    assert ">>> " in text
    assert f"   {name.split('.')[1]}\n" in (ROOT / "docs" / "api.md").read_text("utf-8")


@compiled
@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_example(name, tmp_path, monkeypatch):
    if name == "tl.autoencoder":
        pytest.importorskip("torch")
    if name == "datasets.ercc_controls":
        cached_path = tmp_path / "14634407.h5ad"
        sim.simulate_controls([0.6, 0.4], [100] * 20, 0, 0, np.random.default_rng(0)).write_h5ad(cached_path)
        monkeypatch.setattr("pooch.os_cache", lambda _: tmp_path)
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(FUNCTIONS[name]), {}, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0


@compiled
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, short_training, experiment):
    monkeypatch.chdir(tmp_path)
    experiment.write_h5ad("experiment.h5ad")
    namespace = {}
    families = set(FAMILIES)
    try:
        for language, code in re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
            if language == "sh":
                assert main(shlex.split(code)[1:]) == 0
            elif "tl.autoencoder" not in code or find_spec("torch"):
                exec(code, namespace)
    finally:
        config.verbosity = "warning"
        for added in set(FAMILIES) - families:
            del FAMILIES[added]
