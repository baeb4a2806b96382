"""The titles and descriptions of the columns in the report's tables."""

from typing import Literal, NamedTuple


class Column(NamedTuple):
    """A table column. The search box matches the kind "name", and each "category" has a filter menu."""

    title: str
    kind: Literal["name", "category", "number", "fraction", "qvalue"]
    description: str


GENE_NAME_COLUMN = Column("Gene", "name", "The gene's name.")
GENE_ID_COLUMN = Column("Id", "name", "Its id in the input.")
GENE_COLUMNS = {
    "gene": GENE_NAME_COLUMN,
    "gene_id": GENE_ID_COLUMN,
    "group": Column("Group", "category", "The cells that the row describes."),
    "expression_pattern": Column("Pattern", "category", "How true expression varies among the cells: see above."),
    "expression_mean_scaled": Column("Mean", "number", "Mean expression, as counts in a cell of median depth."),
    "expression_cv": Column(
        "CV",
        "number",
        "The standard deviation of true expression over its mean, with counting noise taken out. 0.2 is little, and "
        "above 1 is much. It includes any deciding cells, and is empty where the counts are too few.",
    ),
    "expression_cv_lower": Column("CV from", "number", "The lower end of the CV's 95% interval."),
    "expression_cv_upper": Column("CV to", "number", "Its upper end. A high one means that the gene may vary much."),
    "detection_rate": Column(
        "Detected",
        "fraction",
        "The share of cells with at least one count. It grows with depth, so is not the share that express the gene.",
    ),
    "on_fraction": Column("High cells", "fraction", "For two populations, the share of cells in the higher one."),
    "on_mean_scaled": Column("High level", "number", "The higher population's mean, on the same scale as Mean."),
    "off_mean_scaled": Column("Low level", "number", "The lower population's mean. Near 0, the gene is off there."),
    "n_decisive_cells": Column(
        "Deciding cells",
        "number",
        "If leaving out one to three outlier cells gives a simpler verdict, how many; otherwise 0. The pattern "
        "describes the other cells.",
    ),
    "expression_model": Column(
        "Verdict",
        "category",
        "The simplest model of expression that the counts allow, after Sarkar & Stephens: point (no variation can be "
        "shown), gamma (negative binomial counts), point_gamma (the same, with some cells off), unimodal (another "
        "shape with one peak) or npmle (several peaks). Peaks are counted on a linear scale, on which two populations "
        "often make only one, so read the pattern first.",
    ),
}
COMPARISON_COLUMNS = {
    "gene": GENE_NAME_COLUMN,
    "gene_id": GENE_ID_COLUMN,
    "contrast": Column("Comparison", "category", "The cells that are compared with the reference."),
    "response": Column("Response", "category", "The direction of the change: see above."),
    "response_shape": Column("Shape", "category", "How the cells share the change. It is empty if that is not known."),
    "log2fc_shrunk": Column(
        "Shrunken change", "number", "The change in mean, moved towards 0 as far as it is uncertain. Rank genes by it."
    ),
    "log2fc": Column("Change in mean", "number", "In log2: 1 is twice the reference, and −1 is half."),
    "log2fc_lower": Column("From", "number", "The lower end of the change's 95% interval."),
    "log2fc_upper": Column("To", "number", "Its upper end."),
    "qval_mean": Column(
        "q of mean", "qvalue", "The share of false discoveries to expect among the changes that are at least as sure."
    ),
    "detected_reference": Column("Detected in reference", "fraction", "The share of cells with at least one count."),
    "detected_group": Column("Detected in group", "fraction", "The same, in the compared cells."),
    "mean_reference": Column("Mean in reference", "number", "Mean expression, as counts in a cell of median depth."),
    "mean_group": Column("Mean in group", "number", "The same, in the compared cells."),
    "log2_spread": Column(
        "Change in spread",
        "number",
        "In log2, of the spread 1 + CV² among a replicate's cells. Below 0, the cells become more alike. "
        "Near 0, all cells change by one factor. Above 0, they become less alike.",
    ),
    "qval_variability": Column("q of spread", "qvalue", "As for the mean."),
    "outlier_replicate": Column("Outlier", "category", "A replicate that lies far from the others for this gene."),
    "confounder": Column("Confounder", "category", "What else can explain the change: see the notes above."),
}
# The columns of genes.csv that the report's table omits. MODEL is a placeholder for a model's name.
CSV_ONLY_COLUMNS = {
    "n_cells": "The number of cells that were fitted.",
    "expression_mean, on_mean, off_mean": "The three levels per unit of depth, not for a cell of median depth.",
    "expression_var": "The variance of true expression, on that scale.",
    "expression_mean_se, expression_var_se": "Standard errors. They count cells, not donors.",
    "cv_without_outliers, model_without_outliers": "The CV and the verdict without the deciding cells.",
    "multimodal": "Whether several peaks fit clearly better than one, on a linear scale.",
    "loglik_MODEL": "The model's log likelihood. Higher is better.",
    "log_ratio_MODEL, pval_MODEL": "Its gain in log likelihood over the next simpler model, and the p-value.",
    "point_mean, gamma_mean, gamma_dispersion": "The parameters of the point and the Gamma model.",
    "point_gamma_pi, point_gamma_mean, point_gamma_dispersion": "The share at 0, and the Gamma of the other cells.",
    "point_expfam_…": "If that model was fitted, the share of cells above 0, their mean, and the CV and Gini index.",
    "fit_gap": "How far a flexible model's log likelihood can be below its true maximum.",
}
