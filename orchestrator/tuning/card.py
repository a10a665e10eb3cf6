"""Reading one GPU for the tuner, cheaply enough to go on for days."""

from collections.abc import Iterable
from statistics import fmean

from orchestrator.gpu.device import ActivityCounters, Gpu, State
from orchestrator.search.tuner.records import Counters, Observation

LEAST_BUFFERED = 3
"""With fewer samples from the driver's buffer than this, polling says more. Some cards keep one a second."""
LONGEST_COVERED_S = 2.4
"""The buffer holds this much. After a longer silence, as when the tuner was suspended, the energy is unknown."""


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


class CardReader:
    """The energy counter is left alone: one read of it costs more than all that is read here."""

    def __init__(self, gpu: Gpu, counters: ActivityCounters | None) -> None:
        self.gpu = gpu
        self.counters = counters
        self._states: list[State] = []

    def start(self) -> None:
        self.gpu.drain()
        if self.counters:
            self.counters.read()

    def poll(self) -> None:
        self._states.append(self.gpu.state())

    def observe(self, start_s: float, end_s: float) -> Observation:
        """What the card did since the call before, which was at `start_s`. It is now `end_s`."""
        activity = self.counters.read() if self.counters else None
        self.poll()
        states, self._states = self._states, []
        buffered_w = [power_w for _, power_w in self.gpu.drain()]
        if len(buffered_w) >= LEAST_BUFFERED:
            power_w: float | None = fmean(buffered_w)
        else:
            power_w = mean_of_known(state.power_w for state in states)
        duration_s = end_s - start_s
        return Observation(
            start_s,
            end_s,
            energy_j=None if power_w is None or duration_s > LONGEST_COVERED_S else power_w * duration_s,
            achieved_mhz=mean_of_known(state.graphics_mhz for state in states),
            counters=Counters(**activity._asdict()) if activity else Counters(),
            memory_util_pct=mean_of_known(state.memory_utilization_pct for state in states),
            gpu_util_pct=mean_of_known(state.utilization_pct for state in states),
        )

    def close(self) -> None:
        if self.counters:
            self.counters.close()
