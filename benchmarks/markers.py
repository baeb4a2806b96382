"""The fraction of each marker gene's difference between cell types that a denoised layer retains."""

import anndata as ad
import numpy as np

MIN_FOLD_CHANGE = 8
MIN_CELLS_PER_TYPE = 50
# Both apply to a marker in its cell type, within the selection half.
MIN_MARKER_COUNT = 20
MIN_DETECTED_CELLS = 10  # excludes genes whose counts come from a single cell


def compute_retained_fractions(adata: ad.AnnData, labels: np.ndarray, layer: np.ndarray) -> np.ndarray:
    """Select one-versus-rest markers of each cell type on half of the cells, and evaluate them on the other half.

    `layer` is on the scale `target_sum=1`. The difference of its unweighted means is divided by that of Σx / Σs.
    """
    size_factors = adata.obs["poisson_size_factor"].to_numpy()
    in_selection_half = np.random.default_rng(0).random(adata.n_obs) < 0.5
    is_labelled = labels != "nan"
    fractions = []

    def compute_rates(cell_mask: np.ndarray) -> np.ndarray:
        return cell_mask.astype(float) @ adata.X / size_factors[cell_mask].sum()

    def select_markers(type_mask: np.ndarray, reference_mask: np.ndarray) -> np.ndarray:
        type_rates = compute_rates(type_mask)
        return (
            (type_rates >= MIN_FOLD_CHANGE * compute_rates(reference_mask))
            & (type_rates * size_factors[type_mask].sum() >= MIN_MARKER_COUNT)
            & (adata.X[type_mask].getnnz(axis=0) >= MIN_DETECTED_CELLS)
        )

    for label, n_cells in zip(*np.unique(labels[is_labelled], return_counts=True), strict=True):
        if n_cells < MIN_CELLS_PER_TYPE:
            continue
        in_type = labels == label
        in_reference = is_labelled & ~in_type
        is_marker = select_markers(in_type & in_selection_half, in_reference & in_selection_half)
        type_mask = in_type & ~in_selection_half
        reference_mask = in_reference & ~in_selection_half
        estimates = layer[:, is_marker]
        estimated_difference = estimates[type_mask].mean(axis=0) - estimates[reference_mask].mean(axis=0)
        observed_difference = (compute_rates(type_mask) - compute_rates(reference_mask))[is_marker]
        fractions.append(estimated_difference / observed_difference)
    return np.concatenate(fractions)
