"""Inference from fits: verdicts, standard errors, intervals, tests, and the selection of genes and of rank."""
