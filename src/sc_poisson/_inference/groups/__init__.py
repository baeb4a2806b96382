"""Tests between groups of cells, with replicates as the experimental units.

A *contrast* tests one effect: a group against the reference, a trend, or an interaction. Its two sides are *arms*, and
a *sample* is the cells of one replicate that share all labels. Start at `table`, which builds the rows of one contrast:

- `contrast` has the samples and their design matrix, and `sums` reduces their counts to statistics per sample and gene.
- `duplicates` checks that the samples are independent, and `confounders` finds other explanations of a change.
- `mean` and `spread` are the two tests. Each takes a `SampleDesign` (`design`), and uses `regression` and `moderation`.
- `gene_sets` tests sets of genes, from the residuals of the test of the mean.
- `responses` labels the direction of each change, and `shapes` how the cells share it, with `expressing`.
"""
