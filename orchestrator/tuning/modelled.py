"""A modelled training job with phases, on simulated GPUs in virtual time. It prints nothing and counts nothing."""

import functools
import math
import random
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from orchestrator.answers.answer import Effect, Estimate
from orchestrator.clock import VirtualClock
from orchestrator.gpu.device import Activity, Gpu, GpuState
from orchestrator.gpu.simulated.cards import Load
from orchestrator.gpu.simulated.simulator import SimulatedGpu, leakage_factor
from orchestrator.gpu.writes import writes_for
from orchestrator.hardware import GpuInfo
from orchestrator.knobs import every_knob
from orchestrator.meter.activity import mean_activity
from orchestrator.records import Setting
from orchestrator.tuning.card import CardReader
from orchestrator.tuning.loop import Settable
from orchestrator.tuning.observer import JobObserver
from orchestrator.tuning.records import HostActivity

EPOCHS = 12
COUNTER_NOISE = 0.01
FULL_TRAFFIC_PCT = 90.0
"""What the DRAM counter shows while memory is the bottleneck."""
HEAT_STEP_S = 2.0
"""Power follows temperature, so it is added up in steps no longer than this."""
SM_SHARE = 0.92
COUNTERS = {"h100": "GPM", "a100": "DCGM", "v100": "DCGM"}
"""A P100 has neither, so only the clock's bound is known."""


class ModelledPhase(NamedTuple):
    step: Load | None
    """None leaves the GPU idle."""
    time_s: float
    """At the top clocks."""
    tensor_pct: float = 0.0


LOADING = ModelledPhase(None, 20.0)
TRAINING = ModelledPhase(Load(compute_s=0.085, memory_s=0.1, fixed_s=0.025, activity=0.6), 240.0, tensor_pct=35.0)
EVALUATION = ModelledPhase(Load(compute_s=0.004, memory_s=0.003, fixed_s=0.007, activity=0.5), 45.0, tensor_pct=3.0)
CHECKPOINT = ModelledPhase(None, 12.0)
PHASES = (LOADING, *EPOCHS * (TRAINING, EVALUATION, CHECKPOINT))


def every_choice(gpu: GpuInfo) -> dict[str, Sequence[float]]:
    """What a lease would allow at a site with no policy."""
    ranges = {knob.name: knob.allowed(gpu, {}) for knob in every_knob()}
    return {name: allowed.listed or (allowed.low, allowed.high) for name, allowed in ranges.items() if allowed}


class ModelledGpu(SimulatedGpu):
    """A simulated GPU whose activity follows the phase that it runs."""

    phase = LOADING
    top_step_s = math.inf
    """How long a step of the phase takes at the top clocks."""

    def begin(self, phase: ModelledPhase) -> None:
        self.phase = phase
        if phase.step is not None:
            top_mhz = (self.card.graphics_mhz[-1], self.card.memory_mhz[0])
            self.top_step_s = self.card.operate(phase.step, *top_mhz, limit_w=math.inf).time_s
        self.run(phase.step)

    def activity(self) -> Activity:
        step, time_s = self.phase.step, self.operating.time_s
        if step is None:
            return Activity(graphics_pct=0.0, sm_pct=0.0, tensor_pct=0.0, dram_pct=0.0)
        busy_pct = 100 * (1 - step.fixed_s / time_s)
        tensor_pct = self.phase.tensor_pct * self.top_step_s / time_s * self.card.graphics_mhz[-1]
        return Activity(
            graphics_pct=busy_pct,
            sm_pct=SM_SHARE * busy_pct,
            tensor_pct=tensor_pct / self.operating.graphics_mhz,
            dram_pct=FULL_TRAFFIC_PCT * step.memory_s / time_s,
        )

    def state(self) -> GpuState:
        state, activity = super().state(), self.activity()
        return state._replace(
            utilization_pct=round(activity.graphics_pct or 0), memory_utilization_pct=round(activity.dram_pct or 0)
        )


class ModelledCounters:
    failure: str | None = None

    def __init__(self, name: str, noise: random.Random) -> None:
        self.name = name
        self._noise = noise
        self._pieces: list[tuple[Activity, float]] = []

    def add(self, activity: Activity, time_s: float) -> None:
        self._pieces.append((activity, time_s))

    def read(self) -> Activity | None:
        pieces, self._pieces = self._pieces, []
        if not pieces:
            return None
        factor = self._noise.gauss(1, COUNTER_NOISE)
        return Activity(*(None if pct is None else pct * factor for pct in mean_activity(*zip(*pieces, strict=True))))

    def close(self) -> None:
        self._pieces = []


class ModelledJob:
    """Its GPUs work in step, at the pace of the slowest."""

    doubtful_loss_s = 0.0

    def __init__(
        self, model: str, gpus: Sequence[GpuInfo], seed: int = 0, phases: Sequence[ModelledPhase] = PHASES
    ) -> None:
        self._twin = functools.partial(ModelledJob, model, gpus, seed, phases)
        self.clock = VirtualClock()
        self.gpus = [ModelledGpu(model, gpu.index, self.clock, seed) for gpu in gpus]
        noise = random.Random(seed)
        self.counters = [ModelledCounters(COUNTERS[model], noise) if model in COUNTERS else None for _ in gpus]
        self.energy_j = 0.0
        self.setting = Setting()
        self.offered: Settable | None = Settable([gpu.info for gpu in self.gpus], every_choice(gpus[0]))
        self._phases = deque(phases)
        self._written: set[str] = set()
        self._begin_phase()

    def _begin_phase(self) -> None:
        self._left_s = self._phases[0].time_s
        for gpu in self.gpus:
            gpu.begin(self._phases[0])

    def _pace(self) -> float:
        return min((gpu.top_step_s / gpu.operating.time_s for gpu in self.gpus if gpu.phase.step), default=1.0)

    def _hold(self, time_s: float) -> None:
        self.clock.wait(time_s)
        for gpu, counters in zip(self.gpus, self.counters, strict=True):
            self.energy_j += gpu.operating.power_w * leakage_factor(gpu.state().temperature_c or 0) * time_s
            if counters:
                counters.add(gpu.activity(), time_s)

    def run_for(self, time_s: float) -> bool:
        """True once the job has ended."""
        while self._phases and time_s > 0:
            pace = self._pace()
            if time_s * pace < self._left_s:
                self._hold(time_s)
                self._left_s -= time_s * pace
                break
            self._hold(self._left_s / pace)
            time_s -= self._left_s / pace
            self._phases.popleft()
            if self._phases:
                self._begin_phase()
        return not self._phases

    def observer(self) -> JobObserver:
        counters = dict(zip(self.gpus, self.counters, strict=True))
        cards = [CardReader(gpu, counters.get) for gpu in self.gpus]  # type: ignore[arg-type]
        observer = JobObserver(cards, True, self, None, self.clock)
        observer.start()
        return observer

    def uses(self, gpu: Gpu) -> bool:
        return True

    def read(self, uuids: Sequence[str]) -> HostActivity:
        """Its host spins while it waits for the GPU, as CUDA's does by default."""
        return HostActivity(cpu_share=1.0, listens=False)

    def offer(self, gpus: Sequence[GpuInfo]) -> Settable | None:
        return self.offered

    def apply(self, setting: Setting) -> None:
        for gpu in self.gpus:
            writes = writes_for(gpu.info, setting)
            for control in self._written - writes.keys():
                gpu.write(control, None)
            for control, value in writes.items():
                gpu.write(control, value)
        self._written = set(writes)
        self.setting = setting

    def true_effect(self) -> Effect:
        """Once it has ended: against the same job run again with nothing set, as no real job can be."""
        alone = self._twin()
        while not alone.run_for(HEAT_STEP_S):
            pass
        saving_pct = 100 * (1 - self.energy_j / alone.energy_j)
        return Effect(Estimate(saving_pct), Estimate(100 * (self.clock.now() / alone.clock.now() - 1)))
