"""One GPU's watch and activity counters as the tuner's observations."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from orchestrator.gpu.device import SHORTEST_ACTIVITY_S, Activity, ActivityCounters, Gpu, GpuState
from orchestrator.meter.watch import GpuWatch, Stretch
from orchestrator.tuning.records import Observation

MOSTLY_BUSY_PCT = 50.0
STIRRED_POWER = 1.06
COUNTER_PERIOD_S = 60.0
"""One read of the energy counter costs more than all else that is read here, so it only serves to bridge silences."""


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def working_clocks_mhz(states: Sequence[GpuState], activity: Activity | None) -> list[int]:
    """The readings, less those that caught a card which is at work in a gap, in which its clock had dropped."""
    busy_mhz = [state.graphics_mhz for state in states if state.graphics_mhz and state.utilization_pct != 0]
    if not busy_mhz and activity and (activity.graphics_pct or 0.0) >= MOSTLY_BUSY_PCT:
        return []
    lowest_mhz = min(busy_mhz, default=0)
    return [state.graphics_mhz for state in states if state.graphics_mhz and state.graphics_mhz >= lowest_mhz]


class CardReader:
    def __init__(self, gpu: Gpu, counters_for: Callable[[Gpu], ActivityCounters | None]) -> None:
        self.gpu = gpu
        self.counters: ActivityCounters | None = None
        self._counters_for: Callable[[Gpu], ActivityCounters | None] | None = counters_for
        self._read_s = 0.0
        self.energy_j: float | None = None
        """Since the start."""
        self._watch = GpuWatch(gpu, COUNTER_PERIOD_S)
        self.poll = self._watch.poll
        self._rest: tuple[int | None, float] = (None, math.inf)
        """The idle card's clock, and the least that it has drawn at that clock."""

    def stirs(self) -> bool:
        """Take a reading of an idle card, and say whether it shows work. Power does so sooner than utilisation."""
        state = self.poll()
        clock_mhz, least_w = self._rest
        if state.power_w and (state.graphics_mhz != clock_mhz or state.power_w < least_w):
            self._rest = (state.graphics_mhz, state.power_w)
        is_drawing = (state.power_w or 0.0) > STIRRED_POWER * self._rest[1]
        if is_drawing or state.utilization_pct:
            self._rest = (None, math.inf)
            return True
        return False

    def start(self, now_s: float) -> None:
        self._watch.read(now_s)
        self._read_s = now_s

    def open_counters(self) -> None:
        """Only for a card that the job uses: they cost CPU, and DCGM's keep a profiler from the card."""
        if self._counters_for:
            self.counters, self._counters_for = self._counters_for(self.gpu), None
            if self.counters:
                self.counters.read()

    def unread_s(self, now_s: float) -> float:
        return now_s - self._read_s

    def _stretch_to(self, end_s: float) -> Stretch:
        """The counter's steps would be noise in so short a time, so it serves only where sampling has failed."""
        watch = self._watch
        stretch, sampled_j = watch.sample(end_s), watch.so_far.energy_j
        if stretch.energy_j is None or watch.is_due_to_count(end_s):
            watch.count(end_s)
        if stretch.energy_j is None and (missed_j := watch.so_far.energy_j - sampled_j) > 0:
            return stretch._replace(energy_j=missed_j)
        return stretch

    def observe(self, end_s: float) -> Observation:
        """What the card did since the call before. It is now `end_s`."""
        start_s, self._read_s = self._read_s, end_s
        activity = self.counters.read() if self.counters and end_s - start_s >= SHORTEST_ACTIVITY_S else None
        states, energy_j = self._stretch_to(end_s)
        if energy_j is not None:
            self.energy_j = (self.energy_j or 0.0) + energy_j
        clocks_mhz = working_clocks_mhz(states, activity)
        return Observation(
            start_s,
            end_s,
            energy_j,
            achieved_mhz=mean_of_known(clocks_mhz),
            counters=activity or Activity(),
            memory_util_pct=mean_of_known(state.memory_utilization_pct for state in states),
            gpu_util_pct=mean_of_known(state.utilization_pct for state in states),
            last_mhz=clocks_mhz[-1] if clocks_mhz else None,
        )

    def close(self) -> None:
        if self.counters:
            self.counters.close()
