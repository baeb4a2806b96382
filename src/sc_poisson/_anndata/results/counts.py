"""Finding the counts that a stored result was computed from."""

from collections.abc import Callable
from contextlib import suppress

from ..._core.errors import InputError
from ..._core.hints import Hint
from ..._core.threads import Pool
from ..._counts.tiles import Counts
from ..inputs.counts import find_counts
from ..inputs.sources import list_candidate_sources, open_store
from ..storage.records import StoredResult


def find_result_counts(
    result: StoredResult, pool: Pool, layer: str | None = None, is_valid: Callable[[Counts], bool] | None = None
) -> Counts:
    """Return the first matrix of counts that satisfies `is_valid`, which by default checks the fingerprints."""
    sources = list_candidate_sources(result.adata, layer)
    fitted_source = str(result.params["counts"])
    if layer is None:
        # There is no fallback for a layer that the user specified when fitting.
        sources = list(dict.fromkeys([fitted_source, *sources])) if fitted_source in sources else [fitted_source]
    cells = result.read_fingerprints("obs")
    genes = result.read_fingerprints("var")

    def validate_counts(counts: Counts) -> None:
        if not (is_valid or result.matches_counts)(counts):
            raise InputError(
                t"The values are not the counts of adata.uns[{result.name!r}], which {result.tool_call} wrote.",
                hint=Hint.RERUN_TOOL,
            )

    return find_counts(
        result.adata,
        pool,
        sources,
        round_counts=bool(result.params["round_counts"]),
        ids=None if cells is None or genes is None else (cells.original_indices, genes.original_indices),
        validator=validate_counts,
    )


def has_changed_counts(result: StoredResult, pool: Pool) -> bool:
    """Whether the AnnData has counts, but not those of `result`. Normalized values do not contradict a result."""
    matches: list[bool] = []

    def check_match(counts: Counts) -> bool:
        matches.append(result.matches_counts(counts))
        return matches[-1]

    with suppress(InputError):
        find_result_counts(result, pool, is_valid=check_match)
    return bool(matches) and not any(matches)


def check_unchanged_input(result: StoredResult) -> None:
    """Raise InputError if the labels or the in-memory counts have changed, for a plot that reads neither.

    Counts in a file or in dask are not checked, since each plot would cost a pass over them.
    """
    result.check_labels()
    store = open_store(result.adata, "X")
    if store is not None and store.is_in_memory and has_changed_counts(result, Pool.from_n_jobs(None)):
        raise InputError(
            t"The counts have changed since {result.tool_call} wrote adata.uns[{result.name!r}].", hint=Hint.RERUN_TOOL
        )
