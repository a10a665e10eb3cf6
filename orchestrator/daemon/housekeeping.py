"""The requests that tag, rename and delete."""

import asyncio
from collections import defaultdict

from aiohttp import web

from orchestrator.daemon.requests import body_of, peer_of
from orchestrator.daemon.views import Views
from orchestrator.errors import UnavailableError
from orchestrator.records import Json
from orchestrator.scheduler import housekeeping
from orchestrator.scheduler.housekeeping import Labels
from orchestrator.scheduler.supervisor import Supervisor
from orchestrator.scheduler.tickets import Ticket
from orchestrator.status import Status
from orchestrator.store import editing


class Housekeeping:
    def __init__(self, supervisor: Supervisor, views: Views, turns: defaultdict[int, asyncio.Lock]) -> None:
        """`turns` has a lock for each user."""
        self._home, self._queue = supervisor.home, supervisor.queue
        self._views, self._turns = views, turns

    def _ticket(self, sweep_id: str) -> Ticket | None:
        return self._queue.tickets.get(sweep_id) or housekeeping.ticket_of(self._queue.spool, sweep_id)

    async def _editable(self, request: web.Request) -> list[Status]:
        statuses = [Status.from_json(status) for status in await self._views.study(request)]
        for status in statuses:
            housekeeping.check_editable(status, self._ticket(status.id), peer_of(request).uid)
            housekeeping.check_unclaimed(status, self._queue.spool)
        return statuses

    async def label(self, request: web.Request) -> Json:
        queue = self._queue
        async with self._turns[peer_of(request).uid]:
            labels = await body_of(request, Labels)
            statuses = await self._editable(request)
            for status in statuses:
                labels.retag(status.tags)  # so that a refusal comes before any change
            for status in statuses:
                now = await queue.write(editing.relabel, queue.store, status.id, labels.name, labels.retag)
                status.name, status.tags = now.name, now.provenance["tags"]
                if ticket := self._ticket(status.id):
                    ticket.take_labels(now)
                    if ticket.id in queue.tickets:
                        queue.touch(ticket)
                    else:
                        queue.spool.save(ticket)
        return {"sweeps": [status.to_json() for status in statuses]}

    def _let_go(self, statuses: list[Status]) -> None:
        """With no await in it, so that nothing is resumed or extended between the checks and the ticket's removal."""
        for status in statuses:
            ticket = self._ticket(status.id)
            (self._queue.status(ticket) if ticket else status).check_deletable()
            housekeeping.check_hook_ended(ticket)
            if ticket and status.id in self._queue.tickets and not ticket.mirrored:
                raise UnavailableError(self._queue.database_problem or f"{status.label} has just changed. Try again.")
        for status in statuses:
            self._queue.tickets.pop(status.id, None)
            self._queue.spool.remove(status.id)

    async def delete(self, request: web.Request) -> Json:
        """The rows go last, so that what a crash leaves is still listed and can be deleted again."""
        async with self._turns[peer_of(request).uid]:
            statuses = await self._editable(request)
            await self._queue.flush()
            self._let_go(statuses)
            for status in statuses:
                await asyncio.to_thread(housekeeping.remove_files, self._home, status.id)
                await self._queue.write(editing.delete, self._queue.store, status.id)
        return {"deleted": [status.id for status in statuses]}
