"""The job from start to end in a bounded number of spans."""

import operator
from array import array
from collections import defaultdict
from dataclasses import dataclass

from orchestrator.records import Setting
from orchestrator.tuning.records import Observation, Span

FIRST_SPAN_S = 1.0


@dataclass(slots=True)
class _Stretch:
    start_s: float
    end_s: float
    usual: tuple[int, Setting]
    """The phase and the setting that took most of it."""
    usual_s: float
    sums: "array[float]"
    """For the baseline's share, the power, the clock and the pace in turn: an amount, and what it is taken over."""

    def absorb(self, later: "_Stretch") -> None:
        self.end_s, self.sums = later.end_s, array("d", map(operator.add, self.sums, later.sums))
        if later.usual == self.usual:
            self.usual_s += later.usual_s
        elif later.usual_s > self.usual_s:
            self.usual, self.usual_s = later.usual, later.usual_s

    def span(self, origin_s: float) -> Span:
        pairs = zip(self.sums[::2], self.sums[1::2], strict=True)
        baseline, power_w, clock_mhz, pace = (
            amount / over if min(amount, over) > 0 else None for amount, over in pairs
        )
        return Span(
            self.start_s - origin_s, self.end_s - origin_s, *self.usual, baseline or 0.0, power_w, clock_mhz, pace
        )


class Timeline:
    def __init__(self, most_spans: int) -> None:
        self._most_spans = most_spans
        self._stretches: list[_Stretch] = []
        self._seconds: dict[tuple[int, Setting], float] = defaultdict(float)
        """Of the last stretch, by phase and setting."""
        self._span_s = FIRST_SPAN_S

    def add(self, seen: Observation, phase: int, at_baseline: bool, pace: tuple[float, float] | None) -> None:
        """`pace` is an amount of work, and the amount that the baseline would have done."""
        key, duration_s, unknown = (phase, seen.setting), seen.duration_s, (0.0, 0.0)
        power = unknown if seen.energy_j is None else (seen.energy_j, duration_s)
        clock = unknown if seen.achieved_mhz is None else (seen.achieved_mhz * duration_s, duration_s)
        sums = array("d", (at_baseline * duration_s, duration_s, *power, *clock, *(pace or unknown)))
        new, stretches = _Stretch(seen.start_s, seen.end_s, key, duration_s, sums), self._stretches
        if stretches and stretches[-1].end_s - stretches[-1].start_s < self._span_s:
            stretches[-1].absorb(new)
        else:
            if len(stretches) == self._most_spans:
                self._halve()
            self._stretches.append(new)
            self._seconds.clear()
        self._seconds[key] += duration_s
        last = self._stretches[-1]
        last.usual, last.usual_s = max(self._seconds.items(), key=operator.itemgetter(1))

    def _halve(self) -> None:
        for earlier, later in zip(self._stretches[::2], self._stretches[1::2], strict=True):
            earlier.absorb(later)
        self._stretches = self._stretches[::2]
        self._span_s *= 2

    def spans(self) -> tuple[Span, ...]:
        return tuple(stretch.span(self._stretches[0].start_s) for stretch in self._stretches)
