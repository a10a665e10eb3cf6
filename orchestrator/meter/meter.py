"""One meter over several GPUs, and the loop that samples while waiting for something else."""

import contextlib
import math
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass

from orchestrator.clock import Clock
from orchestrator.gpu.device import Gpu
from orchestrator.meter.active import active_window
from orchestrator.meter.activity import ActivityLog
from orchestrator.meter.energy import Energy, combine
from orchestrator.meter.rapl import CpuMeter
from orchestrator.meter.sampler import Sampler
from orchestrator.meter.sensor import Window
from orchestrator.records import Json, Run, Sample

SHORTEST_GAP_S = 0.5
"""A busy machine delays a poll by tens of milliseconds, which does no harm."""
_SERVING_S = 0.05
"""The time within which the loop reads the output that piled up during a gap."""
LONGEST_WAIT_S = 0.35
HARMLESS_GAP_SHARE = 0.01
"""Gaps shorter than this share of the measured time cannot move a result by more than repeats differ anyway."""


class ExitWatch:
    """A thread that sleeps until a child ends, notes the time, and makes `fd` readable. It does not reap the child.

    The runner may fork with a `preexec_fn` meanwhile. That is safe because this thread holds no lock while it sleeps,
    and otherwise runs only under the interpreter's lock, which the forking thread holds. Keep it that way: no logging,
    no imports and no driver calls in it.
    """

    def __init__(self, pid: int, clock: Clock) -> None:
        self._clock = clock
        self._ended_s: float | None = None
        self.fd, write_fd = os.pipe()
        self._thread = threading.Thread(target=self._watch, args=(pid, write_fd), name="sweepctl-exit", daemon=True)
        # A thread inherits the signal mask. A signal delivered to this one would not wake the main thread.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._thread.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _watch(self, pid: int, write_fd: int) -> None:
        with contextlib.suppress(ChildProcessError):  # the main thread has just reaped it
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        self._ended_s = self._clock.now()
        os.close(write_fd)

    def ended_s(self) -> float:
        """When the child ended. This waits for its end, so ask once that is known."""
        self._thread.join()
        assert self._ended_s is not None
        return self._ended_s

    def close(self) -> None:
        os.close(self.fd)


class Gaps:
    def __init__(self) -> None:
        self._gaps: list[tuple[float, float]] = []
        self._due_s = math.inf

    def expect(self, due_s: float) -> None:
        """The next sign of life should come by this time."""
        self._due_s = due_s

    def note(self, now_s: float, holding_up_output: bool = False) -> None:
        """A sign of life. A gap that held up a job's output also spoils the times of the markers read just after it."""
        if now_s - self._due_s > SHORTEST_GAP_S:
            self._gaps.append((self._due_s, now_s + _SERVING_S if holding_up_output else now_s))
        self._due_s = now_s

    def touching_s(self, windows: list[tuple[float, float]]) -> float:
        """The whole length of the gaps that overlap any of these windows."""
        return sum(
            gap_end_s - gap_start_s
            for gap_start_s, gap_end_s in self._gaps
            if any(gap_start_s < end_s and start_s < gap_end_s for start_s, end_s in windows)
        )

    def forget_before(self, t_s: float) -> None:
        self._gaps = [(start_s, end_s) for start_s, end_s in self._gaps if end_s >= t_s]


@dataclass(frozen=True)
class Usage:
    """What one execution used, under the names that runs, exports and `measure` give it."""

    time_s: float
    energy_j: float | None
    uncertainty_j: float | None
    above_idle_j: float | None
    power_w: float | None
    idle_power_w: float | None
    energy_source: str
    cpu_energy_j: float | None

    @classmethod
    def of(cls, energy: Energy, executions: float = 1, cpu_energy_j: float | None = None) -> "Usage":
        def each(total: float | None) -> float | None:
            return None if total is None else total / executions

        return cls(
            time_s=energy.time_s / executions,
            energy_j=each(energy.energy_j),
            uncertainty_j=each(energy.uncertainty_j),
            above_idle_j=each(energy.above_idle_j),
            power_w=energy.power_w,
            idle_power_w=energy.idle_power_w,
            energy_source=energy.source,
            cpu_energy_j=each(cpu_energy_j),
        )

    def store_in(self, run: Run) -> None:
        run.time_s = self.time_s
        run.energy_j = self.energy_j
        run.uncertainty_j = self.uncertainty_j
        run.above_idle_j = self.above_idle_j
        run.power_w = self.power_w
        run.idle_power_w = self.idle_power_w
        run.energy_source = self.energy_source
        run.cpu_energy_j = self.cpu_energy_j

    def to_json(self) -> Json:
        return asdict(self)


@dataclass
class Measurement:
    """The energy of some windows, in total and on each GPU."""

    total: Energy
    per_gpu: dict[str, Energy]
    cpu_energy_j: float | None
    gap_s: float = 0.0
    """For how long sampling stood still, in gaps that touch the windows."""

    @property
    def has_gap(self) -> bool:
        """Whether the gaps are long enough to cast doubt on the result."""
        return self.gap_s > HARMLESS_GAP_SHARE * self.total.time_s

    @property
    def notes(self) -> list[str]:
        if self.has_gap:
            return [
                *self.total.notes,
                f"sampling stood still for {self.gap_s:.1f} s: the driver or the machine stalled",
            ]
        return list(self.total.notes)

    def usage(self, executions: float = 1) -> Usage:
        return Usage.of(self.total, executions, self.cpu_energy_j)


class Meter:
    def __init__(
        self, gpus: Sequence[Gpu], clock: Clock, period_s: float | None = None, tick: Callable[[], None] = lambda: None
    ) -> None:
        """`tick` is called several times a second while waiting, and may raise to end the wait."""
        self.clock = clock
        self.tick = tick
        self.readers: dict[int, Callable[[], object]] = {}
        self.samplers: list[Sampler] = []
        for gpu in gpus:
            self.samplers.append(Sampler(gpu, clock, period_s))
            tick()
        self._cpu = CpuMeter() if gpus[0].info.origin == "measured" else None
        self._gaps = Gaps()
        self._poll_due_s = math.inf
        self.activity = ActivityLog([], clock)
        self._was_working = False

    @contextlib.contextmanager
    def logging_activity(self) -> Iterator[None]:
        """Inside this block the cards' activity counters are read too, if they have any."""
        self.activity = ActivityLog([sampler.gpu for sampler in self.samplers], self.clock)
        try:
            yield
        finally:
            self.activity.close()

    @property
    def gpu_is_working(self) -> bool:
        """A card that reports no utilisation, as under MIG, is taken to be."""
        return any(sampler.trace.states[-1].utilization_pct != 0 for sampler in self.samplers if sampler.trace.states)

    @contextlib.contextmanager
    def _timing_the_driver(self, holding_up_output: bool = False) -> Iterator[None]:
        """Note a gap if this block comes late, or takes long."""
        self._gaps.note(self.clock.now())
        yield
        now_s = self.clock.now()
        self._gaps.note(now_s, holding_up_output)
        self._gaps.expect(max(now_s, self._poll_due_s))

    def _poll(self) -> None:
        if self._cpu:
            self._cpu.poll(self.clock.now())
        self._poll_due_s = min((sampler.poll() for sampler in self.samplers), default=math.inf)
        if self.activity.available:
            self._poll_activity()

    def _poll_activity(self) -> None:
        """An extra reading where work starts or stops keeps a job's loading out of the means of its active window."""
        if self.gpu_is_working == self._was_working:
            self.activity.poll()
        else:
            self._was_working = not self._was_working
            self.activity.mark()

    def poll(self) -> float:
        """Take whatever readings are due, and return when the next is."""
        with self._timing_the_driver():
            self._poll()
        return self._poll_due_s

    def wait(self, done: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Sample and serve the readers until `done()`. False if the time ran out first."""
        deadline_s = self.clock.now() + timeout_s
        while True:
            with self._timing_the_driver(holding_up_output=True):
                self.tick()
                self._poll()
            if done():
                return True
            if (now_s := self.clock.now()) >= deadline_s:
                return False
            ready = self.clock.wait(min(self._poll_due_s, deadline_s, now_s + LONGEST_WAIT_S) - now_s, self.readers)
            self._gaps.note(self.clock.now(), holding_up_output=True)
            for fd in ready:
                if reader := self.readers.get(fd):
                    reader()

    def sleep(self, time_s: float) -> None:
        self.wait(lambda: False, time_s)

    @contextlib.contextmanager
    def waking_on_exit(self, pid: int) -> Iterator[ExitWatch]:
        """Inside this block `wait` notices at once when a child ends. The watch knows when that truly was."""
        watch = ExitWatch(pid, self.clock)
        self.readers[watch.fd] = lambda: None
        try:
            yield watch
        finally:
            del self.readers[watch.fd]
            watch.close()

    def mark(self) -> None:
        """A window starts or ends now."""
        with self._timing_the_driver():
            if self._cpu:
                self._cpu.read(self.clock.now())
            for sampler in self.samplers:
                sampler.mark()
            self.activity.mark()

    def close_after(self, end_s: float) -> float:
        """Book the readings that bracket a burst. Returns when they will have been taken."""
        return max(sampler.close_after(end_s) for sampler in self.samplers)

    @property
    def pause_between_s(self) -> float:
        """How long to pause between two executions. Without a buffer, the samples cannot tell them apart otherwise."""
        unbuffered = [sampler.sensor for sampler in self.samplers if sampler.sensor.buffer_period_s is None]
        return max((sensor.resting_s(buffered=False) for sensor in unbuffered), default=0.0)

    def drain(self) -> None:
        with self._timing_the_driver():
            for sampler in self.samplers:
                sampler.drain()

    def measure(self, windows: Sequence[Window]) -> Measurement:
        per_gpu = {sampler.gpu.info.uuid: sampler.energy(windows) for sampler in self.samplers}
        total = combine(list(per_gpu.values()), side_by_side=True)
        return Measurement(total, per_gpu, self._cpu_energy_j(windows), self._gaps.touching_s(list(windows)))

    def _cpu_energy_j(self, windows: Sequence[Window]) -> float | None:
        if self._cpu is None:
            return None
        known_j = [energy_j for window in windows if (energy_j := self._cpu.energy_j(*window)) is not None]
        return sum(known_j) if known_j else None

    def active_window(self, start_s: float, end_s: float) -> Window | None:
        """From the first work of any GPU to the last, between two times. None if no work was seen. Drain first."""
        found = [
            window
            for sampler in self.samplers
            if (window := active_window(sampler.trace, sampler.sensor, start_s, end_s))
        ]
        if not found:
            return None
        return min(first_s for first_s, _ in found), max(last_s for _, last_s in found)

    def samples(self, origin_s: float, start_s: float, end_s: float) -> Iterator[Sample]:
        for position, sampler in enumerate(self.samplers):
            yield from sampler.trace.samples(position, origin_s, start_s, end_s)

    def forget_before(self, t_s: float) -> None:
        if self._cpu:
            self._cpu.forget_before(t_s)
        self._gaps.forget_before(t_s)
        for sampler in self.samplers:
            sampler.trace.forget_before(t_s)
