"""Taking in what a borrowed sweep has measured. Whatever may be larger than a request comes in pieces."""

import asyncio
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from aiohttp import web
from pydantic import Field, StrictBool, StrictInt, field_validator

from orchestrator.daemon.borrowed_sweeps import BorrowedSweeps
from orchestrator.daemon.requests import body_of
from orchestrator.errors import InputError, UnavailableError
from orchestrator.flags import Verdict
from orchestrator.records import Json, Run, RunStatus, Sample, Stage, State
from orchestrator.scheduler.supervisor import Supervisor
from orchestrator.scheduler.tickets import Ticket
from orchestrator.spec.fields import Section
from orchestrator.sweep.recorder import MOST_KEPT_OUTPUT_BYTES

MOST_SAMPLES_BYTES = 1 << 30
"""For one run. A day of one GPU at 100 samples a second takes half of that."""
MOST_OUTPUT_BYTES = 64 << 20
"""For one run."""
COMMIT_PATIENCE_S = 600.0
NO_ROOM = "is over the limit, or would take over half of the room on the daemon's disk"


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

    def _open_ticket(self, request: web.Request) -> Ticket:
        """A sweep that was cancelled while the daemon was away may still have a finished run to bring."""
        ticket = self._sweeps.own_ticket(request)
        if ticket.state == State.DONE:
            raise InputError(f"{ticket.label} is done, and takes no more runs.")
        return ticket

    def _staging(self, ticket: Ticket) -> Path:
        return self._home.private("live") / f"{ticket.id}.samples"

    async def samples(self, request: web.Request) -> Json:
        path, piece = self._staging(self._open_ticket(request)), await body_of(request, _Samples)
        if not await asyncio.to_thread(_append, path, json.dumps(piece.rows) + "\n", piece.first, MOST_SAMPLES_BYTES):
            raise InputError(f"The run's telemetry {NO_ROOM}. Raise protocol.sample_period.")
        return {}

    async def run(self, request: web.Request) -> Json:
        ticket, measured = self._open_ticket(request), await body_of(request, _Measured)
        path, store = self._staging(ticket), self._queue.store
        rows = _staged(path, measured.samples)
        added = await self._queue.ask(store.add_run, ticket.id, measured.run, rows, patience_s=COMMIT_PATIENCE_S)
        path.unlink(missing_ok=True)
        return {"added": added, "id": measured.run.id, "cancelled": ticket.state == State.CANCELLED}

    def _keep_output(self, sweep_id: str, piece: _Output) -> bool:
        self._home.private("logs")
        path = self._home.output(sweep_id, piece.name)
        path.parent.mkdir(exist_ok=True)
        others_bytes = sum(other.stat().st_size for other in path.parent.iterdir() if other != path)
        return _append(path, piece.text, piece.first, min(MOST_OUTPUT_BYTES, MOST_KEPT_OUTPUT_BYTES - others_bytes))

    async def output(self, request: web.Request) -> Json:
        ticket, piece = self._open_ticket(request), await body_of(request, _Output)
        if not await asyncio.to_thread(self._keep_output, ticket.id, piece):
            raise InputError(f"The job's output {NO_ROOM}.")
        return {}
