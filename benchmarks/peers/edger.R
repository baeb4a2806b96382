# Runs pseudobulk edgeR-QL on each experiment that groups.py wrote to DIRECTORY, and writes STEM.edger.csv there.
# Usage: edger.R DIRECTORY
suppressMessages(library(edgeR))
directory <- commandArgs(trailingOnly = TRUE)[1]

compute_qvalues <- function(y, design, arm, min_count) {
  is_kept <- filterByExpr(y, group = arm, min.count = min_count)
  y <- estimateDisp(calcNormFactors(y[is_kept, , keep.lib.sizes = FALSE]), design)
  pvalues <- glmQLFTest(glmQLFit(y, design, robust = TRUE))$table$PValue
  replace(rep(NA_real_, length(is_kept)), is_kept, p.adjust(pvalues, "BH"))
}

for (stem in sub("\\.samples\\.csv$", "", Sys.glob(file.path(directory, "*.samples.csv")))) {
  samples <- read.csv(paste0(stem, ".samples.csv"), colClasses = "factor")
  totals <- as.matrix(read.csv(paste0(stem, ".totals.csv")))
  design <- model.matrix(if (anyDuplicated(samples$donor)) ~ donor + arm else ~ arm, samples)
  y <- DGEList(totals)
  qval <- compute_qvalues(y, design, samples$arm, 10)
  seconds <- system.time(lenient_qval <- compute_qvalues(y, design, samples$arm, 3), gcFirst = FALSE)[["user.self"]]
  write.csv(data.frame(qval, lenient_qval, seconds), paste0(stem, ".edger.csv"), row.names = FALSE)
}
