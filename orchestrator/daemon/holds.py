"""The daemon's task that keeps the holds in force."""

import asyncio
import logging
from collections.abc import Callable

from orchestrator.errors import DeniedError
from orchestrator.gpu.quarantine import in_driver_thread
from orchestrator.holds.keeper import RETRY_S, HoldKeeper
from orchestrator.holds.records import Holdings
from orchestrator.holds.service import HoldsService
from orchestrator.paths import Home
from orchestrator.spec.policy import Site

TICK_S = 0.25
START_TIMEOUT_S = 20.0
"""How long the daemon's start waits for the holds. A hung driver must not keep it from answering."""

log = logging.getLogger("sweepctl")


class HoldsTask:
    def __init__(self, home: Home, site: Site, simulate: str | None) -> None:
        self.keeper, self._simulate = HoldKeeper(home, site), simulate
        self.service = HoldsService(self.keeper, self._change, is_kept=True)
        self.on_change: Callable[[], None] = lambda: None
        self._looked = asyncio.Event()
        self._turn = asyncio.Lock()
        """Requests wait here, and not in the threads that restoring needs."""
        self._task: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """However late the driver comes after a boot, no sweep or lease gets a GPU without its holds."""
        if not self._simulate:
            self.keeper.publish()
            self._task = asyncio.create_task(self._keep())
            await asyncio.wait([asyncio.create_task(self._looked.wait())], timeout=START_TIMEOUT_S)

    def stop(self) -> None:
        """The holds stay set."""
        if self._task is not None:
            self._task.cancel()

    async def _keep(self) -> None:
        while True:
            try:
                if (is_due := self.keeper.is_due()) or self.keeper.are_shares_due():
                    async with self._turn:
                        await in_driver_thread(self.keeper.check if is_due else self.keeper.move_shares)
            except Exception:
                log.exception("the holds could not be looked at")
                self._looked.set()
                await asyncio.sleep(RETRY_S)
            self._looked.set()
            await asyncio.sleep(TICK_S)

    async def _change(self, change: Callable[[], Holdings]) -> Holdings:
        if self._simulate:
            raise DeniedError("A hold is for a real GPU, and the daemon runs with --simulate. Start it without.")
        async with self._turn:
            changed = await in_driver_thread(change)
        self.on_change()
        return changed
