"""The activity counters of a job's GPUs over time, for a sweep's runs."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import NamedTuple

from orchestrator.clock import Clock
from orchestrator.gpu.device import SHORTEST_ACTIVITY_S, Activity, Gpu, counters_of
from orchestrator.meter.sensor import Window

PERIOD_S = 1.5
"""A reading costs an H100's host 2.3 ms, so this is 0.15% of a core for each GPU."""
MOST_STRETCHES = 60_000
LEAST_PURITY = 0.8
"""A mean is given only if this share of what went into it lies inside the windows."""
TRUSTED_DRAM_PCT = 2.0
"""Below this, traffic that is not the job's work, such as refresh, misled by up to 28% on an A100."""
LEAST_SM_PCT = 2.0


class Signal(StrEnum):
    """What stands for the pace."""

    WORK = "work"
    DRAM = "dram"
    CYCLES = "cycles"
    """The multiprocessors' active cycles. Only a sweep counts them, where a job has too little memory traffic."""
    LATENCY = "latency"
    BUSY_TIME = "busy_time"
    """How `WORK` and `DRAM` are reported for a server, where they are taken for each second that the GPU is busy."""
    ARITHMETIC = "arithmetic"
    """It only checks another signal."""
    ACTIVITY = "activity"
    MEMORY_UTIL = "memory_util"
    """These two can hide a slowdown, and are never relied on. Tunings that release 0.2 stored name them."""


UNITS_OF_WORK = {Signal.DRAM: "second of full memory traffic", Signal.CYCLES: "billion active cycles"}


class _Stretch(NamedTuple):
    start_s: float
    end_s: float
    activity: Activity
    graphics_mhz: int | None

    def overlap_s(self, windows: Sequence[Window]) -> float:
        return sum(max(0.0, min(self.end_s, end_s) - max(self.start_s, start_s)) for start_s, end_s in windows)


def _weighted_mean(pairs: Iterable[tuple[float | None, float]]) -> float | None:
    known = [(value, weight) for value, weight in pairs if value is not None]
    return statistics.fmean(*zip(*known, strict=True)) if known else None


def mean_activity(activities: Sequence[Activity], weights: Sequence[float] | None = None) -> Activity:
    """Each figure is the mean of those that have it."""
    weights = weights or [1.0] * len(activities)
    return Activity(*(_weighted_mean(zip(column, weights, strict=True)) for column in zip(*activities, strict=True)))


def activity_to_json(activity: Activity) -> dict[str, float]:
    return {name: round(pct, 3) for name, pct in activity._asdict().items() if pct is not None}


def activity_from_json(stored: Mapping[str, float]) -> Activity:
    return Activity(*map(stored.get, Activity._fields))


class ActivityLog:
    """On cards without the counters it reads nothing, and every answer is None."""

    def __init__(self, gpus: Sequence[Gpu], clock: Clock) -> None:
        self._gpus = gpus
        self._clock = clock
        self._counters = [counters for gpu in gpus if (counters := counters_of(gpu))]
        if len(self._counters) < len(gpus):
            self.close()
        self._stretches: deque[_Stretch] = deque(maxlen=MOST_STRETCHES)
        self._read_s = -math.inf

    @property
    def available(self) -> bool:
        return bool(self._counters)

    @property
    def failure(self) -> str | None:
        return next((counters.failure for counters in self._counters if counters.failure), None)

    def poll(self) -> None:
        """Call it often. It reads when a reading is due."""
        if self._clock.now() >= self._read_s + PERIOD_S:
            self.mark()

    def mark(self) -> None:
        """A window starts or ends about now."""
        now_s = self._clock.now()
        if not self._counters or now_s < self._read_s + SHORTEST_ACTIVITY_S:
            return
        read = [activity for counters in self._counters if (activity := counters.read())]
        if len(read) == len(self._counters):
            clock_mhz = self._gpus[0].state().graphics_mhz
            self._stretches.append(_Stretch(self._read_s, now_s, mean_activity(read), clock_mhz))
        self._read_s = now_s

    def _within(self, windows: Sequence[Window]) -> list[tuple[_Stretch, float]]:
        """The stretches that touch the windows, each with its overlap. None of them, if they say too little."""
        first_s = min((start_s for start_s, _ in windows), default=math.inf)
        touching = []
        for stretch in reversed(self._stretches):
            if stretch.end_s <= first_s:
                break
            if overlap_s := stretch.overlap_s(windows):
                touching.append((stretch, overlap_s))
        pure_s = sum(overlap_s**2 / (stretch.end_s - stretch.start_s) for stretch, overlap_s in touching)
        return touching if pure_s >= LEAST_PURITY * sum(end_s - start_s for start_s, end_s in windows) else []

    def mean(self, windows: Sequence[Window]) -> Activity | None:
        """Over the windows and the GPUs. None if the windows are too short, or the counters failed in them."""
        if not (within := self._within(windows)):
            return None
        return mean_activity([stretch.activity for stretch, _ in within], [overlap_s for _, overlap_s in within])

    def best_signal(self, window: Window) -> Signal | None:
        """The counter to follow, for a job that works as in this window. None while the GPU is as good as idle."""
        activity = self.mean([window]) or Activity()
        if activity.dram_pct is not None and activity.dram_pct >= TRUSTED_DRAM_PCT:
            return Signal.DRAM
        if activity.sm_pct is not None and activity.sm_pct >= LEAST_SM_PCT:
            return Signal.CYCLES
        return None

    def work(self, signal: Signal, window: Window) -> float | None:
        """The work done in a window, in the signal's unit. Amounts compare only at one memory clock."""
        rate = _weighted_mean((_rate(signal, stretch), overlap_s) for stretch, overlap_s in self._within([window]))
        return None if rate is None else rate * (window[1] - window[0])

    def close(self) -> None:
        while self._counters:
            self._counters.pop().close()


def _rate(signal: Signal, stretch: _Stretch) -> float | None:
    activity = stretch.activity
    if signal is Signal.DRAM:
        return None if activity.dram_pct is None else activity.dram_pct / 100
    if activity.sm_pct is None or stretch.graphics_mhz is None:
        return None
    return activity.sm_pct / 100 * stretch.graphics_mhz / 1000
