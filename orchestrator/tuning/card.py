"""Reading one GPU for the tuner, cheaply enough to go on for days."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean

from orchestrator.gpu.device import SHORTEST_ACTIVITY_S, Activity, ActivityCounters, Gpu, State
from orchestrator.tuning.records import Counters, Observation

MOSTLY_BUSY_PCT = 50.0
LEAST_BUFFERED = 3
"""With fewer samples from the driver's buffer than this, polling says more. Some cards keep one a second."""
LONGEST_COVERED_S = 2.4
"""The buffer holds this much. After a longer silence, as when the tuner was suspended, only the counter knows."""
COUNTER_PERIOD_S = 60.0
"""One read of the energy counter costs more than all else that is read here, so it only serves to bridge silences."""


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def working_clocks_mhz(states: Sequence[State], activity: Activity | None) -> list[int]:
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
        self._states: list[State] = []
        self._counter_offset_j: float | None = None
        self._counter_read_s = -math.inf

    def start(self, now_s: float) -> None:
        self._align_counter(now_s)
        self.gpu.drain()
        self._read_s = now_s

    def open_counters(self) -> None:
        """Only for a card that the job uses: they cost CPU, and DCGM's keep a profiler from the card."""
        if self._counters_for:
            self.counters, self._counters_for = self._counters_for(self.gpu), None
            if self.counters:
                self.counters.read()

    def unread_s(self, now_s: float) -> float:
        return now_s - self._read_s

    def poll(self) -> None:
        self._states.append(self.gpu.state())

    def _align_counter(self, now_s: float) -> None:
        counter_j = self.gpu.energy_j()
        self._counter_offset_j = None if counter_j is None else counter_j - (self.energy_j or 0.0)
        self._counter_read_s = now_s

    def _energy_since_j(self, duration_s: float, states: list[State]) -> float | None:
        buffered_w = [power_w for _, power_w in self.gpu.drain()]
        if duration_s > LONGEST_COVERED_S:
            if self._counter_offset_j is None or (counter_j := self.gpu.energy_j()) is None:
                return None
            missed_j = counter_j - self._counter_offset_j - (self.energy_j or 0.0)
            return missed_j if missed_j > 0 else None
        if len(buffered_w) >= LEAST_BUFFERED:
            return fmean(buffered_w) * duration_s
        power_w = mean_of_known(state.power_w for state in states)
        return None if power_w is None else power_w * duration_s

    def observe(self, end_s: float) -> Observation:
        """What the card did since the call before. It is now `end_s`."""
        start_s, self._read_s = self._read_s, end_s
        activity = self.counters.read() if self.counters and end_s - start_s >= SHORTEST_ACTIVITY_S else None
        self.poll()
        states, self._states = self._states, []
        energy_j = self._energy_since_j(end_s - start_s, states)
        if energy_j is not None:
            self.energy_j = (self.energy_j or 0.0) + energy_j
        if end_s > self._counter_read_s + COUNTER_PERIOD_S:
            self._align_counter(end_s)
        clocks_mhz = working_clocks_mhz(states, activity)
        return Observation(
            start_s,
            end_s,
            energy_j,
            achieved_mhz=mean_of_known(clocks_mhz),
            counters=Counters(**activity._asdict()) if activity else Counters(),
            memory_util_pct=mean_of_known(state.memory_utilization_pct for state in states),
            gpu_util_pct=mean_of_known(state.utilization_pct for state in states),
            last_mhz=clocks_mhz[-1] if clocks_mhz else None,
        )

    def close(self) -> None:
        if self.counters:
            self.counters.close()
