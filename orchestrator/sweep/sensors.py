"""Extra power sensors, such as IPMI: commands that are polled while runs go on."""

import os
import statistics
from collections.abc import Mapping, Sequence

from orchestrator.meter.meter import Window
from orchestrator.processes import Identity
from orchestrator.spec.model import ExtraSensor
from orchestrator.sweep.jobs.host import Child, Host, Launch
from orchestrator.sweep.jobs.job import RunFailure
from orchestrator.sweep.jobs.lines import Heard, matches
from orchestrator.sweep.numbers import caught, is_usable

TIMEOUT_S = 10.0
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class PolledSensor:
    def __init__(self, name: str, asked: ExtraSensor, declared: Mapping[str, ExtraSensor], host: Host) -> None:
        self._name = name
        self._host = host
        # Only what the administrator declared runs with our rights, and nothing in it comes from the user.
        self._sensor = asked if asked.command else declared[name]
        ours = Identity(os.geteuid(), os.getegid(), [], "/", {"PATH": SYSTEM_PATH})
        self._identity = host.identity if asked.command else ours
        self._child: Child | None = None
        self._due_s = 0.0
        self._printed_s = 0.0
        self._readings: list[tuple[float, float]] = []

    def _note_time(self, heard: Heard) -> None:
        self._printed_s = heard.t_s

    def poll(self) -> None:
        now_s, child = self._host.meter.clock.now(), self._child
        try:
            if child and (child.exited or now_s > child.started_s + TIMEOUT_S):
                self._child = None
                self._collect(child)
            if self._child is None and now_s >= self._due_s:
                self._due_s = now_s + self._sensor.period_s
                self._child = self._start()
        except RunFailure as failure:
            self._due_s = now_s + TIMEOUT_S
            self._host.log(f"sensor {self._name}: {failure}")

    def _start(self) -> Child:
        label, launch = f"sensor {self._name}", Launch(self._sensor.command or [], {}, "")
        return Child(self._host, label, launch, listener=self._note_time, identity=self._identity, logged=False)

    def _collect(self, child: Child) -> None:
        if child not in self._host.children:
            return  # stopped along with a failed run
        with child:
            child.drain()
            found = next(matches(self._sensor.regex, child.capture.text()), None)
            reading = caught(found, group=1 if found.groups() else 0) if found else None
            if child.process.returncode != 0 or reading is None or not (reading.value > 0 and is_usable(reading.value)):
                raise RunFailure(f"gave no reading (exit status {child.process.returncode})")
        self._readings.append((self._printed_s, reading.value))

    def metrics(self, windows: Sequence[Window], executions: float) -> dict[str, float | None]:
        """Mean power and energy per execution, from readings inside the windows only."""
        inside_w = [w for t_s, w in self._readings if any(start_s <= t_s <= end_s for start_s, end_s in windows)]
        self._readings.clear()
        power_w = statistics.fmean(inside_w) if inside_w else None
        time_s = sum(end_s - start_s for start_s, end_s in windows) / executions
        energy_j = None if power_w is None else power_w * time_s
        return {f"{self._name}_power_w": power_w, f"{self._name}_energy_j": energy_j}
