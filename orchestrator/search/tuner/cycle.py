"""One round at one level: a slice at it, one at the baseline, another at it, and then a hold."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.search.tuner.ladder import BASELINE
from orchestrator.search.tuner.records import Observation, Signal
from orchestrator.search.tuner.slices import Rate, Slice


@dataclass
class Spent:
    """What passed at one level."""

    time_s: float = 0.0
    busy_s: float = 0.0
    energy_j: float = 0.0

    def add(self, seen: Observation, share: float) -> None:
        """`share` is the part of the observation that was not a stall."""
        self.time_s += share * seen.duration_s
        self.busy_s += seen.duration_s * min(1.0, (100.0 if seen.busy_pct is None else seen.busy_pct) / 100)
        self.energy_j += share * (seen.energy_j or 0.0)

    def __add__(self, other: "Spent") -> "Spent":
        return Spent(self.time_s + other.time_s, self.busy_s + other.busy_s, self.energy_j + other.energy_j)


class Leeway(NamedTuple):
    """How far the logs of pace and power may move in a hold before the comparison no longer speaks for it."""

    pace: float = math.inf
    power: float = math.inf


def _moved(now: Rate, then: Rate, leeway: float) -> bool:
    return now.value is not None and then.value is not None and abs(math.log(now.value / then.value)) > leeway


class Cycle:
    def __init__(self, level: int, signal: Signal, slice_s: float, hold_s: float, patience_s: float) -> None:
        self.level = level
        self.signal = signal
        self.hold_s = hold_s
        self.slices: list[Slice] = []
        """Those that are complete: three make the comparison."""
        self.spent = Spent()
        self.leeway = Leeway()
        self.slice_s = slice_s
        self._open = Slice(signal, slice_s)
        self._patience_s = patience_s
        self._waited_s = 0.0
        self._restarted = False
        self._odd_slices = 0

    @property
    def compared(self) -> bool:
        return len(self.slices) == 3

    @property
    def wanted(self) -> int:
        return BASELINE if len(self.slices) == 1 else self.level

    @property
    def changed(self) -> bool:
        """Two slices running in the hold were unlike the comparison's, though the phase looks the same."""
        return self._odd_slices >= 2

    @property
    def finished(self) -> bool:
        """Its hold is over, or the job has changed, or its signal has stopped."""
        return (self.compared and self.hold_s <= 0) or self.changed or self._waited_s > self._patience_s

    def interrupt(self) -> None:
        """Another phase came between. Start again once, but go on after that, or a short phase would never be done."""
        self._open.interrupt()
        if not self.compared and not self._restarted:
            self.slices, self._open = [], Slice(self.signal, self.slice_s)
            self._restarted, self._waited_s = True, 0.0

    def add(self, seen: Observation, level: int | None, settled_s: float, stall: bool) -> bool:
        """True when this completes the comparison."""
        self._waited_s += seen.duration_s
        if self.compared:
            self.hold_s -= seen.duration_s
        if stall or level != self.wanted:
            self._open.interrupt()
            return False
        self._open.add(seen, settled_s)
        if not self._open.full:
            return False
        done, self._open, self._waited_s = self._open, Slice(self.signal, self.slice_s), 0.0
        if not self.compared:
            self.slices.append(done)
            return self.compared
        last = self.slices[-1]
        odd = _moved(done.pace, last.pace, self.leeway.pace) or _moved(done.power, last.power, self.leeway.power)
        self._odd_slices = self._odd_slices + 1 if odd else 0
        return False
