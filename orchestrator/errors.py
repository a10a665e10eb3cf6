"""Errors that reach the user as one message and an exit status."""

import difflib
from collections.abc import Iterable


class SweepctlError(Exception):
    """The work failed."""

    exit_status = 1


class InputError(SweepctlError):
    """Bad input, or a request refused before anything changed."""

    exit_status = 2


class NotFoundError(InputError):
    """No such sweep."""


class DeniedError(InputError):
    """The caller may not do this."""


class UnavailableError(SweepctlError):
    """The database or the daemon does not answer now, and may later."""


class LeaseEndedError(SweepctlError):
    """The lease is over, so nothing more can be set."""


class SweepctlWarning(UserWarning):
    """Something that the caller should know, although the work goes on."""


def no_such_sweep(reference: str) -> NotFoundError:
    return NotFoundError(f"There is no sweep {reference[:200]!r}. `sweepctl status` lists them.")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A remedy for a misspelt word: the nearest choice, and all of them."""
    known = sorted(choices)
    close = difflib.get_close_matches(word.lower()[:100], known, n=1, cutoff=0.5)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}Allowed: {', '.join(known) or 'none'}."
