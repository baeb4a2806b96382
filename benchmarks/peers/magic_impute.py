"""MAGIC with default parameters, and a graph built from the square roots of normalised counts.

python magic_impute.py COUNTS.mtx N_GENES OUT.csv

The last column of COUNTS.mtx is the remainder of each cell's total count. OUT.csv stacks two estimates of the relative
expression of the first N_GENES genes, from square roots and from counts, followed by one row with the elapsed seconds.
"""

import sys
import time

import magic
import numpy as np
from scipy import io

counts = io.mmread(sys.argv[1]).toarray()
n_genes = int(sys.argv[2])
size_factors = counts.sum(axis=1, keepdims=True)
relative_counts = counts[:, :-1] / size_factors
median_depth = np.median(size_factors)
start = time.perf_counter()
operator = magic.MAGIC(random_state=0, verbose=0)
smoothed_roots = operator.fit_transform(np.sqrt(relative_counts * median_depth))[:, :n_genes]
seconds = time.perf_counter() - start
# Squares of smoothed roots are biased low, so each gene is rescaled to its observed mean.
squares = smoothed_roots**2
from_roots = squares * relative_counts[:, :n_genes].mean(axis=0) / squares.mean(axis=0)
# MAGIC's graph can also smooth the normalised counts themselves, which scores better under a Poisson likelihood.
from_counts = relative_counts[:, :n_genes]
for _ in range(operator.t):
    from_counts = operator.diff_op @ from_counts
np.savetxt(sys.argv[3], np.vstack([from_roots, from_counts, np.full(n_genes, seconds)]), delimiter=",")
