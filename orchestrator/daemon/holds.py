"""The daemon's side of holds: their routes, and the task that keeps them in force."""

import asyncio
import logging
from collections.abc import Callable
from typing import Annotated

from aiohttp import web
from pydantic import Field, StrictFloat, StrictInt

from orchestrator.daemon.requests import Text, body_of, peer_of
from orchestrator.errors import DeniedError
from orchestrator.paths import Home
from orchestrator.records import Json
from orchestrator.scheduler.driver import in_driver_thread
from orchestrator.scheduler.holds_keeper import RETRY_S, Caller, HoldKeeper, Wish
from orchestrator.scheduler.site import Site
from orchestrator.spec.fields import Seconds, Section

TICK_S = 0.25
START_PATIENCE_S = 20.0
"""How long the daemon's start waits for the holds. A hung driver must not keep it from answering."""
MOST_GPUS = 64
Word = Annotated[Text, Field(max_length=200)]
log = logging.getLogger("sweepctl")


class _Wish(Section):
    gpu: StrictInt | Word
    setting: dict[Word, StrictInt | StrictFloat | Word | None]
    sweep: Word | None = None


class _Placing(Section):
    holds: list[_Wish] = Field(min_length=1, max_length=MOST_GPUS)
    duration_s: Annotated[Seconds, Field(gt=0)] | None = None


class _Releasing(Section):
    gpus: Annotated[list[StrictInt | Word], Field(max_length=MOST_GPUS)] | None = None


class Holds:
    def __init__(self, home: Home, site: Site, simulate: str | None) -> None:
        self._keeper, self._simulate = HoldKeeper(home, site), simulate
        self._looked = asyncio.Event()
        self._turn = asyncio.Lock()
        """Requests wait here, and not in the threads that restoring needs."""
        self._task: asyncio.Task[None] | None = None
        self.on_change: Callable[[], None] = lambda: None

    async def start(self) -> None:
        """However late the driver comes after a boot, no sweep or lease gets a GPU without its holds."""
        if not self._simulate:
            self._keeper.publish()
            self._task = asyncio.create_task(self._keep())
            await asyncio.wait([asyncio.create_task(self._looked.wait())], timeout=START_PATIENCE_S)

    def stop(self) -> None:
        """The holds stay set."""
        if self._task is not None:
            self._task.cancel()

    async def _keep(self) -> None:
        while True:
            try:
                if self._keeper.is_due():
                    async with self._turn:
                        await in_driver_thread(self._keeper.check)
            except Exception:
                log.exception("the holds could not be looked at")
                self._looked.set()
                await asyncio.sleep(RETRY_S)
            self._looked.set()
            await asyncio.sleep(TICK_S)

    def _caller(self, request: web.Request) -> Caller:
        if self._simulate:
            raise DeniedError("A hold is for a real GPU, and the daemon runs with --simulate. Start it without.")
        peer = peer_of(request)
        return Caller(peer.uid, sorted({peer.gid, *peer.groups}))

    async def listing(self, _: web.Request) -> Json:
        return self._keeper.holdings().to_json()

    async def place(self, request: web.Request) -> Json:
        caller, asked = self._caller(request), await body_of(request, _Placing)
        wishes = [Wish(wish.gpu, wish.setting, wish.sweep) for wish in asked.holds]
        async with self._turn:
            placed = await in_driver_thread(self._keeper.place, wishes, asked.duration_s, caller)
        self.on_change()
        return placed.to_json()

    async def release(self, request: web.Request) -> Json:
        caller, asked = self._caller(request), await body_of(request, _Releasing)
        async with self._turn:
            released = await in_driver_thread(self._keeper.release, asked.gpus, caller)
        self.on_change()
        return released.to_json()
