"""Supervising sweeps from a terminal, with no daemon."""

import asyncio
import contextlib
import signal
from collections.abc import Callable
from typing import Any

from orchestrator.errors import InputError, UnavailableError
from orchestrator.gpu import probe
from orchestrator.paths import Home
from orchestrator.scheduler.queue import Queue
from orchestrator.scheduler.spool import ACTIVE, Spool, Ticket
from orchestrator.scheduler.supervisor import Supervisor
from orchestrator.spec.policy import Config
from orchestrator.store.database import database_url
from orchestrator.store.store import Store

Statuses = list[dict[str, Any]]
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)


class Foreground:
    def __init__(self, home: Home, config: Config) -> None:
        url = database_url(home, config.database_url)
        self.spool = Spool(home)
        self.queue = Queue(self.spool, Store(url))
        self.supervisor = Supervisor(home, config, self.queue, url)
        self.signal: int | None = None
        """The signal that interrupted it, if one did."""

    def _interrupt(self, number: int) -> None:
        self.signal = self.signal or number
        self.supervisor.shut_down()

    def _take_requests(self) -> None:
        for ticket in self.queue.tickets.values():
            with contextlib.suppress(OSError, InputError):
                path = self.spool.request_file(ticket.id)
                if (state := path.read_text()) in ("paused", "cancelled"):
                    path.unlink()
                    self.supervisor.stop(ticket, state, None)
            if ticket.state in ACTIVE and ticket.reason and "is quarantined" in ticket.reason:
                self.supervisor.stop(ticket, "failed", ticket.reason)

    async def _supervise(
        self, tickets: list[Ticket], begin: Callable[[Ticket], None], show: Callable[[Statuses], None]
    ) -> None:
        for number in SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup means it
                asyncio.get_running_loop().add_signal_handler(number, self._interrupt, number)
        if new := [ticket for ticket in tickets if self.spool.load(ticket.id) is None]:
            await self.queue.add(new)
        for ticket in tickets:
            self.queue.adopt(ticket)
            begin(ticket)
        if self.signal:
            self.supervisor.shut_down()
        cycling = asyncio.create_task(self.supervisor.serve())
        while not cycling.done():
            self._take_requests()
            with contextlib.suppress(OSError):  # a terminal that has gone must not end the sweep
                show([self.queue.status(ticket) for ticket in tickets])
            if self.supervisor.idle:
                self.supervisor.shut_down()
            await asyncio.wait([cycling], timeout=0.1)
        cycling.result()

    def _with_claims(
        self, tickets: list[Ticket], begin: Callable[[Ticket], None], show: Callable[[Statuses], None]
    ) -> None:
        with contextlib.ExitStack() as stack:
            for ticket in tickets:
                try:
                    claim = self.spool.claim(ticket.id)
                    self.spool.request_file(ticket.id).unlink(missing_ok=True)
                except OSError as error:
                    raise UnavailableError(
                        f"Cannot write {error.filename}: {error.strerror}. Set SWEEPCTL_HOME."
                    ) from None
                if claim is None:
                    raise InputError(f"{ticket.name} ({ticket.id}) is already running in another terminal.")
                stack.enter_context(claim)
                ticket.foreground, ticket.tied_to = True, None
            asyncio.run(self._supervise(tickets, begin, show))

    def run(self, tickets: list[Ticket], show: Callable[[Statuses], None]) -> None:
        """Start or resume sweeps, and return when none can go on."""
        self._with_claims(tickets, self.supervisor.resume, show)

    def stop(self, ticket: Ticket, state: str) -> None:
        """Pause or cancel a sweep that nothing supervises, putting back whatever its death left changed."""
        was_active = self.spool.load(ticket.id)
        self._with_claims([ticket], lambda ticket: self.supervisor.stop(ticket, state, None), lambda _: None)
        for uuid in ticket.uuids if was_active and was_active.state in ACTIVE and not ticket.simulate else ():
            report = probe.restore(uuid)
            if report["state"] == "failed":
                self.supervisor.quarantine[uuid] = report["message"]
