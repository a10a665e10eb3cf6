"""The spool: who runs what, and how. It authorises; the database only records."""

import contextlib
import fcntl
import json
import os
import re
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from orchestrator.errors import SweepctlError
from orchestrator.gpu.journal import journalled_uuids
from orchestrator.paths import Home, sync_to_disk, write_durably
from orchestrator.records import ACTIVE, State, Sweep
from orchestrator.status import Status
from orchestrator.store.tickets import Ticket

WATCHING = "watch"
"""The lock that the daemon holds while the node's energy goes into its account."""
DAEMON = "daemon"
"""The name of the claim that a running daemon holds. A foreground sweep's claim is named by its id."""
REQUESTS = (State.CANCELLED, State.PAUSED)
DAEMON_AWAY = "the daemon is not running"


def interrupted(sweep_id: str) -> str:
    return f"interrupted; `sweepctl resume {sweep_id}` continues"


class DamagedError(SweepctlError):
    """A spool file cannot be read."""


def damaged_status(sweep: Sweep, error: DamagedError) -> Status:
    status = Status.of(sweep)
    if status.state not in (State.DONE, State.CANCELLED):
        status.state, status.reason = State.FAILED, str(error)
    return status


class Spool:
    def __init__(self, home: Home) -> None:
        self._home = home

    @property
    def place(self) -> str:
        """What tells this spool from every other that shares its database."""
        return f"{socket.gethostname()}:{self._home.root}"

    def _path(self, sweep_id: str) -> Path:
        return self._home.root / "spool" / f"{sweep_id}.json"

    def save(self, ticket: Ticket) -> None:
        data = ticket.to_json()
        if ticket.foreground:
            data["identity"]["env"] = {}  # whoever resumes it brings their own
        self._home.private("spool")
        write_durably(self._path(ticket.id), data)
        for request in filter(ticket.heeds, REQUESTS):
            self.withdraw(ticket.id, request)

    def load(self, sweep_id: str) -> Ticket | None:
        """None if the sweep is not this home's, or its spool is closed to this user."""
        if not re.fullmatch(r"s[0-9a-f]{10}", sweep_id):
            return None
        path = self._path(sweep_id)
        try:
            return self._with_request(Ticket.from_json(json.loads(path.read_text())))
        except OSError:
            return None
        except (ValueError, TypeError, LookupError, AttributeError):
            raise DamagedError(
                f"The spool file {path} is damaged, so {sweep_id} cannot go on. Its finished runs are kept. "
                "Put the file back from a backup and resume, or delete it and submit the sweep anew."
            ) from None

    def _with_request(self, ticket: Ticket) -> Ticket:
        """A pause or a cancellation holds although nobody could record it, as on a full disk, or lived to."""
        request = self.requested(ticket.id)
        if ticket.foreground and ticket.wanted and ticket.wanted.state == State.CANCELLED:
            request = State.CANCELLED
        if request is None or self.claimed(ticket.id):
            return ticket
        ticket.wanted, ticket.mirrored = None, False
        if request == State.CANCELLED:
            ticket.recurs_at = None
        if not ticket.heeds(request):
            ticket.state, ticket.reason = request, None
            ticket.ended_at = time.time() if request == State.CANCELLED else None
        return ticket

    def remove(self, sweep_id: str) -> None:
        self._path(sweep_id).unlink(missing_ok=True)

    def ids(self) -> list[str]:
        return [path.stem for path in self._home.private("spool").glob("s*.json")]

    def readable(self) -> Iterator[Ticket]:
        for sweep_id in self.ids():
            with contextlib.suppress(DamagedError):
                if ticket := self.load(sweep_id):
                    yield ticket

    def claim(self, name: str) -> IO[str] | None:
        """Take a lock that lasts as long as the returned file and this process. None if someone holds it."""
        file = (self._home.private("live") / f"{name}.lock").open("a")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file

    def claimed(self, name: str) -> bool:
        with (
            contextlib.suppress(FileNotFoundError, PermissionError),
            (self._home.root / "live" / f"{name}.lock").open() as file,
        ):
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _request_file(self, sweep_id: str, state: State) -> Path:
        return self._path(sweep_id).with_suffix(f".{state}")

    def request(self, sweep_id: str, state: State) -> None:
        """Ask whoever supervises a sweep, now or later, to pause or cancel it. An empty file fits on a full disk."""
        self._request_file(sweep_id, state).touch(mode=0o600)
        sync_to_disk(self._home.private("spool"))

    def requested(self, sweep_id: str) -> State | None:
        return next((state for state in REQUESTS if os.path.exists(self._request_file(sweep_id, state))), None)

    def withdraw(self, sweep_id: str, state: State) -> None:
        self._request_file(sweep_id, state).unlink(missing_ok=True)

    def status_file(self, sweep_id: str) -> Path:
        """Where a foreground sweep tells other terminals what it is doing."""
        return self._home.private("live") / f"{sweep_id}.status"

    def in_foreground(self) -> Iterator[Ticket]:
        """The sweeps that some `run` is supervising."""
        pattern = self.status_file("*")
        for sweep_id in (path.stem for path in pattern.parent.glob(pattern.name)):
            with contextlib.suppress(DamagedError):
                if self.claimed(sweep_id) and (ticket := self.load(sweep_id)):
                    yield ticket

    def status_from_outside(self, ticket: Ticket) -> Status:
        """How a sweep stands that this process does not supervise."""
        status = ticket.status()
        if ticket.unrestored:
            journalled = journalled_uuids()
            still_changed = {uuid: why for uuid, why in ticket.unrestored.items() if uuid in journalled}
            status.reason, status.quarantined = ticket.reason_with(still_changed), list(still_changed)
        if ticket.state not in ACTIVE:
            return status
        if not ticket.foreground:
            if not self.claimed(DAEMON):
                status.state, status.reason, status.waiting_s = State.WAITING, DAEMON_AWAY, None
        elif not self.claimed(ticket.id):
            status.state, status.reason, status.waiting_s = State.PAUSED, interrupted(ticket.id), None
        else:
            with contextlib.suppress(OSError, ValueError, TypeError):
                status = Status.from_json(json.loads(self.status_file(ticket.id).read_text()))
        return status
