"""Inference from multi-gene fits."""
