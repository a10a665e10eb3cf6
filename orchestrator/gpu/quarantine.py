"""GPUs that are not back as they were found. Nothing starts on one, and restoring is tried until it works."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from orchestrator.gpu import probe
from orchestrator.gpu.recovery import RestoreState

T = TypeVar("T")
# A pool of its own, so that nothing that users ask for can make a restore wait for a thread.
_threads = ThreadPoolExecutor(64, thread_name_prefix="driver")
RETRY_S = 2.0
log = logging.getLogger("sweepctl")


async def in_driver_thread(call: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(_threads, call, *arguments)


class Quarantine:
    def __init__(self, driver_timeout_s: Callable[[], float], on_change: Callable[[str], None]) -> None:
        """`on_change` is told the UUID of a GPU that is back, or that is stuck for a new reason."""
        self._driver_timeout_s, self._on_change = driver_timeout_s, on_change
        self.reasons: dict[str, str] = {}
        self._retries: dict[str, asyncio.Task[None]] = {}

    def add(self, uuid: str, reason: str, dead_token: str | None = None) -> None:
        """`dead_token` is that of the runner that left it changed, if that is known."""
        self.reasons[uuid] = reason
        if uuid not in self._retries:
            self._retries[uuid] = asyncio.create_task(self._retry(uuid, dead_token))

    async def _obstacle(self, uuid: str, dead_token: str | None) -> str | None:
        try:
            report = await in_driver_thread(probe.restore, uuid, self._driver_timeout_s(), 0.0, dead_token)
        except Exception as error:  # such as a machine that is out of threads; the next attempt must still come
            return f"{uuid} is NOT restored, and its journal is kept: {error}"
        in_live_custody = report.state == RestoreState.BUSY and not report.abandoned
        return None if report.clean or in_live_custody else report.message

    async def _retry(self, uuid: str, dead_token: str | None) -> None:
        while obstacle := await self._obstacle(uuid, dead_token):
            if obstacle != self.reasons[uuid]:
                self.reasons[uuid] = obstacle
                self._on_change(uuid)
            await asyncio.sleep(RETRY_S)
        log.info("%s is back as it was found", uuid)
        del self.reasons[uuid], self._retries[uuid]
        self._on_change(uuid)
