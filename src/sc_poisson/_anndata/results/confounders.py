"""The confounders of a result of `compare_groups`: what else than the tested effect can explain it."""

import re
from collections.abc import Iterator
from itertools import chain

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from ..._core.arrays import as_list, format_names
from ..._core.types import Bools, Floats
from ..._inference.groups.confounders import GENE_CONFOUNDERS, ArmMeans, compute_explained_fraction
from ..._measurement.fit_input import FitInput
from ..inputs.columns import read_column, read_numeric_column
from ..inputs.contrasts import MAX_COVARIATE_TERMS, Experiment
from ..inputs.labels import normalize_labels
from ..inputs.samples import Samples, find_distinct_rows
from ..storage.keys import add_key_prefix
from ..storage.records import is_record
from .background import rescale_background

# The symbols of human and mouse, and their Ensembl ids.
SEX_MARKER_PATTERN = (
    r"(?i)(?:XIST|RPS4Y1|DDX3Y|EIF1AY|KDM5D|UTY|EIF2S3Y"
    r"|ENSG00000(?:229807|129824|067048|198692|012817|183878)|ENSMUSG000000(?:86503|69045|69049))(?:\.\d+)?"
)
GENE_WARNINGS = {
    "sex": "The groups appear to differ in sex, which can explain other changes too: the sex-specific genes {genes} "
    "change. Add sex to the covariates if each sex occurs in both groups.",
    "absent_from_group": "Genes that change have no counts in any cell of one group ({count:,}: {genes}). If data sets "
    "were joined, that group may not have measured them.",
    "ambient": "Genes that change are at a level that ambient RNA from other cells can explain ({count:,}: {genes}).",
}
# The words in the name of an `obs` column that can confound a comparison. Other columns can be aliases of the groups.
DATA_SET_WORDS = frozenset({"batch", "cohort", "dataset", "experiment", "project", "study"})
SEX_WORDS = frozenset({"sex", "gender"})
DONOR_WORDS = frozenset({"donor", "patient", "subject", "individual", "participant", "mouse", "animal"})
CONFOUNDER_WORDS = DATA_SET_WORDS | SEX_WORDS | {"age", "lane", "pool", "run", "site", "chemistry", "platform"}
WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
# The fraction of the effect's term that a column must explain, if the tests do not adjust for it and if they do.
MIN_CONFOUNDED_FRACTION = 0.5
MIN_ADJUSTED_FRACTION = 0.8


def find_confounded_genes(
    adata: AnnData, experiment: Experiment, data: FitInput, columns: dict[str, Floats], key: str | None
) -> tuple[Floats, list[str]]:
    """Return genes x contrasts of codes into `GENE_CONFOUNDERS` (NaN for none), and a sentence for each in use."""
    gene_names = adata.var_names[data.gene_indices]
    _, modifiers, groups = np.array(experiment.keys).T
    means = ArmMeans(columns, find_distinct_rows([modifiers, groups])[0])
    background = _read_background(adata, data, key)
    # The arms of an interaction do not describe its effect, and markers are expected to be absent from other cells.
    has_main_effect = not as_list(experiment.columns.interaction)
    compares_conditions = has_main_effect and not experiment.has_pooled_reference
    compares_sexes = bool(_split_words(as_list(experiment.columns.groupby)) & SEX_WORDS)
    is_sex_marker = np.asarray(gene_names.str.fullmatch(SEX_MARKER_PATTERN)) & (has_main_effect and not compares_sexes)
    masks: dict[str, Bools] = {
        "sex": means.find_sex_differences(is_sex_marker),
        "absent_from_group": means.find_absent_genes() & compares_conditions,
        "ambient": means.find_ambient_changes(
            None if background is None else background[data.gene_indices] * data.median_size_factor
        ),
    }
    codes = np.select([masks[name] for name in GENE_CONFOUNDERS], np.arange(len(GENE_CONFOUNDERS), dtype=float), np.nan)
    sentences = []
    for code, name in enumerate(GENE_CONFOUNDERS):
        min_pvalues = np.min(columns["pval_mean"], axis=1, where=codes == code, initial=np.inf)
        genes = gene_names[np.argsort(min_pvalues, kind="stable")[: np.isfinite(min_pvalues).sum()]]
        if len(genes):
            text = GENE_WARNINGS[name].format(count=len(genes), genes=format_names(genes))
            sentences.append(f"{text} The column 'confounder' marks them as {name!r}.")
    return codes, sentences


def _read_background(adata: AnnData, data: FitInput, key: str | None) -> Floats | None:
    """Return the result of `pp.background` under `key`, or else under no key, if there is one."""
    names = [name for name in (add_key_prefix("background", key), "background") if is_record(adata.uns.get(name))]
    rates = read_numeric_column(adata, "var", names[0]) if names else None
    return None if rates is None else rescale_background(adata, rates, data.counts, data.size_factors, data.pool)


def describe_confounders(adata: AnnData, experiment: Experiment) -> Iterator[str]:
    """Yield a sentence for each covariate, or other column of `obs`, that is confounded with the tested effect."""
    if not as_list(experiment.columns.replicate_key):
        return
    for name, covariate_terms in experiment.covariate_terms.items():
        if labels := _list_confounded_contrasts(experiment, covariate_terms, is_adjusted=True):
            yield (
                f"The covariate {name!r} is nearly confounded with the effect in {format_names(labels)}. The tests "
                f"adjust for it, so they have little power, and depend on the few samples that separate the two."
            )
    design_names = set(chain(*experiment.columns.names_by_parameter.values()))
    for name in adata.obs.columns:
        words = _split_words([name])
        if name in design_names or not words & (CONFOUNDER_WORDS | DONOR_WORDS):
            continue
        column = normalize_labels(read_column(adata, "obs", name))
        if not words & CONFOUNDER_WORDS:
            if words - {"id"} <= DONOR_WORDS and _has_nested_replicates(column, experiment.samples):
                yield (
                    f"Several replicates share a label of {name!r}, and are treated as independent. If that column "
                    f"names the individuals, make it the replicate key."
                )
            continue
        is_numeric = pd.api.types.is_any_real_numeric_dtype(column) and "age" in words
        terms = (
            _compute_numeric_means(column, experiment.samples)
            if is_numeric
            else _compute_label_fractions(column, experiment.samples)
        )
        if terms is None:
            continue
        if labels := _list_confounded_contrasts(experiment, terms, is_adjusted=False):
            yield (
                f"The column {name!r} is confounded with the effect in {format_names(labels)}, and can explain its "
                f"changes. The tests do not adjust for it, as it is not a covariate."
            )
        is_mixed = experiment.samples.is_included & (np.count_nonzero(terms, axis=1) > 1)
        if words & DATA_SET_WORDS and is_mixed.any():
            yield (
                f"The replicates {format_names(experiment.samples.replicates.drop_unused_labels(is_mixed).labels)} "
                f"pool cells from several labels of {name!r}. If these are different donors with the same label, add "
                f"{name!r} to the replicate key, and otherwise to the covariates."
            )


def _split_words(names: list[str]) -> set[str]:
    return {word.lower() for name in names for word in WORD_PATTERN.findall(str(name))}


def _has_nested_replicates(column: pd.Series, samples: Samples) -> bool:
    """Whether each replicate has one label of `column`, and some label has several replicates."""
    is_included = (samples.cell_codes >= 0) & samples.is_included[samples.cell_codes]
    cells = pd.DataFrame({"replicate": samples.replicates.codes[samples.cell_codes], "label": column.array})
    pairs = cells[is_included].dropna().drop_duplicates()
    return bool(pairs["replicate"].is_unique and not pairs["label"].is_unique)


def _compute_numeric_means(column: pd.Series, samples: Samples) -> Floats | None:
    """Return samples x 1 of the means, with missing values at the overall mean, or None if all are missing."""
    values = column.to_numpy(np.float64, na_value=np.nan)
    is_finite = np.isfinite(values)
    if not is_finite.any():
        return None
    return samples.compute_means(np.where(is_finite, values - values[is_finite].mean(), 0))[:, None]


def _compute_label_fractions(column: pd.Series, samples: Samples) -> Floats | None:
    """Return samples x labels of the fractions of cells, or None if there are too many labels."""
    codes, labels = pd.factorize(column.where(samples.cell_codes >= 0))
    if not 0 < len(labels) <= MAX_COVARIATE_TERMS:
        return None
    cells = np.flatnonzero(codes >= 0)
    indicators = sparse.csr_array((np.ones(len(cells)), (cells, codes[cells])), shape=(len(codes), len(labels)))
    return samples.compute_means(indicators).toarray()


def _list_confounded_contrasts(experiment: Experiment, terms: Floats, *, is_adjusted: bool) -> list[str]:
    """Return the labels of the tested contrasts whose effect is mostly explained by samples x `terms`."""
    labels = []
    for label, comparison in zip(experiment.labels.labels, experiment.comparisons, strict=True):
        contrast = comparison.contrast
        if contrast.is_testable:
            matrix = contrast.terms.main_terms if is_adjusted else contrast.design.matrix
            added_terms = comparison.compute_member_means(experiment.samples, terms)
            fraction = compute_explained_fraction(matrix[:, -1], matrix[:, :-1], added_terms)
            if fraction >= (MIN_ADJUSTED_FRACTION if is_adjusted else MIN_CONFOUNDED_FRACTION):
                labels.append(label)
    return labels
