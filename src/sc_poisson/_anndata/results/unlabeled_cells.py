"""The genes in which a grouped fit is no prior for the cells without a label."""

from dataclasses import replace

import numpy as np

from ..._core.arrays import expand_rows
from ..._core.types import Bools, Floats
from ..._expression.multi_gene.moments import estimate_gamma_moments
from ..._inference.single_gene.comparison import Comparison
from ..._inference.single_gene.shared_priors import find_differing_genes
from ..._measurement.fit_input import FitInput


def compute_unlabeled_flags(data: FitInput, comparison: Comparison, is_unlabeled: Bools) -> Floats:
    """Return a column that is 1 for the genes whose fitted groups do not describe the cells without a label."""
    genes = data.gene_indices
    size_factors = data.size_factors[is_unlabeled]
    totals = estimate_gamma_moments(replace(data, cell_mask=is_unlabeled))[0][genes] * size_factors.sum()
    means, variances = (
        np.nan_to_num(comparison.table[name][comparison.fit_indices]).reshape(len(genes), -1)
        for name in ("expression_mean", "expression_var")
    )
    group_fractions = np.bincount(data.groups.codes[data.cell_mask]) / data.cell_mask.sum()
    is_flagged = find_differing_genes(totals, size_factors, means, variances, group_fractions)
    return expand_rows(is_flagged[:, None].astype(np.float64), genes, len(data.is_gene))
