"""Tools."""

from ._autoencoder import autoencoder
from ._compare_groups import compare_groups
from ._compare_low_rank import compare_low_rank
from ._compare_models import compare_models
from ._correlate_genes import correlate_genes
from ._estimate_responders import estimate_responders
from ._fraction_expressing import fraction_expressing
from ._goodness_of_fit import goodness_of_fit
from ._low_rank import low_rank
from ._measurement_dispersion import measurement_dispersion
from ._posterior_mean import posterior_mean
from ._project import project

__all__ = [
    "autoencoder",
    "compare_groups",
    "compare_low_rank",
    "compare_models",
    "correlate_genes",
    "estimate_responders",
    "fraction_expressing",
    "goodness_of_fit",
    "low_rank",
    "measurement_dispersion",
    "posterior_mean",
    "project",
]
