"""Where results come from: the daemon's socket, or a database that this user can open."""

import contextlib
import os
import tomllib
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol

from orchestrator.daemon import files
from orchestrator.daemon.client import Client
from orchestrator.errors import NotFoundError, UnavailableError
from orchestrator.paths import Home
from orchestrator.records import Run, Sample, Sweep
from orchestrator.scheduler.spool import ACTIVE, Spool
from orchestrator.textfile import decode

if TYPE_CHECKING:
    from orchestrator.store.store import Store

Status = dict[str, Any]


class Source(Protocol):
    def statuses(self, limit: int) -> list[Status]: ...
    def status(self, reference: str) -> Status: ...
    def sweep(self, sweep_id: str) -> Sweep: ...
    def runs(self, sweep_id: str) -> Iterator[Run]: ...
    def samples(self, run_id: int) -> Iterator[Sample]: ...
    def log(self, sweep_id: str, offset: int) -> dict[str, Any]: ...
    def output(self, sweep_id: str, name: str) -> Any: ...


class Remote:
    def __init__(self, client: Client) -> None:
        self.client = client

    def statuses(self, limit: int) -> list[Status]:
        return self.client.call("sweeps", limit=limit)

    def status(self, reference: str) -> Status:
        return self.client.call("sweeps", reference)

    def sweep(self, sweep_id: str) -> Sweep:
        return Sweep(**self.client.call("sweeps", sweep_id, "record"))

    def runs(self, sweep_id: str) -> Iterator[Run]:
        after = 0
        while page := self.client.call("sweeps", sweep_id, "runs", after=after):
            yield from (Run(**run) for run in page)
            after = page[-1]["id"]

    def samples(self, run_id: int) -> Iterator[Sample]:
        gpu, t_us = -1, 0
        while page := self.client.call("runs", run_id, "samples", gpu=gpu, t_us=t_us):
            yield from map(Sample._make, page)
            gpu, t_us = page[-1][:2]

    def log(self, sweep_id: str, offset: int) -> dict[str, Any]:
        return self.client.call("sweeps", sweep_id, "log", offset=offset)

    def output(self, sweep_id: str, name: str) -> Any:
        return self.client.call("sweeps", sweep_id, "outputs", name)


class Local:
    def __init__(self, home: Home) -> None:
        self.home, self.spool = home, Spool(home)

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
    def store(self) -> "Store":
        from orchestrator.store.database import database_url
        from orchestrator.store.store import Store

        return Store(database_url(self.home, self._configured_url))

    def _current(self, sweep: Sweep) -> Sweep:
        """The spool knows a state before the database does."""
        if ticket := self.spool.load(sweep.id):
            self.spool.settled_view(ticket)
            sweep.state, sweep.reason = ticket.state, ticket.reason
        return sweep

    def statuses(self, limit: int) -> list[Status]:
        sweeps = self.store.sweeps(limit or None) if self.exists else []
        return [(self._current(sweep) if sweep.state in ACTIVE else sweep).status() for sweep in sweeps]

    def status(self, reference: str) -> Status:
        if not self.exists:
            raise NotFoundError(f"There is no sweep {reference!r}: none has been run under {self.home.root}.")
        try:
            return self.sweep(reference).status()
        except UnavailableError:
            if not (known := [ticket for ticket in self.spool if reference in (ticket.id, ticket.name)]):
                raise
        return self._current(max(known, key=lambda ticket: ticket.created_at).record()).status()

    def sweep(self, sweep_id: str) -> Sweep:
        return self._current(self.store.sweep(sweep_id))

    def runs(self, sweep_id: str) -> Iterator[Run]:
        return self.store.runs(sweep_id)

    def samples(self, run_id: int) -> Iterator[Sample]:
        return self.store.samples(run_id)

    def log(self, sweep_id: str, offset: int) -> dict[str, Any]:
        return files.read_log(self.home, sweep_id, offset)

    def output(self, sweep_id: str, name: str) -> Any:
        return files.read_output(self.home, sweep_id, name)


def sources(home: Home) -> list[Source]:
    """The daemon if one answers, and this user's own results if they are not the daemon's."""
    local, client = Local(home), Client.find(home)
    if client is None:
        return [local]
    return [Remote(client), local] if client.path != home.socket and local.exists else [Remote(client)]


def locate(reference: str, home: Home | None = None) -> tuple[Source, Status]:
    """The sweep with this id, or the newest of this name, and the source that has it."""
    found, missing = [], NotFoundError("Name a sweep by its id or name. `sweepctl status` lists them.")
    home = home or Home.find()
    for source in sources(home) if reference else ():
        try:
            found.append((source, source.status(reference)))
        except NotFoundError as error:
            missing = error
    if not found:
        raise NotFoundError(f"{missing}{home.sudo_hint}")
    return max(found, key=lambda pair: (pair[1]["id"] == reference, pair[1]["created_at"]))
