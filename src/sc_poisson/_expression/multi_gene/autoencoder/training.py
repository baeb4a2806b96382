"""Training with AdamW and early stopping on held-out cells, and evaluating a trained network."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.special import gammaln

from ...._core.errors import InputError, Parameter
from ...._core.log import create_progress_bar
from ...._core.types import Bools, Floats
from .batches import NetworkInput
from .network import Network

BATCH_SIZE = 128
LEARNING_RATE = 3e-3
NOISE_LEARNING_RATE = 3e-2  # these few parameters are on a log scale, and start far from their optimum
WEIGHT_DECAY = 0.1
LEARNING_RATE_DECAY = 0.3
MAX_RATE_DECAYS = 2
# Training has stalled after this many steps, and at least one epoch, without a relative gain above `TOLERANCE`.
MAX_STALLED_STEPS = 150
TOLERANCE = 1e-4
FUSED_DEVICES = ("cpu", "cuda")  # torch 2.4 has no fused Adam for MPS and most others


@dataclass(frozen=True)
class TrainingResult:
    """The best weights, and the mean objective of the held-out cells after each epoch."""

    weights: dict[str, Any]
    trace: Floats
    converged: bool


def select_device(name: str | None) -> torch.device:
    """Return the device `name` after checking that it works. None selects a GPU if there is one."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.ones(1, device=name).cpu().new_zeros(1, device=name).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(
            t"torch cannot use {Parameter('device', name)}. Pass 'cpu', or omit it. ({str(error)})"
        ) from error


@contextmanager
def limit_torch_threads(n_threads: int) -> Iterator[None]:
    """Set torch's thread count to `n_threads` within the context."""
    original_n_threads = torch.get_num_threads()
    torch.set_num_threads(n_threads)
    try:
        yield
    finally:
        torch.set_num_threads(original_n_threads)


@torch.no_grad()
def compute_mean_objective(network: Network, cells: NetworkInput, cell_mask: Bools) -> float:
    """Return the objective per cell in `cell_mask`, with all constants. Every call uses the same draws of z."""
    rng = np.random.default_rng(0)
    total = 0.0
    for chunk in cells.iter_ordered_batches(cell_mask):
        total += float(network.compute_objective(network.build_batch(cells, chunk), rng, training=False))
        total -= gammaln(chunk.counts[chunk.counts > 1] + 1.0).sum()
    return float(total / cell_mask.sum())


@torch.no_grad()
def compute_embedding(network: Network, cells: NetworkInput) -> Floats:
    """Return the mean of z for every cell."""
    chunks = cells.iter_ordered_batches(np.ones(len(cells.size_factors), bool))
    means = (network.encode(network.build_batch(cells, chunk))[0] for chunk in chunks)
    return np.vstack([mean.cpu().double().numpy() for mean in means])


@torch.enable_grad()
def train_network(
    network: Network, cells: NetworkInput, is_held_out: Bools, max_epochs: int, rng: np.random.Generator
) -> TrainingResult:
    """Train `network` in place. Whenever training stalls, restore the best weights and decay the learning rate."""
    optimizer = _create_optimizer(network)
    best_objective = -np.inf
    best_weights = network.copy_weights()
    trace: list[float] = []
    n_stalled_steps = 0
    n_decays = 0
    with create_progress_bar("training the autoencoder", max_epochs) as progress_bar:
        while len(trace) < max_epochs and n_decays <= MAX_RATE_DECAYS:
            for chunk in cells.iter_shuffled_batches(~is_held_out, BATCH_SIZE, rng):
                optimizer.zero_grad()
                loss = -network.compute_objective(network.build_batch(cells, chunk), rng, training=True) / BATCH_SIZE
                loss.backward()
                optimizer.step()
                network.clip_noise()
                n_stalled_steps += 1
            objective = compute_mean_objective(network, cells, is_held_out)
            trace.append(objective)
            if objective - best_objective > TOLERANCE * abs(objective):
                n_stalled_steps = 0
            if objective > best_objective:
                best_objective = objective
                best_weights = network.copy_weights()
            if n_stalled_steps >= MAX_STALLED_STEPS:
                n_stalled_steps = 0
                n_decays += 1
                network.load_weights(best_weights)
                for group in optimizer.param_groups:
                    group["lr"] *= LEARNING_RATE_DECAY
            progress_bar.update()
    return TrainingResult(best_weights, np.array(trace), converged=n_decays > MAX_RATE_DECAYS)


def _create_optimizer(network: Network) -> torch.optim.Optimizer:
    weights = dict(network.weights)
    is_fused = weights["noise"].device.type in FUSED_DEVICES
    parameter_groups = [
        {"params": [weights.pop("noise")], "lr": NOISE_LEARNING_RATE, "weight_decay": 0.0},
        {"params": [weights.pop("intercept")], "weight_decay": 0.0},
        {"params": list(weights.values())},
    ]
    return torch.optim.AdamW(parameter_groups, lr=LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=is_fused or None)
