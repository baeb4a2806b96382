import numpy as np
import pytest
import simulate as sim


@pytest.fixture(scope="session")
def simulate_experiment():
    """A factory of counts in two arms, with log-normal variation between samples.

    `n_cells` has one entry per sample, of which the second half are arm "b". `fold` and `shape` apply to that arm.
    """

    def simulate(
        n_genes=300, *, n_cells=(60,) * 8, mean=None, fold=1, shape=None, paired=False, replicate_sd=0.15, seed=0
    ):
        rng = np.random.default_rng(seed)
        n_samples = len(n_cells)
        sample = np.repeat(np.arange(n_samples), n_cells)
        in_b = sample >= n_samples // 2
        donor = sample % (n_samples // 2) if paired else sample
        size_factors = sim.draw_size_factors(len(sample), rng)
        mean = np.geomspace(0.1, 20, n_genes) if mean is None else mean
        bias = rng.lognormal(0, replicate_sd, (n_samples, n_genes))[sample] * np.where(in_b[:, None], fold, 1)
        bias *= rng.lognormal(0, 0.6 * paired, (n_samples, n_genes))[donor]
        counts_a = sim.draw_counts(sim.gamma(0.3), mean, n_genes, size_factors, rng, bias=bias)
        counts_b = sim.draw_counts(shape or sim.gamma(0.3), mean, n_genes, size_factors, rng, bias=bias)
        counts = np.where(in_b[:, None], counts_b, counts_a)
        return sim.make_adata(counts, size_factors, arm=np.where(in_b, "b", "a"), donor=donor)

    return simulate


@pytest.fixture(scope="session")
def simulate_samples():
    """A factory of counts for a table of samples, which has the columns `donor` and `arm`.

    The first 20 of the 120 genes have the natural log fold change `effect`, which is given per sample.
    """

    def simulate(samples, effect=0.0, *, n_cells=20, seed=0):
        rng = np.random.default_rng(seed)
        n_genes = 120
        sample = np.repeat(np.arange(len(samples)), n_cells)
        donor = samples["donor"].factorize()[0]
        log_bias = rng.normal(0, 0.1, (len(samples), n_genes))[donor] + rng.normal(0, 0.05, (len(samples), n_genes))
        log_bias[:, :20] += np.reshape(np.asarray(effect, float), (-1, 1))
        size_factors = sim.draw_size_factors(len(sample), rng)
        mean = np.resize(np.geomspace(1, 10, 20), n_genes)
        counts = sim.draw_counts(sim.gamma(0.3), mean, n_genes, size_factors, rng, bias=np.exp(log_bias)[sample])
        return sim.make_adata(counts, size_factors, **{name: samples[name].to_numpy()[sample] for name in samples})

    return simulate
