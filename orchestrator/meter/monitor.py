"""Every GPU's readings, once a second, while somebody asks. A child reads them, since a driver can hang."""

import collections
import contextlib
import os
import threading
import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from orchestrator.children import Child, Link
from orchestrator.errors import SweepctlError
from orchestrator.gpu import probe
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import GpuProcess, GpuState
from orchestrator.hardware import GpuInfo
from orchestrator.meter.watch import GpuWatch

PERIOD_S = 1.0
HISTORY_S = 300.0
"""How much power is kept. The child ends this long after the last look: while it lives, the driver cannot unload."""
STALE_S = 10.0
RETRY_S = 30.0
FIRST_LOOK_S = 3.0
SILENT = "The driver has stopped answering for this GPU. Check the kernel log."


class Reading(NamedTuple):
    state: GpuState
    limit_w: float | None
    """The lowest of the limits on power that are in force."""
    clients: list[GpuProcess] | None


@dataclass(frozen=True)
class Watched:
    info: GpuInfo
    reading: Reading | None = None
    """None unless it is fresh."""
    power_w: list[tuple[float, float]] = field(default_factory=list)
    """Each reading's age in seconds, and its watts. Oldest first."""
    problem: str | None = None


class Seen(NamedTuple):
    gpus: list[Watched]
    problems: list[str]


class Monitor:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._child: Child | None = None
        self._heard = threading.Event()
        self._asked_s = self._started_s = self._retry_s = 0.0
        self._gpus: dict[str, Watched] = {}
        self._history: dict[str, collections.deque[tuple[float, float]]] = {}
        self._problems = ["The driver has not answered yet."]

    def look(self) -> Seen:
        """The latest readings. Only the first look waits for them, and briefly."""
        with self._lock:
            self._asked_s = time.monotonic()
            if not (self._thread and self._thread.is_alive()) and self._asked_s >= self._retry_s:
                self._thread = threading.Thread(target=self._watch, daemon=True)
                self._thread.start()
        self._heard.wait(FIRST_LOOK_S)
        self._heard.set()
        with self._lock:
            return Seen([self._as_of_now(gpu) for gpu in self._gpus.values()], list(self._problems))

    def close(self) -> None:
        if self._child:
            self._child.process.kill()

    def _as_of_now(self, gpu: Watched) -> Watched:
        now_s = time.monotonic()
        power_w = [(now_s - t_s, watts) for t_s, watts in self._history[gpu.info.uuid] if now_s - t_s < HISTORY_S]
        if gpu.reading and now_s - gpu.reading.state.t_s < STALE_S:
            return replace(gpu, power_w=power_w)
        silent = self._child is not None and now_s - self._started_s > STALE_S
        return Watched(gpu.info, None, power_w, gpu.problem or (SILENT if silent else None))

    def _watch(self) -> None:
        try:
            survey = probe.full_survey()
            with self._lock:
                self._gpus = {gpu.uuid: Watched(gpu) for gpu in survey.gpus}
                self._problems = list(survey.problems.values())
                for uuid in self._gpus:
                    self._history.setdefault(uuid, collections.deque(maxlen=round(HISTORY_S / PERIOD_S)))
            if survey.gpus and self._listen():
                return
        except (SweepctlError, OSError) as error:
            self._problems = [str(error)]
        self._retry_s = time.monotonic() + RETRY_S
        self._heard.set()

    def _listen(self) -> bool:
        """True if it ended because nobody looks any more."""
        self._started_s = time.monotonic()
        self._child = child = Child(__name__, env={"SWEEPCTL_READ_ONLY": "1"})
        try:
            child.post(list(self._gpus))
            while time.monotonic() - self._asked_s <= HISTORY_S:
                self._note(*child.receive())
            return True
        except EOFError:
            self._problems = ["A call to the driver crashed. Check the kernel log."]
            return False
        finally:
            self._child = None
            child.kill()

    def _note(self, uuid: str, reading: Reading | None, problem: str | None) -> None:
        with self._lock:
            self._gpus[uuid] = replace(self._gpus[uuid], reading=reading, problem=problem)
            if reading and reading.state.power_w is not None:
                self._history[uuid].append((reading.state.t_s, reading.state.power_w))
            if all(gpu.reading or gpu.problem for gpu in self._gpus.values()):
                self._heard.set()


def _read_for_ever(uuid: str, parent: Link) -> None:
    while True:
        try:
            [gpu] = backend_for().open([uuid], with_clocks=False)
            watch = GpuWatch(gpu)
            while True:
                limit_mw, state = gpu.controls().enforced_limit_mw, watch.sample(time.monotonic()).states[-1]
                parent.offer((uuid, Reading(state, None if limit_mw is None else limit_mw / 1000, gpu.clients()), None))
                time.sleep(PERIOD_S)
        except SweepctlError as error:
            parent.offer((uuid, None, str(error)))
            time.sleep(PERIOD_S)


def main() -> None:
    """A thread for each GPU, so that one that hangs hides no other. It ends with its parent."""
    parent = Link.to_parent()
    with contextlib.suppress(EOFError):
        for uuid in parent.receive():
            threading.Thread(target=_read_for_ever, args=(uuid, parent), daemon=True).start()
        parent.receive()
    os._exit(0)
