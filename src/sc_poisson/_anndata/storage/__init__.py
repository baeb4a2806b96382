"""The stored format of results.

Each call of a tool stores a *record* in `uns`. It contains the call's `params`, the `slots` that the call wrote, and
an `id` that hashes the result. A result that is derived from a fit has that fit's name and id as its `origin`.
"""
