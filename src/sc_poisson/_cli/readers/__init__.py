"""Readers of the input files of the command."""
