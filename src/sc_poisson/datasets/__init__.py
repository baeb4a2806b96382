"""Real data sets."""

from ._controls import ercc_controls
from ._pbmc import pbmc_small

__all__ = ["ercc_controls", "pbmc_small"]
