"""Sampling a GPU and turning its readings into joules."""
