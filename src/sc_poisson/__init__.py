"""Expression models for single-cell UMI counts under Poisson measurement (Sarkar & Stephens 2021)."""

from importlib.metadata import version

from . import datasets, get, pl, pp, tl

__version__ = version("sc-poisson")
__all__ = ["datasets", "get", "pl", "pp", "tl"]
