"""A home's sweeps as the services see them: the spool's tickets and the database's records."""

import asyncio
import contextlib
import os
import tomllib
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from orchestrator.errors import InputError
from orchestrator.paths import Home
from orchestrator.status import Status
from orchestrator.store.spool import DAEMON, Spool
from orchestrator.store.tickets import Ticket
from orchestrator.textfile import decode_unicode

if TYPE_CHECKING:
    from orchestrator.store.store import Store

T = TypeVar("T")


class Archive:
    """This one reads and writes the disk at once. A supervisor's `Queue` adds the tickets that it has in memory."""

    def __init__(self, home: Home) -> None:
        self.home, self.spool = home, Spool(home)
        self.tickets: dict[str, Ticket] = {}
        """Those in this process's care, which are newer than their files."""
        self.database_problem: str | None = None
        self.user_locks: defaultdict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        """Each user makes one change at a time, so users take turns."""

    @cached_property
    def _configured_url(self) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            return tomllib.loads(decode_unicode(self.home.config.read_bytes())).get("database_url")
        return None

    @property
    def has_database(self) -> bool:
        """Readers ask first, so that they create none."""
        named = os.environ.get("SWEEPCTL_DATABASE_URL") or self._configured_url
        return bool(named) or os.access(self.home.database, os.R_OK)

    @cached_property
    def store(self) -> "Store":
        from orchestrator.store.database import database_url
        from orchestrator.store.store import Store

        return Store(database_url(self.home, self._configured_url))

    async def ask(self, call: Callable[..., T], *arguments: Any, timeout_s: float = 30.0) -> T:
        """Read the database. The time limit is for a process that has other work."""
        return call(*arguments)

    async def write(self, call: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        return call(*arguments, **keywords)

    async def flush(self) -> None:
        """Bring the database up to date with the tickets in this process's care."""

    def find(self, sweep_id: str) -> Ticket | None:
        return self.tickets.get(sweep_id) or self.spool.load(sweep_id)

    def status(self, ticket: Ticket) -> Status:
        return self.spool.status_from_outside(ticket)

    def save(self, ticket: Ticket) -> None:
        self.spool.save(ticket)

    def check_may_change(self, ticket: Ticket) -> None:
        """A daemon that does not answer yet, or any more, may still write its own tickets."""
        if (ticket.borrowed or not ticket.foreground) and self.spool.claimed(DAEMON):
            raise InputError("The daemon is starting or stopping. Try again in a moment.")


def own_store() -> "Store":
    return Archive(Home.find()).store
