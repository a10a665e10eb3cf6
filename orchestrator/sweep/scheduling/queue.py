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

from orchestrator.errors import RejectedError, SweepctlError, UnavailableError
from orchestrator.paths import Home
from orchestrator.records import ENDED, State, without_output
from orchestrator.status import Status
from orchestrator.store.archive import Archive
from orchestrator.store.maintenance import DeletionGuard
from orchestrator.store.spool import DamagedError
from orchestrator.store.store import Store
from orchestrator.store.tickets import Ticket
from orchestrator.sweep.messages import WaitingForJob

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
    activity: WaitingForJob | None = None
    unresponsive: bool = False

    def fall_silent(self) -> None:
        self.unresponsive = True


class Turn(NamedTuple):
    number: int
    reason: str | None
    """What has its GPU, or is ahead of it."""


class Queue(Archive):
    """A subclass says, in `flush`, who is told of the changes."""

    def __init__(self, home: Home) -> None:
        super().__init__(home)
        self.live: dict[str, Live] = {}
        self.turns: dict[str, Turn] = {}
        """Of the sweeps that wait, as of the supervisor's last look. None of it is stored."""
        self.incidents: deque[str] = deque(maxlen=20)
        """What went wrong with the files that keep sweeps, for `ping` and `doctor` to report."""
        self._behind: dict[str, bool] = {}
        """Sweeps whose state the database lacks, and whether the spool must learn when it has it."""
        self._readers = ThreadPoolExecutor(4, thread_name_prefix="database")
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="mirror")
        self._flushing = asyncio.Lock()

    async def ask(self, call: Callable[..., T], *arguments: Any, timeout_s: float = 30.0) -> T:
        """Use the database without holding up the event loop."""
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._readers.submit(call, *arguments)), timeout_s)
        except TimeoutError:
            raise UnavailableError(
                f"The database {self.store.database} did not answer within {timeout_s:g} s."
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

    async def add(self, tickets: list[Ticket]) -> None:
        """Take on new sweeps, all of them or none."""
        for ticket in tickets:
            self.adopt(ticket)

    async def count_runs(self, ticket: Ticket) -> None:
        """Give a ticket the count of its stored runs, if it may lack some."""

    def close(self) -> None:
        """After the last flush."""

    def save(self, ticket: Ticket) -> None:
        if ticket.id in self.tickets:
            self.touch(ticket)
        else:
            self.spool.save(ticket)

    def check_may_change(self, ticket: Ticket) -> None:
        """The supervisor that keeps this queue is the daemon, or has claimed its tickets."""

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


class RecordedQueue(Queue):
    """The queue of a supervisor that has the database."""

    def __init__(self, home: Home, store: Store) -> None:
        super().__init__(home)
        self.store, self._guard = store, DeletionGuard(store)

    @property
    def has_database(self) -> bool:
        return True

    async def count_runs(self, ticket: Ticket) -> None:
        with contextlib.suppress(UnavailableError):
            counted = await self.ask(self.store.runs_done, ticket.id)
            ticket.runs_done = counted or 0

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
        await super().add(tickets)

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
