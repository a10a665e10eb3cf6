"""Extra power sensors, such as IPMI: commands that are polled while runs go on."""

import os
from collections.abc import Mapping, Sequence

import numpy as np

from orchestrator.meter.meter import Window
from orchestrator.processes import Identity
from orchestrator.spec.model import ExtraSensor
from orchestrator.sweep.extract import number
from orchestrator.sweep.jobs.host import Child, Host
from orchestrator.sweep.jobs.job import RunFailure
from orchestrator.sweep.jobs.user import matches

TIMEOUT_S = 10.0
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class PolledSensor:
    def __init__(self, name: str, asked: ExtraSensor, declared: Mapping[str, ExtraSensor], host: Host) -> None:
        self._name, self._host = name, host
        # Only what the administrator declared runs with our rights, and nothing in it comes from the user.
        self._sensor = asked if asked.command else declared[name]
        ours = Identity(os.geteuid(), os.getegid(), [], "/", {"PATH": SYSTEM_PATH})
        self._identity = host.identity if asked.command else ours
        self._child: Child | None = None
        self._due_s = self._printed_s = 0.0
        self._readings: list[tuple[float, float]] = []

    def _note_time(self, _: bytes) -> None:
        self._printed_s = self._host.meter.clock.now()

    def poll(self) -> None:
        now_s, child = self._host.meter.clock.now(), self._child
        try:
            if child and (child.exited or now_s > child.started_s + TIMEOUT_S):
                self._child = None
                self._collect(child)
            if self._child is None and now_s >= self._due_s:
                self._due_s = now_s + self._sensor.period_s
                self._child = Child(
                    self._host, f"sensor {self._name}", self._sensor.command or [], {}, "",
                    listener=self._note_time, identity=self._identity, logged=False,
                )  # fmt: skip
        except RunFailure as failure:
            self._due_s = now_s + TIMEOUT_S
            self._host.log(f"sensor {self._name}: {failure}\n".encode(errors="replace"))

    def _collect(self, child: Child) -> None:
        if child not in self._host.children:
            return  # stopped along with a failed run
        with child:
            child.drain()
            found = next(matches(self._sensor.regex, child.capture.text()), None)
            power_w = number(found[min(1, len(found.groups()))]) if found else None
            if child.process.returncode != 0 or not power_w:
                raise RunFailure(f"gave no reading (exit status {child.process.returncode})")
        self._readings.append((self._printed_s, power_w))

    def metrics(self, windows: Sequence[Window], executions: float) -> dict[str, float | None]:
        """Mean power and energy per execution, from readings inside the windows only."""
        inside_w = [w for t_s, w in self._readings if any(start_s <= t_s <= end_s for start_s, end_s in windows)]
        self._readings.clear()
        power_w = float(np.mean(inside_w)) if inside_w else None
        time_s = sum(end_s - start_s for start_s, end_s in windows) / executions
        return {f"{self._name}_power_w": power_w, f"{self._name}_energy_j": power_w and power_w * time_s}
