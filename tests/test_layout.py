"""Imports point from higher layers to lower ones."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import sc_poisson

SOURCE = Path(sc_poisson.__file__).parent
PRIVATE = ["_core", "_counts", "_measurement", "_expression", "_observation", "_inference", "_anndata"]
LAYERS = {name: layer for layer, name in enumerate(PRIVATE)} | dict.fromkeys(["pp", "tl", "get", "datasets"], 7)
LAYERS |= {"pl": 8, "_cli": 9}  # a plot fits what it needs
MODULES = {".".join(path.relative_to(SOURCE).with_suffix("").parts): path for path in sorted(SOURCE.glob("*/**/*.py"))}


def iter_imports(module):
    """Yield each imported name in full, wherever in the module it is imported."""
    for node in ast.walk(ast.parse(MODULES[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), f"sc_poisson.{module}".rpartition(".")[0])
            yield from (f"{origin}.{alias.name}" for alias in node.names)


IMPORTS = [(module, name) for module in MODULES for name in iter_imports(module)]
INTERNAL_IMPORTS = [
    (module.split("."), name.split(".")[1:]) for module, name in IMPORTS if name.startswith("sc_poisson.")
]


def test_every_package_has_a_layer():
    assert {module.split(".")[0] for module in MODULES} == set(LAYERS)


def test_a_package_imports_from_lower_layers_only():
    cross_package = [
        (module, name) for module, name in INTERNAL_IMPORTS if module[0] != name[0] and name != ["__version__"]
    ]
    assert [(module, name) for module, name in cross_package if LAYERS[name[0]] >= LAYERS[module[0]]] == []


def test_single_gene_and_multi_gene_never_import_each_other():
    families = {"single_gene", "multi_gene"}
    assert [
        (module, name) for module, name in INTERNAL_IMPORTS if families & set(module) and families <= {*module, *name}
    ] == []


@pytest.mark.parametrize(
    ("library", "allowed"),
    [
        ("anndata.AnnData", {name for name, layer in LAYERS.items() if layer >= LAYERS["_anndata"]}),
        ("dask", {"_counts"}),
    ],
)
def test_container_libraries_are_imported_only_by_their_layers(library, allowed):
    importers = {module.split(".")[0] for module, name in IMPORTS if name.startswith(library)}
    assert importers
    assert importers <= allowed
