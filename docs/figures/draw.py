"""Draw the figures of the README and the manual, from the public data sets in SC_POISSON_DATA."""

import argparse
import os
from pathlib import Path

import matplotlib.pyplot as plt
import scanpy as sc
from anndata import AnnData
from matplotlib.figure import Figure
from PIL import Image

import sc_poisson as scp

DPI = 130


def read_dataset(name: str) -> AnnData:
    """Read a data set, and return the cells that have a published cell type."""
    adata = sc.read_h5ad(Path(os.environ["SC_POISSON_DATA"]) / "data" / f"{name}.h5ad")
    return adata[adata.obs["cell_type"].notna()].copy()


def draw_readme() -> Figure:
    """Draw three kinds of response to interferon."""
    adata = read_dataset("kang_pbmc")
    monocytes = adata[adata.obs["cell_type"] == "CD14 Mono"].copy()
    responses = {"TMSB10": "all cells make more", "CXCL10": "switched on in nearly all", "CCL7": "on in about half"}
    figure = scp.pl.distribution(monocytes, list(responses), hue="condition", return_fig=True)
    for ax, (gene, response) in zip(figure.axes, responses.items(), strict=True):
        ax.set_title(f"{gene}: {response}")
    return figure


def draw_on_off() -> Figure:
    """Draw an on/off gene, a high/low one and a graded one."""
    return scp.pl.distribution(read_dataset("pbmc3k"), ["NKG7", "LYZ", "RPL10"], return_fig=True)


def draw_conditions() -> Figure:
    """Draw the comparison between conditions in one cell type."""
    adata = read_dataset("kang_pbmc")
    scp.tl.compare_groups(adata, "condition", reference="ctrl", replicate_key="donor", within="cell_type")
    return scp.pl.group_comparison(adata, "condition", groups="CD14 Mono", return_fig=True)


def draw_negative_binomial() -> Figure:
    """Draw a gene that the Gamma model fits, and one that it does not."""
    adata = read_dataset("pbmc3k")
    genes = ["IFITM1", "FTL"]
    scp.tl.compare_models(adata, mask_var=adata.var_names.isin(genes))
    return scp.pl.model_fit(adata, genes, return_fig=True)


def draw_estimates() -> Figure:
    """Draw a marker gene's normalized counts and posterior means on a UMAP, beside a dot plot."""
    adata = read_dataset("pbmc3k")
    sc.pp.filter_genes(adata, min_cells=3)
    scp.tl.compare_models(adata)
    scp.tl.posterior_mean(adata)
    sc.pp.log1p(adata, layer="posterior_mean")
    figure, axes = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
    scp.pl.dotplot(adata, ["CD3E", "CD8A", "MS4A1", "NKG7", "CD14", "FCGR3A"], "cell_type", ax=axes[2])
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000)
    sc.pp.pca(adata, 30)
    sc.pp.neighbors(adata, transformer="sklearn")
    sc.tl.umap(adata)
    layers_by_title = {"normalised counts": None, "estimates": "posterior_mean"}
    style = {"vmin": 0, "vmax": 1.5, "cmap": "Reds", "sort_order": False, "frameon": False, "size": 20}
    for ax, (title, layer) in zip(axes[:2], layers_by_title.items(), strict=True):
        sc.pl.umap(adata, color="CD3E", layer=layer, title=f"CD3E, {title}", ax=ax, show=False, **style)
    return figure


# By the stem of the output file.
FIGURES = {
    "readme": draw_readme,
    "on_off": draw_on_off,
    "conditions": draw_conditions,
    "negative_binomial": draw_negative_binomial,
    "estimates": draw_estimates,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FIGURES), help=f"any of {', '.join(FIGURES)}")
    for name in parser.parse_args().names:
        path = Path(__file__).with_name(f"{name}.png")
        FIGURES[name]().savefig(path, dpi=DPI, bbox_inches="tight")
        # Quantizing to a palette reduces the file size to a third.
        Image.open(path).convert("RGB").quantize(method=Image.Quantize.MAXCOVERAGE).save(path, optimize=True)
