"""The kernel that finds the few most extreme cells of each unit, whose indices a sketch retains.

The scores do not depend on a fit, so the extremes of a union of cells are among the extremes of its parts.
"""

import math
from typing import Any

import numpy as np

from ..._core.jit import kernel, nonallocating, scalar, to_nonliteral
from ..._core.types import Ints
from .reduce import GeneEntries

N_HIGH = 6
N_LOW = 3
MAX_EXTREMES = N_HIGH + N_LOW
# If no count of a unit reaches this, a zero is not an outlier, so low cells are not searched for.
MIN_INFORMATIVE_COUNT = 4
LOG_TABLE = np.log(np.arange(1.0, 65.0))
EXTREME_DTYPE = np.dtype((np.record, [("score", np.float64), ("cell", np.int64), ("count", np.int64)]))


@nonallocating
def _replace_min_score(top_cells: Any, score: float, cell: int, count: int) -> float:
    """Replace the record of `top_cells` that has the minimum score, and return the new minimum score."""
    min_index = 0
    for k in range(len(top_cells)):
        min_index = k if top_cells[k].score < top_cells[min_index].score else min_index
    top_cells[min_index].score = score
    top_cells[min_index].cell = cell
    top_cells[min_index].count = count
    min_score = math.inf
    for k in range(len(top_cells)):
        min_score = min(min_score, top_cells[k].score)
    return min_score


@kernel
def write_extremes(entries: GeneEntries, zero_candidates: Ints, indptr: Ints, out: Any) -> None:
    """Write the extreme cells of each unit to `out`. High cells maximize (x - 1)² / s, and low cells s / (x + 1).

    `zero_candidates` lists the cells of each stratum in which to search for zeros, by descending depth if all genes
    have the same depths. It is empty if the zeros are among the `entries`.
    """
    gene_ptr, cells, counts, stratum_ptr, log_sizes = entries
    n_strata = len(stratum_ptr) - 1
    last_detected_gene = np.empty(log_sizes.shape[1], np.int64)
    for cell in range(len(last_detected_gene)):
        last_detected_gene[cell] = -1
    end = 0
    indptr[0] = 0
    for gene in range(len(gene_ptr) - 1):
        stop = gene_ptr[gene]
        log_size = log_sizes[min(gene, len(log_sizes) - 1)]
        for stratum in range(n_strata):
            start = stop
            max_count = 0
            while stop < gene_ptr[gene + 1] and cells[stop] < stratum_ptr[stratum + 1]:
                max_count = max(max_count, counts[stop])
                stop = stop + 1
            if max_count > 1:
                extremes = out[end : end + MAX_EXTREMES]
                for k in range(MAX_EXTREMES):
                    extremes[k].score = -math.inf
                    extremes[k].cell = -1
                high = extremes[:N_HIGH]
                low = extremes[N_HIGH:]
                high_threshold = -math.inf
                low_threshold = -math.inf if max_count >= MIN_INFORMATIVE_COUNT else math.inf
                for entry in range(start, stop):
                    cell = to_nonliteral(cells[entry])
                    x = to_nonliteral(counts[entry])
                    last_detected_gene[cell] = gene
                    high_score = 2.0 * _lookup_log(x - 1) - log_size[cell] if x > 1 else -math.inf
                    low_score = log_size[cell] - _lookup_log(x + 1)
                    if high_score > high_threshold:
                        high_threshold = _replace_min_score(high, high_score, cell, x)
                    if low_score > low_threshold:
                        low_threshold = _replace_min_score(low, low_score, cell, x)
                for cell in zero_candidates[stratum_ptr[stratum] : stratum_ptr[stratum + 1]]:
                    if log_size[cell] > low_threshold and last_detected_gene[cell] != gene:
                        low_threshold = _replace_min_score(low, log_size[cell], cell, to_nonliteral(0))
                    elif log_size[cell] <= low_threshold and (len(log_sizes) == 1 or low_threshold == math.inf):
                        break
                # Compact in place, dropping unused records and cells that are both high and low.
                unit_start = end
                for k in range(MAX_EXTREMES):
                    is_new = extremes[k].cell >= 0
                    for j in range(unit_start, end):
                        is_new &= out[j].cell != extremes[k].cell
                    if is_new:
                        out[end].cell = extremes[k].cell
                        out[end].count = extremes[k].count
                        end = end + 1
            indptr[gene * n_strata + stratum + 1] = end


@scalar
def _lookup_log(count: int) -> float:
    return LOG_TABLE[count - 1] if count <= len(LOG_TABLE) else math.log(count)
