"""Reading inputs from an AnnData, and storing results in it.

A *slot* is one named entry of `obs`, `var`, `obsm`, `varm`, `layers` or `uns`. Imports run down this list only:

- `tool_context`: the steps that every function of `tl` and `pp` shares.
- `results`: a writer and a reader for each kind of result.
- `storage`: slot names, records and fingerprints, which all kinds of result share.
- `inputs`: validated counts, size factors and designs.
"""
