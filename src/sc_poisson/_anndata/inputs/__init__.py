"""Validated arrays from an AnnData. Start with `loader`."""
