"""The solver for the log link and the identity link.

    maximize Σ ln p(x | s h⁻¹(LF′ + Zβ′)) - penalty(L, F)

Start at `solve`. `alternation` takes Newton steps for cells and genes in turn, and `ascent` adds momentum.
"""
