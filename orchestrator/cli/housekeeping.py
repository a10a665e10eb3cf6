"""Changing stored sweeps: extend, tag, rename and delete."""

COMMANDS = ()
