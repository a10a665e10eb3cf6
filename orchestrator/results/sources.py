"""Where results come from: the daemon's socket, or a database that this user can open."""

import contextlib
import os
import tomllib
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from orchestrator import studies
from orchestrator.daemon import files
from orchestrator.daemon.client import Client
from orchestrator.daemon.files import LogChunk
from orchestrator.errors import NotFoundError, SweepctlWarning, UnavailableError
from orchestrator.lease.records import LeaseRecord
from orchestrator.paths import Home
from orchestrator.records import Run, Sample, State, Sweep
from orchestrator.status import Status
from orchestrator.store import packed
from orchestrator.textfile import decode
from orchestrator.users import caller_name

if TYPE_CHECKING:
    from orchestrator.scheduler.spool import Spool
    from orchestrator.store.store import Store


class Source(Protocol):
    def statuses(self, limit: int) -> list[Status]:
        """The last `limit` sweeps, or with 0 all, and every unfinished one."""

    def study(self, reference: str) -> list[Status]:
        """The sweeps that an id or a name means, oldest first."""

    def sweep(self, sweep_id: str) -> Sweep: ...
    def runs(self, sweep_id: str) -> Iterator[Run]: ...
    def records(self, sweep_ids: Sequence[str]) -> list[Sweep]:
        """Those of up to `packed.MOST_SWEEPS` that exist, as the database has them."""

    def runs_of(self, sweep_ids: Sequence[str]) -> Iterator[tuple[str, Run]]:
        """The runs of up to `packed.MOST_SWEEPS`, each with its sweep's id."""

    def samples(self, run_id: int) -> Iterator[Sample]: ...
    def log(self, sweep_id: str, offset: int) -> LogChunk: ...
    def output(self, sweep_id: str, name: str) -> Any: ...


def _pages(page_after: Callable[[int], list[tuple[str, Run]]], full: int = 1) -> Iterator[tuple[str, Run]]:
    """A page of under `full` runs is the last."""
    after = 0
    while page := page_after(after):
        after = page[-1][1].id or 0
        yield from page
        if len(page) < full:
            return


class Remote:
    def __init__(self, client: Client) -> None:
        self.client = client

    def statuses(self, limit: int) -> list[Status]:
        try:
            found = self.client.call("sweeps", limit=limit, whole=1)
        except UnavailableError as error:
            if not (found := self.client.call("sweeps", limit=limit)):
                raise
            warnings.warn(f"Only the daemon's queue is listed. {error}", SweepctlWarning, stacklevel=2)
        return [Status.from_json(status) for status in found]

    def study(self, reference: str) -> list[Status]:
        try:
            found = self.client.call("sweeps", reference, "study", user=caller_name())
        except NotFoundError:  # a daemon of release 0.1 that has not been restarted yet lacks this route
            found = [self.client.call("sweeps", reference)]
        return [Status.from_json(status) for status in found]

    def sweep(self, sweep_id: str) -> Sweep:
        return Sweep(**self.client.call("sweeps", sweep_id, "record"))

    def runs(self, sweep_id: str) -> Iterator[Run]:
        return (run for _, run in self.runs_of([sweep_id]))

    def records(self, sweep_ids: Sequence[str]) -> list[Sweep]:
        try:
            return [Sweep(**record) for record in self.client.call("records", body={"sweeps": sweep_ids})]
        except NotFoundError:  # a daemon of release 0.1
            return list(map(self.sweep, sweep_ids))

    def _packed_page(self, sweep_ids: Sequence[str], after: int) -> list[tuple[str, Run]]:
        page = self.client.call("runs", body={"sweeps": sweep_ids, "after": after})
        return packed.unpack(page["rows"], page["fields"])

    def _plain_page(self, sweep_id: str, after: int) -> list[tuple[str, Run]]:
        return [(sweep_id, Run(**run)) for run in self.client.call("sweeps", sweep_id, "runs", after=after)]

    def runs_of(self, sweep_ids: Sequence[str]) -> Iterator[tuple[str, Run]]:
        try:
            yield from _pages(partial(self._packed_page, sweep_ids))
        except NotFoundError:  # a daemon of release 0.1
            for sweep_id in sweep_ids:
                yield from _pages(partial(self._plain_page, sweep_id))

    def samples(self, run_id: int) -> Iterator[Sample]:
        gpu, t_us = -1, 0
        while page := self.client.call("runs", run_id, "samples", gpu=gpu, t_us=t_us):
            yield from map(Sample._make, page)
            gpu, t_us = page[-1][:2]

    def log(self, sweep_id: str, offset: int) -> LogChunk:
        return LogChunk(**self.client.call("sweeps", sweep_id, "log", offset=offset))

    def output(self, sweep_id: str, name: str) -> Any:
        return self.client.call("sweeps", sweep_id, "outputs", name)


class Local:
    def __init__(self, home: Home) -> None:
        self.home = home

    @cached_property
    def _configured_url(self) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            return tomllib.loads(decode(self.home.config.read_bytes())).get("database_url")
        return None

    @property
    def exists(self) -> bool:
        named = os.environ.get("SWEEPCTL_DATABASE_URL") or self._configured_url
        return bool(named) or os.access(self.home.database, os.R_OK)

    @cached_property
    def spool(self) -> "Spool":
        from orchestrator.scheduler.spool import Spool

        return Spool(self.home)

    @cached_property
    def store(self) -> "Store":
        from orchestrator.store.database import database_url
        from orchestrator.store.store import Store

        return Store(database_url(self.home, self._configured_url))

    def _status(self, sweep: Sweep) -> Status:
        """The spool knows a state before the database does, and the database counts the runs."""
        from orchestrator.scheduler.spool import DamagedError, damaged_status

        try:
            ticket = self.spool.load(sweep.id)
        except DamagedError as error:
            return damaged_status(sweep, error)
        if ticket is None:
            return Status.of(sweep)
        status = self.spool.status_from_outside(ticket)
        status.take_recorded(sweep)
        return status

    def statuses(self, limit: int) -> list[Status]:
        sweeps = self.store.sweeps(limit or None) if self.exists else []
        return [Status.of(sweep) if sweep.state == State.DONE else self._status(sweep) for sweep in sweeps]

    def study(self, reference: str) -> list[Status]:
        if not self.exists:
            raise NotFoundError(f"There is no sweep {reference!r}: none has been run under {self.home.root}.")
        from orchestrator.store import lookup

        try:
            sweeps = lookup.find(self.store, reference, caller_name())
        except UnavailableError:
            sweeps = studies.resolve((ticket.record() for ticket in self.spool.readable()), reference, caller_name())
            if not sweeps:
                raise
        return [self._status(sweep) for sweep in sweeps]

    def sweep(self, sweep_id: str) -> Sweep:
        sweep = self.store.sweep(sweep_id)
        status = self._status(sweep)
        sweep.state, sweep.reason = status.state, status.reason
        return sweep

    def runs(self, sweep_id: str) -> Iterator[Run]:
        return (run for _, run in self.runs_of([sweep_id]))

    def records(self, sweep_ids: Sequence[str]) -> list[Sweep]:
        return self.store.records(sweep_ids)

    def runs_of(self, sweep_ids: Sequence[str]) -> Iterator[tuple[str, Run]]:
        return _pages(lambda after: packed.unpack(self.store.packed_runs(sweep_ids, after)), packed.PAGE)

    def samples(self, run_id: int) -> Iterator[Sample]:
        return self.store.samples(run_id)

    def log(self, sweep_id: str, offset: int) -> LogChunk:
        return files.read_log(self.home, sweep_id, offset)

    def output(self, sweep_id: str, name: str) -> Any:
        return files.read_output(self.home, sweep_id, name)


def sources(home: Home) -> list[Source]:
    """The daemon if one answers, and this user's own results if they are not the daemon's."""
    local, client = Local(home), Client.find(home)
    if client is None:
        return [local]
    return [Remote(client), local] if client.path != home.socket and local.exists else [Remote(client)]


class Found(NamedTuple):
    source: Source
    statuses: list[Status]


def _lookup(reference: str, home: Home) -> Found:
    caller = caller_name()
    candidates, missing = [], NotFoundError("Name a sweep by its id or name. `sweepctl status` lists them.")
    for source in sources(home) if reference else ():
        try:
            candidates.append(Found(source, source.study(reference)))
        except NotFoundError as error:
            missing = error
    if not candidates:
        raise NotFoundError(f"{missing}{home.sudo_hint}")

    def rank(found: Found) -> tuple[bool, bool, bool, float]:
        newest = found.statuses[-1]
        return newest.id == reference, newest.name == reference, newest.owner == caller, newest.created_at

    return max(candidates, key=rank)


def is_anothers_name(reference: str, found: Status | LeaseRecord) -> bool:
    return found.name == reference != found.id and found.owner not in (caller_name(), None)


def find_study(reference: str, home: Home | None = None) -> Found:
    """What an id or a name means, by the rule of `studies.resolve`. It warns if that is someone else's study."""
    found = _lookup(reference, home or Home.find())
    if is_anothers_name(reference, newest := found.statuses[-1]):
        warnings.warn(
            f"You have no sweep named {reference!r}; this is {newest.owner}'s.", SweepctlWarning, stacklevel=2
        )
    return found


def check_is_meant(reference: str, found: Status | LeaseRecord) -> None:
    """Anyone can take any name, and their answer may be for quite another job."""
    if is_anothers_name(reference, found):
        raise NotFoundError(
            f"--best: you have nothing named {reference!r}. To apply {found.owner}'s, give its id: {found.id}."
        )


def study_to_apply(reference: str) -> Found:
    found = _lookup(reference, Home.find())
    check_is_meant(reference, found.statuses[-1])
    return found
