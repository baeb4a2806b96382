"""The encoder, the decoder and the likelihood, as functions of a dictionary of weights."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...._core.types import Floats
from ...._counts.chunks import Chunk
from ..noise import INITIAL_PARAMETERS, NOISES, UPPER_BOUNDS, NoiseName
from .batches import NetworkInput

DROPOUT_RATE = 0.1
MIN_LOG_PHI = float(np.log(1e-3))  # below it, differences of float32 log-gamma functions lose their precision
MAX_LOG_MEAN = 25.0
LOG_SD_RANGE = (-8.0, 3.0)
INITIAL_OUTPUT_SCALE = 0.1


@dataclass(frozen=True)
class Minibatch:
    """Dense tensors of some cells, on the device."""

    counts: Tensor
    inputs: Tensor
    log_size_factors: Tensor
    design: Tensor
    # Only the counts above 1 have log-gamma terms.
    counts_above_one: Tensor
    genes_above_one: Tensor  # the gene index of each of `counts_above_one`


def initialize_weights(
    log_means: Floats, n_terms: int, n_comps: int, n_hidden: int, noise: NoiseName, rng: np.random.Generator
) -> dict[str, Floats]:
    """Draw weights that decode every cell to approximately `log_means`. The keys are stored with a fit."""
    n_genes = len(log_means)

    def draw_layer(n_inputs: int, n_outputs: int) -> Floats:
        return rng.normal(scale=1 / np.sqrt(n_inputs), size=(n_inputs, n_outputs))

    return {
        "encoder": draw_layer(n_genes, n_hidden),
        "encoder_design": np.zeros((n_terms, n_hidden)),
        "encoder_offset": np.zeros(n_hidden),
        "latent": draw_layer(n_hidden, 2 * n_comps) / 2,
        "latent_offset": np.repeat([0.0, -1.0], n_comps),
        "decoder": draw_layer(n_comps + n_terms, n_hidden),
        "decoder_offset": np.zeros(n_hidden),
        "output": np.vstack([INITIAL_OUTPUT_SCALE * draw_layer(n_hidden, n_genes), np.zeros((n_terms, n_genes))]),
        "intercept": log_means,
        "noise": np.tile(INITIAL_PARAMETERS[: NOISES.index(noise), None], n_genes),
    }


class Network:
    """counts → z → log λ. The inputs are log(1 + counts normalized to `target_sum`) minus `input_means`."""

    def __init__(
        self,
        weights: Mapping[str, Any],
        input_means: Floats,
        target_sum: float,
        *,
        variational: bool,
        device: torch.device,
    ) -> None:
        self._target_sum = target_sum
        self._variational = variational
        self._device = device
        self.weights = {key: self._to_tensor(array).clone().requires_grad_() for key, array in weights.items()}
        self._input_means = self._to_tensor(input_means)

    def _to_tensor(self, values: Any, dtype: Any = np.float32) -> Tensor:
        return torch.from_numpy(np.require(values, dtype, ["C", "W"])).to(self._device)

    def copy_weights(self) -> dict[str, Any]:
        """Return a copy of the weights as NumPy arrays."""
        return {key: weight.detach().cpu().numpy().copy() for key, weight in self.weights.items()}

    def load_weights(self, arrays: Mapping[str, Any]) -> None:
        """Overwrite the weights with `arrays` from `copy_weights`."""
        with torch.no_grad():
            for key, weight in self.weights.items():
                weight.copy_(self._to_tensor(arrays[key]))

    def build_batch(self, cells: NetworkInput, chunk: Chunk) -> Minibatch:
        """Copy `chunk` to the device, and densify it there."""
        size_factors = cells.size_factors[chunk.rows]
        n_cells = len(size_factors)
        flat_indices = np.repeat(np.arange(n_cells) * chunk.n_genes, np.diff(chunk.indptr)) + chunk.indices
        counts = torch.zeros((n_cells, chunk.n_genes), device=self._device)
        counts.view(-1).scatter_(0, self._to_tensor(flat_indices, np.int64), self._to_tensor(chunk.counts))
        normalized_counts = counts * self._to_tensor(self._target_sum / size_factors[:, None])
        entries_above_one = np.flatnonzero(chunk.counts > 1)
        return Minibatch(
            counts=counts,
            inputs=normalized_counts.add_(1).log_().sub_(self._input_means),
            log_size_factors=self._to_tensor(np.log(size_factors)[:, None]),
            design=self._to_tensor(cells.design[chunk.rows]),
            counts_above_one=self._to_tensor(chunk.counts[entries_above_one]),
            genes_above_one=self._to_tensor(chunk.indices[entries_above_one], np.int64),
        )

    def encode(self, batch: Minibatch, dropout_rng: np.random.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Return the mean and the log SD of z. Dropout is applied unless `dropout_rng` is None."""
        weights = self.weights
        hidden = torch.addmm(batch.design @ weights["encoder_design"], batch.inputs, weights["encoder"])
        hidden = functional.layer_norm(hidden, hidden.shape[1:], bias=weights["encoder_offset"]).relu()
        if dropout_rng is not None:
            hidden = hidden * self._to_tensor((dropout_rng.random(hidden.shape) > DROPOUT_RATE) / (1 - DROPOUT_RATE))
        mean, log_sd = torch.addmm(weights["latent_offset"], hidden, weights["latent"]).chunk(2, dim=1)
        return mean, log_sd.clamp(*LOG_SD_RANGE)

    def compute_objective(self, batch: Minibatch, rng: np.random.Generator, *, training: bool) -> Tensor:
        """Return the evidence lower bound if the network is variational, or else the log likelihood, less Σ log x!."""
        mean, log_sd = self.encode(batch, rng if training else None)
        if not self._variational:
            return self._compute_loglik(batch, mean)
        sd = log_sd.exp()
        kl_divergence = ((mean * mean + sd * sd - 1) / 2 - log_sd).sum()
        latent = mean + sd * self._to_tensor(rng.normal(size=mean.shape))
        return self._compute_loglik(batch, latent) - kl_divergence

    def _compute_loglik(self, batch: Minibatch, latent: Tensor) -> Tensor:
        weights = self.weights
        noise = weights["noise"]  # the rows are log φ and logit π, as far as the distribution has them
        x = batch.counts
        hidden = torch.addmm(weights["decoder_offset"], torch.cat([latent, batch.design], 1), weights["decoder"]).relu()
        # The offsets are columns of one matrix product, which saves forward and backward passes over the entries.
        ones = torch.ones_like(batch.log_size_factors)
        predictors = torch.cat([hidden, batch.design, ones, batch.log_size_factors], 1)

        def compute_eta(shift: Tensor | float) -> Tensor:
            intercept = (weights["intercept"] + shift)[None]
            return predictors @ torch.cat([weights["output"], intercept, torch.ones_like(x[:1])])

        if not len(noise):
            log_mean = compute_eta(0.0).clamp(max=MAX_LOG_MEAN)
            return (x * log_mean - log_mean.exp()).sum()
        has_zero_mass = len(noise) > 1
        log_phi = noise[0]
        shape = (-noise[0]).exp()
        mean_shift = functional.softplus(noise[1]) if has_zero_mass else torch.zeros_like(shape)  # -log(1 - π)
        log_odds = compute_eta(log_phi + mean_shift)  # of the negative binomial
        logliks = x * log_odds - (x + shape) * functional.softplus(log_odds)
        if has_zero_mass:
            logliks = torch.where(x == 0, torch.logaddexp(logliks, noise[1]), logliks)
        entry_shapes = shape.index_select(0, batch.genes_above_one)
        gamma_terms = torch.lgamma(batch.counts_above_one + entry_shapes) - torch.lgamma(entry_shapes + 1)
        return logliks.sum() + gamma_terms.sum() - x.clamp(max=1).sum(0) @ log_phi - len(x) * mean_shift.sum()

    def clip_noise(self) -> None:
        """Clip the noise parameters to the range where their likelihood is accurate."""
        with torch.no_grad():
            noise = self.weights["noise"]
            noise.clamp_(max=float(UPPER_BOUNDS.min()))
            noise[:1].clamp_(min=MIN_LOG_PHI)
