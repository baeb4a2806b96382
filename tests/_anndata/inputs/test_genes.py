"""Which columns are genes, and what genes are called."""

import anndata as ad
import pandas as pd

from sc_poisson._anndata.inputs.genes import get_expression_mask, get_gene_names, is_metadata_name

GENES = [
    "IDS",
    "Ids",
    "PCA3",
    "PC-1",
    "MAX",
    "SET",
    "age-1",
    "pct-1",
    "adt-1",
    "n-TSaga9",
    "N-cad",
    "row",
    "blanks",
    "NEGR1",
    "ABO",
    "H2-Ab1",
    "CMOS",
    "XIST",
]
METADATA = [
    *[
        "Total",
        "nCount_RNA",
        "nFeature_ADT",
        "n.umi",
        "total_counts_mt",
        "pct_counts_mt",
        "percent.mt",
        "S.Score",
        "seurat_clusters",
    ],
    *[
        "x",
        "y",
        "x_centroid",
        "CenterX_global_px",
        "Area",
        "fov",
        "cell_ID",
        "Cell_Index",
        "cluster",
        "RNA_snn_res.0.5",
        "UMAP_1",
    ],
    "Unnamed: 0",
]
OTHER_FEATURES = [
    "CD3|CD3E|AHS0231|pAbO",
    "NegControlProbe_00042",
    "BLANK_0006",
    "NegPrb3",
    "SystemControl12",
    "ADT_CD4",
    "HTO1",
]


def make_adata(names, **columns):
    return ad.AnnData(var=pd.DataFrame(columns, names))


def test_metadata_controls_and_antibodies_are_not_genes():
    names = pd.Index(METADATA + GENES + OTHER_FEATURES)
    assert names[is_metadata_name(names)].tolist() == METADATA
    assert names[get_expression_mask(make_adata(names))].tolist() == GENES


def test_y_and_z_are_genes_without_x():
    assert get_expression_mask(make_adata(["y", "z", "w", "fov"])).tolist() == [True, True, True, False]


def test_names_decide_only_for_features_without_a_type():
    types = ["Gene Expression", "Negative Control Probe", None, None]
    adata = make_adata(["Area", "probe", "fov", "ACTB"], feature_types=types)
    assert get_expression_mask(adata).tolist() == [True, False, False, True]


def test_gene_without_a_symbol_has_its_id():
    adata = make_adata(list("abcde"), symbol=pd.Categorical(["CD4", None, "", "NA", "nan"]))
    assert get_gene_names(adata, "symbol").tolist() == ["CD4", "b", "c", "d", "nan"]
