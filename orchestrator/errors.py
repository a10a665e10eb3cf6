"""Errors that reach the user as one message and an exit status."""

from collections.abc import Iterable


class SweepctlError(Exception):
    """The work failed."""

    exit_status = 1

    def __init__(self, cause: str, remedy: str = "", gpu: str | None = None) -> None:
        """`cause` is the whole message, unless some callers need it without the `remedy`."""
        super().__init__(f"{cause}. {remedy}" if remedy else cause)
        self.cause, self.remedy = cause, remedy
        self.gpu = gpu
        """The UUID by which the message names the GPU that it is about, if it does."""


class InputError(SweepctlError):
    """Bad input, or a request refused before anything changed."""

    exit_status = 2


class NotFoundError(InputError):
    """No such sweep, lease or file."""


class DeniedError(InputError):
    """The caller may not do this."""


class KnobError(InputError):
    """A knob cannot take a value. The message speaks of a spec, and `for_flag` words it for one who typed a flag."""

    def __init__(self, cause: str, remedy: str = "", knob: str = "", flag_remedy: str | None = None) -> None:
        super().__init__(f"sweep.{knob}: {cause}" if knob else cause, remedy)
        self.knob, self._problem, self._flag_remedy = knob, cause, remedy if flag_remedy is None else flag_remedy

    def for_flag(self, flag: str) -> InputError:
        kind = DeniedError if isinstance(self, DeniedError) else InputError
        return kind(f"{flag}: {self._problem}", self._flag_remedy)


class KnobDeniedError(KnobError, DeniedError):
    """Site policy forbids the value."""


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
    import difflib

    known = sorted(choices)
    close = difflib.get_close_matches(word.lower()[:100], known, n=1, cutoff=0.5)
    guess = f"Did you mean {close[0]!r}? " if close else ""
    return f"{guess}Allowed: {', '.join(known) or 'none'}."


class RunFailure(Exception):
    """This attempt gave no measurement."""

    def __init__(self, message: str, unsupported: bool = False) -> None:
        super().__init__(message)
        self.unsupported = unsupported


class RejectedError(SweepctlError):
    """The database will not take this value, however often it is asked."""
