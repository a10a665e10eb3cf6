"""The requests that read many sweeps at once. They give what `record` and `runs` give anyone for one sweep."""

from typing import Annotated

from aiohttp import web
from pydantic import Field, StrictInt

from orchestrator.daemon.requests import body_of, peer_of
from orchestrator.records import Json, without_output
from orchestrator.scheduler.supervisor import Supervisor
from orchestrator.spec.fields import Section
from orchestrator.store.packed import MOST_SWEEPS, RUN_FIELDS


class Wanted(Section):
    sweeps: list[Annotated[str, Field(max_length=64)]] = Field(max_length=MOST_SWEEPS)
    after: Annotated[StrictInt, Field(ge=0, lt=2**31)] = 0


class Bulk:
    def __init__(self, supervisor: Supervisor) -> None:
        self._queue = supervisor.queue

    async def records(self, request: web.Request) -> list[Json]:
        wanted, peer = await body_of(request, Wanted), peer_of(request)
        found = await self._queue.ask(self._queue.store.records, wanted.sweeps)
        return [peer.view_of(sweep) | {"reason": without_output(sweep.reason)} for sweep in found]

    async def runs(self, request: web.Request) -> Json:
        wanted = await body_of(request, Wanted)
        page = await self._queue.ask(self._queue.store.packed_runs, wanted.sweeps, wanted.after)
        return {"fields": RUN_FIELDS, "rows": page}
