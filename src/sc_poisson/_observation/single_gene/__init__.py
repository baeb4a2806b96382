"""Probabilities and posteriors under a single-gene prior, which is always a mixture of atoms, uniforms and Gammas.

    p(x) = Σ mass_k p_k(x),  E[f(λ) | x] = Σ mass_k p_k(x) E_k[f(λ) | x] / p(x)

Start at `tiles`. `marginal` computes these sums and `components` their terms. `interpolation` evaluates them on a grid
of size factors, and interpolates for most cells.
"""
