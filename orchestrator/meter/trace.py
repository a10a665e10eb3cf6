"""What a sampler has seen of one GPU, and the same as a file that other tools and `analyze` can read."""

import csv
import math
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from enum import StrEnum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

from orchestrator.errors import InputError
from orchestrator.gpu.device import GpuState
from orchestrator.meter.sensor import Edge
from orchestrator.records import Sample

MOST_POWER_SAMPLES = 400_000
MOST_STATES = 100_000
HOLE_S = 0.5
"""Samples further apart than this have a hole between them."""
FLAT_SHARE = 0.06
"""Power is flat when it stays within this share of its level."""
_KEPT_IN_FULL = 1000
"""When a long trace is thinned, this many of its latest power samples stay as they are."""
_NO_STATE = GpuState(0.0, None, None, None, None, None, None)
COLUMNS = ("gpu", "t_s", "power_w", *Sample._fields[3:])


class CounterReading(NamedTuple):
    """One read of the energy counter, which happened within `error_s` of `t_s`."""

    t_s: float
    error_s: float
    energy_j: float


class PowerCurve:
    """Power over time. Each sample stands for the interval that ends at it, and the ends extend outwards."""

    def __init__(self, t_s: np.ndarray, power_w: np.ndarray, buffered: bool) -> None:
        self.t_s = t_s
        self.power_w = power_w
        self.buffered = buffered
        self._energy_j = np.concatenate(([0.0], np.cumsum(np.diff(t_s) * power_w[1:])))

    def _until(self, t_s: float) -> float:
        i = min(int(np.searchsorted(self.t_s, t_s)), len(self.t_s) - 1)
        return float(self._energy_j[i] + (t_s - self.t_s[i]) * self.power_w[i])

    def integral_j(self, start_s: float, end_s: float) -> float:
        return self._until(end_s) - self._until(start_s)

    def between(self, start_s: float, end_s: float) -> np.ndarray:
        return self.power_w[np.searchsorted(self.t_s, start_s) : np.searchsorted(self.t_s, end_s, side="right")]

    def level_w(self, start_s: float, end_s: float) -> float | None:
        """The power between two times, if it is flat there."""
        values = self.between(start_s, end_s)
        if not len(values):
            return None
        level_w = float(np.median(values))
        return level_w if np.ptp(values) <= FLAT_SHARE * level_w + 1 else None

    def widest_step_s(self, start_s: float, end_s: float) -> float:
        """The longest time between two samples, from the one before `start_s` to the one after `end_s`."""
        low, high = np.searchsorted(self.t_s, (start_s, end_s))
        return float(np.diff(self.t_s[max(0, low - 1) : high + 1]).max(initial=0.0))

    def unseen_s(self, start_s: float, end_s: float) -> float:
        """How much of a window lies in holes between the samples."""
        holes = np.diff(self.t_s) > HOLE_S
        return float((self.t_s[1:][holes].clip(start_s, end_s) - self.t_s[:-1][holes].clip(start_s, end_s)).sum())


def _time(item: GpuState | CounterReading) -> float:
    return item.t_s


class Trace:
    def __init__(self) -> None:
        self._t_s = array("d")
        self._power_w = array("d")
        self.states: list[GpuState] = []
        self.readings: list[CounterReading] = []
        self.edge: Edge | None = None
        self.strays_s: deque[float] = deque(maxlen=1000)
        """When the latest impossible power readings came."""

    def add_power(self, samples: list[tuple[float, float]]) -> None:
        for t_s, power_w in samples:
            if not self._t_s or t_s > self._t_s[-1]:
                self._t_s.append(t_s)
                self._power_w.append(power_w)
        if len(self._t_s) > MOST_POWER_SAMPLES:
            self._halve_power()

    def _halve_power(self) -> None:
        """Bound the memory of a run that lasts hours, keeping its integral."""
        curve = PowerCurve(np.array(self._t_s), np.array(self._power_w), True)
        kept_s = np.linspace(curve.t_s[0], curve.t_s[-_KEPT_IN_FULL], MOST_POWER_SAMPLES // 2)
        means_w = np.diff(np.interp(kept_s, curve.t_s, curve._energy_j)) / np.diff(kept_s)
        self._t_s = array("d", kept_s.tolist()) + self._t_s[1 - _KEPT_IN_FULL :]
        self._power_w = array("d", [self._power_w[0], *means_w.tolist()]) + self._power_w[1 - _KEPT_IN_FULL :]

    def add_state(self, state: GpuState) -> None:
        self.states.append(state)
        if len(self.states) > MOST_STATES:
            del self.states[1:-100:2]

    def forget_before(self, t_s: float) -> None:
        cut = bisect_left(self._t_s, t_s)
        del self._t_s[:cut], self._power_w[:cut]
        del self.states[: bisect_left(self.states, t_s, key=_time)]
        del self.readings[: bisect_left(self.readings, t_s, key=_time)]

    def states_between(self, start_s: float, end_s: float) -> list[GpuState]:
        return self.states[bisect_left(self.states, start_s, key=_time) : bisect_right(self.states, end_s, key=_time)]

    def readings_between(self, start_s: float, end_s: float) -> list[CounterReading]:
        low = bisect_left(self.readings, start_s, key=_time)
        return self.readings[low : bisect_left(self.readings, end_s, key=_time)]

    def curve(self, start_s: float, end_s: float, margin_s: float = 3.0) -> PowerCurve | None:
        """Power around a window: the driver's buffer where it covers the window, with polls filling its gaps."""
        low, high = bisect_left(self._t_s, start_s - margin_s), bisect_right(self._t_s, end_s + margin_s)
        if margin_s:
            high += 1  # after a stall, the sample that closes the hole may lie beyond the margin
        t_s, power_w = np.array(self._t_s[low:high]), np.array(self._power_w[low:high])
        states = self.states_between(start_s - margin_s, end_s + margin_s)
        if margin_s and states and states[-1].t_s < end_s:
            states += self.states_between(end_s + margin_s, math.inf)[:1]
        polled = np.array([(state.t_s, state.power_w) for state in states if state.power_w]).reshape(-1, 2)
        if len(t_s) > 1 and t_s[0] < start_s + 0.3 and t_s[-1] > end_s - 0.3:
            gaps_s = np.diff(t_s)
            inside = np.searchsorted(t_s, polled[:, 0]).clip(1, len(t_s) - 1) - 1
            wide = gaps_s[inside] > max(HOLE_S, 3 * float(np.median(gaps_s)))
            fill = polled[wide & (polled[:, 0] > t_s[0]) & (polled[:, 0] < t_s[-1])]
            t_s, power_w = np.concatenate((t_s, fill[:, 0])), np.concatenate((power_w, fill[:, 1]))
            order = np.argsort(t_s, kind="stable")
            return PowerCurve(t_s[order], power_w[order], True)
        covered = len(polled) and polled[0, 0] < end_s + 0.5 and polled[-1, 0] > start_s - 0.5
        return PowerCurve(polled[:, 0], polled[:, 1], False) if covered else None

    def samples(self, gpu: int, origin_s: float, start_s: float, end_s: float) -> Iterator[Sample]:
        """One row per power sample. A state or a counter reading rides on the first row after it."""
        curve = self.curve(start_s, end_s, margin_s=0)
        states = self.states_between(start_s, end_s)
        rows: Iterator[tuple[float, float | None]] = (
            zip(map(float, curve.t_s), map(float, curve.power_w), strict=True)
            if curve
            else ((state.t_s, None) for state in states)
        )
        events: list[GpuState | CounterReading] = [*states, *(r for r in self.readings if start_s <= r.t_s <= end_s)]
        riders = iter(sorted(events, key=_time))
        rider = next(riders, None)
        last_us = None
        for t_s, power_w in rows:
            state = _NO_STATE
            energy_mj = None
            while rider and rider.t_s <= t_s:
                if isinstance(rider, GpuState):
                    state = rider
                else:
                    energy_mj = round(rider.energy_j * 1000)
                rider = next(riders, None)
            if (t_us := round((t_s - origin_s) * 1e6)) != last_us:
                power_mw = None if power_w is None else round(power_w * 1000)
                yield Sample(
                    gpu,
                    t_us,
                    power_mw,
                    state.graphics_mhz,
                    state.memory_mhz,
                    state.temperature_c,
                    state.utilization_pct,
                    state.event_reasons,
                    energy_mj,
                )
            last_us = t_us


class TraceForm(StrEnum):
    CSV = auto()
    WATTS = auto()


def sample_row(sample: Sample) -> dict[str, float | None]:
    power_w = None if sample.power_mw is None else sample.power_mw / 1000
    values = (sample.gpu, sample.t_us / 1e6, power_w, *sample[3:])
    return dict(zip(COLUMNS, values, strict=True))


def write_trace(path: Path, samples: Iterable[Sample], form: str) -> None:
    """Write "csv", or "watts": bare numbers, one column for each GPU."""
    if form not in tuple(TraceForm):
        raise InputError(f"A trace is written as 'csv' or 'watts', not {form!r}.")
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        if form == TraceForm.CSV:
            writer.writerow(COLUMNS)
            writer.writerows(sample_row(sample).values() for sample in samples)
            return
        columns = defaultdict(list)
        for sample in samples:
            if sample.power_mw is not None:
                columns[sample.gpu].append(sample.power_mw / 1000)
        writer.writerows(zip(*columns.values(), strict=False))
