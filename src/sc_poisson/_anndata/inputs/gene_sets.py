"""Reading gene sets from a mapping, a table or a GMT file, and matching their genes to those of an AnnData."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from ..._core.arrays import as_list, format_names
from ..._core.errors import InputError, Parameter
from ..._core.types import Columns, Floats, Ints
from ..._inference.groups.gene_sets import MIN_SET_GENES
from .columns import read_column
from .genes import get_expression_mask, get_gene_names

type GeneSetsLike = Mapping[Any, Collection[str]] | pd.DataFrame | str | PathLike[str]

PARAMETER = Parameter("gene_sets")
# A lower fraction of matched genes suggests another species or another kind of identifier.
MIN_MATCHED_FRACTION = 0.5


@dataclass(frozen=True)
class GeneSets:
    """Gene sets whose genes are matched to the features of an AnnData."""

    names: list[str]
    membership: sparse.csr_array  # the signed weights of sets x features
    n_listed: Ints  # per set: its distinct genes, matched or not
    match_summary: str
    is_match_doubtful: bool


class _Entries(NamedTuple):
    """The (set, gene, weight) entries of gene sets, possibly with duplicates."""

    names: list[str]
    set_codes: Ints
    genes: np.ndarray
    weights: Floats


class _Match(NamedTuple):
    """The features that have each listed gene's name."""

    source: str
    matrix: sparse.csr_array  # listed genes x features

    @property
    def n_matched(self) -> int:
        return int(np.count_nonzero(np.diff(self.matrix.indptr)))


def read_gene_sets(adata: AnnData, gene_sets: GeneSetsLike, replicate_key: Columns) -> GeneSets:
    """Validate `gene_sets`, and match them to `var_names` or to the text column of `var` with most of their genes."""
    if not as_list(replicate_key):
        raise InputError(
            t"{PARAMETER} requires {Parameter('replicate_key')}, the column of donors or samples: the correlation "
            t"between the genes of a set is estimated from replicates.",
            parameter="replicate_key",
        )
    entries = _read_entries(gene_sets)
    if (is_duplicate := pd.Index(entries.names).duplicated()).any():
        raise InputError(t"{PARAMETER} has several sets named {entries.names[is_duplicate.argmax()]!r}.")
    listed_genes, weights = _build_weight_matrix(entries)
    match = _match_genes(adata, listed_genes, ignore_case=False)
    is_case_ignored = False
    if match.n_matched < MIN_MATCHED_FRACTION * len(listed_genes):
        caseless_match = _match_genes(adata, listed_genes, ignore_case=True)
        is_case_ignored = caseless_match.n_matched > 2 * match.n_matched
        match = caseless_match if is_case_ignored else match
    membership = weights @ match.matrix
    summary = f"{match.n_matched:,} of the {len(listed_genes):,} genes of the gene sets match {match.source}"
    if np.diff(membership.indptr).max() < MIN_SET_GENES:
        raise InputError(
            t"No set of {PARAMETER} has {MIN_SET_GENES} genes in the data: {summary}. The sets list "
            t"{format_names(listed_genes)}, and the data have {format_names(adata.var_names)}."
        )
    return GeneSets(
        names=entries.names,
        membership=membership,
        n_listed=np.diff(weights.indptr),
        match_summary=summary + (" if case is ignored, so the species may differ." if is_case_ignored else "."),
        is_match_doubtful=is_case_ignored or match.n_matched < MIN_MATCHED_FRACTION * len(listed_genes),
    )


def _read_entries(gene_sets: GeneSetsLike) -> _Entries:
    if isinstance(gene_sets, pd.DataFrame):
        return _read_table(gene_sets)
    if isinstance(gene_sets, Mapping):
        return _flatten_sets(list(gene_sets.items()))
    if isinstance(gene_sets, str | PathLike):
        return _flatten_sets(_read_gmt(Path(gene_sets)))
    raise InputError(
        t"{PARAMETER} must be a mapping of names to genes, a DataFrame with the columns 'source' and 'target', or the "
        t"path of a GMT file, not {type(gene_sets).__name__}."
    )


def _read_gmt(path: Path) -> list[tuple[str, list[str]]]:
    parameter = Parameter("gene_sets", str(path))
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise InputError(t"{parameter} cannot be read as a GMT file in UTF-8: {error}") from error
    sets = []
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        if "\t" not in line:
            raise InputError(
                t"{parameter} is not a GMT file: line {line_number} must have a name, a description and genes, "
                t"separated by tabs."
            )
        name, _, *genes = line.split("\t")
        sets.append((name, genes))
    return sets


def _flatten_sets(sets: list[tuple[Any, Any]]) -> _Entries:
    for name, genes in sets:
        if isinstance(genes, str | Mapping | pd.DataFrame) or not isinstance(genes, Collection):
            raise InputError(
                t"The set {name!r} of {PARAMETER} must be a list of genes, not {type(genes).__name__}. For weights, "
                t"pass a DataFrame with the columns 'source', 'target' and 'weight'."
            )
    set_codes = np.repeat(np.arange(len(sets)), [len(genes) for _, genes in sets])
    all_genes = np.fromiter(chain.from_iterable(genes for _, genes in sets), object)
    return _Entries([str(name) for name, _ in sets], set_codes, all_genes, np.ones(len(set_codes)))


def _read_table(table: pd.DataFrame) -> _Entries:
    if not {"source", "target"} <= set(table.columns):
        raise InputError(
            t"{PARAMETER} must have the columns 'source' (the set) and 'target' (the gene), and optionally 'weight'. "
            t"It has {format_names(table.columns)}."
        )
    set_codes, names = pd.factorize(table["source"])
    if (set_codes < 0).any():
        raise InputError(t"The column 'source' of {PARAMETER} has missing values.")
    weights = np.ones(len(table))
    if "weight" in table:
        weights = pd.to_numeric(table["weight"], errors="coerce").to_numpy(np.float64, na_value=np.nan)
    if not np.isfinite(weights).all():
        raise InputError(t"The column 'weight' of {PARAMETER} must have only finite numbers.")
    return _Entries([str(name) for name in names], set_codes, table["target"].to_numpy(object), weights)


def _build_weight_matrix(entries: _Entries) -> tuple[pd.Index, sparse.csr_array]:
    """Return the distinct genes, and sets x genes of weights. Missing genes and weights of 0 are dropped."""
    raw_codes, raw_genes = pd.factorize(entries.genes)
    codes, genes = pd.factorize(np.array([*(str(gene).strip() or None for gene in raw_genes), None], object))
    gene_codes = codes[raw_codes]
    indices = np.flatnonzero((gene_codes >= 0) & (entries.weights != 0))
    if len(indices) == 0:
        raise InputError(t"{PARAMETER} has no genes.")
    keys = entries.set_codes * len(genes) + gene_codes
    indices = indices[np.argsort(keys[indices])]
    is_first = np.diff(keys[indices], prepend=-1) > 0
    if len(conflicts := indices[~is_first & (np.diff(entries.weights[indices], prepend=0) != 0)]):
        raise InputError(
            t"{PARAMETER} gives {entries.genes[conflicts[0]]!r} several weights in the set "
            t"{entries.names[entries.set_codes[conflicts[0]]]!r}."
        )
    indices = indices[is_first]
    coordinates = (entries.set_codes[indices], gene_codes[indices])
    return pd.Index(genes), sparse.csr_array((entries.weights[indices], coordinates), (len(entries.names), len(genes)))


def _match_genes(adata: AnnData, listed_genes: pd.Index, *, ignore_case: bool) -> _Match:
    """Return the match with the most genes. Features that share a name all belong to its sets."""
    sources = {"the gene names": adata.var_names} | {
        f"the column {column!r}": get_gene_names(adata, column)
        for column in adata.var.columns
        if isinstance(column, str) and read_column(adata, "var", column).dtype.kind == "O"
    }
    codes, keys = pd.factorize(listed_genes.str.upper() if ignore_case else listed_genes)
    is_gene = get_expression_mask(adata)
    matches = []
    for source, names in sources.items():
        key_indices = keys.get_indexer(names.str.upper() if ignore_case else names)
        features = np.flatnonzero(is_gene & (key_indices >= 0))
        matrix = sparse.csr_array((np.ones(len(features)), (key_indices[features], features)), (len(keys), len(names)))
        matches.append(_Match(source, matrix[codes]))
    return max(matches, key=lambda match: match.n_matched)
