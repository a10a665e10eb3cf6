"""The spool: who runs what, and how. It authorises; the database only records."""

import contextlib
import fcntl
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import IO, Any

from orchestrator.paths import Home, write_durably
from orchestrator.records import Sweep

ACTIVE = ("queued", "waiting", "running")
OVERDUE = "its stop_by time has passed"


@dataclass
class Ticket:
    id: str
    name: str
    spec: dict[str, Any]
    gpus: list[dict[str, Any]]
    seed: int
    identity: dict[str, Any]
    """Its environment is kept only for the daemon's sweeps, and only until they cannot run again."""
    owner: str
    created_at: float
    runs_planned: int
    foreground: bool
    simulate: str | None = None
    state: str = "queued"
    reason: str | None = None
    runs_done: int = 0
    ended_at: float | None = None
    start_at: float | None = None
    stop_by: float | None = None
    recurs_at: float | None = None
    forgiven_before: float = 0.0
    tied_to: list[float] | None = None
    """The pid and start time of a process without which the sweep pauses."""
    hook_due: bool = False
    mirrored: bool = True
    """Whether the database has the state that is here."""
    provenance: dict[str, Any] = field(default_factory=dict)

    @property
    def uuids(self) -> list[str]:
        return [gpu["uuid"] for gpu in self.gpus]

    @property
    def schedule(self) -> dict[str, Any]:
        return self.spec["schedule"]

    def record(self, spec: dict[str, Any] | None = None) -> Sweep:
        """The sweep as the database should have it."""
        shared = {f.name: getattr(self, f.name) for f in fields(Sweep) if hasattr(self, f.name) and f.name != "spec"}
        gpu_name = " + ".join(gpu["name"] for gpu in self.gpus)
        first, host = self.gpus[0], self.provenance.get("host")
        return Sweep(
            **shared,
            origin=first["origin"],
            host=host,
            gpu_uuid=",".join(self.uuids),
            gpu_name=gpu_name,
            driver=first["driver"],
            spec=spec or {},
        )


class Spool:
    def __init__(self, home: Home) -> None:
        self._home = home

    def save(self, ticket: Ticket) -> None:
        secret: dict[str, Any] = {"identity": ticket.identity | {"env": {}}} if ticket.foreground else {}
        write_durably(self._home.private("spool") / f"{ticket.id}.json", vars(ticket) | secret)

    def load(self, sweep_id: str) -> Ticket | None:
        if not re.fullmatch(r"s[0-9a-f]{10}", sweep_id):
            return None
        try:
            return Ticket(**json.loads((self._home.root / "spool" / f"{sweep_id}.json").read_text()))
        except (OSError, ValueError, TypeError):
            return None

    def remove(self, sweep_id: str) -> None:
        (self._home.root / "spool" / f"{sweep_id}.json").unlink(missing_ok=True)

    def __iter__(self) -> Iterator[Ticket]:
        return filter(None, (self.load(path.stem) for path in self._home.private("spool").glob("*.json")))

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
        """Whether a foreground command is supervising this sweep, or for "daemon", whether one is running."""
        with (
            contextlib.suppress(FileNotFoundError, PermissionError),
            (self._home.root / "live" / f"{name}.lock").open() as file,
        ):
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def request_file(self, sweep_id: str) -> Path:
        """Where another terminal asks a foreground sweep to pause or cancel."""
        return self._home.private("live") / f"{sweep_id}.request"

    def settled_view(self, ticket: Ticket) -> Ticket:
        """A ticket as it really stands: a sweep whose supervisor was killed is not running."""
        if ticket.state in ACTIVE and not self.claimed(ticket.id if ticket.foreground else "daemon"):
            ticket.state = "paused" if ticket.foreground else "waiting"
            ticket.reason = (
                f"interrupted; `sweepctl resume {ticket.id}` continues"
                if ticket.foreground
                else "the daemon is not running"
            )
        return ticket
