"""The point mass, Gamma and point-Gamma families, with or without bias terms.

    λ ~ π δ₀ + (1 - π) Gamma(mean μ, variance φμ²)

Gamma has π = 0, and the point mass also has φ = 0. Start at `likelihood`, which defines the parameters.
"""
