"""Measuring pace and power over a few seconds at one setting, and comparing three such slices."""

import math
from typing import NamedTuple

from orchestrator.search.tuner.records import Observation, Signal
from orchestrator.search.tuner.signals import counter_pace


class Rate:
    """One sum over another, and how much the parts scatter."""

    def __init__(self) -> None:
        self.amount = 0.0
        self.over = 0.0
        self._parts = 0
        self._last = 0.0
        self._squared_steps = 0.0

    def add(self, amount: float, over: float) -> None:
        self.amount += amount
        self.over += over
        if over > 0:
            if self._parts:
                self._squared_steps += (amount / over - self._last) ** 2
            self._last = amount / over
            self._parts += 1

    @property
    def value(self) -> float | None:
        return self.amount / self.over if self.amount > 0 and self.over > 0 else None

    @property
    def relative_variance(self) -> float | None:
        """Of the value, from the steps between parts, which drift hardly touches."""
        if self._parts < 2 or self.value is None:
            return None
        return self._squared_steps / (2 * (self._parts - 1) * self._parts * self.value**2)


def report_time_s(seen: Observation) -> float:
    return seen.end_s if seen.work_at_s is None else seen.work_at_s


def pace_parts(signal: Signal, seen: Observation) -> tuple[float, float] | None:
    """An amount and what it took, whose ratio is in proportion to the pace."""
    if signal is Signal.WORK:
        return None if seen.work is None else (seen.work, seen.duration_s)
    if signal is Signal.LATENCY:
        return None if not seen.latency_s else (seen.work or 1.0, (seen.work or 1.0) * seen.latency_s)
    if signal is Signal.BUSY_TIME:
        if seen.work is None or seen.busy_pct is None:
            return None
        return seen.work, seen.duration_s * seen.busy_pct / 100
    pace = counter_pace(signal, seen)
    return None if pace is None else (pace * seen.duration_s, seen.duration_s)


class Slice:
    """Counted work is timed from one report to another, so that a step which straddles an edge is left out."""

    def __init__(self, signal: Signal, length_s: float) -> None:
        self._signal = signal
        self._length_s = length_s
        self._reported_s: float | None = None
        self.measured_s = 0.0
        self.pace = Rate()
        self.power = Rate()

    @property
    def full(self) -> bool:
        return self.measured_s >= self._length_s and self.pace.value is not None

    def interrupt(self) -> None:
        self._reported_s = None

    def add(self, seen: Observation, settled_s: float) -> None:
        """`settled_s` is when the setting had taken full effect."""
        settled = seen.start_s >= settled_s
        timed = self._signal is not Signal.WORK or self._reported_s is not None
        if settled and timed and seen.energy_j is not None:
            self.power.add(seen.energy_j, seen.duration_s)
        if self._signal is Signal.WORK:
            if seen.work and (at_s := report_time_s(seen)) >= settled_s:
                if self._reported_s is not None and at_s > self._reported_s:
                    self.pace.add(seen.work, at_s - self._reported_s)
                    self.measured_s += at_s - self._reported_s
                self._reported_s = at_s
        elif settled and (parts := pace_parts(self._signal, seen)):
            self.pace.add(*parts)
            self.measured_s += seen.duration_s


class Contrast(NamedTuple):
    log_ratio: float
    """The setting's value over the baseline's."""
    flank_variance: float
    """A guess at its variance from the two slices at the setting, which should agree."""
    scatter_variance: float | None
    """Another, from the scatter within the slices."""


def contrast(before: Rate, baseline: Rate, after: Rate) -> Contrast | None:
    """Steady drift cancels. So does the bias of taking logs, because the three slices are equally long."""
    if before.value is None or baseline.value is None or after.value is None:
        return None
    first, middle, last = math.log(before.value), math.log(baseline.value), math.log(after.value)
    scatters = [part for rate in (before, baseline, after) if (part := rate.relative_variance) is not None]
    # With a variance of v in each slice, the contrast has 1.5 v and the flanks' difference 2 v.
    scatter = 1.5 * sum(scatters) / len(scatters) if scatters else None
    return Contrast((first + last) / 2 - middle, 0.75 * (first - last) ** 2, scatter)
