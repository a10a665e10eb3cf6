"""Tuning a job as it runs."""

COMMANDS = ()
