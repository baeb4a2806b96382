# Run R's glmpca on a count matrix for approximately SECONDS.
# Usage: glmpca.R OPTIMIZER COUNTS.mtx RANK SECONDS OUT.csv. Writes rows of seconds and full log likelihood.
# A pilot run sets the number of iterations, which are assumed to have equal duration.
arguments <- commandArgs(trailingOnly = TRUE)
counts <- t(as.matrix(Matrix::readMM(arguments[2])))
run_glmpca <- function(n_iter) {
  set.seed(1)
  control <- list(minIter = n_iter - 1, maxIter = n_iter, tol = 1e-12)
  seconds <- system.time(fit <- suppressWarnings(glmpca::glmpca(
    counts, as.integer(arguments[3]), fam = "poi", optimizer = arguments[1], sz = colSums(counts), ctl = control
  )))[["elapsed"]]
  list(seconds = seconds, deviance = fit$dev)
}
pilot <- run_glmpca(4)
fit <- run_glmpca(max(4, floor(4 * as.numeric(arguments[4]) / pilot$seconds)))
saturated_loglik <- sum(dpois(counts, counts, log = TRUE))
# Each deviance is evaluated before its iteration's update.
times <- fit$seconds * (seq_along(fit$deviance) - 1) / length(fit$deviance)
curve <- cbind(times, saturated_loglik - fit$deviance / 2)[-1, ]
write.table(curve, arguments[5], sep = ",", row.names = FALSE, col.names = FALSE)
