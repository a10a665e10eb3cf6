"""Sweeps that run in their owner's own shell, on the daemon's setters and store.

The daemon plans and admits such a sweep like any other, and keeps its ticket as a foreground one. While the owner's
process reports, the daemon stands in for it: it holds the sweep's claim and publishes its status.
"""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import IO

import psutil
from aiohttp import web

from orchestrator import processes
from orchestrator.daemon.borrowed_reports import Report, Standing
from orchestrator.daemon.controls import Controls
from orchestrator.daemon.peers import Peer
from orchestrator.daemon.requests import Context, body_of, peer_of
from orchestrator.daemon.surveys import Surveys
from orchestrator.daemon.views import Views
from orchestrator.errors import DeniedError, InputError, UnavailableError, no_such_sweep
from orchestrator.paths import write_durably
from orchestrator.records import ACTIVE, COUNTED, ENDED, Json
from orchestrator.scheduler import admission, gate
from orchestrator.scheduler.supervisor import Supervisor
from orchestrator.scheduler.tickets import BORROWED, Ticket, Tie
from orchestrator.scheduler.transitions import FINAL
from orchestrator.sweep.channel import Channel

LOOK_S = 0.25
SILENCE_S = 30.0
"""A borrower reports twice a second. One that is silent this long counts as gone, until it reports again."""
DEAF_S = 2.0
"""After this long, the daemon carries out for it what it has been asked to do."""
MOST_PER_USER = 64


@dataclass
class _Attendance:
    ticket: Ticket
    claim: IO[str]
    pid: int
    process: Tie | None
    """None where it cannot be seen from here, as from outside its container."""
    heard_s: float
    recorded: Standing | None = None

    @property
    def lapsed(self) -> bool:
        gone = self.process is not None and not processes.is_running(*self.process)
        return gone or time.monotonic() - self.heard_s > SILENCE_S


def _process_of(peer: Peer) -> Tie | None:
    with contextlib.suppress(psutil.Error):
        if peer.pid > 0:
            return Tie(peer.pid, psutil.Process(peer.pid).create_time())
    return None


class BorrowedSweeps:
    def __init__(self, supervisor: Supervisor, views: Views, controls: Controls, surveys: Surveys) -> None:
        self._supervisor, self._queue, self._spool = supervisor, supervisor.queue, supervisor.queue.spool
        self._views, self._controls, self._surveys = views, controls, surveys
        self._attended: dict[str, _Attendance] = {}
        self._watch: asyncio.Task[None] | None = None

    def own_ticket(self, request: web.Request) -> Ticket:
        """The caller's borrowed sweep that the path names."""
        sweep_id = request.match_info["id"]
        ticket = self._attended[sweep_id].ticket if sweep_id in self._attended else self._queue.find(sweep_id)
        if ticket is None:
            raise no_such_sweep(sweep_id)
        peer_of(request).must_own(ticket)
        if not ticket.borrowed:
            raise InputError(f"{ticket.label} is in the daemon's own care. Follow it with `sweepctl watch`.")
        return ticket

    def _check(self, ticket: Ticket, peer: Peer) -> None:
        if ticket.timing.cron:
            raise InputError("schedule.cron needs the daemon's queue. Use `sweepctl submit`.")
        if sensors := gate.Demand.of(ticket, through_daemon=True).site_sensors:
            raise DeniedError(f"sensors.{next(iter(sensors))}: only the daemon runs the site's. Use `sweepctl submit`.")
        if ticket.knob_values and peer.uid != 0 and not self._supervisor.site.config.policy.allow_leases:
            raise DeniedError("Site policy lends the setters only to root (allow_leases). Use `sweepctl submit`.")
        if ticket.simulate or ticket.identity.uid != peer.uid:
            raise DeniedError(f"{ticket.label} can run only in the daemon. Use `sweepctl submit`.")
        self._supervisor.admit(ticket, through_daemon=True)

    async def _take_from_queue(self, ticket: Ticket) -> None:
        """The supervisor has a sweep in its care once anyone has paused it there."""
        if ticket.id not in self._queue.tickets:
            return
        await self._queue.flush()
        if ticket.state in ACTIVE:
            raise InputError(f"{ticket.label} is {ticket.state} in the daemon. Pause it first.")
        if not ticket.mirrored:
            raise UnavailableError(self._queue.database_problem or f"{ticket.label} has just changed. Try again.")
        self._queue.tickets.pop(ticket.id, None)

    async def _attend(self, ticket: Ticket, peer: Peer) -> _Attendance:
        await self._take_from_queue(ticket)
        attendance = self._attended.get(ticket.id)
        if attendance is not None and attendance.pid == peer.pid:
            attendance.heard_s = time.monotonic()
            return attendance
        self._drop_lapsed()
        if sum(other.ticket.identity.uid == ticket.identity.uid for other in self._attended.values()) >= MOST_PER_USER:
            raise DeniedError(
                f"You have {MOST_PER_USER} sweeps in the foreground, which is the limit. Submit the rest."
            )
        if (claim := self._spool.claim(ticket.id)) is None:
            raise InputError(f"{ticket.label} is already running in another terminal.")
        attendance = self._attended[ticket.id] = _Attendance(
            ticket, claim, peer.pid, _process_of(peer), time.monotonic()
        )
        if self._watch is None or self._watch.done():
            self._watch = asyncio.create_task(self._drop_as_they_lapse())
        return attendance

    def _drop(self, sweep_id: str) -> None:
        if attendance := self._attended.pop(sweep_id, None):
            with attendance.claim, contextlib.suppress(OSError):
                self._spool.status_file(sweep_id).unlink(missing_ok=True)

    def _drop_lapsed(self) -> None:
        for sweep_id in [sweep_id for sweep_id, attendance in self._attended.items() if attendance.lapsed]:
            self._drop(sweep_id)

    async def _drop_as_they_lapse(self) -> None:
        while self._attended:
            await asyncio.sleep(LOOK_S)
            self._drop_lapsed()
            self._stop_the_deaf()

    def _stop_the_deaf(self) -> None:
        """A borrower that has been stopped hears of no pause or cancellation, while its runner measures on."""
        for sweep_id, attendance in list(self._attended.items()):
            if time.monotonic() - attendance.heard_s > DEAF_S and (state := self._spool.requested(sweep_id)):
                self._drop(sweep_id)
                with contextlib.suppress(InputError):
                    self._supervisor.stop(attendance.ticket, state)

    async def _lend(self, tickets: list[Ticket], peer: Peer, warnings: list[str]) -> Json:
        """All of them, or with a refusal none."""
        open_ones = [ticket for ticket in tickets if ticket.state not in FINAL]
        for ticket in open_ones:
            self._check(ticket, peer)
        with contextlib.ExitStack() as on_refusal:
            for ticket in open_ones:
                await self._attend(ticket, peer)
                on_refusal.callback(self._drop, ticket.id)
            for ticket in open_ones:
                ticket.foreground, ticket.tied_to = True, None
                ticket.provenance = ticket.provenance | {BORROWED: True}
            await self._queue.ask(self._queue.store.add_sweeps, [ticket.record() for ticket in open_ones])
            for ticket in open_ones:
                self._spool.save(ticket)
            on_refusal.pop_all()
        config = self._supervisor.site.config.model_dump(by_alias=True, include={"policy", "driver_timeout_s"})
        return {"tickets": [ticket.to_json() for ticket in tickets], "config": config, "warnings": warnings}

    async def terms(self, _: web.Request) -> Json:
        """Its being there tells a client that this daemon lends."""
        return {"allow_leases": self._supervisor.site.config.policy.allow_leases}

    async def begin(self, request: web.Request) -> Json:
        peer, controls = peer_of(request), self._controls
        async with controls.reading(request) as submission, controls.drafting(peer, submission) as (drafted, warnings):
            return await self._lend([self._queue.find(ticket.id) or ticket for ticket in drafted], peer, warnings)

    async def resume(self, request: web.Request) -> Json:
        """It lends no ticket if the study is the daemon's to go on with."""
        peer, context = peer_of(request), await body_of(request, Context)
        tickets = await self._views.own_tickets(request)
        open_ones = [ticket for ticket in tickets if ticket.state not in FINAL]
        if not open_ones or not all(ticket.borrowed and ticket.identity.uid == peer.uid for ticket in open_ones):
            return await self._lend([], peer, [])
        for ticket in open_ones if context.accept_changes else ():
            admission.accept_changes(ticket, await self._surveys.of(tuple(ticket.uuids)))
        return await self._lend(tickets, peer, [])

    async def _record(self, ticket: Ticket, standing: Standing) -> None:
        if standing.state != ticket.state:
            ticket.changed_at = time.time()
            ticket.ended_at = ticket.changed_at if standing.state in ENDED else None
        ticket.state, ticket.reason, ticket.overdue = standing.state, standing.reason, standing.overdue
        ticket.runs_planned, ticket.runs_done = standing.runs_planned, standing.runs_done
        ticket.warnings = standing.warnings
        self._supervisor.note_baseline(ticket)
        ticket.note_found({gpu.uuid: gpu.model_dump(mode="json") for gpu in standing.gpus}, has_runs=False)
        learnt = standing.model_dump(include={"sensors", "baseline_moved", COUNTED})
        ticket.provenance |= {name: value for name, value in learnt.items() if value}
        if ticket.state in FINAL:
            ticket.forget_secrets()
        ticket.mirrored = False
        self._spool.save(ticket)
        await self._queue.record(ticket)
        ticket.mirrored = True
        self._spool.save(ticket)

    async def report(self, request: web.Request) -> Json:
        """The answer names the state that someone has asked the sweep to take, if anyone has."""
        report, ticket = await body_of(request, Report), self.own_ticket(request)
        if ticket.state in FINAL and ticket.state != report.standing.state:
            return {"wanted": ticket.state}
        attendance = await self._attend(ticket, peer_of(request))
        if report.standing != attendance.recorded:
            await self._record(ticket, report.standing)
            attendance.recorded = report.standing
        if report.log:
            self._supervisor.home.private("logs")
            Channel(None, self._supervisor.home.log(ticket.id)).write_log(report.log.encode(errors="replace"))
        if ticket.state not in ACTIVE:
            self._drop(ticket.id)
            return {"wanted": None}
        status = ticket.status().to_json() | report.doing.model_dump()
        write_durably(self._spool.status_file(ticket.id), status, durable=False)
        return {"wanted": self._spool.requested(ticket.id)}
