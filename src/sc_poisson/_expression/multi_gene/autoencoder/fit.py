"""Fitting and applying the autoencoder. torch is imported only inside the functions."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from ...._core.errors import InputError, Parameter
from ...._core.hints import Hint
from ...._core.types import Floats
from ...._core.validation import check_choice, check_fraction, check_positive_integer
from ...._counts.chunks import Chunk
from ..model import CellParameters, FactorModelFit, GeneParameters, build_noise
from ..noise import NOISES, Noise, NoiseName
from ..problem import FitProblem
from .batches import NetworkInput

DEFAULT_RANK = 10
MIN_CELLS = 10
MAX_VALIDATION_CELLS = 10_000


@dataclass(frozen=True)
class NetworkSettings:
    """The validated arguments of `tl.autoencoder`. The field names are public: `tl.compare_low_rank` accepts them."""

    n_comps: int | None
    noise: NoiseName = "gamma"
    variational: bool = True
    n_hidden: int = 128
    max_epochs: int = 400
    validation_fraction: float = 0.1
    device: str | None = None

    def __post_init__(self) -> None:
        if self.n_comps is not None:
            check_positive_integer("n_comps", self.n_comps)
        check_choice("noise", self.noise, NOISES)
        if not isinstance(self.variational, bool | np.bool_):
            raise InputError(t"{Parameter('variational')} must be True or False, not {self.variational!r}.")
        check_positive_integer("n_hidden", self.n_hidden)
        check_positive_integer("max_epochs", self.max_epochs)
        check_fraction("validation_fraction", self.validation_fraction)
        _resolve_device(self.device)

    def to_params(self, n_comps: int, device: str) -> dict[str, Any]:
        """Return the stored `params` of a fit with `n_comps` latent dimensions that was trained on `device`."""
        return {
            "n_comps": n_comps,
            "noise": self.noise,
            "variational": self.variational,
            "n_hidden": self.n_hidden,
            "max_epochs": self.max_epochs,
            "validation_fraction": self.validation_fraction,
            "device": device,
        }


def _resolve_device(name: str | None) -> Any:
    """Return the torch device for `name`, or raise ImportError if torch is not installed."""
    if find_spec("torch") is None:
        raise ImportError("The autoencoder needs PyTorch. Install the extra: pip install 'sc-poisson[torch]'.")
    from .training import select_device

    return select_device(name)


def fit_network(problem: FitProblem, settings: NetworkSettings, rng: np.random.Generator) -> FactorModelFit:
    """Train an autoencoder, and return a fit with rows for the cells of `problem` only."""
    from .network import Network, initialize_weights
    from .training import compute_embedding, limit_torch_threads, train_network

    data = problem.data
    n_cells = problem.chunks.n_cells
    if n_cells < MIN_CELLS:
        raise InputError(
            t"An autoencoder needs at least {MIN_CELLS} cells with counts, not {n_cells}.",
            hint=Hint.CHECK_CELL_SELECTION,
            parameter="mask_obs",
        )
    n_comps = problem.resolve_rank(settings.n_comps, DEFAULT_RANK)
    device = _resolve_device(settings.device)
    cells = NetworkInput(problem.chunks, data.size_factors[data.cell_mask], problem.design[data.cell_mask])
    # Normalizing to the median makes the inputs independent of the scale of the size factors.
    target_sum = float(np.median(cells.size_factors))
    input_means = _compute_input_means(cells, target_sum)
    n_held_out = int(np.clip(settings.validation_fraction * n_cells, 1, MAX_VALIDATION_CELLS))
    is_held_out = rng.permutation(n_cells) < n_held_out
    log_means = np.log(problem.means[problem.genes])
    weights = initialize_weights(log_means, cells.design.shape[1], n_comps, settings.n_hidden, settings.noise, rng)
    with limit_torch_threads(data.pool.n_threads):
        network = Network(weights, input_means, target_sum, variational=settings.variational, device=device)
        training = train_network(network, cells, is_held_out, settings.max_epochs, rng)
        network.load_weights(training.weights)
        embedding = compute_embedding(network, cells)

    # Weights with a row or column per gene become gene parameters, and the others are shared. See `encode_cells`.
    weights = {key: array.astype(np.float64) for key, array in training.weights.items()}
    loadings, bias = np.hsplit(weights.pop("output").T, [settings.n_hidden])
    effects = np.column_stack([weights.pop("intercept"), bias])
    noise = Noise(weights.pop("noise").T)
    tables = {"encoder": np.column_stack([weights.pop("encoder"), input_means])}
    return FactorModelFit(
        model="autoencoder",
        params=settings.to_params(n_comps, str(device)),
        results={
            "held_out": float(training.trace.max()),
            "trace": training.trace,
            "n_iter": len(training.trace),
            "converged": training.converged,
        },
        shared={"design": data.coding.to_record(), "network": weights, "depth": target_sum},
        cells=CellParameters(embedding, cells.design, cells.size_factors),
        genes=problem.build_gene_parameters(loadings, effects, noise, tables),
    )


def _compute_input_means(cells: NetworkInput, target_sum: float) -> Floats:
    """Return each gene's mean of log(1 + counts normalized to `target_sum`)."""

    def sum_chunk(chunk: Chunk) -> tuple[Floats]:
        scales = np.repeat(target_sum / cells.size_factors[chunk.rows], np.diff(chunk.indptr))
        return (np.bincount(chunk.indices, np.log1p(chunk.counts * scales), chunk.n_genes).astype(np.float64),)

    return cells.chunks.sum(sum_chunk)[0] / len(cells.size_factors)


def encode_cells(
    fit: FactorModelFit, genes: GeneParameters, cells: NetworkInput, device: str | None
) -> tuple[Floats, float]:
    """Return the embedding and the mean objective of `cells`. Fitted genes outside `genes` get their mean input."""
    torch_device = _resolve_device(device)
    from .network import Network
    from .training import compute_embedding, compute_mean_objective, limit_torch_threads

    weights = {
        **fit.shared["network"],
        "encoder": genes.tables["encoder"][:, :-1],
        "output": np.hstack([genes.loadings, genes.bias]).T,
        "intercept": genes.intercept,
        "noise": build_noise(fit, genes).parameters.T,
    }
    input_means = genes.tables["encoder"][:, -1]
    target_sum = float(fit.shared["depth"])
    variational = bool(fit.params["variational"])
    network = Network(weights, input_means, target_sum, variational=variational, device=torch_device)
    with limit_torch_threads(cells.chunks.pool.n_threads):
        return compute_embedding(network, cells), compute_mean_objective(
            network, cells, np.ones(len(cells.size_factors), bool)
        )
