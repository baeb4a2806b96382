"""Reading stored results."""

from .._observation.distribution import ExpressionModel
from ._correlations import correlations
from ._distributions import expression_model, posterior
from ._groups import gene_set_comparison, group_comparison, replicates
from ._responders import responders
from ._tables import coefficients, decisive_cells, fraction_expressing, model_comparison

__all__ = [
    "ExpressionModel",
    "coefficients",
    "correlations",
    "decisive_cells",
    "expression_model",
    "fraction_expressing",
    "gene_set_comparison",
    "group_comparison",
    "model_comparison",
    "posterior",
    "replicates",
    "responders",
]
