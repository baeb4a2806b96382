# Runs limma's fry on each experiment that gene_sets.py wrote to DIRECTORY, and writes STEM.fry.csv there.
# Usage: fry.R DIRECTORY
suppressMessages(library(edgeR))
directory <- commandArgs(trailingOnly = TRUE)[1]

for (stem in sub("\\.samples\\.csv$", "", Sys.glob(file.path(directory, "*.samples.csv")))) {
  samples <- read.csv(paste0(stem, ".samples.csv"), colClasses = "factor")
  totals <- as.matrix(read.csv(paste0(stem, ".totals.csv"), row.names = 1))
  sets <- read.csv(paste0(stem, ".sets.csv"))
  design <- model.matrix(if (anyDuplicated(samples$donor)) ~ donor + arm else ~ arm, samples)
  y <- DGEList(totals)
  y <- calcNormFactors(y[filterByExpr(y, group = samples$arm, min.count = 3), , keep.lib.sizes = FALSE])
  indices <- ids2indices(split(sets$target, sets$source), rownames(y))
  write.csv(fry(voom(y, design), indices, design, sort = "none")["PValue"], paste0(stem, ".fry.csv"))
}
