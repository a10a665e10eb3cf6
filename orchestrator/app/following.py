"""Listing sweeps, and following them to their end."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from orchestrator.app.filtering import NO_FILTER, Filter
from orchestrator.errors import InputError, UnavailableError
from orchestrator.paths import Home
from orchestrator.records import ACTIVE, ENDED, State
from orchestrator.results.sources import Remote, Source, find_study, sources
from orchestrator.status import Status

T = TypeVar("T")
RECENT = 20
POLL_S = 0.2
OUTAGE_S = 60.0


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


def patiently(ask: Callable[[], T]) -> T:
    """Ride out a restart of the daemon or the database."""
    deadline_s = time.monotonic() + OUTAGE_S
    while True:
        try:
            return ask()
        except UnavailableError:
            if time.monotonic() > deadline_s:
                raise
            time.sleep(POLL_S)


def ids_of(reference: str) -> list[str]:
    return [status.id for status in find_study(reference).statuses]


class Followed:
    """The study that a reference meant at first, whatever it comes to mean. Sweeps of other nodes may yet join it."""

    def __init__(self, reference: str) -> None:
        self._reference = reference
        self._ids = ids_of(reference)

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
        return [status for _, status in patiently(self._look)]

    def wait(self, timeout_s: float | None) -> bool:
        """Block until every sweep has ended, or is paused for good. False if the time ran out first."""
        deadline_s = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
        while not all(_has_stopped(*sweep) for sweep in patiently(self._look)):
            if time.monotonic() > deadline_s:
                return False
            time.sleep(POLL_S * math.sqrt(len(self._ids)))  # a large study costs more to ask about
        return True


def _has_stopped(source: Source, status: Status) -> bool:
    # Only a daemon can carry a paused sweep on while we wait.
    stranded = status.state == State.PAUSED and (status.overdue or not isinstance(source, Remote))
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
                status, text = patiently(functools.partial(read, sweep_id))
                if not text:
                    break
                yield sweep_id, text
            if not follow or status.state not in ACTIVE:
                del offsets[sweep_id]
        if offsets:
            time.sleep(POLL_S)
