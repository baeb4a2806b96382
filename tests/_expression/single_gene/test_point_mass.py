"""The sufficient condition under which the point mass is the NPMLE, so that the searches are skipped."""

import numpy as np
import pytest

from sc_poisson._expression.single_gene.point_mass import is_point_mass_optimal
from sc_poisson._measurement.summary.summary import Summary

N_UNITS = 400
# Alternative locations, as multiples of that of the point mass.
LOCATION_RATIOS = np.append(np.linspace(0, 2, 81), np.geomspace(2, 1e5, 200))[:, None]


def compute_max_gradient(x, s):
    """Return the maximum of Lindsay's gradient function at the point mass, over `LOCATION_RATIOS`."""
    m = s * x.sum() / s.sum()
    return ((LOCATION_RATIOS**x * np.exp(m * (1 - LOCATION_RATIOS))).sum(axis=1) - len(x)).max()


@pytest.mark.parametrize("n_cells", [3, 10, 200])
def test_condition_has_no_false_positives_and_few_false_negatives(n_cells):
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(0, rng.uniform(0.1, 1.5, (N_UNITS, 1)), (N_UNITS, n_cells))
    n_detected = rng.integers(0, min(n_cells, 6), (N_UNITS, 1))
    counts = np.arange(n_cells) >= n_cells - n_detected
    sizes[:, -2:] *= rng.choice([1, 4], (N_UNITS, 1))
    rows = np.array([counts.ravel(), np.log(sizes).ravel(), np.ones(counts.size)])
    summary = Summary(n_cells * np.arange(N_UNITS + 1), rows, 1)
    is_optimal = np.array([compute_max_gradient(x, s) < 1e-9 for x, s in zip(counts, sizes, strict=True)])
    is_proven = is_point_mass_optimal(summary, 0.0)
    assert is_optimal[is_proven].all()
    assert is_optimal.mean() < 0.95
    assert is_proven.sum() > 0.8 * is_optimal.sum()
    assert is_point_mass_optimal(summary, 0.1).tolist() == (~counts.any(axis=1)).tolist()
