"""Tiled access to a count matrix in memory, on disk or in dask. Only this package depends on dask and array types.

Start at `tiles.Counts`. `margins` is the pass that validates a matrix, and `store` performs the reads.
"""
