"""The policy for a rank that works in step with others, each under a tuner of its own.

Such a job goes at its slowest rank's pace, so one rank's return to its baseline shows nothing while the others stay
slow. All of them therefore compare at the same moments of the wall clock.
"""

from orchestrator.tuning.ladder import BASELINE
from orchestrator.tuning.records import PERIOD_S, Observation
from orchestrator.tuning.rounds import Contrast, Design, JudgedObservation, Round

ROUND_S = 14.0
SLICE_S = 2.0
"""A round begins at each multiple of ROUND_S, with three slices of SLICE_S. The middle one is at the baseline."""
GUARD_S = 0.8
"""The start of each slice is left out: the other ranks' clocks may take 0.5 s to settle, and be set a little late."""
EDGE_S = 0.15
"""An observation that ends this near an edge is taken to end at it."""
LONGEST_STEP = 0.35
"""How much deeper than any level measured the next may be. Rounds are rarer than a lone job's, so it is more."""


def _into_round_s(seen: Observation) -> float:
    """How far into a round the observation ends. It is slightly negative just before a round begins."""
    return (seen.end_s + seen.host.epoch_offset_s + EDGE_S) % ROUND_S - EDGE_S


def at_baseline(seen: Observation) -> bool:
    """Whether every rank is at its baseline after this observation."""
    return SLICE_S <= _into_round_s(seen) + EDGE_S < 2 * SLICE_S


def period_s(seen: Observation, wanted_s: float) -> float:
    """The length of the next observation, changed so that one ends at each edge of a slice."""
    into_s = _into_round_s(seen)
    left_s = min(edge_s - into_s for edge_s in (SLICE_S, 2 * SLICE_S, 3 * SLICE_S, ROUND_S) if edge_s > into_s + EDGE_S)
    return left_s / max(1, round(left_s / (PERIOD_S if into_s < 3 * SLICE_S else wanted_s)))


def can_compare(seen: Observation) -> bool:
    """Whether a round that begins after this observation is in time for the first slice."""
    return _into_round_s(seen) <= GUARD_S


def unmeasured_s(seen: Observation) -> float:
    """For how long a level that is set after this observation would be in force until a comparison has measured it."""
    return 2 * SLICE_S + (0.0 if can_compare(seen) else ROUND_S - _into_round_s(seen))


def own_slowdown(pace: Contrast, activity: Contrast | None) -> float:
    """The log of the slowdown that this rank's level causes. It leaves out any longer wait for the other ranks.

    A rank that blamed its own clock for that wait would stay at a high one, and be slowed with nothing saved.
    """
    slowed = -pace.log_ratio
    return slowed - max(0.0, min(slowed, -activity.log_ratio)) if activity else slowed


class SharedRound(Round):
    """A round whose slices are cut by the wall clock. One that begins too late for them is only a hold."""

    def __init__(self, level: int, seen: Observation, design: Design) -> None:
        super().__init__(level, ROUND_S, design)
        self._start_s = seen.end_s - _into_round_s(seen)
        self._now_s = seen.end_s
        self._missed = not can_compare(seen)
        self._interrupted = False

    @property
    def wanted(self) -> int:
        return self.level

    @property
    def finished(self) -> bool:
        return self._interrupted or self.hold_s <= 0 or self._now_s >= self._start_s + ROUND_S - EDGE_S

    def interrupt(self) -> None:
        self._interrupted = True

    def add(self, step: JudgedObservation, stall: bool) -> bool:
        seen = step.seen
        self._now_s = seen.end_s
        if self._missed or self.compared:
            return False
        opens_s = self._start_s + len(self.slices) * SLICE_S
        expected = BASELINE if len(self.slices) == 1 else self.level
        if step.level == expected and not stall and seen.end_s <= opens_s + SLICE_S + EDGE_S:
            self._open.add(step._replace(settled_s=max(step.settled_s, opens_s + GUARD_S)))
        else:
            self._open.interrupt()
        if seen.end_s < opens_s + SLICE_S - EDGE_S:
            return False
        self._missed = not self._open.measured_s
        if not self._missed:
            self.slices.append(self._open)
            self._open = self._new_slice()
        return self.compared
