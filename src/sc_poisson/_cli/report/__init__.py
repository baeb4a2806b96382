"""`report.html`: the results in one self-contained file, for readers who do not program."""

from .write import write_report

__all__ = ["write_report"]
