"""Preprocessing."""

from ._background import background
from ._highly_variable_genes import highly_variable_genes
from ._recover_counts import recover_counts
from ._size_factors import size_factors
from ._thin import thin

__all__ = ["background", "highly_variable_genes", "recover_counts", "size_factors", "thin"]
