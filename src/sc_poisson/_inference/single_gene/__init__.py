"""Inference from single-gene fits. Start at `comparison`."""
