"""Plots."""

from ._compare_low_rank import compare_low_rank
from ._convergence import convergence
from ._correlations import correlations
from ._distribution import distribution
from ._dotplot import dotplot
from ._factor_genes import factor_genes
from ._gene_set_comparison import gene_set_comparison
from ._goodness_of_fit import goodness_of_fit
from ._group_comparison import group_comparison
from ._mean_scatter import evidence, mean_dispersion
from ._measurement_dispersion import measurement_dispersion
from ._model_fit import model_fit
from ._model_support import model_support
from ._overview import overview
from ._replicates import replicates
from ._responders import responders
from ._zeros import zeros

__all__ = [
    "compare_low_rank",
    "convergence",
    "correlations",
    "distribution",
    "dotplot",
    "evidence",
    "factor_genes",
    "gene_set_comparison",
    "goodness_of_fit",
    "group_comparison",
    "mean_dispersion",
    "measurement_dispersion",
    "model_fit",
    "model_support",
    "overview",
    "replicates",
    "responders",
    "zeros",
]
