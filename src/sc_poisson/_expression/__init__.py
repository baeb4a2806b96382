"""The expression model: the distribution of λ, for each gene separately or for many jointly, and its estimation."""
