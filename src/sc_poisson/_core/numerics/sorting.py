"""Radix sort for small integer keys, such as counts, in linear time."""

from typing import NamedTuple

import numpy as np

from ..jit import allocator, noinline, nonallocating
from ..types import Ints

DIGIT_BITS = 8
RADIX = 1 << DIGIT_BITS


class Sorter(NamedTuple):
    """Keys ≥ 0, and the buffers to sort them. The k-th run of equal keys is `order[run_ptr[k] : run_ptr[k + 1]]`."""

    keys: Ints
    order: Ints
    run_ptr: Ints
    previous_order: Ints  # `order` before the current pass
    digit_offsets: Ints  # the next free index in `order` for each digit


@allocator
def allocate_sorter(size: int) -> Sorter:
    """Allocate a sorter for up to `size` keys."""
    keys = np.empty(size, np.int64)
    order = np.empty(size, np.int64)
    previous_order = np.empty(size, np.int64)
    return Sorter(keys, order, np.empty(size + 1, np.int64), previous_order, np.empty(RADIX + 1, np.int64))


@nonallocating
def sort_into_runs(sorter: Sorter, n_keys: int) -> int:
    """Fill `order` with a stable argsort of the first `n_keys` keys, and return the number of runs of equal keys."""
    noinline()
    keys, order, run_ptr, previous_order, digit_offsets = sorter
    max_key = 0
    for i in range(n_keys):
        order[i] = i
        max_key = max(max_key, keys[i])
    shift = 0
    while max_key >> shift > 0:
        n_digits = min(RADIX, (max_key >> shift) + 1)
        for digit in range(n_digits + 1):
            digit_offsets[digit] = 0
        for i in range(n_keys):
            previous_order[i] = order[i]
            digit_offsets[((keys[i] >> shift) & (RADIX - 1)) + 1] += 1
        for digit in range(n_digits):
            digit_offsets[digit + 1] += digit_offsets[digit]
        for i in range(n_keys):
            digit = (keys[previous_order[i]] >> shift) & (RADIX - 1)
            order[digit_offsets[digit]] = previous_order[i]
            digit_offsets[digit] += 1
        shift += DIGIT_BITS
    n_runs = 0
    run_ptr[0] = 0
    for i in range(1, n_keys + 1):
        run_ptr[n_runs + 1] = i
        n_runs += int(i == n_keys or keys[order[i]] != keys[order[i - 1]])
    return n_runs
