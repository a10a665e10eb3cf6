"""Slurm places the work: sweeps as jobs, and a setting for each job that asks."""
