"""Default thresholds of statistical evidence."""

STRONG_RATIO = 100.0  # minimum likelihood ratio for a richer model
STRONG_PVALUE = 0.01
FALSE_DISCOVERY_RATE = 0.05
