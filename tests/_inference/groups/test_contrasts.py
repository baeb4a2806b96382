"""Which designs `compare_groups` tests, which raise an error, and the contents of its table."""

import anndata as ad
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from helpers import assert_input_error, compare_arms, round_trip

import sc_poisson as scp
from sc_poisson._core.hints import Hint
from sc_poisson._counts import tiles

NUMERIC_COLUMNS = ["log2fc", "log2fc_se", "pval_mean", "qval_mean", "log2_spread", "pval_variability", "cv_group"]


@pytest.fixture(scope="module")
def _paired_adata(simulate_experiment):
    adata = simulate_experiment(40, n_cells=(16,) * 6, paired=True, mean=np.append(np.geomspace(0.5, 5, 39), 100))
    adata.obs["type"] = np.resize(["T/NK", "B"], adata.n_obs)
    adata.obs["s"] = np.ravel(adata.X.sum(axis=1))
    return adata


@pytest.fixture
def paired_adata(_paired_adata):
    return _paired_adata.copy()


def assert_same_results(table, expected):
    assert expected["pval_variability"].notna().any()
    np.testing.assert_allclose(table[NUMERIC_COLUMNS], expected[NUMERIC_COLUMNS], rtol=1e-6, atol=1e-9)


def test_within_equals_a_separate_call_per_label(paired_adata):
    table = compare_arms(paired_adata, within="type")
    assert table.columns[:3].tolist() == ["gene", "group", "type"]
    assert set(table["group"]) == {"b"}
    for label in ("T/NK", "B"):
        assert_same_results(
            table[table["type"] == label], compare_arms(paired_adata, mask_obs=paired_adata.obs["type"] == label)
        )


def test_each_group_is_compared_with_the_reference_or_the_rest(paired_adata):
    paired_adata.obs["three_groups"] = paired_adata.obs["arm"].where(paired_adata.obs["type"] == "B", "c")
    table = compare_arms(paired_adata, "three_groups")
    assert_same_results(
        table[table["group"] == "b"], compare_arms(paired_adata, mask_obs=paired_adata.obs["type"] == "B")
    )
    table = compare_arms(paired_adata, "three_groups", reference="rest")
    assert_same_results(table[table["group"] == "c"], compare_arms(paired_adata, "type", reference="B"))


def test_results_do_not_depend_on_cell_or_gene_order(paired_adata):
    shuffled = paired_adata[
        np.random.default_rng(0).permutation(paired_adata.n_obs), np.arange(paired_adata.n_vars)[::-1]
    ].copy()
    assert_same_results(compare_arms(shuffled)[::-1], compare_arms(paired_adata))


@pytest.mark.parametrize("matrix_format", ["csr", "csc", "dense", "backed", "dask"])
def test_tiled_matrices_of_every_format_give_the_same_table(paired_adata, matrix_format, tmp_path, monkeypatch):
    expected = compare_arms(paired_adata.copy())
    monkeypatch.setattr(tiles, "TILE_NONZEROS", 700)
    if matrix_format == "backed":
        paired_adata.write_h5ad(tmp_path / "a.h5ad")
        paired_adata = ad.read_h5ad(tmp_path / "a.h5ad", backed="r")
    else:
        dense = paired_adata.X.toarray()
        matrices = {
            "csr": paired_adata.X,
            "csc": paired_adata.X.tocsc(),
            "dense": dense,
            "dask": da.from_array(dense, (25, 40)),
        }
        paired_adata.X = matrices[matrix_format]
    assert_same_results(compare_arms(paired_adata), expected)


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_table_is_preserved_by_saving_and_subsetting(paired_adata, tmp_path, suffix):
    table = compare_arms(paired_adata, within="type")
    restored = scp.get.group_comparison(round_trip(paired_adata[:10, 5:].copy(), tmp_path, suffix), "arm")
    pd.testing.assert_frame_equal(restored, table[10:].reset_index(drop=True))


def test_untested_genes_have_a_row_and_a_reason(simulate_experiment):
    adata = simulate_experiment(30, mean=3, n_cells=(30,) * 6)
    counts = adata.X.toarray()
    in_b = (adata.obs["arm"] == "b").to_numpy()
    counts[:, :2] = 0
    counts[~in_b, 2] = 0
    counts[0, 1] = 2
    adata.X = counts
    adata.obs["type"] = np.where(np.isin(adata.obs["donor"], [0, 3]), "rare", "common")
    table = compare_arms(adata, within="type")
    assert set(table.loc[table["type"] == "rare", "reason"]) == {"too_few_replicates"}
    table = compare_arms(adata)
    assert table["reason"][:3].tolist() == ["no_counts", "too_few_counts", "too_few_counts_for_variability"]
    assert (table["reason"].isna() == table["pval_variability"].notna()).all()
    assert table["pval_mean"][:2].isna().all()
    assert table["qval_mean"][2] < 1e-4
    assert 5 < table["log2fc"][2] < 15


def test_donor_level_covariate_keeps_the_pairs(paired_adata):
    paired_adata.obs["sex"] = np.where(paired_adata.obs["donor"] == 0, "f", "m")
    table = compare_arms(paired_adata, covariates="sex")
    assert set(table["n_pairs"]) == {3}
    assert table["log2fc"].corr(compare_arms(paired_adata)["log2fc"]) > 0.95


def test_partly_paired_design_counts_every_donor(simulate_experiment):
    adata = simulate_experiment(30, mean=3, n_cells=(20,) * 6)
    adata.obs["donor"] = adata.obs["donor"].replace(3, 2)
    row = compare_arms(adata).iloc[0]
    assert row[["n_replicates_group", "n_replicates_reference", "n_pairs"]].tolist() == [3, 3, 1]
    assert not scp.get.replicates(adata, "arm")["is_excluded"].any()


def test_confounded_within_label_has_a_reason(simulate_experiment):
    adata = simulate_experiment(30, mean=3, n_cells=(10,) * 16)
    donor = adata.obs["donor"]
    adata.obs["type"] = donor % 2
    adata.obs["lane"] = np.where(donor % 2, donor >= 8, donor % 4 == 0)
    table = compare_arms(adata, within="type", covariates="lane")
    assert set(table.loc[table["type"] == "1", "reason"]) == {"confounded"}
    assert table.loc[table["type"] == "0", "pval_mean"].notna().all()


@pytest.mark.parametrize(
    ("options", "parameter", "hint", "values"),
    [
        ({"replicate_key": "arm"}, "replicate_key", None, ["arm", 1, 2]),
        ({"replicate_key": None, "mask_obs": np.arange(24) < 13}, "groupby", None, ["arm", 1, 12, 2]),
        ({"covariates": "lane"}, "covariates", Hint.REMOVE_CONFOUNDED_TERM, ["lane"]),
        ({"within": "lane"}, "within", None, ["lane"]),
        ({"covariates": ["x", "y"], "mask_obs": "four_donors"}, "covariates", None, ["['x', 'y']", 4]),
        ({"covariates": "incomplete"}, "replicate_key", None, ["incomplete", "'0', '1'", 1, 3]),
        ({"covariates": "codes"}, "covariates", Hint.REMOVE_CONFOUNDED_TERM, ["codes"]),  # estimable only as a slope
        ({"reference": None}, "reference", None, ["'a', 'b'"]),
        ({"groupby": "lane", "reference": None}, "reference", None, ["'False', 'True'"]),
        ({"groupby": "s", "reference": None}, "groupby", None, ["s", 24]),  # a value per cell
        ({"groupby": "x", "reference": None, "mask_obs": np.arange(24) < 4}, "groupby", None, ["x", "0.0"]),
        ({"interaction": "x"}, "interaction_reference", None, ["'0', '1'", None]),
        ({"interaction_reference": 0}, "interaction_reference", None, [0]),
        ({"interaction": "arm", "interaction_reference": "a"}, "interaction", None, ["arm"]),
        ({"interaction": "x", "interaction_reference": 0}, "replicate_key", None, ["x", 1]),
        (
            {"covariates": "x", "replicate_key": None},
            "covariates",
            None,
            ["x", ...],
        ),  # `...`: a parameter without value
        ({"reference": "A"}, "reference", None, ["rest", "'a', 'b'", "A"]),
        ({"mask_obs": "lane"}, "groupby", None, ["arm", "'a'"]),
        ({"groupby": None}, "groupby", None, [None]),
    ],
)
def test_untestable_design_raises(simulate_experiment, options, parameter, hint, values):
    adata = simulate_experiment(5, n_cells=(4,) * 6)
    donor = adata.obs["donor"]
    adata.obs = adata.obs.assign(
        lane=donor < 3,
        x=donor % 2,
        y=donor**2,
        four_donors=donor % 3 > 0,
        incomplete=donor.where(donor > 1),
        codes=np.array([0, 0, 1, 2, 3, 3])[donor],
    )
    assert_input_error(adata, compare_arms, parameter=parameter, hint=hint, values=values, **options)


def test_replicate_key_is_required(paired_adata):
    with pytest.raises(TypeError, match="replicate_key"):
        scp.tl.compare_groups(paired_adata, "arm", reference="a")


def test_within_column_may_be_named_group(paired_adata):
    paired_adata.obs["group"] = paired_adata.obs["type"]
    labels = compare_arms(paired_adata, within="group").loc[:1, ["group", "group_group"]]
    assert labels.to_numpy().tolist() == [["b", "B"], ["b", "T/NK"]]
