"""Scoring multi-gene models on counts that are held out by thinning."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import gammaln

from ..._core.errors import InputError, Parameter
from ..._core.log import logger
from ..._core.threads import partition_by_cost
from ..._core.types import Bools
from ..._core.validation import check_choice, check_positive_integer
from ..._counts.chunks import CHUNK_ENTRIES
from ..._counts.margins import compute_margins
from ..._counts.store import Store
from ..._counts.tiles import Counts
from ..._expression.multi_gene.autoencoder.fit import NetworkSettings
from ..._expression.multi_gene.fitting import ModelSettings, fit_selected_cells
from ..._expression.multi_gene.low_rank.settings import LowRankSettings
from ..._expression.multi_gene.model import CellParameters, FactorModelFit
from ..._expression.multi_gene.problem import FitProblem
from ..._measurement.fit_input import FitInput
from ..._measurement.thinning import ThinnedCounts, split_counts
from ..._observation.multi_gene import MultiGenePosterior
from ..._observation.quantities import MEAN, Query

NAMED_MODELS: dict[str, dict[str, Any]] = {
    "nmf": {"link": "identity", "noise": None},
    "hpf": {"link": "identity", "noise": None, "prior": "hierarchical"},
    "nbmf": {"link": "identity", "noise": "gamma"},
    "glmpca": {"link": "log", "noise": None},
    "nb_glmpca": {"link": "log", "noise": "gamma"},
    "zinb_glmpca": {"link": "log", "noise": "point_gamma"},
    "autoencoder": {"variational": False},
    "vae": {"variational": True},
}
# A count with a predicted mean of 0 lowers the log likelihood by about 18. Skipping the entry would reward the model.
MIN_MEAN = 1e-8

type CandidateSettings = dict[tuple[str, int], ModelSettings]  # by model name and rank


def build_candidates(
    models: str | Sequence[str] | Mapping[str, Mapping[str, Any]], n_comps: int | Sequence[int], *, has_design: bool
) -> CandidateSettings:
    """Return validated settings for every combination of `models` and `n_comps`."""
    if not isinstance(models, Mapping):
        names = [models] if isinstance(models, str) else list(models)
        for name in names:
            check_choice("models", name, NAMED_MODELS)
        models = {name: NAMED_MODELS[name] for name in names}
    ranks = sorted({check_positive_integer("n_comps", rank) for rank in np.atleast_1d(n_comps).tolist()})
    if not models:
        raise InputError(t"{Parameter('models')} is empty. Pass at least one model.")
    if not ranks:
        raise InputError(t"{Parameter('n_comps', n_comps)} is empty. Pass at least one rank.")
    candidate_settings: CandidateSettings = {}
    for (name, keywords), rank in product(models.items(), ranks):
        settings_class = NetworkSettings if "variational" in keywords else LowRankSettings
        try:
            settings = settings_class(rank, **keywords)
        except TypeError as error:
            raise InputError(t"{Parameter('models')} has an invalid keyword for {name!r}: {str(error)}") from error
        if isinstance(settings, LowRankSettings):
            settings.check_design(has_design=has_design)
        candidate_settings[str(name), rank] = settings
    return candidate_settings


def compare_candidates(
    data: FitInput, models: CandidateSettings, is_gene: Bools, fraction: float, n_splits: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Return the mean held-out log likelihood per entry, for each model, rank and split."""
    records = []
    for split_index, (problem, training, test) in enumerate(_iter_splits(data, is_gene, fraction, n_splits, rng)):
        problem.resolve_rank(max(rank for _, rank in models), default=1)  # raises before any model is fitted
        seed = rng.integers(2**63)
        for (name, rank), settings in models.items():
            fit = fit_selected_cells(problem, settings, np.random.default_rng(seed))
            loglik = _score_fit(fit, problem, training, test, data.cell_mask)
            records.append((name, rank, split_index, loglik, fit.results["converged"]))
            logger.info("%s at rank %d has held-out log likelihood %.4f on split %d", name, rank, loglik, split_index)
    return pd.DataFrame(records, columns=["model", "n_comps", "split", "loglik", "converged"])


def _iter_splits(
    data: FitInput, is_gene: Bools, fraction: float, n_splits: int, rng: np.random.Generator
) -> Iterator[tuple[FitProblem, ThinnedCounts, ThinnedCounts]]:
    """Yield each split's training problem, training counts and test counts."""
    # Separate random streams make the splits independent of the models.
    for split_rng in rng.spawn(n_splits):
        training, test = split_counts(
            data, data.gene_indices, is_gene[data.gene_indices], fraction, split_rng, lazy=False
        )
        store = Store(training.counts)
        genes = np.arange(len(data.gene_indices))
        margins: Any = compute_margins(store, is_gene[data.gene_indices], data.pool)
        counts = Counts(store, data.counts.source, genes, margins, round_counts=False)
        cells = data.cell_mask & (training.size_factors > 0)
        if not cells.any():
            raise InputError(
                t"Thinning with {Parameter('fraction', fraction)} left no counts to train on. "
                t"Increase it, or select more cells."
            )
        training_data = replace(
            data, counts=counts, size_factors=training.size_factors, cell_mask=cells, gene_indices=genes
        )
        yield FitProblem.from_input(training_data), training, test


def _score_fit(
    fit: FactorModelFit, problem: FitProblem, training: ThinnedCounts, test: ThinnedCounts, is_scored: Bools
) -> float:
    """Return the mean of ln Poisson(x; s λ) over the `test` entries of the cells in `is_scored`.

    A cell without training counts gets the mean embedding. Both halves measure the same noise u, so λ is the posterior
    mean. With the prior mean, a model with noise would score below its Poisson version even if it were the true model.
    """
    embedding = np.tile(fit.cells.embedding.mean(axis=0), (len(is_scored), 1))
    embedding[problem.data.cell_mask] = fit.cells.embedding
    cells = CellParameters(embedding, problem.design, training.size_factors)
    scored_rows = np.flatnonzero(is_scored)

    def sum_loglik(partition: slice) -> float:
        rows = scored_rows[partition]
        posterior = MultiGenePosterior.from_counts(fit, cells.take(rows), training.counts[rows].toarray())
        means = posterior.evaluate_query(Query(MEAN)) * test.size_factors[rows, None]
        np.maximum(means, MIN_MEAN, out=means)
        counts = test.counts[rows].tocoo()
        return counts.data @ np.log(means[counts.row, counts.col]) - means.sum() - gammaln(counts.data + 1.0).sum()

    n_genes = test.counts.shape[1]
    partitions = partition_by_cost(np.full(len(scored_rows), n_genes), CHUNK_ENTRIES)
    return sum(problem.data.pool.map(sum_loglik, partitions)) / (len(scored_rows) * n_genes)
