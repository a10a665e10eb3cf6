"""One holder as its lender sees it: start it, talk to it, and see that the GPUs are back however it ends."""

import asyncio
import contextlib

from orchestrator import boot
from orchestrator.children import Child
from orchestrator.errors import SweepctlError
from orchestrator.gpu import probe
from orchestrator.gpu.journal import Entry, Journal, still_changed
from orchestrator.gpu.quarantine import in_driver_thread
from orchestrator.gpu.recovery import RestoreState
from orchestrator.leases.events import Cause, Ended
from orchestrator.leases.holder_messages import WATCHED_LOOK_S, HolderOrder, Journals, Said
from orchestrator.records import Setting

TICK_S = 1.0
SILENCE_WHEN_ENDING_S = 1.0
"""A holder that has been asked to give its GPUs back beats while it tries. A silent one is replaced this soon."""


class HolderProcess:
    def __init__(self, order: HolderOrder, driver_timeout_s: float) -> None:
        self._order, self._timeout_s = order, driver_timeout_s
        self._child: Child | None = None
        self._heard = self._dismissed = False
        self._journals: list[Entry] = []

    def start(self) -> None:
        self._child = Child("orchestrator.leases.holder", cwd="/")
        self._child.post(self._order)
        if self._dismissed:
            self.dismiss()

    def apply(self, setting: Setting) -> None:
        assert self._child
        self._child.post(setting)

    def dismiss(self) -> None:
        self._dismissed = True
        if self._child:
            self._child.hang_up()

    async def hear(self) -> Said:
        """What it says next. A holder that dies or falls silent is heard as one that has ended."""
        assert self._child
        limit_s = self._timeout_s if self._heard else probe.START_TIMEOUTS * self._timeout_s
        asleep_s = WATCHED_LOOK_S if self._order.is_watched else 0.0
        silent_s = ending_s = 0.0  # counted in ticks, so that time in which we were stopped does not count
        while silent_s < limit_s and ending_s < SILENCE_WHEN_ENDING_S:
            was_dismissed = self._dismissed
            tick_s = TICK_S if was_dismissed else TICK_S + asleep_s
            try:
                said: Said | Journals | None = await self._child.receive_on_loop(tick_s)
            except EOFError:
                return Ended(Cause.FAILED, "Its holder has died." if boot.installed() else boot.NOT_INSTALLED)
            if said is None:
                silent_s += TICK_S
                ending_s += TICK_S if was_dismissed else 0.0
                continue
            self._heard = True
            if not isinstance(said, Journals):
                return said
            self._journals, silent_s, ending_s = said.entries, 0.0, 0.0
        return Ended(Cause.FAILED, "The NVIDIA driver does not answer. Check the kernel log.")

    async def finish(self) -> dict[str, str]:
        """End it, and say why each GPU that it left changed cannot be put back."""
        if self._child is None:
            return {}
        self._child.kill()
        await in_driver_thread(self._child.exit_status, TICK_S)
        for uuid, copy in zip(self._order.gpus, self._journals, strict=False):
            with contextlib.suppress(SweepctlError, OSError):
                Journal(uuid).replace_if_lost(copy)
        uuids = still_changed(self._order.gpus)
        restores = (in_driver_thread(_restore, uuid, self._timeout_s, self._child.process.pid) for uuid in uuids)
        return {uuid: why for uuid, why in zip(uuids, await asyncio.gather(*restores), strict=True) if why}


def _restore(uuid: str, timeout_s: float, holder_pid: int) -> str | None:
    report = probe.restore(uuid, timeout_s, 0.0)
    anothers = report.state == RestoreState.BUSY and not report.abandoned and report.holder_pid != holder_pid
    return None if report.clean or anothers else report.message
