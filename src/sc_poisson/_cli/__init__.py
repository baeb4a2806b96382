"""The command `sc-poisson`."""

from .command import main

__all__ = ["main"]
