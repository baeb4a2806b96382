"""Counter-based random bits, which do not depend on how a matrix is partitioned or stored."""

import numpy as np

from ..jit import scalar

# The constants of the SplitMix64 generator.
GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
MULTIPLIER_1 = np.uint64(0xBF58476D1CE4E5B9)
MULTIPLIER_2 = np.uint64(0x94D049BB133111EB)
RANDOM_BITS = 53  # the precision of a float64


@scalar
def draw_random_bits(seed: int, counter: int) -> int:
    """Return element `counter` of the random stream of `seed`, as an integer below 2^53."""
    z = np.uint64(seed) + np.uint64(counter) * GOLDEN_GAMMA
    z = (z ^ (z >> np.uint64(30))) * MULTIPLIER_1
    z = (z ^ (z >> np.uint64(27))) * MULTIPLIER_2
    return int(np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(64 - RANDOM_BITS)))
