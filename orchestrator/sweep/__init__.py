"""Sweeps, from the admission of a spec to its stored runs."""
