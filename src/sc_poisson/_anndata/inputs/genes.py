"""Gene names, and which features are genes."""

import re
from collections.abc import Sequence
from difflib import get_close_matches
from functools import lru_cache

import numpy as np
import pandas as pd
from anndata import AnnData, Raw

from ..._core.arrays import format_names
from ..._core.errors import InputError, Parameter
from ..._core.types import Bools, Ints
from .columns import read_column
from .labels import MISSING_LABELS

FEATURE_TYPE_COLUMNS = ("feature_types", "feature_type")
# If one of these occurs, every other type is a non-gene. Otherwise the column may contain biotypes.
GENE_TYPES = ("gene expression", "gex")
NON_GENE_TYPE_PATTERN = (
    r"antibody|antigen|guide|multiplexing|custom$|peaks?$|atac$|adt$|hto$|protein$|protein expression|ab$"
    r"|negative|genomic control|.*codeword"
)
# For features without a type. In these patterns "\n" delimits a name; see `_search_names`.
CASED_NON_GENE_PATTERNS = (
    *(rf"{tag}(?<=[-_.\n]{tag})[-_.\d\n]" for tag in ("ADT", "HTO", "CMO")),  # adt-1 is a gene of C. elegans
    r"AbO\n",  # the antibodies and sample tags of BD Rhapsody
    r"\(Ab\)\n",
    r"\n(?:chr\w+[:-]\d+-\d+\n|__|N_(?:unmapped|multimapping|noFeature|ambiguous)\n)",  # peaks, HTSeq and STAR
)
# The following are matched in lower case, with "_" for each separator.
NON_GENE_PATTERNS = (
    r"total_?seq",
    r"hashtag",
    r"codeword",
    # The controls of Xenium, CosMx and MERSCOPE.
    r"\n(?:neg_?(?:control|prb|probe)|negative_?\d|blank_?\d|system_?control|false_?code|intergenic_region|antisense_)",
)
# Per-cell metadata. No gene symbol of a common organism may match: IDS, PCA3, n-TSaga9 and age-1 are genes.
METADATA_PATTERNS = (
    r"""(?x) \n (?:
        totals? | grand_?total | row_?(?:sums?|totals?) | sum | raw_sum | nnz | detected | depth | umis? | counts
        | n(?:um|umber_of)?_?(?:counts?|umis?|reads|genes?|features?|molecules|transcripts) (?:_.+)?
        | total_?(?:counts?|umis?|reads|genes?|features?|molecules|transcripts|mrnas) (?:_.+)?
        | pct_[a-z].* | percent_.+ | log1[0p]_.+ | subsets_.+ | altexps_.+ | initial_size.*
        | lib(?:rary)?_?size | size_?factors?
        | area(?:_um2)? | volume | width | height | aspect_?ratio | cell_?(?:area|volume|size) | nucleus_(?:area|volume)
        | [xyz]_?(?:centroid|coord|location|position|global|local|slide|fov).* | [xyz]_(?:pos|um|px)
        | cent(?:er|re|roid)_?[xyz].* | spatial_?[xyz12] | coord_?[xyz] | global_[xyz] | min_[xyz] | max_[xyz]
        | array_(?:row|col) | image_?(?:row|col) | pxl_.+ | in_tissue | umap_?\d | tsne_?\d
        | (?:cell|fov|sample|batch|donor|patient|cluster|spot|entity) (?:_?(?:id|index|number|label|type))?
        | barcodes? | index | unnamed_+\d+ | clusters | leiden.* | louvain.* | orig_ident
        | replicate | condition | timepoint | lane | plate | age
    ) \n""",
    r"_(?:counts?|score|clusters?)\n",
    r"_snn_res_",
)
# These are coordinates only if there is an "x" too, because `y` and `z` are genes of Drosophila.
COORDINATE_PATTERN = r"\n[xyz]\n"
SEPARATORS = str.maketrans("-. :", "____")
SPIKE_IN_PREFIX = "ERCC-"  # with the hyphen, because ERCC1 is a human gene
MAX_SUGGESTIONS = 5


def get_expression_mask(adata: AnnData | Raw) -> Bools:
    """Return which features are genes, not antibodies, peaks, guides, controls or metadata. If none is, all are."""
    is_non_gene = np.zeros(adata.n_vars, dtype=bool)
    has_type = np.zeros(adata.n_vars, dtype=bool)
    for column in FEATURE_TYPE_COLUMNS:
        if column not in adata.var.columns:
            continue
        types = read_column(adata, "var", column).astype("string").str.lower()
        if (has_gene_type := types.isin(GENE_TYPES).to_numpy(bool)).any():
            has_type = types.notna().to_numpy()
            is_non_gene = ~has_gene_type
        elif (has_non_gene_type := types.str.match(NON_GENE_TYPE_PATTERN, na=False).to_numpy(bool)).any():
            has_type = types.notna().to_numpy()
            is_non_gene = has_non_gene_type
    if not has_type.all():
        is_non_gene = np.where(has_type, is_non_gene, _is_non_gene_name(adata.var_names))
    return ~is_non_gene | is_non_gene.all()


def is_metadata_name(names: pd.Index) -> Bools:
    """Return which `names` are per-cell metadata, such as totals, coordinates or cluster numbers, and not features."""
    return _search_metadata(_normalize_names(_join_names(names)))


def _is_non_gene_name(names: pd.Index) -> Bools:
    return _search_non_genes(_join_names(names)).copy()


@lru_cache(maxsize=1)  # consecutive calls on one AnnData would each spend about 10 ms here
def _search_non_genes(text: str) -> Bools:
    folded_text = _normalize_names(text)
    is_other_feature = _search_names(text, CASED_NON_GENE_PATTERNS) | _search_names(folded_text, NON_GENE_PATTERNS)
    return is_other_feature | _search_metadata(folded_text)


def _search_metadata(folded_text: str) -> Bools:
    has_x = "\nx\n" in folded_text
    return _search_names(folded_text, (*METADATA_PATTERNS, COORDINATE_PATTERN) if has_x else METADATA_PATTERNS)


def _join_names(names: pd.Index) -> str:
    return "\n".join(["", *(str(name).replace("\n", " ") for name in names.tolist()), ""])


def _normalize_names(text: str) -> str:
    return text.lower().translate(SEPARATORS)


def _search_names(text: str, patterns: Sequence[str]) -> Bools:
    """Return which lines of `text`, from `_join_names`, match any of `patterns`.

    Searching one string for a pattern with a literal prefix is far faster than searching each name.
    """
    is_match = np.zeros(text.count("\n") - 1, dtype=bool)
    for pattern in map(re.compile, patterns):
        if pattern.search(text):
            is_match |= [bool(pattern.search(f"\n{name}\n")) for name in text.split("\n")[1:-1]]
    return is_match


def get_spike_in_mask(adata: AnnData) -> Bools:
    """Return which features are ERCC spike-ins."""
    return np.asarray(adata.var_names.str.upper().str.startswith(SPIKE_IN_PREFIX), dtype=bool)


def get_gene_names(adata: AnnData, gene_symbols: str | None = None) -> pd.Index:
    """Return the names by which genes are looked up and labelled. A gene without a symbol keeps its `var_names`."""
    if gene_symbols is None:
        return adata.var_names
    symbols = pd.Index(read_column(adata, "var", gene_symbols, parameter="gene_symbols")).astype(str)
    is_nanchung = (symbols == "nan") & ~symbols.duplicated(keep=False)  # a gene of Drosophila
    is_missing = (symbols.isna() | symbols.isin(MISSING_LABELS)) & ~is_nanchung
    return symbols.where(~is_missing, adata.var_names)


def resolve_gene_indices(
    adata: AnnData,
    genes: str | int | Sequence[str | int],
    gene_symbols: str | None = None,
    *,
    parameter: str = "genes",
) -> Ints:
    """Resolve `genes`, which are names or indices, to indices. `parameter` is their public parameter, for errors."""
    names = get_gene_names(adata, gene_symbols)
    requested = [genes] if isinstance(genes, str | int | np.integer) else list(genes)
    if not requested:
        raise InputError(t"{Parameter(parameter)} must contain at least one gene, not {genes!r}.")
    return np.array([_resolve_gene_index(adata, names, gene, parameter) for gene in requested], dtype=np.int64)


def _resolve_gene_index(adata: AnnData, names: pd.Index, gene: str | int, parameter: str) -> int:
    subject = t"{gene!r} in {Parameter(parameter)}"
    if not isinstance(gene, str):
        if isinstance(gene, bool | np.bool_) or not -len(names) <= gene < len(names):
            raise InputError(t"{subject} is neither a gene name nor an index among {len(names):,} genes.")
        return int(gene) % len(names)
    indices = names.get_indexer_for([gene])
    if len(indices) > 1:
        raise InputError(t"{subject} is ambiguous. Pass one of the indices {indices.tolist()} instead.")
    if indices[0] >= 0:
        return int(indices[0])
    for column in adata.var.columns:
        matching_names = adata.var_names[(read_column(adata, "var", column).astype(str) == gene).to_numpy()]
        if len(matching_names):
            raise InputError(
                t"{subject} is not a gene name, but is the value of var[{column!r}] for "
                t"{format_names(matching_names)}. Pass that name, or {Parameter('gene_symbols', column)}."
            )
    names_by_upper_case = {str(name).upper(): name for name in names}
    matches = get_close_matches(gene.upper(), names_by_upper_case, n=MAX_SUGGESTIONS)
    suggestions = [names_by_upper_case[match] for match in matches]
    raise InputError(
        t"There is no gene {gene!r} for {Parameter(parameter)}. Closest names: {format_names(suggestions)}."
    )
