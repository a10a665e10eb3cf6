"""Sweeps that run in their owner's own shell, on the daemon's setters and store.

The daemon plans and admits such a sweep like any other, and keeps its ticket as a foreground one. While the owner's
process reports, the daemon stands in for it: it holds the sweep's claim and publishes its status. Whatever it has
measured that may be larger than a request comes in pieces.
"""

import asyncio
import contextlib
import json
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated, cast

from pydantic import Field, StrictBool, StrictInt, field_validator

from orchestrator.daemon.queueing import Queueing
from orchestrator.documents import Provenance
from orchestrator.errors import DeniedError, InputError, UnavailableError, no_such_sweep
from orchestrator.flags import Verdict
from orchestrator.paths import write_durably
from orchestrator.processes import ProcessId
from orchestrator.records import ACTIVE, ENDED, Json, Run, RunStatus, Sample, Stage, State
from orchestrator.results.service import ResultsService
from orchestrator.spec.fields import Section
from orchestrator.store.tickets import Ticket
from orchestrator.sweep import admission
from orchestrator.sweep.borrowed_reports import Report, StoredStatus
from orchestrator.sweep.channel import Channel
from orchestrator.sweep.measuring.recorder import MOST_KEPT_OUTPUT_BYTES
from orchestrator.sweep.scheduling.queue import RecordedQueue
from orchestrator.sweep.scheduling.supervisor import Supervisor
from orchestrator.sweep.scheduling.transitions import FINAL
from orchestrator.sweep.service import Context
from orchestrator.transport import Request, Route
from orchestrator.users import Caller

LOOK_S = 0.25
SILENCE_S = 30.0
"""A borrower reports twice a second. One that is silent this long counts as gone, until it reports again."""
DEAF_S = 2.0
"""After this long, the daemon carries out for it what it has been asked to do."""
MOST_PER_USER = 64
MOST_SAMPLES_BYTES = 1 << 30
"""For one run. A day of one GPU at 100 samples a second takes half of that."""
MOST_OUTPUT_BYTES = 64 << 20
"""For one run."""
COMMIT_TIMEOUT_S = 600.0
NO_ROOM = "is over the limit, or would take over half of the room on the daemon's disk"


@dataclass
class _Attendance:
    ticket: Ticket
    claim: IO[str]
    pid: int
    process: ProcessId | None
    """None where it cannot be seen from here, as from outside its container."""
    heard_s: float
    recorded: StoredStatus | None = None

    @property
    def lapsed(self) -> bool:
        gone = self.process is not None and not self.process.is_running()
        return gone or time.monotonic() - self.heard_s > SILENCE_S


class BorrowedSweeps:
    def __init__(
        self, supervisor: Supervisor, queue: RecordedQueue, results: ResultsService, queueing: Queueing
    ) -> None:
        self._supervisor, self._queue, self._spool = supervisor, queue, queue.spool
        self._results, self._queueing = results, queueing
        self._attended: dict[str, _Attendance] = {}
        self._watch: asyncio.Task[None] | None = None

    def routes(self) -> list[Route]:
        return [
            Route("GET", "borrowed", self.terms),
            Route("POST", "borrowed", self.begin),
            Route("POST", "sweeps/{ref}/borrow", self.resume),
            Route("POST", "borrowed/{id}/report", self.report),
        ]

    def own_ticket(self, request: Request) -> Ticket:
        """The caller's borrowed sweep that the path names."""
        sweep_id = request.path["id"]
        ticket = self._attended[sweep_id].ticket if sweep_id in self._attended else self._queue.find(sweep_id)
        if ticket is None:
            raise no_such_sweep(sweep_id)
        ticket.check_open_to(request.caller.uid)
        if not ticket.borrowed:
            raise InputError(f"{ticket.label} is in the daemon's own care. Follow it with `sweepctl watch`.")
        return ticket

    def _check(self, ticket: Ticket, caller: Caller) -> None:
        if ticket.timing.cron:
            raise InputError("schedule.cron needs the daemon's queue. Use `sweepctl submit`.")
        if sensors := ticket.site_sensors:
            raise DeniedError(f"sensors.{next(iter(sensors))}: only the daemon runs the site's. Use `sweepctl submit`.")
        if ticket.knob_values and caller.uid != 0 and not self._supervisor.site.config.policy.allow_leases:
            raise DeniedError("Site policy lends the setters only to root (allow_leases). Use `sweepctl submit`.")
        if ticket.simulate or ticket.identity.uid != caller.uid:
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

    async def _attend(self, ticket: Ticket, caller: Caller) -> _Attendance:
        await self._take_from_queue(ticket)
        attendance = self._attended.get(ticket.id)
        if attendance is not None and attendance.pid == caller.pid:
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
            ticket, claim, caller.pid, ProcessId.of(caller.pid), time.monotonic()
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

    async def _lend(self, tickets: list[Ticket], caller: Caller, warnings: list[str]) -> Json:
        """If one of them is refused, none starts."""
        open_ones = [ticket for ticket in tickets if ticket.state not in FINAL]
        for ticket in open_ones:
            self._check(ticket, caller)
        with contextlib.ExitStack() as on_refusal:
            for ticket in open_ones:
                await self._attend(ticket, caller)
                on_refusal.callback(self._drop, ticket.id)
            for ticket in open_ones:
                ticket.foreground, ticket.tied_to = True, None
                ticket.provenance = ticket.provenance | {"borrowed": True}
            await self._queue.ask(self._queue.store.add_sweeps, [ticket.record() for ticket in open_ones])
            for ticket in open_ones:
                self._spool.save(ticket)
            on_refusal.pop_all()
        config = self._supervisor.site.config.model_dump(by_alias=True, include={"policy", "driver_timeout_s"})
        return {"tickets": [ticket.to_json() for ticket in tickets], "config": config, "warnings": warnings}

    async def terms(self, _: Request) -> Json:
        return {"allow_leases": self._supervisor.site.config.policy.allow_leases}

    async def begin(self, request: Request) -> Json:
        async with self._queueing.drafting(request) as drafted:
            return await self._lend(drafted.tickets, request.caller, drafted.warnings)

    async def resume(self, request: Request) -> Json:
        """It lends no ticket if the study is the daemon's to go on with."""
        caller, context = request.caller, await request.body(Context)
        tickets = await self._results.own_tickets(request)
        open_ones = [ticket for ticket in tickets if ticket.state not in FINAL]
        if not open_ones or not all(ticket.borrowed and ticket.identity.uid == caller.uid for ticket in open_ones):
            return await self._lend([], caller, [])
        for ticket in open_ones if context.accept_changes else ():
            admission.accept_changes(ticket, await self._queueing.survey(ticket.uuids))
        return await self._lend(tickets, caller, [])

    async def _record(self, ticket: Ticket, standing: StoredStatus) -> None:
        if standing.state != ticket.state:
            ticket.changed_at = time.time()
            ticket.ended_at = ticket.changed_at if standing.state in ENDED else None
        ticket.state, ticket.reason, ticket.overdue = standing.state, standing.reason, standing.overdue
        ticket.runs_planned, ticket.runs_done = standing.runs_planned, standing.runs_done
        ticket.warnings = standing.warnings
        self._supervisor.note_baseline(ticket)
        ticket.note_found({gpu.uuid: gpu.model_dump(mode="json") for gpu in standing.gpus}, has_runs=False)
        learnt = standing.model_dump(include={"sensors", "baseline_moved", "counted"})
        ticket.provenance |= cast(Provenance, {name: value for name, value in learnt.items() if value})
        if ticket.state in FINAL:
            ticket.forget_secrets()
        ticket.mirrored = False
        self._spool.save(ticket)
        await self._queue.record(ticket)
        ticket.mirrored = True
        self._spool.save(ticket)

    async def report(self, request: Request) -> Json:
        """The answer names the state that someone has asked the sweep to take, if anyone has."""
        report, ticket = await request.body(Report), self.own_ticket(request)
        if ticket.state in FINAL and ticket.state != report.standing.state:
            return {"wanted": ticket.state}
        attendance = await self._attend(ticket, request.caller)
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


class _Piece(Section):
    first: StrictBool


class _Samples(_Piece):
    rows: list[Sample]


class _Output(_Piece):
    name: str = Field(pattern=r"^[0-9a-f-]{1,64}$")
    text: str


class _Measured(Section):
    run: Run
    samples: Annotated[StrictInt, Field(ge=0)]
    """How many were sent before it."""

    @field_validator("run")
    @classmethod
    def _is_readable(cls, run: Run) -> Run:
        run.stage, run.status, run.verdict = Stage(run.stage), RunStatus(run.status), Verdict(run.verdict)
        try:
            str(run.point.key)
        except TypeError:
            raise ValueError("its details name no setting") from None
        return run


def _append(path: Path, text: str, first: bool, most_bytes: int) -> bool:
    """False if there is no room, and the file is then gone."""
    data = text.encode(errors="replace")
    with path.open("wb" if first else "ab") as file:
        size_bytes = file.tell() + len(data)
        if size_bytes <= min(most_bytes, (size_bytes + shutil.disk_usage(path.parent).free) / 2):
            file.write(data)
            return True
    path.unlink()
    return False


def _staged(path: Path, count: int) -> Iterator[Sample]:
    """It raises at its end if any are missing, which undoes the transaction."""
    found = 0
    if count and path.exists():
        with path.open() as pieces:
            for rows in map(json.loads, pieces):
                found += len(rows)
                yield from map(Sample._make, rows)
    if found != count:
        raise UnavailableError(f"Only {found} of the run's {count} samples have arrived. Send them again.")


class BorrowedRuns:
    def __init__(self, supervisor: Supervisor, sweeps: BorrowedSweeps) -> None:
        self._home, self._queue, self._sweeps = supervisor.home, supervisor.queue, sweeps

    def routes(self) -> list[Route]:
        return [
            Route("POST", "borrowed/{id}/samples", self.samples),
            Route("POST", "borrowed/{id}/runs", self.run),
            Route("POST", "borrowed/{id}/outputs", self.output),
        ]

    def _open_ticket(self, request: Request) -> Ticket:
        """A sweep that was cancelled while the daemon was away may still have a finished run to bring."""
        ticket = self._sweeps.own_ticket(request)
        if ticket.state == State.DONE:
            raise InputError(f"{ticket.label} is done, and takes no more runs.")
        return ticket

    def _staging(self, ticket: Ticket) -> Path:
        return self._home.private("live") / f"{ticket.id}.samples"

    async def samples(self, request: Request) -> Json:
        path, piece = self._staging(self._open_ticket(request)), await request.body(_Samples)
        if not await asyncio.to_thread(_append, path, json.dumps(piece.rows) + "\n", piece.first, MOST_SAMPLES_BYTES):
            raise InputError(f"The run's telemetry {NO_ROOM}. Raise protocol.sample_period.")
        return {}

    async def run(self, request: Request) -> Json:
        ticket, measured = self._open_ticket(request), await request.body(_Measured)
        path, store = self._staging(ticket), self._queue.store
        rows = _staged(path, measured.samples)
        added = await self._queue.ask(store.add_run, ticket.id, measured.run, rows, timeout_s=COMMIT_TIMEOUT_S)
        path.unlink(missing_ok=True)
        return {"added": added, "id": measured.run.id, "cancelled": ticket.state == State.CANCELLED}

    def _keep_output(self, sweep_id: str, piece: _Output) -> bool:
        self._home.private("logs")
        path = self._home.output(sweep_id, piece.name)
        path.parent.mkdir(exist_ok=True)
        others_bytes = sum(other.stat().st_size for other in path.parent.iterdir() if other != path)
        return _append(path, piece.text, piece.first, min(MOST_OUTPUT_BYTES, MOST_KEPT_OUTPUT_BYTES - others_bytes))

    async def output(self, request: Request) -> Json:
        ticket, piece = self._open_ticket(request), await request.body(_Output)
        if not await asyncio.to_thread(self._keep_output, ticket.id, piece):
            raise InputError(f"The job's output {NO_ROOM}.")
        return {}
