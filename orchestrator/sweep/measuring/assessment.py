"""Filling a run in from what was measured: its energy, what the GPUs did, its metrics, and the flags of each."""

import os
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields

from orchestrator.errors import RunFailure
from orchestrator.flags import Flag
from orchestrator.job.lines import TimedLines, matches
from orchestrator.job.numbers import Units, caught, is_usable
from orchestrator.meter.activity import activity_to_json
from orchestrator.meter.meter import Measurement, Meter, Usage
from orchestrator.meter.sensor import Window
from orchestrator.processes import Identity
from orchestrator.records import LAST_LINES, Run
from orchestrator.spec.model import ExtraSensor, Spec
from orchestrator.sweep.channel import Channel
from orchestrator.sweep.jobs.host import JobHost, JobProcess, Launch
from orchestrator.sweep.jobs.job import Measured
from orchestrator.sweep.measuring import verdict
from orchestrator.sweep.measuring.setter import AppliedToGpu
from orchestrator.sweep.measuring.verdict import judge_metrics
from orchestrator.sweep.messages import Counted
from orchestrator.sweep.metrics import Counting, counted_as, extract, recognised, with_tokens

TIMEOUT_S = 10.0
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TOKENS = "tokens_from"
"""The key, among a run's details, of how its tokens were recognised."""
TIME_ROUNDING_S = 1e-6
QUOTED_LINES = 5
QUOTED_CHARACTERS = 1000


class PolledSensor:
    def __init__(self, name: str, asked: ExtraSensor, declared: Mapping[str, ExtraSensor], host: JobHost) -> None:
        self._name = name
        self._host = host
        # Only what the administrator declared runs with our rights, and nothing in it comes from the user.
        self._sensor = asked if asked.command else declared[name]
        ours = Identity(os.geteuid(), os.getegid(), [], "/", {"PATH": SYSTEM_PATH})
        self._identity = host.identity if asked.command else ours
        self._child: JobProcess | None = None
        self._due_s = 0.0
        self._printed_s = 0.0
        self._readings: list[tuple[float, float]] = []

    def _note_time(self, heard: TimedLines) -> None:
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

    def _start(self) -> JobProcess:
        label, launch = f"sensor {self._name}", Launch(self._sensor.command or [], {}, "")
        return JobProcess(self._host, label, launch, listener=self._note_time, identity=self._identity, logged=False)

    def _collect(self, child: JobProcess) -> None:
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


@dataclass
class Achieved:
    """What a GPU did during a window, under the names that a run gives it."""

    achieved_mhz: float | None
    achieved_memory_mhz: float | None
    temperature_c: float | None
    utilization_pct: float | None
    enforced_limit_w: float | None

    @classmethod
    def of(cls, seen: verdict.RunObservation) -> "Achieved":
        limit_mw = seen.after.enforced_limit_mw
        return cls(
            achieved_mhz=seen.median("graphics_mhz"),
            achieved_memory_mhz=seen.median("memory_mhz"),
            temperature_c=seen.median("temperature_c"),
            utilization_pct=_mean(state.utilization_pct for state in seen.states),
            enforced_limit_w=None if limit_mw is None else limit_mw / 1000,
        )


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def overlaps(windows: Sequence[Window], spans: Sequence[Window]) -> list[Window]:
    """The parts of the windows that lie within the spans. Both are in order of time."""
    parts = []
    position = 0
    for start_s, end_s in windows:
        while position < len(spans) and spans[position][1] <= start_s:
            position += 1
        if position < len(spans) and spans[position][0] < end_s:
            parts.append((max(start_s, spans[position][0]), min(end_s, spans[position][1])))
    return parts


class Assessor:
    def __init__(
        self,
        spec: Spec,
        meter: Meter,
        channel: Channel,
        sensors: Sequence[PolledSensor] = (),
        earlier: Sequence[Run] = (),
    ) -> None:
        """From `earlier`, the runs that the sweep has stored so far, it learns the units of the metrics."""
        assert spec.workload
        self._workload = spec.workload
        self._min_measure_s = spec.protocol.min_measure_s
        self._meter = meter
        self._channel = channel
        self._sensors = sensors
        self._units = Units()
        self._warned_of_metrics = False
        self._counting: Counting | None = None
        self._may_recognise = not any(run.usable for run in earlier)  # or its runs would not all be counted alike
        for run in earlier:
            if TOKENS in run.details and self._counting is None:
                self._count_tokens(tuple(run.details[TOKENS]))
            for name, units in run.details.get("units", {}).items():
                self._units.by_metric[name] = list(units)

    def _count_tokens(self, counting: Counting) -> None:
        self._counting, self._workload = counting, with_tokens(self._workload, counting)
        self._channel.emit(Counted(counted_as(counting)))

    def fill_in(self, run: Run, measured: Measured, applied: Sequence[AppliedToGpu]) -> None:
        measurement = self._meter.measure(measured.windows)
        self._add_energy(run, measured, measurement)
        self._add_gpus(run, measured, measurement, applied)
        active_windows = self._active_windows(run, measured)
        self._add_active_part(run, measured, active_windows)
        if active_windows and (activity := self._meter.activity.mean(active_windows)):
            run.details["activity"] = activity_to_json(activity)
        notes = measurement.notes + self._add_metrics(run, measured)
        run.details |= measured.details
        if notes:
            run.details["notes"] = notes
        if measured.wrong:
            run.flags.append(Flag.WRONG_RESULT)

    def _add_energy(self, run: Run, measured: Measured, measurement: Measurement) -> None:
        measurement.usage(measured.executions).store_in(run)
        run.executions = measured.executions
        run.window_s = measurement.total.time_s
        run.details["span_s"] = measured.windows[-1][1] - measured.windows[0][0]
        if any(energy.disagreement for energy in measurement.per_gpu.values()):
            run.flags.append(Flag.SENSOR_DISAGREEMENT)
        if run.window_s < self._min_measure_s - TIME_ROUNDING_S:
            run.flags.append(Flag.SHORT_WINDOW)
        if measurement.has_gap:
            run.flags.append(Flag.SAMPLING_GAP)

    def _add_gpus(
        self, run: Run, measured: Measured, measurement: Measurement, applied: Sequence[AppliedToGpu]
    ) -> None:
        achieved, details = [], []
        for (gpu, writes, before, found, baseline_has_moved), sampler in zip(
            applied, self._meter.samplers, strict=True
        ):
            energy = measurement.per_gpu[gpu.info.uuid]
            states = [state for window in measured.windows for state in sampler.trace.states_between(*window)]
            seen = verdict.RunObservation(
                writes=writes,
                found=found,
                before=before,
                after=gpu.controls(),
                states=states or [gpu.state()],
                power_w=energy.power_w,
                idle_power_w=energy.idle_power_w,
                info=gpu.info,
            )
            flags = verdict.gpu_flags(seen)
            if baseline_has_moved():  # which is also why a clock may not have followed
                flags = flags - {Flag.CLOCK_NOT_APPLIED} | {Flag.SETTINGS_CHANGED}
            run.flags += flags
            achieved.append(Achieved.of(seen))
            usage = Usage.of(energy, measured.executions)
            details.append({"uuid": gpu.info.uuid, **usage.to_json(), **asdict(achieved[-1])})
        for reading in fields(Achieved):
            setattr(run, reading.name, _mean(getattr(one, reading.name) for one in achieved))
        if len(details) > 1:
            run.details["gpus"] = details

    def _active_windows(self, run: Run, measured: Measured) -> list[Window]:
        """From the GPU's first work to its last, within the windows. Empty if an execution did no work."""
        if self._workload.window == "active" or not measured.lifetimes:  # the windows are under load throughout
            return [] if Flag.GPU_IDLE in run.flags else measured.windows
        spans = [span for lifetime in measured.lifetimes if (span := self._meter.active_window(*lifetime))]
        return overlaps(measured.windows, spans) if len(spans) == len(measured.lifetimes) else []

    def _add_active_part(self, run: Run, measured: Measured, active_windows: Sequence[Window]) -> None:
        if self._workload.window == "active":
            whole = self._meter.measure(measured.lifetimes).usage(measured.executions)
            run.details |= {"whole_time_s": whole.time_s, "whole_energy_j": whole.energy_j}
        if active_windows:
            active = self._meter.measure(active_windows).usage(measured.executions)
            run.details |= {"active_time_s": active.time_s, "active_energy_j": active.energy_j}

    def _add_metrics(self, run: Run, measured: Measured) -> list[str]:
        """Returns notes on what went wrong."""
        run.metrics = measured.metrics
        for sensor in self._sensors:
            run.metrics |= sensor.metrics(measured.windows, measured.executions)
        if not measured.outputs:
            if self._workload.builtin:  # a modelled stand-in for a command has no metrics to judge
                judge_metrics(run, self._workload, {})
            return []
        if self._may_recognise and (counting := recognised(self._workload, measured.outputs[0].text)):
            self._count_tokens(counting)
        self._may_recognise &= run.repeat < 0
        if self._counting:
            run.details[TOKENS] = self._counting
        extracted = extract(self._workload.metrics, measured.outputs, self._units, self._channel.beat)
        run.metrics |= extracted.values
        judge_metrics(run, self._workload, extracted.unreadable)
        if self._units.by_metric:
            run.details["units"] = {name: list(units) for name, units in self._units.by_metric.items()}
        for conversion in self._units.conversions.values():
            self._channel.caution(conversion)
        if Flag.METRIC_MISSING in run.flags and not self._warned_of_metrics:
            self._warned_of_metrics = True
            lines = measured.outputs[-1].text[-QUOTED_CHARACTERS:].strip().splitlines()[-QUOTED_LINES:]
            sample = LAST_LINES + "\n".join(lines) if lines else ""
            self._channel.caution(
                f"{run.error}. `sweepctl extract` can read the runs again with a corrected spec{sample}"
            )
        return extracted.notes
