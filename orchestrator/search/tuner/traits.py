"""What a phase looks like at the baseline, and so which signal can follow its pace."""

from collections import defaultdict

from orchestrator.search.tuner.records import Counters, Observation, Signal
from orchestrator.search.tuner.signals import SATURATED_PCT, counter_signal
from orchestrator.search.tuner.slices import report_time_s

MEMORY_S = 30.0
REFERENCE_MEMORY_S = 6.0
"""The baseline's clock and power are followed more closely: a card's own limit moves them with the data."""
STALL_BELOW = 0.8
RARE_STALLS = 0.25
"""An observation less busy than STALL_BELOW of the usual is a stall, if no more than RARE_STALLS of them are."""
FREQUENT_S = 5.0
"""Work that is reported less often makes comparisons slow, so DRAM traffic is preferred to it."""
OVERDUE = 4.0
"""A count has stopped when it is this many of its usual gaps late, and FREQUENT_S more."""


class Mean:
    """Over the last `memory_s`, roughly."""

    def __init__(self, memory_s: float = MEMORY_S) -> None:
        self.value: float | None = None
        self.time_s = 0.0
        self._memory_s = memory_s

    def add(self, value: float | None, duration_s: float) -> None:
        if value is not None:
            self.time_s += duration_s
            share = min(1.0, duration_s / min(self.time_s, self._memory_s))
            self.value = value if self.value is None else self.value + share * (value - self.value)


class Reports:
    """How often something arrives while a phase runs."""

    def __init__(self) -> None:
        self.gap_s = Mean()
        self._last_s: float | None = None
        self._silent_s = 0.0

    def interrupt(self) -> None:
        self._last_s = None

    def add(self, seen: Observation, arrived: bool) -> None:
        self._silent_s += seen.duration_s
        if arrived:
            at_s = report_time_s(seen)
            if self._last_s is not None and at_s > self._last_s:
                self.gap_s.add(at_s - self._last_s, at_s - self._last_s)
            self._last_s, self._silent_s = at_s, 0.0

    @property
    def usual_gap_s(self) -> float | None:
        """None if they have not begun, or have stopped."""
        gap_s = self.gap_s.value
        return gap_s if gap_s is not None and self._silent_s <= OVERDUE * gap_s + FREQUENT_S else None


class Traits:
    def __init__(self, server: bool) -> None:
        self._server = server
        self._means: dict[str, Mean] = defaultdict(Mean)
        self._means.update(achieved_mhz=Mean(REFERENCE_MEMORY_S), power_w=Mean(REFERENCE_MEMORY_S))
        self.baseline_s = 0.0
        self._dips = Mean(2 * MEMORY_S)
        self.work = Reports()
        self.latencies = Reports()

    def mean(self, name: str) -> float | None:
        return self._means[name].value

    def interrupt(self) -> None:
        self.work.interrupt()
        self.latencies.interrupt()

    def working_share(self, seen: Observation) -> float:
        """1, or how much of the usual work a stall held. One such in a short slice would swamp the comparison."""
        usual_pct, busy_pct = self.mean("busy_pct"), seen.busy_pct
        if self._server or not usual_pct or busy_pct is None:
            return 1.0
        dip = busy_pct < STALL_BELOW * usual_pct
        self._dips.add(float(dip), seen.duration_s)
        return busy_pct / usual_pct if dip and (self._dips.value or 0.0) <= RARE_STALLS else 1.0

    def reading(self, signal: Signal) -> float:
        """Of the signal at the baseline, where its error depends on that."""
        return self.mean("dram_pct" if signal is Signal.DRAM else "memory_util_pct") or 100.0

    def add_reports(self, seen: Observation) -> None:
        self.work.add(seen, bool(seen.work))
        if self._server:
            self.latencies.add(seen, bool(seen.latency_s))

    def add_baseline(self, seen: Observation) -> None:
        self.baseline_s += seen.duration_s
        readings = {
            "dram_pct": seen.counters.dram_pct,
            "sm_pct": seen.counters.sm_pct,
            "memory_util_pct": seen.memory_util_pct,
            "achieved_mhz": seen.achieved_mhz,
            "busy_pct": seen.busy_pct,
            "latency_s": seen.latency_s,
            "power_w": None if seen.energy_j is None else seen.energy_j / seen.duration_s,
        }
        for name, value in readings.items():
            self._means[name].add(value, seen.duration_s)

    def signal(self) -> Signal | None:
        gap_s = self.work.usual_gap_s
        if self._server:
            if self.latencies.usual_gap_s is not None:
                return Signal.LATENCY
            busy_pct = self.mean("busy_pct")
            return Signal.BUSY_TIME if gap_s is not None and busy_pct and busy_pct < SATURATED_PCT else None
        counters = Counters(sm_pct=self.mean("sm_pct"), dram_pct=self.mean("dram_pct"))
        own = counter_signal(counters, self.mean("memory_util_pct"), self.mean("achieved_mhz"))
        if gap_s is not None and (gap_s <= FREQUENT_S or own is not Signal.DRAM):
            return Signal.WORK
        return own
