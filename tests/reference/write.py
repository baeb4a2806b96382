"""Write the maximum log likelihoods that SciPy finds for some genes of `pbmc_small`: `python write.py`.

The package only supplies the counts. Mixtures are fitted on grids, so their true maxima are slightly higher.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, stats

from sc_poisson.datasets import pbmc_small

sys.path.insert(0, str(Path(__file__).parents[1]))
import oracles

MARKERS = ["HLA-DRA", "CD79A", "NKG7", "GNLY", "CST3", "CD3D"]


def select_genes(adata):
    """Return `MARKERS`, and in each decile of the mean the genes with the minimum, median and maximum dispersion."""
    counts = adata.to_df()
    dispersion = (counts.var() - counts.mean()) / counts.mean() ** 2
    by_decile = dispersion.groupby(pd.qcut(counts.mean(), 10), observed=True)
    sorted_names = [values.sort_values().index for _, values in by_decile]
    return sorted({*MARKERS, *(names[k] for names in sorted_names for k in (0, len(names) // 2, -1))})


def maximize_over_modes(x, s):
    """Maximize the unimodal log likelihood over a grid of modes, then between the neighbors of the best one."""
    modes = oracles.make_grid(x, s, 14)
    logliks = [oracles.maximize_unimodal(x, s, [mode], 150) for mode in modes]
    best_index = int(np.argmax(logliks))
    bounds = modes[max(best_index - 1, 0)], modes[min(best_index + 1, len(modes) - 1)]
    refined = optimize.minimize_scalar(
        lambda mode: -oracles.maximize_unimodal(x, s, [mode], 150),
        bounds=bounds,
        options={"xatol": np.ptp(bounds) / 50},
    )
    return max(logliks[best_index], -refined.fun)


def compute_max_logliks(x, s):
    return {
        "point": stats.poisson.logpmf(x, s * x.sum() / s.sum()).sum(),
        "gamma": oracles.maximize_gamma(x, s, inflated=False),
        "point_gamma": oracles.maximize_gamma(x, s, inflated=True),
        "unimodal": maximize_over_modes(x, s),
        "npmle": oracles.maximize_npmle(x, s),
    }


if __name__ == "__main__":
    adata = pbmc_small()
    sizes = adata.obs["n_counts"].to_numpy(float)
    rows = {
        name: compute_max_logliks(oracles.read_counts(adata, adata.var_names.get_loc(name)), sizes)
        for name in select_genes(adata)
    }
    pd.DataFrame(rows).T.to_csv(Path(__file__).with_name("pbmc_small.csv"), index_label="gene", float_format="%.4f")
