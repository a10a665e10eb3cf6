"""Deciding what may run, and when: admission, the queue and its transitions."""
