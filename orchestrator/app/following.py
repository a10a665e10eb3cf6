"""Listing sweeps, and following them to their end."""

import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from orchestrator.app.filtering import NO_FILTER, Filter
from orchestrator.errors import UnavailableError
from orchestrator.paths import Home
from orchestrator.records import ACTIVE, ENDED, State
from orchestrator.results.sources import Found, Remote, find_study, sources
from orchestrator.status import Status

T = TypeVar("T")
RECENT = 20
POLL_S = 0.2
OUTAGE_S = 60.0


class Listing(NamedTuple):
    statuses: list[Status]
    more: bool
    """Whether older sweeps were left out."""


def listing(everything: bool, wanted: Filter = NO_FILTER) -> Listing:
    """Running sweeps first, then the newest. Only a filter leaves an unfinished sweep out."""
    found: dict[str, Status] = {}
    limit = RECENT + 1 if wanted == NO_FILTER and not everything else 0
    for source in reversed(sources(Home.find())):
        found |= {status.id: status for status in source.statuses(limit)}
    ordered = sorted(
        filter(wanted.passes, found.values()), key=lambda one: (one.state != State.RUNNING, -one.created_at)
    )
    shown = [
        status
        for position, status in enumerate(ordered)
        if everything or position < RECENT or status.state not in ENDED or status.recurs_at or status.quarantined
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


def _find(sweep_id: str) -> Found:
    return patiently(lambda: find_study(sweep_id))


def current(ids: list[str]) -> list[Status]:
    return [_find(sweep_id).statuses[0] for sweep_id in ids]


def _has_stopped(sweep_id: str) -> bool:
    source, (status,) = _find(sweep_id)
    # Only a daemon can carry a paused sweep on while we wait.
    stranded = status.state == State.PAUSED and (status.overdue or not isinstance(source, Remote))
    return status.state in ENDED or stranded


def wait(ids: list[str], timeout_s: float | None) -> bool:
    """Block until every sweep has ended, or is paused for good. False if the time ran out first."""
    deadline_s = time.monotonic() + (math.inf if timeout_s is None else timeout_s)
    for sweep_id in ids:
        while not _has_stopped(sweep_id):
            if time.monotonic() > deadline_s:
                return False
            time.sleep(POLL_S)
    return True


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
