"""The job from start to end in a bounded number of spans."""

from collections import defaultdict

from orchestrator.records import Setting
from orchestrator.tuning.records import Observation, Span
from orchestrator.tuning.rounds import Rate

MOST_SPANS = 600
FIRST_SPAN_S = 1.0


class _Stretch:
    def __init__(self, start_s: float) -> None:
        self.start_s = self.end_s = start_s
        self.seconds: dict[tuple[int, Setting], float] = defaultdict(float)
        self.baseline, self.power, self.clock, self.pace = Rate(), Rate(), Rate(), Rate()

    @property
    def usual(self) -> tuple[int, Setting]:
        return max(self.seconds, key=self.seconds.__getitem__)

    def absorb(self, later: "_Stretch") -> None:
        self.end_s = later.end_s
        for key, time_s in later.seconds.items():
            self.seconds[key] += time_s
        self.seconds = defaultdict(float, {self.usual: self.seconds[self.usual]})
        for own, other in zip(self._rates(), later._rates(), strict=True):
            own.add(other.amount, other.over)

    def _rates(self) -> tuple[Rate, ...]:
        return self.baseline, self.power, self.clock, self.pace


class Timeline:
    def __init__(self) -> None:
        self._stretches: list[_Stretch] = []
        self._span_s = FIRST_SPAN_S

    def add(self, seen: Observation, phase: int, at_baseline: bool, pace: tuple[float, float] | None) -> None:
        """`pace` is an amount of work, and the amount that the baseline would have done."""
        if not self._stretches or self._stretches[-1].end_s - self._stretches[-1].start_s >= self._span_s:
            if len(self._stretches) == MOST_SPANS:
                self._halve()
            self._stretches.append(_Stretch(seen.start_s))
        last, duration_s = self._stretches[-1], seen.duration_s
        last.end_s = seen.end_s
        last.seconds[phase, seen.setting] += duration_s
        last.baseline.add(duration_s if at_baseline else 0.0, duration_s)
        if seen.energy_j is not None:
            last.power.add(seen.energy_j, duration_s)
        if seen.achieved_mhz is not None:
            last.clock.add(seen.achieved_mhz * duration_s, duration_s)
        if pace:
            last.pace.add(*pace)

    def _halve(self) -> None:
        for earlier, later in zip(self._stretches[::2], self._stretches[1::2], strict=True):
            earlier.absorb(later)
        self._stretches = self._stretches[::2]
        self._span_s *= 2

    def spans(self) -> tuple[Span, ...]:
        origin_s = self._stretches[0].start_s if self._stretches else 0.0
        return tuple(
            Span(
                part.start_s - origin_s,
                part.end_s - origin_s,
                *part.usual,
                part.baseline.value or 0.0,
                part.power.value,
                part.clock.value,
                part.pace.value,
            )
            for part in self._stretches
        )
