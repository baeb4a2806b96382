"""Two populations of cells, *off* and *on*, each with Gamma expression.

    λ ~ (1 - w) Gamma(mean μ₀, variance φ₀μ₀²) + w Gamma(mean μ₁, variance φ₁μ₁²)

The off population need not be at 0, so the model tolerates ambient RNA. Start at `family`; `likelihood` has the kernel.
"""
