"""Multi-gene expression models: a few latent factors, times noise u with mean 1.

    λ = h⁻¹(LF′) · u

Start at `model.FactorModelFit`, the result of both solvers: `low_rank`, and `autoencoder`, whose link h is a neural
network. `fitting` runs either.
"""
