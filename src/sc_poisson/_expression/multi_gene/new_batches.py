"""The bias of batches that are absent from a low-rank fit.

A batch's bias is confounded with a shift of its cells' factors. The cells are projected first, and the bias absorbs
only what the factors cannot explain, so a batch of one cell type keeps that type's factors.
"""

from dataclasses import replace

import numpy as np

from ..._core.arrays import to_string_list
from ..._core.threads import Pool, limit_blas_threads
from ..._core.types import Floats, Ints
from ..._counts.chunks import MatrixChunks
from ..._measurement.bias import Coding, Design
from ..._measurement.fit_input import FitInput
from .low_rank.fit import project_low_rank
from .model import FactorModelFit, build_coefficients, build_predictors
from .regression import TYPICAL_DISPERSION, GeneRegression
from .sample import CellSample

N_ITERATIONS = 3
NEW_BIAS_PRECISION = 10.0  # the prior precision of a typical gene's log bias; it prevents overfitting a small batch


def add_new_batches(fit: FactorModelFit, data: FitInput, design: Design, genes: Ints) -> FactorModelFit:
    """Add a bias term for each new batch. `fit` has a row for each cell of `data`, and for each of `genes`."""
    coding = fit.design_coding
    batch_codes = design.batch.codes
    new_codes = np.unique(batch_codes[data.cell_mask & (coding.get_batch_indices(design) < 0) & (batch_codes >= 0)])
    if not len(new_codes):
        return fit
    with limit_blas_threads():
        samples = (
            CellSample.draw(data.counts, data.cell_mask & (batch_codes == code), genes, data.pool) for code in new_codes
        )
        biases = [_estimate_batch_bias(fit, sample, data.pool) for sample in samples]
    # A new batch contains none of the reference's cells, so its centred design row is 1 in its new column and minus
    # the batch fractions in the reference's columns. Its coefficient has to cancel the latter.
    n_reference = len(coding.batch_labels)
    mean_reference_bias = fit.genes.bias[:, :n_reference] @ coding.centres[:n_reference]
    new_columns = np.column_stack(biases) + mean_reference_bias[:, None]
    indices = [n_reference] * len(new_codes)
    labels = [*to_string_list(coding.batch_labels), *(design.batch.labels[code] for code in new_codes)]
    extended_coding = Coding(labels, np.insert(coding.centres, indices, 0.0), np.insert(coding.scales, indices, 1.0))
    return replace(
        fit,
        shared={**fit.shared, "design": extended_coding.to_record()},
        cells=replace(fit.cells, design=extended_coding.build_design_matrix(design)),
        genes=replace(fit.genes, bias=np.insert(fit.genes.bias, indices, new_columns, axis=1)),
    )


def _estimate_batch_bias(fit: FactorModelFit, sample: CellSample, pool: Pool) -> Floats:
    """Return each gene's log bias in the batch of `sample`, relative to the reference's average batch."""
    cells = fit.cells.take(sample.rows)
    genes = fit.genes
    chunks = MatrixChunks(sample.counts[:, genes.fitted], pool)
    fixed_coefficients = build_coefficients(fit, genes)
    n_genes, n_fixed = fixed_coefficients.shape
    offsets = np.log(cells.size_factors)
    bias = np.zeros(n_genes)
    phi = np.where(genes.dispersion > 0, genes.dispersion, TYPICAL_DISPERSION)
    for _ in range(N_ITERATIONS):
        biased_genes = replace(genes, intercept=genes.intercept + bias).take(genes.fitted)
        embedding = project_low_rank(fit, biased_genes, chunks, cells.size_factors, cells.design)
        fixed_predictors = build_predictors(fit, replace(cells, embedding=embedding))
        predictors = np.column_stack([fixed_predictors, np.ones(len(sample.rows))])
        regression = GeneRegression(predictors, offsets, np.array([NEW_BIAS_PRECISION]), n_fixed=n_fixed, n_shrunk=1)
        coefficients, phi = regression.fit(sample.counts, np.column_stack([fixed_coefficients, bias]), pool, phi)
        bias = coefficients[:, -1]
    return bias
