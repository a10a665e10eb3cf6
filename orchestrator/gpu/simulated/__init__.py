"""Modelled GPUs in virtual time."""
