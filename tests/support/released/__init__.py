"""Releases, pinned: a home that each one made, what it answered there, and the names that it offered.

The same code observes a release when `pin` records it and today's product when the tests run, so it keeps to what
users have: the command line, the socket and the released Python names.
"""
