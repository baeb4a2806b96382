"""The observation model: the marginal distribution of a count, and the posterior of λ given the count.

    p(x) = ∫ p(x | sλ) g(dλ),  p(λ | x) ∝ p(x | sλ) g(λ)

`quantities` lists the per-cell quantities, and `single_gene` and `multi_gene` compute them for each kind of fit.
"""
