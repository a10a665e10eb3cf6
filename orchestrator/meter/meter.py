"""One meter over several GPUs, and the loop that samples while waiting for something else."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from orchestrator.clock import Clock
from orchestrator.gpu.device import Gpu
from orchestrator.meter.energy import Energy, combine
from orchestrator.meter.rapl import CpuMeter
from orchestrator.meter.sampler import Sampler
from orchestrator.records import Sample

LONGEST_WAIT_S = 0.35
Window = tuple[float, float]
Figures = dict[str, float | str | None]


@dataclass
class Measurement:
    """The energy of some windows, in total and on each GPU."""

    total: Energy
    per_gpu: dict[str, Energy]
    cpu_energy_j: float | None

    def figures(self, executions: float = 1) -> Figures:
        return figures(self.total, executions) | {"cpu_energy_j": self.cpu_energy_j and self.cpu_energy_j / executions}


def figures(energy: Energy, executions: float = 1) -> Figures:
    """An energy under its public names, per execution."""
    shared = {name: getattr(energy, name) for name in ("time_s", "energy_j", "uncertainty_j", "above_idle_j")}
    each: Figures = {name: None if value is None else value / executions for name, value in shared.items()}
    return each | {"power_w": energy.power_w, "idle_power_w": energy.idle_power_w, "energy_source": energy.source}


class Meter:
    def __init__(
        self, gpus: Sequence[Gpu], clock: Clock, period_s: float | None = None, tick: Callable[[], None] = lambda: None
    ) -> None:
        """`tick` is called several times a second while waiting, and may raise to end the wait."""
        self.clock, self.tick = clock, tick
        self.readers: dict[int, Callable[[], object]] = {}
        self._longest_wait_s = LONGEST_WAIT_S
        self.samplers = []
        for gpu in gpus:
            self.samplers.append(Sampler(gpu, clock, period_s))
            tick()
        self._cpu = CpuMeter() if gpus[0].info.origin == "measured" else None

    def poll(self) -> float:
        if self._cpu:
            self._cpu.poll(self.clock.now())
        return min((sampler.poll() for sampler in self.samplers), default=math.inf)

    def wait(self, done: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Sample and serve the readers until `done()`. False if the time ran out first."""
        deadline_s = self.clock.now() + timeout_s
        while True:
            self.tick()
            due_s = self.poll()
            if done():
                return True
            if (now_s := self.clock.now()) >= deadline_s:
                return False
            for fd in self.clock.wait(min(due_s, deadline_s, now_s + self._longest_wait_s) - now_s, self.readers):
                if reader := self.readers.get(fd):
                    reader()

    def sleep(self, time_s: float) -> None:
        self.wait(lambda: False, time_s)

    @contextlib.contextmanager
    def waking_on_exit(self, pid: int) -> Iterator[None]:
        """Inside this block `wait` notices at once when a child process ends."""
        fd: int | None = None
        try:
            fd = os.pidfd_open(pid)
            self.readers[fd] = lambda: None
        except (OSError, AttributeError):  # before Linux 5.3
            self._longest_wait_s = 0.002
        try:
            yield
        finally:
            self._longest_wait_s = LONGEST_WAIT_S
            if fd is not None:
                del self.readers[fd]
                os.close(fd)

    def mark(self) -> None:
        """A window starts or ends now."""
        if self._cpu:
            self._cpu.read(self.clock.now())
        for sampler in self.samplers:
            sampler.mark()

    def close_after(self, end_s: float) -> float:
        """Book the readings that bracket a burst. Returns when they will have been taken."""
        return max(sampler.close_after(end_s) for sampler in self.samplers)

    def drain(self) -> None:
        for sampler in self.samplers:
            sampler.drain()

    def measure(self, windows: Sequence[Window]) -> Measurement:
        per_gpu = {s.gpu.info.uuid: combine([s.energy(*window) for window in windows]) for s in self.samplers}
        cpu_j = [self._cpu.energy_j(*window) if self._cpu else None for window in windows]
        return Measurement(
            combine(list(per_gpu.values()), side_by_side=True), per_gpu, sum(filter(None, cpu_j)) or None
        )

    def samples(self, origin_s: float, start_s: float, end_s: float) -> Iterator[Sample]:
        for position, sampler in enumerate(self.samplers):
            yield from sampler.trace.samples(position, origin_s, start_s, end_s)

    def forget_before(self, t_s: float) -> None:
        if self._cpu:
            self._cpu.forget_before(t_s)
        for sampler in self.samplers:
            sampler.trace.forget_before(t_s)
