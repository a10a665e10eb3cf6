"""One round at one level: a slice at it, one at the baseline, another at it, and then a hold."""

from orchestrator.search.tuner.ladder import BASELINE
from orchestrator.search.tuner.records import Observation, Signal
from orchestrator.search.tuner.slices import Slice


class Cycle:
    def __init__(self, level: int, signal: Signal, slice_s: float, hold_s: float, patience_s: float) -> None:
        self.level = level
        self.signal = signal
        self.slice_s = slice_s
        self.hold_s = hold_s
        self.slices = [Slice(signal, slice_s)]
        self.compared = False
        self.time_s = 0.0
        self.energy_j = 0.0
        """Both count only what passed at its level."""
        self._patience_s = patience_s
        self._waited_s = 0.0
        self._restarted = False

    @property
    def wanted(self) -> int:
        return BASELINE if len(self.slices) == 2 else self.level

    @property
    def stalled(self) -> bool:
        """Its signal has stopped."""
        return self._waited_s > self._patience_s

    @property
    def finished(self) -> bool:
        return self.compared and self.hold_s <= 0

    def interrupt(self) -> None:
        """Another phase came between. Start again once, but go on after that, or a short phase would never be done."""
        self.slices[-1].interrupt()
        if not self.compared and not self._restarted:
            self.slices, self._restarted, self._waited_s = [Slice(self.signal, self.slice_s)], True, 0.0

    def add(self, seen: Observation, level: int | None, settled_s: float) -> bool:
        """True when this completes the comparison."""
        if self.compared:
            self.hold_s -= seen.duration_s
            return False
        self._waited_s += seen.duration_s
        if level != self.wanted:
            return False
        self.slices[-1].add(seen, settled_s)
        if not self.slices[-1].full:
            return False
        self._waited_s = 0.0
        self.compared = len(self.slices) == 3
        if not self.compared:
            self.slices.append(Slice(self.signal, self.slice_s))
        return self.compared
