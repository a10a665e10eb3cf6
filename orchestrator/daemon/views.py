"""The requests that only read. The spool answers for the database while that is away."""

import contextlib
from dataclasses import replace
from typing import Any

from aiohttp import web

from orchestrator import studies
from orchestrator.daemon import files
from orchestrator.daemon.peers import Peer
from orchestrator.daemon.requests import number_in, peer_of
from orchestrator.errors import DeniedError, UnavailableError
from orchestrator.records import ENDED, Json, Sweep
from orchestrator.scheduler.spool import DamagedError, damaged_status
from orchestrator.scheduler.supervisor import Supervisor
from orchestrator.scheduler.tickets import Ticket
from orchestrator.status import Status
from orchestrator.store import lookup
from orchestrator.users import user_name

QUICK_S = 1.0
PATIENCE_S = 2.0
LONG_PATIENCE_S = 6.0
"""For listing the recent sweeps, and all."""
LARGEST_ID = 2**31 - 1
LARGEST_GPU = 2**15 - 1


class Views:
    def __init__(self, supervisor: Supervisor) -> None:
        self._home, self._queue, self._store = supervisor.home, supervisor.queue, supervisor.queue.store

    def of_ticket(self, ticket: Ticket, peer: Peer) -> Status:
        status = self._queue.status(ticket)
        return status if peer.owns(ticket) else status.for_others()

    async def current(self, ticket: Ticket, peer: Peer) -> Status:
        """The count is read after the state, so that a sweep is never done with runs still to come."""
        status = self.of_ticket(ticket, peer)
        with contextlib.suppress(UnavailableError):
            recorded = await self._queue.ask(self._store.brief, ticket.id, patience_s=QUICK_S)
            status.take_recorded(recorded or replace(ticket.record(), runs_done=0))
        return status

    def _of_record(self, sweep: Sweep, peer: Peer) -> Status:
        try:
            ticket = self._queue.find(sweep.id)
        except DamagedError as error:
            return damaged_status(sweep, error)
        if ticket is None:
            return Status.of(sweep)
        status = self.of_ticket(ticket, peer)
        status.take_recorded(sweep)
        return status

    async def _resolve(self, request: web.Request) -> list[Sweep]:
        reference, queue = request.match_info["ref"], self._queue
        if ticket := queue.tickets.get(reference):
            return [ticket.record()]
        # Under sudo the caller is not the peer. It only picks among names: what each may do is the peer's affair.
        caller = request.query.get("user") or user_name(peer_of(request).uid)
        try:
            return await queue.ask(lookup.find, self._store, reference, caller, patience_s=QUICK_S)
        except UnavailableError:
            for tickets in (queue.tickets.values(), queue.spool.readable()):
                if found := studies.resolve((ticket.record() for ticket in tickets), reference, caller):
                    return found
        return await queue.ask(lookup.find, self._store, reference, caller, patience_s=5)

    async def _resolve_one(self, request: web.Request) -> Sweep:
        return (await self._resolve(request))[-1]

    async def own_tickets(self, request: web.Request) -> list[Ticket]:
        sweeps = await self._resolve(request)
        tickets = [ticket for sweep in sweeps if (ticket := self._queue.find(sweep.id))]
        if not tickets:
            raise DeniedError(f"{sweeps[-1].id} was not submitted on this node, so only its results can be read here.")
        for ticket in tickets:
            peer_of(request).must_own(ticket)
        return tickets

    async def _status_of(self, sweep: Sweep, peer: Peer) -> Status:
        with contextlib.suppress(DamagedError):
            if ticket := self._queue.find(sweep.id):
                return await self.current(ticket, peer)
        return self._of_record(sweep, peer)

    async def status(self, request: web.Request) -> Json:
        return (await self._status_of(await self._resolve_one(request), peer_of(request))).to_json()

    async def study(self, request: web.Request) -> list[Json]:
        peer = peer_of(request)
        return [(await self._status_of(sweep, peer)).to_json() for sweep in await self._resolve(request)]

    async def sweeps(self, request: web.Request) -> list[Json]:
        """While the database is away this lists only the daemon's own queue, unless it is asked for the `whole`."""
        queue, peer, limit = self._queue, peer_of(request), number_in(request, "limit", 0)
        found = {ticket.id: self.of_ticket(ticket, peer) for ticket in queue.tickets.values()}
        whole = "whole" in request.query
        patience_s = (PATIENCE_S if limit > 0 else LONG_PATIENCE_S) if whole else QUICK_S
        with contextlib.nullcontext() if whole else contextlib.suppress(UnavailableError):
            most = min(limit, LARGEST_ID) if limit > 0 else None
            for sweep in await queue.ask(self._store.sweeps, most, patience_s=patience_s):
                if sweep.id in found:
                    found[sweep.id].take_recorded(sweep)
                else:
                    found[sweep.id] = Status.of(sweep) if sweep.state in ENDED else self._of_record(sweep, peer)
        return [status.to_json() for status in sorted(found.values(), key=lambda status: -status.created_at)]

    async def record(self, request: web.Request) -> Json:
        sweep = await self._queue.ask(self._store.sweep, (await self._resolve_one(request)).id)
        status = self._of_record(sweep, peer_of(request)).for_others()
        sweep.state, sweep.reason = status.state, status.reason
        return peer_of(request).view_of(sweep)

    async def runs(self, request: web.Request) -> list[Json]:
        after = max(0, min(number_in(request, "after", 0), LARGEST_ID))
        sweep = await self._resolve_one(request)
        return [vars(run) for run in await self._queue.ask(self._store.runs_page, sweep.id, after)]

    async def samples(self, request: web.Request) -> Any:
        run_id = min(abs(number_in(request, "run", 0)), LARGEST_ID)
        gpu = max(-1, min(number_in(request, "gpu", -1), LARGEST_GPU))
        return await self._queue.ask(self._store.samples_page, run_id, (gpu, number_in(request, "t_us", 0)))

    async def log(self, request: web.Request) -> Json:
        ticket = (await self.own_tickets(request))[-1]
        return files.read_log(self._home, ticket.id, number_in(request, "offset", 0))._asdict()

    async def output(self, request: web.Request) -> Any:
        ticket = (await self.own_tickets(request))[-1]
        return files.read_output(self._home, ticket.id, request.match_info["name"])
