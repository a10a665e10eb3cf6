"""Sweeps, runs and samples in SQLite or Postgres."""
