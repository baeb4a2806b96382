"""A multi-gene fit, and the prior mean that it predicts for each cell and gene."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..._core.threads import Pool, partition_by_cost
from ..._core.types import Bools, Floats, Ints
from ..._counts.chunks import CHUNK_ENTRIES, Chunks
from ..._measurement.bias import Coding
from .autoencoder.decoder import compute_hidden_units, compute_mean_hidden_units
from .entry_likelihood import MAX_LOG_MEAN
from .likelihood import Likelihood
from .noise import Noise
from .totals import CountTotals

type ModelName = Literal["low_rank", "autoencoder"]


@dataclass(frozen=True)
class CellParameters:
    """The arrays of a fit that have one row per cell."""

    embedding: Floats
    design: Floats  # centred: 0 is the average batch and the mean of each covariate
    size_factors: Floats

    def take(self, rows: Ints | Bools | slice) -> Self:
        """Return a subset of the cells."""
        return type(self)(self.embedding[rows], self.design[rows], self.size_factors[rows])


@dataclass(frozen=True)
class GeneParameters:
    """The arrays of a fit that have one row per gene.

    A gene without loadings has a Gamma prior with its `mean` and `dispersion`.
    """

    fitted: Bools  # estimated jointly with the factors
    regressed: Bools  # regressed on the factors afterwards
    mean: Floats
    dispersion: Floats
    pi: Floats
    intercept: Floats
    loadings: Floats
    bias: Floats
    bias_centre: Floats  # the log of the average bias, which corrected expression includes
    tables: dict[str, Floats]  # parameters that only projection needs, by their stored keys

    @classmethod
    def from_gamma_priors(cls, means: Floats, dispersions: Floats, n_factors: int, n_terms: int) -> Self:
        """Return genes that have Gamma priors and no loadings."""
        all_false = np.zeros(len(means), bool)
        zeros = np.zeros(len(means))
        return cls(
            fitted=all_false,
            regressed=all_false,
            mean=means,
            dispersion=dispersions,
            pi=zeros,
            intercept=zeros,
            loadings=np.zeros((len(means), n_factors)),
            bias=np.zeros((len(means), n_terms)),
            bias_centre=zeros,
            tables={},
        )

    @property
    def has_loadings(self) -> Bools:
        """Whether each gene depends on the factors."""
        return self.fitted | self.regressed

    def take(self, rows: Ints | Bools) -> Self:
        """Return a subset of the genes."""
        return self._map_arrays(lambda array: array[rows])

    def expand_rows(self, rows: Ints, means: Floats, dispersions: Floats) -> Self:
        """Return parameters for all genes, with these at `rows`. The others get `means`, `dispersions` and zeros."""

        def expand_array(array: NDArray[Any]) -> NDArray[Any]:
            expanded = np.zeros((len(means), *array.shape[1:]), array.dtype)
            expanded[rows] = array
            return expanded

        parameters = replace(self._map_arrays(expand_array), mean=means, dispersion=dispersions)
        return parameters.with_rows(rows, mean=self.mean, dispersion=self.dispersion)

    def with_rows(
        self,
        rows: Ints,
        *,
        fitted: ArrayLike | None = None,
        regressed: ArrayLike | None = None,
        mean: ArrayLike | None = None,
        dispersion: ArrayLike | None = None,
        intercept: ArrayLike | None = None,
        loadings: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        bias_centre: ArrayLike | None = None,
    ) -> Self:
        """Return a copy in which the genes `rows` have new values for each field that is not None."""

        def assign_rows(array: NDArray[Any], values: ArrayLike | None) -> NDArray[Any]:
            if values is not None:
                array = array.copy()
                array[rows] = values
            return array

        return replace(
            self,
            fitted=assign_rows(self.fitted, fitted),
            regressed=assign_rows(self.regressed, regressed),
            mean=assign_rows(self.mean, mean),
            dispersion=assign_rows(self.dispersion, dispersion),
            intercept=assign_rows(self.intercept, intercept),
            loadings=assign_rows(self.loadings, loadings),
            bias=assign_rows(self.bias, bias),
            bias_centre=assign_rows(self.bias_centre, bias_centre),
        )

    def _map_arrays(self, function: Callable[[NDArray[Any]], NDArray[Any]]) -> Self:
        return type(self)(
            fitted=function(self.fitted),
            regressed=function(self.regressed),
            mean=function(self.mean),
            dispersion=function(self.dispersion),
            pi=function(self.pi),
            intercept=function(self.intercept),
            loadings=function(self.loadings),
            bias=function(self.bias),
            bias_centre=function(self.bias_centre),
            tables={key: function(table) for key, table in self.tables.items()},
        )


@dataclass(frozen=True)
class FactorModelFit:
    """A fitted low-rank model or autoencoder. The keys of its three mappings are stored in `uns`."""

    model: ModelName
    params: Mapping[str, Any]
    results: Mapping[str, Any]  # the log likelihood and convergence diagnostics
    shared: Mapping[str, Any]  # parameters that belong to no single cell or gene
    cells: CellParameters
    genes: GeneParameters

    @property
    def is_log(self) -> bool:
        """Whether expression is the exponential of the linear predictor."""
        return self.params.get("link") != "identity"

    @property
    def design_coding(self) -> Coding:
        """The coding of batches and covariates in `cells.design`."""
        return Coding.from_record(self.shared["design"])


def build_noise(fit: FactorModelFit, genes: GeneParameters) -> Noise:
    """Return the noise distribution of `genes`, which must all be fitted."""
    return Noise.from_estimates(fit.params["noise"], genes.dispersion, genes.pi)


def build_coefficients(fit: FactorModelFit, genes: GeneParameters) -> Floats:
    """Return each gene's coefficients on the columns of `build_predictors`."""
    return np.column_stack([genes.loadings, genes.intercept, genes.bias]) if fit.is_log else genes.loadings


def build_predictors(fit: FactorModelFit, cells: CellParameters, *, corrected: bool = False) -> Floats:
    """Return each cell's predictors. If `corrected`, they are those of the average batch and covariates."""
    if not fit.is_log:
        return cells.embedding
    factors = cells.embedding
    if fit.model == "autoencoder" and corrected:
        coding = fit.design_coding
        batch_fractions = coding.centres[: len(coding.batch_labels)]
        factors = compute_mean_hidden_units(fit.shared["network"], factors, batch_fractions, cells.design.shape[1])
    elif fit.model == "autoencoder":
        factors = compute_hidden_units(fit.shared["network"], factors, cells.design)
    return np.column_stack([factors, np.ones(len(factors)), cells.design * (not corrected)])


def predict_expression(fit: FactorModelFit, cells: CellParameters, *, corrected: bool = False) -> Floats:
    """Return the expected count divided by the size factor, for `cells` and all genes of `fit`."""
    expression = build_predictors(fit, cells, corrected=corrected) @ build_coefficients(fit, fit.genes).T
    if fit.is_log:
        if corrected:
            expression += fit.genes.bias_centre
        np.minimum(expression, MAX_LOG_MEAN, out=expression)
        np.exp(expression, out=expression)
    np.copyto(expression, fit.genes.mean, where=~fit.genes.has_loadings)
    return expression


def compute_bias_centres(fit: FactorModelFit, pool: Pool) -> Floats:
    """Return each gene's log scale at which corrected and uncorrected expression predict the same total count.

    Single-gene fits centre their bias in the same way, so both kinds of posterior have the same scale.
    """
    has_loadings = fit.genes.has_loadings
    subset_fit = replace(fit, genes=fit.genes.take(has_loadings))

    def predict_totals(rows: slice) -> Floats:
        cells = fit.cells.take(rows)
        uncorrected = cells.size_factors @ predict_expression(subset_fit, cells)
        corrected = cells.size_factors @ predict_expression(subset_fit, cells, corrected=True)
        return np.array([uncorrected, corrected])

    centres = np.zeros(len(has_loadings))
    if fit.cells.design.size and has_loadings.any():
        partitions = partition_by_cost(np.full(len(fit.cells.size_factors), has_loadings.sum()), CHUNK_ENTRIES)
        uncorrected_totals, corrected_totals = reduce(np.add, pool.stream(predict_totals, partitions))
        centres[has_loadings] = np.log(uncorrected_totals / corrected_totals)
    return centres


def compute_loglik(
    fit: FactorModelFit, cells: CellParameters, genes: GeneParameters, chunks: Chunks, totals: CountTotals
) -> float:
    """Return the log likelihood, with all constants, of the counts of `cells` and fitted `genes` in `chunks`."""

    def get_predictors(rows: Ints) -> Floats:
        predictors = build_predictors(fit, cells.take(rows))
        return predictors if fit.is_log else predictors * cells.size_factors[rows, None]

    likelihood = Likelihood(build_coefficients(fit, genes), build_noise(fit, genes), is_log=fit.is_log)
    return likelihood.compute_total(chunks, totals, get_predictors, np.log(cells.size_factors))
