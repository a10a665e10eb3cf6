"""The decisions of `sweepctl tune`: observations in, settings out, with no I/O and no clock.

docs/tuner-method.md explains the method.
"""
