"""One run, from its setting to its verdict. Real and simulated GPUs go through this same code."""

import statistics
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from orchestrator.gpu.custody import Custody
from orchestrator.gpu.device import Controls, Knob, Value
from orchestrator.meter.meter import Meter, figures
from orchestrator.records import Run, Sample, Setting
from orchestrator.search.history import Step
from orchestrator.spec.model import Spec
from orchestrator.sweep import verdict
from orchestrator.sweep.channel import Channel, Interrupted
from orchestrator.sweep.extract import Output, extract
from orchestrator.sweep.jobs.job import Job, Measured, Request, RunFailure
from orchestrator.sweep.messages import (
    Outcome,
)
from orchestrator.sweep.metric_rules import judge_metrics
from orchestrator.sweep.neighbours import Neighbours
from orchestrator.sweep.sensors import PolledSensor
from orchestrator.sweep.steady import is_steady

TRACE_LEAD_S = 0.3
NEIGHBOUR_PERIOD_S = 0.25


@dataclass
class Result:
    run: Run
    samples: Callable[[], Iterable[Sample]] = tuple
    """Valid until the next run begins."""
    outputs: list[Output] = field(default_factory=list)


def blank_run(step: Step) -> Run:
    run = Run(step.repeat, step.attempt, step.stage, baseline=step.point.setting.untouched, params=step.point.params)
    run.setting = step.point.setting
    return run


def run_name(run: Run) -> str:
    """A file name for one attempt."""
    key = run.point.key.encode(errors="replace")
    return f"{zlib.crc32(key):08x}{zlib.adler32(key):08x}-{run.repeat}-{run.attempt}"


@dataclass
class Measurer:
    spec: Spec
    seed: int
    custodies: Sequence[Custody]
    meter: Meter
    job: Job
    channel: Channel
    neighbours: Neighbours
    sensors: Sequence[PolledSensor] = ()
    wait_when_busy: bool = False
    max_temperature_c: float | None = None

    def __post_init__(self) -> None:
        self._setting = Setting()
        self._foreign: set[int] = set()
        self._looked_s = 0.0
        self._running = False
        self.meter.tick = self._tick

    def measure(self, step: Step) -> Result:
        run, began_s = blank_run(step), self.meter.clock.now()
        name = run_name(run)
        request = Request(
            run.params, name, zlib.crc32(f"{self.seed}/{name}".encode()) % 2**31, self.spec.protocol.min_measure_s
        )
        self.meter.forget_before(began_s - 2)
        self._make_sure_of_room()
        writes = [custody.apply(run.setting) for custody in self.custodies]
        run.mechanism = "+".join(writes[0]) or None
        before = [custody.gpu.controls() for custody in self.custodies]
        try:
            self._running = True
            self.job.prepare(request)
            self._cool(run)
            loaded_s = self._settle(run.setting)
            self._foreign = self.neighbours.present()
            measured = self.job.measure(request)
            self._let_the_sensor_catch_up(measured)
        except RunFailure as failure:
            self._running = False
            self.channel.check()  # a workload that was signalled along with us has not failed
            self.job.abort()
            run.status, run.error = "failed", str(failure)
            run.flags += ["unsupported"] * failure.unsupported
            result = Result(run)
        else:
            self._running = False
            self._judge(run, measured, writes, before)
            start_s, end_s = measured.windows[0][0], self.meter.clock.now()
            lead_s = min(loaded_s, start_s) - TRACE_LEAD_S
            result = Result(run, lambda: self.meter.samples(start_s, lead_s, end_s), measured.outputs)
        verdict.conclude(run)
        run.details |= {"seed": request.seed, "driver": self.custodies[0].gpu.info.driver}
        run.wall_s = self.meter.clock.now() - began_s
        self._request = request
        return result

    def tidy(self) -> None:
        """Let the job clean up after a run. It comes after the run is saved, so that it cannot lose it."""
        self.job.finish(self._request)

    def rest(self) -> None:
        """Put the GPUs back for now. The next run sets them again."""
        for custody in self.custodies:
            custody.restore()
        self._setting = Setting()
        if self.job.never_rests:
            self.job.abort()

    def _temperature_c(self) -> float:
        return max((s.trace.states[-1].temperature_c or 0) if s.trace.states else 0 for s in self.meter.samplers)

    def _too_hot(self) -> str | None:
        if self.max_temperature_c and (now_c := self._temperature_c()) > self.max_temperature_c:
            return f"the GPU is at {now_c:g} °C, above the site's limit of {self.max_temperature_c:g} °C"
        return None

    def _tick(self) -> None:
        latest = [sampler.trace.states[-1].power_w for sampler in self.meter.samplers if sampler.trace.states]
        self.channel.power_w = sum(filter(None, latest)) or None
        self.channel.check()
        if not self._running:
            return
        for sensor in self.sensors:
            sensor.poll()
        if (now_s := self.meter.clock.now()) > self._looked_s + NEIGHBOUR_PERIOD_S:
            self._looked_s = now_s
            self._foreign |= self.neighbours.present()
        if reason := self._too_hot():
            raise RunFailure(reason)

    def _make_sure_of_room(self) -> None:
        self.meter.sleep(0)
        if self.wait_when_busy and (pids := self.neighbours.present()):
            raise Interrupted(Outcome.BUSY, busy_reason(pids))
        if reason := self._too_hot():
            raise Interrupted(Outcome.BUSY, reason)

    def _cool(self, run: Run) -> None:
        protocol = self.spec.protocol
        if (limit_c := protocol.cool_to_c) and not self.job.never_rests:
            cooled = self.meter.wait(lambda: self._temperature_c() <= limit_c, protocol.cool_timeout_s)
            run.flags += ["not_cooled"] * (not cooled)

    def _settle(self, setting: Setting) -> float:
        """Wait after a change, and under a sustained load until power is steady. Returns when the load began."""
        meter, protocol, since_s = self.meter, self.spec.protocol, self.meter.clock.now()
        self.job.load()
        if setting != self._setting:
            meter.sleep(protocol.settle_s)
            self._setting = setting
        if not self.job.sustained:
            return meter.clock.now()
        while (left_s := since_s + protocol.steady_timeout_s - meter.clock.now()) > 0:
            meter.drain()
            if all(is_steady(sampler.trace, since_s, meter.clock.now()) for sampler in meter.samplers):
                break
            meter.sleep(min(0.25, left_s))
        return since_s

    def _let_the_sensor_catch_up(self, measured: Measured) -> None:
        meter = self.meter
        slow = any(not s.sensor.has_counter and not s.sensor.buffer_period_s for s in meter.samplers)
        if measured.bursts or (slow and not self.job.sustained):
            meter.sleep(meter.close_after(measured.windows[-1][1]) - meter.clock.now())
        meter.drain()
        self._foreign |= self.neighbours.present()

    def _judge(self, run: Run, measured: Measured, writes: list[dict[Knob, Value]], before: list[Controls]) -> None:
        windows, executions = measured.windows, measured.executions
        reading = self.meter.measure(windows)
        vars(run).update(reading.figures(executions), executions=executions, window_s=reading.total.time_s)
        per_gpu = []
        for custody, sampler, written, controls in zip(
            self.custodies, self.meter.samplers, writes, before, strict=True
        ):
            gpu, energy = custody.gpu, reading.per_gpu[custody.gpu.info.uuid]
            states = [state for window in windows for state in sampler.trace.states_between(*window)] or [gpu.state()]
            seen = verdict.Observation(
                written, custody.found, controls, gpu.controls(), states, energy.power_w, energy.idle_power_w
            )
            run.flags += verdict.gpu_flags(seen)
            per_gpu.append({"uuid": gpu.info.uuid, **figures(energy, executions), **_achieved(seen)})
        for name in _achieved(seen):
            values = [float(value) for entry in per_gpu if (value := entry[name]) is not None]
            setattr(run, name, statistics.fmean(values) if values else None)
        notes = self._add_metrics(run, measured)
        found = {
            "foreign_process": self._foreign,
            "sensor_disagreement": any(energy.disagreement for energy in reading.per_gpu.values()),
            "short_window": reading.total.time_s < self.spec.protocol.min_measure_s - 1e-6,
            "wrong_result": measured.wrong,
        }
        run.flags += [flag for flag, holds in found.items() if holds]
        span_s, notes = windows[-1][1] - windows[0][0], reading.total.notes + notes
        details = {"span_s": span_s, "notes": notes, "gpus": per_gpu if len(per_gpu) > 1 else None}
        run.details |= measured.details | {name: value for name, value in details.items() if value}

    def _add_metrics(self, run: Run, measured: Measured) -> list[str]:
        workload, notes = self.spec.workload, list[str]()
        assert workload
        run.metrics = measured.metrics
        for sensor in self.sensors:
            run.metrics |= sensor.metrics(measured.windows, measured.executions)
        if measured.outputs:
            extracted, notes = extract(workload.metrics, measured.outputs, self.channel.beat)
            run.metrics |= extracted
        if measured.outputs or workload.builtin:  # a modelled stand-in for a command has no metrics to judge
            judge_metrics(run, workload)
        return notes


def busy_reason(pids: set[int]) -> str:
    return f"someone else is using the GPU (process {', '.join(map(str, sorted(pids)[:5]))})"


def _achieved(seen: verdict.Observation) -> dict[str, float | None]:
    utilization = [state.utilization_pct for state in seen.states if state.utilization_pct is not None]
    return {
        "achieved_mhz": seen.median("graphics_mhz"),
        "achieved_memory_mhz": seen.median("memory_mhz"),
        "temperature_c": seen.median("temperature_c"),
        "utilization_pct": statistics.fmean(utilization) if utilization else None,
        "enforced_limit_w": seen.after.enforced_limit_mw and seen.after.enforced_limit_mw / 1000,
    }
