"""Coverage of the intervals and bounds, and the error rates of the tests, in simulation."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd

import sc_poisson as scp
from benchmarks.common import ERCC_DATASETS, Row, print_table, read_dataset, read_real_depths
from tests import simulate

# The sampler of each expression distribution of mean 1, its variance, and the simplest model that contains it.
DISTRIBUTIONS = {
    "constant": (simulate.gamma(0), 0, "point"),
    "Gamma, φ = 0.3": (simulate.gamma(0.3), 0.3, "gamma"),
    "Gamma, φ = 2": (simulate.gamma(2), 2, "gamma"),
    "point-Gamma": (simulate.point_gamma(0.5, 0.2), 1.4, "point_gamma"),
    "log-normal, σ = 0.6": (simulate.log_normal(0.6), np.expm1(0.36), "unimodal"),
    "two modes": (simulate.bimodal(0.4, 10), 40.6 * 1.02 / 4.6**2 - 1, "npmle"),
}
THRESHOLD = 0.7  # of `fraction_expressing`, relative to the mean expression
N_GENES = 500
N_CONTROL_SETS = 200


def simulate_errors(name: str, mean_count: float, n_cells: int, rng: np.random.Generator) -> dict[str, pd.Series]:
    """Simulate genes from `DISTRIBUTIONS[name]`, and return for each kind of error the mask of genes that have it."""
    sampler, relative_variance, model = DISTRIBUTIONS[name]
    size_factors = rng.choice(read_real_depths(), n_cells)
    adata = simulate.make_adata(simulate.draw_counts(sampler, mean_count, N_GENES, size_factors, rng), size_factors)
    true_mean = mean_count / size_factors.mean()
    true_variance = relative_variance * true_mean**2
    scp.tl.compare_models(adata, size_factors="s")
    scp.tl.fraction_expressing(adata, size_factors="s", threshold=THRESHOLD, target_sum=1 / true_mean)
    scp.tl.goodness_of_fit(adata, model=model)
    true_fraction = (sampler(rng, 10**6) > THRESHOLD).mean()
    var = adata.var
    is_below_interval = true_fraction < var["fraction_expressing_lower"]
    is_above_interval = true_fraction > var["fraction_expressing_upper"]
    return {
        "Mean outside ±1.96 SE": abs(var["expression_mean"] - true_mean) > 1.96 * var["expression_mean_se"],
        "Variance outside ±1.96 SE": abs(var["expression_var"] - true_variance) > 1.96 * var["expression_var_se"],
        "Fraction outside its interval": is_below_interval | is_above_interval,
        "`gof_pval` < 0.01": var["gof_pval"] < 0.01,
        "`depth_pval` < 0.01": var["depth_pval"] < 0.01,
    }


def iter_error_rate_rows(rng: np.random.Generator) -> Iterator[Row]:
    errors_by_setting = {
        f"{name}, mean {mean_count}, {n_cells:,} cells": simulate_errors(name, mean_count, n_cells, rng)
        for name, mean_count, n_cells in product(DISTRIBUTIONS, (0.1, 1, 10), (200, 2000))
    }
    for event in next(iter(errors_by_setting.values())):
        rates = {setting: errors[event].mean() for setting, errors in errors_by_setting.items()}
        worst_setting = max(rates, key=rates.get)
        yield event, f"{np.mean(list(rates.values())):.2%}", f"{rates[worst_setting]:.1%} ({worst_setting})"


def iter_dispersion_bound_rows(rng: np.random.Generator) -> Iterator[Row]:
    """Yield the bounds on θ in real controls, and the coverage and median of the bound in simulated copies."""
    for name in ERCC_DATASETS:
        real = read_dataset(f"ercc_{name}")
        scp.tl.measurement_dispersion(real)
        totals = np.ravel(real.X.sum(axis=1))
        profile = np.ravel(real.X.sum(axis=0)) / real.X.sum()
        row = [f"`{name}`", *(f"{real.uns['measurement_dispersion'][key]:.3g}" for key in ("bound_lr", "bound"))]
        for theta, has_varying_expression in ((0.005, False), (0.001, False), (0.005, True)):
            relative_bounds = np.empty(N_CONTROL_SETS)
            for index in range(N_CONTROL_SETS):
                phi = has_varying_expression * rng.exponential(0.005, len(profile))
                adata = simulate.simulate_controls(profile, totals, theta, phi, rng)
                scp.tl.measurement_dispersion(adata)
                relative_bounds[index] = adata.uns["measurement_dispersion"]["bound"] / theta
            row.append(f"{np.mean(relative_bounds >= 1):.1%}, {np.median(relative_bounds):.2f} θ")
        yield row


def main() -> None:
    rng = np.random.default_rng(0)
    print_table(["Event", "Overall", "Worst setting"], iter_error_rate_rows(rng))
    print_table(
        ["Controls", "`bound_lr`", "`bound`", "θ = 0.005", "θ = 0.001", "θ = 0.005, varying expression"],
        iter_dispersion_bound_rows(rng),
    )


if __name__ == "__main__":
    main()
