"""Every GPU's readings, once a second, while somebody asks. A child reads them, since a driver can hang."""

import collections
import json
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from orchestrator import boot
from orchestrator.errors import SweepctlError
from orchestrator.gpu import probe
from orchestrator.gpu.backend import backend_for
from orchestrator.gpu.device import Client, GpuInfo, State

PERIOD_S = 1.0
HISTORY_S = 300.0
"""How much power is kept. The child ends this long after the last look: while it lives, the driver cannot unload."""
STALE_S = 10.0
RETRY_S = 30.0
FIRST_LOOK_S = 3.0
SILENT = "The driver has stopped answering for this GPU. Check the kernel log."


class Reading(NamedTuple):
    state: State
    limit_w: float | None
    """The lowest of the limits on power that are in force."""
    clients: list[Client] | None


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
        self._child: subprocess.Popen[bytes] | None = None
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
            self._child.kill()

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
        command, env = boot.command(__name__, *self._gpus), os.environ | {"SWEEPCTL_READ_ONLY": "1"}
        pipe, self._started_s = subprocess.PIPE, time.monotonic()
        try:
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, start_new_session=True) as self._child:
                assert self._child.stdout
                for line in self._child.stdout:
                    if line.endswith(b"\n"):
                        self._note(*json.loads(line))
                    if time.monotonic() - self._asked_s > HISTORY_S:
                        return True
            self._problems = ["A call to the driver crashed. Check the kernel log."]
            return False
        finally:
            self._child = None

    def _note(self, uuid: str, sent: list | None, problem: str | None) -> None:
        reading = None
        if sent is not None:
            state, limit_w, clients = sent
            reading = Reading(State(*state), limit_w, clients and [Client(*client) for client in clients])
        with self._lock:
            self._gpus[uuid] = replace(self._gpus[uuid], reading=reading, problem=problem)
            if reading and reading.state.power_w is not None:
                self._history[uuid].append((reading.state.t_s, reading.state.power_w))
            if all(gpu.reading or gpu.problem for gpu in self._gpus.values()):
                self._heard.set()


def _read_for_ever(uuid: str, pipe: int) -> None:
    gpu = None
    while True:
        reading, problem = None, None
        try:
            gpu = gpu or backend_for().open([uuid])[0]
            limit_mw = gpu.controls().enforced_limit_mw
            reading = Reading(gpu.state(), None if limit_mw is None else limit_mw / 1000, gpu.clients())
        except SweepctlError as error:
            gpu, problem = None, str(error)
        try:
            # A line is short enough for the pipe to keep it whole among those of the other threads.
            os.write(pipe, json.dumps([uuid, reading, problem]).encode() + b"\n")
        except BrokenPipeError:
            return
        time.sleep(PERIOD_S)


def main() -> None:
    """A thread for each GPU, so that one that hangs hides no other. It ends when its parent closes standard input."""
    pipe = os.dup(1)
    os.dup2(2, 1)  # whatever the library prints must not pass for a reading
    for uuid in sys.argv[1:]:
        threading.Thread(target=_read_for_ever, args=(uuid, pipe), daemon=True).start()
    sys.stdin.read()
    os._exit(0)
