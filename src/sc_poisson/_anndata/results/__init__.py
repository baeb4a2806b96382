"""A writer and a reader for each kind of result."""
