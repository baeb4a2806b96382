"""Patterns, decisive cells, fractions of expressing cells and ambient RNA, against ground truth."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse, stats

import sc_poisson as scp
from benchmarks.common import (
    ERCC_DATASETS,
    MODELS_BEYOND_GAMMA,
    PATTERN_HEADER,
    Row,
    get_data_path,
    print_requested_tables,
    read_dataset,
    read_labelled_cells,
)
from tests import simulate

SEED = 2027  # the pattern rule was tuned with a different seed
MEAN_COUNTS = (0.3, 1, 3, 10)
# The sampler and the CV of each distribution.
KNOWN_SHAPES = {
    "Constant": (simulate.gamma(0), 0.0),
    **{f"Gamma, CV {cv}": (simulate.gamma(cv**2), cv) for cv in (0.5, 1, 2)},
    **{f"Log-normal, σ = {sigma}": (simulate.log_normal(sigma), np.sqrt(np.expm1(sigma**2))) for sigma in (1, 1.5)},
    **{
        f"On in {fraction:.0%}": (simulate.point_gamma(1 - fraction, 0), np.sqrt(1 / fraction - 1))
        for fraction in (0.01, 0.2, 0.5, 0.7)
    },
    "Four times higher in 20%": (simulate.bimodal(0.2, 4, 0), 0.75),
}


def has_two_populations(table: pd.DataFrame) -> pd.Series:
    return table["expression_pattern"] == "two_populations"


def find_five_fold_markers(adata: AnnData) -> pd.Index:
    """Find genes with a five-fold gap between consecutive cell type means.

    The cell types above the gap must have at least 5% of the cells, and a mean count of at least 2 at the median depth.
    """
    type_indicators = pd.get_dummies(adata.obs["label"]).to_numpy(float)
    depths = np.ravel(adata.X.sum(axis=1))
    type_means = (type_indicators.T @ adata.X) / (depths @ type_indicators)[:, None] * np.median(depths)
    order = np.argsort(type_means, axis=0)
    sorted_means = np.take_along_axis(type_means, order, 0)
    fraction_above = 1 - np.cumsum(type_indicators.mean(axis=0)[order], axis=0)
    is_gap = (sorted_means[1:] >= np.maximum(5 * sorted_means[:-1], 2)) & (fraction_above[:-1] >= 0.05)
    return adata.var_names[is_gap.any(axis=0)]


def iter_marker_rows() -> Iterator[Row]:
    all_markers = pd.read_csv(get_data_path("truth", "markers.csv"))
    for name in ("pbmc3k", "pbmc_facs", "celseq2_5lines", "kang_pbmc", "pbmc4k_soup"):
        adata = read_labelled_cells(name)
        scp.tl.compare_models(adata)
        is_positive = has_two_populations(adata.var)
        markers = all_markers[all_markers["data"] == name]
        textbook = markers["gene"][markers["textbook"]]
        five_fold = markers["gene"][markers["five_fold_gap"]] if len(markers) else find_five_fold_markers(adata)
        scp.tl.compare_models(adata, groupby="label", mask_var=adata.X.getnnz(axis=0) >= 0.05 * adata.n_obs)
        within_types = scp.get.model_comparison(adata, "label").query("detection_rate >= 0.05")
        recalls = [f"{is_positive[genes].sum()} of {len(genes)}" for genes in (textbook, five_fold)]
        yield [f"`{name}`", *recalls, is_positive.sum(), f"{has_two_populations(within_types).mean():.2%}"]


def iter_control_rows() -> Iterator[Row]:
    for name in ERCC_DATASETS:
        adata = read_dataset(f"ercc_{name}")
        scp.tl.compare_models(adata)
        yield [f"`{name}`", *adata.var["expression_pattern"].value_counts(sort=False)]


def iter_simulated_rows() -> Iterator[Row]:
    rng = np.random.default_rng(SEED)
    unimodal_means = np.repeat([0.1, 0.3, 1, 3, 10, 30], 20)
    bimodal_means = np.repeat([5, 10, 30], 10)
    samplers_by_family = {
        "Gamma, φ = 0.1, 1 and 5": [simulate.gamma(phi) for phi in (0.1, 1, 5)],
        "Log-normal, σ = 0.5, 1 and 2": [simulate.log_normal(sigma) for sigma in (0.5, 1, 2)],
        "Pareto tails of index 1.5, 2 and 3": [
            lambda rng, size, alpha=alpha: rng.pareto(alpha, size) * (alpha - 1) for alpha in (1.5, 2, 3)
        ],
        "Uniform, ±50%, ±80% and ±100%": [simulate.uniform(half_width) for half_width in (0.5, 0.8, 1)],
        "Two populations, 10 and 50 times apart, 10 to 70% on, φ = 0.05 and 0.2": [
            simulate.bimodal(on_fraction, fold_change, phi)
            for on_fraction in (0.1, 0.3, 0.7)
            for fold_change in (10, 50)
            for phi in (0.05, 0.2)
        ],
    }
    for family, samplers in samplers_by_family.items():
        means = bimodal_means if family.startswith("Two populations") else unimodal_means
        positive_rates = []
        for n_cells in (500, 3000):
            size_factors = simulate.draw_size_factors(n_cells, rng)
            blocks = [simulate.draw_counts(sampler, means, len(means), size_factors, rng) for sampler in samplers]
            adata = simulate.make_adata(np.hstack(blocks), size_factors)
            scp.tl.compare_models(adata, size_factors="s", check_counts=False)
            positive_rates.append(f"{has_two_populations(adata.var).mean():.1%}")
        yield [family, adata.n_vars, *positive_rates]


def iter_known_shape_fits(
    mean_counts: tuple[float, ...], n_cells: int, n_genes: int
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Fit `n_genes` genes of each of `KNOWN_SHAPES` at each mean count. The tables add `mean_count` and `true_cv`."""
    rng = np.random.default_rng(SEED)
    size_factors = simulate.draw_size_factors(n_cells, rng)
    means = np.repeat(mean_counts, n_genes)
    for shape, (sampler, true_cv) in KNOWN_SHAPES.items():
        adata = simulate.make_adata(simulate.draw_counts(sampler, means, len(means), size_factors, rng), size_factors)
        scp.tl.compare_models(adata, size_factors="s", check_counts=False)
        yield shape, adata.var.assign(mean_count=means, true_cv=true_cv)


def format_pattern_fractions(patterns: pd.Series) -> str:
    """List the patterns that occur, from the most to the least frequent, with their percentages."""
    fractions = patterns.value_counts(normalize=True)
    return ", ".join(
        f"{name.replace('_', ' ')} {100 * fraction:.0f}" for name, fraction in fractions[fractions > 0].items()
    )


def iter_confusion_rows() -> Iterator[Row]:
    for shape, table in iter_known_shape_fits(MEAN_COUNTS, n_cells=1000, n_genes=100):
        yield [
            shape,
            *(format_pattern_fractions(rows["expression_pattern"]) for _, rows in table.groupby("mean_count")),
        ]


def iter_cv_coverage_rows() -> Iterator[Row]:
    """Report the mean and the minimum coverage over `KNOWN_SHAPES`, among genes with counts."""
    for n_cells in (100, 1000):
        coverages = pd.DataFrame(
            {
                shape: table.dropna(subset="expression_cv_upper")
                .eval("expression_cv_lower <= true_cv <= expression_cv_upper")
                .groupby(table["mean_count"])
                .mean()
                for shape, table in iter_known_shape_fits((0.03, *MEAN_COUNTS), n_cells, n_genes=200)
            }
        )
        yield [f"{n_cells:,}", *(f"{row.mean():.0%} ({row.min():.0%})" for _, row in coverages.iterrows())]


def is_beyond_gamma_without(x: np.ndarray, size_factors: np.ndarray, excluded_cells: np.ndarray) -> bool:
    """Refit the counts `x` without `excluded_cells`, and return whether the verdict is more complex than Gamma."""
    adata = simulate.make_adata(np.delete(x, excluded_cells)[:, None], np.delete(size_factors, excluded_cells))
    scp.tl.compare_models(adata, size_factors="s", check_counts=False)
    return adata.var["expression_model"].iloc[0] in MODELS_BEYOND_GAMMA


def iter_outlier_rows(n_genes: int = 300) -> Iterator[Row]:
    """Refit `n_genes` genes with a verdict beyond Gamma, without their one, two and three most extreme cells.

    Cells are ranked by SciPy's negative binomial tail probability.
    """
    for name in ("pbmc3k", "pbmc_facs", "kang_pbmc"):
        adata = read_dataset(name)
        scp.tl.compare_models(adata)
        beyond_gamma = adata.var[adata.var["expression_model"].isin(MODELS_BEYOND_GAMMA)]
        sample = beyond_gamma.sample(n_genes, random_state=SEED)
        size_factors = adata.obs["poisson_size_factor"].to_numpy()
        agreements = []
        for x, gene in zip(adata[:, sample.index].X.toarray().T, sample.itertuples(), strict=True):
            phi = max(gene.gamma_dispersion, 1e-8)
            distribution = stats.nbinom(1 / phi, 1 / (1 + size_factors * gene.gamma_mean * phi))
            cell_order = np.argsort(np.minimum(distribution.logsf(x - 1), distribution.logcdf(x)))
            is_robust = all(is_beyond_gamma_without(x, size_factors, cell_order[:k]) for k in (1, 2, 3))
            agreements.append(is_robust == (gene.n_decisive_cells == 0))
        yield [
            f"`{name}`",
            f"{len(beyond_gamma):,}",
            f"{(beyond_gamma['n_decisive_cells'] == 1).mean():.1%}",
            f"{(beyond_gamma['n_decisive_cells'] > 0).mean():.1%}",
            f"{np.mean(agreements):.1%}",
        ]


def iter_fraction_rows() -> Iterator[Row]:
    for name, genes in (("pbmc4k_soup", ["CD19", "LYZ"]), ("pbmc3k", ["CD4"])):
        adata = read_labelled_cells(name)
        scp.tl.fraction_expressing(adata, groupby="label", mask_var=adata.var_names.isin(genes))
        for row in scp.get.fraction_expressing(adata, "label").itertuples():
            interval = f"{row.lower:.1%} to {row.upper:.1%}"
            yield [f"`{name}`", row.gene, row.group, f"{row.threshold:.2f}", f"{row.detection_rate:.1%}", interval]


def iter_coverage_rows() -> Iterator[Row]:
    """Simulate on/off genes with a mean of 20 counts when on, and five-fold enriched in the ambient RNA."""
    rng = np.random.default_rng(SEED)
    n_cells = 1000
    n_genes = 400
    on_fraction = 0.3
    sampler = simulate.point_gamma(1 - on_fraction, 0.1)
    for contamination in (0.01, 0.03, 0.1):
        size_factors = simulate.draw_size_factors(n_cells, rng)
        ambient_mean = contamination * 5 * 20 * on_fraction
        cell_counts = simulate.draw_counts(sampler, 20 * on_fraction, n_genes, size_factors, rng)
        ambient_counts = simulate.draw_counts(simulate.gamma(0), ambient_mean, n_genes, size_factors, rng)
        adata = simulate.make_adata(cell_counts + ambient_counts, size_factors)
        coverages = []
        for background in (None, np.full(n_genes, ambient_mean / size_factors.mean())):
            scp.tl.fraction_expressing(adata, size_factors="s", background=background, check_counts=False)
            coverages.append(scp.get.fraction_expressing(adata).eval("lower <= @on_fraction <= upper").mean())
        yield [f"{contamination:.0%}", f"{ambient_mean:.1f}", *(f"{coverage:.1%}" for coverage in coverages)]


def add_contamination(real: AnnData, ambient_profile: np.ndarray, fraction: float, rng: np.random.Generator) -> AnnData:
    """Return a copy of `real` in which `fraction` of each cell's molecules are redrawn from `ambient_profile`."""
    adata = real.copy()
    thinned = real.X.tocsr().copy()
    thinned.data = rng.binomial(thinned.data.astype(int), 1 - fraction)
    n_replaced = np.ravel(real.X.sum(axis=1) - thinned.sum(axis=1)).astype(int)
    gene_indices = rng.choice(real.n_vars, n_replaced.sum(), p=ambient_profile / ambient_profile.sum())
    cell_indices = np.repeat(np.arange(real.n_obs), n_replaced)
    adata.X = thinned + sparse.csr_matrix((np.ones(n_replaced.sum(), int), (cell_indices, gene_indices)), real.shape)
    return adata


def iter_contamination_rows() -> Iterator[Row]:
    """Estimate added contamination. Its profile is that of the empty droplets if known, or else the average cell's."""
    rng = np.random.default_rng(SEED)
    for name in ("pbmc3k", "pbmc_facs", "kang_pbmc", "pbmc4k_soup"):
        real = read_dataset(name)
        ambient_profile = np.asarray(real.var.get("empty_counts", np.ravel(real.X.sum(axis=0))), float)
        estimates = []
        for fraction in (0, 0.02, 0.05, 0.1):
            adata = add_contamination(real, ambient_profile, fraction, rng)
            try:
                scp.pp.background(adata, ambient_profile)
                estimates.append(f"{adata.uns['background']['contamination']:.1%}")
            except ValueError:
                estimates.append("refused")
        yield [f"`{name}`", *estimates]


def iter_smfish_rows() -> Iterator[Row]:
    """Compare Gini coefficients from Drop-seq with those from smFISH of the same cell line."""
    adata = read_dataset("torre_dropseq")
    true_ginis = pd.read_csv(get_data_path("truth", "torre_smfish.csv"), index_col="gene")["gini"]
    adata = adata[adata.obs["total_counts"] >= 1000]
    adata = adata[:, (adata.X.getnnz(axis=0) >= 0.05 * adata.n_obs) & adata.var_names.isin(true_ginis.index)].copy()
    scp.tl.compare_models(adata)
    sorted_rates = np.sort(adata.X.toarray() / adata.obs[["total_counts"]].to_numpy(), axis=0)
    ginis_by_method = {"normalised counts": np.linspace(-1, 1, adata.n_obs) @ sorted_rates / sorted_rates.sum(axis=0)}
    for method, model in (("the verdict's model", None), ("Gamma", "gamma")):
        ginis_by_method[method] = [scp.get.expression_model(adata, gene, model).gini() for gene in adata.var_names]
    for method, ginis in ginis_by_method.items():
        yield [method, adata.n_vars, f"{np.abs(ginis - true_ginis[adata.var_names]).mean():.3f}"]


TABLES = {
    "markers": (iter_marker_rows, ["Data", "Textbook markers", "Five-fold markers", "All genes", "Within a cell type"]),
    "controls": (iter_control_rows, ["Controls", *PATTERN_HEADER]),
    "simulated": (iter_simulated_rows, ["Expression", "Genes", "500 cells", "3,000 cells"]),
    "confusion": (iter_confusion_rows, ["Expression", *(f"Mean count {mean}" for mean in MEAN_COUNTS)]),
    "cv": (iter_cv_coverage_rows, ["Cells", *(f"Mean count {mean}" for mean in (0.03, *MEAN_COUNTS))]),
    "outliers": (
        iter_outlier_rows,
        ["Data", "Rich verdicts", "On one cell", "On up to three", "Agreement with refits"],
    ),
    "fractions": (iter_fraction_rows, ["Data", "Gene", "Cells", "Threshold", "Detected", "Expressing"]),
    "coverage": (iter_coverage_rows, ["Ambient RNA", "Ambient counts", "Covered", "Covered with `background=`"]),
    "contamination": (iter_contamination_rows, ["Data", "As it is", "2% added", "5% added", "10% added"]),
    "smfish": (iter_smfish_rows, ["Gini coefficient of", "Genes", "Mean error"]),
}

if __name__ == "__main__":
    print_requested_tables(TABLES)
