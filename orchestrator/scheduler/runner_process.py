"""One runner's life as its supervisor sees it: start it, listen, and put the GPU back however it ends."""

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from orchestrator import boot, processes
from orchestrator.gpu import probe
from orchestrator.sweep.messages import (
    Beat,
    Ended,
    Event,
    Order,
    decode_event,
    encode_order,
)

START_S = 30.0
SILENCE_WHEN_STOPPING_S = 3.0
# A pool of its own, so that nothing else can make a restore wait for a thread.
_driver_threads = ThreadPoolExecutor(64, thread_name_prefix="driver")


class Outcome(NamedTuple):
    kind: str
    """done, stopped, closed, busy, locked, unavailable, refused, failed, unrestored, killed or crashed."""
    reason: str | None
    stuck: dict[str, str]
    """Why each GPU that is still changed could not be put back."""


async def in_driver_thread(call: Callable[..., Any], *arguments: Any) -> Any:
    return await asyncio.get_running_loop().run_in_executor(_driver_threads, call, *arguments)


class RunnerProcess:
    def __init__(self, order: Order, driver_timeout_s: float, on_event: Callable[[Event], None]) -> None:
        self._order, self._timeout_s, self._on_event = order, driver_timeout_s, on_event
        self._process: asyncio.subprocess.Process | None = None
        self._heard_s, self._extra_s = time.monotonic(), START_S
        self._stopping = False

    def _signal(self, number: int) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def stop(self) -> None:
        self._stopping = True
        self._signal(signal.SIGTERM)

    def _silent_too_long(self) -> bool:
        urgent = self._stopping or time.time() > (self._order.deadline or float("inf"))
        limit_s = min(self._timeout_s, SILENCE_WHEN_STOPPING_S) if urgent else self._timeout_s
        return time.monotonic() - self._heard_s > limit_s + self._extra_s

    async def _listen(self, events: asyncio.StreamReader) -> tuple[str, str | None] | None:
        while True:
            try:
                line = await asyncio.wait_for(events.readline(), 0.2)
            except TimeoutError:
                if not self._silent_too_long():
                    continue
                self._signal(signal.SIGKILL)
                return "crashed", "the runner stopped answering, most likely stuck in the NVIDIA driver"
            if not line.endswith(b"\n"):
                return None
            event = decode_event(line)
            self._heard_s, self._extra_s = time.monotonic(), event.extra_s if isinstance(event, Beat) else 0
            if isinstance(event, Ended):
                return event.outcome, event.reason
            self._on_event(event)

    async def _attend(self) -> tuple[str, str | None]:
        # One BLAS thread keeps the runner single-threaded. Workloads get their owner's environment, not this one.
        env = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        self._process = process = await asyncio.create_subprocess_exec(
            *boot.command("orchestrator.sweep.runner"),
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, start_new_session=True, limit=1 << 22,
        )  # fmt: skip
        assert process.stdin and process.stdout
        process.stdin.write(encode_order(self._order))
        process.stdin.close()
        if self._stopping:
            self.stop()
        told = await self._listen(process.stdout)
        with contextlib.suppress(TimeoutError):  # a process stuck in the driver may outlast even SIGKILL
            await asyncio.wait_for(process.wait(), 1.0)
        self._signal(signal.SIGKILL)
        status = process.returncode or 0
        if told:
            return told
        kind = "killed" if -status in (signal.SIGKILL, signal.SIGTERM) else "crashed"
        return kind, f"the runner died of signal {-status}" if status < 0 else f"the runner crashed (status {status})"

    async def run(self) -> Outcome:
        try:
            kind, reason = await self._attend()
        except OSError as error:
            kind, reason = "unavailable", f"the runner cannot be started: {error.strerror}"
        if self._order.simulate or kind == "locked":
            return Outcome(kind, reason, {})
        patience_s = 0.0 if kind == "unrestored" else probe.RESTORE_PATIENCE_S
        uuids = [gpu.uuid for gpu in self._order.gpus]
        reports = await asyncio.gather(
            *(in_driver_thread(probe.restore, u, self._timeout_s, patience_s) for u in uuids)
        )
        if kind in ("killed", "crashed"):
            await in_driver_thread(processes.end_marked, self._order.token)
        # After an orderly end, a lock that is held again belongs to the GPU's next user.
        fine = (*probe.CLEAN, *(() if kind in ("crashed", "unrestored") else ("busy",)))
        return Outcome(kind, reason, {r["uuid"]: r["message"] for r in reports if r["state"] not in fine})
