# Fits one peer to every gene that single_gene.py wrote to DIRECTORY, and writes the time and the log likelihoods.
# Usage: single_gene.R PEER DIRECTORY FORMULA
arguments <- commandArgs(trailingOnly = TRUE)
peer <- arguments[1]
directory <- arguments[2]
cells <- read.csv(file.path(directory, "cells.csv"), stringsAsFactors = TRUE)
n_entries <- file.size(file.path(directory, "counts.bin")) / 4
counts <- t(matrix(readBin(file.path(directory, "counts.bin"), "integer", n_entries), nrow = nrow(cells)))
design <- model.matrix(as.formula(arguments[3]), cells)
s <- cells$s

nb_loglik <- function(mean, dispersion) rowSums(dnbinom(counts, mu = mean, size = 1 / dispersion, log = TRUE))
fit_each_gene <- function(fit_gene) {
  apply(counts, 1, function(x) tryCatch(suppressWarnings(fit_gene(x)), error = function(e) NA))
}

# Each function fits one peer, and returns a closure that computes the log likelihoods outside the timed section.
peers <- list(
  glmGamPoi = function() {
    fit <- glmGamPoi::glm_gp(counts, design, size_factors = s / mean(s), overdispersion_shrinkage = FALSE,
                             do_cox_reid_adjustment = FALSE, on_disk = FALSE)
    function() nb_loglik(fit$Mu, fit$overdispersions)
  },
  edgeR = function() {
    dispersion <- edgeR::estimateDisp(counts, design, offset = log(s), prior.df = 0, trend.method = "none",
                                      min.row.sum = 0)$tagwise.dispersion
    fit <- edgeR::glmFit(counts, design, dispersion, offset = log(s), prior.count = 0)
    function() nb_loglik(fit$fitted.values, dispersion)
  },
  MASS = function() {
    loglik <- fit_each_gene(function(x) {
      fit <- MASS::glm.nb(x ~ 0 + design + offset(log(s)))
      sum(dnbinom(x, mu = fitted(fit), size = fit$theta, log = TRUE))
    })
    function() loglik
  },
  pscl = function() {
    loglik <- fit_each_gene(function(x) pscl::zeroinfl(x ~ 0 + design + offset(log(s)) | 1, dist = "negbin")$loglik)
    function() loglik
  },
  ashr_unimodal = function() {
    loglik <- fit_each_gene(function(x) ashr::ash_pois(x, s, mixcompdist = "halfuniform")$loglik)
    function() loglik
  },
  ashr_npmle = function() {
    loglik <- fit_each_gene(function(x) {
      edges <- seq(0, max(x / s), length.out = 513)
      components <- ashr::unimix(rep(1 / 512, 512), edges[-513], edges[-1])
      ashr::ash_pois(x, s, g = components, prior = "uniform")$loglik
    })
    function() loglik
  }
)
invisible(loadNamespace(sub("_.*", "", peer)))
seconds <- system.time(compute_loglik <- peers[[peer]]())[["elapsed"]]
loglik <- compute_loglik()
if (all(is.na(loglik))) stop(peer, " failed on every gene")
write.csv(data.frame(seconds, loglik), file.path(directory, "result.csv"), row.names = FALSE)
