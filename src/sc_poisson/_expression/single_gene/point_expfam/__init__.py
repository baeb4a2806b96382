"""A mixture of an atom at zero and a smooth density (DESCEND; Wang et al. 2018).

    ln mass_k = (Bα)_k + constant, for the atom and for uniform bins

`family` builds the spline basis B, and `spline` estimates α.
"""
