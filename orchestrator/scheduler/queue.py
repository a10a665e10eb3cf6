"""The tickets in a supervisor's care. A change counts at once; the spool and the database follow when they can."""

import asyncio
import contextlib
import logging
import statistics
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from orchestrator.errors import SweepctlError, UnavailableError
from orchestrator.records import ENDED, State, without_output
from orchestrator.scheduler.lease_book import Book
from orchestrator.scheduler.spool import DamagedError, Spool
from orchestrator.scheduler.tickets import Ticket
from orchestrator.status import Status
from orchestrator.store.database import RejectedError
from orchestrator.store.leases import put_lease
from orchestrator.store.maintenance import Guard
from orchestrator.store.store import Store
from orchestrator.sweep.messages import Activity

T = TypeVar("T")
log = logging.getLogger("sweepctl")
NOT_STARTED = {State.QUEUED, State.WAITING}
UNRESPONSIVE = (
    "the NVIDIA driver does not answer. The workload has been ended, and the GPU is put back as soon as it does"
)


@dataclass
class Live:
    """What a running sweep is doing. None of it is stored."""

    point: str | None = None
    power_w: deque[float] = field(default_factory=lambda: deque(maxlen=40))
    took_s: deque[float] = field(default_factory=lambda: deque(maxlen=200))
    activity: Activity | None = None
    unresponsive: bool = False

    def fall_silent(self) -> None:
        self.unresponsive = True


class Turn(NamedTuple):
    number: int
    reason: str | None
    """What has its GPU, or is ahead of it."""


class Queue:
    def __init__(self, spool: Spool, store: Store) -> None:
        self.spool, self.store = spool, store
        self.tickets: dict[str, Ticket] = {}
        self.live: dict[str, Live] = {}
        self.turns: dict[str, Turn] = {}
        """Of the sweeps that wait, as of the supervisor's last look. None of it is stored."""
        self.database_problem: str | None = None
        self.lease_problem: str | None = None
        self.incidents: deque[str] = deque(maxlen=20)
        """What went wrong with the files that keep sweeps, for `ping` and `doctor` to report."""
        self._behind: dict[str, bool] = {}
        """Sweeps whose state the database lacks, and whether the spool must learn when it has it."""
        self._readers = ThreadPoolExecutor(4, thread_name_prefix="database")
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="mirror")
        self._flushing = asyncio.Lock()
        self._guard = Guard(store)

    async def ask(self, call: Callable[..., T], *arguments: Any, patience_s: float = 30.0) -> T:
        """Use the database without holding up the event loop."""
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._readers.submit(call, *arguments)), patience_s)
        except TimeoutError:
            raise UnavailableError(
                f"The database {self.store.database} did not answer within {patience_s:g} s."
            ) from None

    async def write(self, call: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        return await asyncio.wrap_future(self._writer.submit(call, *arguments, **keywords))

    def report(self, incident: str) -> None:
        log.error("%s", incident)
        self.incidents.append(incident)

    def adopt(self, ticket: Ticket) -> None:
        self.tickets[ticket.id] = ticket
        if not ticket.mirrored:
            self._behind[ticket.id] = True

    async def adopt_spool(self, may_run: Callable[[Ticket], bool]) -> None:
        """Take on the sweeps that an earlier daemon left, and say which have been lost."""
        damaged = {}
        for sweep_id in self.spool.ids():
            try:
                ticket = self.spool.load(sweep_id)
            except DamagedError as error:
                self.report(str(error))
                damaged[sweep_id] = str(error)
                continue
            if ticket and ticket.needs_care and not ticket.foreground and may_run(ticket):
                self.adopt(ticket)
        with contextlib.suppress(UnavailableError):
            recorded = {sweep.id for sweep in await self.ask(self.store.sweeps, 0)}
            for sweep_id in damaged.keys() & recorded:
                await self.write(self.store.update_sweep, sweep_id, state=State.FAILED, reason=damaged[sweep_id])
            missing = [t for t in self.tickets.values() if t.unfinished and t.mirrored and t.id not in recorded]
            if missing:
                self.report(
                    f"The database {self.store.database} had lost {len(missing)} unfinished sweeps. They are "
                    "entered again, and any runs that it lacks are measured again."
                )
                for ticket in missing:
                    self.touch(ticket)
                await self.flush()  # before the first request, which may ask for one of them by name

    async def add(self, tickets: list[Ticket]) -> None:
        """All of them or none."""
        await self.ask(self.store.add_sweeps, [ticket.record() for ticket in tickets])
        try:
            for ticket in tickets:
                self.spool.save(ticket)
        except OSError as error:
            for ticket in tickets:
                self.spool.remove(ticket.id)
                with contextlib.suppress(SweepctlError):
                    await self.write(self.store.update_sweep, ticket.id, state=State.FAILED, reason="never queued")
            raise UnavailableError(f"The sweep cannot be queued: {error.strerror}. Make room and try again.") from None
        for ticket in tickets:
            self.adopt(ticket)

    def find(self, sweep_id: str) -> Ticket | None:
        return self.tickets.get(sweep_id) or self.spool.load(sweep_id)

    def change(self, ticket: Ticket, state: State, reason: str | None = None) -> None:
        if (ticket.state, ticket.reason) == (state, reason):
            return
        # Moving between queued and waiting is worked out afresh after a restart, so it needs no fsync.
        lasting = not {ticket.state, state} <= NOT_STARTED
        if state != ticket.state:
            ticket.changed_at = time.time()
            ticket.ended_at = ticket.changed_at if state in ENDED else None
        ticket.state, ticket.reason = state, reason
        why = f": {without_output(reason)}" if reason else ""
        log.log(logging.INFO if lasting else logging.DEBUG, "%s %s%s", ticket.id, state, why)
        self.touch(ticket, lasting)

    def touch(self, ticket: Ticket, lasting: bool = True) -> None:
        """Note that a ticket has changed. A lasting change is on disk when this returns, if the disk allows."""
        self.tickets[ticket.id] = ticket
        ticket.mirrored = False
        self._behind[ticket.id] = lasting or self._behind.get(ticket.id, False)
        if ticket.state in (State.DONE, State.CANCELLED) and not (ticket.hook_due or ticket.recurs_at):
            ticket.forget_secrets()
        if lasting:
            try:
                self.spool.save(ticket)
            except OSError as error:
                log.warning("%s: cannot write its state to the spool: %s", ticket.id, error.strerror)

    async def flush(self) -> None:
        """Bring the database up to date, and forget the tickets that need no more care."""
        async with self._flushing:
            try:
                if await self.write(self._guard.check):
                    self.report(f"The database {self.store.database} was deleted while in use, and has been put back.")
                while self._behind:
                    await self._mirror(self.tickets[next(iter(self._behind))])
            except (SweepctlError, OSError) as error:
                self.database_problem = str(error)
            else:
                self.database_problem = None

    async def flush_leases(self, book: Book) -> None:
        if not book.pages:
            return
        try:
            await self.write(book.copy_to, lambda lease: put_lease(self.store.database, lease))
        except (SweepctlError, OSError) as error:
            self.lease_problem = f"The records of {len(book.pages)} leases are kept on this node for now. {error}"
        else:
            self.lease_problem = None

    async def record(self, ticket: Ticket) -> None:
        """Write a ticket's state to the database, and take its name and tags from there."""
        has_ended = ticket.state in ENDED
        was_deleted_if_missing = has_ended and ticket.end_recorded
        if labels := await self.write(self.store.put_state, ticket.record(), may_add=not was_deleted_if_missing):
            ticket.take_labels(labels)
        ticket.end_recorded = has_ended

    async def _mirror(self, ticket: Ticket) -> None:
        lasting = self._behind.pop(ticket.id)
        try:
            await self.record(ticket)
            ticket.mirrored = ticket.id not in self._behind
            if lasting:
                self.spool.save(ticket)
        except RejectedError as error:  # asking again would not help, and would hold up every other sweep
            self.report(f"{ticket.id}: {error}")
        except BaseException:
            self._behind[ticket.id] = True
            raise
        if not ticket.needs_care and (ticket.borrowed or not ticket.foreground):
            del self.tickets[ticket.id]

    def close(self) -> None:
        self._guard.close()

    def status(self, ticket: Ticket) -> Status:
        if ticket.id not in self.tickets:
            return self.spool.status_from_outside(ticket)
        status, live = ticket.status(), self.live.get(ticket.id)
        if ticket.state in NOT_STARTED and (turn := self.turns.get(ticket.id)):
            status.turn, status.reason = turn.number, status.reason or turn.reason
        if live is None:
            return status
        status.point = live.point
        status.power_w = list(live.power_w)
        if live.took_s:
            status.time_left_s = max(0, ticket.runs_planned - ticket.runs_done) * statistics.fmean(live.took_s)
            if within_s := ticket.spec["search"].get("within"):
                status.time_left_s = min(status.time_left_s, max(0.0, within_s - sum(live.took_s)))
        if live.activity and live.activity.what and ticket.state == State.RUNNING:
            status.waiting_for = live.activity.what
            status.waiting_s = time.time() - live.activity.since
            status.last_line = live.activity.last_line
        if ticket.wanted:
            status.stopping = ticket.wanted.state
        if live.unresponsive:
            status.state, status.reason, status.unresponsive = State.WAITING, UNRESPONSIVE, True
            status.waiting_for = status.waiting_s = status.last_line = None
        return status
