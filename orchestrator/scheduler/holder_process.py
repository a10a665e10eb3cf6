"""One holder as its lender sees it: start it, talk to it, and see that the GPUs are back however it ends."""

import asyncio
import contextlib
import json
import subprocess
from dataclasses import asdict
from typing import Any

from orchestrator import boot
from orchestrator.errors import SweepctlError
from orchestrator.gpu import probe
from orchestrator.gpu.journal import Journal, entry_in, still_changed
from orchestrator.lease.events import Cause
from orchestrator.records import Json, Setting
from orchestrator.scheduler.driver import in_driver_thread
from orchestrator.scheduler.holder_messages import Order, Word, encode, start_holder

TICK_S = 1.0
SILENCE_WHEN_ENDING_S = 1.0
"""A holder that has been asked to give its GPUs back beats while it tries. A silent one is replaced this soon."""
LONGEST_LINE_BYTES = 1 << 22


class HolderProcess:
    def __init__(self, order: Order, driver_timeout_s: float) -> None:
        self._order, self._timeout_s = order, driver_timeout_s
        self._process: subprocess.Popen[bytes] | None = None
        self._lines = asyncio.StreamReader(LONGEST_LINE_BYTES)
        self._from_holder: asyncio.ReadTransport | None = None
        self._to_holder: asyncio.WriteTransport | None = None
        self._heard = self._dismissed = False
        self._journals: list[Json] = []

    async def start(self) -> None:
        self._process = process = start_holder()
        loop, reading = asyncio.get_running_loop(), asyncio.StreamReaderProtocol(self._lines)
        self._from_holder, _ = await loop.connect_read_pipe(lambda: reading, process.stdout)
        self._to_holder, _ = await loop.connect_write_pipe(asyncio.Protocol, process.stdin)
        self._send(asdict(self._order))
        if self._dismissed:
            self.dismiss()

    def _send(self, message: object) -> None:
        assert self._to_holder
        if not self._to_holder.is_closing():
            self._to_holder.write(encode(message))

    def apply(self, setting: Setting) -> None:
        self._send(setting.to_json())

    def dismiss(self) -> None:
        self._dismissed = True
        if self._to_holder:
            self._to_holder.close()

    async def hear(self) -> tuple[Word, Any]:
        """What it says next. A holder that dies or falls silent is heard as one that has ended."""
        limit_s = self._timeout_s if self._heard else probe.START_TIMEOUTS * self._timeout_s
        silent_s = ending_s = 0.0  # counted in ticks, so that time in which we were stopped does not count
        while silent_s < limit_s and ending_s < SILENCE_WHEN_ENDING_S:
            was_dismissed = self._dismissed
            try:
                line = await asyncio.wait_for(self._lines.readline(), TICK_S)
            except TimeoutError:
                silent_s += TICK_S
                if was_dismissed:
                    ending_s += TICK_S
                continue
            if not line.endswith(b"\n"):
                return Word.ENDED, [Cause.FAILED, "Its holder has died." if boot.installed() else boot.NOT_INSTALLED]
            self._heard = True
            word, content = json.loads(line)
            if word != Word.JOURNALS:
                return Word(word), content
            self._journals, silent_s, ending_s = content, 0.0, 0.0
        return Word.ENDED, [Cause.FAILED, "The NVIDIA driver does not answer. Check the kernel log."]

    async def finish(self) -> dict[str, str]:
        """End it, and say why each GPU that it left changed cannot be put back."""
        if self._process is None:
            return {}
        self.dismiss()
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process stuck in the driver may outlast even SIGKILL
            await in_driver_thread(self._process.wait, TICK_S)
        if self._from_holder:
            self._from_holder.close()
        for uuid, copy in zip(self._order.gpus, self._journals, strict=False):
            with contextlib.suppress(SweepctlError, OSError):
                Journal(uuid).replace_if_lost(entry_in(copy))
        uuids = still_changed(self._order.gpus)
        restores = (in_driver_thread(_restore, uuid, self._timeout_s, self._process.pid) for uuid in uuids)
        return {uuid: why for uuid, why in zip(uuids, await asyncio.gather(*restores), strict=True) if why}


def _restore(uuid: str, timeout_s: float, holder_pid: int) -> str | None:
    report = probe.restore(uuid, timeout_s, 0.0)
    anothers = report.state == probe.RestoreState.BUSY and not report.abandoned and report.holder_pid != holder_pid
    return None if report.clean or anothers else report.message
