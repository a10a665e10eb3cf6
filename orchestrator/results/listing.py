"""Listing sweeps, with the filter that leases share, and following them to their end."""

import contextlib
import functools
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeVar

from orchestrator import units
from orchestrator.errors import InputError, UnavailableError
from orchestrator.paths import Home
from orchestrator.records import ACTIVE, ENDED, State
from orchestrator.results.sources import FoundStudy, Source, find_study, sources
from orchestrator.status import Listed, Status

DAYS_AGO = {"today": 0, "yesterday": 1}
T = TypeVar("T")
RECENT = 20
POLL_S = 0.2
OUTAGE_S = 60.0


def _moment(text: str, days_after_a_date: int) -> float:
    if text in DAYS_AGO:
        text = (date.today() - timedelta(days=DAYS_AGO[text])).isoformat()
    text = re.sub(r"(?<=[0-9]-)[0-9](?![0-9])", r"0\g<0>", text)  # as in 2026-3-1
    try:
        if month := re.fullmatch(r"([0-9]{4})-(0[1-9]|1[0-2])", text.strip()):
            year, months = divmod(12 * int(month[1]) + int(month[2]) - 1 + days_after_a_date, 12)
            return datetime(year, months + 1, 1).timestamp()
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
    """The same, but a date includes the whole of its day, and a month such as 2026-11 all its days."""
    return _moment(text, 1)


def _like(text: str | None, pattern: str) -> bool:
    """A name may itself hold brackets or a star, so it always matches itself."""
    return text is not None and (text == pattern or fnmatchcase(text.casefold(), pattern.casefold()))


def _is_on(status: Listed, gpu: str) -> bool:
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

    def passes(self, status: Listed) -> bool:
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


class Listing(NamedTuple):
    statuses: list[Status]
    more: bool
    """Whether older sweeps were left out."""


def listing(everything: bool, wanted: Filter = NO_FILTER, recent: int = RECENT) -> Listing:
    """Running sweeps, then the queue in its order, then the newest. Only a filter leaves an unfinished sweep out."""
    found: dict[str, Status] = {}
    limit = recent + 1 if wanted == NO_FILTER and not everything else 0
    for source in reversed(sources(Home.find())):
        found |= {status.id: status for status in source.statuses(limit)}
    ordered = sorted(
        filter(wanted.passes, found.values()),
        key=lambda one: (one.state != State.RUNNING, one.turn or math.inf, -one.created_at),
    )
    shown = [
        status
        for position, status in enumerate(ordered)
        if everything or position < recent or status.state not in ENDED or status.recurs_at or status.quarantined
    ]
    return Listing(shown, len(shown) < len(ordered))


def with_retries(ask: Callable[[], T]) -> T:
    """Ride out a restart of the daemon or the database."""
    deadline_s = time.monotonic() + OUTAGE_S
    while True:
        try:
            return ask()
        except UnavailableError:
            if time.monotonic() > deadline_s:
                raise
            time.sleep(POLL_S)


class Followed:
    """The study that a reference meant at first, whatever it comes to mean. Sweeps of other nodes may yet join it."""

    def __init__(self, reference: str, found: FoundStudy) -> None:
        self._reference = reference
        self._ids = [status.id for status in found.statuses]

    def _look(self) -> list[tuple[Source, Status]]:
        seen: dict[str, tuple[Source, Status]] = {}
        with contextlib.suppress(InputError):  # it may have been renamed
            source, statuses = find_study(self._reference)
            if any(status.id in self._ids for status in statuses):
                seen = {status.id: (source, status) for status in statuses}
        self._ids = list(dict.fromkeys([*self._ids, *seen]))
        for sweep_id in set(self._ids) - seen.keys():
            source, (status,) = find_study(sweep_id)
            seen[sweep_id] = (source, status)
        return [seen[sweep_id] for sweep_id in self._ids]

    def statuses(self) -> list[Status]:
        return [status for _, status in with_retries(self._look)]

    def wait(self, timeout_s: float | None, on_pause: Callable[[Status], None]) -> bool:
        """Block until every sweep has ended, or is paused for good. False if the time ran out first."""
        deadline_s, told = time.monotonic() + (math.inf if timeout_s is None else timeout_s), set()
        while going_on := [status for source, status in with_retries(self._look) if not _has_stopped(source, status)]:
            for status in going_on:
                if status.state == State.PAUSED and status.id not in told:
                    told.add(status.id)
                    on_pause(status)
            if time.monotonic() > deadline_s:
                return False
            time.sleep(POLL_S * math.sqrt(len(self._ids)))  # a large study costs more to ask about
        return True


def _has_stopped(source: Source, status: Status) -> bool:
    # Only a daemon can carry a paused sweep on while we wait.
    stranded = status.state == State.PAUSED and (status.overdue or source.daemon is None)
    return status.state in ENDED or stranded


def log_chunks(ids: list[str], follow: bool) -> Iterator[tuple[str, str]]:
    """Each sweep's id with a piece of its log, as the pieces come."""
    offsets = dict.fromkeys(ids, 0)

    def read(sweep_id: str) -> tuple[Status, str]:
        source, (status,) = find_study(sweep_id)
        text, offsets[sweep_id] = source.log(sweep_id, offsets[sweep_id])
        return status, text

    while offsets:
        for sweep_id in list(offsets):
            while True:
                status, text = with_retries(functools.partial(read, sweep_id))
                if not text:
                    break
                yield sweep_id, text
            if not follow or status.state not in ACTIVE:
                del offsets[sweep_id]
        if offsets:
            time.sleep(POLL_S)
