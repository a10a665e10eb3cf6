"""Choosing the next run. It is all pure."""
