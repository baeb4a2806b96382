"""The fraction of a group's cells that respond, and each cell's probability of responding.

Start at `estimate`, which runs these steps for each contrast:

- `folds` assigns whole replicates to folds, and weights the reference cells.
- `signature` learns the response from the other folds. `streaming` reads its moments, and scores each cell with it.
- `likelihood` converts a score to a likelihood of the cell's *strength*: its log fold change along the signature.
- `mixture` fits the group's strengths as a mixture of the reference's distribution and a shifted copy of it.
"""
