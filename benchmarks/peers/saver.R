# SAVER on one core, predicting the first N_GENES genes from all genes.
#
#   Rscript saver.R COUNTS.mtx N_GENES OUT.csv
#
# The last column of COUNTS.mtx is the remainder of each cell's total count. OUT.csv has the relative expression of the
# predicted genes, followed by one row with the elapsed seconds.

arguments <- commandArgs(trailingOnly = TRUE)
counts <- Matrix::t(as(Matrix::readMM(arguments[1]), "CsparseMatrix"))
size_factors <- Matrix::colSums(counts)
counts <- counts[-nrow(counts), ]
dimnames(counts) <- list(paste0("gene", seq_len(nrow(counts))), paste0("cell", seq_len(ncol(counts))))
gene_indices <- seq_len(as.integer(arguments[2]))
set.seed(0)
seconds <- system.time(
  estimate <- SAVER::saver(counts, size.factor = size_factors, pred.genes = gene_indices, pred.genes.only = TRUE,
                           estimates.only = TRUE)
)[["elapsed"]]
# SAVER estimates the count at the mean size factor, and then multiplies by that mean.
relative_expression <- t(estimate) / mean(size_factors)^2
write.table(rbind(relative_expression, seconds), arguments[3], sep = ",", row.names = FALSE, col.names = FALSE)
