"""`pl.distribution` claims a pattern only if it holds within replicates."""

import numpy as np
import pytest
import simulate as sim
from helpers import assert_input_error, compiled

import sc_poisson as scp

pytestmark = compiled
N_DONORS = 8


def simulate_donors(donor_levels, on_fractions=0.0, n_cells=80):
    """Simulate "g0" with these levels in "stim", where `on_fractions` of each donor's cells are 30 times as high."""
    rng = np.random.default_rng(0)
    donor = np.tile(np.repeat(np.arange(N_DONORS), n_cells), 2)
    is_stimulated = np.arange(len(donor)) >= N_DONORS * n_cells
    is_on = rng.random(len(donor)) < np.broadcast_to(on_fractions, N_DONORS)[donor]
    bias = np.ones((len(donor), 8))
    bias[:, 0] = np.where(is_stimulated, np.broadcast_to(donor_levels, N_DONORS)[donor] * np.where(is_on, 30, 1), 1)
    size_factors = sim.draw_size_factors(len(donor), rng)
    counts = sim.draw_counts(sim.gamma(0.15), 1, 8, size_factors, rng, bias=bias)
    return sim.make_adata(counts, size_factors, donor=donor, condition=np.where(is_stimulated, "stim", "ctrl"))


def draw_panel(adata, **options):
    """Return the legend's label of "stim", and the level of each donor: its curve's peak, or its marker."""
    ax = scp.pl.distribution(adata, 0, hue="condition", size_factors="s", n_jobs=1, show=False, **options)
    curves = [line.get_data() for line in ax.lines if line.get_linewidth() == 0.6 or line.get_markersize() == 3]
    return ax.get_legend().get_texts()[1].get_text(), np.array([x[np.argmax(y)] for x, y in curves])


@pytest.mark.parametrize("n_high_donors", [1, 4])
def test_donors_with_different_levels_are_not_two_populations(n_high_donors):
    levels = np.where(np.arange(N_DONORS) < n_high_donors, 100, 4)
    adata = simulate_donors(levels)
    assert "two populations" in draw_panel(adata)[0]
    label, peaks = draw_panel(adata, replicate_key="donor")
    assert "varies by donor" in label
    np.testing.assert_allclose(peaks, levels, rtol=0.35)


@pytest.mark.parametrize(
    ("on_fractions", "n_cells"), [(0.4, 80), (0.3, 12), (0.04, 80), (np.linspace(0.15, 0.7, N_DONORS), 80)]
)
def test_two_populations_in_every_donor_are_drawn_pooled(on_fractions, n_cells):
    label, peaks = draw_panel(simulate_donors(0.5, on_fractions, n_cells), replicate_key="donor")
    assert "two populations (n" in label
    assert not len(peaks)


def test_two_populations_of_one_donor_are_counted():
    adata = simulate_donors(1, 0.5 * (np.arange(N_DONORS) == 0))
    assert "two populations in 1 of 8" in draw_panel(adata, replicate_key="donor")[0]


def test_label_is_the_pattern_of_the_donors_if_their_levels_differ():
    adata = simulate_donors([15, *[0.5] * 7], 0.4, n_cells=150)
    assert "two populations in 8 of 8" in draw_panel(adata, replicate_key="donor")[0]


def test_replicate_key_defaults_to_that_of_the_stored_comparison():
    adata = simulate_donors([40, *[1] * 7])
    scp.tl.compare_groups(adata, "condition", reference="ctrl", replicate_key="donor", size_factors="s", n_jobs=1)
    assert "varies by donor" in draw_panel(adata)[0]
    assert "two populations" in draw_panel(adata, replicate_key=[])[0]


def test_missing_replicate_column_is_rejected():
    assert_input_error(simulate_donors(1), draw_panel, parameter="replicate_key", replicate_key="absent")
