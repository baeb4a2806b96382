"""Correlations of true expression between genes, from the moments of the counts. Start at `estimation`.

Poisson noise is independent between genes, so it adds to each gene's variance and to no covariance. `screening`,
`outliers` and `moments` accumulate sums over cells through `reader`; `pvalues` and `shrinkage` use only those sums.
A quantity with a value for each pair of genes is a vector in the condensed order of `scipy.spatial.distance`.
"""
