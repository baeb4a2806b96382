"""The measurement model: the distribution of a count x given expression λ.

    x ~ Poisson(s · exp(z′β) · λ)

s is the cell's size factor, and exp(z′β) is the `bias` of its batch and covariates. `noise` defines p(x | mean) and its
negative binomial variant. `offsets` defines gene-specific size factors. `FitInput` contains all inputs of a fit.
"""
