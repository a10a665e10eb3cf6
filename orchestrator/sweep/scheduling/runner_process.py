"""One runner's life as its supervisor sees it: start it, listen, and put the GPU back however it ends."""

import asyncio
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from orchestrator import boot, processes
from orchestrator.children import Child
from orchestrator.gpu import probe
from orchestrator.gpu.quarantine import in_driver_thread
from orchestrator.gpu.undoing import RESTORE_RETRY_S
from orchestrator.sweep.messages import Beat, Event, RunnerEnded, RunnerOrder, RunnerOutcome

RUNNER = "orchestrator.sweep.measuring.runner"
START_S = 30.0
TICK_S = 0.1
UNRESPONSIVE_S = 0.8
"""A runner beats three times a second. One that is told to stop and stays silent this long has its workload ended."""
SILENCE_WHEN_STOPPING_S = 3.0
# One BLAS thread keeps the runner single-threaded. Workloads get their owner's environment, not this one.
RUNNER_ENV = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class Ending(NamedTuple):
    outcome: RunnerOutcome
    reason: str | None
    left_changed: dict[str, str]
    """Why each GPU that is still changed could not be put back."""


class RunnerProcess:
    def __init__(
        self, module: str, order: RunnerOrder, on_event: Callable[[Event], None], on_unresponsive: Callable[[], None]
    ) -> None:
        self._module = module
        self.order, self._on_event, self._on_unresponsive = order, on_event, on_unresponsive
        self._child: Child | None = None
        self._silent_s, self._allowance_s = 0.0, START_S
        self._heard = self._stopping = self._abandoned = self._in_driver = False

    def _signal(self, number: int) -> None:
        if self._child:
            self._child.process.send_signal(number)

    def stop(self) -> None:
        self._stopping = True
        self._signal(signal.SIGTERM)
        self._signal(signal.SIGCONT)

    async def _abandon_workload(self) -> None:
        """A runner that is stuck cannot end its workload, so we do."""
        if not self._abandoned:
            self._abandoned = True
            await in_driver_thread(processes.end_marked, self.order.token)
            self._on_unresponsive()

    async def _gives_up_on_silence(self) -> bool:
        """Silence is counted in ticks and not by the clock, so that time in which we were stopped does not count."""
        self._silent_s += TICK_S
        limit_s = self.order.config.driver_timeout_s
        past_deadline = self.order.deadline is not None and time.time() > self.order.deadline
        if not (self._stopping or past_deadline):
            return self._silent_s > limit_s + self._allowance_s
        overdue_s = self._silent_s - (0.0 if self._in_driver else self._allowance_s)
        if overdue_s > UNRESPONSIVE_S:
            await self._abandon_workload()
        return overdue_s > min(limit_s, SILENCE_WHEN_STOPPING_S)

    async def _listen(self, child: Child) -> RunnerEnded | None:
        while True:
            try:
                event = await child.receive_on_loop(TICK_S)
            except EOFError:
                return None
            if event is None:
                if not await self._gives_up_on_silence():
                    continue
                self._signal(signal.SIGKILL)
                await self._abandon_workload()
                return RunnerEnded(
                    RunnerOutcome.CRASHED, "the runner stopped answering, most likely stuck in the NVIDIA driver"
                )
            self._heard, self._silent_s = True, 0.0
            self._allowance_s = event.extra_s if isinstance(event, Beat) else 0.0
            self._in_driver = isinstance(event, Beat) and event.in_driver
            if isinstance(event, RunnerEnded):
                return event
            self._on_event(event)

    def _untold_end(self, status: int) -> RunnerEnded:
        if status >= 0 and not self._heard:
            return RunnerEnded(RunnerOutcome.UNAVAILABLE, boot.NOT_INSTALLED)
        if status >= 0:
            return RunnerEnded(RunnerOutcome.CRASHED, f"the runner crashed (status {status})")
        outcome = RunnerOutcome.KILLED if -status in (signal.SIGKILL, signal.SIGTERM) else RunnerOutcome.CRASHED
        return RunnerEnded(outcome, f"the runner died of signal {-status}")

    async def _attend(self) -> RunnerEnded:
        self._child = child = Child(self._module, RUNNER_ENV)
        try:
            child.post(self.order)
            if self._stopping:
                self.stop()
            told = await self._listen(child)
            status = await in_driver_thread(child.exit_status, 1.0)
        finally:
            child.kill()
        return told or self._untold_end(status or 0)

    async def _restore(self, uuid: str, outcome: RunnerOutcome) -> str | None:
        """Why the GPU is still changed, if it is."""
        retry_s = 0.0 if outcome == RunnerOutcome.UNRESTORED else RESTORE_RETRY_S
        timeout_s = self.order.config.driver_timeout_s
        report = await in_driver_thread(probe.restore, uuid, timeout_s, retry_s, self.order.token)
        return None if report.clean else report.message

    async def run(self) -> Ending:
        """It raises nothing, and returns only once every GPU is back or known to be stuck."""
        try:
            ended = await self._attend()
        except OSError as error:
            ended = RunnerEnded(RunnerOutcome.UNAVAILABLE, f"the runner cannot be started: {error.strerror}")
        except Exception as error:
            ended = RunnerEnded(RunnerOutcome.FAILED, f"its runner could not be followed: {error!r}")
        if self.order.simulate or ended.outcome == RunnerOutcome.LOCKED:
            return Ending(ended.outcome, ended.reason, {})
        uuids = [gpu.uuid for gpu in self.order.gpus]
        restoring = asyncio.gather(*(self._restore(uuid, ended.outcome) for uuid in uuids))
        if ended.outcome in (RunnerOutcome.KILLED, RunnerOutcome.CRASHED, RunnerOutcome.FAILED):
            await in_driver_thread(processes.end_marked, self.order.token)
        left_changed = {uuid: why for uuid, why in zip(uuids, await restoring, strict=True) if why}
        return Ending(ended.outcome, ended.reason, left_changed)
