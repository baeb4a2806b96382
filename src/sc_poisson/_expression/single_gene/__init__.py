"""Each gene's distribution of expression g, by maximum likelihood within a family.

    maximize Σ ln ∫ p(x | sλ) g(dλ) over g

A *unit* is a gene within a group of cells, and has a separate g. Start at `registry`, which lists the families.
Each family's solver maps a summary of the counts to `priors.Priors`, and `fitting` computes the summaries.
"""
