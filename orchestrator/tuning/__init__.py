"""Tuning a job as it runs.

`controller` decides, with no I/O and no clock: policies propose a setting, a veto holds it to the limit, and a ledger
keeps the account. `loop` feeds it observations and applies its settings. docs/tuner-method.md explains the method.
"""
