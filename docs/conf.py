"""Sphinx settings."""

from importlib.metadata import version as installed_version

project = "sc_poisson"
author = "The sc_poisson developers"
release = installed_version("sc-poisson")

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "tutorials/.ipynb_checkpoints"]
default_role = "literal"
html_theme = "sphinx_book_theme"
html_title = project

autodoc_typehints = "none"
napoleon_use_rtype = False
napoleon_custom_sections = [("Returns", "notes_style")]
myst_heading_anchors = 3
nb_execution_mode = "off"  # tutorials/execute.py runs them
