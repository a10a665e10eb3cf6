"""One run, from its setting to its verdict. Real and simulated GPUs go through this same code."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from orchestrator.errors import RunFailure
from orchestrator.flags import Flag
from orchestrator.gpu.device import Throttle
from orchestrator.meter.meter import Meter
from orchestrator.meter.trace import Trace
from orchestrator.records import Run, RunStatus, Setting
from orchestrator.spec.model import Spec
from orchestrator.sweep.channel import Channel, Interrupted
from orchestrator.sweep.jobs.job import Job, Measured, RunRequest
from orchestrator.sweep.measuring import verdict
from orchestrator.sweep.measuring.assessment import Assessor, PolledSensor
from orchestrator.sweep.measuring.limits import Limits, temperature_c
from orchestrator.sweep.measuring.result import Result, blank_run, run_name
from orchestrator.sweep.measuring.setter import AppliedToGpu, Setter
from orchestrator.sweep.measuring.sharing import LOOK_PERIOD_S, Sharing
from orchestrator.sweep.messages import RunnerOutcome
from orchestrator.sweep.search.history import Step

SPAN_S = 0.6
CAPPED_SPAN_S = 3.0
"""The power controller overshoots and rings with a period near two seconds, so a capped GPU is watched longer."""
SENSOR_REFRESH_S = 0.1
BLOCKS = 6
MOST_TREND = 0.015
"""Between the two halves of the span, as a share of the mean."""
MOST_SPREAD = 0.08
"""Between the highest block and the lowest."""
TRACE_LEAD_S = 0.3
"""How much of the trace from before the load is stored with a run."""
KEPT_TRACE_S = 2.0
"""How much of the trace from before a run the meter keeps, to learn the idle power from."""
STEADY_PERIOD_S = 0.25
DEPARTURE_S = 5.0
"""How long a process that another daemon started for the job may stay on the GPU after the job's end."""


def is_steady(trace: Trace, since_s: float, now_s: float) -> bool:
    capped = any(Throttle.POWER_CAP in state.throttle for state in trace.states_between(since_s, now_s))
    span_s = CAPPED_SPAN_S if capped else SPAN_S
    if now_s - since_s < span_s + SENSOR_REFRESH_S:
        return False
    curve = trace.curve(now_s - span_s, now_s, margin_s=2 * SENSOR_REFRESH_S)
    if curve is None:
        return True  # nothing to wait for
    block_s, half = span_s / BLOCKS, BLOCKS // 2
    blocks_j = [curve.integral_j(now_s - (i + 1) * block_s, now_s - i * block_s) for i in range(BLOCKS)]
    mean_j = sum(blocks_j) / BLOCKS
    trend = abs(sum(blocks_j[:half]) - sum(blocks_j[half:])) / half / mean_j
    return trend < MOST_TREND and (max(blocks_j) - min(blocks_j)) / mean_j < MOST_SPREAD


@dataclass
class Measurer:
    spec: Spec
    seed: int
    setter: Setter
    meter: Meter
    job: Job
    channel: Channel
    sharing: Sharing
    limits: Limits
    assessor: Assessor
    sensors: Sequence[PolledSensor] = ()

    def __post_init__(self) -> None:
        self._settled_at = Setting()
        self._is_running = False
        self.meter.tick = self._tick

    def measure(self, step: Step) -> Result:
        run = blank_run(step)
        request = self._begin(run)
        applied = self._apply(run)
        try:
            with self._running():
                self.job.prepare(request)
                self._cool(run)
                loaded_s = self._settle(run.setting)
                measured = self._measure_window(request)
        except RunFailure as failure:
            return self._failed(run, failure)
        self.assessor.fill_in(run, measured, applied)
        self.sharing.flag(run)
        return self._finished(run, measured, loaded_s)

    def tidy(self) -> None:
        """What follows a run. It comes after the run is saved, so that it cannot lose it, and may end the sweep."""
        if not self.limits.breach:
            with self.limits.counting_time():
                self.job.finish(self._request)
        if self.limits.breach:
            raise Interrupted(RunnerOutcome.FAILED, f"The sweep was stopped: {self.limits.breach}.")
        self.sharing.end_run(self._end_job_until)

    def rest(self) -> None:
        """Put the GPUs back for now. The next run sets them again."""
        self.setter.restore()
        self._settled_at = Setting()
        if self.job.never_rests:
            self.job.abort()

    def _begin(self, run: Run) -> RunRequest:
        """Raises Interrupted if the GPUs are not free for a run."""
        self._began_s = self.meter.clock.now()
        self.meter.forget_before(self._began_s - KEPT_TRACE_S)
        self.meter.sleep(0)
        self.limits.begin_run()
        self.sharing.begin_run()
        if reason := self.limits.too_hot():
            raise Interrupted(RunnerOutcome.BUSY, reason)
        name = run_name(run)
        seed = zlib.crc32(f"{self.seed}/{name}".encode()) % 2**31
        self._request = RunRequest(run.params, name, seed, self.spec.protocol.min_measure_s, is_warmup=run.repeat < 0)
        return self._request

    def _apply(self, run: Run) -> list[AppliedToGpu]:
        applied = self.setter.apply(run.setting)
        run.mechanism = "+".join(applied[0].writes) or None
        return applied

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        self._is_running = True
        try:
            with self.limits.counting_time():
                yield
                self.limits.check(thorough=True)
        finally:
            self._is_running = False

    def _tick(self) -> None:
        """Called several times a second, whatever is being waited for."""
        latest_w = [sampler.trace.states[-1].power_w for sampler in self.meter.samplers if sampler.trace.states]
        known_w = [power_w for power_w in latest_w if power_w is not None]
        self.channel.power_w = sum(known_w) if known_w else None
        self.channel.check()
        self.limits.check()
        if not self._is_running:
            return
        for sensor in self.sensors:
            sensor.poll()
        self.sharing.poll(self.meter.clock.now())
        if reason := self.limits.too_hot():
            raise RunFailure(reason)

    @contextlib.contextmanager
    def _waiting_for(self, what: str) -> Iterator[None]:
        self.channel.waiting(what)
        try:
            yield
        finally:
            self.channel.waiting(None)

    def _cool(self, run: Run) -> None:
        limit_c = self.spec.protocol.cool_to_c
        if limit_c is None or self.job.never_rests:
            return

        def is_cool() -> bool:
            now_c = temperature_c(self.meter)
            return now_c is None or now_c <= limit_c

        with self._waiting_for(f"the GPU to cool to {limit_c:g} °C"):
            if not self.meter.wait(is_cool, self.spec.protocol.cool_timeout_s):
                run.flags.append(Flag.NOT_COOLED)

    def _settle(self, setting: Setting) -> float:
        """Wait after a change, and under a sustained load until power is steady. Returns when the load began."""
        since_s = self.meter.clock.now()
        self.job.load()
        if setting != self._settled_at:
            with self._waiting_for("the setting to settle"):
                self.meter.sleep(self.spec.protocol.settle_s)
            self._settled_at = setting
        if not self.job.sustained:
            return self.meter.clock.now()
        with self._waiting_for("power to become steady"):
            self._wait_until_steady(since_s)
        return since_s

    def _wait_until_steady(self, since_s: float) -> None:
        meter = self.meter
        while (left_s := since_s + self.spec.protocol.steady_timeout_s - meter.clock.now()) > 0:
            meter.drain()
            if all(is_steady(sampler.trace, since_s, meter.clock.now()) for sampler in meter.samplers):
                return
            meter.sleep(min(STEADY_PERIOD_S, left_s))

    def _measure_window(self, request: RunRequest) -> Measured:
        self.sharing.begin_window()
        measured = self.job.measure(request)
        self._let_the_sensor_catch_up(measured)
        self.sharing.look()
        return measured

    def _let_the_sensor_catch_up(self, measured: Measured) -> None:
        """Power and utilisation lag the work. Only a load that runs on past its window needs no wait for them."""
        meter = self.meter
        if not self.job.sustained:
            meter.sleep(meter.close_after(measured.windows[-1][1]) - meter.clock.now())
        meter.drain()

    def _failed(self, run: Run, failure: RunFailure) -> Result:
        self.channel.check()  # a workload that was signalled along with us has not failed
        self.job.abort()
        run.status = RunStatus.FAILED
        run.error = str(failure)
        if failure.unsupported:
            run.flags.append(Flag.UNSUPPORTED)
        self._conclude(run)
        return Result(run)

    def _finished(self, run: Run, measured: Measured, loaded_s: float) -> Result:
        self._conclude(run)
        origin_s, end_s = measured.windows[0][0], self.meter.clock.now()
        lead_s = min(loaded_s, origin_s) - TRACE_LEAD_S
        return Result(run, lambda: self.meter.samples(origin_s, lead_s, end_s), measured.outputs)

    def _conclude(self, run: Run) -> None:
        verdict.conclude(run)
        run.details |= {"seed": self._request.seed, "driver": self.meter.samplers[0].gpu.info.driver}
        run.wall_s = self.meter.clock.now() - self._began_s

    def _end_job_until(self, condition: Callable[[], bool]) -> bool:
        self.rest()
        self.job.abort()
        give_up_s = self.meter.clock.now() + DEPARTURE_S
        with self._waiting_for("a process that sweepctl did not start to leave the GPU"):
            while not condition():
                if self.meter.clock.now() > give_up_s:
                    return False
                self.meter.sleep(LOOK_PERIOD_S)
        return True
