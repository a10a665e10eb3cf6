"""The results service: sweeps' statuses, records, runs, samples, logs and kept output.

Anyone may read results. A job's output is for its owner alone. The spool answers for the database while that is away.
"""

import contextlib
import json
import re
from dataclasses import replace
from typing import Any

from orchestrator.errors import DeniedError, InputError, NotFoundError, UnavailableError, no_such_sweep
from orchestrator.records import Json, Origin, State, Sweep, without_output
from orchestrator.spec.privacy import for_others
from orchestrator.status import Status
from orchestrator.store import lookup
from orchestrator.store.archive import Archive
from orchestrator.store.packed import MOST_SWEEPS, RUN_FIELDS
from orchestrator.store.spool import DamagedError, damaged_status
from orchestrator.store.tickets import Ticket
from orchestrator.transport import Pages, Request, Route
from orchestrator.users import Caller, user_name

QUICK_S = 1.0
RECENT_TIMEOUT_S = 2.0
LISTING_TIMEOUT_S = 30.0
STATUSES_IN_A_PAGE = 500
LOG_CHUNK_BYTES = 1 << 20
LARGEST_ID = 2**31 - 1
LARGEST_GPU = 2**15 - 1


def _record_for(caller: Caller, sweep: Sweep) -> Json:
    record = vars(sweep) | {"reason": without_output(sweep.reason)}
    if caller.has_our_rights or sweep.owner == user_name(caller.uid):
        return record
    return record | {"spec": for_others(sweep.spec), "provenance": for_others(sweep.provenance)}


async def _named_sweeps(request: Request) -> tuple[list[str], int]:
    """The ids in a body, and the run `after` which to go on."""
    match await request.read_body():
        case {"sweeps": [*ids], **more} if len(ids) <= MOST_SWEEPS and more.keys() <= {"after"}:
            after = more.get("after", 0)
            if all(isinstance(one, str) for one in ids) and type(after) is int and 0 <= after <= LARGEST_ID:
                return ids, after
    raise InputError(f"The request takes up to {MOST_SWEEPS} ids in `sweeps`, and may have a run's id in `after`.")


class ResultsService:
    def __init__(self, archive: Archive) -> None:
        self.archive = archive

    def routes(self) -> list[Route]:
        return [
            Route("GET", "sweeps", self.listing),
            Route("GET", "sweeps/{ref}", self.status),
            Route("GET", "sweeps/{ref}/study", self.study),
            Route("GET", "sweeps/{ref}/record", self.record),
            Route("GET", "sweeps/{ref}/runs", self.runs),
            Route("GET", "sweeps/{ref}/log", self.log),
            Route("GET", "sweeps/{ref}/outputs/{name}", self.output),
            Route("GET", "runs/{run}/samples", self.samples),
            Route("POST", "records", self.many_records),
            Route("POST", "runs", self.many_runs),
        ]

    def status_for(self, caller: Caller, ticket: Ticket) -> Status:
        status = self.archive.status(ticket)
        return status if ticket.is_open_to(caller.uid) else status.for_others()

    async def counted_status_for(self, caller: Caller, ticket: Ticket) -> Status:
        """The count is read after the state, so that a sweep is never done with runs still to come."""
        status = self.status_for(caller, ticket)
        with contextlib.suppress(UnavailableError):
            recorded = await self.archive.ask(self.archive.store.brief, ticket.id, timeout_s=QUICK_S)
            status.take_recorded(recorded or replace(ticket.record(), runs_done=0))
        return status

    def _status_of_record(self, caller: Caller, sweep: Sweep) -> Status:
        """The spool knows a state before the database does, and the database counts the runs."""
        try:
            ticket = self.archive.find(sweep.id)
        except DamagedError as error:
            return damaged_status(sweep, error)
        if ticket is None:
            return Status.of(sweep)
        status = self.status_for(caller, ticket)
        status.take_recorded(sweep)
        return status

    async def _find(self, request: Request) -> list[Sweep]:
        """The sweeps that the path's reference means, oldest first."""
        reference, archive = request.path["ref"], self.archive
        if ticket := archive.tickets.get(reference):
            return [ticket.record()]
        if not archive.has_database:
            raise NotFoundError(f"There is no sweep {reference!r}: none has been run under {archive.home.root}.")
        # Under sudo the user is not the caller. It only picks among names, and gives no right.
        user = request.query.get("user") or user_name(request.caller.uid)
        try:
            found = await archive.ask(archive.store.find, reference, user, timeout_s=QUICK_S)
        except UnavailableError:
            for tickets in (archive.tickets.values(), archive.spool.readable()):
                if found := lookup.resolve((ticket.record() for ticket in tickets), reference, user):
                    return found
            found = await archive.ask(archive.store.find, reference, user, timeout_s=5)
        if not found:
            raise no_such_sweep(reference)
        return found

    def _only_results(self, sweep: Sweep) -> DeniedError:
        if sweep.origin == Origin.IMPORTED:
            return DeniedError(f"{sweep.name} was imported, so only its results can be read. Import a fuller table.")
        root = self.archive.home.root
        return DeniedError(f"{sweep.id} was not started on this node under {root}, so only its results can be read.")

    async def own_tickets(self, request: Request) -> list[Ticket]:
        """This node's part of the study that the path names. It is refused unless the caller may steer all of it."""
        sweeps = await self._find(request)
        tickets = [ticket for sweep in sweeps if (ticket := self.archive.find(sweep.id))]
        if not tickets:
            raise self._only_results(sweeps[-1])
        for ticket in tickets:
            ticket.check_open_to(request.caller.uid)
        return tickets

    async def _fresh_status(self, caller: Caller, sweep: Sweep) -> Status:
        status = self._status_of_record(caller, sweep)
        if sweep.id in self.archive.tickets or status.state != sweep.state:
            with contextlib.suppress(DamagedError):
                if ticket := self.archive.find(sweep.id):
                    return await self.counted_status_for(caller, ticket)
        return status

    async def statuses(self, request: Request) -> list[Status]:
        return [await self._fresh_status(request.caller, sweep) for sweep in await self._find(request)]

    async def status(self, request: Request) -> Json:
        return (await self._fresh_status(request.caller, (await self._find(request))[-1])).to_json()

    async def study(self, request: Request) -> list[Json]:
        return [status.to_json() for status in await self.statuses(request)]

    async def listing(self, request: Request) -> Pages:
        """While the database is away this lists only the daemon's own queue, unless it is asked for the `whole`."""
        archive, caller, limit = self.archive, request.caller, request.number("limit", 0)
        in_care = {ticket.id: self.status_for(caller, ticket) for ticket in archive.tickets.values()}
        whole, recorded = "whole" in request.query, []
        timeout_s = (RECENT_TIMEOUT_S if limit > 0 else LISTING_TIMEOUT_S) if whole else QUICK_S
        with contextlib.nullcontext() if whole else contextlib.suppress(UnavailableError):
            most = min(limit, LARGEST_ID) if limit > 0 else None
            recorded = (
                await archive.ask(archive.store.sweeps, most, timeout_s=timeout_s) if archive.has_database else []
            )
        for sweep in recorded:
            if sweep.id in in_care:
                in_care[sweep.id].take_recorded(sweep)
        listed: list[Sweep | Status] = [*in_care.values(), *(sweep for sweep in recorded if sweep.id not in in_care)]
        listed.sort(key=lambda one: -one.created_at)

        def status_of(one: Sweep | Status) -> Status:
            if isinstance(one, Status):
                return one
            return Status.of(one) if one.state == State.DONE else self._status_of_record(caller, one)

        async def pages() -> Pages:
            for first in range(0, len(listed), STATUSES_IN_A_PAGE):
                yield [status_of(one).to_json() for one in listed[first : first + STATUSES_IN_A_PAGE]]

        return pages()

    async def record(self, request: Request) -> Json:
        sweep = await self.archive.ask(self.archive.store.sweep, (await self._find(request))[-1].id)
        status = self._status_of_record(request.caller, sweep)
        return _record_for(request.caller, replace(sweep, state=status.state, reason=status.reason))

    async def many_records(self, request: Request) -> list[Json]:
        ids, _ = await _named_sweeps(request)
        return [_record_for(request.caller, sweep) for sweep in await self.archive.ask(self.archive.store.records, ids)]

    async def runs(self, request: Request) -> list[Json]:
        after = max(0, min(request.number("after", 0), LARGEST_ID))
        sweep = (await self._find(request))[-1]
        return [vars(run) for run in await self.archive.ask(self.archive.store.runs_page, sweep.id, after)]

    async def many_runs(self, request: Request) -> Json:
        page = await self.archive.ask(self.archive.store.packed_runs, *await _named_sweeps(request))
        return {"fields": RUN_FIELDS, "rows": page}

    async def samples(self, request: Request) -> Any:
        run_id = min(abs(request.number("run", 0)), LARGEST_ID)
        gpu = max(-1, min(request.number("gpu", -1), LARGEST_GPU))
        return await self.archive.ask(self.archive.store.samples_page, run_id, (gpu, request.number("t_us", 0)))

    async def _id_with_own_files(self, request: Request) -> str:
        """A caller who could open the home's files directly is not checked against a ticket."""
        sweep = (await self._find(request))[-1]
        if request.caller.has_our_rights and lookup.ID.fullmatch(sweep.id) and not Status.of(sweep).elsewhere:
            return sweep.id
        return (await self.own_tickets(request))[-1].id

    async def log(self, request: Request) -> Json:
        """A piece of it, and the offset of the next."""
        offset = request.number("offset", 0)
        try:
            with self.archive.home.log(await self._id_with_own_files(request)).open("rb") as file:
                offset = offset if 0 <= offset <= file.seek(0, 2) else 0  # it was rotated
                file.seek(offset)
                data = file.read(LOG_CHUNK_BYTES)
        except FileNotFoundError:
            data = b""
        except PermissionError:
            raise DeniedError("Only a sweep's owner or root may read its log.") from None
        return {"text": data.decode(errors="replace"), "offset": offset + len(data)}

    async def output(self, request: Request) -> Any:
        sweep_id, name = await self._id_with_own_files(request), request.path["name"]
        with contextlib.suppress(OSError, ValueError):
            if re.fullmatch(r"[0-9a-f-]+", name):
                return json.loads(self.archive.home.output(sweep_id, name).read_text())
        raise NotFoundError(f"The output of run {name} was not kept on this node.")
