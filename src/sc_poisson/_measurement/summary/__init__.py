"""A gene's summary: a few weighted rows (x, ln s, w) that represent all its cells.

    Σ over cells of f(x, s) = Σ over rows of w f(x, s), for any f that is smooth in ln s

A log likelihood is such an f, so fits never iterate over cells. Start at `summary.Summary`; `gauss` computes the rows.

A stratum is the set of cells with one group and one batch. A unit is one gene in one stratum. A rule is a quadrature
rule: nodes in ln s with their weights. The depth of a cell is its size factor s.
"""
