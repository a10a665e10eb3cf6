"""What a lender tells a borrower, in the order in which it can happen."""

from dataclasses import dataclass
from enum import StrEnum, auto

from orchestrator.errors import DeniedError, InputError, SweepctlError, UnavailableError
from orchestrator.leases.records import Grant
from orchestrator.records import Json


class Cause(StrEnum):
    """Why a lease has ended, or was never granted."""

    RELEASED = auto()
    ABANDONED = auto()
    """Its borrower went away without a word."""
    REVOKED = auto()
    """Its owner or root ended it from outside."""
    EXPIRED = auto()
    BUSY = auto()
    """Another user's process, a sweep or another lease has the GPU."""
    DENIED = auto()
    INVALID = auto()
    FAILED = auto()
    """The driver, the holder or the daemon failed."""


@dataclass(frozen=True)
class Waiting:
    id: str
    reason: str


@dataclass(frozen=True)
class Granted:
    grant: Grant


@dataclass(frozen=True)
class Notice:
    text: str
    moved: bool = False
    """A layer beneath the lease has changed, so the card is no longer as the grant describes it."""


@dataclass(frozen=True)
class Ended:
    cause: Cause
    reason: str
    restored: bool = True
    """Whether every GPU is known to be back as it was found."""
    gpu: str | None = None
    """The UUID of the one GPU that stands in the way."""

    def refusal(self) -> SweepctlError:
        """The error of a borrower who was granted nothing."""
        if self.cause == Cause.FAILED:
            return UnavailableError(self.reason)
        return DeniedError(self.reason) if self.cause == Cause.DENIED else InputError(self.reason, gpu=self.gpu)


Event = Waiting | Granted | Notice | Ended


def event_to_json(event: Event) -> Json:
    content = event.grant.to_json() if isinstance(event, Granted) else vars(event)
    return {"event": type(event).__name__.lower()} | content


def event_from_json(data: Json) -> Event:
    match data["event"]:
        case "waiting":
            return Waiting(data["id"], data["reason"])
        case "granted":
            return Granted(Grant.from_json(data))
        case "notice":
            return Notice(data["text"], data["moved"])
        case _:
            return Ended(Cause(data["cause"]), data["reason"], data["restored"], data["gpu"])
