"""The offsets of a call of `compare_models`, from its arguments."""

import numpy as np
from anndata import AnnData

from ..._core.errors import InputError, Parameter
from ..._inference.multi_gene.conditional_means import estimate_conditional_means
from ..._measurement.fit_input import FitInput
from ..._measurement.offsets import Offsets, compute_dominant_fractions
from .multi_gene import MultiGeneFit

GIVEN_MODEL = "low_rank"


def read_offsets(adata: AnnData, data: FitInput, given: str | None, *, size_factors_are_totals: bool) -> Offsets:
    """Return the offsets from the fit in `uns[given]`, and from dominant genes if `size_factors_are_totals`."""
    factors = np.empty((adata.n_obs, 0))
    loadings = np.empty((adata.n_vars, 0))
    if given is not None:
        if not (isinstance(given, str) and f"_{given}".endswith(f"_{GIVEN_MODEL}")):
            raise InputError(
                t"{Parameter('given')} must be 'low_rank', or 'k_low_rank' for a fit with key_added='k', not {given!r}."
            )
        key = given.removesuffix(GIVEN_MODEL).removesuffix("_") or None
        stored_fit = MultiGeneFit(adata, GIVEN_MODEL, key, None, data.pool.n_threads)
        stored_fit.check_fingerprints()
        if n_excluded := np.count_nonzero(data.cell_mask & ~stored_fit.has_prior):
            raise InputError(
                t"{Parameter('given', given)} was fitted without {n_excluded:,} of the selected cells, so it does not "
                t"predict their expression. Pass the same {Parameter('mask_obs')} to both calls."
            )
        factors, loadings = estimate_conditional_means(stored_fit.fit, stored_fit.fitted_counts, data)
    dominant_fractions = compute_dominant_fractions(data, data.is_gene & size_factors_are_totals)
    return Offsets(data.size_factors, data.groups.codes, factors, loadings, dominant_fractions)
