"""Compilation, threads, logging, errors, limits and general numerical routines."""
