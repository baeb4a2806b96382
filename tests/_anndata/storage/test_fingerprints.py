"""A stored result is readable for the cells, genes and counts that it was computed from, and otherwise raises."""

from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import simulate as sim
from helpers import VERDICT, assert_input_error, compiled, fit_models, round_trip, to_dense
from scipy import sparse

import sc_poisson as scp
from sc_poisson._core.errors import InputError
from sc_poisson._core.hints import Hint

# Errors for a missing or foreign result, for changed counts, and for values that are not counts.
STALE_RESULT_HINTS = {Hint.RUN_TOOL, Hint.RERUN_TOOL, Hint.RECOVER_COUNTS}


def compute_posterior_mean(adata, **options):
    result = scp.tl.posterior_mean(adata, target_sum=1, key_added="new", copy=True, **options)
    return result.layers["new_posterior_mean_by_type" if "groupby" in options else "new_posterior_mean"]


def assert_changed_counts_error(adata, **options):
    assert_input_error(
        adata, scp.tl.posterior_mean, hint=Hint.RERUN_TOOL, values=["scp.tl.compare_models"], model="gamma", **options
    )


READERS = (
    partial(compute_posterior_mean, model="gamma", groupby="type"),
    partial(compute_posterior_mean, model="low_rank"),
)


class RandomWorkflow:
    """An AnnData under random operations. The oracle identifies entries by name, which no operation changes."""

    def __init__(self, seed, directory):
        self.rng = np.random.default_rng(seed)
        self.directory = directory
        self.n_simulated = 0
        self.fits = []
        self.adata = self.simulate_adata(range(60), range(16))
        self.fit()

    def simulate_adata(self, cells, genes):
        """Simulate counts. `cells` and `genes` are existing names, or ranges for which new names are generated."""
        self.n_simulated += 1
        cells, genes = (
            [f"{self.n_simulated}-{k}" for k in names] if isinstance(names, range) else names
            for names in (cells, genes)
        )
        size_factors = sim.draw_size_factors(len(cells), self.rng)
        means = self.rng.lognormal(1, 1, len(genes))
        counts = sim.draw_counts(sim.gamma(1), means, len(genes), size_factors, self.rng)
        labels = self.rng.choice(list("abc"[: self.n_simulated + 1]), len(cells))
        adata = sim.make_adata(counts, size_factors, type=labels)
        adata.obs_names = cells
        adata.var_names = genes
        return adata

    def fit(self, adata=None):
        adata = self.adata if adata is None else adata
        fit_models(adata, models="gamma", groupby="type")
        scp.tl.low_rank(adata, 1, size_factors="s", max_iter=2, rng=0)
        counts = pd.DataFrame(to_dense(adata.layers.get("counts", adata.X)), adata.obs_names, adata.var_names)
        results = [pd.DataFrame(read(adata), adata.obs_names, adata.var_names) for read in READERS]
        self.fits.append((counts, results))

    def sample_indices(self, n):
        return self.rng.permutation(n)[: max(2 * n // 3, min(n, 8))]

    def select_cells(self):
        self.adata = self.adata[self.sample_indices(self.adata.n_obs)].copy()

    def select_genes(self):
        self.adata = self.adata[:, self.sample_indices(self.adata.n_vars)].copy()

    def concatenate(self, parts, axis):
        merge = self.rng.choice(["same", "first", "unique"])
        self.adata = ad.concat(parts, axis=axis, join="outer", merge=merge, uns_merge=merge)

    def split_and_concatenate(self):
        axis = self.rng.integers(2)
        parts = [self.adata[:, start::2] if axis else self.adata[start::2] for start in range(2)]
        self.concatenate([part.copy() for part in parts], axis)

    def append_data(self):
        axis = self.rng.integers(2)
        adata = self.adata
        if axis:
            new_adata = self.simulate_adata(adata.obs_names, range(8))
            new_adata.obs = adata.obs[["s", "type"]]
        else:
            new_adata = self.simulate_adata(range(20), adata.var_names)
        if "counts" in adata.layers:
            new_adata.layers["counts"] = new_adata.X.copy()
        if self.rng.integers(2):
            self.fit(new_adata)
        self.concatenate([adata, new_adata], axis)

    def thin_counts(self):
        counts = self.adata.layers.get("counts", self.adata.X)
        counts.data[:] = self.rng.binomial(counts.data.astype(int), 0.7)

    def normalize_counts(self):
        if "counts" not in self.adata.layers:
            self.adata.layers["counts"] = self.adata.X
            self.adata.X = self.adata.X.astype(float)
        sc.pp.normalize_total(self.adata, target_sum=np.pi)

    def save_and_load(self):
        self.adata = round_trip(self.adata, self.directory, "h5ad")

    def get_expected_results(self):
        """Return the results of the latest fit that included all current counts, or None."""
        cells = self.adata.obs_names
        genes = self.adata.var_names
        current_counts = to_dense(self.adata.layers.get("counts", self.adata.X))
        for counts, results in reversed(self.fits):
            if np.array_equal(counts.reindex(index=cells, columns=genes), current_counts):
                return [result.loc[cells, genes] for result in results]
        return None


@compiled
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.filterwarnings("ignore:Some cells have zero counts")
def test_results_are_correct_or_raise_after_random_operations(seed, tmp_path):
    workflow = RandomWorkflow(seed, tmp_path)
    operations = [
        workflow.fit,
        workflow.fit,
        workflow.select_cells,
        workflow.select_genes,
        workflow.split_and_concatenate,
        workflow.append_data,
        workflow.thin_counts,
        workflow.normalize_counts,
        workflow.save_and_load,
    ]
    for operation in workflow.rng.choice(operations, 9):
        operation()
        expected = workflow.get_expected_results()
        for index, read in enumerate(READERS):
            if expected is None:
                with pytest.raises(InputError) as caught:
                    read(workflow.adata)
                assert any(value in STALE_RESULT_HINTS for value in caught.value.values if isinstance(value, Hint))
            else:
                np.testing.assert_allclose(read(workflow.adata), expected[index], rtol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("merge", ["first", "same"])
def test_every_reader_raises_on_a_concatenation_of_two_fits(axis, merge):
    parts = [sim.simulate_gene_panel(30, seed)[:, 2:4].copy() for seed in range(2)]
    for part in parts:
        fit_models(part, models="gamma", batch_key="batch")
        scp.tl.goodness_of_fit(part)
        scp.tl.fraction_expressing(part, threshold=1, size_factors="s")
    concatenated = ad.concat(parts, axis=axis, merge=merge, uns_merge=merge, index_unique="_")
    for reader in (
        scp.get.model_comparison,
        scp.get.coefficients,
        scp.get.fraction_expressing,
        partial(scp.get.expression_model, gene=0),
        partial(scp.get.posterior, genes=0, model="gamma"),
        partial(compute_posterior_mean, model="gamma"),
        scp.tl.goodness_of_fit,
        scp.pl.goodness_of_fit,
        scp.pl.zeros,
        scp.pl.model_support,
        scp.pl.mean_dispersion,
        scp.pl.overview,
    ):
        assert_input_error(concatenated, reader, hint=Hint.RERUN_TOOL, values=["scp.tl."])


@pytest.mark.parametrize("subset", [np.s_[:, :], np.s_[:60], np.s_[:, 2:5], np.s_[:90, 1:]], ids=str)
@pytest.mark.parametrize("change", [lambda x: x // 2, lambda x: x[::-1], lambda x: x * (x > 3)])
def test_changed_counts_raise(fitted_adata, subset, change):
    adata = fitted_adata[subset].copy()
    counts = adata.X.copy()
    expected = compute_posterior_mean(adata, model="gamma")
    adata.X = sparse.csr_matrix(change(to_dense(counts)))
    assert_changed_counts_error(adata)
    adata.layers["counts"] = counts
    np.testing.assert_array_equal(compute_posterior_mean(adata, model="gamma"), expected)


def test_the_other_part_of_a_split_is_read_with_its_size_factors(simulated_adata):
    scp.pp.thin(simulated_adata, 0.8, size_factors="s", rng=0)
    scp.tl.compare_models(simulated_adata, models="gamma", layer="train")
    x = to_dense(simulated_adata.layers["test"])[:, 2]
    s = simulated_adata.obs["test_total_counts"]
    mean, phi = simulated_adata.var.loc["g2", ["gamma_mean", "gamma_dispersion"]]
    np.testing.assert_allclose(
        compute_posterior_mean(simulated_adata, model="gamma", layer="test")[:, 2],
        (x + 1 / phi) / (s + 1 / (phi * mean)),
        rtol=1e-4,
    )
    simulated_adata.obs["test_total_counts"] *= 2
    assert_changed_counts_error(simulated_adata, layer="test")


def test_a_split_of_reordered_raw_counts_is_read(simulated_adata):
    simulated_adata.raw = simulated_adata
    x = to_dense(simulated_adata.X)[:, [5, 1, 2]]
    adata = simulated_adata[:, [5, 1, 2]].copy()
    adata.X = np.log1p(x / 3)
    scp.pp.thin(adata, size_factors="s")
    table = fit_models(adata, models="gamma")
    np.testing.assert_array_equal(to_dense(adata.layers["train"] + adata.layers["test"]), x)
    test_counts = to_dense(adata.layers["test"])[:, 0]
    s = adata.obs["test_total_counts"]
    mean, phi = table.loc[0, ["gamma_mean", "gamma_dispersion"]]
    expected = (test_counts + 1 / phi) / (s + 1 / (phi * mean))
    np.testing.assert_allclose(compute_posterior_mean(adata, model="gamma", layer="test")[:, 0], expected, rtol=1e-4)


def test_a_refit_removes_only_the_results_derived_from_the_old_fit(fitted_adata):
    user_layer = fitted_adata.X / 7
    fitted_adata.layers["posterior_sd"] = user_layer
    scp.tl.posterior_mean(fitted_adata, model="gamma", groupby="type")
    before = fitted_adata.copy()
    scp.tl.posterior_mean(fitted_adata, model="gamma", target_sum=50)
    scp.tl.goodness_of_fit(fitted_adata, model="gamma")
    assert fitted_adata.uns["posterior_mean"]["params"] == {"model": "gamma", "target_sum": 50, "layer": ""}
    for adata in (fitted_adata, before):
        fit_models(adata, models="gamma")
    for attribute in ("var", "varm", "obsm", "layers", "uns"):
        assert set(getattr(fitted_adata, attribute)) == set(getattr(before, attribute))
    assert (fitted_adata.layers["posterior_sd"] != user_layer).nnz == 0
    assert "posterior_mean_by_type" in fitted_adata.layers


@pytest.mark.filterwarnings("ignore::pandas.errors.PerformanceWarning")
def test_csv_exports_contain_the_results(fitted_adata, tmp_path):
    fit_models(fitted_adata, models="gamma", batch_key="batch", key_added="k")
    scp.tl.fraction_expressing(fitted_adata, threshold=1, size_factors="s", groupby="type")
    fitted_adata.write_csvs(tmp_path)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "var.csv")["loglik_npmle"], fitted_adata.var["loglik_npmle"])


@pytest.mark.compiled
def test_undetermined_values_are_missing(simulated_adata):
    fit_models(simulated_adata, mask_var=simulated_adata.var_names != "g0")
    assert simulated_adata.var["multimodal"].isna().tolist() == [True] + [False] * 6
    fit_models(simulated_adata, models="point_expfam")
    assert simulated_adata.var["expression_model"].isna().all()
    np.testing.assert_array_equal(
        compute_posterior_mean(simulated_adata, model=VERDICT),
        compute_posterior_mean(simulated_adata, model="point_expfam"),
    )


@compiled
@pytest.mark.parametrize("model", ["gamma", "low_rank", "autoencoder"])
def test_all_priors_have_the_same_scale(model):
    rng = np.random.default_rng(0)
    batch = np.arange(400) % 4 == 0
    size_factors = np.where(np.arange(400) < 250, 100.0, 300.0)
    counts = sim.draw_counts(sim.gamma(0.3), 10, 20, size_factors, rng, bias=np.where(batch, 9, 1)[:, None])
    adata = sim.make_adata(counts, size_factors, batch=batch)
    is_selected = np.arange(400) >= 200
    options = {"size_factors": "s", "batch_key": "batch", "mask_obs": is_selected}
    if model == "gamma":
        scp.tl.compare_models(adata, models="gamma", **options)
    elif model == "low_rank":
        scp.tl.low_rank(adata, 1, rng=0, **options)
    else:
        pytest.importorskip("torch")
        scp.tl.autoencoder(adata, 1, max_epochs=40, rng=0, **options)
    scp.tl.posterior_mean(adata, model=model)
    expected = 100 * counts[is_selected].mean() / size_factors[is_selected].mean()
    assert adata.layers["posterior_mean"][is_selected].mean() == pytest.approx(expected, rel=0.05)
