"""Telling a job's phases apart by the kind of work, whatever the clock and however long the host pauses.

A fingerprint holds what the card does for each second that it is busy, which a pause on the host leaves alone. A lower
clock can shrink all its rates together, by no more than the clock's own ratio, so that much is forgiven.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.tuning.records import Observation

IDLE = 0
IDLE_AFTER_S = 2.0
"""A shorter pause is part of the phase around it."""
RECOGNISE_S = 0.7
DISCOVER_S = 1.4
"""How long other work must last to count as a phase that was seen before, and as a new one."""
RESTLESS_S = 6.0
"""Work that has not settled after this long is one phase, with a wide tolerance."""
TOLERANCE = (0.22, 1.0)
"""The least and the most by which the log of a rate may differ within a phase."""
SCATTERS = 3.0
"""Between those, the tolerance is this many times the phase's usual distance from its own fingerprint."""
FLOOR_PCT = 1.5
"""Added to every rate, so that one near zero cannot change by a large factor."""
MEMORY_UTIL_FLOOR_PCT = 8.0
"""Memory utilisation is rounded and sampled, so it needs more."""
MEMORY_S = 60.0
"""A fingerprint follows slow drift over this time."""
NOMINAL_MHZ = 1500.0
"""Pipe activity is per cycle. Scaled to any one clock, it is per second, like memory traffic."""
MOST_PHASES = 12
RHYTHM_CHANGES = 4
RHYTHM_S = 30.0
"""So many changes to and fro within this time are a rhythm, which lasts until this time passes with none."""
RHYTHM_PAUSE_S = 3.0
"""Or until the card has counted as idle for this long."""


class Fingerprint(NamedTuple):
    rates: tuple[float, ...]
    """In proportion to the work done in a busy second."""
    shapes: tuple[float, ...]
    """How the work fills the card, which the clock does not change."""
    clock_mhz: float

    def distance(self, other: "Fingerprint") -> float:
        """The largest difference of logs that the two clocks do not explain."""
        clock_ratio = self.clock_mhz / other.clock_mhz
        scale = (sum(self.rates) + FLOOR_PCT) / (sum(other.rates) + FLOOR_PCT)
        scale = min(max(scale, min(clock_ratio, 1.0)), max(clock_ratio, 1.0))
        ratios = [(a + FLOOR_PCT) / (b * scale + FLOOR_PCT) for a, b in zip(self.rates, other.rates, strict=True)]
        ratios += [(a + FLOOR_PCT) / (b + FLOOR_PCT) for a, b in zip(self.shapes, other.shapes, strict=True)]
        return math.log(max(max(ratios), 1 / min(ratios)))

    def towards(self, other: "Fingerprint", share: float) -> "Fingerprint":
        return Fingerprint(
            tuple([a + share * (b - a) for a, b in zip(self.rates, other.rates, strict=True)]),
            tuple([a + share * (b - a) for a, b in zip(self.shapes, other.shapes, strict=True)]),
            self.clock_mhz + share * (other.clock_mhz - self.clock_mhz),
        )


def fingerprint(seen: Observation) -> Fingerprint | None:
    """None if the card was idle."""
    if seen.is_idle:
        return None
    per_busy = 100 / (seen.busy_pct or 100)
    clock_mhz = seen.achieved_mhz or NOMINAL_MHZ
    per_second = per_busy * clock_mhz / NOMINAL_MHZ
    counters = seen.counters
    traffic = (counters.dram_pct or 0.0) * per_busy
    if counters.dram_pct is None:
        traffic = (seen.memory_util_pct or 0.0) * per_busy + MEMORY_UTIL_FLOOR_PCT
    pipes = (counters.integer_pct, counters.tensor_pct, counters.fp64_pct, counters.fp32_pct, counters.fp16_pct)
    rates = (traffic, *[(pipe or 0.0) * per_second for pipe in pipes])
    shapes = ((counters.sm_pct or 0.0) * per_busy, (counters.occupancy_pct or 0.0) * per_busy)
    return Fingerprint(rates, shapes, clock_mhz)


class _Doubt(NamedTuple):
    seen: Observation
    mark: Fingerprint | None


def _mean(doubts: Sequence[_Doubt]) -> Fingerprint | None:
    mean, total = None, 0.0
    for seen, mark in doubts:
        if mark is not None:
            weight = seen.duration_s * (seen.busy_pct or 100)
            total += weight
            mean = mark if mean is None else mean.towards(mark, weight / total)
    return mean


@dataclass
class Phase:
    mark: Fingerprint
    time_s: float = DISCOVER_S
    scatter: float = 0.0
    last_seen_s: float = 0.0
    is_rhythm: bool = False

    @property
    def tolerance(self) -> float:
        return min(max(TOLERANCE[0], SCATTERS * self.scatter), TOLERANCE[1])

    def learn(self, seen: Observation, mark: Fingerprint, distance: float) -> None:
        self.time_s += seen.duration_s
        self.last_seen_s = seen.end_s
        share = min(1.0, seen.duration_s / min(self.time_s, MEMORY_S))
        self.scatter += share * (min(distance, TOLERANCE[1]) - self.scatter)
        self.mark = self.mark.towards(mark, share)


class Placed(NamedTuple):
    seen: Observation
    phase: int
    typical: bool = True
    """False at a change of phase, where an observation may hold some of each."""


class Detector:
    """Observations that do not fit the current phase are held back until it is clear where they belong."""

    def __init__(self) -> None:
        self.current: int | None = None
        self.phases: dict[int, Phase] = {}
        self._found = 0
        self._doubts: list[_Doubt] = []
        self._last_busy_s: float | None = None
        self._last_busy_pct: float | None = None

    @property
    def held_back(self) -> list[Observation]:
        return [doubt.seen for doubt in self._doubts]

    def place(self, seen: Observation) -> list[Placed]:
        """The observations whose phase is now known, oldest first."""
        mark = fingerprint(seen)
        self._doubts.append(_Doubt(seen, mark))
        if self._last_busy_s is None:
            self._last_busy_s = seen.start_s
        if mark is None:
            if seen.end_s - self._last_busy_s >= IDLE_AFTER_S or (self.current == IDLE and len(self._doubts) == 1):
                return self._enter(IDLE, self._last_busy_s)
            return []
        self._note_work(seen)
        if self.current and (distance := mark.distance(self.phases[self.current].mark)) <= self._tolerance():
            self.phases[self.current].learn(seen, mark, distance)
            return self._stay(self.current)
        return self._resolve(seen.end_s)

    def _note_work(self, seen: Observation) -> None:
        """If the card falls idle next, an observation less busy than the one before held the start of that."""
        share = min(1.0, seen.busy_pct / self._last_busy_pct) if seen.busy_pct and self._last_busy_pct else 1.0
        self._last_busy_s = seen.start_s + share * seen.duration_s
        self._last_busy_pct = seen.busy_pct

    def _tolerance(self) -> float:
        return self.phases[self.current].tolerance if self.current else TOLERANCE[0]

    def _latest(self, duration_s: float) -> list[_Doubt]:
        """The fewest of the latest doubts, two at least, that last this long. Empty if there are not enough."""
        end_s = self._doubts[-1].seen.end_s
        for first in reversed(range(len(self._doubts) - 1)):
            if end_s - self._doubts[first].seen.start_s >= duration_s:
                return self._doubts[first:]
        return []

    def _nearest(self, mark: Fingerprint | None) -> int | None:
        if mark is None:
            return None
        distances = {number: mark.distance(phase.mark) for number, phase in self.phases.items() if not phase.is_rhythm}
        near = [number for number, distance in distances.items() if distance <= self.phases[number].tolerance]
        return min(near, key=distances.__getitem__, default=None)

    def _resolve(self, now_s: float) -> list[Placed]:
        recent = self._latest(RECOGNISE_S)
        votes = {self._nearest(doubt.mark) for doubt in recent}
        if len(votes) == 1 and (known := votes.pop()):
            return self._enter(known, recent[0].seen.start_s)
        restless = now_s - self._doubts[0].seen.start_s >= RESTLESS_S
        window = self._doubts if restless else self._latest(DISCOVER_S)
        if (mean := _mean(window)) is None:
            return []
        known = self._nearest(mean)
        if known and known == self.current:
            self._learn(known, window)
            return self._stay(known)
        early, late = _mean(window[: len(window) // 2]), _mean(window[len(window) // 2 :])
        if not restless and (early is None or late is None or late.distance(early) > TOLERANCE[0] / 2):
            return []
        number = known or self.discover(mean, now_s)
        self._learn(number, window)
        return self._enter(number, window[0].seen.start_s)

    def _learn(self, number: int, window: Sequence[_Doubt]) -> None:
        phase = self.phases[number]
        for seen, mark in window:
            if mark is not None:
                phase.learn(seen, mark, mark.distance(phase.mark))

    def discover(self, mark: Fingerprint, now_s: float) -> int:
        if len(self.phases) >= MOST_PHASES:
            worth = {
                key: phase.time_s / (1 + now_s - phase.last_seen_s)
                for key, phase in self.phases.items()
                if key != self.current
            }
            del self.phases[min(worth, key=worth.__getitem__)]
        self._found += 1
        self.phases[self._found] = Phase(mark)
        return self._found

    def _stay(self, number: int) -> list[Placed]:
        placed = [Placed(doubt.seen, number) for doubt in self._doubts]
        self._doubts = []
        return placed

    def _enter(self, number: int, since_s: float) -> list[Placed]:
        placed = [
            Placed(seen, IDLE if mark is None else number, typical=seen.start_s > since_s)
            for seen, mark in self._doubts
        ]
        self.current, self._doubts = number, []
        return placed


class Phases:
    """The detector's phases, with a quick rhythm among them taken as one.

    A setting would follow such phases too late to fit any, and no comparison would get to its end.
    """

    def __init__(self) -> None:
        self.current: int | None = None
        self.expects_rhythm = False
        """Whether an earlier job of this name had one, so that the first change of phase begins it."""
        self._detector = Detector()
        self.phases = self._detector.phases
        self._rhythm: int | None = None
        self._changes: deque[tuple[float, int]] = deque(maxlen=RHYTHM_CHANGES + 1)
        self._resumes = False
        """Whether the card fell idle out of the rhythm."""

    @property
    def in_rhythm(self) -> bool:
        return self._rhythm is not None and self.current == self._rhythm

    @property
    def held_back(self) -> list[Observation]:
        return [] if self.in_rhythm else self._detector.held_back

    def place(self, seen: Observation) -> list[Placed]:
        detector, before, held_back = self._detector, self._detector.current, self.held_back
        placed = detector.place(seen)
        if detector.current is not None and detector.current != before:
            self._changes.append((seen.end_s, detector.current))
        if not self.in_rhythm and not self._begins(seen):
            self._resumes = self._resumes and detector.current == IDLE
            self.current = detector.current
            return placed
        number = self.current = self._learn(seen)
        longest_s = RHYTHM_PAUSE_S if detector.current == IDLE else RHYTHM_S
        if seen.end_s - self._changes[-1][0] >= longest_s and not detector.held_back:
            self.current, self._resumes = detector.current, detector.current == IDLE
        return [Placed(one, number) for one in (*held_back, seen)]

    def _begins(self, seen: Observation) -> bool:
        changes = self._changes
        if not changes or changes[-1][0] != seen.end_s or changes[-1][1] == IDLE:
            return False
        if self.expects_rhythm and self._rhythm is None and len(self.phases) > 1:
            return True
        quick = len(changes) > RHYTHM_CHANGES and seen.end_s - changes[0][0] <= RHYTHM_S
        return self._resumes or (quick and len({number for _, number in changes}) < len(changes) - 1)

    def _learn(self, seen: Observation) -> int:
        mark = fingerprint(seen)
        if self._rhythm is None or self._rhythm not in self.phases:
            self._rhythm = self._detector.discover(mark or next(iter(self.phases.values())).mark, seen.end_s)
            self.phases[self._rhythm].is_rhythm = True
        if mark is not None:
            phase = self.phases[self._rhythm]
            phase.learn(seen, mark, mark.distance(phase.mark))
        return self._rhythm
