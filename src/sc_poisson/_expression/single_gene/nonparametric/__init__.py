"""The unimodal family, and the NPMLE, which maximizes the likelihood over all distributions.

    g = Σ mass_k U(lower_k, upper_k)

The NPMLE has only atoms, and each uniform of a unimodal g has one end at the mode. Start at `search`, which finds the
mode. `window` fits the mixture for one *window*, an interval [m1, m2] that contains the mode, from the likelihoods in
`table`.
"""
