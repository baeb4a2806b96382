"""General numerical routines for compiled code."""
