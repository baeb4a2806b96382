"""False positive rates and power of the verdicts, on genes simulated at real depths."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

import sc_poisson as scp
from benchmarks.common import Row, print_table, read_real_depths
from tests import simulate

type Sampler = Callable[..., np.ndarray]

MODEL_COMPLEXITY = {"point": 0, "gamma": 1, "point_gamma": 2, "unimodal": 2, "npmle": 3}
HIGH_MEAN_COUNT = 50
MAX_FALSE_POSITIVE_RATE = 0.03  # a setting above this is simulated again
N_RECHECKED_GENES = 300
MEAN_COUNTS = (0.01, 0.1, 1, 5, 20, 100)
CELL_COUNTS = (200, 1000, 5000)


class Setting(NamedTuple):
    """One simulation setting. `sampler` draws expression of mean 1, and `name` describes its distribution."""

    name: str
    sampler: Sampler
    mean_count: float
    n_cells: int


# Flags genes, given their var table and their setting.
type Criterion = Callable[[pd.DataFrame, Setting], pd.Series]


def is_too_complex(var: pd.DataFrame, setting: Setting) -> pd.Series:
    """Flag verdicts more complex than the true model, which is a point mass or a Gamma."""
    true_model = "point" if setting.name == "φ = 0" else "gamma"
    return var["expression_model"].astype(object).map(MODEL_COMPLEXITY) > MODEL_COMPLEXITY[true_model]


def has_verdict(model: str, var: pd.DataFrame, _: Setting) -> pd.Series:
    return var["expression_model"] == model


def is_multimodal(var: pd.DataFrame, _: Setting) -> pd.Series:
    return var["multimodal"]


def fit_simulated_genes(
    setting: Setting, n_genes: int, rng: np.random.Generator, batch_effect: float | None
) -> pd.DataFrame:
    """Return the var table after `compare_models`. `batch_effect` multiplies the rates of every second cell."""
    size_factors = rng.choice(read_real_depths(), setting.n_cells)
    batch = np.arange(setting.n_cells) % 2
    bias = np.where(batch, batch_effect or 1, 1)[:, None]
    counts = simulate.draw_counts(setting.sampler, setting.mean_count, n_genes, size_factors, rng, bias=bias)
    adata = simulate.make_adata(counts, size_factors, batch=batch)
    scp.tl.compare_models(adata, size_factors="s", batch_key="batch" if batch_effect else None)
    return adata.var


def estimate_positive_rates(
    settings: Sequence[Setting],
    criterion: Criterion,
    *,
    scale: float,
    rng: np.random.Generator,
    batch_effect: float | None = None,
) -> pd.DataFrame:
    """Return the number and the fraction of genes that meet `criterion` in each setting."""
    rows = []
    for setting in settings:
        n_genes = int(scale * min(1000, max(100, 2e6 / setting.n_cells)))
        if setting.mean_count >= HIGH_MEAN_COUNT and setting.n_cells > 1000:
            n_genes //= 4  # these settings dominate the run time
        is_positive = criterion(fit_simulated_genes(setting, n_genes, rng, batch_effect), setting)
        n_positives = int(is_positive.sum())
        label = f"{setting.name}, mean {setting.mean_count}, {setting.n_cells:,} cells"
        # With few genes, a single false positive exceeds the maximum rate.
        if is_positive.mean() > MAX_FALSE_POSITIVE_RATE and criterion is is_too_complex:
            rechecked = fit_simulated_genes(setting, N_RECHECKED_GENES, np.random.default_rng(1), batch_effect)
            n_rechecked_positives = criterion(rechecked, setting).sum()
            print(f"{label}: {n_positives} of {n_genes}; {n_rechecked_positives} of {N_RECHECKED_GENES} fresh genes")
        rows.append((label, n_genes, n_positives))
    table = pd.DataFrame(rows, columns=["setting", "n_genes", "n_positives"])
    return table.assign(rate=table["n_positives"] / table["n_genes"])


def make_settings(
    samplers: dict[str, Sampler], mean_counts: Sequence[float], cell_counts: Sequence[int]
) -> list[Setting]:
    return [
        Setting(name, sampler, mean_count, n_cells)
        for (name, sampler), mean_count, n_cells in product(samplers.items(), mean_counts, cell_counts)
    ]


def summarize_rates(label: str, rates: pd.DataFrame) -> Row:
    n_genes = rates["n_genes"].sum()
    overall_rate = rates["n_positives"].sum() / n_genes
    worst = rates.loc[rates["rate"].idxmax()]
    return label, len(rates), f"{n_genes:,}", f"{overall_rate:.2%}", f"{worst['rate']:.1%} ({worst['setting']})"


def print_false_positive_rates(scale: float, rng: np.random.Generator) -> None:
    gamma = {f"φ = {phi}": simulate.gamma(phi) for phi in (0, 0.05, 0.3, 1, 5)}
    point_gamma = {f"π = {pi}, φ = {phi}": simulate.point_gamma(pi, phi) for pi in (0.2, 0.7) for phi in (0.05, 0.5, 2)}
    unimodal = {
        **{f"σ = {sigma}": simulate.log_normal(sigma) for sigma in (0.5, 1.5)},
        "uniform": simulate.uniform(1),
        "narrow uniform": simulate.uniform(0.5),
    }
    estimate_rates = partial(estimate_positive_rates, scale=scale, rng=rng)
    rates_by_error = {
        "Poisson or Gamma, called richer": estimate_rates(
            make_settings(gamma, MEAN_COUNTS, (*CELL_COUNTS, 100_000)), is_too_complex
        ),
        "The same with a 3-fold batch effect and `batch_key`": estimate_rates(
            make_settings(gamma, (0.1, 2, 20), (400, 4000)), is_too_complex, batch_effect=3
        ),
        "Point-Gamma, called `npmle`": estimate_rates(
            make_settings(point_gamma, (1, 5, 50), CELL_COUNTS), partial(has_verdict, "npmle")
        ),
        "Log-normal or uniform, called `multimodal`": estimate_rates(
            make_settings(unimodal, (1, 5, 20, 100), CELL_COUNTS), is_multimodal
        ),
    }
    print_table(
        ["Genes", "Settings", "Genes", "Overall", "Worst setting"],
        [summarize_rates(label, rates) for label, rates in rates_by_error.items()],
    )


def print_power(scale: float, rng: np.random.Generator) -> None:
    settings_by_model = {
        "point_gamma": Setting("π = 0.4, φ = 0.2", simulate.point_gamma(0.4, 0.2), 5, 2000),
        "unimodal": Setting("log-normal, σ = 1.5", simulate.log_normal(1.5), 2, 2000),
        "npmle": Setting("two modes, 10-fold apart", simulate.bimodal(0.4, 10), 10, 2000),
    }
    rows = []
    for model, setting in settings_by_model.items():
        power = estimate_positive_rates([setting], partial(has_verdict, model), scale=scale, rng=rng).iloc[0]
        rows.append((power["setting"], f"`{model}`", f"{power['rate']:.1%}"))
    print_table(["Truth", "Verdict", "Found"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplier of the number of genes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    print_false_positive_rates(options.scale, rng)
    print_power(options.scale, rng)


if __name__ == "__main__":
    main()
