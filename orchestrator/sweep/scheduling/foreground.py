"""Supervising sweeps for a caller who waits for them."""

import asyncio
import contextlib
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

from orchestrator.errors import InputError, UnavailableError
from orchestrator.holds.keeper import HoldKeeper
from orchestrator.paths import Home, write_durably
from orchestrator.records import ACTIVE, State
from orchestrator.spec.policy import Site
from orchestrator.status import Status
from orchestrator.store.database import database_url
from orchestrator.store.store import Store
from orchestrator.store.tickets import Ticket
from orchestrator.sweep.scheduling.queue import RecordedQueue
from orchestrator.sweep.scheduling.supervisor import Supervisor

Show = Callable[[list[Status]], None]
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGTSTP)
TICK_S = 0.1
PUBLISH_PERIOD_S = 0.5
SUSPENDED = "suspended with Ctrl-Z; `fg` continues"


class Foreground:
    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor, self.queue, self.spool = supervisor, supervisor.queue, supervisor.queue.spool
        self.signal: int | None = None
        """The signal that interrupted it, if one did."""
        self._signals: deque[int] = deque()
        self._suspending: list[Ticket] = []
        self._published: dict[str, tuple[State, float]] = {}

    @classmethod
    def in_home(cls, home: Home, site: Site) -> "Foreground":
        url = database_url(home, site.config.database_url)
        HoldKeeper(home, site).publish()
        return cls(Supervisor(home, site, RecordedQueue(home, Store(url)), url))

    def run(self, tickets: list[Ticket], show: Show) -> None:
        """Start or resume sweeps, and return when none can go on."""
        self._supervise_claimed(tickets, self.supervisor.resume, show)

    def stop(self, tickets: list[Ticket], state: State) -> None:
        """Pause or cancel sweeps that nothing supervises."""
        self._supervise_claimed(tickets, lambda ticket: self.supervisor.stop_for_good(ticket, state), lambda _: None)

    def _claim(self, ticket: Ticket, claims: contextlib.ExitStack) -> None:
        try:
            claim = self.spool.claim(ticket.id)
        except OSError as error:
            raise UnavailableError(f"Cannot write {error.filename}: {error.strerror}. Set SWEEPCTL_HOME.") from None
        if claim is None:
            raise InputError(f"{ticket.label} is already running in another terminal.")
        claims.enter_context(claim)
        self.spool.withdraw(ticket.id, State.PAUSED)
        self.spool.status_file(ticket.id).unlink(missing_ok=True)
        claims.callback(self.spool.status_file(ticket.id).unlink, missing_ok=True)
        ticket.foreground, ticket.tied_to = True, None

    @contextlib.contextmanager
    def _noting_signals(self) -> Iterator[None]:
        previous = {}
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                # Under nohup, a hang-up is meant to be ignored.
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                    previous[number] = signal.signal(number, lambda received, _: self._signals.append(received))
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _supervise_claimed(self, tickets: list[Ticket], begin: Callable[[Ticket], None], show: Show) -> None:
        # The event loop gets a thread of its own, since the caller may be a notebook that is running one.
        with contextlib.ExitStack() as claims, self._noting_signals(), ThreadPoolExecutor(1) as thread:
            for ticket in tickets:
                self._claim(ticket, claims)
            supervising = thread.submit(asyncio.run, self._supervise(tickets, begin, show))
            while not supervising.done():  # Python runs signal handlers only in this thread, and only when it wakes
                with contextlib.suppress(TimeoutError):
                    supervising.exception(TICK_S)
            supervising.result()

    async def _supervise(self, tickets: list[Ticket], begin: Callable[[Ticket], None], show: Show) -> None:
        if new := [ticket for ticket in tickets if self.spool.load(ticket.id) is None]:
            await self.queue.add(new)
        for ticket in tickets:
            self.queue.adopt(ticket)
            await self.queue.count_runs(ticket)
            begin(ticket)
        self._take_signals(tickets)
        serving = asyncio.create_task(self.supervisor.serve())
        while not serving.done():
            self._take_signals(tickets)
            self._take_requests(tickets)
            statuses = [self.queue.status(ticket) for ticket in tickets]
            self._publish(statuses)
            with contextlib.suppress(OSError):  # a terminal that has gone must not end the sweep
                show(statuses)
            if self.supervisor.idle and self._suspending:
                await self._suspend()
            elif self.supervisor.idle:
                self.supervisor.shut_down()
            await asyncio.wait([serving], timeout=TICK_S)
        serving.result()

    def _take_signals(self, tickets: list[Ticket]) -> None:
        while self._signals:
            number = self._signals.popleft()
            if number != signal.SIGTSTP:
                self.signal = self.signal or number
                self._suspending = []
                self.supervisor.shut_down()
            elif self.signal is None:
                self._suspending = self._suspending or [ticket for ticket in tickets if ticket.state in ACTIVE]
                for ticket in self._suspending:
                    self.supervisor.stop(ticket, State.PAUSED, SUSPENDED)

    async def _suspend(self) -> None:
        """Ctrl-Z takes effect only now that the GPUs are back, since it may be days until `fg`."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(self.queue.flush()), 2)
        os.kill(os.getpid(), signal.SIGSTOP)
        suspended, self._suspending = self._suspending, []
        for ticket in suspended:
            if ticket.state == State.PAUSED and not ticket.overdue and not self.spool.requested(ticket.id):
                self.supervisor.resume(ticket)
        self._take_requests(suspended)

    def _take_requests(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            if (state := self.spool.requested(ticket.id)) and not ticket.heeds(state):
                self.supervisor.stop(ticket, state)

    def _publish(self, statuses: list[Status]) -> None:
        for status in statuses:
            state, due_s = self._published.get(status.id, (None, 0.0))
            if status.state in ACTIVE and (status.state != state or time.monotonic() >= due_s):
                self._published[status.id] = (status.state, time.monotonic() + PUBLISH_PERIOD_S)
                with contextlib.suppress(OSError):
                    write_durably(self.spool.status_file(status.id), status.to_json(), durable=False)
