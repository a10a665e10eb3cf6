"""Choosing the next run: a grid, or an adaptive search."""
