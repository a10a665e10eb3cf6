"""Which sweeps and leases `status` lists."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from fnmatch import fnmatchcase

from orchestrator import units
from orchestrator.lease.records import LeaseRecord
from orchestrator.status import Status

DAYS_AGO = {"today": 0, "yesterday": 1}


def _moment(text: str, days_after_a_date: int) -> float:
    if text in DAYS_AGO:
        text = (date.today() - timedelta(days=DAYS_AGO[text])).isoformat()
    try:
        if "-" not in text and text.strip()[-1:].isalpha():  # a bare 2026 is no number of seconds
            return time.time() - units.seconds(text)
        moment = datetime.fromisoformat(text.strip())
        is_a_date = len(text.strip()) <= len(date.min.isoformat())
        return (moment + timedelta(days=days_after_a_date if is_a_date else 0)).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(f'{text[:60]!r} is no time; write it like 2026-03-01, "2026-03-01 18:00" or 7d') from None


def start_of(text: str) -> float:
    """A local date or time, or a duration before now."""
    return _moment(text, 0)


def end_of(text: str) -> float:
    """The same, but a date includes the whole of its day."""
    return _moment(text, 1)


def _like(text: str | None, pattern: str) -> bool:
    """A name may itself hold brackets or a star, so it always matches itself."""
    return text is not None and (text == pattern or fnmatchcase(text.casefold(), pattern.casefold()))


def _is_on(status: Status | LeaseRecord, gpu: str) -> bool:
    """A short number is an index, which only sweeps record. A longer one, such as 4090, is a part of a name."""
    if gpu.isdecimal() and len(gpu) < 3:
        return isinstance(status, Status) and int(gpu) in status.gpu_indices
    if any(_like(form, f"{gpu}*") for uuid in status.uuids for form in (uuid, uuid.removeprefix("GPU-"))):
        return True
    return _like(status.gpu_name, f"*{gpu}*")


@dataclass(frozen=True)
class Filter:
    """A sweep must pass every part that is given. It needs all the tags, and any one of the states."""

    name: str | None = None
    user: str | None = None
    host: str | None = None
    gpu: str | None = None
    tags: Sequence[str] = ()
    states: Sequence[str] = ()
    since: float | None = None
    until: float | None = None

    def passes(self, status: Status | LeaseRecord) -> bool:
        tags = status.tags if isinstance(status, Status) else []
        short_host = status.host and status.host.partition(".")[0]
        return (
            (self.name is None or _like(status.name, self.name))
            and (self.user is None or _like(status.owner, self.user))
            and (self.host is None or _like(status.host, self.host) or _like(short_host, self.host))
            and (self.gpu is None or _is_on(status, self.gpu))
            and all(any(_like(tag, wanted) for tag in tags) for wanted in self.tags)
            and (not self.states or status.state in self.states)
            and (self.since is None or status.created_at >= self.since)
            and (self.until is None or status.created_at < self.until)
        )


NO_FILTER = Filter()
