"""The maximum input sizes that the package accepts."""

MAX_COUNT = 1_000_000
MAX_CELLS = 100_000_000
MAX_GENES = 2_000_000
MAX_GROUPS = 10_000
MAX_TERMS = 1_000
MAX_THETA = 1.0
