"""The tickets in a supervisor's care. A change counts at once; the spool and the database follow when they can."""

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from orchestrator.errors import SweepctlError, UnavailableError
from orchestrator.records import ENDED, without_output
from orchestrator.scheduler.spool import ACTIVE, Spool, Ticket
from orchestrator.spec.model import Spec
from orchestrator.store.store import Store

T = TypeVar("T")
log = logging.getLogger("sweepctl")


@dataclass
class Live:
    """What a running sweep is doing. None of it is stored."""

    point: str | None = None
    power_w: deque[float] = field(default_factory=lambda: deque(maxlen=40))
    took_s: deque[float] = field(default_factory=lambda: deque(maxlen=200))


class Queue:
    def __init__(self, spool: Spool, store: Store) -> None:
        self.spool, self.store = spool, store
        self.tickets: dict[str, Ticket] = {}
        self.live: dict[str, Live] = {}
        self.database_problem: str | None = None
        self._behind: dict[str, bool] = {}
        """Sweeps whose state the database lacks, and whether the spool lacks it too."""
        self._readers = ThreadPoolExecutor(4, thread_name_prefix="database")
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="mirror")
        self._flushing = asyncio.Lock()

    async def ask(self, call: Callable[..., T], *arguments: Any, patience_s: float = 30.0) -> T:
        """Use the database without holding up the event loop."""
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._readers.submit(call, *arguments)), patience_s)
        except TimeoutError:
            raise UnavailableError(
                f"The database {self.store.database} did not answer within {patience_s:g} s."
            ) from None

    def adopt(self, ticket: Ticket) -> None:
        self.tickets[ticket.id] = ticket
        if not ticket.mirrored:
            self._behind[ticket.id] = True

    async def add(self, tickets: list[Ticket]) -> None:
        """All of them or none."""
        records = [ticket.record(Spec.model_validate(ticket.spec).for_the_record()) for ticket in tickets]
        await self.ask(self.store.add_sweeps, records)
        try:
            for ticket in tickets:
                self.spool.save(ticket)
        except OSError as error:
            for ticket in tickets:
                self.spool.remove(ticket.id)
                with contextlib.suppress(SweepctlError):
                    await self.ask(
                        lambda t=ticket: self.store.update_sweep(t.id, state="failed", reason="never queued")
                    )
            raise UnavailableError(f"The sweep cannot be queued: {error.strerror}. Make room and try again.") from None
        for ticket in tickets:
            self.adopt(ticket)

    def find(self, sweep_id: str) -> Ticket | None:
        if sweep_id in self.tickets:
            return self.tickets[sweep_id]
        ticket = self.spool.load(sweep_id)
        return ticket and self.spool.settled_view(ticket)

    def change(self, ticket: Ticket, state: str, reason: str | None = None) -> None:
        if (ticket.state, ticket.reason) == (state, reason):
            return
        # Moving between queued and waiting is worked out afresh after a restart, so it needs no fsync.
        lasting = not {ticket.state, state} <= {"queued", "waiting"}
        ticket.state, ticket.reason = state, reason
        ticket.ended_at = time.time() if state in ENDED else None
        log.log(
            logging.INFO if lasting else logging.DEBUG,
            "%s %s%s",
            ticket.id,
            state,
            f": {without_output(reason)}" if reason else "",
        )
        self.touch(ticket, lasting)

    def touch(self, ticket: Ticket, lasting: bool = True) -> None:
        self.tickets[ticket.id], ticket.mirrored = ticket, False
        self._behind[ticket.id] = lasting or self._behind.get(ticket.id, False)
        if ticket.state in ("done", "cancelled") and not (ticket.hook_due or ticket.recurs_at):
            ticket.identity["env"] = {}
            (ticket.spec.get("workload") or {})["env"] = {}
        if lasting:
            try:
                self.spool.save(ticket)
            except OSError as error:
                log.warning("%s: cannot write its state to the spool: %s", ticket.id, error.strerror)

    async def flush(self) -> None:
        """Bring the database up to date, and forget the tickets that need no more care."""
        async with self._flushing:
            while self._behind:
                sweep_id = next(iter(self._behind))
                ticket, lasting = self.tickets[sweep_id], self._behind.pop(sweep_id)
                changes = {name: getattr(ticket, name) for name in ("state", "ended_at", "runs_planned", "provenance")}
                changes["reason"] = without_output(ticket.reason)
                try:
                    await asyncio.wrap_future(self._writer.submit(self.store.update_sweep, sweep_id, **changes))
                    ticket.mirrored, self.database_problem = sweep_id not in self._behind, None
                    if lasting:
                        self.spool.save(ticket)
                except (SweepctlError, OSError) as error:
                    self._behind[sweep_id], self.database_problem = True, str(error)
                    return
                if ticket.mirrored and not needs_care(ticket) and not ticket.foreground:
                    self.tickets.pop(sweep_id, None)

    def status(self, ticket: Ticket) -> dict[str, Any]:
        live = self.live.get(ticket.id) or Live()
        left = max(0, ticket.runs_planned - ticket.runs_done)
        return ticket.record().status() | {
            "point": live.point,
            "power_w": list(live.power_w),
            "time_left_s": left * sum(live.took_s) / len(live.took_s) if live.took_s else None,
            "recurs_at": ticket.recurs_at,
        }


def needs_care(ticket: Ticket) -> bool:
    return ticket.state in (*ACTIVE, "paused") or ticket.hook_due or bool(ticket.recurs_at) or not ticket.mirrored
