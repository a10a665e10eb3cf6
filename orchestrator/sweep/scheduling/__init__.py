"""Deciding what runs when: the queue, its supervisor and its transitions."""
